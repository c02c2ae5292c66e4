//! Notices an overload from what is asked of a pool, before any request is late.
//!
//! A burst is over within a period or two, and a stall changes nothing that is asked.

use std::time::Duration;

use crate::Time;
use crate::candidate::Candidate;
use crate::offers::Offered;
use crate::scheduler::Scheduler;
use crate::speed::Speed;

const PERIOD: Duration = Duration::from_secs(1);
/// The pool must be asked for more than it can serve in each of this many periods in a row.
const PERIODS: u32 = 4;
/// That must also be this many times what is usual, since speeds are known too roughly to judge a steady load.
const RISE: f64 = 1.6;
/// In periods.
const MEMORY: f64 = 30.0;
/// Fewer requests than this, over those periods, may have come together by chance.
const TELLING_REQUESTS: u64 = 40;

#[derive(Default)]
pub(super) struct Surge {
    period_start: Time,
    /// Of all gateways, as of then.
    totals: Offered,
    high_periods: u32,
    requests: u64,
    /// What is asked of the pool, as a share of what it can serve.
    usual_load: f64,
}

impl Surge {
    /// Gives the priority for which the pool is overloaded, if it is. `speed` is that of its typical engine.
    pub fn handle_tick(
        &mut self,
        pool: &Scheduler,
        candidates: &[&mut Candidate],
        speed: Speed,
        now: Time,
    ) -> Option<i32> {
        if now < self.period_start + PERIOD {
            return None;
        }
        let seconds = (now - self.period_start).as_secs_f64();
        self.period_start = now;
        let totals = pool.traffic.offers.totals().plus(pool.others.picture().totals.offers);
        let offered = totals.since(self.totals);
        self.totals = totals;
        pool.traffic.offers.end_period();
        let lowest_priority = pool.own_pressure(now).plus(pool.others.pressure()).lowest_priority;
        let prefill = pool.traffic.offers.prefill_tokens(offered) * speed.prefill_per_token;
        let asked = prefill + offered.step_weight as f64 * speed.step_per_weight;
        // The stricter the target, the more steps an engine must make, and each reads the weights once.
        let tpot = pool.strictest_tpot(None, now);
        let reading = tpot.map_or(0.0, |target| speed.step_base / target.as_secs_f64());
        let engines = candidates.iter().filter(|candidate| candidate.is_serving()).count();
        let capacity = seconds * engines as f64 * (1.0 - reading);
        let load = if capacity > 0.0 { asked / capacity } else { 0.0 };
        if load < 1.0 || load < RISE * self.usual_load {
            self.usual_load += (load - self.usual_load) / MEMORY;
            self.high_periods = 0;
            self.requests = 0;
            return None;
        }
        self.high_periods += 1;
        self.requests = self.requests.saturating_add(offered.requests);
        let has_lasted = self.high_periods >= PERIODS && self.requests >= TELLING_REQUESTS;
        if has_lasted { lowest_priority } else { None }
    }
}
