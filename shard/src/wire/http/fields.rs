//! Header rules that requests and responses share.

use httparse::Header;
use memchr::memchr_iter;

use super::Malformed;
use super::body::Framing;

pub const MAX_HEADERS: usize = 128;

/// 9110 §7.6.1, and the fields that we always write ourselves.
const HOP_BY_HOP: [&str; 9] = [
    "connection",
    "keep-alive",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
    "content-length",
    "x-request-id",
];

#[derive(Clone, Copy)]
pub struct HeaderFields<'h, 'b>(pub &'h [Header<'b>]);

#[derive(Debug, PartialEq)]
pub enum FramingError {
    Malformed(Malformed),
    UnsupportedCoding,
}

impl<'b> HeaderFields<'_, 'b> {
    pub fn values(self, name: &'static str) -> impl Iterator<Item = &'b [u8]> {
        self.0.iter().filter(move |header| header.name.eq_ignore_ascii_case(name)).map(|header| header.value)
    }

    pub fn first(self, name: &'static str) -> Option<&'b [u8]> {
        self.values(name).next()
    }

    /// The members of a comma-separated list, over all its lines.
    pub fn list(self, name: &'static str) -> impl Iterator<Item = &'b [u8]> {
        let members = self.values(name).flat_map(|value| value.split(|byte| *byte == b','));
        members.map(<[u8]>::trim_ascii).filter(|member| !member.is_empty())
    }

    fn has_connection_option(self, option: &str) -> bool {
        self.list("connection").any(|member| member.eq_ignore_ascii_case(option.as_bytes()))
    }

    /// 9112 §9.3.
    pub fn keeps_alive(self, is_http_10: bool) -> bool {
        if self.has_connection_option("close") {
            return false;
        }
        !is_http_10 || self.has_connection_option("keep-alive")
    }

    /// 9112 §6.3. Whatever two parsers could read differently is refused.
    pub fn framing(self, is_http_10: bool) -> Result<Option<Framing>, FramingError> {
        let malformed = |cause| Err(FramingError::Malformed(Malformed(cause)));
        let mut lengths = self.values("content-length");
        let length = lengths.next();
        if self.first("transfer-encoding").is_some() {
            if length.is_some() {
                return malformed("both Content-Length and Transfer-Encoding are present");
            }
            if is_http_10 {
                return malformed("HTTP/1.0 has no Transfer-Encoding");
            }
            let last_coding = self.list("transfer-encoding").last().unwrap_or_default();
            if !last_coding.eq_ignore_ascii_case(b"chunked") {
                return malformed("the last transfer coding is not chunked");
            }
            if self.list("transfer-encoding").count() > 1 {
                return Err(FramingError::UnsupportedCoding);
            }
            return Ok(Some(Framing::Chunked));
        }
        let Some(length) = length else { return Ok(None) };
        if lengths.next().is_some() {
            return malformed("Content-Length is repeated");
        }
        match decimal(length) {
            Some(length) => Ok(Some(Framing::Length(length))),
            None => malformed("Content-Length is not a decimal number"),
        }
    }

    /// The lines for the next hop: all but the hop-by-hop ones and those in `withheld`, where a
    /// name that ends in `-` stands for every name that starts so.
    pub fn end_to_end(self, withheld: &[&[&str]]) -> Vec<u8> {
        // With room for the request's id.
        let mut lines = Vec::with_capacity(256);
        let options: Vec<&[u8]> = self.list("connection").take(MAX_HEADERS).collect();
        for Header { name, value } in self.0 {
            if options.iter().any(|option| option.eq_ignore_ascii_case(name.as_bytes())) {
                continue;
            }
            let is_among = |patterns: &&[&str]| patterns.iter().any(|pattern| name_matches(name, pattern));
            if !is_among(&&HOP_BY_HOP[..]) && !withheld.iter().any(is_among) {
                write_field(&mut lines, name, value);
            }
        }
        lines
    }
}

#[inline]
fn name_matches(name: &str, pattern: &str) -> bool {
    if pattern.as_bytes().last() == Some(&b'-') {
        name.get(..pattern.len()).is_some_and(|start| start.eq_ignore_ascii_case(pattern))
    } else {
        name.eq_ignore_ascii_case(pattern)
    }
}

pub fn write_field(out: &mut Vec<u8>, name: &str, value: impl AsRef<[u8]>) {
    out.extend_from_slice(name.as_bytes());
    out.extend_from_slice(b": ");
    out.extend_from_slice(value.as_ref());
    out.extend_from_slice(b"\r\n");
}

/// Whether a blank line ends after `from`. httparse starts over on each call, so a head that
/// trickles in is only handed to it once this holds.
pub fn has_blank_line(bytes: &[u8], from: usize) -> bool {
    let tail = &bytes[from.saturating_sub(2).min(bytes.len())..];
    memchr_iter(b'\n', tail).any(|at| matches!(tail[at + 1..], [b'\n', ..] | [b'\r', b'\n', ..]))
}

/// Stricter than `str::parse`, which takes a sign.
fn decimal(digits: &[u8]) -> Option<u64> {
    let digits = digits.trim_ascii();
    if !digits.iter().all(u8::is_ascii_digit) {
        return None;
    }
    str::from_utf8(digits).ok()?.parse().ok()
}
