//! Counts a request against its tier's targets as soon as the result is sure, so that one which waits too
//! long shows while it is still open.

use std::time::Duration;

use scheduler::Time;
use scheduler::failings::Failing;
use scheduler::request::ttft_scale;

use super::account::Account;
use crate::api::error::Code;
use crate::reporting::punctuality::{Holdup, Latency, REFERENCE_MEDIAN_TTFT};
use crate::reporting::record::{AttemptEnd, AttemptRecord, Outcome};
use crate::reporting::stats::TierStats;

/// Whatever its targets, a client that leaves with nothing after this long has been let down. It allows for a
/// timeout of ten seconds, which began before we had the request.
const PATIENCE: Duration = Duration::from_millis(9_500);
/// Nobody expects a replica to send nothing for this long, once it is overdue or has begun.
pub(super) const HUNG: Duration = Duration::from_secs(5);
/// An open stream that has taken this long beyond twice its target is past catching up.
const LOST_TIME: Duration = Duration::from_secs(2);

impl Account {
    fn target(&self, latency: Latency) -> Option<Duration> {
        let scale = if latency == Latency::Ttft { ttft_scale(self.story.prompt_tokens) } else { 1.0 };
        Some(latency.target(self.caller.as_ref()?.tenant.tier)?.mul_f64(scale))
    }

    /// When the first output is due, until it has been judged.
    pub(super) fn output_due(&self) -> Option<Time> {
        Some(self.started + self.target(Latency::Ttft).filter(|_| !self.story.is_judged[Latency::Ttft as usize])?)
    }

    pub(super) fn judge_first_output(&mut self, now: Time) {
        let ttft = now - self.started;
        self.with_tier(|tier| tier.times[Latency::Ttft as usize].record(ttft));
        self.judge(Latency::Ttft, ttft, |account| account.holdup(now));
    }

    /// It has had no output, and is either a stream or has no replica at work on it.
    pub(super) fn judge_wait(&mut self, now: Time) {
        if self.output_due().is_some_and(|due| now > due) {
            self.judge(Latency::Ttft, now - self.started, |account| account.holdup(now));
        }
    }

    /// An open stream has had `tokens` for each of its sequences.
    pub(super) fn judge_pace(&mut self, tokens: u64, now: Time) {
        let Some((first, target)) = self.story.committed.zip(self.target(Latency::Tpot)) else { return };
        if (now - first).saturating_sub(self.story.client_delay) > target.mul_f64(2.0 * tokens as f64) + LOST_TIME {
            self.judge(Latency::Tpot, Duration::MAX, Self::stream_holdup);
        }
    }

    pub(super) fn judge_end(&mut self, output_tokens: u64, now: Time) {
        let Some(model) = self.story.model.clone().filter(|_| self.route.is_some_and(|route| route.form.is_some()))
        else {
            return;
        };
        let ((outcome, status, error), waited) = (self.story.outcome(), now.saturating_sub(self.started));
        let tokens = output_tokens / self.story.sequences.max(1);
        let first_output = self.story.committed.map(|first| first - self.started);
        let timeouts = &model.pool.dispatch.scheduler.timeouts;
        let is_admitted = self.story.prepared.is_some();
        self.with_tier(|tier| tier.requests += 1);
        if let Some(code) = error.filter(|code| code.is_unserved(status)) {
            self.let_down(code.name(), holdup_of(code));
        }
        if outcome == Outcome::Completed {
            timeouts.note_answer(self.story.client, first_output.unwrap_or(waited), waited, now);
        }
        if outcome == Outcome::Cancelled && is_admitted {
            let has_timed_out = timeouts.note_departure(self.story.client, waited, first_output.is_some(), now);
            self.judge_departure(has_timed_out, waited, now);
        }
        match self.story.committed {
            Some(first) => {
                // Whoever leaves was waiting for one more.
                let gaps = tokens.saturating_sub(u64::from(outcome != Outcome::Cancelled));
                if gaps > 0 {
                    let tpot = now.saturating_sub(first + self.story.client_delay).div_f64(gaps as f64);
                    self.with_tier(|tier| tier.times[Latency::Tpot as usize].record(tpot));
                    self.judge(Latency::Tpot, tpot, Self::stream_holdup);
                }
            }
            None if outcome == Outcome::Completed => {
                // An unstreamed answer shows only when it was sent to its replica, and whether all of it was in time.
                let sent = self.story.attempt_log.last().map_or(waited, |leg| leg.began);
                self.judge(Latency::Ttft, sent, |account| account.holdup(account.started + sent));
                let decoding = waited.saturating_sub(self.target(Latency::Ttft).unwrap_or(sent).max(sent));
                if tokens > 1 {
                    self.judge(Latency::Tpot, decoding.div_f64(tokens as f64), Self::stream_holdup);
                }
            }
            None => {}
        }
    }

    /// People stop answers all the time, so a departure counts only after an unusual wait, or at the client's timeout.
    fn judge_departure(&mut self, has_timed_out: bool, waited: Duration, now: Time) {
        let story = &self.story;
        let is_unusual = has_timed_out || story.is_replica_silent;
        if story.committed.is_some() {
            if (is_unusual || story.last_silence >= HUNG) && story.client_delay < waited / 2 {
                self.let_down("abandoned", self.stream_holdup());
            }
            return;
        }
        let answer = self.target(Latency::Tpot).unwrap_or_default().saturating_mul(story.unseen_output);
        let due = self.target(Latency::Ttft).map_or(PATIENCE, |ttft| ttft + answer);
        if is_unusual || story.is_judged[Latency::Ttft as usize] || story.was_slow || waited > due.min(PATIENCE) {
            self.let_down("abandoned", self.holdup(now));
            self.judge_first_output(now.max(self.started));
        } else if let Some(model) = &story.model {
            self.stats.borrow_mut().pool(&model.pool.name).left_early += 1;
        }
    }

    /// Counts the request as unserved, once.
    pub(super) fn let_down(&mut self, cause: &'static str, holdup: Holdup) {
        if std::mem::replace(&mut self.story.is_let_down, true) {
            return;
        }
        if let Some(model) = &self.story.model {
            *self.stats.borrow_mut().pool(&model.pool.name).unserved.entry((cause, holdup)).or_default() += 1;
        }
        self.with_tier(|tier| tier.unserved += 1);
        self.blame(holdup);
    }

    /// A failure has been counted against its replica already, but slowness shows only here.
    fn blame(&mut self, holdup: Holdup) {
        if holdup == Holdup::SlowReplica
            && !std::mem::replace(&mut self.story.has_blamed, true)
            && let Some(leg) = self.story.attempt_log.last()
        {
            leg.replica.failings.note(Failing::Slow);
        }
    }

    fn is_replica_slow(&self) -> bool {
        self.story.was_slow || self.story.attempt_log.last().is_some_and(|leg| leg.replica.failings.is_slow())
    }

    fn judge(&mut self, latency: Latency, time: Duration, holdup: impl FnOnce(&Self) -> Holdup) {
        let Some(target) = self.target(latency) else { return };
        if std::mem::replace(&mut self.story.is_judged[latency as usize], true) {
            return;
        }
        let has_median =
            latency == Latency::Ttft && self.caller.as_ref().is_some_and(|caller| caller.tenant.tier.is_none());
        let strictest =
            if has_median { REFERENCE_MEDIAN_TTFT.mul_f64(ttft_scale(self.story.prompt_tokens)) } else { target };
        let holdup = (time > strictest).then(|| holdup(self));
        if let Some(holdup) = holdup.filter(|_| time > target) {
            self.blame(holdup);
        }
        self.with_tier(|tier| {
            let tally = &mut tier.tallies[latency as usize];
            *(if time > target { &mut tally.missed } else { &mut tally.met }) += 1;
            tally.above_median += u64::from(time > strictest && time <= target);
            holdup.inspect(|&holdup| tally.holdups[holdup as usize] += 1);
        });
    }

    fn with_tier(&self, change: impl FnOnce(&mut TierStats)) {
        if let (Some(model), Some(caller)) = (&self.story.model, &self.caller) {
            let mut stats = self.stats.borrow_mut();
            let tier = stats.pool(&model.pool.name).tiers.entry(caller.tenant.tier_name.clone()).or_default();
            tier.tier = caller.tenant.tier;
            change(tier);
        }
    }

    /// The largest part of the time before the first output.
    fn holdup(&self, now: Time) -> Holdup {
        let (story, mut parts) = (&self.story, [0.0; Holdup::ALL.len()]);
        let mut add = |holdup: Holdup, seconds: f32| parts[holdup as usize] += seconds;
        add(Holdup::Upload, (self.received - self.started).as_secs_f32());
        add(Holdup::Gateway, story.prepared.unwrap_or(now).saturating_sub(self.received).as_secs_f32());
        add(Holdup::Others, (story.queued + now.saturating_sub(story.queued_at.unwrap_or(now))).as_secs_f32());
        for leg in &story.attempt_log {
            let so_far = now.saturating_sub(self.started + leg.began);
            let mut left = if leg.end == AttemptEnd::Open { so_far } else { leg.duration.min(so_far) }.as_secs_f32();
            let is_silent = story.is_replica_silent && leg.number == story.attempts;
            let failure = if is_silent || has_failed(leg) { left } else { 0.0 };
            let others = leg.grounds.backlog + leg.grounds.step;
            let slowness = if leg.number == story.attempts && self.is_replica_slow() { left } else { 0.0 };
            // An unstreamed answer spends its time in steps, which others lengthen.
            let others = if story.unseen_output > 0 && leg.end == AttemptEnd::Left { left } else { others };
            for (holdup, most) in [
                (Holdup::Failure, failure),
                (Holdup::SlowReplica, slowness),
                (Holdup::Others, others),
                (Holdup::OwnPrefill, leg.grounds.prefill),
                (Holdup::Unexplained, left),
            ] {
                add(holdup, left.min(most));
                left -= left.min(most);
            }
        }
        Holdup::ALL
            .into_iter()
            .max_by(|&a, &b| parts[a as usize].total_cmp(&parts[b as usize]))
            .expect("there are some")
    }

    fn stream_holdup(&self) -> Holdup {
        let has_broken = self.story.attempt_log.iter().any(|leg| leg.first_token.is_some() && has_failed(leg));
        // An unstreamed answer that was tried again is late for that.
        let story = &self.story;
        let was_retried = story.committed.is_none() && story.attempt_log.iter().any(has_failed);
        let has_hung = story.is_replica_silent || (story.committed.is_some() && story.last_silence >= HUNG);
        if has_broken || was_retried || has_hung {
            Holdup::Failure
        } else if self.is_replica_slow() {
            Holdup::SlowReplica
        } else {
            Holdup::Others
        }
    }
}

fn has_failed(leg: &AttemptRecord) -> bool {
    leg.end.is_failure()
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
