//! How a [`Relay`] goes from one state of a split to the next.

use scheduler::Time;
use scheduler::attempt::Lease;
use scheduler::retry::Fault;

use super::machine::{Leg, Relay};
use super::stop::{Stop, cause_of, fault_of};
use super::story::Work;
use crate::api::error::Code;
use crate::reporting::record::{AttemptEnd, Part};
use crate::wire::http::response::ResponseHead;

impl Relay<'_> {
    /// The prefill replica has replied.
    pub(super) fn hand_over(&mut self, head: &ResponseHead, body: &[u8], now: Time) {
        let (Some(split), Some(plan)) = (&mut self.split, &self.plan) else { return };
        let cached_tokens = match split.handle_reply(plan.order.call.route, head, body) {
            Ok(cached_tokens) => cached_tokens,
            Err(error) => return self.end_attempt(Err(error.into()), now),
        };
        split.lease = self.leg.take().map(|leg| leg.attempt.hand_over(cached_tokens, now));
        let (booking, grounds) = *split.second_leg.take().expect("a prefill has a second leg");
        self.note_leg_end(AttemptEnd::Completed, now);
        self.account.story.prefill_cached = Some(cached_tokens);
        self.begin_leg(booking.begin(now), Part::Decode, grounds, false, now);
    }

    /// Handles a leg of a split request that stops before any output. That costs no retry, unless the
    /// replica that was to answer has failed in a way that no transfer could cause.
    pub(super) fn goes_on_unsplit(&mut self, stop: &Stop, now: Time) -> bool {
        let (Some(split), Some(plan), Some(leg)) = (&mut self.split, &mut self.plan, &self.leg) else { return false };
        let (part, replica, story) = (leg.part, leg.attempt.engine().id, &mut self.account.story);
        let error = match stop {
            Stop::Error(error) if error.code != Code::ShuttingDown && part != Part::Whole => error,
            _ => {
                if part == Part::Decode {
                    story.work = story.work.or(matches!(stop, Stop::Left).then(Work::default));
                    // A replica that is told of a hang-up lets the other's blocks go.
                    split.lease.take_if(|_| leg.is_sent).into_iter().for_each(Lease::release);
                }
                return false;
            }
        };
        (story.prefill_cached, split.second_leg, split.changes) = (None, None, Vec::new());
        self.account.stats.borrow_mut().pool(&self.pool.name).failed_splits += 1;
        if error.code == Code::EngineError && (400..500).contains(&error.status) {
            // A replica that refuses the request lets the other's blocks go.
            split.lease.iter_mut().for_each(Lease::free);
        }
        let may_be_transfer =
            matches!((error.code, error.status), (Code::EngineError, 400 | 500 | 502) | (Code::ReplicaTimeout, _));
        if part == Part::Decode && !may_be_transfer {
            self.split = None;
            return false;
        }
        plan.request.start_again(self.limits.silence_timeout, now);
        split.doubted = (part == Part::Decode).then_some(replica);
        plan.request.returns_to = split.doubted;
        let Some(Leg { attempt, .. }) = self.leg.take() else { return false };
        tracing::warn!(
            request_id = self.account.request_id,
            replica = attempt.engine().name,
            status = error.status,
            cause = cause_of(error),
            "a split request goes on unsplit"
        );
        if part == Part::Prefill && fault_of(error) != Fault::Request {
            attempt.fail(fault_of(error), now);
        }
        self.note_leg_end(AttemptEnd::Failed(error.code), now);
        true
    }

    /// The present attempt has output, which shows what became of the prefill replica's part.
    pub(super) fn end_split(&mut self) {
        let (Some(split), Some(leg)) = (self.split.take(), &self.leg) else { return };
        match split.lease {
            Some(lease) if leg.part == Part::Decode => lease.release(),
            Some(lease) if split.doubted == Some(leg.attempt.engine().id) => lease.fail(),
            _ => {}
        }
    }
}
