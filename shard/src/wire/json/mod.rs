//! JSON that is read where it lies: checked once, looked into without a tree, and edited by splicing.

mod bounds;
mod object;
mod reader;
mod string;
mod view;

pub use self::object::{Edit, Object, WrongType};
pub use self::reader::JsonReader;
pub use self::string::split_string;
pub use self::view::{Json, marks};

/// Whether arrays and objects nest more than `limit` deep.
pub fn is_deeper_than(json: &[u8], limit: usize) -> bool {
    let mut depth = 0usize;
    for (_, mark) in marks(json) {
        match mark {
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth > limit {
            return true;
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use serde::de::IgnoredAny;
    use serde_json::Value;

    use super::*;

    fn value(json: Json) -> Value {
        match json.0.as_bytes()[0] {
            b'{' => json.members().map(|(key, member)| (key, value(member))).collect(),
            b'[' => json.items().map(value).collect(),
            b'"' => json.string().unwrap().into(),
            _ => serde_json::from_str(json.0).unwrap(),
        }
    }

    #[test]
    fn damaged_texts_are_read_as_serde_json_reads_them() {
        const SOUND: &str = r#" {"a\n": [1.5e3, -0, true, null, {}, [], ""], "é": "x\"\\\/\b\f\r\ty", "\u0061": "\ud83d\ude00",
            "deep": [[[[[[[{"k": ["\n"]}]]]]]]], "long": "0123456789 0123456789 0123456789 0123456789 0123456789"} "#;
        let mut random = fastrand::Rng::with_seed(1);
        let damage = Vec::from_iter("\"\\{}[]:,u0e-é \n\u{c}\u{1f}\u{7f}".chars());
        let mut valid = 0;
        for _ in 0..20_000 {
            let mut characters = Vec::from_iter(SOUND.chars());
            for _ in 0..random.usize(..3) {
                let at = random.usize(..=characters.len());
                let end = (at + [0, 1, 1, 1, 1, 1, 1, 1000][random.usize(..8)]).min(characters.len());
                let character = random.choice(&damage).copied();
                let inserted = if random.bool() { character } else { None };
                characters.splice(at..end, inserted);
            }
            let text = String::from_iter(characters);
            let skipped = JsonReader::whole(&text, usize::MAX, JsonReader::skip);
            assert_eq!(skipped, serde_json::from_str(&text).ok().map(|IgnoredAny| text.trim()), "{text}");
            if let Ok(expected) = serde_json::from_str::<Value>(&text) {
                assert_eq!(value(Json(skipped.unwrap())), expected, "{text}");
            }
            let max_depth = random.usize(8..12);
            let counted = JsonReader::whole(&text, max_depth, |reader| {
                reader.object(|_, _| Some(()))?;
                Some(reader.values)
            });
            let is_fit =
                skipped.is_some_and(|json| json.starts_with('{')) && !is_deeper_than(text.as_bytes(), max_depth);
            let values = marks(text.as_bytes()).filter(|(_, mark)| !b"]}".contains(mark));
            assert_eq!(counted, is_fit.then(|| values.count()), "{text}");
            valid += usize::from(skipped.is_some());
        }
        assert!((5_000..15_000).contains(&valid), "{valid}");
    }

    #[test]
    fn the_bounds_that_were_noted_give_what_reading_again_would() {
        fn random_value(random: &mut fastrand::Rng, depth: u32) -> Value {
            let count = random.usize(..4);
            match random.u8(..if depth == 0 { 2 } else { 4 }) {
                0 => "é\"]}".repeat(random.usize(..40)).into(),
                1 => random.i32(..).into(),
                2 => (0..count).map(|_| random_value(random, depth - 1)).collect(),
                _ => {
                    ["a", "b", "c"].into_iter().take(count).map(|key| (key, random_value(random, depth - 1))).collect()
                }
            }
        }
        fn compare(body: &Object, json: Json) {
            let keys = ["a", "b", "c"];
            let items = Vec::from_iter(body.pick_each(json, keys));
            assert_eq!(items, Vec::from_iter(json.items().map(|item| (item, item.pick(keys)))));
            assert_eq!(body.pick(json, keys), json.pick(keys));
            for inner in json.items().chain(json.members().map(|(_, value)| value)) {
                compare(body, inner);
            }
        }
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let text = format!("{:#}", serde_json::json!({"a": random_value(&mut random, 6)}));
            let body = Object::parse(&text).unwrap();
            compare(&body, body.get("a"));
        }
    }

    #[test]
    fn depth_counts_brackets_outside_strings() {
        let json = br#"{"a":[[],{"b":"[[[\"[[["}],"c":[]}"#;
        assert!(is_deeper_than(json, 2) && !is_deeper_than(json, 3));
    }
}
