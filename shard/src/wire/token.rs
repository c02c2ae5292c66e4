//! A JWT that a client offers in place of a key.

use std::fmt;

use super::digest::KeyDigest;

#[derive(PartialEq)]
pub struct Token {
    pub digest: KeyDigest,
    pub text: Box<[u8]>,
}

/// 7515 §7.1: three parts in base64, of which the first is a JSON object and so starts with `e`.
pub fn is_jwt(text: &[u8]) -> bool {
    text.starts_with(b"e") && memchr::memchr_iter(b'.', text).take(3).count() == 2
}

impl fmt::Debug for Token {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("Token(…)")
    }
}
