//! One level of a JSON object, with its settings read as the engine reads them.
//!
//! The last of two equal keys wins, `null` is the same as absent, and numbers and booleans may come
//! as strings. What we cannot read that way is an error, because any difference between the two
//! readings would be a way round the quota.

use std::borrow::Cow;

use serde::de::{Error, IgnoredAny};

use super::bounds::Bounds;
use super::reader::{JsonReader, Notes};
use super::view::{Json, keep_if_wanted};

/// Bounds the work of looking keys up. vLLM's requests define about a hundred fields.
const MAX_MEMBERS: usize = 1024;
/// Reading a setting may copy it, and the copy does not count against the buffer limit.
const MAX_SETTING_BYTES: usize = 64 << 10;

/// A valid JSON object whose members point into its text.
pub struct Object<'a> {
    text: &'a str,
    members: Vec<Member<'a>>,
    /// The keys and values inside, at any depth. An empty list or object counts once more.
    pub values: usize,
    /// False if no key at any depth is `uuid`, which spares most bodies a search.
    pub may_have_uuid: bool,
    bounds: Bounds,
}

struct Member<'a> {
    key: Cow<'a, str>,
    value: &'a str,
}

/// A field, and the pieces of its new JSON text. With no pieces, the field is removed.
pub type Edit<'a> = (&'a str, &'a [&'a str]);

/// A field whose value is not of the type that the engine needs.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("`{field}` must be {expected}")]
pub struct WrongType {
    pub field: &'static str,
    pub expected: &'static str,
}

impl<'a> Object<'a> {
    pub const EMPTY: Self =
        Self { text: "{}", members: Vec::new(), values: 1, may_have_uuid: false, bounds: Bounds::NONE };

    pub fn parse(text: &'a str) -> serde_json::Result<Self> {
        if let Some(object) = Self::within(text, usize::MAX) {
            return Ok(object);
        }
        // serde_json says what is wrong, and where.
        serde_json::from_str::<IgnoredAny>(text)?;
        if Json(text.trim_ascii()).members().nth(MAX_MEMBERS).is_some() {
            return Err(Error::custom(format_args!("more than {MAX_MEMBERS} fields")));
        }
        Err(Error::custom("it has no fields to read"))
    }

    /// Gives `None` if the text is no object, or nests deeper than `max_depth`.
    pub fn within(text: &'a str, max_depth: usize) -> Option<Self> {
        let mut members = Vec::with_capacity(8);
        let add_member = |key, value| {
            if members.len() == MAX_MEMBERS {
                return None;
            }
            members.push(Member { key: Json(key).word()?, value });
            Some(())
        };
        let (values, Notes { bounds, may_have_uuid }) = JsonReader::whole(text, max_depth, |reader| {
            reader.notes = Some(Notes::default());
            reader.object(add_member)?;
            Some((reader.values, reader.notes.take()?))
        })?;
        Some(Self { text, members, values, may_have_uuid, bounds })
    }

    /// [`Json::pick`] for a value inside this object, which passes over what is long without reading it.
    pub fn pick<const N: usize>(&self, value: Json<'a>, keys: [&str; N]) -> [Json<'a>; N] {
        let picked = pick_next(&mut JsonReader::again(value.0, &self.bounds), keys);
        picked.map_or([Json::NULL; N], |(_, picked)| picked)
    }

    /// [`Json::items`] for a list inside this object.
    pub fn items(&self, list: Json<'a>) -> impl Iterator<Item = Json<'a>> {
        self.pick_each(list, []).map(|(item, [])| item)
    }

    /// Each item of a list inside this object, with its [`Self::pick`].
    pub fn pick_each<const N: usize>(
        &self,
        list: Json<'a>,
        keys: [&str; N],
    ) -> impl Iterator<Item = (Json<'a>, [Json<'a>; N])> {
        let mut reader = JsonReader::again(list.0, &self.bounds);
        let mut mark_before_item = b'[';
        std::iter::from_fn(move || {
            reader.take(mark_before_item)?;
            mark_before_item = b',';
            pick_next(&mut reader, keys)
        })
    }

    pub fn text(&self) -> &'a str {
        self.text
    }

    pub fn get(&self, field: &str) -> Json<'a> {
        self.members.iter().rfind(|member| member.key == field).map_or(Json::NULL, |member| Json(member.value))
    }

    pub fn has(&self, field: &str) -> bool {
        !self.get(field).is_null()
    }

    pub fn string(&self, field: &'static str) -> Result<Option<Cow<'a, str>>, WrongType> {
        self.read(field, "a string", |value| Json(value).string())
    }

    pub fn integer(&self, field: &'static str) -> Result<Option<i64>, WrongType> {
        self.read(field, "an integer", lenient_integer)
    }

    pub fn boolean(&self, field: &'static str) -> Result<Option<bool>, WrongType> {
        self.read(field, "a boolean", lenient_boolean)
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
        let value = self.get(field);
        if value.is_null() {
            return Ok(None);
        }
        if value.0.len() > MAX_SETTING_BYTES {
            return Err(WrongType { field, expected: "under 64 KiB long" });
        }
        match convert(value.0) {
            Some(converted) => Ok(Some(converted)),
            None => Err(WrongType { field, expected }),
        }
    }

    /// Passes on the edited object in pieces. What no edit touches comes as long runs of its own text.
    pub fn splice<'b>(&'b self, edits: &[Edit<'b>], mut out: impl FnMut(&'b str)) {
        // The text from `run_start` to `last_end` is still to be passed on.
        let mut run_start = 0;
        let mut last_end = self.text.find('{').map_or(0, |brace| brace + 1);
        let mut has_member = false;
        for (index, member) in self.members.iter().enumerate() {
            let value_start = member.value.as_ptr().addr() - self.text.as_ptr().addr();
            let value_end = value_start + member.value.len();
            let edit = edits.iter().find(|(field, _)| *field == member.key).map(|(_, pieces)| *pieces);
            let is_removed = edit.is_some_and(|pieces| pieces.is_empty() || self.is_repeated_later(index));
            if is_removed {
                out(&self.text[run_start..last_end]);
                run_start = value_end;
            } else {
                // A member that has become the first loses the comma before it.
                if !has_member
                    && index > 0
                    && let Some(comma) = self.text[run_start..value_start].find(',')
                {
                    run_start += comma + 1;
                }
                has_member = true;
                if let Some(pieces) = edit {
                    out(&self.text[run_start..value_start]);
                    run_start = value_end;
                    for piece in pieces {
                        out(piece);
                    }
                }
            }
            last_end = value_end;
        }
        out(&self.text[run_start..last_end]);

        for &(field, pieces) in edits {
            let is_added = !pieces.is_empty() && self.members.iter().all(|member| member.key != field);
            if !is_added {
                continue;
            }
            out(if has_member { ",\"" } else { "\"" });
            out(field);
            out("\":");
            for piece in pieces {
                out(piece);
            }
            has_member = true;
        }
        out(&self.text[last_end..]);
    }

    fn is_repeated_later(&self, index: usize) -> bool {
        let key = &self.members[index].key;
        self.members[index + 1..].iter().any(|later| later.key == *key)
    }
}

/// The reader's next value, and those of its members that have these keys.
fn pick_next<'a, const N: usize>(
    reader: &mut JsonReader<'a, '_>,
    keys: [&str; N],
) -> Option<(Json<'a>, [Json<'a>; N])> {
    let mut picked = [Json::NULL; N];
    let member = |key, value| {
        if let Some(key) = Json(key).word() {
            keep_if_wanted(&mut picked, keys, &key, Json(value));
        }
        Some(())
    };
    let value = if reader.peek()? == b'{' { reader.object(member) } else { reader.skip() };
    Some((Json(value?), picked))
}

fn lenient_integer(json: &str) -> Option<i64> {
    let digits = json.trim_matches('"').trim();
    if let Ok(integer) = digits.parse() {
        return Some(integer);
    }
    let number: f64 = digits.parse().ok()?;
    if number.fract() == 0.0 { Some(number as i64) } else { None }
}

fn lenient_boolean(json: &str) -> Option<bool> {
    let given = json.trim_matches('"');
    let is_any_of = |words: &[&str]| words.iter().any(|word| given.eq_ignore_ascii_case(word));
    if is_any_of(&["true", "1", "1.0", "yes", "on", "y", "t"]) {
        Some(true)
    } else if is_any_of(&["false", "0", "0.0", "no", "off", "n", "f"]) {
        Some(false)
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, Value};

    use super::*;

    fn spliced(text: &str, remove: &[&str], set: &[(&str, &str)]) -> String {
        let set = set.iter().map(|(field, value)| (*field, std::slice::from_ref(value)));
        let removed = remove.iter().map(|field| (*field, &[][..]));
        let edits = Vec::from_iter(set.chain(removed));
        let mut out = String::new();
        Object::parse(text).unwrap().splice(&edits, |piece| out.push_str(piece));
        out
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
    fn a_setting_of_any_length_costs_no_copy() {
        let text = format!(r#"{{"model":"\n{0}","\n{0}":1}}"#, "a".repeat(MAX_SETTING_BYTES));
        let object = Object::parse(&text).unwrap();
        assert!(object.string("model").is_err() && matches!(object.members[1].key, Cow::Borrowed(_)));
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
                    let key = pick(&["a", "\\u0061", "b", "c", ",{"]);
                    let space = pick(&["", " ", "\r\n"]);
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
