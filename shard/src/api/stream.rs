//! Turns the engine's event stream into the client's.

use std::ops::Range;

use super::dialect::Dialect;
use super::error::{ApiError, Code};
use super::event::{self, Event, Usage};
use super::running::RunningCounts;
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
                        self.cached_tokens = event::usage_in(data).and_then(|usage| usage.cached_tokens);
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
        Self { dialect, splitter: EventSplitter::new(max_event), max_event, shown_usage, progress }
    }

    /// Appends to `out` the whole events that the client should get.
    pub fn handle_bytes(&mut self, bytes: &[u8], out: &mut Vec<u8>) {
        let Self { splitter, progress, .. } = self;
        progress.has_comments = true;
        let split = splitter.split(bytes, |name, data| {
            if progress.ending.is_some() {
                return;
            }
            let event = self.dialect.read_event(name, data, |text| progress.tally.add_text(text));
            progress.has_comments = false;
            if !event.is_failure() {
                progress.events_seen += 1;
            }
            let running_counts = progress.note_details(self.dialect, name, data, &event);
            if let Err(error) = progress.advance(&event, data) {
                progress.ending = Some(Err(error));
                return;
            }
            if matches!(event, Event::Usage(_)) && self.shown_usage == ShownUsage::None {
                return;
            }
            match running_counts {
                Some(counts) if self.shown_usage != ShownUsage::Running => {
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
