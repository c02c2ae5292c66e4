//! Why a request or an attempt ends early, and what an error says of its replica and its pool.

use std::time::Duration;

use scheduler::retry::Fault;

use crate::api::error::{ApiError, Code};
use crate::reporting::record::Lack;

/// The ways in which vLLM says that a request is too long.
const TOO_LONG: [&str; 3] = ["maximum context length", "max_model_len", "maximum model length"];

/// The client hung up, or stopped reading for too long.
#[derive(Debug)]
pub struct Left;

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

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    /// With this status.
    Answered(u16),
    Left,
    Failed {
        code: Code,
        status: u16,
        /// The check that refused the request.
        check: Option<&'static str>,
    },
}

impl Ending {
    pub fn of(stop: &Stop) -> Self {
        match stop {
            Stop::Left => Self::Left,
            Stop::Error(error) => Self::Failed { code: error.code, status: error.status, check: error.check },
        }
    }
}

pub fn silent_for(time: Duration) -> ApiError {
    ApiError::new(Code::ReplicaTimeout, format!("The replica was silent for {time:.1?}."))
}

/// What the pool lacked, if another might serve the request.
pub fn lack_of(error: &ApiError) -> Option<Lack> {
    match (error.code, error.status) {
        (Code::Overloaded, _) | (Code::EngineError, 429 | 503) => Some(Lack::Full),
        (Code::PromptTooLarge, _) => Some(Lack::Context),
        (Code::EngineError, 400) if TOO_LONG.iter().any(|words| error.message().contains(words)) => Some(Lack::Context),
        (Code::NoHealthyReplica, _) => Some(Lack::Down),
        _ if fault_of(error) != Fault::Request => Some(Lack::Down),
        _ => None,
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

/// For the log. The engine's own message may quote the prompt.
pub fn cause_of(error: &ApiError) -> &str {
    if error.code == Code::EngineError { "The engine sent an error." } else { error.message() }
}
