//! Every error that a client can get, in the one place that gives each its status and body.

use std::time::Duration;

use serde_json::{Value, json};

use crate::buffers::Overflow;
use crate::wire::http::Malformed;
use crate::wire::http::fields::{MAX_HEADERS, write_field};
use crate::wire::http::request::HeadError;
use crate::wire::json::WrongType;

/// Whether the SDKs, which retry every 408, 429 and 5xx, should.
#[derive(Clone, Copy, PartialEq)]
enum Retry {
    Helps,
    Never,
}

/// One line of the table of codes.
struct CodeRow {
    name: &'static str,
    status: u16,
    retry: Retry,
}

macro_rules! codes {
    ($($code:ident = $name:literal, $status:literal, $retry:ident;)*) => {
        /// The stable `code` of an error, which is also its label in metrics and usage records.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Code { $($code),* }

        impl Code {
            pub const ALL: &[Code] = &[$(Code::$code),*];

            fn row(self) -> CodeRow {
                match self { $(Code::$code => CodeRow { name: $name, status: $status, retry: Retry::$retry }),* }
            }
        }
    };
}

codes! {
    InvalidHttp = "invalid_http", 400, Never;
    InvalidJson = "invalid_json", 400, Never;
    InvalidField = "invalid_field", 400, Never;
    JsonTooDeep = "json_too_deep", 400, Never;
    StateNotSupported = "state_not_supported", 400, Never;
    ExceedsQuota = "exceeds_quota", 400, Never;
    PromptTooLarge = "context_length_exceeded", 400, Never;
    StorageLimitExceeded = "storage_limit_exceeded", 400, Never;
    TooManyKeys = "too_many_keys", 400, Never;
    InvalidApiKey = "invalid_api_key", 401, Never;
    OriginNotAllowed = "origin_not_allowed", 403, Never;
    PermissionDenied = "permission_denied", 403, Never;
    TenantPaused = "tenant_paused", 403, Never;
    RouteNotFound = "route_not_found", 404, Never;
    ModelNotFound = "model_not_found", 404, Never;
    FileNotFound = "file_not_found", 404, Never;
    BatchNotFound = "batch_not_found", 404, Never;
    KeyNotFound = "key_not_found", 404, Never;
    MethodNotAllowed = "method_not_allowed", 405, Never;
    RequestTimeout = "request_timeout", 408, Helps;
    BatchHasEnded = "batch_has_ended", 409, Never;
    BodyTooLarge = "body_too_large", 413, Never;
    FileTooLarge = "file_too_large", 413, Never;
    TargetTooLong = "target_too_long", 414, Never;
    UnsupportedContentEncoding = "unsupported_content_encoding", 415, Never;
    ExpectationFailed = "expectation_failed", 417, Never;
    WebsocketNotSupported = "websocket_not_supported", 426, Never;
    RateLimitExceeded = "rate_limit_exceeded", 429, Helps;
    TooManyInFlight = "too_many_in_flight", 429, Helps;
    TooManyBatches = "too_many_batches", 429, Helps;
    InsufficientQuota = "insufficient_quota", 429, Never;
    Overloaded = "overloaded", 429, Helps;
    HeadTooLarge = "head_too_large", 431, Never;
    Internal = "internal_error", 500, Helps;
    UnsupportedTransferCoding = "unsupported_transfer_coding", 501, Never;
    IsolationNotSupported = "isolation_not_supported", 501, Never;
    EngineError = "engine_error", 502, Helps;
    ReplicaUnreachable = "replica_unreachable", 502, Helps;
    ReplicaFailed = "replica_failed", 502, Helps;
    AnswerTooLarge = "answer_too_large", 502, Never;
    NoHealthyReplica = "no_healthy_replica", 503, Helps;
    TooManyConnections = "too_many_connections", 503, Helps;
    GatewayBusy = "gateway_busy", 503, Helps;
    BuffersFull = "buffers_full", 503, Helps;
    AdapterUnavailable = "adapter_unavailable", 503, Helps;
    QuotaUnavailable = "quota_unavailable", 503, Helps;
    JournalUnavailable = "journal_unavailable", 503, Helps;
    BatchesUnavailable = "batches_unavailable", 503, Helps;
    KeysUnavailable = "keys_unavailable", 503, Helps;
    SignInUnavailable = "sign_in_unavailable", 503, Helps;
    KeyBlocked = "key_blocked", 503, Never;
    PriceMissing = "price_missing", 503, Never;
    ShuttingDown = "shutting_down", 503, Helps;
    ReplicaTimeout = "replica_timeout", 504, Helps;
}

impl Code {
    /// Whether the fault is the fleet's and not the request's. An engine's own 4xx keeps its status.
    pub fn is_unserved(self, sent_status: Option<u16>) -> bool {
        let is_server_error = self.row().status >= 500 && !matches!(sent_status, Some(400..500));
        is_server_error || self == Self::Overloaded
    }

    pub fn name(self) -> &'static str {
        self.row().name
    }
}

/// The Messages API's error types, each with the status that vLLM gives it.
const ERROR_TYPES: [(u16, &str); 8] = [
    (400, "invalid_request_error"),
    (401, "authentication_error"),
    (403, "permission_error"),
    (404, "not_found_error"),
    (413, "request_too_large"),
    (429, "rate_limit_error"),
    (500, "api_error"),
    (503, "overloaded_error"),
];

/// An error event of that API has no status, so only its type says whose fault it was.
pub(super) fn status_of(error_type: &str) -> Option<u16> {
    let (status, _) = ERROR_TYPES.into_iter().find(|(_, name)| *name == error_type)?;
    Some(status)
}

pub(super) fn error_type_of(status: u16) -> Option<&'static str> {
    let (_, name) = ERROR_TYPES.into_iter().find(|(listed, _)| *listed == status)?;
    Some(name)
}

/// An engine's error may repeat the request, at any length. More than this is not parsed.
const MAX_ENGINE_ERROR_BYTES: usize = 256 << 10;

#[derive(Debug)]
pub struct ApiError {
    pub code: Code,
    pub status: u16,
    /// Header lines that belong to this error.
    pub headers: Vec<u8>,
    /// An object with the error nested under `error`, the only form that every SDK reads.
    body: Box<Value>,
    /// For the record: the setting or the test that refused the request, where the code does not say it.
    pub check: Option<&'static str>,
    /// For the record: the route or the model that does not exist.
    pub asked: Option<Box<str>>,
}

impl ApiError {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        let CodeRow { name, status, retry } = code.row();
        let error = Self {
            code,
            status,
            headers: Vec::new(),
            body: nested(status, &message.into(), name),
            check: None,
            asked: None,
        };
        if retry == Retry::Never { error.with_header("x-should-retry", "false") } else { error }
    }

    /// An error that the engine sent, as a reply with `status` or as an event without one.
    pub fn from_engine(status: Option<u16>, body: &[u8]) -> Self {
        let body = &body[..body.len().min(MAX_ENGINE_ERROR_BYTES)];
        let mut parsed: Value = serde_json::from_slice(body).unwrap_or_default();
        let status = status.or_else(|| status_in(&parsed)).unwrap_or(502);
        if !parsed["error"].is_object() {
            let message = match message_in(&parsed) {
                Some(message) => message.to_owned(),
                None => format!("The replica answered {status}: {}", quote(&String::from_utf8_lossy(body))),
            };
            parsed = *nested(status, &message, Code::EngineError.name());
        }
        Self { code: Code::EngineError, status, headers: Vec::new(), body: Box::new(parsed), check: None, asked: None }
    }

    pub fn replica_failed(cause: impl std::fmt::Display) -> Self {
        Self::new(Code::ReplicaFailed, format!("The replica failed: {cause}."))
    }

    pub fn worker_failed() -> Self {
        Self::new(Code::Internal, "The worker that was reading the body failed.")
    }

    pub fn bad_http(cause: Malformed) -> Self {
        Self::new(Code::InvalidHttp, format!("The request is not valid HTTP: {cause}."))
    }

    pub fn bad_head(error: HeadError, max_head: usize) -> Self {
        match error {
            HeadError::Malformed(cause) => Self::bad_http(cause),
            HeadError::TooLarge => {
                Self::new(Code::HeadTooLarge, format!("The head is over max_head, {max_head} bytes."))
            }
            HeadError::TooManyHeaders => {
                Self::new(Code::HeadTooLarge, format!("The request has more than {MAX_HEADERS} headers."))
            }
            HeadError::TargetTooLong => Self::new(Code::TargetTooLong, "The request's target is too long."),
            HeadError::UnsupportedCoding => {
                Self::new(Code::UnsupportedTransferCoding, "The only transfer coding is chunked.")
            }
            HeadError::UnknownCompression => {
                Self::new(Code::UnsupportedContentEncoding, "Content-Encoding may be gzip or zstd.")
            }
            HeadError::UnknownExpectation => {
                Self::new(Code::ExpectationFailed, "The only expectation is 100-continue.")
            }
        }
    }

    pub fn too_slow(part: &str, timeout: Duration) -> Self {
        Self::new(Code::RequestTimeout, format!("The {part} did not arrive within {part}_timeout, {timeout:?}."))
    }

    /// `code` and `setting` are for what is over its own `limit`.
    pub fn overflow(overflow: Overflow, code: Code, setting: &str, limit: usize) -> Self {
        match overflow {
            Overflow::TooLarge => Self::new(code, format!("The {setting} is over max_{setting}, {limit} bytes.")),
            Overflow::NoRoom => {
                let message = "Too much is buffered already: max_buffered, or half of it for one tenant, is used up.";
                Self::new(Code::BuffersFull, message).with_retry_after(Duration::from_secs(1))
            }
        }
    }

    pub fn with_param(mut self, param: &str) -> Self {
        self.body["error"]["param"] = param.into();
        self
    }

    pub fn with_type(mut self, kind: &str) -> Self {
        self.body["error"]["type"] = kind.into();
        self
    }

    pub fn with_check(self, check: &'static str) -> Self {
        Self { check: Some(check), ..self }
    }

    pub fn with_asked(self, name: &str) -> Self {
        Self { asked: Some(clip(name).into()), ..self }
    }

    pub fn with_header(mut self, name: &str, value: &str) -> Self {
        write_field(&mut self.headers, name, value);
        self
    }

    /// The SDKs wait exactly as long as they are told, so the jitter is added here, and only upward.
    pub fn with_retry_after(self, wait: Duration) -> Self {
        let jittered_milliseconds = wait.as_secs_f64() * (1000.0 + 200.0 * fastrand::f64());
        let milliseconds = (jittered_milliseconds.ceil() as u64).clamp(1, 60_000);
        self.with_header("retry-after", &milliseconds.div_ceil(1000).to_string())
            .with_header("retry-after-ms", &milliseconds.to_string())
    }

    pub fn message(&self) -> &str {
        self.body["error"]["message"].as_str().unwrap_or_default()
    }

    /// In OpenAI's form.
    pub fn body(&self) -> &Value {
        &self.body
    }
}

impl From<WrongType> for ApiError {
    fn from(error: WrongType) -> Self {
        Self::new(Code::InvalidField, format!("{error}.")).with_param(error.field)
    }
}

/// The status that an engine's error gives itself, by its code or else by its type.
fn status_in(error: &Value) -> Option<u16> {
    match error["error"]["code"].as_u64().or(error["code"].as_u64()) {
        Some(code @ 400..600) => Some(code as u16),
        _ => status_of(error["error"]["type"].as_str()?),
    }
}

/// The message of an engine's error that is not in OpenAI's form.
fn message_in(error: &Value) -> Option<&str> {
    let places = ["/error", "/message", "/detail", "/response/error/message"];
    places.into_iter().find_map(|place| error.pointer(place)?.as_str())
}

fn nested(status: u16, message: &str, code: &str) -> Box<Value> {
    let kind = match status {
        401 => "authentication_error",
        403 => "permission_error",
        429 => "rate_limit_error",
        500.. => "server_error",
        _ => "invalid_request_error",
    };
    Box::new(json!({"error": {"message": message, "type": kind, "param": null, "code": code}}))
}

/// Someone else's text, cut to a length that suits a message or a record.
pub fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(200)]
}

pub fn quote(text: &str) -> String {
    let shown = clip(text);
    let ellipsis = if shown.len() < text.len() { "…" } else { "" };
    format!("`{shown}{ellipsis}`")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_engine_error_becomes_a_nested_one() {
        for (status, body, expected) in [
            (None, r#"{"error": {"message":"bad regex","code":400}}"#, (400, "bad regex")),
            (None, r#"{"object":"error","message":"old","code":500}"#, (500, "old")),
            (None, r#"{"error":{"message":"odd","code":200}}"#, (502, "odd")),
            (None, r#"{"type":"error","error":{"type":"overloaded_error","message":"busy"}}"#, (503, "busy")),
            (None, r#"{"type":"response.failed","response":{"error":{"message":"lost"}}}"#, (502, "lost")),
            (Some(404), r#"{"detail":"Not Found"}"#, (404, "Not Found")),
            (Some(500), r#"{"error":"text"}"#, (500, "text")),
            (Some(500), "[1]", (500, "The replica answered 500: `[1]`")),
            (Some(503), "<html>", (503, "The replica answered 503: `<html>`")),
        ] {
            let error = ApiError::from_engine(status, body.as_bytes());
            assert_eq!((error.status, error.message()), expected);
        }
    }

    #[test]
    fn the_manual_lists_every_code_with_its_status() {
        for code in Code::ALL {
            let CodeRow { name, status, .. } = code.row();
            assert!(include_str!("../../../docs/routes.md").contains(&format!("| `{name}` | {status} |")), "{name}");
        }
    }
}
