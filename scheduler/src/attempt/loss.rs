//! Whether an engine that goes on serving others has lost a request that has had no event.
//!
//! An engine starts requests in order, so a stream that later ones have overtaken is lost. An answer that
//! shows nothing until its end is lost only if the engine's gauges lack one, and it may be that one.

use std::time::Duration;

use super::silence::GRACE;
use super::{Attempt, Outlook};
use crate::vitals::Activity;
use crate::{Time, seconds};

/// A request shows in the engine's gauges after a step, and so within its TTFT or a long step, and this much more.
const TRANSIT: Duration = Duration::from_millis(100);
const LONG_STEP: Duration = Duration::from_millis(400);
/// Two first tokens of one step may reach us in either order, so an overtaken request looks once more.
const SECOND_LOOK: Duration = Duration::from_millis(500);
/// After gauges that showed all our requests and no others, none of them is taken for lost for this long.
const MATCH_HOLDS_FOR: Duration = Duration::from_secs(2);
/// A request that was not sent just before the gauges fell short gives the likelier ones this long to leave first.
const LIKELIER_FIRST: Duration = Duration::from_secs(5);
/// An answer may take this many times its forecast, if the load rises meanwhile.
const SLOWEST: f64 = 10.0;

impl Outlook {
    pub(super) fn time_to_arrive(&self) -> Duration {
        self.preparation + TRANSIT + seconds(self.ttft).min(LONG_STEP)
    }
}

impl Attempt {
    /// The earliest that the request can be taken for lost.
    pub(super) fn loss_due(&self) -> Time {
        self.tag.sent + self.outlook.preparation + seconds(self.outlook.ttft) + GRACE
    }

    /// `is_kept_alive` if the stream has comments, from a replica whose engine is at work.
    pub(super) fn check_loss(&mut self, activity: Activity, is_kept_alive: bool, now: Time) -> bool {
        if self.has_been_heard() || now < self.loss_due() {
            return false;
        }
        if self.is_overtaken(activity, now) {
            let is_second_look = self.was_overtaken;
            self.was_overtaken = true;
            self.next_look = now + SECOND_LOOK;
            return is_second_look;
        }
        if is_kept_alive || !self.may_be_missing(activity, now) {
            return false;
        }
        self.engine().vitals.claim_missing()
    }

    fn is_overtaken(&self, activity: Activity, now: Time) -> bool {
        let outlook = &self.outlook;
        let shows_by = if outlook.is_streamed && !outlook.hides_start {
            self.loss_due()
        } else if outlook.is_shared {
            // Others' requests hide a shortfall, so only time can tell.
            self.loss_due() + seconds(SLOWEST * outlook.tpot * f64::from(outlook.output_limit))
        } else {
            return false;
        };
        let is_in_gauges = activity.matched_at > self.tag.sent && now < activity.matched_at + MATCH_HOLDS_FOR;
        now >= shows_by && !is_in_gauges && self.engine().ledger.has_started_after(self.tag.number)
    }

    /// Most of the requests that the engine does have are over by the time that this says so.
    fn may_be_missing(&self, activity: Activity, now: Time) -> bool {
        let outlook = &self.outlook;
        let hidden_tokens = if outlook.is_streamed { 0 } else { outlook.expected_output };
        let answer = seconds(outlook.tpot * f64::from(hidden_tokens));
        if self.engine().vitals.fell_short_at(self.tag.sent) {
            now >= self.loss_due() + answer
        } else {
            now >= activity.covered_at.max(self.loss_due()) + 2 * answer + LIKELIER_FIRST
        }
    }
}
