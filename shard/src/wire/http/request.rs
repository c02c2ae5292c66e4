//! A client's request head, checked for all that httparse leaves unchecked.

use std::mem::MaybeUninit;

use xxhash_rust::xxh3::xxh3_64;

use super::Malformed;
use super::body::Framing;
use super::coding::Coding;
use super::fields::{FramingError, HeaderFields, MAX_HEADERS, has_blank_line};
use crate::vllm;
use crate::wire::digest::{KeyDigest, sha256};
use crate::wire::token::{Token, is_jwt};

const MAX_TARGET_BYTES: usize = 8192;
const MAX_REQUEST_ID_BYTES: usize = 128;
const MAX_AGENT_BYTES: usize = 200;

/// Credentials, and what we set for the replica ourselves.
const WITHHELD: [&str; 12] = [
    "host",
    "expect",
    "content-type",
    "content-encoding",
    "accept-encoding",
    "authorization",
    "proxy-authorization",
    "x-api-key",
    "api-key",
    "cookie",
    "origin",
    "traceparent",
];
/// Those of Claude Code, Codex and OpenCode.
const SESSION_HEADERS: [&str; 5] =
    ["x-claude-code-session-id", "x-claude-code-agent-id", "session-id", "thread-id", "x-session-id"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    Get,
    Head,
    Post,
    Delete,
    Options,
    Other,
}

#[derive(Debug, PartialEq)]
pub struct RequestHead {
    pub method: Method,
    /// Without the authority or the query.
    pub path: String,
    pub query: String,
    pub is_http_10: bool,
    pub keep_alive: bool,
    pub framing: Framing,
    pub coding: Option<Coding>,
    /// Kept only for a multipart body, whose boundary it holds.
    pub multipart_type: Vec<u8>,
    pub expects_continue: bool,
    pub wants_websocket: bool,
    /// The client's `x-request-id`, if it is short and printable.
    pub request_id: Option<String>,
    pub agent: Option<Box<str>>,
    /// Every line of `X-Forwarded-For`, as one list.
    pub forwarded_for: Vec<u8>,
    pub traceparent: Option<Vec<u8>>,
    pub session_id: Option<Vec<u8>>,
    /// A hash of what an agent calls its session.
    pub session_name: Option<u64>,
    pub origin: Option<Vec<u8>>,
    /// The headers that a CORS preflight asks leave to send.
    pub requested_headers: Vec<u8>,
    /// All that is kept of the API keys that the client offers.
    pub keys: [Option<KeyDigest>; 2],
    /// The first of them that is a JWT, which may have to be read.
    pub token: Option<Box<Token>>,
    /// The header lines that go on to the replica.
    pub forwarded: Vec<u8>,
}

#[derive(Debug, PartialEq)]
pub enum HeadError {
    Malformed(Malformed),
    TargetTooLong,
    TooLarge,
    TooManyHeaders,
    UnsupportedCoding,
    UnknownCompression,
    UnknownExpectation,
}

/// Reads the head at the start of `bytes` and returns its length with it, or `None` if more is needed.
/// The first `seen` bytes are known to hold no whole head.
pub fn parse(bytes: &[u8], seen: usize, max_bytes: usize) -> Result<Option<(RequestHead, usize)>, HeadError> {
    let is_full = bytes.len() >= max_bytes;
    if seen > 0 && !is_full && !has_blank_line(bytes, seen) {
        return Ok(None);
    }
    let mut headers = [const { MaybeUninit::uninit() }; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut []);
    match request.parse_with_uninit_headers(&bytes[..bytes.len().min(max_bytes)], &mut headers) {
        Ok(httparse::Status::Complete(length)) => Ok(Some((check(&request)?, length))),
        Ok(httparse::Status::Partial) if !is_full => Ok(None),
        Ok(httparse::Status::Partial) if request.method.is_some() && request.path.is_none() => {
            Err(HeadError::TargetTooLong)
        }
        Ok(httparse::Status::Partial) => Err(HeadError::TooLarge),
        Err(httparse::Error::TooManyHeaders) => Err(HeadError::TooManyHeaders),
        Err(httparse::Error::HeaderName) => Err(malformed("a header is folded, or its name is invalid")),
        Err(httparse::Error::HeaderValue) => Err(malformed("a header's value has a control character")),
        Err(httparse::Error::NewLine) => Err(malformed("a line has a bare CR")),
        Err(httparse::Error::Version) => Err(malformed("the version is not HTTP/1.0 or HTTP/1.1")),
        Err(_) => Err(malformed("the request line is invalid")),
    }
}

fn check(request: &httparse::Request) -> Result<RequestHead, HeadError> {
    let fields = HeaderFields(request.headers);
    let is_http_10 = request.version == Some(0);
    let target = request.path.unwrap_or_default();
    let path = path_of(target)?;
    let query = target.split_once('?').map_or("", |(_, query)| query);
    check_host(fields, is_http_10)?;
    let framing = fields.framing(is_http_10).map_err(|error| match error {
        FramingError::Malformed(cause) => HeadError::Malformed(cause),
        FramingError::UnsupportedCoding => HeadError::UnsupportedCoding,
    })?;
    let coding = content_coding(fields)?;
    // 9110 §10.1.1: HTTP/1.0 has no expectations.
    let expectation = if is_http_10 { None } else { fields.first("expect") };
    if expectation.is_some_and(|value| !value.eq_ignore_ascii_case(b"100-continue")) {
        return Err(HeadError::UnknownExpectation);
    }
    let mut token = None;
    let keys = api_keys(fields, &mut token);
    Ok(RequestHead {
        method: match request.method {
            Some("GET") => Method::Get,
            Some("HEAD") => Method::Head,
            Some("POST") => Method::Post,
            Some("DELETE") => Method::Delete,
            Some("OPTIONS") => Method::Options,
            _ => Method::Other,
        },
        path: path.to_owned(),
        query: query.to_owned(),
        is_http_10,
        keep_alive: fields.keeps_alive(is_http_10),
        framing: framing.unwrap_or(Framing::Length(0)),
        coding,
        multipart_type: multipart_type(fields).unwrap_or_default().to_vec(),
        wants_websocket: fields.list("upgrade").any(|protocol| protocol.eq_ignore_ascii_case(b"websocket")),
        expects_continue: expectation.is_some(),
        request_id: request_id(fields),
        agent: agent(fields),
        forwarded_for: Vec::from_iter(fields.values("x-forwarded-for")).join(&b','),
        traceparent: fields.first("traceparent").map(<[u8]>::to_vec),
        session_id: fields.first(vllm::SESSION_HEADER).map(<[u8]>::to_vec),
        session_name: session_name(fields),
        origin: fields.first("origin").map(<[u8]>::to_vec),
        requested_headers: fields.first("access-control-request-headers").unwrap_or_default().to_vec(),
        keys,
        token,
        forwarded: fields.end_to_end(&[&WITHHELD, &vllm::WITHHELD_HEADERS]),
    })
}

/// A sub-agent sends its parent's session beside an id of its own.
fn session_name(fields: HeaderFields) -> Option<u64> {
    let ids = fields.0.iter().filter(|field| SESSION_HEADERS.iter().any(|name| field.name.eq_ignore_ascii_case(name)));
    ids.map(|field| xxh3_64(field.value)).reduce(u64::wrapping_add)
}

/// A body may be compressed once.
fn content_coding(fields: HeaderFields) -> Result<Option<Coding>, HeadError> {
    let mut names = fields.list("content-encoding").filter(|name| !name.eq_ignore_ascii_case(b"identity"));
    let Some(name) = names.next() else { return Ok(None) };
    if names.next().is_some() {
        return Err(HeadError::UnknownCompression);
    }
    match Coding::named(name) {
        Some(coding) => Ok(Some(coding)),
        None => Err(HeadError::UnknownCompression),
    }
}

fn multipart_type<'b>(fields: HeaderFields<'_, 'b>) -> Option<&'b [u8]> {
    let content_type = fields.first("content-type")?;
    let start = content_type.get(.."multipart/".len())?;
    start.eq_ignore_ascii_case(b"multipart/").then_some(content_type)
}

fn request_id(fields: HeaderFields) -> Option<String> {
    let id = fields.first("x-request-id")?;
    if id.is_empty() || id.len() > MAX_REQUEST_ID_BYTES || !id.iter().all(u8::is_ascii_graphic) {
        return None;
    }
    Some(String::from_utf8_lossy(id).into_owned())
}

fn agent(fields: HeaderFields) -> Option<Box<str>> {
    let agent = fields.first("user-agent")?;
    let kept = &agent[..agent.len().min(MAX_AGENT_BYTES)];
    Some(String::from_utf8_lossy(kept).into())
}

/// A bearer token, and the header of Anthropic's SDKs or Azure's. An SDK sends both if both variables are set.
fn api_keys(fields: HeaderFields, token: &mut Option<Box<Token>>) -> [Option<KeyDigest>; 2] {
    let bearer = fields.first("authorization").and_then(bearer_token);
    let in_own_header = fields.first("x-api-key").or(fields.first("api-key"));
    [key_digest(bearer, token), key_digest(in_own_header, token)]
}

fn bearer_token(authorization: &[u8]) -> Option<&[u8]> {
    let (scheme, token) = authorization.split_at_checked("bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"bearer ").then_some(token)
}

fn key_digest(key: Option<&[u8]>, token: &mut Option<Box<Token>>) -> Option<KeyDigest> {
    let key = key?.trim_ascii();
    if key.is_empty() {
        return None;
    }
    let digest = sha256(key);
    if is_jwt(key) && token.is_none() {
        *token = Some(Box::new(Token { digest, text: key.into() }));
    }
    Some(digest)
}

/// 9112 §3.2. An absolute-form target is accepted, but its authority chooses nothing.
fn path_of(target: &str) -> Result<&str, HeadError> {
    if target.len() > MAX_TARGET_BYTES {
        return Err(HeadError::TargetTooLong);
    }
    let target = target.split_once('?').map_or(target, |(before, _query)| before);
    if target.starts_with('/') || target == "*" {
        return Ok(target);
    }
    match target.split_once("://") {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") || scheme.eq_ignore_ascii_case("https") => {
            Ok(rest.find('/').map_or("/", |slash| &rest[slash..]))
        }
        _ => Err(malformed("the target is neither a path nor an http URL")),
    }
}

/// 9112 §3.2.
fn check_host(fields: HeaderFields, is_http_10: bool) -> Result<(), HeadError> {
    let is_allowed = |byte: &u8| byte.is_ascii_alphanumeric() || b"-._~%!$&'()*+,;=:[]".contains(byte);
    let mut hosts = fields.values("host");
    let Some(host) = hosts.next() else {
        return if is_http_10 { Ok(()) } else { Err(malformed("Host is missing")) };
    };
    if hosts.next().is_some() {
        return Err(malformed("Host is repeated"));
    }
    if !host.iter().all(is_allowed) {
        return Err(malformed("Host is invalid"));
    }
    Ok(())
}

fn malformed(cause: &'static str) -> HeadError {
    HeadError::Malformed(Malformed(cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAX_BYTES: usize = 1024;

    /// Parses `wire`, and checks that no split changes the result.
    fn head(wire: &str) -> Result<RequestHead, HeadError> {
        let wire = wire.as_bytes();
        let whole = parse(wire, 0, MAX_BYTES);
        for at in 1..wire.len() {
            let split = match parse(&wire[..at], 0, MAX_BYTES) {
                Ok(None) => parse(wire, at, MAX_BYTES),
                early => early,
            };
            assert_eq!(split, whole, "split at {at}");
        }
        whole.map(|parsed| parsed.unwrap().0)
    }

    fn with_lines(lines: &str) -> Result<RequestHead, HeadError> {
        head(&format!("POST / HTTP/1.1\r\nHost: a\r\n{lines}\r\n\r\n"))
    }

    #[test]
    fn ambiguous_heads_are_refused() {
        for lines in [
            "Content-Length: 1\r\nTransfer-Encoding: chunked",
            "Content-Length: +1",
            "Content-Length: 0x1",
            "Content-Length:",
            "Content-Length: 1, 1",
            "Content-Length: 99999999999999999999",
            "Content-Length: 1\r\nContent-Length: 1",
            "Transfer-Encoding: chunked, gzip",
            "Transfer-Encoding:",
            "A: b\r\n folded",
            "A : b",
            "A: b\rc",
            "Host: b",
        ] {
            assert!(matches!(with_lines(lines), Err(HeadError::Malformed(_))), "{lines}");
        }
        for wire in [
            "GET / HTTP/1.1\r\n\r\n",
            "GET / HTTP/1.1\r\nHost: a b\r\n\r\n",
            "GET x HTTP/1.0\r\n\r\n",
            "POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n",
        ] {
            assert!(matches!(head(wire), Err(HeadError::Malformed(_))), "{wire}");
        }
    }

    #[test]
    fn what_we_do_not_support_is_told_apart() {
        assert_eq!(with_lines("Transfer-Encoding: gzip, chunked"), Err(HeadError::UnsupportedCoding));
        assert_eq!(with_lines("Content-Encoding: br"), Err(HeadError::UnknownCompression));
        assert_eq!(with_lines("Content-Encoding: gzip, zstd"), Err(HeadError::UnknownCompression));
        assert_eq!(with_lines("Expect: magic"), Err(HeadError::UnknownExpectation));
        assert_eq!(with_lines(&["a: b"; 130].join("\r\n")), Err(HeadError::TooManyHeaders));
        assert_eq!(with_lines(&format!("a: {}", "b".repeat(MAX_BYTES))), Err(HeadError::TooLarge));
        assert_eq!(head(&format!("GET /{}", "a".repeat(MAX_BYTES))), Err(HeadError::TargetTooLong));
        assert_eq!(head(&"\r\n".repeat(MAX_BYTES)), Err(HeadError::TooLarge));
    }

    #[test]
    fn only_end_to_end_headers_go_on() {
        let lines = "Connection: close, X-Hop\r\nX-Hop: 1\r\nTE: trailers\r\nAuthorization: Bearer k\r\n\
                     X-Vllm-Priority: -9\r\nExpect: 100-Continue\r\ntraceparent: 00-1\r\ntracestate: a=b";
        let head = with_lines(lines).unwrap();
        assert_eq!(head.forwarded, b"tracestate: a=b\r\n");
        // `traceparent` goes on later, as it is or with our span in it.
        assert_eq!(head.traceparent.as_deref(), Some(&b"00-1"[..]));
        assert!(head.expects_continue && !head.keep_alive);
    }

    #[test]
    fn http_10_closes_by_default_and_expects_nothing() {
        let head = head("\r\nPOST http://other:1/v1/models?x=/ HTTP/1.0\nExpect: 100-continue\n\n").unwrap();
        assert_eq!((head.path.as_str(), head.keep_alive, head.expects_continue), ("/v1/models", false, false));
        assert_eq!(head.framing, Framing::Length(0));
    }
}
