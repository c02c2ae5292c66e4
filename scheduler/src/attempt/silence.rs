//! What it means when nothing arrives.
//!
//! Silence alone proves nothing: a model may think without showing it, and a parser may hold a tool
//! call back. So the engine's own counters are asked first. Comments alone prove nothing either, since
//! vLLM goes on sending them after its engine has stopped.

use std::time::Duration;

use super::{Attempt, Outlook};
use crate::failings::Failing;
use crate::feedback::Steps;
use crate::scrape::TRUSTED_FOR;
use crate::vitals::{Activity, Presence};
use crate::{Time, seconds};

/// Something is overdue after this long, on top of twice its forecast. This is also the time between looks.
pub(crate) const GRACE: Duration = Duration::from_secs(1);
/// An engine has stalled once it has shown no sign of life for this long, while a request is overdue.
const STALL: Duration = Duration::from_secs(3);
/// An answer is slow if it takes this many times as long as its engine's work explains.
const SLOW_ANSWER: f64 = 2.5;
/// What an engine is allowed beyond `silence_timeout`. A 70B model needs a thirtieth and a tenth of these.
const PATIENCE_PER_PROMPT_TOKEN: Duration = Duration::from_millis(10);
const PATIENCE_PER_OUTPUT_TOKEN: Duration = Duration::from_millis(500);
const MAX_PATIENCE: Duration = Duration::from_secs(6 * 3600);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Silence {
    /// Go on waiting.
    Bearable,
    /// The engine does nothing for anyone, or is out of rotation. Go elsewhere, if that is possible.
    Stalled,
    /// The engine does not have the request. Go elsewhere, or else send it again.
    Lost,
    /// The silence has lasted for this long, which is all that is allowed.
    TimedOut(Duration),
}

impl Attempt {
    /// When to call [`Self::handle_silence`], unless an event comes first.
    pub fn next_look(&self, timeout: Duration) -> Time {
        if self.next_look > self.worked_at + timeout {
            self.next_look.min(self.give_up(timeout))
        } else {
            self.next_look
        }
    }

    /// `has_comments` says whether the stream has had a comment since its last event.
    pub fn handle_silence(&mut self, timeout: Duration, has_comments: bool, now: Time) -> Silence {
        if !self.outlook.is_streamed {
            self.begin_decoding(now);
        }
        let activity = self.engine().vitals.activity();
        let is_counting = is_counting_tokens(activity, now);
        let works_on_it = is_counting && (has_comments || activity.presence >= Presence::Queueing);
        if works_on_it {
            self.worked_at = now;
        }
        let runs_all = is_counting && activity.presence == Presence::Running;
        if runs_all {
            self.ran_at = now;
        }
        // An engine starts requests in order, so this one no longer holds up others.
        if runs_all || self.engine().ledger.has_started_after(self.tag.number) {
            self.begin_decoding(now);
        }

        self.next_look = now + GRACE;
        if now < self.first_token_due() {
            self.next_look = self.next_look.min(self.first_token_due());
        }

        let has_begun = self.has_been_heard() || !self.outlook.is_streamed;
        let probably_works_on_it = is_counting && has_begun && activity.presence >= Presence::Most;
        let is_explained = works_on_it || probably_works_on_it;
        let is_out = self.engine().vitals.is_out();
        let is_late = !is_explained && (is_out || self.is_due(activity, now));
        let is_lost = self.check_loss(activity, is_counting && has_comments, now);
        if (is_late || is_lost) && !self.is_overdue {
            if is_late || self.outlook.is_streamed {
                self.report_failure(Failing::Silent);
            } else {
                // Gauges show old losses together, once a busy engine has a quiet moment. That must not eject it.
                self.engine().failings.note(Failing::Silent);
            }
            self.is_overdue = true;
            self.was_overdue = true;
        }
        if self.is_overdue && self.events > 0 {
            // A stream that has had output cannot go elsewhere, so it must not make another attempt seem lost.
            self.charge.close();
        }

        let alive_at = self.last_sign_of_life(activity);
        let quiet_since = alive_at.max(self.tag.sent + self.outlook.preparation);
        let has_stalled = is_late && now >= quiet_since + STALL;
        if has_stalled || (is_lost && alive_at < self.tag.sent) {
            self.engine().vitals.note_stall(now);
        }

        if now >= self.give_up(timeout) {
            Silence::TimedOut(now - self.heard_at)
        } else if is_lost {
            Silence::Lost
        } else if has_stalled || (is_late && is_out) {
            Silence::Stalled
        } else {
            Silence::Bearable
        }
    }

    fn last_sign_of_life(&self, activity: Activity) -> Time {
        let any_output = self.engine().vitals.last_output().unwrap_or_default();
        activity.moved_at.max(any_output)
    }

    /// Whether the answer's steps have taken far longer than the engine's work explains. `tokens` is the
    /// length of the whole answer, if that has come.
    pub fn is_slow(&self, tokens: Option<u64>, now: Time) -> bool {
        let Some(decoding) = self.decoding else { return false };
        if !self.is_timed || self.was_overdue {
            return false;
        }
        let Outlook { speed, expected_output, is_streamed, .. } = self.outlook;
        let so_far = if is_streamed { self.events } else { expected_output.into() };
        let steps = Steps::between(decoding.start, self.mark(now), tokens.unwrap_or(so_far) as f64);
        steps.seconds > GRACE.as_secs_f64() + SLOW_ANSWER * steps.seconds_at(speed)
    }

    /// The client has left before any output. Gives the tokens that each sequence has probably had by
    /// now, or `None` if the engine has done nothing for the request.
    pub fn abandon(self, now: Time) -> Option<u32> {
        let outlook = &self.outlook;
        let activity = self.engine().vitals.activity();
        let sent = self.tag.sent;
        let due = sent + seconds(2.0 * outlook.ttft);
        if outlook.is_streamed {
            if self.decoding.is_none() && !outlook.awaits_adapter && now > due {
                self.report_failure(Failing::Silent);
            }
        } else if self.is_slow(None, now) {
            self.report_failure(Failing::Slow);
        }

        let has_had_time = activity.at > due || self.engine().vitals.has_just_failed();
        let has_counted_nothing = has_had_time && activity.counted_at.is_some_and(|at| at < sent);
        let has_shown_no_work = self.is_overdue && self.worked_at == sent;
        if has_counted_nothing || has_shown_no_work {
            return None;
        }
        let from = self.heard_at.max(sent + seconds(outlook.ttft));
        // A stream shows its tokens, unless the engine was seen to work on it in silence.
        let until = if outlook.is_streamed { self.worked_at } else { now };
        let tokens = until.saturating_sub(from).as_secs_f64() / outlook.tpot;
        Some((tokens as u32).min(outlook.output_limit))
    }

    /// The tokens that each sequence of a stream has probably had since its last event, without showing them.
    pub fn hidden_tokens(&self) -> u32 {
        let seconds = self.ran_at.saturating_sub(self.heard_at).as_secs_f64();
        let shown = self.events / self.charge.held.sequences.max(1);
        let left = u64::from(self.outlook.output_limit).saturating_sub(shown);
        ((seconds / self.outlook.tpot) as u64).min(left) as u32
    }

    /// An unstreamed answer shows no first token, so its prefill is taken to end when that was forecast.
    pub(super) fn first_look(&self) -> Time {
        if self.outlook.is_streamed {
            self.first_token_due().min(self.loss_due())
        } else {
            self.tag.sent + seconds(self.outlook.ttft)
        }
    }

    fn first_token_due(&self) -> Time {
        self.tag.sent + GRACE + seconds(2.0 * self.outlook.ttft)
    }

    /// Whether something should have arrived by now.
    fn is_due(&self, activity: Activity, now: Time) -> bool {
        let outlook = &self.outlook;
        // A prefill holds up every stream of its engine, and on slow hardware its counters too.
        let pending = self.engine().ledger.pending_prefill(now);
        let longest_prefill = GRACE.as_secs_f64() + 2.0 * pending.first_tokens * outlook.speed.prefill_per_token;
        if pending.tokens > 0.0 && pending.age < longest_prefill {
            return false;
        }
        if self.has_been_heard() {
            return now >= self.heard_at + GRACE;
        }
        if outlook.awaits_adapter {
            return false;
        }
        let due = self.first_token_due();
        let scrape_can_tell = activity.counted_at.is_some() || activity.presence == Presence::None;
        let shows_no_work = activity.at >= due && scrape_can_tell;
        let whole_answer = if outlook.is_streamed { 0.0 } else { 2.0 * outlook.tpot * f64::from(outlook.output_limit) };
        shows_no_work || now >= due + seconds(whole_answer)
    }

    /// When the silence has lasted for all that is allowed.
    fn give_up(&self, timeout: Duration) -> Time {
        let prompt_tokens = if self.events == 0 { self.outlook.prompt_tokens } else { 0 };
        let prefill = PATIENCE_PER_PROMPT_TOKEN * prompt_tokens.try_into().unwrap_or(u32::MAX);
        let whole_answer = (prefill + PATIENCE_PER_OUTPUT_TOKEN * self.outlook.output_limit).min(MAX_PATIENCE);
        let answer_due = self.heard_at + whole_answer;
        if self.outlook.is_streamed { answer_due.min(self.worked_at + prefill) + timeout } else { answer_due + timeout }
    }
}

/// Whether a scrape that can be trusted has just seen the engine's counters of tokens rise.
fn is_counting_tokens(activity: Activity, now: Time) -> bool {
    let is_trusted = now <= activity.at + TRUSTED_FOR;
    is_trusted && activity.counted_at.is_some_and(|at| !at.is_zero() && activity.at <= at + GRACE)
}
