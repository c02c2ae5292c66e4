//! Turns the engine's event stream into the client's.

use std::ops::Range;

use super::dialect::Dialect;
use super::error::{ApiError, Code};
use super::event::{self, Event, Usage};
use super::running::RunningCounts;
use super::shape::{EventShape, Example};
use super::tally::OutputTally;
use super::{messages, responses};
use crate::buffers::Overflow;
use crate::wire::sse::{EventSplitter, write_joined_event};

/// The counts that a client expects in its stream. The engine is asked for all of them.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum ShownUsage {
    None,
    Final,
    Running,
}

pub struct EventStream {
    dialect: Dialect,
    splitter: EventSplitter,
    max_event: usize,
    shown_usage: ShownUsage,
    /// Of the last event, if the next is likely to have it too.
    shape: Option<EventShape>,
    pub progress: StreamProgress,
}

pub struct StreamProgress {
    pub tally: OutputTally,
    /// The engine's counts at the end.
    pub usage: Option<Usage>,
    /// The engine's counts along the way.
    pub running: RunningCounts,
    /// The engine's count of a Messages prompt, which comes at the start.
    announced_input: Option<u64>,
    /// From vLLM 0.35 on, the first event of a chat or a message has this count.
    pub cached_tokens: Option<u64>,
    /// Of a Responses stream, for the event that says that it has failed.
    pub identity: Option<Box<str>>,
    /// Events other than errors. Comments are not counted, so they do not break a silence.
    pub events_seen: u64,
    /// Whether an event has shown that the prefill is over.
    pub has_opened: bool,
    /// Whether bytes have come since the last event, which are comments if no event follows.
    pub has_comments: bool,
    /// Set once, by the stream's last event or its first failure. Whatever follows is dropped.
    pub ending: Option<Result<(), ApiError>>,
}

impl StreamProgress {
    pub fn input_tokens(&self) -> Option<u64> {
        self.announced_input.or_else(|| self.running.input_tokens())
    }

    /// Notes the counts and the identity that an event has beside its meaning, and gives the place of any
    /// running counts.
    fn note_details(&mut self, dialect: Dialect, name: &[u8], data: &[u8], event: &Event) -> Option<Range<usize>> {
        match dialect {
            Dialect::Chat => {
                if !matches!(event, Event::Usage(_)) {
                    if self.events_seen == 1 {
                        self.cached_tokens = event::cached_tokens_in(data);
                    }
                    return self.running.handle_event(data);
                }
            }
            Dialect::Messages => {
                if name == b"message_start" {
                    let usage = messages::usage_at_start(data);
                    self.announced_input = usage.map(|usage| usage.input_tokens);
                    self.cached_tokens = usage.and_then(|usage| usage.cached_tokens);
                }
            }
            Dialect::Responses => {
                if name == b"response.created" {
                    self.identity = responses::identity_in(data);
                } else if event.is_failure() {
                    self.usage = responses::usage_in_event(data);
                }
            }
        }
        None
    }

    /// An error is the failure that the event shows, which ends the stream.
    fn advance(&mut self, event: &Event, data: &[u8]) -> Result<(), ApiError> {
        match *event {
            Event::Framing => {}
            Event::Opening => self.has_opened = true,
            Event::Output => self.tally.events += 1,
            Event::Usage(usage) => self.usage = Some(usage),
            Event::Error => return Err(ApiError::from_engine(None, data)),
            Event::Fault(cause) => return Err(ApiError::replica_failed(cause)),
            Event::Done(usage) => {
                self.usage = usage.or(self.usage);
                if self.tally.events == 0 && self.usage.is_none() {
                    return Err(ApiError::replica_failed("its stream held no answer"));
                }
                self.ending = Some(Ok(()));
            }
        }
        Ok(())
    }
}

impl EventStream {
    /// The request has `prompts`, and `choices` for each.
    pub fn new(dialect: Dialect, max_event: usize, shown_usage: ShownUsage, prompts: u32, choices: u32) -> Self {
        let progress = StreamProgress {
            tally: OutputTally::default(),
            usage: None,
            running: RunningCounts::new(prompts, choices),
            announced_input: None,
            cached_tokens: None,
            identity: None,
            events_seen: 0,
            has_opened: false,
            has_comments: false,
            ending: None,
        };
        Self { dialect, splitter: EventSplitter::new(max_event), max_event, shown_usage, shape: None, progress }
    }

    /// Appends to `out` the whole events that the client should get.
    pub fn handle_bytes(&mut self, bytes: &[u8], out: &mut Vec<u8>) {
        self.progress.has_comments = true;
        let unusual = self.pass_usual_events(bytes, out);
        if !unusual.is_empty() {
            self.read_events(unusual, out);
        }
    }

    /// Passes on the leading events that have the last one's shape, and gives the bytes after them.
    fn pass_usual_events<'a>(&mut self, mut bytes: &'a [u8], out: &mut Vec<u8>) -> &'a [u8] {
        let Self { shape: Some(shape), progress, .. } = self else { return bytes };
        if !self.splitter.is_between_events() || progress.ending.is_some() {
            return bytes;
        }
        while !bytes.is_empty()
            && let Some(event) = shape.recognise(bytes)
            && event.length <= self.max_event
        {
            progress.has_comments = false;
            progress.events_seen += 1;
            progress.tally.events += 1;
            progress.tally.add_text(event.text);
            if let Some(tokens) = event.output_tokens {
                progress.running.note_output(0, tokens);
            }
            out.extend_from_slice(&bytes[..event.hidden.start]);
            out.extend_from_slice(&bytes[event.hidden.end..event.length]);
            bytes = &bytes[event.length..];
        }
        bytes
    }

    // Apart, so that the usual way of a token is little code.
    #[inline(never)]
    fn read_events(&mut self, bytes: &[u8], out: &mut Vec<u8>) {
        let Self { splitter, progress, shape, .. } = self;
        let split = splitter.split(bytes, |name, data| {
            if progress.ending.is_some() {
                return;
            }
            let mut texts = 0;
            let mut last_text = 0..0;
            let event = self.dialect.read_event(name, data, |text| {
                progress.tally.add_text(text);
                texts += 1;
                let start = text.as_ptr().addr() - data.as_ptr().addr();
                last_text = start..start + text.len();
            });
            progress.has_comments = false;
            if !event.is_failure() {
                progress.events_seen += 1;
            }
            let running_counts = progress.note_details(self.dialect, name, data, &event);
            if let Err(error) = progress.advance(&event, data) {
                progress.ending = Some(Err(error));
                return;
            }
            let hides_counts = self.shown_usage != ShownUsage::Running;
            // The first event to break a shape is usually a stream's last token, and no example for others.
            let had_shape = shape.take().is_some();
            // A chat's events lose their names, so one that has a name is never passed on as it came.
            let keeps_frame = name.is_empty() || self.dialect != Dialect::Chat;
            let is_token = event == Event::Output && texts == 1 && progress.running.has_one_choice();
            if is_token && keeps_frame && !had_shape {
                let running_counts = running_counts.clone();
                *shape = EventShape::of(&Example { name, data, text: last_text, running_counts, hides_counts });
            }
            if matches!(event, Event::Usage(_)) && self.shown_usage == ShownUsage::None {
                return;
            }
            match running_counts {
                Some(counts) if hides_counts => {
                    write_joined_event(out, &data[..counts.start], &data[counts.end..]);
                }
                _ => self.dialect.write_event(out, name, data),
            }
        });
        if split.is_err() {
            self.overflow(Overflow::TooLarge);
        }
    }

    pub fn overflow(&mut self, overflow: Overflow) {
        self.fail(ApiError::overflow(overflow, Code::AnswerTooLarge, "event", self.max_event));
    }

    pub fn fail(&mut self, error: ApiError) {
        if self.progress.ending.is_none() {
            self.progress.ending = Some(Err(error));
        }
    }

    /// The memory that an unfinished event takes.
    pub fn held_bytes(&self) -> usize {
        self.splitter.held_bytes()
    }

    /// Whether there is anything for which the client should get a 200.
    pub fn has_answer(&self) -> bool {
        self.progress.tally.events > 0 || matches!(self.progress.ending, Some(Ok(())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROLE: &str = "data: {\"choices\":[{\"delta\":{\"role\":\"assistant\"}}]}\n\n";
    const TOKEN: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"é\"}}]}\n\n";
    const USAGE: &str = "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":9,\"completion_tokens\":1}}\n\n";
    const ERROR: &str = "data: {\"error\":{\"message\":\"dead\",\"code\":500}}\n\n";
    const DONE: &str = "data: [DONE]\n\n";

    fn fed(shows_usage: bool, pieces: &[&[u8]]) -> (EventStream, String) {
        let shown = if shows_usage { ShownUsage::Final } else { ShownUsage::None };
        let mut stream = EventStream::new(Dialect::Chat, 1024, shown, 1, 1);
        let mut out = Vec::new();
        for piece in pieces {
            stream.handle_bytes(piece, &mut out);
        }
        (stream, String::from_utf8(out).unwrap())
    }

    #[test]
    fn a_stream_cut_anywhere_gives_the_same_output_and_usage() {
        let wire = [ROLE, ": keep-alive\n\n", TOKEN, USAGE, DONE].concat().replace('\n', "\r\n").into_bytes();
        for at in 0..wire.len() {
            let (stream, out) = fed(false, &[&wire[..at], &wire[at..]]);
            assert_eq!(out, [ROLE, TOKEN, DONE].concat());
            assert_eq!(stream.progress.usage, Some(Usage { input_tokens: 9, output_tokens: 1, ..Usage::default() }));
        }
        assert_eq!(fed(true, &[&wire]).1, [ROLE, TOKEN, USAGE, DONE].concat());
    }

    /// Events of each kind that a dialect has, in which `TEXT` and `N` vary.
    fn samples(dialect: Dialect) -> Vec<String> {
        let counts = r#","usage":{"prompt_tokens":9,"total_tokens":N,"completion_tokens":N}"#;
        let chat = |choice: &str, counts: &str| format!("data: {{\"choices\":[{{\"index\":0,{choice}}}]{counts}}}\n\n");
        let named = |name: &str, data: &str| format!("event: {name}\ndata: {data}\n\n");
        match dialect {
            Dialect::Chat => vec![
                chat(r#""delta":{"content":"TEXT"},"finish_reason":null"#, counts),
                chat(r#""delta":{"content":"TEXT"},"finish_reason":null"#, ""),
                chat(r#""delta":{"role":"assistant","content":"TEXT"}"#, counts),
                chat(r#""delta":{"reasoning":"TEXT","reasoning_content":"TEXT"}"#, counts),
                chat(r#""delta":{"tool_calls":[{"index":0,"function":{"arguments":"TEXT"}}]}"#, counts),
                chat(r#""text":"TEXT","finish_reason":"TEXT""#, counts),
                chat(r#""text":"TEXT""#, r#","usage":{"prompt_tokens":N,"completion_tokens":N,"completion_tokens":N}"#),
                named("chunk", r#"{"choices":[{"delta":{"content":"TEXT"}}]}"#),
                ": keep-alive\n\n".to_owned(),
            ],
            Dialect::Messages => vec![
                named("content_block_delta", r#"{"delta":{"type":"text_delta","text":"TEXT"},"index":0}"#),
                named("content_block_delta", r#"{"index":N,"delta":{"partial_json":"TEXT"}}"#),
                named("content_block_stop", r#"{"index":0}"#),
            ],
            Dialect::Responses => vec![
                named("response.output_text.delta", r#"{"delta":"TEXT","logprobs":[],"sequence_number":N}"#),
                named("response.reasoning_text.delta", r#"{"sequence_number":N,"delta":"TEXT"}"#),
                named("response.output_text.done", r#"{"text":"TEXT","sequence_number":N}"#),
            ],
        }
    }

    fn filled(sample: &str, random: &mut fastrand::Rng) -> Vec<u8> {
        let long = "x".repeat(300);
        let texts = ["a", " b", "é", "", "\\n", "\\\\", "\\u00e9", "\\\"usage\\\":{", "abort", "index", &long];
        let numbers = ["1", "7", "42", "300", "999999999", "4294967296", "-1", "2.5"];
        let mut event = sample.to_owned();
        for (mark, fillings) in [("TEXT", &texts[..]), ("N", &numbers[..])] {
            while event.contains(mark) {
                let kinds = if random.u8(..8) == 0 { fillings.len() } else { 3 };
                event = event.replacen(mark, fillings[random.usize(..kinds)], 1);
            }
        }
        let mut event = event.into_bytes();
        if random.u8(..40) == 0 {
            let at = random.usize(..event.len());
            event[at] = *random.choice(b"\"\\\n\r{}:,0x").unwrap();
        }
        event
    }

    /// All that a stream's bill and its fate follow from.
    fn outcome(stream: &EventStream) -> impl PartialEq + std::fmt::Debug {
        let progress = &stream.progress;
        let sample = std::cell::Cell::new(String::new());
        let tokens = progress.tally.tokens(|text| {
            sample.set(text.to_owned());
            Some(text.len())
        });
        let running = (progress.input_tokens(), progress.running.output_tokens());
        let ending = progress.ending.as_ref().map(|ending| ending.as_ref().map_err(|error| error.code).copied());
        let events = (progress.events_seen, progress.tally.events, progress.has_opened);
        (tokens, sample.take(), running, progress.usage, progress.cached_tokens, events, ending)
    }

    #[test]
    fn events_that_are_recognised_give_the_same_bytes_and_bill_as_those_that_are_read() {
        let mut recognised = 0;
        for seed in 0..600 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let dialect = [Dialect::Chat, Dialect::Chat, Dialect::Messages, Dialect::Responses][random.usize(..4)];
            let shown = [ShownUsage::None, ShownUsage::Final, ShownUsage::Running][random.usize(..3)];
            let choices = if random.u8(..10) == 0 { 2 } else { 1 };
            let samples = samples(dialect);
            let mut usual = EventStream::new(dialect, 400, shown, 1, choices);
            let mut reference = EventStream::new(dialect, 400, shown, 1, choices);
            let mut usual_out = Vec::new();
            let mut reference_out = Vec::new();
            let mut sample = &samples[0];
            for _ in 0..30 {
                if random.u8(..6) == 0 {
                    sample = random.choice(&samples).unwrap();
                }
                let bytes = Vec::from_iter((0..random.usize(1..3)).flat_map(|_| filled(sample, random)));
                let cut = if random.u8(..8) == 0 { random.usize(..bytes.len()) } else { 0 };
                for piece in [&bytes[..cut], &bytes[cut..]] {
                    recognised += usize::from(usual.shape.as_ref().is_some_and(|it| it.recognise(piece).is_some()));
                    usual.handle_bytes(piece, &mut usual_out);
                    reference.read_events(piece, &mut reference_out);
                }
                assert_eq!(usual_out, reference_out, "seed {seed}");
                assert_eq!(outcome(&usual), outcome(&reference), "seed {seed}");
            }
        }
        assert!(recognised > 3_000, "{recognised}");
    }

    #[test]
    fn a_role_or_an_early_error_is_no_answer() {
        assert!(!fed(false, &[[ROLE, ERROR, DONE].concat().as_bytes()]).0.has_answer());
        assert!(fed(false, &[[ROLE, TOKEN].concat().as_bytes()]).0.has_answer());
    }

    #[test]
    fn done_after_an_error_is_not_passed_on() {
        assert_eq!(fed(false, &[[TOKEN, ERROR, DONE].concat().as_bytes()]).1, TOKEN);
    }
}
