//! The three ways in which answers, events and errors are written.

use super::error::ApiError;
use super::event::{self, Event, Usage};
use super::{messages, responses};
use crate::wire::sse::{write_event, write_named_event};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Dialect {
    /// OpenAI's older APIs: unnamed events, counts only on request, and `[DONE]`.
    #[default]
    Chat,
    Responses,
    Messages,
}

impl Dialect {
    /// Classifies an event, and passes any generated text in it, still escaped, to `on_text`.
    pub fn read_event(self, name: &[u8], data: &[u8], on_text: impl FnMut(&[u8])) -> Event {
        match self {
            Self::Chat => event::read(data, on_text),
            Self::Responses => responses::read_event(name, data, on_text),
            Self::Messages => messages::read_event(name, data, on_text),
        }
    }

    pub fn write_event(self, out: &mut Vec<u8>, name: &[u8], data: &[u8]) {
        match self {
            Self::Chat => write_event(out, data),
            Self::Responses | Self::Messages => write_named_event(out, name, data),
        }
    }

    /// The counts in an unstreamed answer.
    pub fn usage_in(self, answer: &[u8]) -> Option<Usage> {
        match self {
            Self::Chat => event::usage_in(answer),
            Self::Responses => responses::usage_in(answer),
            Self::Messages => messages::usage_in(answer),
        }
    }

    pub fn is_aborted(self, answer: &[u8]) -> bool {
        match self {
            Self::Chat => event::is_aborted(answer),
            Self::Responses => responses::is_aborted(answer),
            Self::Messages => messages::is_aborted(answer),
        }
    }

    pub fn error_body(self, error: &ApiError) -> String {
        match self {
            Self::Chat | Self::Responses => error.body().to_string(),
            Self::Messages => messages::error_body(error).to_string(),
        }
    }

    /// Ends a broken stream, of which the client has had `events_sent`. `identity` is a response's.
    pub fn write_failure(self, out: &mut Vec<u8>, error: &ApiError, events_sent: u64, identity: Option<&str>) {
        match self {
            Self::Chat | Self::Messages => self.write_event(out, b"error", self.error_body(error).as_bytes()),
            Self::Responses => {
                let error_event = responses::error_event(error, events_sent);
                self.write_event(out, b"error", error_event.to_string().as_bytes());
                let failed_event = responses::failed_event(error, events_sent + 1, identity);
                self.write_event(out, b"response.failed", failed_event.to_string().as_bytes());
            }
        }
    }
}
