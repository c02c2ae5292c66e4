//! How a [`Relay`] ends an attempt, and what it does next.

use std::time::Duration;

use scheduler::Time;
use scheduler::attempt::Attempt;
use scheduler::engine::EngineId;
use scheduler::retry::Fault;

use super::action::{Last, Moving, RelayAction};
use super::answer::Answer;
use super::machine::{OpenAttempt, Relay};
use super::outcome::AttemptOutcome;
use super::plan::Next;
use super::resume::Resume;
use super::split;
use super::stop::{Ending, Stop, cause_of, fault_of, lack_of, silent_for};
use super::story::Prefill;
use crate::api::error::{ApiError, Code};
use crate::api::event::Usage;
use crate::api::stream::StreamProgress;
use crate::reporting::record::{AttemptEnd, Lack, Part};

impl Relay<'_> {
    /// Ends the present attempt early, if there is one, and then makes another or ends the request.
    pub(super) fn stop_attempt(&mut self, stop: Stop, now: Time) {
        let part = self.part();
        if part != Part::Whole {
            match &stop {
                Stop::Error(error) if split::may_have_caused(error, part) => {
                    self.undo_split(error, now);
                    return self.admit(now);
                }
                _ => self.abort_split(&stop),
            }
        }
        let replica = self.current.as_ref().map(OpenAttempt::engine_id);
        let was_streaming = self.is_streaming();
        self.release(Err(&stop), now);

        let Stop::Error(error) = stop else { return self.end(Last::Stop(Stop::Left)) };
        let Some(plan) = &mut self.plan else { return self.give_up(error, now) };
        let is_too_long = error.code == Code::EngineError && lack_of(&error) == Some(Lack::Context);
        if is_too_long && plan.order.withdraw_limit() {
            plan.request.start_again(self.limits.silence_timeout, now);
            return self.admit(now);
        }
        let fault = fault_of(&error);
        let Some(replica) = replica else { return self.give_up(error, now) };
        if fault == Fault::Request {
            self.give_up(error, now);
        } else if self.finish_for_replica() {
            self.end(Last::Events { is_whole: false });
        } else if was_streaming {
            self.resume(error, replica, now);
        } else {
            self.retry(error, replica, now);
        }
    }

    /// Writes the end of a stream that broke after all of its text. False for any other.
    fn finish_for_replica(&mut self) -> bool {
        let Some(plan) = &self.plan else { return false };
        let Some(resume) = &plan.resume else { return false };
        let story = &self.account.story;
        let lacks_counts = story.work.is_some_and(|work| work.counted.is_none());
        let unsent_usage = lacks_counts.then(|| story.bill().usage);
        resume.finish(&plan.order, unsent_usage, &mut self.outbox)
    }

    /// Goes on elsewhere with a stream that broke, if that is possible.
    fn resume(&mut self, error: ApiError, broken: EngineId, now: Time) {
        let Some(plan) = &mut self.plan else { return };
        let story = &mut self.account.story;
        let sent_tokens = story.bill().usage.output_tokens;
        if !plan.resume(sent_tokens, broken, self.limits.silence_timeout, now) {
            return self.end(Last::Stop(error.into()));
        }
        story.work = Some(story.work.unwrap_or_default().resumed_after(sent_tokens));
        plan.last_error = Some(error);
        self.admit(now);
    }

    fn retry(&mut self, error: ApiError, failed: EngineId, now: Time) {
        let Some(plan) = &mut self.plan else { return };
        let next = plan.retry(&error, failed, self.limits.silence_timeout, now);
        self.go_on(next, fault_of(&error), error, now);
    }

    /// Leaves a replica that has lost the request or has stalled, unless waiting there is the best that is left.
    pub(super) fn escape(&mut self, is_lost: bool, quiet: Duration, now: Time) {
        let (Some(current), Some(plan)) = (&self.current, &mut self.plan) else { return };
        let own = current.engine_id();
        if current.answer.relayed().is_some() {
            let can_resume = plan.resume.as_ref().is_some_and(Resume::can_go_on);
            if can_resume && plan.has_other_engine(own, now) {
                self.stop_attempt(silent_for(quiet).into(), now);
            }
            return;
        }
        let next = plan.escape(own, is_lost, self.limits.silence_timeout, now);
        if next != Next::Nowhere {
            self.split = None;
            self.release(Err(&silent_for(quiet).into()), now);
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
        self.split = None;
        let has_moved = match (&mut self.plan, lack_of(&error)) {
            (Some(plan), Some(lack)) if self.account.story.committed.is_none() => plan.move_on(lack, now),
            _ => false,
        };
        if !has_moved {
            return self.end(Last::Stop(error.into()));
        }
        let order = self.plan.take().expect("the plan has moved").order;
        let caller = self.account.caller.clone().expect("an order has a caller");
        let mut holdings = self.account.holdings.take().unwrap_or_default();
        holdings.leave_pool();
        self.action = Some(RelayAction::Bind(Box::new(Moving { order, caller, holdings })));
    }

    pub(super) fn log_attempt_end(&mut self, end: AttemptEnd, now: Time) {
        if let Some(logged) = self.account.story.attempt_log.last_mut() {
            logged.end = end;
            logged.duration = now - self.account.started - logged.began;
        }
    }

    /// Tells the scheduler how the present attempt ended, and notes what its replica has done.
    pub(super) fn release(&mut self, end: Result<Option<Usage>, &Stop>, now: Time) {
        let Some(OpenAttempt { attempt, is_sent, answer, heard_at, .. }) = self.current.take() else { return };
        let logged_end = match end {
            Ok(_) => AttemptEnd::Completed,
            Err(Stop::Left) => AttemptEnd::Left,
            Err(Stop::Error(error)) => AttemptEnd::Failed(error.code),
        };
        self.log_attempt_end(logged_end, now);
        self.latency.last_silence = now - heard_at;
        self.latency.was_slow = self.was_slow(&attempt, end, now);

        let was_streaming = answer.relayed().is_some();
        let outcome = AttemptOutcome::of(end, self.account.uses_engine(), is_sent && !was_streaming);
        if let (AttemptOutcome::Failed(_), Err(Stop::Error(error))) = (&outcome, end) {
            let what = if was_streaming { "a stream broke" } else { "an attempt failed" };
            tracing::warn!(
                request_id = self.account.request_id,
                replica = attempt.engine().name,
                status = error.status,
                cause = cause_of(error),
                "{what}"
            );
        }

        let cached_share = match self.account.story.prefill {
            Prefill::Local => attempt.cached_share(),
            Prefill::Remote { .. } => None,
        };
        let hidden_tokens = if logged_end == AttemptEnd::Left { attempt.hidden_tokens() } else { 0 };
        let abandoned_tokens = outcome.report(attempt, now);
        let unseen_tokens = if was_streaming { Some(hidden_tokens) } else { abandoned_tokens };
        if let Some(unseen_tokens) = unseen_tokens {
            self.note_work(&answer, unseen_tokens, cached_share);
        }
    }

    fn was_slow(&self, attempt: &Attempt, end: Result<Option<Usage>, &Stop>, now: Time) -> bool {
        match end {
            Ok(usage) => attempt.is_slow(usage.map(|usage| self.account.story.per_sequence(usage.output_tokens)), now),
            Err(Stop::Left) => attempt.is_slow(None, now),
            Err(Stop::Error(_)) => false,
        }
    }

    /// Notes for the bill what an attempt has shown, and the `unseen_tokens` that each sequence has probably had too.
    pub(super) fn note_work(&mut self, answer: &Answer, unseen_tokens: u32, cached_share: Option<f64>) {
        let story = &mut self.account.story;
        let work = story.work.get_or_insert_default();
        let mut tokens = story.sequences.saturating_mul(unseen_tokens.into());
        let mut running_tokens = None;
        if let Some(events) = answer.relayed() {
            let progress = &events.progress;
            if progress.usage.is_some() {
                work.counted = progress.usage;
                return;
            }
            let tokenize = |text: &str| Some(self.pool.tokenizer.as_ref()?.encode(text).len());
            running_tokens = progress.running.output_tokens();
            tokens += running_tokens.unwrap_or_else(|| progress.tally.tokens(tokenize));
        }
        work.seen_tokens = tokens;
        work.is_seen_counted = running_tokens == Some(tokens);
        if !work.is_resumed() {
            let progress = answer.stream().map(|stream| &stream.events.progress);
            work.input_tokens = progress.and_then(StreamProgress::input_tokens);
            work.cached_tokens = progress.and_then(|progress| progress.cached_tokens);
            work.cached_share = cached_share;
        }
    }

    pub(super) fn end(&mut self, mut last: Last) {
        let ending = match &last {
            Last::Answer(head, _) => Ending::Answered(head.status),
            Last::Events { .. } => Ending::Answered(200),
            Last::Stop(stop) => Ending::of(stop),
        };
        self.account.end(ending);
        // A broken stream ends as the SDKs expect: with an error event, and not with the API's own ending.
        if self.account.story.has_begun
            && let Last::Stop(Stop::Error(error)) = &last
        {
            self.account.dialect().write_failure(&mut self.outbox, error, self.events_sent, self.identity.as_deref());
            last = Last::Events { is_whole: false };
        }
        self.plan = None;
        self.split = None;
        self.action = Some(RelayAction::End(last));
    }
}
