//! What templates expect of Python and Transformers: string methods, `tojson`, `raise_exception`
//! and `strftime_now`.

use std::io::{self, Write};

use jiff::Timestamp;
use jiff::tz::TimeZone;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};

use super::bounded::BoundedBuffer;

/// Indentation can make deeply nested input hundreds of times longer.
const MAX_JSON_BYTES: usize = 8 << 20;
/// Twice what a request can nest. A template can also build a value that contains itself.
const MAX_JSON_DEPTH: usize = 256;

pub fn add_builtins(environment: &mut Environment) {
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", tojson);
    // minijinja can loop over `none`. Templates such as Qwen3-Coder's rely on Python's refusing to.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(failure(message)));
    // Finding the zone reads files, so it is done now and not on a shard.
    let zone = TimeZone::system();
    environment.add_function("strftime_now", move |format: &str| {
        jiff::fmt::strtime::format(format, zone.to_datetime(Timestamp::now())).map_err(failure)
    });
}

fn failure(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// Python's `json.dumps`, with the arguments and defaults that Transformers gives it.
fn tojson(value: &Value, ensure_ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
    let option = |name| -> Result<Option<Value>, Error> {
        let value: Option<Value> = options.get(name)?;
        Ok(value.filter(|value| !value.is_none()))
    };
    let indent = option("indent")?.map(|indent| match indent.as_usize() {
        Some(spaces) => " ".repeat(spaces.min(MAX_JSON_BYTES)),
        None => indent.to_string(),
    });
    let separators = option("separators")?;
    let comma = match &separators {
        Some(pair) => pair.get_item_by_index(0)?.to_string(),
        None if indent.is_some() => ",".to_owned(),
        None => ", ".to_owned(),
    };
    let colon = match &separators {
        Some(pair) => pair.get_item_by_index(1)?.to_string(),
        None => ": ".to_owned(),
    };
    let ensure_ascii = option("ensure_ascii")?.or(ensure_ascii).is_some_and(|value| value.is_true());
    let sort_keys = option("sort_keys")?.is_some_and(|value| value.is_true());
    options.assert_all_used()?;
    let out = BoundedBuffer::new(256, MAX_JSON_BYTES);
    let mut writer = JsonWriter { out, indent, comma, colon, ensure_ascii, sort_keys };
    writer.value(value, 0).map_err(failure)?;
    writer.out.into_string().ok_or_else(|| failure("the JSON is not text"))
}

struct JsonWriter {
    out: BoundedBuffer,
    indent: Option<String>,
    comma: String,
    colon: String,
    ensure_ascii: bool,
    sort_keys: bool,
}

impl JsonWriter {
    fn value(&mut self, value: &Value, depth: usize) -> io::Result<()> {
        match value.kind() {
            ValueKind::None => self.out.write_all(b"null"),
            ValueKind::Bool => write!(self.out, "{}", value.is_true()),
            ValueKind::Number if value.is_integer() => write!(self.out, "{value}"),
            ValueKind::Number => self.float(f64::try_from(value.clone()).map_err(io::Error::other)?),
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map if depth < MAX_JSON_DEPTH => self.items(value, depth),
            kind => Err(io::Error::other(format!("cannot write this {kind} as JSON"))),
        }
    }

    fn items(&mut self, container: &Value, depth: usize) -> io::Result<()> {
        let is_map = container.kind() == ValueKind::Map;
        let mut items: Vec<Value> = container.try_iter().map_err(io::Error::other)?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        self.out.write_all(if is_map { b"{" } else { b"[" })?;
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.out.write_all(self.comma.as_bytes())?;
            }
            self.new_line(depth + 1)?;
            if is_map {
                match item.as_str() {
                    Some(key) => self.string(key)?,
                    None => self.string(&item.to_string())?,
                }
                self.out.write_all(self.colon.as_bytes())?;
                self.value(&container.get_item(item).map_err(io::Error::other)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth)?;
        }
        self.out.write_all(if is_map { b"}" } else { b"]" })
    }

    fn new_line(&mut self, depth: usize) -> io::Result<()> {
        let Some(indent) = &self.indent else { return Ok(()) };
        self.out.write_all(b"\n")?;
        for _ in 0..depth {
            self.out.write_all(indent.as_bytes())?;
        }
        Ok(())
    }

    fn string(&mut self, text: &str) -> io::Result<()> {
        if !self.ensure_ascii {
            return Ok(serde_json::to_writer(&mut self.out, text)?);
        }
        for unit in serde_json::to_string(text)?.encode_utf16() {
            match unit {
                ..0x7F => self.out.write_all(&[unit as u8])?,
                _ => write!(self.out, "\\u{unit:04x}")?,
            }
        }
        Ok(())
    }

    /// Rust and Python choose the same digits and switch to exponents at the same sizes, but Python
    /// gives an exponent a sign and two digits.
    fn float(&mut self, number: f64) -> io::Result<()> {
        let text = format!("{number:?}");
        if let Some((digits, exponent)) = text.split_once('e')
            && let Ok(exponent) = exponent.parse::<i32>()
        {
            return write!(self.out, "{digits}e{exponent:+03}");
        }
        self.out.write_all(text.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use minijinja::context;

    use super::*;

    fn evaluated(expression: &str, json: &str) -> Result<String, Error> {
        let mut environment = Environment::new();
        add_builtins(&mut environment);
        let x: Value = serde_json::from_str(json).unwrap();
        environment.render_str(&format!("{{{{ {expression} }}}}"), context! { x })
    }

    #[test]
    fn tojson_writes_what_python_writes() {
        let json = r#"{"b":[1,true,null],"a":"<é🦀\n>","c":{}}"#;
        for (arguments, expected) in [
            ("", r#"{"b": [1, true, null], "a": "<é🦀\n>", "c": {}}"#),
            ("separators=(',', ':'), sort_keys=true", r#"{"a":"<é🦀\n>","b":[1,true,null],"c":{}}"#),
            ("ensure_ascii=true, indent=none", r#"{"b": [1, true, null], "a": "<\u00e9\ud83e\udd80\n>", "c": {}}"#),
            ("indent=1", "{\n \"b\": [\n  1,\n  true,\n  null\n ],\n \"a\": \"<é🦀\\n>\",\n \"c\": {}\n}"),
        ] {
            assert_eq!(evaluated(&format!("x | tojson({arguments})"), json).unwrap(), expected);
        }
        let floats = evaluated("x | tojson", "[1.0,0.0001,0.00001,1e15,1e16,-2.5e-100]").unwrap();
        assert_eq!(floats, "[1.0, 0.0001, 1e-05, 1000000000000000.0, 1e+16, -2.5e-100]");
    }

    #[test]
    fn tojson_output_is_bounded() {
        let nested = format!("{}{}1{}", "[".repeat(100), "1,".repeat(1000), "]".repeat(100));
        assert!(evaluated("x | tojson(indent=100)", &nested).is_err());
    }

    #[test]
    fn none_is_not_iterable() {
        for (json, expected) in [("null", "False"), ("1", "False"), ("[]", "True"), (r#""a""#, "True")] {
            assert_eq!(evaluated("x is iterable", json).unwrap(), expected);
        }
    }

    #[test]
    fn templates_can_raise_and_read_the_clock() {
        assert!(evaluated("raise_exception(x)", r#""no""#).unwrap_err().to_string().contains("no"));
        let date = evaluated("strftime_now('%d %b %Y')", "0").unwrap();
        assert!(jiff::civil::Date::strptime("%d %b %Y", &date).unwrap().year() > 2020);
    }
}
