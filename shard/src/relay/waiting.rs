//! What a [`Relay`] does as time passes with nothing from a replica.

use std::time::Duration;

use scheduler::Time;
use scheduler::attempt::{Lease, Silence};
use scheduler::speed::Transfer;

use super::latency::HUNG;
use super::machine::{REVIEW_INTERVAL, Relay};
use super::split::Split;
use super::stop::silent_for;
use crate::reporting::punctuality::Holdup;
use crate::reporting::record::Part;
use crate::settings::Limits;
use crate::wire::sse;

impl Relay<'_> {
    pub(super) fn handle_timeout(&mut self, now: Time) {
        let (Limits { keep_alive_interval, silence_timeout, .. }, story) = (self.limits, &mut self.account.story);
        let begins = now >= self.begins_at;
        if begins {
            (self.begins_at, self.stream_headers, story.has_begun) = (Time::MAX, Some(Vec::new()), true);
        }
        if begins || now >= self.spoke_at + keep_alive_interval {
            self.spoke_at = now;
            self.outbox.extend_from_slice(if story.has_begun { sse::KEEP_ALIVE } else { &[] });
        }
        let Some(leg) = self.leg.as_mut().filter(|leg| now >= leg.attempt.next_look(silence_timeout)) else {
            return self.review(false, now);
        };
        let has_comments = leg.answer.stream().is_some_and(|stream| stream.events.progress.has_comments);
        let (verdict, quiet) = (leg.attempt.handle_silence(silence_timeout, has_comments, now), now - leg.heard_at);
        let is_unread = |split: &Split| split.lease.as_ref().is_none_or(Lease::is_held);
        let is_stuck_split =
            self.split.as_deref().is_some_and(is_unread) && leg.part != Part::Whole && leg.attempt.is_overdue();
        // An unstreamed answer gives no sign that its KV has been read, but that has most likely happened by now.
        let is_second_leg = leg.part == Part::Decode;
        if is_second_leg && story.unseen_output > 0 && !is_stuck_split && quiet > REVIEW_INTERVAL {
            self.split.iter_mut().flat_map(|split| &mut split.lease).for_each(Lease::free);
        }
        let is_split = leg.part != Part::Whole && self.split.is_some();
        self.review(false, now);
        match verdict {
            Silence::TimedOut(time) => self.end_attempt(Err(silent_for(time).into()), now),
            Silence::Lost | Silence::Stalled if is_split => self.end_attempt(Err(silent_for(quiet).into()), now),
            _ if is_stuck_split && (!is_second_leg || quiet > Transfer::HANDSHAKE) => {
                self.end_attempt(Err(silent_for(quiet).into()), now);
            }
            Silence::Lost | Silence::Stalled => self.escape(verdict == Silence::Lost, quiet, now),
            Silence::Bearable => {}
        }
    }

    /// A silence that the replica's counters explain may be hidden output, so it says nothing of the pace.
    pub(super) fn review(&mut self, has_event: bool, now: Time) {
        self.reviewed_at = now;
        let is_silent = self.leg.as_ref().is_some_and(|leg| leg.attempt.is_overdue());
        let story = &mut self.account.story;
        story.is_replica_silent = is_silent;
        story.was_slow = self.leg.as_ref().is_some_and(|leg| leg.attempt.is_slow(None, now));
        let quiet = self.leg.as_ref().map_or(Duration::ZERO, |leg| now - leg.heard_at);
        let is_hung = is_silent && quiet >= HUNG;
        // Until then, a replica that has lost the request cannot be told from one that is busy.
        let is_late_stream = story.unseen_output == 0 && quiet >= HUNG / 2;
        match self.leg.as_ref().and_then(|leg| leg.answer.relayed()).map(|events| &events.progress) {
            Some(progress) if has_event || is_silent => {
                let earlier = story.work.map_or(0, |work| work.earlier_tokens);
                let tokens = (earlier + progress.running.output_tokens().unwrap_or(progress.tally.events))
                    / story.sequences.max(1);
                self.account.judge_pace(tokens, now);
            }
            None if is_late_stream || is_silent || self.leg.is_none() => self.account.judge_wait(now),
            _ => {}
        }
        if is_hung {
            self.account.let_down("hung", Holdup::Failure);
        }
    }
}
