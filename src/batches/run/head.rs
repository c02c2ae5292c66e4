//! The head of a shard's reply to a line. An HTTP client would add 16 kB of buffers to each line in flight.

use std::time::Duration;

use shard::wire::http::fields::MAX_HEADERS;

pub struct ReplyHead {
    pub status: u16,
    pub length: usize,
    pub request_id: String,
    pub retry_after: Option<Duration>,
    pub may_retry: bool,
}

impl ReplyHead {
    /// Gives the head with its length, or `None` if more is needed.
    pub fn parse(bytes: &[u8]) -> Result<Option<(Self, usize)>, httparse::Error> {
        // The replica's, and then the shard's own.
        let mut headers = [httparse::EMPTY_HEADER; 2 * MAX_HEADERS];
        let mut reply = httparse::Response::new(&mut headers);
        let httparse::Status::Complete(head_bytes) = reply.parse(bytes)? else { return Ok(None) };
        let header = |name: &str| {
            let header = reply.headers.iter().find(|header| header.name == name)?;
            str::from_utf8(header.value).ok()
        };
        let length = header("content-length").and_then(|text| text.parse().ok());
        let head = Self {
            status: reply.code.unwrap_or_default(),
            length: length.ok_or(httparse::Error::HeaderValue)?,
            request_id: header("x-request-id").unwrap_or_default().to_owned(),
            retry_after: header("retry-after-ms").and_then(|text| text.parse().ok()).map(Duration::from_millis),
            may_retry: header("x-should-retry") != Some("false"),
        };
        Ok(Some((head, head_bytes)))
    }
}
