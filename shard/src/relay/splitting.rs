//! How a [`Relay`] goes from one state of a [`Split`] to the next.

use std::time::Duration;

use scheduler::Time;
use scheduler::attempt::Silence;
use scheduler::retry::Fault;
use scheduler::speed::Transfer;

use super::machine::{OpenAttempt, REVIEW_INTERVAL, Relay};
use super::split::{PrefillReply, Split};
use super::stop::{Stop, cause_of, fault_of};
use super::story::{Prefill, WorkDone};
use crate::api::error::{ApiError, Code};
use crate::reporting::record::{AttemptEnd, Part};
use crate::wire::http::response::ResponseHead;

impl Relay<'_> {
    /// What the present attempt's replica is asked to do. Anything but the whole makes the attempt a leg.
    pub(super) fn part(&self) -> Part {
        self.split.as_deref().map_or(Part::Whole, Split::part)
    }

    /// Goes from the first leg to the second.
    pub(super) fn handle_prefill_reply(&mut self, head: &ResponseHead, body: &[u8], now: Time) {
        let Some(plan) = &self.plan else { return };
        let PrefillReply { transfer, cached_tokens } = match PrefillReply::read(plan.order.call.route, head, body) {
            Ok(reply) => reply,
            Err(error) => return self.stop_attempt(error.into(), now),
        };
        let (mut split, first_leg) = self.take_leg();
        let Split::Prefill { second_leg, .. } = *split else { unreachable!("only a first leg has such a reply") };
        let lease = first_leg.attempt.hand_over(cached_tokens, now);
        *split = Split::Decode { lease, changes: vec![transfer] };
        self.split = Some(split);
        self.log_attempt_end(AttemptEnd::Completed, now);
        self.account.story.prefill = Prefill::Remote { cached_tokens };

        let (booking, grounds) = *second_leg;
        self.begin_attempt(booking.begin(now), grounds, false, now);
    }

    /// The present attempt has output, which shows what became of the prefill replica's part.
    pub(super) fn finish_split(&mut self) {
        let Some(split) = self.split.take() else { return };
        let answering = self.current.as_ref().map(OpenAttempt::engine_id);
        match *split {
            Split::Decode { lease, .. } => lease.release(),
            Split::Undone { lease, decoder } if answering == Some(decoder) => lease.fail(),
            Split::Prefill { .. } | Split::Undone { .. } => {}
        }
    }

    /// A leg has failed in a way that the split may have caused. Readies the request to start again whole,
    /// which costs no retry.
    pub(super) fn undo_split(&mut self, error: &ApiError, now: Time) {
        self.note_failed_split(error);
        let (mut split, leg) = self.take_leg();
        let Some(plan) = &mut self.plan else { return };
        plan.request.start_again(self.limits.silence_timeout, now);
        tracing::warn!(
            request_id = self.account.request_id,
            replica = leg.attempt.engine().name,
            status = error.status,
            cause = cause_of(error),
            "a split request goes on unsplit"
        );
        if let Split::Decode { lease, .. } = *split {
            // Either replica may be at fault, so neither is blamed yet.
            let decoder = leg.engine_id();
            plan.request.returns_to = Some(decoder);
            *split = Split::Undone { lease, decoder };
            self.split = Some(split);
        } else {
            let fault = fault_of(error);
            if fault != Fault::Request {
                leg.attempt.fail(fault, now);
            }
        }
        self.log_attempt_end(AttemptEnd::Failed(error.code), now);
    }

    /// A leg stops for a reason that the split did not cause, and is then ended as any attempt is.
    pub(super) fn abort_split(&mut self, stop: &Stop) {
        if let Stop::Error(error) = stop
            && error.code != Code::ShuttingDown
        {
            self.note_failed_split(error);
            self.split = None;
            return;
        }
        let Some(split) = self.split.take() else { return };
        let Split::Decode { lease, .. } = *split else { return };
        if matches!(stop, Stop::Left) {
            // The prefill has been done, so the prompt is billed.
            self.account.story.work.get_or_insert_with(WorkDone::default);
        }
        // A replica that is told of a hang-up lets the other's blocks go.
        if self.current.as_ref().is_some_and(|current| current.is_sent) {
            lease.release();
        }
    }

    /// The present attempt has been `quiet`. Says whether it is a leg that has to end for that.
    pub(super) fn handle_silent_leg(&mut self, silence: Silence, quiet: Duration) -> bool {
        let is_overdue = self.current.as_ref().is_some_and(|current| current.attempt.is_overdue());
        let is_hopeless = matches!(silence, Silence::Lost | Silence::Stalled);
        match self.split.as_deref_mut() {
            Some(Split::Prefill { .. }) => is_hopeless || is_overdue,
            Some(Split::Decode { lease, .. }) => {
                let is_stuck = is_overdue && lease.is_held();
                // An unstreamed answer gives no sign that its KV has been read, but by now that is most likely.
                if self.latency.waits_for_whole_answer() && !is_stuck && quiet > REVIEW_INTERVAL {
                    lease.free();
                }
                is_hopeless || (is_stuck && quiet > Transfer::HANDSHAKE)
            }
            Some(Split::Undone { .. }) | None => false,
        }
    }

    fn note_failed_split(&mut self, error: &ApiError) {
        self.account.story.prefill = Prefill::Local;
        self.account.stats.borrow_mut().pool(&self.pool.name).failed_splits += 1;
        // A replica that refuses the request lets the other's blocks go.
        let is_refusal = error.code == Code::EngineError && (400..500).contains(&error.status);
        if is_refusal && let Some(Split::Decode { lease, .. }) = self.split.as_deref_mut() {
            lease.free();
        }
    }

    fn take_leg(&mut self) -> (Box<Split>, OpenAttempt) {
        let split = self.split.take().expect("a leg is part of a split");
        let leg = self.current.take().expect("a leg is an open attempt");
        (split, leg)
    }
}
