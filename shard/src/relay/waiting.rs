//! What a [`Relay`] does as time passes: it keeps the client waiting, and looks at a silent replica.

use scheduler::Time;
use scheduler::attempt::Silence;

use super::latency::HUNG;
use super::machine::Relay;
use super::stop::silent_for;
use crate::reporting::punctuality::Holdup;
use crate::wire::sse;

impl Relay<'_> {
    pub(super) fn handle_timeout(&mut self, now: Time) {
        self.keep_client_waiting(now);
        if self.give_way_if_needed(now) {
            return;
        }
        let timeout = self.limits.silence_timeout;
        let current = match &mut self.current {
            Some(current) if now >= current.attempt.next_look(timeout) => current,
            _ => return self.review(false, now),
        };
        let has_comments = current.answer.stream().is_some_and(|stream| stream.events.progress.has_comments);
        let silence = current.attempt.handle_silence(timeout, has_comments, now);
        let quiet = now - current.heard_at;
        let must_end_leg = self.handle_silent_leg(silence, quiet);
        self.review(false, now);
        match silence {
            Silence::TimedOut(time) => self.stop_attempt(silent_for(time).into(), now),
            _ if must_end_leg => self.stop_attempt(silent_for(quiet).into(), now),
            Silence::Lost | Silence::Stalled => self.escape(silence == Silence::Lost, quiet, now),
            Silence::Bearable => {}
        }
    }

    /// Gives a stream its status line and its comments, as each comes due.
    fn keep_client_waiting(&mut self, now: Time) {
        let story = &mut self.account.story;
        let must_begin = now >= self.begins_at;
        if must_begin {
            self.begins_at = Time::MAX;
            self.stream_headers = Some(Vec::new());
            story.has_begun = true;
        }
        if must_begin || now >= self.spoke_at + self.limits.keep_alive_interval {
            self.spoke_at = now;
            if story.has_begun {
                self.outbox.extend_from_slice(sse::KEEP_ALIVE);
            }
        }
    }

    /// Holds the open request against its targets.
    pub(super) fn review(&mut self, has_event: bool, now: Time) {
        self.reviewed_at = now;
        let Some(current) = &self.current else {
            self.latency.is_replica_silent = false;
            self.latency.was_slow = false;
            return self.latency.check_wait(self.account, now);
        };
        let is_silent = current.attempt.is_overdue();
        let quiet = now - current.heard_at;
        self.latency.is_replica_silent = is_silent;
        self.latency.was_slow = current.attempt.is_slow(None, now);

        if let Some(events) = current.answer.relayed() {
            // A silence that the replica's counters explain may be hidden output, so it says nothing of the pace.
            if has_event || is_silent {
                let story = &self.account.story;
                let earlier_tokens = story.work.map_or(0, |work| work.earlier_tokens);
                let own_tokens = events.progress.running.output_tokens().unwrap_or(events.progress.tally.events);
                self.latency.check_pace(self.account, story.per_sequence(earlier_tokens + own_tokens), now);
            }
        } else {
            // Until then, a replica that has lost the request cannot be told from one that is busy.
            let is_late = !self.latency.waits_for_whole_answer() && quiet >= HUNG / 2;
            if is_late || is_silent {
                self.latency.check_wait(self.account, now);
            }
        }
        if is_silent && quiet >= HUNG {
            self.latency.count_unserved(self.account, "hung", Holdup::Failure);
        }
    }
}
