//! Counts a request against its tier's targets as soon as the result is sure, so that one which waits too
//! long shows while it is still open.
//!
//! The tracker only reads the request's [`Account`]. Nothing here bears on the bill.

use std::time::Duration;

use scheduler::Time;
use scheduler::failings::Failing;
use scheduler::request::ttft_scale;

use super::account::Account;
use crate::api::error::Code;
use crate::reporting::punctuality::{Holdup, Latency, REFERENCE_MEDIAN_TTFT};
use crate::reporting::record::Outcome;
use crate::reporting::stats::TierStats;

/// Whatever its targets, a client that leaves with nothing after this long has gone unserved. This allows for a
/// timeout of ten seconds, which began before we had the request.
const PATIENCE: Duration = Duration::from_millis(9_500);
/// Nobody expects a replica to send nothing for this long, once it is overdue or has begun.
pub(super) const HUNG: Duration = Duration::from_secs(5);
/// An open stream that has taken this long beyond twice its target is past catching up.
const LOST_TIME: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct LatencyTracker {
    /// The most tokens that the client has to wait for before it sees any. A stream has none.
    pub unseen_output: u32,
    /// The time for which the client has held its stream up.
    pub client_delay: Duration,
    /// Whether the present replica is overdue, as of the last review.
    pub is_replica_silent: bool,
    /// How long the last replica had sent nothing, when its attempt ended.
    pub last_silence: Duration,
    /// The last attempt took far longer than its replica's work explains.
    pub was_slow: bool,
    /// A request counts once against each target, once against a slow replica, and once as unserved.
    has_counted_ttft: bool,
    has_counted_tpot: bool,
    has_blamed_replica: bool,
    is_unserved: bool,
}

impl LatencyTracker {
    /// False for a stream, and for a request that generates nothing.
    pub fn waits_for_whole_answer(&self) -> bool {
        self.unseen_output > 0
    }

    /// When the first output is due, until the request has been counted against that target.
    pub fn output_due(&self, account: &Account) -> Option<Time> {
        if self.has_counted_ttft {
            return None;
        }
        Some(account.started + target_of(account, Latency::Ttft)?)
    }

    pub fn handle_first_output(&mut self, account: &Account, now: Time) {
        let ttft = now - account.started;
        with_tier(account, |tier| tier.times[Latency::Ttft as usize].record(ttft));
        self.count(account, Latency::Ttft, ttft);
    }

    /// The request has had no output, and is either a stream or has no replica at work on it.
    pub fn check_wait(&mut self, account: &Account, now: Time) {
        if self.output_due(account).is_some_and(|due| now > due) {
            self.count(account, Latency::Ttft, now - account.started);
        }
    }

    /// An open stream has had `tokens` for each of its sequences.
    pub fn check_pace(&mut self, account: &Account, tokens: u64, now: Time) {
        let Some(first_output) = account.story.committed else { return };
        let Some(target) = target_of(account, Latency::Tpot) else { return };
        let taken = (now - first_output).saturating_sub(self.client_delay);
        if taken > target.mul_f64(2.0 * tokens as f64) + LOST_TIME {
            self.count(account, Latency::Tpot, Duration::MAX);
        }
    }

    pub fn handle_end(&mut self, account: &Account, now: Time) {
        let story = &account.story;
        let Some(model) = &story.model else { return };
        if !account.uses_engine() {
            return;
        }
        let usage = story.bill().usage;
        with_tier(account, |tier| {
            tier.requests += 1;
            tier.tokens += usage.input_tokens + usage.output_tokens;
        });
        if let Some(code) = story.error()
            && code.is_unserved(story.status())
        {
            self.count_unserved(account, code.name(), holdup_of(code));
        }

        let outcome = story.outcome();
        let waited = now.saturating_sub(account.started);
        let timeouts = &model.pool.dispatch.scheduler.timeouts;
        match outcome {
            Outcome::Completed => {
                let first_output = story.committed.map_or(waited, |first| first - account.started);
                timeouts.note_answer(story.client, first_output, waited, now);
            }
            Outcome::Cancelled if story.prepared.is_some() => {
                let has_timed_out = timeouts.note_departure(story.client, waited, story.committed.is_some(), now);
                self.handle_departure(account, has_timed_out, waited, now);
            }
            _ => {}
        }

        let tokens = story.per_sequence(usage.output_tokens);
        match story.committed {
            Some(first_output) => {
                // Whoever leaves was waiting for one more token.
                let gaps = if outcome == Outcome::Cancelled { tokens } else { tokens.saturating_sub(1) };
                self.count_stream(account, now.saturating_sub(first_output + self.client_delay), gaps);
            }
            None if outcome == Outcome::Completed => self.count_whole_answer(account, waited, tokens),
            None => {}
        }
    }

    fn count_stream(&mut self, account: &Account, decoding: Duration, gaps: u64) {
        if gaps > 0 {
            let tpot = decoding.div_f64(gaps as f64);
            with_tier(account, |tier| tier.times[Latency::Tpot as usize].record(tpot));
            self.count(account, Latency::Tpot, tpot);
        }
    }

    /// An unstreamed answer shows only when it was sent to its replica, and whether all of it was in time.
    fn count_whole_answer(&mut self, account: &Account, waited: Duration, tokens: u64) {
        let sent = account.story.attempt_log.last().map_or(waited, |attempt| attempt.began);
        self.count(account, Latency::Ttft, sent);
        if tokens > 1 {
            let allowed_ttft = target_of(account, Latency::Ttft).unwrap_or(sent).max(sent);
            let decoding = waited.saturating_sub(allowed_ttft);
            self.count(account, Latency::Tpot, decoding.div_f64(tokens as f64));
        }
    }

    /// People stop answers all the time, so a departure counts only after an unusual wait, or at the client's timeout.
    fn handle_departure(&mut self, account: &Account, has_timed_out: bool, waited: Duration, now: Time) {
        let is_unusual = has_timed_out || self.is_replica_silent;
        if account.story.committed.is_some() {
            let has_cause = is_unusual || self.last_silence >= HUNG;
            let kept_up = self.client_delay < waited / 2;
            if has_cause && kept_up {
                self.count_unserved(account, "abandoned", self.decoding_holdup(account));
            }
            return;
        }
        let is_late = self.has_counted_ttft || waited > self.fair_wait(account);
        if is_unusual || is_late || self.was_slow {
            self.count_unserved(account, "abandoned", self.first_output_holdup(account, now));
            self.handle_first_output(account, now.max(account.started));
        } else if let Some(model) = &account.story.model {
            account.stats.borrow_mut().pool(&model.pool.name).left_early += 1;
        }
    }

    /// How long the client can be expected to wait with nothing.
    fn fair_wait(&self, account: &Account) -> Duration {
        let Some(ttft) = target_of(account, Latency::Ttft) else { return PATIENCE };
        let tpot = target_of(account, Latency::Tpot).unwrap_or_default();
        PATIENCE.min(ttft + tpot.saturating_mul(self.unseen_output))
    }

    pub fn count_unserved(&mut self, account: &Account, cause: &'static str, holdup: Holdup) {
        if self.is_unserved {
            return;
        }
        self.is_unserved = true;
        if let Some(model) = &account.story.model {
            *account.stats.borrow_mut().pool(&model.pool.name).unserved.entry((cause, holdup)).or_default() += 1;
        }
        with_tier(account, |tier| tier.unserved += 1);
        self.blame(account, holdup);
    }

    /// A failure has been counted against its replica already, but slowness shows only here.
    fn blame(&mut self, account: &Account, holdup: Holdup) {
        if holdup != Holdup::SlowReplica || self.has_blamed_replica {
            return;
        }
        self.has_blamed_replica = true;
        if let Some(attempt) = account.story.attempt_log.last() {
            attempt.replica.failings.note(Failing::Slow);
        }
    }

    /// Counts `time` as meeting or missing the request's target, if it has one.
    fn count(&mut self, account: &Account, latency: Latency, time: Duration) {
        let Some(target) = target_of(account, latency) else { return };
        let has_counted = match latency {
            Latency::Ttft => &mut self.has_counted_ttft,
            Latency::Tpot => &mut self.has_counted_tpot,
        };
        if *has_counted {
            return;
        }
        *has_counted = true;

        if time <= median_target_of(account, latency).unwrap_or(target) {
            return with_tier(account, |tier| tier.tallies[latency as usize].met += 1);
        }
        let holdup = match latency {
            Latency::Ttft => self.first_output_holdup(account, account.started + time),
            Latency::Tpot => self.decoding_holdup(account),
        };
        let is_missed = time > target;
        if is_missed {
            self.blame(account, holdup);
        }
        with_tier(account, |tier| {
            let tally = &mut tier.tallies[latency as usize];
            tally.holdups[holdup as usize] += 1;
            if is_missed {
                tally.missed += 1;
            } else {
                tally.met += 1;
                tally.above_median += 1;
            }
        });
    }
}

fn target_of(account: &Account, latency: Latency) -> Option<Duration> {
    let target = latency.target(account.caller.as_ref()?.tier_rules())?;
    let scale = match latency {
        Latency::Ttft => ttft_scale(account.story.prompt_tokens),
        Latency::Tpot => 1.0,
    };
    Some(target.mul_f64(scale))
}

/// Only the TTFT of a request with no tier has a second, stricter target.
fn median_target_of(account: &Account, latency: Latency) -> Option<Duration> {
    let has_median = latency == Latency::Ttft && account.caller.as_ref()?.tier.is_none();
    has_median.then(|| REFERENCE_MEDIAN_TTFT.mul_f64(ttft_scale(account.story.prompt_tokens)))
}

fn with_tier(account: &Account, change: impl FnOnce(&mut TierStats)) {
    let (Some(model), Some(caller)) = (&account.story.model, &account.caller) else { return };
    let mut stats = account.stats.borrow_mut();
    let tier = stats.pool(&model.pool.name).tiers.entry(caller.tier_name()).or_default();
    tier.tier = caller.tier_rules();
    change(tier);
}

fn holdup_of(code: Code) -> Holdup {
    match code {
        Code::Overloaded => Holdup::Others,
        Code::BuffersFull | Code::QuotaUnavailable | Code::ShuttingDown | Code::Internal | Code::AnswerTooLarge => {
            Holdup::Gateway
        }
        _ => Holdup::Failure,
    }
}
