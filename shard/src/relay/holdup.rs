//! Finds where most of a late request's time went.

use scheduler::Time;

use super::account::Account;
use super::latency::{HUNG, LatencyTracker};
use crate::reporting::punctuality::Holdup;
use crate::reporting::record::{AttemptEnd, AttemptRecord};

/// Seconds, by [`Holdup`].
#[derive(Default)]
struct TimeSpent([f32; Holdup::ALL.len()]);

impl TimeSpent {
    fn add(&mut self, holdup: Holdup, seconds: f32) {
        self.0[holdup as usize] += seconds;
    }

    fn largest(&self) -> Holdup {
        let seconds = |holdup: &Holdup| self.0[*holdup as usize];
        Holdup::ALL.into_iter().max_by(|a, b| seconds(a).total_cmp(&seconds(b))).expect("there are some")
    }
}

impl LatencyTracker {
    /// The largest part of the time before the first output.
    pub fn first_output_holdup(&self, account: &Account, now: Time) -> Holdup {
        let story = &account.story;
        let uploading = (account.received - account.started).saturating_sub(account.backlog);
        let preparing = story.prepared.unwrap_or(now).saturating_sub(account.received);
        let present_wait = now.saturating_sub(story.queued_at.unwrap_or(now));
        let mut spent = TimeSpent::default();
        spent.add(Holdup::Upload, uploading.as_secs_f32());
        spent.add(Holdup::Gateway, (account.backlog + preparing).as_secs_f32());
        spent.add(Holdup::Others, (story.queued + present_wait).as_secs_f32());
        for attempt in &story.attempt_log {
            self.add_attempt(account, attempt, now, &mut spent);
        }
        spent.largest()
    }

    fn add_attempt(&self, account: &Account, attempt: &AttemptRecord, now: Time, spent: &mut TimeSpent) {
        let so_far = now.saturating_sub(account.started + attempt.began);
        let duration = if attempt.end == AttemptEnd::Open { so_far } else { attempt.duration.min(so_far) };
        let seconds = duration.as_secs_f32();
        let is_last = attempt.number == account.story.attempts;
        if attempt.end.is_failure() || (is_last && self.is_replica_silent) {
            spent.add(Holdup::Failure, seconds);
        } else if is_last && self.is_replica_slow(account) {
            spent.add(Holdup::SlowReplica, seconds);
        } else if matches!(attempt.end, AttemptEnd::GaveWay(_)) {
            spent.add(Holdup::Others, seconds);
        } else if self.waits_for_whole_answer() && attempt.end == AttemptEnd::Left {
            // An unstreamed answer spends its time in steps, which others lengthen.
            spent.add(Holdup::Others, seconds);
        } else {
            let grounds = &attempt.grounds;
            let behind_others = seconds.min(grounds.backlog + grounds.step);
            let own_prefill = (seconds - behind_others).min(grounds.prefill);
            spent.add(Holdup::Others, behind_others);
            spent.add(Holdup::OwnPrefill, own_prefill);
            spent.add(Holdup::Unexplained, seconds - behind_others - own_prefill);
        }
    }

    /// What held up the tokens after the first.
    pub fn decoding_holdup(&self, account: &Account) -> Holdup {
        let story = &account.story;
        let is_committed = story.committed.is_some();
        let mut failures = story.attempt_log.iter().filter(|attempt| attempt.end.is_failure());
        // A stream's tokens wait only for an attempt that broke after its first. An unstreamed answer waits for any.
        let has_failed = failures.any(|attempt| attempt.first_token.is_some() || !is_committed);
        let has_hung = self.is_replica_silent || (is_committed && self.last_silence >= HUNG);
        if has_failed || has_hung {
            Holdup::Failure
        } else if self.is_replica_slow(account) {
            Holdup::SlowReplica
        } else {
            Holdup::Others
        }
    }

    fn is_replica_slow(&self, account: &Account) -> bool {
        self.was_slow || account.story.attempt_log.last().is_some_and(|attempt| attempt.replica.failings.is_slow())
    }
}
