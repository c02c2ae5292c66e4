//! One line of an input file, and the body that is sent for it.

use std::collections::BTreeMap;

use serde_json::Value;
use serde_json::value::RawValue;

use crate::batches::batch::Flaw;

const MAX_CUSTOM_ID_BYTES: usize = 512;
/// A line is answered whole, and in the lowest tier, whatever it asks for.
const OVERRIDDEN: [&str; 3] = ["stream", "stream_options", "service_tier"];
const FLEX: &str = r#""service_tier":"flex""#;

/// The last of two like keys wins, as it does in the engine.
type Fields<'a> = BTreeMap<String, &'a RawValue>;

pub struct Request<'a> {
    pub custom_id: String,
    pub url: String,
    body: Fields<'a>,
}

impl<'a> Request<'a> {
    pub fn parse(line: &'a [u8]) -> Result<Self, Flaw> {
        let text = str::from_utf8(line).map_err(|_| Flaw::new("invalid_json_line", "The line is not in UTF-8."))?;
        let fields: Fields = serde_json::from_str(text).map_err(not_an_object)?;
        let custom_id = string(&fields, "custom_id")?;
        if custom_id.is_empty() || custom_id.len() > MAX_CUSTOM_ID_BYTES {
            return Err(invalid("custom_id", &format!("1 to {MAX_CUSTOM_ID_BYTES} bytes long")));
        }
        if !string(&fields, "method")?.eq_ignore_ascii_case("POST") {
            return Err(invalid("method", "POST"));
        }
        let url = string(&fields, "url")?;
        let body = serde_json::from_str(field(&fields, "body")?).map_err(|_| invalid("body", "an object"))?;
        Ok(Self { custom_id, url, body })
    }

    /// A field of the body, as JSON.
    pub fn raw(&self, name: &str) -> Option<&'a str> {
        self.body.get(name).map(|value| value.get())
    }

    /// Any other flaw in the body is for the shard and the engine to find.
    pub fn model(&self) -> Result<Option<String>, Flaw> {
        serde_json::from_str(self.raw("model").unwrap_or("null")).map_err(|_| invalid("body.model", "a string"))
    }

    /// Each value goes on as it was written.
    pub fn body(&self) -> String {
        let length: usize = self.body.iter().map(|(name, value)| name.len() + value.get().len() + 4).sum();
        let mut body = String::with_capacity(length + FLEX.len() + 2);
        body.push('{');
        for (name, value) in self.body.iter().filter(|(name, _)| !OVERRIDDEN.contains(&name.as_str())) {
            body += &Value::from(name.as_str()).to_string();
            body.push(':');
            body += value.get();
            body.push(',');
        }
        body += FLEX;
        body.push('}');
        body
    }
}

fn field<'a>(fields: &Fields<'a>, name: &str) -> Result<&'a str, Flaw> {
    match fields.get(name) {
        Some(value) => Ok(value.get()),
        None => Err(Flaw::new("missing_required_parameter", format!("`{name}` is required.")).with_param(name)),
    }
}

fn string(fields: &Fields, name: &str) -> Result<String, Flaw> {
    serde_json::from_str(field(fields, name)?).map_err(|_| invalid(name, "a string"))
}

fn invalid(name: &str, expected: &str) -> Flaw {
    Flaw::new("invalid_value", format!("`{name}` must be {expected}.")).with_param(name)
}

/// The parser's own message would quote the line.
fn not_an_object(error: serde_json::Error) -> Flaw {
    let cause = if error.is_eof() {
        "The line ends before its JSON does.".to_owned()
    } else if error.is_data() {
        "The line is not a JSON object.".to_owned()
    } else {
        format!("The line is not valid JSON, from column {}.", error.column())
    };
    Flaw::new("invalid_json_line", cause + " Each line must hold one whole request.")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_sent_unstreamed_and_as_flex_with_its_other_values_untouched() {
        let body = r#"{"stream":true,"service_tie\u0072":"priority","stream_options":{},"n":1,"n":2,"seed":1e400}"#;
        let line = format!(r#"{{"custom_id":"a","method":"post","url":"/u","body":{body}}}"#);
        assert_eq!(Request::parse(line.as_bytes()).unwrap().body(), r#"{"n":2,"seed":1e400,"service_tier":"flex"}"#);
    }

    #[test]
    fn each_flaw_names_its_cause() {
        for (line, cause) in [
            (&b"\xff"[..], "not in UTF-8"),
            (b"[1]", "not a JSON object"),
            (b"{", "ends before"),
            (b"{} x", "from column 4"),
            (b"{}", "`custom_id` is required"),
            (br#"{"custom_id":7}"#, "`custom_id` must be a string"),
            (br#"{"custom_id":""}"#, "1 to 512 bytes"),
            (br#"{"custom_id":"a","method":"GET"}"#, "`method` must be POST"),
            (br#"{"custom_id":"a","method":"POST","url":"/","body":"{}"}"#, "`body` must be an object"),
        ] {
            let message = Request::parse(line).err().unwrap().message;
            assert!(message.contains(cause), "{message}");
        }
    }
}
