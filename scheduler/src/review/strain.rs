//! Notices an overload that is too mild to build a queue: the engines take everything, and decode it too slowly.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::Time;
use crate::request::Class;

/// Most streams must be late in each of this many periods in a row, which no passing stall achieves.
const PERIOD: Duration = Duration::from_secs(2);
const PERIODS: u32 = 10;
/// The overload that this finds lasts so long, unless refusals keep it going.
pub(super) const HOLD: Duration = Duration::from_secs(10);

/// Each class has its own target.
#[derive(Default)]
pub(super) struct Strain(BTreeMap<Class, Lateness>);

#[derive(Default)]
struct Lateness {
    period_start: Time,
    /// Late stretches of decoding in this period, less those in time.
    balance: i32,
    late_periods: u32,
}

impl Strain {
    /// Says whether the strain has now lasted.
    pub fn note_stretch(&mut self, class: Class, is_late: bool, now: Time) -> bool {
        let lateness = self.0.entry(class).or_default();
        lateness.balance += if is_late { 1 } else { -1 };
        if now < lateness.period_start + PERIOD {
            return false;
        }
        let was_late = lateness.balance > 0;
        let follows_the_last = now < lateness.period_start + 2 * PERIOD;
        if was_late && follows_the_last {
            lateness.late_periods += 1;
        } else {
            lateness.late_periods = 0;
        }
        lateness.period_start = now;
        lateness.balance = 0;
        lateness.late_periods >= PERIODS
    }
}
