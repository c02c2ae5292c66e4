//! Walks through JSON whose bulk is a few long strings, as a prompt is.
//!
//! serde_json looks at a string eight bytes at a time, which made it the second largest cost of a
//! request. This walks the outer levels and searches strings with SIMD, and leaves serde_json the
//! rest: scalars, `\u` escapes, deep values and the wording of errors. Both accept the same texts.

use std::borrow::Cow;

use memchr::{memchr, memchr2};
use serde::Deserialize;
use serde::de::IgnoredAny;

/// Enough to reach the text of a message's parts, and a bound on the recursion.
const OWN_LEVELS: u32 = 6;

/// Each method reads one value, or gives `None` if the text has no valid one of that kind.
pub struct Reader<'a> {
    rest: &'a str,
    depth: u32,
}

/// How the next value is best read.
pub enum Next {
    Object,
    Array,
    String,
    Other,
}

impl<'a> Reader<'a> {
    /// Reads a text that holds nothing but the value that `read` takes.
    pub fn whole<T>(text: &'a str, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let mut reader = Self { rest: text, depth: 0 };
        read(&mut reader).filter(|_| reader.peek().is_none())
    }

    pub fn look(&mut self) -> Next {
        match self.peek() {
            Some(b'{') if self.depth < OWN_LEVELS => Next::Object,
            Some(b'[') if self.depth < OWN_LEVELS => Next::Array,
            Some(b'"') => Next::String,
            _ => Next::Other,
        }
    }

    /// `member` gets each key, and must read its value.
    pub fn object(&mut self, mut member: impl FnMut(Cow<'a, str>, &mut Self) -> Option<()>) -> Option<()> {
        self.list(*b"{}", |reader| {
            let key = reader.string()?;
            reader.take(b':')?;
            member(key, reader)
        })
    }

    pub fn array(&mut self, element: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        self.list(*b"[]", element)
    }

    pub fn string(&mut self) -> Option<Cow<'a, str>> {
        let quoted = self.quoted()?;
        let mut rest = &quoted[1..quoted.len() - 1];
        let mut text = String::new();
        while let Some(at) = memchr(b'\\', rest.as_bytes()) {
            let Some(character) = unescape(rest.as_bytes()[at + 1]) else {
                return serde_json::from_str(quoted).ok().map(Cow::Owned);
            };
            text.reserve(rest.len());
            text.push_str(&rest[..at]);
            text.push(character);
            rest = &rest[at + 2..];
        }
        Some(if text.is_empty() { Cow::Borrowed(rest) } else { Cow::Owned(text + rest) })
    }

    /// Any value, as serde_json reads it.
    pub fn other<T: Deserialize<'a>>(&mut self) -> Option<T> {
        let mut values = serde_json::Deserializer::from_str(self.rest).into_iter();
        let value = values.next()?.ok()?;
        self.rest = &self.rest[values.byte_offset()..];
        Some(value)
    }

    /// Checks any value, and gives its JSON text.
    pub fn skip(&mut self) -> Option<&'a str> {
        let (next, start) = (self.look(), self.rest);
        match next {
            Next::Object => self.list(*b"{}", |reader| {
                reader.quoted()?;
                reader.take(b':')?;
                reader.skip().map(drop)
            })?,
            Next::Array => self.array(|reader| reader.skip().map(drop))?,
            Next::String => self.quoted().map(drop)?,
            Next::Other => self.other().map(|IgnoredAny| ())?,
        }
        Some(&start[..start.len() - self.rest.len()])
    }

    fn list(&mut self, [open, close]: [u8; 2], mut item: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        self.take(open)?;
        if self.take(close).is_some() {
            return Some(());
        }
        self.depth += 1;
        item(self)?;
        while self.take(b',').is_some() {
            item(self)?;
        }
        self.depth -= 1;
        self.take(close)
    }

    /// A string with its quotes, still escaped (8259 §7).
    fn quoted(&mut self) -> Option<&'a str> {
        self.peek().filter(|&byte| byte == b'"')?;
        let (bytes, mut end) = (self.rest.as_bytes(), 1);
        loop {
            end += match &bytes[end..] {
                [b'"', ..] => break,
                [b'\\', b'u', rest @ ..] => rest.get(..4)?.iter().all(u8::is_ascii_hexdigit).then_some(6)?,
                [b'\\', rest @ ..] => unescape(*rest.first()?).map(|_| 2)?,
                plain => memchr2(b'"', b'\\', plain)?,
            };
        }
        let quoted;
        (quoted, self.rest) = self.rest.split_at(end + 1);
        // Control characters must be escaped. With no early exit, this loop is vectorised.
        (quoted.bytes().fold(u8::MAX, u8::min) >= b' ').then_some(quoted)
    }

    fn take(&mut self, byte: u8) -> Option<()> {
        (self.peek()? == byte).then(|| self.rest = &self.rest[1..])
    }

    fn peek(&mut self) -> Option<u8> {
        let spaces = self.rest.bytes().take_while(|byte| matches!(byte, b' ' | b'\t' | b'\r' | b'\n')).count();
        self.rest = &self.rest[spaces..];
        self.rest.bytes().next()
    }
}

fn unescape(letter: u8) -> Option<char> {
    Some(match letter {
        b'"' | b'\\' | b'/' => letter.into(),
        b'b' => '\u{8}',
        b'f' => '\u{c}',
        b'n' => '\n',
        b'r' => '\r',
        b't' => '\t',
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, Value};

    use super::*;

    fn value(reader: &mut Reader) -> Option<Value> {
        let (mut members, mut elements) = (Map::new(), Vec::new());
        match reader.look() {
            Next::Object => reader
                .object(|key, reader| value(reader).map(|value| drop(members.insert(key.into(), value))))
                .map(|()| members.into()),
            Next::Array => {
                reader.array(|reader| value(reader).map(|value| elements.push(value))).map(|()| elements.into())
            }
            Next::String => reader.string().map(Value::from),
            Next::Other => reader.other(),
        }
    }

    #[test]
    fn damaged_texts_are_read_as_serde_json_reads_them() {
        const SOUND: &str = r#" {"a\n": [1.5e3, -0, true, null, {}, [], ""], "é": "x\"\\\/\b\f\r\ty", "\u0061": "\ud83d\ude00",
            "deep": [[[[[[[{"k": ["\n"]}]]]]]]], "long": "0123456789 0123456789 0123456789 0123456789 0123456789"} "#;
        let mut random = fastrand::Rng::with_seed(1);
        let (marks, mut valid) = (Vec::from_iter("\"\\{}[]:,u0e-é \n\u{c}\u{1f}\u{7f}".chars()), 0);
        for _ in 0..20_000 {
            let mut characters = Vec::from_iter(SOUND.chars());
            for _ in 0..random.usize(..3) {
                let at = random.usize(..=characters.len());
                let end = (at + [0, 1, 1, 1, 1, 1, 1, 1000][random.usize(..8)]).min(characters.len());
                characters.splice(at..end, random.choice(&marks).copied().filter(|_| random.bool()));
            }
            let text = String::from_iter(characters);
            let skipped = Reader::whole(&text, Reader::skip);
            assert_eq!(skipped, serde_json::from_str(&text).ok().map(|IgnoredAny| text.trim()), "{text}");
            assert_eq!(Reader::whole(&text, value), serde_json::from_str(&text).ok(), "{text}");
            valid += usize::from(skipped.is_some());
        }
        assert!((5_000..15_000).contains(&valid), "{valid}");
    }

    #[test]
    fn any_depth_is_skipped_without_recursion() {
        let text = "[".repeat(1_000_000) + &"]".repeat(1_000_000);
        assert_eq!(Reader::whole(&text, Reader::skip).map(str::len), Some(text.len()));
    }
}
