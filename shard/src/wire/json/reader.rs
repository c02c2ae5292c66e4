//! Checks JSON whose bulk is a few long strings, as a prompt is.
//!
//! serde_json looks at a string eight bytes at a time, which is a large part of a request's cost. This
//! reader searches strings with SIMD, and leaves serde_json the scalars. Both accept the same texts.

use serde::de::IgnoredAny;

use super::bounds::{Bounds, BoundsAhead};
use super::string::split_string;

/// Each method reads one value, or gives `None` if the text has no valid one of that kind.
pub struct JsonReader<'a, 'b> {
    rest: &'a str,
    /// How many more lists and objects may be open at once.
    levels_left: usize,
    /// The keys and values read so far, at any depth. An empty list or object counts once more.
    pub(super) values: usize,
    /// Present while a text is being checked for the first time.
    pub(super) notes: Option<Notes>,
    /// What was noted then.
    known: BoundsAhead<'b>,
}

#[derive(Default)]
pub(super) struct Notes {
    pub bounds: Bounds,
    /// Whether any key is `uuid`, or has an escape that could hide that.
    pub may_have_uuid: bool,
}

impl<'a, 'b> JsonReader<'a, 'b> {
    /// For a value of a text that has been checked.
    pub(super) fn again(value: &'a str, bounds: &'b Bounds) -> Self {
        Self { rest: value, levels_left: usize::MAX, values: 0, notes: None, known: bounds.within(value) }
    }

    /// Reads a text that holds nothing but the value that `read` takes.
    pub fn whole<T>(text: &'a str, max_depth: usize, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let mut reader =
            Self { rest: text, levels_left: max_depth, values: 0, notes: None, known: BoundsAhead::default() };
        let value = read(&mut reader)?;
        if reader.peek().is_some() {
            return None;
        }
        Some(value)
    }

    /// `member` gets the JSON text of each key and its value. Gives the text of the whole.
    pub fn object(&mut self, mut member: impl FnMut(&'a str, &'a str) -> Option<()>) -> Option<&'a str> {
        self.skip_whitespace();
        let start = self.rest;
        self.open(b'{')?;
        let mut has_more = self.peek()? != b'}';
        while has_more {
            let key = self.key()?;
            let value = self.skip()?;
            member(key, value)?;
            has_more = self.take(b',').is_some();
        }
        self.close(b'}')?;
        Some(self.since(start))
    }

    /// Checks any value, and gives its JSON text.
    pub fn skip(&mut self) -> Option<&'a str> {
        self.skip_whitespace();
        let start = self.rest;
        if let Some(length) = self.known.length_at(start) {
            let (value, rest) = start.split_at(length);
            self.rest = rest;
            return Some(value);
        }
        // The closing bracket of each list and object that is open, and its place in the notes.
        let mut closers = Vec::new();
        loop {
            let mut has_more = match self.peek()? {
                opener @ (b'{' | b'[') => {
                    let closer = if opener == b'{' { b'}' } else { b']' };
                    let noted = self.notes.as_mut().map_or(0, |notes| notes.bounds.open(self.rest));
                    self.open(opener)?;
                    closers.push((closer, noted));
                    self.peek() != Some(closer)
                }
                first => {
                    if first == b'"' {
                        let quoted = self.quoted()?;
                        if let Some(notes) = &mut self.notes {
                            notes.bounds.note_string(quoted);
                        }
                    } else {
                        self.scalar()?;
                    }
                    !closers.is_empty() && self.take(b',').is_some()
                }
            };
            while !has_more {
                let Some((closer, noted)) = closers.pop() else { return Some(self.since(start)) };
                self.close(closer)?;
                if let Some(notes) = &mut self.notes {
                    notes.bounds.close(noted, self.rest);
                }
                has_more = !closers.is_empty() && self.take(b',').is_some();
            }
            if matches!(closers.last(), Some((b'}', _))) {
                self.key()?;
            }
        }
    }

    /// Takes the mark before a key or a value.
    pub(super) fn take(&mut self, mark: u8) -> Option<()> {
        self.expect(mark)?;
        self.values += 1;
        Some(())
    }

    /// The next byte that is not white space.
    pub(super) fn peek(&mut self) -> Option<u8> {
        self.skip_whitespace();
        self.rest.bytes().next()
    }

    fn skip_whitespace(&mut self) {
        while let [b' ' | b'\t' | b'\r' | b'\n', ..] = self.rest.as_bytes() {
            self.rest = &self.rest[1..];
        }
    }

    fn expect(&mut self, mark: u8) -> Option<()> {
        if self.peek()? != mark {
            return None;
        }
        self.rest = &self.rest[1..];
        Some(())
    }

    fn open(&mut self, opener: u8) -> Option<()> {
        self.levels_left = self.levels_left.checked_sub(1)?;
        self.take(opener)
    }

    fn close(&mut self, closer: u8) -> Option<()> {
        self.expect(closer)?;
        self.levels_left += 1;
        Some(())
    }

    fn key(&mut self) -> Option<&'a str> {
        self.skip_whitespace();
        let key = self.quoted()?;
        self.take(b':')?;
        if let Some(notes) = &mut self.notes {
            notes.may_have_uuid |= key == r#""uuid""# || key.bytes().any(|byte| byte == b'\\');
        }
        Some(key)
    }

    /// A string with its quotes, still escaped.
    fn quoted(&mut self) -> Option<&'a str> {
        let (inside, _) = split_string(self.rest.as_bytes())?;
        let (quoted, rest) = self.rest.split_at(inside.len() + 2);
        self.rest = rest;
        Some(quoted)
    }

    fn scalar(&mut self) -> Option<()> {
        let mut values = serde_json::Deserializer::from_str(self.rest).into_iter::<IgnoredAny>();
        values.next()?.ok()?;
        self.rest = &self.rest[values.byte_offset()..];
        Some(())
    }

    fn since(&self, start: &'a str) -> &'a str {
        &start[..start.len() - self.rest.len()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_depth_is_skipped_without_recursion() {
        let text = "[".repeat(1_000_000) + &"]".repeat(1_000_000);
        assert_eq!(JsonReader::whole(&text, usize::MAX, JsonReader::skip).map(str::len), Some(text.len()));
    }
}
