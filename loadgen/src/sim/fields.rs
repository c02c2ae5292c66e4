//! A JSON object read as leniently as vLLM reads it: the last duplicate key wins, `null` means
//! absent, and numbers and booleans may come as strings. Values stay unparsed until asked for.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;

use super::error::ApiError;

pub(super) struct Fields<'a>(BTreeMap<String, &'a RawValue>);

impl<'a> Fields<'a> {
    pub fn parse(json: &'a str) -> Result<Self, ApiError> {
        serde_json::from_str(json).map(Self).map_err(|error| {
            ApiError::malformed(format!("JSON decode error: {error}")).at(format!("body.{}", error.column()))
        })
    }

    pub fn raw(&self, name: &str) -> Option<&'a str> {
        self.0.get(name).map(|value| value.get()).filter(|&json| json != "null")
    }

    pub fn object(&self, name: &str) -> Result<Option<Self>, ApiError> {
        self.raw(name).map(|json| Self::parse(json).map_err(|_| wrong(name, "should be an object"))).transpose()
    }

    pub fn typed<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, ApiError> {
        self.raw(name).map(|json| serde_json::from_str(json).map_err(|error| wrong(name, error))).transpose()
    }

    pub fn number(&self, name: &str) -> Result<Option<f64>, ApiError> {
        self.coerced(name, "should be a valid number", as_number)
    }

    pub fn integer(&self, name: &str) -> Result<Option<i64>, ApiError> {
        let whole = |value: &Value| as_number(value).filter(|number| number.fract() == 0.0).map(|number| number as i64);
        self.coerced(name, "should be a valid integer", whole)
    }

    pub fn boolean(&self, name: &str) -> Result<Option<bool>, ApiError> {
        self.coerced(name, "should be a valid boolean", |value| match value {
            Value::Bool(flag) => Some(*flag),
            Value::String(text) => match text.to_ascii_lowercase().as_str() {
                "true" | "t" | "yes" | "y" | "on" | "1" => Some(true),
                "false" | "f" | "no" | "n" | "off" | "0" => Some(false),
                _ => None,
            },
            _ => value.as_f64().filter(|number| [0.0, 1.0].contains(number)).map(|number| number == 1.0),
        })
    }

    fn coerced<T>(&self, name: &str, hint: &str, read: impl Fn(&Value) -> Option<T>) -> Result<Option<T>, ApiError> {
        self.typed(name)?.map(|value| read(&value).ok_or_else(|| wrong(name, hint))).transpose()
    }
}

/// The error for a field that is missing or of the wrong type.
pub(super) fn wrong(name: &str, problem: impl std::fmt::Display) -> ApiError {
    ApiError::malformed(format!("body.{name}: {problem}")).at(format!("body.{name}"))
}

fn as_number(value: &Value) -> Option<f64> {
    match value {
        Value::String(text) => text.trim().parse().ok().filter(|number: &f64| number.is_finite()),
        Value::Bool(flag) => Some(f64::from(*flag)),
        _ => value.as_f64(),
    }
}
