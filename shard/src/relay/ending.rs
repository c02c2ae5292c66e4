//! How a [`Relay`] ends an attempt, and what it does next.

use std::time::Duration;

use scheduler::Time;
use scheduler::retry::Fault;

use super::account::Account;
use super::action::{Action, Last, Moving};
use super::machine::{Leg, Relay};
use super::outcome::Verdict;
use super::plan::Next;
use super::resume::Resume;
use super::stop::{Ending, Stop, cause_of, fault_of, lack_of, silent_for};
use super::story::Work;
use crate::api::error::{ApiError, Code};
use crate::api::event::Usage;
use crate::api::stream::Progress;
use crate::reporting::record::{AttemptEnd, Lack};

impl Relay<'_> {
    /// Ends the present attempt, if there is one, and then makes another or ends the request.
    pub(super) fn end_attempt(&mut self, end: Result<Option<Usage>, Stop>, now: Time) {
        let (replica, was_streaming) = (self.leg.as_ref().map(|leg| leg.attempt.engine().id), self.is_streaming());
        if let Err(stop) = &end
            && self.goes_on_unsplit(stop, now)
        {
            return self.admit(now);
        }
        self.release(&end, now);
        if let (Err(Stop::Error(error)), Some(plan)) = (&end, &mut self.plan)
            && error.code == Code::EngineError
            && lack_of(error) == Some(Lack::Context)
            && plan.order.withdraw_limit()
        {
            plan.request.start_again(self.limits.silence_timeout, now);
            return self.admit(now);
        }
        let (error, replica, plan) = match (end, replica, &mut self.plan) {
            (Ok(_), ..) => return self.end(Last::Events { is_whole: true }),
            (Err(Stop::Error(error)), Some(replica), Some(plan)) if fault_of(&error) != Fault::Request => {
                (error, replica, plan)
            }
            (Err(Stop::Error(error)), ..) => return self.give_up(error, now),
            (Err(stop), ..) => return self.end(Last::Stop(stop)),
        };
        let (fault, patience, story) = (fault_of(&error), self.limits.silence_timeout, &mut self.account.story);
        let usage = story.bill().usage;
        let unsent_usage = story.work.is_some_and(|work| work.counted.is_none()).then_some(usage);
        if plan.resume.as_ref().is_some_and(|resume| resume.finish(&plan.order, unsent_usage, &mut self.outbox)) {
            return self.end(Last::Events { is_whole: false });
        } else if was_streaming && plan.resume(usage.output_tokens, replica, patience, now) {
            let Work { input_tokens, cached_tokens, cached_share, .. } = story.work.unwrap_or_default();
            story.work = Some(Work {
                input_tokens,
                cached_tokens,
                cached_share,
                earlier_tokens: usage.output_tokens,
                ..Work::default()
            });
        } else {
            let next = if was_streaming { Next::Nowhere } else { plan.retry(&error, replica, patience, now) };
            return self.go_on(next, fault, error, now);
        }
        plan.last_error = Some(error);
        self.admit(now);
    }

    /// Leaves a replica that has lost the request or has stalled, unless waiting there is the best that is left.
    pub(super) fn escape(&mut self, is_lost: bool, quiet: Duration, now: Time) {
        let (Some(leg), Some(plan)) = (&self.leg, &mut self.plan) else { return };
        let own = leg.attempt.engine().id;
        if leg.answer.relayed().is_some() {
            let can_resume = plan.resume.as_ref().is_some_and(Resume::can_go_on);
            if can_resume && plan.has_other_engine(own, now) {
                self.end_attempt(Err(silent_for(quiet).into()), now);
            }
            return;
        }
        let next = plan.escape(own, is_lost, self.limits.silence_timeout, now);
        if next != Next::Nowhere {
            self.split = None;
            self.release(&Err(silent_for(quiet).into()), now);
            self.go_on(next, Fault::Lost, silent_for(quiet), now);
        }
    }

    /// After an attempt that has ended with `error`.
    fn go_on(&mut self, next: Next, fault: Fault, error: ApiError, now: Time) {
        match (next, &mut self.plan) {
            (Next::SamePool, Some(plan)) => {
                plan.last_error = Some(error);
                *self.account.stats.borrow_mut().pool(&self.pool.name).retries.entry(fault).or_default() += 1;
                self.admit(now);
            }
            (Next::OtherPool, _) => self.give_up(error, now),
            _ => self.end(Last::Stop(error.into())),
        }
    }

    /// This pool will not serve the request. Before any output, another may.
    pub(super) fn give_up(&mut self, error: ApiError, now: Time) {
        let lack = lack_of(&error).filter(|_| self.account.story.committed.is_none());
        self.split = None;
        match self.plan.take_if(|plan| lack.is_some_and(|lack| plan.move_on(lack, now))) {
            Some(plan) => {
                let caller = self.account.caller.clone().expect("an order has a caller");
                let mut holdings = self.account.holdings.take().unwrap_or_default();
                holdings.leave_pool();
                self.action = Some(Action::Bind(Box::new(Moving { order: plan.order, caller, holdings })));
            }
            None => self.end(Last::Stop(error.into())),
        }
    }

    pub(super) fn note_leg_end(&mut self, end: AttemptEnd, now: Time) {
        let since_start = now - self.account.started;
        self.account
            .story
            .attempt_log
            .last_mut()
            .into_iter()
            .for_each(|leg| (leg.end, leg.duration) = (end, since_start - leg.began));
    }

    /// Passes the verdict on the replica, and notes what it has done.
    pub(super) fn release(&mut self, end: &Result<Option<Usage>, Stop>, now: Time) {
        let Some(Leg { attempt, is_sent, answer, heard_at, .. }) = self.leg.take() else { return };
        self.account.story.last_silence = now - heard_at;
        let ending = match end {
            Ok(_) => AttemptEnd::Completed,
            Err(Stop::Left) => AttemptEnd::Left,
            Err(Stop::Error(error)) => AttemptEnd::Failed(error.code),
        };
        self.note_leg_end(ending, now);
        let Account { story, route, request_id, .. } = &mut *self.account;
        let relayed = answer.relayed().map(|events| &events.progress);
        let verdict = Verdict::on(end, route.is_some_and(|route| route.form.is_some()), is_sent && relayed.is_none());
        if let (Verdict::Failed(_), Err(Stop::Error(error))) = (&verdict, end) {
            let what = if relayed.is_some() { "a stream broke" } else { "an attempt failed" };
            tracing::warn!(
                request_id,
                replica = attempt.engine().name,
                status = error.status,
                cause = cause_of(error),
                "{what}"
            );
        }
        let cached_share = attempt.cached_share().filter(|_| story.prefill_cached.is_none());
        let hidden_tokens = if matches!(end, Err(Stop::Left)) { attempt.hidden_tokens() } else { 0 };
        story.was_slow = match end {
            Ok(usage) => attempt.is_slow(usage.map(|usage| usage.output_tokens / story.sequences.max(1)), now),
            Err(Stop::Left) => attempt.is_slow(None, now),
            Err(Stop::Error(_)) => false,
        };
        let unseen_tokens = verdict.pass(attempt, now);
        let count = |text: &str| Some(self.pool.tokenizer.as_ref()?.encode(text).len());
        let tokens = match (relayed, unseen_tokens) {
            (Some(Progress { usage: Some(usage), .. }), _) => {
                story.work.get_or_insert_default().counted = Some(*usage);
                return;
            }
            (Some(progress), _) => {
                let shown = progress.running.output_tokens().unwrap_or_else(|| progress.tally.tokens(count));
                shown + story.sequences.saturating_mul(hidden_tokens.into())
            }
            (None, Some(tokens)) => story.sequences.saturating_mul(tokens.into()),
            (None, None) => return,
        };
        let work = story.work.get_or_insert_default();
        work.seen_tokens = tokens;
        work.is_seen_counted = relayed.is_some_and(|progress| progress.running.output_tokens() == Some(tokens));
        if work.earlier_tokens == 0 {
            let progress = answer.stream().map(|stream| &stream.events.progress);
            work.input_tokens = progress.and_then(Progress::input_tokens);
            work.cached_tokens = progress.and_then(|progress| progress.cached_tokens);
            work.cached_share = cached_share;
        }
    }

    pub(super) fn end(&mut self, mut last: Last) {
        self.account.end(match &last {
            Last::Answer(head, _) => Ending::Answered(head.status),
            Last::Events { .. } => Ending::Answered(200),
            Last::Stop(stop) => Ending::of(stop),
        });
        // A broken stream ends as the SDKs expect: with an error event, and not with the API's own ending.
        if let (Last::Stop(Stop::Error(error)), true) = (&last, self.account.story.has_begun) {
            self.account.dialect().write_failure(&mut self.outbox, error, self.events_sent, self.identity.as_deref());
            last = Last::Events { is_whole: false };
        }
        (self.plan, self.split, self.action) = (None, None, Some(Action::End(last)));
    }
}
