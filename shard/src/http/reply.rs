//! Writes the pieces of a response to a client.

use std::cell::RefCell;
use std::time::{SystemTime, UNIX_EPOCH};

use super::fields::write_field;

pub const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";
pub const LAST_CHUNK: &[u8] = b"0\r\n\r\n";

/// The status line and `Date` (9110 §6.6.1).
pub fn write_status(out: &mut Vec<u8>, status: u16, now: SystemTime) {
    thread_local! {
        static DATE: RefCell<(u64, String)> = const { RefCell::new((u64::MAX, String::new())) };
    }
    for part in ["HTTP/1.1 ", itoa::Buffer::new().format(status), " ", reason(status), "\r\n"] {
        out.extend_from_slice(part.as_bytes());
    }
    let second = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    DATE.with_borrow_mut(|date| {
        if date.0 != second {
            *date = (second, httpdate::fmt_http_date(now.max(UNIX_EPOCH)));
        }
        write_field(out, "date", &date.1);
    });
}

/// Writes nothing for no data, since an empty chunk would end the body.
pub fn write_chunk(out: &mut Vec<u8>, data: &[u8]) {
    let Some(highest_bit) = data.len().checked_ilog2() else { return };
    out.reserve(data.len() + 32);
    out.extend((0..=highest_bit / 4).rev().map(|digit| b"0123456789abcdef"[data.len() >> (4 * digit) & 15]));
    for part in [b"\r\n", data, b"\r\n"] {
        out.extend_from_slice(part);
    }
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
        413 => "Content Too Large",
        414 => "URI Too Long",
        415 => "Unsupported Media Type",
        417 => "Expectation Failed",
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
            write_chunk(&mut out, &vec![b'x'; size]);
            write_chunk(&mut out, b"");
            assert_eq!(out, format!("{size:x}\r\n{}\r\n", "x".repeat(size)).into_bytes());
        }
    }
}
