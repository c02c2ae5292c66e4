//! How a [`Relay`] begins an attempt.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use scheduler::Time;
use scheduler::attempt::Attempt;
use scheduler::router::{self, Admission, Grant, Grounds, Refusal};

use super::account::Account;
use super::action::Action;
use super::answer::Answer;
use super::machine::{Leg, Relay};
use super::split::Split;
use crate::reporting::record::{AttemptEnd, AttemptRecord, Part};
use crate::reporting::stats::Decision;

impl Relay<'_> {
    pub(super) fn admit(&mut self, now: Time) {
        let (Some(plan), dispatch) = (&mut self.plan, &self.pool.dispatch) else { return };
        plan.request.explain = self.account.stats.borrow_mut().wants_decision(now);
        let admission = router::admit(&dispatch.scheduler, &dispatch.replicas.load().candidates, &plan.request, now);
        match admission {
            Admission::Granted(grant) => self.seat(Ok(grant), now),
            Admission::Refused(refusal) => self.seat(Err(refusal), now),
            Admission::Wait => {
                self.account.story.queued_at = Some(now);
                self.action = Some(Action::Queue(Arc::clone(dispatch), plan.ticket(now)));
            }
        }
    }

    pub(super) fn seat(&mut self, admitted: Result<Grant, Refusal>, now: Time) {
        let Some(plan) = &mut self.plan else { return };
        let Grant { attempt, grounds, second_leg, must_load_adapter, explanation } =
            match admitted.map_err(|refusal| plan.explain(refusal)) {
                Ok(grant) => grant,
                Err(error) => return self.give_up(error, now),
            };
        let Account { stats, story, request_id, received, .. } = &mut *self.account;
        if story.attempts == 0 {
            plan.note_wait(story.queued, now);
        }
        if let Some(candidates) = explanation {
            stats.borrow_mut().add_decision(Decision {
                time: SystemTime::now(),
                request_id: request_id.clone(),
                tenant: Arc::clone(&plan.order.tenant.name),
                pool: Arc::clone(&self.pool.name),
                prompt_tokens: plan.request.demand.prompt_tokens(),
                queued: story.queued,
                candidates,
            });
        }
        if story.attempts == 0 {
            stats.borrow_mut().overhead.record(now.saturating_sub(*received + story.queued));
        }
        let part = second_leg.map_or(Part::Whole, |second_leg| {
            stats.borrow_mut().pool(&self.pool.name).splits += 1;
            plan.request.cached_before = Some(second_leg.0.cached_tokens());
            self.split = Some(Split::new(plan.order.call.route, second_leg));
            Part::Prefill
        });
        self.begin_leg(attempt, part, grounds, must_load_adapter, now);
    }

    pub(super) fn begin_leg(
        &mut self,
        attempt: Attempt,
        part: Part,
        grounds: Grounds,
        must_load_adapter: bool,
        now: Time,
    ) {
        let (Some(plan), Account { story, started, .. }) = (&mut self.plan, &mut *self.account) else { return };
        // The replica may have been removed since the snapshot that the grant came from.
        let Some(endpoint) = self.pool.dispatch.replicas.load().endpoints.get(&attempt.engine().id).cloned() else {
            plan.request.retry(attempt.engine().id, self.limits.silence_timeout, now);
            (self.split, story.prefill_cached) = (None, None);
            drop(attempt);
            return self.admit(now);
        };
        (story.attempts, story.is_replica_silent) = (story.attempts + 1, false);
        story.add_leg(AttemptRecord {
            number: story.attempts,
            replica: Arc::clone(attempt.engine()),
            part,
            grounds,
            queue: story.queued.saturating_sub(story.attempt_log.iter().map(|leg| leg.queue).sum()),
            began: now - *started,
            headers: None,
            first_token: None,
            duration: Duration::ZERO,
            end: AttemptEnd::Open,
            status: None,
        });
        self.leg = Some(Leg {
            attempt,
            endpoint,
            part,
            heard_at: now,
            is_sent: false,
            has_met_404: false,
            answer: Answer::Awaited,
        });
        self.send(must_load_adapter);
    }

    pub(super) fn send(&mut self, must_load_adapter: bool) {
        let (Some(plan), Some(Leg { endpoint, .. })) = (&self.plan, &self.leg) else { return };
        let changes =
            plan.resume.as_ref().map(|resume| &resume.changes).or(self.split.as_ref().map(|split| &split.changes));
        let span =
            self.account.sender.trace.and_then(|trace| Some((trace.id, trace.span_of(self.account.story.attempts)?)));
        self.action = Some(match plan.order.adapter().filter(|_| must_load_adapter) {
            Some(source) => Action::LoadAdapter(Arc::clone(endpoint), Box::new(source.clone())),
            None => {
                Action::Send(Arc::clone(endpoint), plan.order.message(endpoint, changes.map_or(&[], |it| it), span))
            }
        });
    }
}
