//! Writes the pieces of a response to a client.

use std::cell::RefCell;
use std::time::{SystemTime, UNIX_EPOCH};

use super::fields::write_field;

pub const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";

/// The value of `Date`, which is formatted once a second.
struct CachedDate {
    unix_second: Option<u64>,
    text: String,
}

thread_local! {
    static DATE: RefCell<CachedDate> = const { RefCell::new(CachedDate { unix_second: None, text: String::new() }) };
}

/// The status line and `Date` (9110 §6.6.1).
pub fn write_status(out: &mut Vec<u8>, status: u16, now: SystemTime) {
    for part in ["HTTP/1.1 ", itoa::Buffer::new().format(status), " ", reason(status), "\r\n"] {
        out.extend_from_slice(part.as_bytes());
    }
    let unix_second = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    DATE.with_borrow_mut(|date| {
        if date.unix_second != Some(unix_second) {
            date.unix_second = Some(unix_second);
            date.text = httpdate::fmt_http_date(now.max(UNIX_EPOCH));
        }
        write_field(out, "date", &date.text);
    });
}

/// Starts a chunk, and gives what must follow its data. No data is no chunk, since an empty one ends the body.
pub fn write_chunk_size(out: &mut Vec<u8>, size: usize, is_last: bool) -> &'static [u8] {
    if size == 0 {
        return if is_last { b"0\r\n\r\n" } else { b"" };
    }
    let digits = size.ilog2() / 4 + 1;
    for place in (0..digits).rev() {
        let digit = (size >> (4 * place)) & 15;
        out.push(b"0123456789abcdef"[digit]);
    }
    out.extend_from_slice(b"\r\n");
    if is_last { b"\r\n0\r\n\r\n" } else { b"\r\n" }
}

fn reason(status: u16) -> &'static str {
    match status {
        200 => "OK",
        204 => "No Content",
        400 => "Bad Request",
        401 => "Unauthorized",
        403 => "Forbidden",
        404 => "Not Found",
        405 => "Method Not Allowed",
        408 => "Request Timeout",
        409 => "Conflict",
        413 => "Content Too Large",
        414 => "URI Too Long",
        415 => "Unsupported Media Type",
        417 => "Expectation Failed",
        426 => "Upgrade Required",
        429 => "Too Many Requests",
        431 => "Request Header Fields Too Large",
        500 => "Internal Server Error",
        501 => "Not Implemented",
        502 => "Bad Gateway",
        503 => "Service Unavailable",
        504 => "Gateway Timeout",
        // 9112 §4: the phrase may be empty.
        _ => "",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_carry_their_size_in_hexadecimal() {
        for size in [1, 15, 16, 255, 256, 70_000] {
            let mut out = Vec::new();
            assert_eq!(write_chunk_size(&mut out, size, false), b"\r\n");
            assert_eq!(write_chunk_size(&mut out, 0, true), b"0\r\n\r\n");
            assert_eq!(out, format!("{size:x}\r\n").into_bytes());
        }
    }
}
