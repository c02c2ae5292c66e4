//! One level of a JSON object, read in place and edited by splicing.
//!
//! Values are read as vLLM reads them: the last of two equal keys wins, `null` is the same as
//! absent, and numbers and booleans may come as strings. What we cannot read that way is an error,
//! because any difference between the two readings would be a way round the quota.

mod reader;

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::de::{Error, IgnoredAny};

pub use self::reader::{Next, Reader};

/// Bounds the work of looking keys up. vLLM's requests define about a hundred fields.
const MAX_MEMBERS: usize = 1024;

/// A valid JSON object whose members point into its text.
pub struct Object<'a> {
    text: &'a str,
    members: Vec<Member<'a>>,
}

struct Member<'a> {
    key: Cow<'a, str>,
    value: &'a str,
}

/// A field whose value is not of the type that the engine needs.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("`{field}` must be {expected}")]
pub struct WrongType {
    pub field: &'static str,
    pub expected: &'static str,
}

impl<'a> Object<'a> {
    pub fn parse(text: &'a str) -> serde_json::Result<Self> {
        let mut members = Vec::with_capacity(8);
        let member = |key, reader: &mut Reader<'a>| {
            members.push(Member { key, value: reader.skip()? });
            (members.len() <= MAX_MEMBERS).then_some(())
        };
        match Reader::whole(text, |reader| reader.object(member)) {
            Some(()) => Ok(Self { text, members }),
            None if members.len() > MAX_MEMBERS => Err(Error::custom(format_args!("more than {MAX_MEMBERS} fields"))),
            // serde_json says what is wrong, and where.
            None => serde_json::from_str::<BTreeMap<String, IgnoredAny>>(text).and(Err(Error::custom("it is invalid"))),
        }
    }

    /// The JSON text of a field's value.
    pub fn get(&self, field: &str) -> Option<&'a str> {
        let member = self.members.iter().rfind(|member| member.key == field)?;
        (member.value != "null").then_some(member.value)
    }

    pub fn string(&self, field: &'static str) -> Result<Option<Cow<'a, str>>, WrongType> {
        self.read(field, "a string", |value| Reader::whole(value, Reader::string))
    }

    pub fn integer(&self, field: &'static str) -> Result<Option<i64>, WrongType> {
        self.read(field, "an integer", |value| {
            let digits = value.trim_matches('"').trim();
            let whole = |number: &f64| number.fract() == 0.0;
            digits.parse().ok().or_else(|| digits.parse().ok().filter(whole).map(|number: f64| number as i64))
        })
    }

    pub fn boolean(&self, field: &'static str) -> Result<Option<bool>, WrongType> {
        self.read(field, "a boolean", |value| {
            let is_any = |words: &[&str]| words.iter().any(|word| value.trim_matches('"').eq_ignore_ascii_case(word));
            let truth = is_any(&["true", "1", "1.0", "yes", "on", "y", "t"]);
            (truth || is_any(&["false", "0", "0.0", "no", "off", "n", "f"])).then_some(truth)
        })
    }

    pub fn object(&self, field: &'static str) -> Result<Option<Object<'a>>, WrongType> {
        self.read(field, "an object", |value| Object::parse(value).ok())
    }

    fn read<T>(
        &self,
        field: &'static str,
        expected: &'static str,
        convert: impl FnOnce(&'a str) -> Option<T>,
    ) -> Result<Option<T>, WrongType> {
        self.get(field).map(|value| convert(value).ok_or(WrongType { field, expected })).transpose()
    }

    /// Appends the object to `out` without the fields in `remove`, and with each field in `set`
    /// holding the given JSON text. Every other byte is copied as it is.
    pub fn splice(&self, remove: &[&str], set: &[(&str, &str)], out: &mut Vec<u8>) {
        let mut position = self.text.find('{').map_or(0, |brace| brace + 1);
        out.extend_from_slice(&self.text.as_bytes()[..position]);
        let mut is_empty = true;
        for (index, member) in self.members.iter().enumerate() {
            let value_start = member.value.as_ptr().addr() - self.text.as_ptr().addr();
            // From the end of the previous value: the comma, the key and the colon.
            let mut lead = &self.text[position..value_start];
            position = value_start + member.value.len();
            if remove.contains(&&*member.key) {
                continue;
            }
            if is_empty && index > 0 {
                lead = lead.split_once(',').map_or(lead, |(_, after)| after);
            }
            let replacement = set.iter().find(|(field, _)| *field == member.key);
            out.extend_from_slice(lead.as_bytes());
            out.extend_from_slice(replacement.map_or(member.value, |(_, value)| value).as_bytes());
            is_empty = false;
        }
        for (field, value) in set {
            if self.members.iter().all(|member| member.key != *field) {
                for part in [if is_empty { "\"" } else { ",\"" }, field, "\":", value] {
                    out.extend_from_slice(part.as_bytes());
                }
                is_empty = false;
            }
        }
        out.extend_from_slice(&self.text.as_bytes()[position..]);
    }
}

/// Whether arrays and objects nest more than `limit` deep.
pub fn is_deeper_than(json: &[u8], limit: usize) -> bool {
    // Most bodies have too few brackets to matter, which is quick to see.
    if memchr::memchr2_iter(b'[', b'{', json).nth(limit).is_none() {
        return false;
    }
    let (mut depth, mut rest) = (0usize, json);
    while let Some((byte, after)) = rest.split_first() {
        rest = match byte {
            b'"' => split_string(rest).map_or(&[], |(_, after)| after),
            b'[' | b'{' if depth == limit => return true,
            _ => {
                depth = (depth + usize::from(matches!(byte, b'[' | b'{')))
                    .saturating_sub(matches!(byte, b']' | b'}').into());
                after
            }
        };
    }
    false
}

/// Splits the string at the start of `json`, still escaped, from what follows it.
pub fn split_string(json: &[u8]) -> Option<(&[u8], &[u8])> {
    let inside = json.strip_prefix(b"\"")?;
    let mut end = 0;
    loop {
        end += memchr::memchr2(b'"', b'\\', inside.get(end..)?)?;
        if inside[end] == b'"' {
            return Some((&inside[..end], &inside[end + 1..]));
        }
        end += 2;
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, Value};

    use super::*;

    fn spliced(text: &str, remove: &[&str], set: &[(&str, &str)]) -> String {
        let mut out = Vec::new();
        Object::parse(text).unwrap().splice(remove, set, &mut out);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn values_are_read_as_leniently_as_the_engine_reads_them() {
        let text = r#"{"a":"2","b":1.0,"c":"True","d":1,"d":7,"e":3,"e":null,"\u0066":"x\n","g":1e30}"#;
        let object = Object::parse(text).unwrap();
        assert_eq!(object.integer("a"), Ok(Some(2)));
        assert_eq!(object.integer("b"), Ok(Some(1)));
        assert_eq!(object.boolean("c"), Ok(Some(true)));
        assert_eq!(object.integer("d"), Ok(Some(7)));
        assert_eq!(object.integer("e"), Ok(None));
        assert_eq!(object.string("f").unwrap().unwrap(), "x\n");
        assert_eq!(object.integer("g"), Ok(Some(i64::MAX)));
    }

    #[test]
    fn a_value_that_we_cannot_read_is_an_error_and_never_absent() {
        for value in [r#""1_000""#, r#""\u0032""#, "1.5", "true", "[2]", r#""inf""#, r#""nan""#] {
            let text = format!(r#"{{"n":{value}}}"#);
            assert!(Object::parse(&text).unwrap().integer("n").is_err(), "{value}");
        }
    }

    #[test]
    fn depth_counts_brackets_outside_strings() {
        let json = br#"{"a":[[],{"b":"[[[\"[[["}],"c":[]}"#;
        assert!(is_deeper_than(json, 2) && !is_deeper_than(json, 3));
    }

    #[test]
    fn splicing_keeps_every_other_byte() {
        let text = " { \"x\" : 1.50 ,\n\"model\":\"a\", \"y\":{\"model\": 1e2} } ";
        assert_eq!(spliced(text, &[], &[]), text);
        assert_eq!(spliced(text, &[], &[("model", "\"b\"")]), text.replace("\"a\"", "\"b\""));
        assert_eq!(spliced(text, &["x", "y"], &[("z", "0")]), " {\n\"model\":\"a\",\"z\":0 } ");
    }

    #[test]
    fn splicing_agrees_with_editing_a_parsed_object() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut pick = |choices: &[&'static str]| random.choice(choices).copied().unwrap();
            let members: Vec<String> = (0..pick(&["", "1", "12", "12345"]).len())
                .map(|_| {
                    let (key, space) = (pick(&["a", "\\u0061", "b", "c", ",{"]), pick(&["", " ", "\r\n"]));
                    format!("{space}\"{key}\"{space}:{space}{}{space}", pick(&["1", "\",\"", "{\"a\":[]}", "null"]))
                })
                .collect();
            let text = format!("{{{}}}", members.join(","));
            let mut expected: Map<String, Value> = serde_json::from_str(&text).unwrap();
            expected.remove("a");
            expected.insert("b".into(), true.into());
            let actual: Map<String, Value> = serde_json::from_str(&spliced(&text, &["a"], &[("b", "true")])).unwrap();
            assert_eq!(actual, expected, "{text}");
        }
    }
}
