//! A replica's response head.

use std::mem::MaybeUninit;

use super::Malformed;
use super::body::Framing;
use super::fields::{FramingError, HeaderFields, MAX_HEADERS};

/// Bounds the head together with any interim responses before it.
const MAX_HEAD_BYTES: usize = 64 * 1024;

/// What describes the replica and not the answer, and what we set for the client ourselves.
const WITHHELD: [&str; 9] = [
    "date",
    "server",
    "vary",
    "content-type",
    "cache-control",
    "set-cookie",
    "x-accel-",
    "x-ratelimit-",
    "access-control-",
];

#[derive(Debug, PartialEq)]
pub struct ResponseHead {
    pub status: u16,
    pub framing: Framing,
    pub keep_alive: bool,
    pub is_event_stream: bool,
    /// The header lines that go on to the client.
    pub forwarded: Vec<u8>,
}

/// Reads the final head at the start of `bytes` and returns where it ends, or `None` if more is needed.
pub fn parse(bytes: &[u8]) -> Result<Option<(ResponseHead, usize)>, Malformed> {
    let bytes = &bytes[..bytes.len().min(MAX_HEAD_BYTES)];
    let mut end = 0;
    loop {
        let mut headers = [const { MaybeUninit::uninit() }; MAX_HEADERS];
        let mut response = httparse::Response::new(&mut []);
        let parser = httparse::ParserConfig::default();
        match parser.parse_response_with_uninit_headers(&mut response, &bytes[end..], &mut headers) {
            Ok(httparse::Status::Complete(length)) => end += length,
            Ok(httparse::Status::Partial) if bytes.len() < MAX_HEAD_BYTES => return Ok(None),
            Ok(httparse::Status::Partial) => return Err(Malformed("the response head is longer than 64 KiB")),
            Err(_) => return Err(Malformed("the response is not HTTP/1.1")),
        }
        match response.code.unwrap_or_default() {
            101 => return Err(Malformed("the response switches protocols unasked")),
            100..200 => {}
            status @ 200..600 => return Ok(Some((check(status, &response)?, end))),
            _ => return Err(Malformed("the response's status is out of range")),
        }
    }
}

fn check(status: u16, response: &httparse::Response) -> Result<ResponseHead, Malformed> {
    let fields = HeaderFields(response.headers);
    let is_http_10 = response.version == Some(0);
    let framing = if matches!(status, 204 | 304) {
        Framing::Length(0)
    } else {
        match fields.framing(is_http_10) {
            Ok(framing) => framing.unwrap_or(Framing::UntilClose),
            Err(FramingError::Malformed(cause)) => return Err(cause),
            Err(FramingError::UnsupportedCoding) => {
                return Err(Malformed("the response has an unknown transfer coding"));
            }
        }
    };
    let media_type = fields.first("content-type").and_then(|value| value.split(|byte| *byte == b';').next());
    Ok(ResponseHead {
        status,
        framing,
        keep_alive: framing != Framing::UntilClose && fields.keeps_alive(is_http_10),
        is_event_stream: media_type.is_some_and(|name| name.trim_ascii().eq_ignore_ascii_case(b"text/event-stream")),
        forwarded: fields.end_to_end(&[&WITHHELD]),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interim_responses_are_skipped_wherever_the_input_ends() {
        let wire = b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 429 Busy\r\nRetry-After: 7\r\nserver: x\r\n\
                     Content-Type: Text/Event-Stream; charset=utf-8\r\nTransfer-Encoding: chunked\r\n\r\n";
        assert!((0..wire.len()).all(|at| parse(&wire[..at]) == Ok(None)));
        let forwarded = b"Retry-After: 7\r\n".to_vec();
        let head =
            ResponseHead { status: 429, framing: Framing::Chunked, keep_alive: true, is_event_stream: true, forwarded };
        assert_eq!(parse(wire), Ok(Some((head, wire.len()))));
    }

    #[test]
    fn a_body_without_a_length_ends_the_connection() {
        let head = |wire: &[u8]| parse(wire).unwrap().map(|(head, _)| (head.framing, head.keep_alive));
        assert_eq!(head(b"HTTP/1.1 200 OK\r\n\r\n"), Some((Framing::UntilClose, false)));
        assert_eq!(head(b"HTTP/1.1 204 No Content\r\n\r\n"), Some((Framing::Length(0), true)));
    }

    #[test]
    fn invalid_responses_are_refused() {
        let endless = "HTTP/1.1 100 Continue\r\n\r\n".repeat(3000);
        let signed = "HTTP/1.1 200 OK\r\nContent-Length: -1\r\n\r\n";
        for wire in ["SSH-2.0\r\n", "HTTP/1.1 101 Up\r\n\r\n", "HTTP/1.1 999 ?\r\n\r\n", signed, &endless] {
            assert!(parse(wire.as_bytes()).is_err(), "{wire}");
        }
    }
}
