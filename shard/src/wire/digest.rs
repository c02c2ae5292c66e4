//! SHA-256, and its usual spelling.

use ring::digest::{SHA256, digest};

pub type KeyDigest = [u8; 32];

/// Keys are kept only as their digests.
pub fn sha256(bytes: &[u8]) -> KeyDigest {
    digest(&SHA256, bytes).as_ref().try_into().expect("SHA-256 has 32 bytes")
}

pub fn hex(bytes: &[u8]) -> String {
    const DIGITS: &[u8; 16] = b"0123456789abcdef";
    let mut text = String::with_capacity(2 * bytes.len());
    for &byte in bytes {
        text.push(DIGITS[usize::from(byte >> 4)].into());
        text.push(DIGITS[usize::from(byte & 15)].into());
    }
    text
}
