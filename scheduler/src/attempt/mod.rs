//! One request on one engine: the load that it holds there, and what its progress shows of the engine.
//!
//! The caller tells an attempt what arrives, and calls [`Attempt::handle_silence`] when nothing has by
//! [`Attempt::next_look`]. Dropping an attempt releases the load and says nothing of the engine.

mod charge;
mod lease;
mod loss;
mod silence;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use charge::Charge;
pub use lease::Lease;
pub(crate) use silence::GRACE;
pub use silence::Silence;

use crate::Time;
use crate::background::{CHECK_INTERVAL, FEW_SEQUENCES, Shortage};
use crate::blocks::BLOCK_TOKENS;
use crate::engine::{Engine, EngineId};
use crate::failings::Failing;
use crate::feedback::{AttemptTag, Feedback, Fetch, Finding, FirstToken, OwnPrefill, Stage, Steps, TpotTarget};
use crate::retry::Fault;
use crate::scheduler::OutputClass;
use crate::speed::Speed;

/// A shorter answer says more about the network than about the engine's steps.
const TELLING_OUTPUT_TOKENS: u64 = 8;
/// How much of a cached prefix the prefix map may miss.
const MAX_SHORTFALL_TOKENS: u64 = 8 * BLOCK_TOKENS as u64;
/// A stream is timed in stretches of this length, so that nothing shared is written for each token.
const STRETCH: Duration = Duration::from_secs(1);

/// The engine's counts for a request that ran to its end.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Summed over the request's sequences.
    pub output_tokens: u64,
    pub cached_tokens: Option<u64>,
}

/// What the router knew and expected when it chose the engine. Times are in seconds.
#[derive(Clone, Copy)]
pub(crate) struct Outlook {
    pub speed: Speed,
    pub ttft: f64,
    pub tpot: f64,
    /// The request's target, if it was admitted in overload because it should meet that.
    pub promised_ttft: Option<f64>,
    /// Prefill tokens before the first token, if we can tell.
    pub prefill_tokens: Option<f64>,
    pub fetch: Option<Fetch>,
    /// The request waits for its adapter too, for a time that we cannot tell.
    pub awaits_adapter: bool,
    pub streams: f64,
    pub foreign_weight: f64,
    /// Whether the engine has requests that this gateway did not send.
    pub is_shared: bool,
    pub prompt_tokens: u64,
    /// For each sequence.
    pub output_limit: u32,
    pub output_class: OutputClass,
    pub tpot_target: Option<TpotTarget>,
    pub is_streamed: bool,
    /// These two are as in [`Request`](crate::request::Request).
    pub hides_start: bool,
    pub preparation: Duration,
    pub may_give_way: bool,
    /// For each sequence.
    pub expected_output: u32,
}

pub struct Attempt {
    charge: Charge,
    tag: AttemptTag,
    outlook: Outlook,
    /// Set once the prefill is known or taken to be over.
    decoding: Option<Decoding>,
    /// The events with output that have come.
    events: u64,
    /// When the engine last sent an event.
    heard_at: Time,
    /// When the engine last showed in any way that it works on the request.
    worked_at: Time,
    /// When the engine last showed, during a silence, that it was running every request that it has.
    ran_at: Time,
    next_look: Time,
    next_room_check: Time,
    /// Whether the present silence has been reported.
    is_overdue: bool,
    /// Whether any silence has been reported.
    was_overdue: bool,
    /// Whether a look has found that a later request had started.
    was_overtaken: bool,
    /// False once anything but the engine has held the answer up.
    is_timed: bool,
}

#[derive(Clone, Copy)]
struct Decoding {
    start: Mark,
    stretch_start: Mark,
}

/// The state of an attempt and its engine at one moment.
#[derive(Clone, Copy)]
struct Mark {
    at: Time,
    events: u64,
    weight: f64,
    pending_prefill_tokens: u64,
    done_prefill_tokens: u64,
    is_filled: bool,
}

/// Room on an engine for a request that has not been sent there yet.
pub struct Booking {
    pub(crate) charge: Charge,
    pub(crate) tag: AttemptTag,
    pub(crate) outlook: Outlook,
}

impl Booking {
    pub fn cached_tokens(&self) -> (EngineId, u64) {
        (self.charge.engine.id, self.charge.held.cached_tokens)
    }

    pub fn begin(self, sent: Time) -> Attempt {
        let Self { mut charge, tag, outlook } = self;
        charge.await_first_token(sent + crate::seconds(outlook.ttft));
        charge.open(sent + outlook.time_to_arrive());
        charge.engine.ledger.note_sent(charge.held.prefill_tokens, tag.number, sent);
        let mut attempt = Attempt {
            charge,
            tag: AttemptTag { sent, ..tag },
            outlook,
            decoding: None,
            events: 0,
            heard_at: sent,
            worked_at: sent,
            ran_at: sent,
            next_look: sent,
            next_room_check: if outlook.may_give_way { sent + CHECK_INTERVAL } else { Time::MAX },
            is_overdue: false,
            was_overdue: false,
            was_overtaken: false,
            is_timed: true,
        };
        attempt.next_look = attempt.first_look();
        attempt
    }
}

impl Attempt {
    /// Whether the engine has been silent for longer than its work explains.
    pub fn is_overdue(&self) -> bool {
        self.is_overdue
    }

    pub fn engine(&self) -> &Arc<Engine> {
        &self.charge.engine
    }

    /// When to call [`Self::check_room`]. For all but background work, that is never.
    pub fn next_room_check(&self) -> Time {
        self.next_room_check
    }

    /// Why the attempt must now give way, if it must.
    pub fn check_room(&mut self, now: Time) -> Option<Shortage> {
        if now < self.next_room_check {
            return None;
        }
        self.next_room_check = now + CHECK_INTERVAL;
        let Engine { ledger, weight_limits, .. } = &**self.engine();
        let mut shortages = weight_limits.shortages(ledger.total_load().weight(), self.age(now), now);
        shortages.find(|shortage| *shortage != Shortage::AdapterSlot || self.charge.has_adapter_slot())
    }

    pub fn age(&self, now: Time) -> Duration {
        now.saturating_sub(self.tag.sent)
    }

    /// The attempt can no longer be stopped.
    pub fn stand_fast(&mut self) {
        self.next_room_check = Time::MAX;
    }

    /// An event has come that the engine sends only once the prefill is over, with or without output.
    /// `events` have had output so far, or that many tokens where the engine says so.
    pub fn handle_event(&mut self, events: u64, now: Time) {
        let mut first_token = None;
        if self.decoding.is_none() {
            first_token = self.first_token(now);
            if let Some(fetch) = self.outlook.fetch {
                self.report(Finding::Fetched { fetch, seconds: self.seconds_until(now) });
            }
            let seconds = self.seconds_until(now);
            if let Some(turn) = &mut self.charge.turn {
                turn.first_token_seconds = Some(seconds);
            }
            self.begin_decoding(now);
        }
        self.restart_silence(now);

        let is_first_output = self.events == 0 && events > 0;
        self.events = events;
        if is_first_output {
            self.report_start(first_token, now);
        } else if let Some(first_token) = first_token {
            self.report(Finding::Prefilled(first_token));
        }
        if self.is_overdue && events > 0 {
            self.is_overdue = false;
            self.report(Finding::Resumed);
        }

        let Some(Decoding { start, stretch_start }) = self.decoding else { return };
        if is_first_output {
            self.decoding = Some(Decoding { start, stretch_start: self.mark(now) });
        } else if now >= stretch_start.at + STRETCH {
            let end = self.mark(now);
            self.decoding = Some(Decoding { start, stretch_start: end });
            let is_news = self.engine().vitals.note_output(now);
            if is_news {
                self.report_stretch(stretch_start, end);
            }
        }
    }

    /// The share of the prompt that the engine probably had cached, for a request that ends before the engine says.
    /// The share errs high, so that stopping costs no more than finishing. `None` if there is no sign of any.
    pub fn cached_share(&self) -> Option<f64> {
        let prompt_tokens = self.outlook.prompt_tokens;
        let by_prefix_map = match self.charge.held.cached_tokens {
            0 => 0,
            predicted => predicted + MAX_SHORTFALL_TOKENS,
        };
        let cached = by_prefix_map.max(self.cached_tokens_by_timing()).min(prompt_tokens);
        if cached < BLOCK_TOKENS as u64 || self.charge.pool.traffic.hides_cache_hits() {
            return None;
        }
        Some(cached as f64 / prompt_tokens as f64)
    }

    /// Another gateway may have sent the prompt before. Then the first token came too soon for a whole prefill.
    fn cached_tokens_by_timing(&self) -> u64 {
        let Some(decoding) = self.decoding else { return 0 };
        if self.events == 0 || self.charge.pool.cache_accuracy().actual_tokens == 0 {
            return 0;
        }
        let Outlook { speed, prompt_tokens, .. } = self.outlook;
        let whole_prefill = speed.weigh_prefill(prompt_tokens, 0) as f64 * speed.prefill_per_token;
        let most_prefilled = 2.0 * self.seconds_until(decoding.start.at) / whole_prefill * prompt_tokens as f64;
        self.outlook.prompt_tokens.saturating_sub(most_prefilled as u64)
    }

    /// The client was slow to read, so the stream's pace from now on is not the engine's.
    pub fn handle_slow_client(&mut self, now: Time) {
        self.restart_silence(now);
        self.is_timed = false;
        self.charge.close();
    }

    /// The answer is whole.
    pub fn complete(mut self, usage: Option<Usage>, now: Time) {
        if let Some(usage) = usage {
            self.note_usage(usage);
        }
        let tokens = usage.map(|usage| self.tokens_per_sequence(usage));
        if self.events == 0 {
            // An unstreamed answer shows the time of its first token only if that is about all there is.
            let is_one_token = !self.outlook.is_streamed && tokens.is_some_and(|tokens| tokens <= 1);
            let first_token = if is_one_token { self.first_token(now) } else { None };
            self.report_start(first_token, now);
        }
        if self.is_overdue {
            self.report(Finding::Resumed);
        }
        self.report(Finding::Completed {
            steps: tokens.and_then(|tokens| self.steps_of_answer(tokens, now)),
            tpot_target: self.outlook.tpot_target,
            had_paused: self.was_overdue,
        });
        self.charge.finish_prefill(now);
    }

    fn note_usage(&mut self, usage: Usage) {
        if let Some(turn) = &mut self.charge.turn
            && self.outlook.fetch.is_none()
        {
            turn.cached_tokens = usage.cached_tokens;
        }
        let Charge { pool, held, .. } = &self.charge;
        if self.outlook.output_limit > 0 {
            let is_one_stream = self.events > 0 && held.sequences == 1;
            let events = is_one_stream.then_some(self.events);
            pool.answers.note(self.outlook.output_class, self.tokens_per_sequence(usage), events);
        }
        if self.outlook.fetch.is_none() {
            pool.traffic.note_cached_tokens(held.cached_tokens, usage.cached_tokens);
        }
    }

    fn tokens_per_sequence(&self, usage: Usage) -> u64 {
        usage.output_tokens / self.charge.held.sequences.max(1)
    }

    /// `None` unless the whole answer tells of the engine's speed.
    fn steps_of_answer(&self, tokens: u64, now: Time) -> Option<Steps> {
        if tokens < TELLING_OUTPUT_TOKENS || !self.is_timed || self.was_overdue {
            return None;
        }
        let end = self.mark(now);
        let start = match self.decoding {
            Some(decoding) => decoding.start,
            // An unstreamed answer may be whole before we expected its first token.
            None => Mark { at: self.tag.sent, ..end },
        };
        Some(Steps::between(start, end, (tokens - 1) as f64))
    }

    /// The engine was unreachable, declined the request, broke off, or sent what is no answer.
    pub fn fail(self, fault: Fault, now: Time) {
        self.engine().vitals.note_failure(now);
        self.report_failure(match fault {
            Fault::Unreachable => Failing::Unreachable,
            Fault::Declined => Failing::Declined,
            Fault::Lost => Failing::Silent,
            Fault::Request | Fault::Broke if self.events == 0 => Failing::Error,
            Fault::Request | Fault::Broke => Failing::Broke,
        });
    }

    fn report_failure(&self, failing: Failing) {
        if self.is_overdue {
            return;
        }
        // Slowness is counted where it makes a request late.
        if failing != Failing::Slow {
            self.engine().failings.note(failing);
        }
        // Another try at a slow engine costs its client as much as a broken stream does.
        let is_harmless = self.events == 0 && failing != Failing::Slow;
        let stage = if is_harmless { Stage::BeforeOutput } else { Stage::AfterOutput };
        self.report(Finding::Failed { stage, is_silence: failing == Failing::Silent });
    }

    fn report_start(&self, first_token: Option<FirstToken>, now: Time) {
        self.engine().ledger.note_started(self.tag.number);
        self.engine().vitals.note_output(now);
        self.report(Finding::Started(first_token));
    }

    fn report_stretch(&self, from: Mark, to: Mark) {
        let events = to.events - from.events;
        // Fewer events may be a pause in which a parser held the text back.
        if self.is_timed && self.charge.held.sequences == 1 && events > 1 {
            let tokens = events as f64 * self.charge.pool.answers.tokens_per_event(self.outlook.output_class);
            let steps = Steps::between(from, to, tokens);
            self.report(Finding::Decoded { steps, tpot_target: self.outlook.tpot_target });
        }
    }

    fn report(&self, finding: Finding) {
        self.charge.pool.send_feedback(Feedback { tag: self.tag, finding });
    }

    /// From the sending of the request.
    fn seconds_until(&self, time: Time) -> f64 {
        time.saturating_sub(self.tag.sent).as_secs_f64()
    }

    fn has_been_heard(&self) -> bool {
        self.heard_at > self.tag.sent
    }

    fn restart_silence(&mut self, now: Time) {
        self.heard_at = now;
        self.worked_at = now;
        self.next_look = now + GRACE;
    }

    fn first_token(&self, now: Time) -> Option<FirstToken> {
        let seconds = self.seconds_until(now);
        let cached_tokens = self.charge.held.cached_tokens;
        let tokens = self.outlook.prompt_tokens - cached_tokens;
        let own = OwnPrefill {
            tokens: tokens as f64,
            mean_position: (cached_tokens + tokens / 2) as f64,
            weighed_tokens: self.outlook.speed.weigh_prefill(tokens, cached_tokens) as f64,
        };
        Some(FirstToken {
            seconds,
            own,
            is_as_promised: self.outlook.promised_ttft.map(|promised| seconds <= promised),
            prefill_tokens: self.outlook.prefill_tokens?,
            streams: self.outlook.streams,
            weight: self.mark(now).weight,
        })
    }

    fn begin_decoding(&mut self, now: Time) {
        if self.decoding.is_none() {
            self.charge.finish_prefill(now);
            let start = self.mark(now);
            self.decoding = Some(Decoding { start, stretch_start: start });
        }
    }

    fn mark(&self, at: Time) -> Mark {
        let ledger = &self.engine().ledger;
        let load = ledger.total_load();
        Mark {
            at,
            events: self.events,
            weight: load.weight() + self.outlook.foreign_weight,
            pending_prefill_tokens: load.prefill_tokens,
            done_prefill_tokens: ledger.done_prefill_tokens(),
            is_filled: load.sequences > FEW_SEQUENCES && ledger.background_weight() > 0,
        }
    }
}

impl Steps {
    fn between(from: Mark, to: Mark, count: f64) -> Self {
        Self {
            seconds: to.at.saturating_sub(from.at).as_secs_f64(),
            count,
            weight: from.weight.midpoint(to.weight),
            prefill_tokens: to.done_prefill_tokens.wrapping_sub(from.done_prefill_tokens) as f64,
            unsure_tokens: from.pending_prefill_tokens.max(to.pending_prefill_tokens) as f64,
            was_filled: from.is_filled || to.is_filled,
        }
    }
}
