//! How a [`Relay`] begins an attempt.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use scheduler::Time;
use scheduler::attempt::Attempt;
use scheduler::router::{self, Admission, Grant, Grounds, Refusal};

use super::account::Account;
use super::action::RelayAction;
use super::answer::Answer;
use super::machine::{OpenAttempt, Relay};
use super::split::Split;
use super::story::Prefill;
use crate::reporting::record::{AttemptEnd, AttemptRecord};
use crate::reporting::stats::Decision;

impl Relay<'_> {
    pub(super) fn admit(&mut self, now: Time) {
        let Some(plan) = &mut self.plan else { return };
        let dispatch = &self.pool.dispatch;
        plan.request.explain = self.account.stats.borrow_mut().wants_decision(now);
        let admission = router::admit(&dispatch.scheduler, &dispatch.replicas.load().candidates, &plan.request, now);
        match admission {
            Admission::Granted(grant) => self.handle_grant(grant, now),
            Admission::Refused(refusal) => self.handle_refusal(refusal, now),
            Admission::Wait => {
                self.account.story.queued_at = Some(now);
                // A turn may wait for minutes, which no agent bears without a sign of life.
                let has_yet_to_begin = plan.request.is_streamed && !self.account.story.has_begun;
                if has_yet_to_begin && dispatch.scheduler.sessions.may_hold(&plan.request) {
                    self.begins_at = self.begins_at.min(now + self.limits.keep_alive_interval);
                }
                self.action = Some(RelayAction::Queue(Arc::clone(dispatch), plan.ticket(now)));
            }
        }
    }

    pub(super) fn handle_refusal(&mut self, refusal: Refusal, now: Time) {
        let Some(plan) = &mut self.plan else { return };
        let error = plan.explain(refusal);
        self.give_up(error, now);
    }

    pub(super) fn handle_grant(&mut self, grant: Grant, now: Time) {
        let Some(plan) = &mut self.plan else { return };
        let Grant { attempt, grounds, second_leg, must_load_adapter, explanation } = grant;
        let Account { stats, story, request_id, received, .. } = &mut *self.account;
        if story.attempts == 0 {
            plan.note_wait(story.queued, now);
            stats.borrow_mut().overhead.record(now.saturating_sub(*received + story.queued));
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
        if let Some(second_leg) = second_leg {
            stats.borrow_mut().pool(&self.pool.name).splits += 1;
            plan.request.cached_before = Some(second_leg.0.cached_tokens());
            self.split = Some(Split::begin(plan.order.call.route, second_leg));
        }
        self.begin_attempt(attempt, grounds, must_load_adapter, now);
    }

    pub(super) fn begin_attempt(&mut self, attempt: Attempt, grounds: Grounds, must_load_adapter: bool, now: Time) {
        let endpoint = self.pool.dispatch.replicas.load().endpoints.get(&attempt.engine().id).cloned();
        let Some(endpoint) = endpoint else { return self.pass_over_removed(attempt, now) };
        self.log_attempt(&attempt, grounds, now);
        self.latency.is_replica_silent = false;
        self.current = Some(OpenAttempt {
            attempt,
            endpoint,
            heard_at: now,
            is_sent: false,
            has_met_404: false,
            answer: Answer::Awaited,
        });
        if must_load_adapter {
            self.load_adapter();
        } else {
            self.send();
        }
    }

    /// The attempt's replica has been removed since the snapshot that the grant came from.
    fn pass_over_removed(&mut self, attempt: Attempt, now: Time) {
        let Some(plan) = &mut self.plan else { return };
        plan.request.retry(attempt.engine().id, self.limits.silence_timeout, now);
        if self.split.take().is_some() {
            self.account.story.prefill = Prefill::Local;
        }
        drop(attempt);
        self.admit(now);
    }

    fn log_attempt(&mut self, attempt: &Attempt, grounds: Grounds, now: Time) {
        let part = self.part();
        let story = &mut self.account.story;
        let earlier_waits = story.attempt_log.iter().map(|logged| logged.queue).sum();
        story.attempts += 1;
        story.log_attempt(AttemptRecord {
            number: story.attempts,
            replica: Arc::clone(attempt.engine()),
            part,
            grounds,
            queue: story.queued.saturating_sub(earlier_waits),
            began: now - self.account.started,
            headers: None,
            first_token: None,
            duration: Duration::ZERO,
            end: AttemptEnd::Open,
            status: None,
        });
    }

    /// Has the replica load the request's adapter, after which the request is sent.
    pub(super) fn load_adapter(&mut self) {
        let (Some(plan), Some(current)) = (&self.plan, &self.current) else { return };
        let Some(source) = plan.order.adapter() else { return self.send() };
        self.action = Some(RelayAction::LoadAdapter(Arc::clone(&current.endpoint), Box::new(source.clone())));
    }

    pub(super) fn send(&mut self) {
        let (Some(plan), Some(current)) = (&self.plan, &self.current) else { return };
        let changes = match (&plan.resume, &self.split) {
            (Some(resume), _) => resume.changes.as_slice(),
            (None, Some(split)) => split.changes(),
            (None, None) => &[],
        };
        let traceparent = self.account.sender.trace.and_then(|trace| trace.traceparent(self.account.story.attempts));
        let message = plan.order.message(&current.endpoint, changes, traceparent.as_deref());
        self.action = Some(RelayAction::Send(Arc::clone(&current.endpoint), message));
    }
}
