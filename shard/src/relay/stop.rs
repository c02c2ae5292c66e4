//! Why a request or an attempt ends early, and what an error says of its replica and its pool.

use std::time::Duration;

use scheduler::retry::Fault;

use crate::api::error::{ApiError, Code};
use crate::reporting::record::Lack;

/// The client hung up, or stopped reading for too long.
#[derive(Debug)]
pub struct Left;

/// Why a request or an attempt ends early.
#[derive(Debug)]
pub enum Stop {
    Left,
    Error(ApiError),
}

impl From<std::io::Error> for Left {
    fn from(_: std::io::Error) -> Self {
        Self
    }
}

impl From<Left> for Stop {
    fn from(Left: Left) -> Self {
        Self::Left
    }
}

impl From<ApiError> for Stop {
    fn from(error: ApiError) -> Self {
        Self::Error(error)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Answered(u16),
    Left,
    /// With its status, and the check that refused it.
    Failed(Code, u16, Option<&'static str>),
}

impl Ending {
    pub fn of(stop: &Stop) -> Self {
        if let Stop::Error(error) = stop { Self::Failed(error.code, error.status, error.check) } else { Self::Left }
    }
}

pub fn silent_for(time: Duration) -> ApiError {
    ApiError::new(Code::ReplicaTimeout, format!("The replica was silent for {time:.1?}."))
}

/// What the pool lacked, if another might serve the request.
pub fn lack_of(error: &ApiError) -> Option<Lack> {
    let is_too_long = || {
        ["maximum context length", "max_model_len", "maximum model length"]
            .iter()
            .any(|words| error.message().contains(words))
    };
    match (error.code, error.status) {
        (Code::Overloaded, _) | (Code::EngineError, 429 | 503) => Some(Lack::Full),
        (Code::PromptTooLarge, _) => Some(Lack::Context),
        (Code::EngineError, 400) if is_too_long() => Some(Lack::Context),
        (code, _) => (code == Code::NoHealthyReplica || fault_of(error) != Fault::Request).then_some(Lack::Down),
    }
}

pub fn fault_of(error: &ApiError) -> Fault {
    match (error.code, error.status) {
        (Code::ReplicaUnreachable, _) => Fault::Unreachable,
        (Code::AdapterUnavailable, _) | (Code::EngineError, 429 | 503) => Fault::Declined,
        (Code::ReplicaFailed | Code::ReplicaTimeout, _) | (Code::EngineError, 500 | 502 | 504..) => Fault::Broke,
        _ => Fault::Request,
    }
}

/// The engine's own message may quote the prompt.
pub fn cause_of(error: &ApiError) -> &str {
    if error.code == Code::EngineError { "The engine sent an error." } else { error.message() }
}
