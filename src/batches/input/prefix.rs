//! A short key by which prompts that start alike sort together, without holding their text.

use std::hash::{DefaultHasher, Hasher};

use super::request::Request;

/// In the order in which chat templates put them.
const PROMPT_FIELDS: [&str; 6] = ["cache_salt", "tools", "instructions", "messages", "input", "prompt"];
const FIRST_STEP_BYTES: usize = 64;

/// Hashes of ever longer starts of the prompt. Each is a quarter longer than the last, up to about 64 kB.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PrefixKey([u16; 32]);

impl PrefixKey {
    pub fn of(request: &Request) -> Self {
        let mut key = Self::default();
        let mut parts = PROMPT_FIELDS.iter().filter_map(|name| request.raw(name)).map(str::as_bytes);
        let mut part: &[u8] = &[];
        let mut hasher = DefaultHasher::new();
        let mut hashed_bytes = 0;
        let mut step_end = FIRST_STEP_BYTES;
        for step in &mut key.0 {
            while hashed_bytes < step_end {
                if part.is_empty() {
                    let Some(next) = parts.next() else { return key };
                    part = next;
                }
                let (now, later) = part.split_at(part.len().min(step_end - hashed_bytes));
                hasher.write(now);
                hashed_bytes += now.len();
                part = later;
            }
            *step = hasher.finish() as u16;
            step_end += step_end / 4;
        }
        key
    }
}
