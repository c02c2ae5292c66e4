//! How a [`Relay`] stops background work whose room a higher tier needs, and has it run again.

use scheduler::Time;
use scheduler::request::{MAX_WAIT, Splitting};

use super::answer::Answer;
use super::machine::{OpenAttempt, Relay};
use crate::reporting::record::AttemptEnd;

impl Relay<'_> {
    /// Says whether the present attempt has given way, and the request awaits another.
    pub(super) fn give_way_if_needed(&mut self, now: Time) -> bool {
        let Some(shortage) = self.current.as_mut().and_then(|current| current.attempt.check_room(now)) else {
            return false;
        };
        if !self.can_stop() {
            return false;
        }
        let Some(OpenAttempt { attempt, answer, .. }) = self.current.take() else { return false };
        self.log_attempt_end(AttemptEnd::GaveWay(shortage), now);
        self.account.stats.borrow_mut().pool(&self.pool.name).stops += 1;
        // Only what the client has been sent is billed.
        let was_streaming = answer.relayed().is_some();
        if was_streaming {
            self.note_work(&answer, 0, attempt.cached_share());
        }
        let ran = attempt.age(now);
        drop(attempt);

        let Some(plan) = &mut self.plan else { return false };
        plan.request.note_stop(ran);
        if was_streaming {
            let story = &mut self.account.story;
            let sent_tokens = story.bill().usage.output_tokens;
            story.work = Some(story.work.unwrap_or_default().resumed_after(sent_tokens));
            plan.ask_for_rest(sent_tokens, now);
            // `max_queue` is for a start. A stream that has begun should pause, and not end in an error.
            plan.request.tier.max_queue = plan.request.tier.max_queue.max(Some(MAX_WAIT));
            plan.request.splitting = Splitting::Never;
        }
        self.admit(now);
        true
    }

    fn can_stop(&self) -> bool {
        let (Some(current), Some(plan)) = (&self.current, &self.plan) else { return false };
        match &current.answer {
            _ if self.split.is_some() => false,
            // The engine has finished.
            Answer::Whole(..) => false,
            answer if answer.relayed().is_some() => plan.resume.as_ref().is_some_and(|resume| resume.can_pause()),
            _ => true,
        }
    }
}
