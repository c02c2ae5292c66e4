//! Why a request did not complete.

use std::error::Error;
use std::fmt;
use std::time::Duration;

use serde_json::Value;

const MAX_DETAIL_CHARS: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// The generator was too far behind its schedule to send it.
    Late,
    /// The generator had no connection, descriptor or port left for it.
    NoConnection,
    Connect,
    Status(u16),
    /// The connection closed, or broke the rules of HTTP, before the reply ended.
    Broken,
    ErrorEvent,
    BadEvent,
    NoDone,
    Timeout,
}

impl Cause {
    /// Whether the generator, and not the target, is to blame.
    pub fn is_ours(self) -> bool {
        matches!(self, Self::Late | Self::NoConnection)
    }

    pub fn with(self, detail: impl fmt::Display) -> Failure {
        Failure { cause: self, detail: printable(&detail.to_string()), retry_after: None }
    }

    /// Takes the detail from the innermost error, which is the most telling.
    pub fn because(self, mut error: &dyn Error) -> Failure {
        while let Some(source) = error.source() {
            error = source;
        }
        self.with(error)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Late => "not sent: behind schedule",
            Self::NoConnection => "not sent: out of connections",
            Self::Connect => "cannot connect",
            Self::Status(status) => return write!(f, "HTTP {status}"),
            Self::Broken => "connection broke",
            Self::ErrorEvent => "error event",
            Self::BadEvent => "malformed stream",
            Self::NoDone => "no [DONE]",
            Self::Timeout => "timed out",
        })
    }
}

#[derive(Debug, PartialEq)]
pub struct Failure {
    pub cause: Cause,
    pub detail: String,
    pub retry_after: Option<Duration>,
}

impl Failure {
    /// Whether the server itself said, within the stream, that it had failed.
    pub fn is_error_event(&self) -> bool {
        self.cause == Cause::ErrorEvent
    }
}

/// The message of an error in OpenAI's form, or else the start of the body, fit to print.
pub fn message_in(body: &[u8]) -> String {
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    let message = [&json["error"]["message"], &json["error"], &json["message"]].into_iter().find_map(Value::as_str);
    printable(message.unwrap_or(&String::from_utf8_lossy(body)))
}

/// A server's words, as one short line that cannot steer a terminal.
fn printable(text: &str) -> String {
    text.trim().chars().take(MAX_DETAIL_CHARS).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
