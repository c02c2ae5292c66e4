//! Finds values in the engine's JSON without parsing the rest of it.
//!
//! Quotes inside strings are escaped, so `"key":` can only be a key, whatever the model wrote.

use memchr::memmem::{Finder, FinderRev};

use crate::wire::json::split_string;

const SHORT_BYTES: usize = 1024;

pub struct KeyFinder {
    forward: Finder<'static>,
    backward: FinderRev<'static>,
}

impl KeyFinder {
    /// `quoted` includes the quotes.
    pub fn new(quoted: &'static str) -> Self {
        Self { forward: Finder::new(quoted), backward: FinderRev::new(quoted) }
    }

    /// The JSON from the first value under this key that starts with `opening`, at any depth.
    pub fn first<'a>(&self, json: &'a [u8], opening: u8) -> Option<&'a [u8]> {
        self.all(json, opening).next()
    }

    pub fn all<'a>(&self, json: &'a [u8], opening: u8) -> impl Iterator<Item = &'a [u8]> {
        self.values(json).filter(move |value| value.first() == Some(&opening))
    }

    pub fn values<'a>(&self, json: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
        self.forward.find_iter(json).filter_map(move |at| self.value_at(json, at))
    }

    pub fn last<'a>(&self, json: &'a [u8], opening: u8) -> Option<&'a [u8]> {
        // Only the search forwards uses SIMD.
        if json.len() <= SHORT_BYTES {
            return self.all(json, opening).last();
        }
        let mut values = self.backward.rfind_iter(json).filter_map(|at| self.value_at(json, at));
        values.find(|value| value.first() == Some(&opening))
    }

    fn value_at<'a>(&self, json: &'a [u8], at: usize) -> Option<&'a [u8]> {
        let is_inside_string = json[..at].ends_with(b"\\");
        if is_inside_string {
            return None;
        }
        after_colon(&json[at + self.forward.needle().len()..])
    }
}

pub fn after_colon(json: &[u8]) -> Option<&[u8]> {
    json.trim_ascii_start().strip_prefix(b":").map(<[u8]>::trim_ascii_start)
}

/// The digits at the start of `json`, and what follows them.
pub fn split_number(json: &[u8]) -> Option<(u32, &[u8])> {
    let mut number = 0u32;
    let mut rest = json;
    while let [digit @ b'0'..=b'9', after @ ..] = rest {
        number = number.checked_mul(10)?.checked_add(u32::from(digit - b'0'))?;
        rest = after;
    }
    (rest.len() < json.len()).then_some((number, rest))
}

/// Calls `visit` with each key and string value inside the object at the start of `json`.
pub fn strings_in<'a>(mut json: &'a [u8], mut visit: impl FnMut(&'a [u8], &'a [u8])) {
    let mut depth = 0usize;
    while let Some((&byte, rest)) = json.split_first() {
        if byte == b'"' {
            let Some((key, after_key)) = split_string(json) else { return };
            json = after_key;
            if let Some((value, after_value)) = after_colon(after_key).and_then(split_string) {
                visit(key, value);
                json = after_value;
            }
            continue;
        }
        match byte {
            b'{' => depth += 1,
            b'}' if depth <= 1 => return,
            b'}' => depth -= 1,
            _ => {}
        }
        json = rest;
    }
}
