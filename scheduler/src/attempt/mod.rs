//! One request on one engine: the load that it holds there, and what its progress shows of the engine.
//!
//! The caller tells it what arrives, and calls [`Attempt::handle_silence`] when nothing has by
//! [`Attempt::next_look`]. Dropping it releases the load and says nothing of the engine.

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
use crate::blocks::BLOCK_TOKENS;
use crate::engine::{Engine, EngineId};
use crate::failings::Failing;
use crate::feedback::{AttemptTag, Feedback, Fetch, Finding, FirstToken, Stage, Steps, TpotTarget};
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
    /// Its target, if it was admitted in overload because it should meet that.
    pub promised_ttft: Option<f64>,
    /// Prefill tokens before the first token, if we can tell.
    pub prefill_tokens: Option<f64>,
    pub fetch: Option<Fetch>,
    /// It waits for its adapter too, for a time that we cannot tell.
    pub awaits_adapter: bool,
    pub streams: f64,
    pub foreign_weight: f64,
    pub prompt_tokens: u64,
    /// For each sequence.
    pub output_limit: u32,
    pub output_class: OutputClass,
    pub tpot_target: Option<TpotTarget>,
    pub is_streamed: bool,
    /// These two are as in [`Request`](crate::request::Request).
    pub hides_start: bool,
    pub preparation: Duration,
    /// For each sequence.
    pub expected_output: u32,
}

pub struct Attempt {
    charge: Charge,
    tag: AttemptTag,
    outlook: Outlook,
    /// The start of decoding and of its present stretch, once the prefill is known or taken to be over.
    decoding: Option<[Mark; 2]>,
    /// The events with output that have come.
    events: u64,
    /// When the engine last sent an event, and last showed in any way that it works on the request.
    heard_at: Time,
    worked_at: Time,
    /// When the engine last showed, during a silence, that it was running every request that it has.
    ran_at: Time,
    next_look: Time,
    /// Whether its present silence has been reported, and whether any has.
    is_overdue: bool,
    was_overdue: bool,
    /// Whether its last look found that a later request had started.
    was_overtaken: bool,
    /// False once anything but the engine has held it up.
    is_timed: bool,
}

/// The state of an attempt and its engine at one moment.
#[derive(Clone, Copy)]
struct Mark {
    at: Time,
    events: u64,
    weight: f64,
    pending_prefill_tokens: u64,
    done_prefill_tokens: u64,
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

    /// An event has come that the engine sends only once the prefill is over, with or without output.
    /// `events` have had output so far, or that many tokens where the engine says so.
    pub fn handle_event(&mut self, events: u64, now: Time) {
        let first = self.decoding.is_none().then(|| self.first_token(now)).flatten();
        if let Some(fetch) = self.outlook.fetch.filter(|_| self.decoding.is_none()) {
            self.report(Finding::Fetched(fetch, now.saturating_sub(self.tag.sent).as_secs_f64()));
        }
        self.begin_decoding(now);
        (self.heard_at, self.worked_at, self.next_look) = (now, now, now + silence::GRACE);
        let is_first_output = std::mem::replace(&mut self.events, events) == 0 && events > 0;
        if is_first_output {
            self.engine().ledger.note_started(self.tag.number);
            self.engine().vitals.note_output(now);
            self.report(Finding::Started(first));
        } else if let Some(first) = first {
            self.report(Finding::Prefilled(first));
        }
        if self.is_overdue && events > 0 {
            self.is_overdue = false;
            self.report(Finding::Resumed);
        }
        if let Some([start, stretch]) =
            self.decoding.filter(|[_, stretch]| stretch.at + STRETCH <= now || is_first_output)
        {
            let end = self.mark(now);
            self.decoding = Some([start, end]);
            if !is_first_output && self.engine().vitals.note_output(now) {
                self.report_stretch(stretch, end);
            }
        }
    }

    /// The share of the prompt that the engine probably had cached, for a request that ends before it says.
    /// It errs high, so that stopping costs no more than finishing. `None` if there is no sign of any.
    pub fn cached_share(&self) -> Option<f64> {
        let (pool, predicted, prompt) = (&self.charge.pool, self.charge.held.cached_tokens, self.outlook.prompt_tokens);
        let predicted = if predicted > 0 { predicted + MAX_SHORTFALL_TOKENS } else { 0 };
        // Another gateway may have sent the prompt before. Then the first token came too soon for a whole prefill.
        let timed =
            self.decoding.filter(|_| self.events > 0 && pool.cache_accuracy().actual_tokens > 0).map(|[start, _]| {
                let seconds = start.at.saturating_sub(self.tag.sent).as_secs_f64();
                prompt.saturating_sub((2.0 * seconds / self.outlook.speed.prefill_per_token) as u64)
            });
        let cached = predicted.max(timed.unwrap_or(0)).min(prompt);
        (cached >= BLOCK_TOKENS as u64 && !pool.traffic.hides_cache_hits()).then(|| cached as f64 / prompt as f64)
    }

    /// The client was slow to read, so the stream's pace from now on is not the engine's.
    pub fn handle_slow_client(&mut self, now: Time) {
        (self.heard_at, self.worked_at, self.next_look) = (now, now, now + silence::GRACE);
        self.is_timed = false;
        self.charge.close();
    }

    /// The answer is whole.
    pub fn complete(mut self, usage: Option<Usage>, now: Time) {
        let Outlook { is_streamed, output_class, tpot_target, .. } = self.outlook;
        let (pool, held) = (&self.charge.pool, self.charge.held);
        let tokens = usage.map(|usage| usage.output_tokens / held.sequences.max(1));
        if let Some(tokens) = tokens.filter(|_| self.outlook.output_limit > 0) {
            pool.answers.note(
                output_class,
                tokens,
                Some(self.events).filter(|&events| events > 0 && held.sequences == 1),
            );
        }
        usage
            .filter(|_| self.outlook.fetch.is_none())
            .inspect(|usage| pool.traffic.note_cached_tokens(held.cached_tokens, usage.cached_tokens));
        let telling_tokens =
            tokens.filter(|&tokens| tokens >= TELLING_OUTPUT_TOKENS && self.is_timed && !self.was_overdue);
        if self.events == 0 {
            // Its first token is seen only if that is about all there is.
            let first = self.first_token(now).filter(|_| !is_streamed && tokens.is_some_and(|tokens| tokens <= 1));
            self.engine().ledger.note_started(self.tag.number);
            self.engine().vitals.note_output(now);
            self.report(Finding::Started(first));
        }
        if self.is_overdue {
            self.report(Finding::Resumed);
        }
        let end = self.mark(now);
        // An unstreamed answer may be whole before we expected its first token.
        let start = self.decoding.map_or(Mark { at: self.tag.sent, ..end }, |[start, _]| start);
        let steps = telling_tokens.map(|tokens| Steps::between(start, end, (tokens - 1) as f64));
        self.report(Finding::Completed { steps, tpot_target, had_paused: self.was_overdue });
        self.charge.finish_prefill(now);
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

    fn report_stretch(&self, from: Mark, to: Mark) {
        let tokens =
            (to.events - from.events) as f64 * self.charge.pool.answers.tokens_per_event(self.outlook.output_class);
        // Fewer events may be a pause in which a parser held the text back.
        if self.is_timed && self.charge.held.sequences == 1 && to.events - from.events > 1 {
            self.report(Finding::Decoded(Steps::between(from, to, tokens), self.outlook.tpot_target));
        }
    }

    fn report(&self, finding: Finding) {
        self.charge.pool.send_feedback(Feedback { tag: self.tag, finding });
    }

    fn first_token(&self, now: Time) -> Option<FirstToken> {
        let seconds = now.saturating_sub(self.tag.sent).as_secs_f64();
        Some(FirstToken {
            seconds,
            is_as_promised: self.outlook.promised_ttft.map(|promised| seconds <= promised),
            prefill_tokens: self.outlook.prefill_tokens?,
            streams: self.outlook.streams,
            weight: self.mark(now).weight,
        })
    }

    fn begin_decoding(&mut self, now: Time) {
        if self.decoding.is_none() {
            self.charge.finish_prefill(now);
            self.decoding = Some([self.mark(now); 2]);
        }
    }

    fn mark(&self, at: Time) -> Mark {
        let (ledger, events) = (&self.engine().ledger, self.events);
        let load = ledger.load();
        let weight = load.weight() + self.outlook.foreign_weight;
        Mark {
            at,
            events,
            weight,
            pending_prefill_tokens: load.prefill_tokens,
            done_prefill_tokens: ledger.done_prefill_tokens(),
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
        }
    }
}
