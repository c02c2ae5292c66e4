//! Says what is wrong with a file in the operator's words, and on which line.
//!
//! The line itself is never shown, since it may hold a password.

use std::collections::BTreeMap;

use anyhow::anyhow;

/// What serde says that it expected, and the same in plain words.
const EXPECTATIONS: [(&[&str], &str); 7] = [
    (&["a nonzero u16"], "a port from 1 to 65535"),
    (
        &["a nonzero u32", "a nonzero u64", "a nonzero usize"],
        "a whole number from 1 up; leave the key out for no limit, or its default",
    ),
    (&["u32", "u64", "usize"], "a whole number from 0 up, such as 20_000"),
    (&["i32"], "a whole number"),
    (&["f64"], "a number, without quotes or a unit"),
    (&["a sequence"], "a list in brackets"),
    (&["a boolean"], "true or false, without quotes"),
];

/// What is wrong with one key of a table, in words that follow the table's name.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Mistake {
    pub key: String,
    pub message: String,
}

impl Mistake {
    pub fn new(key: &str, message: impl Into<String>) -> Self {
        Self { key: key.to_owned(), message: message.into() }
    }
}

/// Reads a table that came as JSON.
pub fn from_json<T: serde::de::DeserializeOwned>(table: &serde_json::Value) -> Result<T, Mistake> {
    let error = match serde_path_to_error::deserialize(table) {
        Ok(value) => return Ok(value),
        Err(error) => error,
    };
    let path = error.path().to_string();
    let message = error.inner().to_string();
    let key = match missing_field(&message) {
        Some(field) => format!("{path}.{field}").trim_start_matches('.').to_owned(),
        None => path,
    };
    let mut message = reword(&message, &format!("{key} ="), "");
    if !message.contains(&format!("`{key}`")) {
        message = format!("`{key}`: {message}");
    }
    Err(Mistake { key, message })
}

fn missing_field(message: &str) -> Option<&str> {
    message.strip_prefix("missing field `")?.split('`').next()
}

pub fn explain(error: &toml::de::Error, text: &str) -> anyhow::Error {
    let (before, after) = error.span().and_then(|span| text.split_at_checked(span.start)).unwrap_or(("", text));
    let line_start = before.rsplit('\n').next().unwrap_or_default();
    let line = before.matches('\n').count() + 1;
    let line_end = after.lines().next().unwrap_or_default();
    anyhow!("line {line}: {}", reword(error.message(), line_start, line_end))
}

/// The fault lies between `before` and `after`, on one line.
fn reword(message: &str, before: &str, after: &str) -> String {
    if let Some(reworded) = reword_unknown(message, before, after) {
        return reworded;
    }
    if let Some(key) = missing_field(message) {
        return format!("the key `{key}` is missing");
    }
    if message.starts_with("invalid ")
        && let Some((_, expected)) = message.rsplit_once(", expected ")
    {
        let expected = in_plain_words(expected);
        return match key_before(before) {
            Some(key) => format!("`{key}` must be {expected}"),
            None => format!("this value must be {expected}"),
        };
    }
    message.to_owned()
}

/// serde writes: unknown field `x`, expected one of `a`, `b`
fn reword_unknown(message: &str, before: &str, after: &str) -> Option<String> {
    let kind = if message.strip_prefix("unknown ")?.starts_with("field") { "key" } else { "value" };
    let mut quoted = message.split('`').skip(1).step_by(2);
    let unknown = quoted.next()?;
    let mut hint = suggest(unknown, quoted);
    if hint.is_empty() {
        hint = quote_name(before, after).unwrap_or("; configs/reference.toml lists them all".into());
    }
    Some(format!("unknown {kind} `{unknown}`{hint}"))
}

fn in_plain_words(expected: &str) -> &str {
    if expected == "a map" || expected.starts_with("struct ") {
        return "a table";
    }
    match EXPECTATIONS.iter().find(|(words, _)| words.contains(&expected)) {
        Some((_, plain)) => plain,
        None => expected,
    }
}

/// The key whose value follows this start of a line.
fn key_before(line_start: &str) -> Option<&str> {
    let up_to_key = line_start.trim_end().strip_suffix('=')?.trim_end();
    up_to_key.rsplit([' ', '{', ',']).next()
}

/// In a table's header, a dot in a name starts another table.
fn quote_name(before: &str, after: &str) -> Option<String> {
    let (path, _) = before.trim_start().strip_prefix('[')?.rsplit_once('.')?;
    let (table, name_start) = path.rsplit_once('.')?;
    let (name_end, _) = after.split_once(']')?;
    Some(format!("; a name with a dot needs quotes, as in [{table}.\"{name_start}.{}\"]", name_end.trim()))
}

/// Whether the `kind` of thing that `key` names is among the `known`.
pub fn defined<T>(key: &str, kind: &str, name: &str, known: &BTreeMap<String, T>) -> Result<(), Mistake> {
    if known.contains_key(name) {
        return Ok(());
    }
    let hint = suggest(name, known.keys().map(String::as_str));
    Err(Mistake::new(key, format!("names the {kind} `{name}`, which is not defined{hint}")))
}

/// Offers only a near miss. A name that is merely the least unlike could mean something else entirely.
pub fn suggest<'a>(unknown: &str, known: impl Iterator<Item = &'a str>) -> String {
    nearest(unknown, known).map(|nearest| format!("; did you mean `{nearest}`?")).unwrap_or_default()
}

pub fn nearest<'a>(unknown: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let unknown = unknown.trim().to_lowercase();
    let distances = known.map(|name| (strsim::damerau_levenshtein(&unknown, &name.trim().to_lowercase()), name));
    let is_near = |&(distance, name): &(usize, &str)| 10 * distance <= 3 * name.len().max(unknown.len());
    distances.filter(is_near).min().map(|(_, name)| name)
}
