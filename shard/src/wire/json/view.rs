//! A value inside JSON that is known to be valid. Looking into it builds no tree.

use std::borrow::Cow;

use memchr::{memchr, memchr_iter};

use super::string::{split_string, unescape};

/// No key or name that we know is longer, even with every letter escaped.
const MAX_WORD_BYTES: usize = 512;

/// The text of one value. What is absent reads as `null`, and so does any part of the wrong kind of value.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub struct Json<'a>(pub &'a str);

impl Default for Json<'_> {
    fn default() -> Self {
        Self::NULL
    }
}

impl<'a> Json<'a> {
    pub const NULL: Self = Self("null");

    pub fn is_null(self) -> bool {
        self == Self::NULL
    }

    pub fn is_string(self) -> bool {
        self.0.starts_with('"')
    }

    pub fn is_array(self) -> bool {
        self.0.starts_with('[')
    }

    pub fn or(self, other: Self) -> Self {
        if self.is_null() { other } else { self }
    }

    /// What stands between a string's quotes, still escaped.
    pub fn escaped(self) -> Option<&'a str> {
        self.0.strip_prefix('"')?.strip_suffix('"')
    }

    pub fn string(self) -> Option<Cow<'a, str>> {
        let mut rest = self.escaped()?;
        let mut text = String::new();
        while let Some(at) = memchr(b'\\', rest.as_bytes()) {
            let Some(character) = unescape(*rest.as_bytes().get(at + 1)?) else {
                // serde_json reads `\u` escapes. Our copy goes first, so that there are never two.
                drop(text);
                return serde_json::from_str(self.0).ok().map(Cow::Owned);
            };
            text.reserve(rest.len());
            text.push_str(&rest[..at]);
            text.push(character);
            rest = &rest[at + 2..];
        }
        Some(if text.is_empty() { Cow::Borrowed(rest) } else { Cow::Owned(text + rest) })
    }

    /// A string that is only compared with words that we know. A long one stays escaped, which spares its copy.
    pub fn word(self) -> Option<Cow<'a, str>> {
        let escaped = self.escaped()?;
        let stays = self.0.len() > MAX_WORD_BYTES || escaped.bytes().all(|byte| byte != b'\\');
        if stays { Some(Cow::Borrowed(escaped)) } else { self.string() }
    }

    pub fn is(self, word: &str) -> bool {
        self.word().is_some_and(|own| own == word)
    }

    /// The fewest bytes that a string can have once it is unescaped.
    pub fn least_bytes(self) -> usize {
        // The quotes go, and an escape of six bytes may become one.
        let escapes = memchr_iter(b'\\', self.0.as_bytes()).count();
        self.0.len().saturating_sub(2 + 5 * escapes)
    }

    pub fn items(self) -> impl Iterator<Item = Self> {
        values(self.0.strip_prefix('[').unwrap_or_default())
    }

    pub fn first(self) -> Self {
        self.items().next().unwrap_or_default()
    }

    pub fn members(self) -> impl Iterator<Item = (Cow<'a, str>, Self)> {
        let mut values = values(self.0.strip_prefix('{').unwrap_or_default());
        std::iter::from_fn(move || {
            let key = values.next()?.word().unwrap_or_default();
            let value = values.next()?;
            Some((key, value))
        })
    }

    /// The values of several members, in one pass. The last of two equal keys wins.
    pub fn pick<const N: usize>(self, keys: [&str; N]) -> [Self; N] {
        let mut picked = [Self::NULL; N];
        for (key, value) in self.members() {
            keep_if_wanted(&mut picked, keys, &key, value);
        }
        picked
    }

    pub fn at(self, key: &str) -> Self {
        self.pick([key])[0]
    }
}

pub(super) fn keep_if_wanted<'a, const N: usize>(
    picked: &mut [Json<'a>; N],
    keys: [&str; N],
    key: &str,
    value: Json<'a>,
) {
    if let Some(index) = keys.iter().position(|wanted| *wanted == key) {
        picked[index] = value;
    }
}

/// The place of each bracket, comma and colon that is outside every string.
pub fn marks(json: &[u8]) -> impl Iterator<Item = (usize, u8)> {
    let mut position = 0;
    std::iter::from_fn(move || {
        loop {
            let byte = *json.get(position)?;
            if byte == b'"' {
                let (inside, _) = split_string(&json[position..])?;
                position += inside.len() + 2;
                continue;
            }
            position += 1;
            if matches!(byte, b'[' | b']' | b'{' | b'}' | b',' | b':') {
                return Some((position - 1, byte));
            }
        }
    })
}

/// What stands between the commas and colons of a list or an object, whose opening bracket is gone.
fn values(inside: &str) -> impl Iterator<Item = Json<'_>> {
    let mut marks = marks(inside.as_bytes());
    let mut start = 0;
    let mut depth = 0;
    std::iter::from_fn(move || {
        loop {
            let (at, mark) = marks.next()?;
            let ends_value = depth == 0 && !matches!(mark, b'[' | b'{');
            match mark {
                b'[' | b'{' => depth += 1,
                b']' | b'}' => depth -= 1,
                _ => {}
            }
            if ends_value {
                let value = inside[start..at].trim_ascii();
                start = at + 1;
                if !value.is_empty() {
                    return Some(Json(value));
                }
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn picking_from_each_item_is_picking_from_the_items() {
        let odd = r#"[ {"a": [{"b": 1}], "\u0062" : "x\"", "\ud800": 0} , 3, "a", [{"a": 1}], {}, {"a": 1, "a": {}} ]"#;
        for (list, items) in [(odd, 6), ("[]", 0), ("[ ]", 0), (r#"{"a": 1}"#, 0), ("null", 0)] {
            let expected = Vec::from_iter(Json(list).items().map(|item| (item, item.pick(["a", "b"]))));
            assert_eq!(Vec::from_iter(crate::wire::json::Object::EMPTY.pick_each(Json(list), ["a", "b"])), expected);
            assert_eq!(expected.len(), items);
        }
    }
}
