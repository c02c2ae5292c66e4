//! Refusals, in vLLM's form.

use hyper::StatusCode;
use serde_json::json;

const MALFORMED: &str = "Bad Request";

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(super) struct ApiError {
    pub status: StatusCode,
    kind: &'static str,
    param: Option<String>,
    message: String,
}

impl ApiError {
    pub fn new(status: StatusCode, kind: &'static str, message: impl Into<String>) -> Self {
        Self { status, kind, param: None, message: message.into() }
    }

    /// The body does not fit the route's schema.
    pub fn malformed(problem: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, MALFORMED, format!("1 validation error:\n  {problem}"))
    }

    /// The body fits the schema, but asks for something impossible.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "BadRequestError", message)
    }

    pub fn not_found(message: String) -> Self {
        Self::new(StatusCode::NOT_FOUND, "NotFoundError", message)
    }

    pub fn busy() -> Self {
        let message = "The engine is currently busy and cannot accept new requests. \
                       Please try again later or on a different instance.";
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "Service Unavailable", message)
    }

    /// Names the field at fault.
    pub fn at(self, param: impl Into<String>) -> Self {
        Self { param: Some(param.into()), ..self }
    }

    /// On the Messages routes, only a body that does not fit the schema is refused in the usual form.
    pub fn to_messages_json(&self) -> String {
        let kind = match self.status {
            _ if self.kind == MALFORMED => return self.to_json(),
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
            _ => "invalid_request_error",
        };
        json!({"type": "error", "error": {"type": kind, "message": self.message}}).to_string()
    }

    pub fn to_json(&self) -> String {
        let code = self.status.as_u16();
        json!({"error": {"message": self.message, "type": self.kind, "param": self.param, "code": code}}).to_string()
    }
}
