//! Reads the fields of a record that a bill needs.
//!
//! This is not a whole [`Line`](crate::records::line::Line), for three reasons. A month may have a billion lines, so
//! nothing is copied and the attempts are skipped. A bill must refuse a line that lacks a count. And it must count
//! one whose names are not valid Unicode.

use std::borrow::Cow;
use std::fmt;

use anyhow::Result;
use jiff::Timestamp;
use serde::Deserialize;
use serde::de::{self, Deserializer, Visitor};
use shard::reporting::record::Outcome;

use super::person::person_in;
use crate::records::line::{Count, LINE_START, MAX_LINE_BYTES, VERSION};

#[derive(Deserialize)]
#[serde(expecting = "a usage record")]
pub struct Billable<'a> {
    v: Count,
    #[serde(borrow)]
    pub id: RawText<'a>,
    pub time: Timestamp,
    pub tenant: RawText<'a>,
    pub key_id: Option<RawText<'a>>,
    pub user: Option<RawText<'a>>,
    pub tier: Option<RawText<'a>>,
    pub pool: Option<RawText<'a>>,
    pub model: Option<RawText<'a>>,
    pub adapter: Option<RawText<'a>>,
    #[serde(with = "OutcomeName")]
    pub outcome: Outcome,
    /// The requests that the record stands for, if not one.
    pub count: Option<Count>,
    pub input_tokens: Count,
    pub output_tokens: Count,
    pub cached_tokens: Option<Count>,
    pub audio_seconds: Option<Count>,
    #[serde(default)]
    pub estimated: bool,
    pub agent: Option<RawText<'a>>,
}

impl Billable<'_> {
    pub fn requests(&self) -> u32 {
        self.count.map_or(1, |Count(count)| count.clamp(1, u32::MAX.into()) as u32)
    }

    /// A request that reached no pool may name any model at all, and must not get a row for each.
    pub fn is_served(&self) -> bool {
        self.pool.is_some() || self.input_tokens.0 > 0 || self.output_tokens.0 > 0
    }

    pub fn person(&self) -> Option<&[u8]> {
        self.user.as_ref().map(|user| person_in(user.bytes()))
    }
}

#[derive(Deserialize)]
#[serde(remote = "Outcome", rename_all = "snake_case")]
enum OutcomeName {
    Completed,
    Cancelled,
    Failed,
    Rejected,
}

#[derive(Debug, thiserror::Error)]
pub enum LineFlaw {
    /// The start of a record, as a crash leaves it or as it looks while it is being written.
    #[error("the record is cut short")]
    Torn,
    #[error("{0}")]
    Damaged(String),
}

/// Gives the record on a line. Where segments were joined with `cat` after a torn line, there are two.
pub fn read_line(line: &[u8], mut each: impl FnMut(Result<Billable, LineFlaw>) -> Result<()>) -> Result<()> {
    if line.len() > MAX_LINE_BYTES {
        return each(Err(LineFlaw::Damaged(format!("the line is longer than {MAX_LINE_BYTES} bytes"))));
    }
    if let Ok(entry) = parse(line) {
        return each(Ok(entry));
    }
    // A string cannot hold `LINE_START`, since its quotes would be escaped.
    let mut start = 0;
    for end in memchr::memmem::find_iter(line, LINE_START).chain([line.len()]) {
        let piece = trim(&line[start..end]);
        start = end;
        if !piece.is_empty() {
            each(parse(piece))?;
        }
    }
    Ok(())
}

/// Besides white space: a BOM, the zeros that a power cut can leave, and the end-of-file mark of `copy`.
fn trim(mut piece: &[u8]) -> &[u8] {
    loop {
        piece = match piece.trim_ascii() {
            [0xef, 0xbb, 0xbf, rest @ ..] | [rest @ .., 0xef, 0xbb, 0xbf] => rest,
            [0, rest @ ..] | [rest @ .., 0 | 0x1a] => rest,
            trimmed => return trimmed,
        }
    }
}

fn parse(bytes: &[u8]) -> Result<Billable<'_>, LineFlaw> {
    let damaged = |reason: &str| LineFlaw::Damaged(reason.to_owned());
    if !bytes.starts_with(b"{") {
        return Err(damaged("it is not a usage record, which is one JSON object on one line"));
    }
    let text = match str::from_utf8(bytes) {
        Ok(text) => text,
        Err(error) if error.error_len().is_none() => return Err(LineFlaw::Torn),
        Err(_) => return Err(damaged("it is not UTF-8 text")),
    };
    let entry: Billable = match serde_json::from_str(text) {
        Ok(entry) => entry,
        Err(error) if is_early_end(&error, text) => return Err(LineFlaw::Torn),
        Err(error) => return Err(damaged(&error.to_string().replace(" at line 1 column ", " at column "))),
    };
    if entry.v.0 != u64::from(VERSION) {
        return Err(damaged(&format!("the record is of version {}, and this program reads {VERSION}", entry.v.0)));
    }
    if entry.id.bytes().is_empty() {
        return Err(damaged("the record's `id` is empty"));
    }
    Ok(entry)
}

fn is_early_end(error: &serde_json::Error, text: &str) -> bool {
    // A cut just after a number's point is a syntax error to serde_json.
    let ends_in_a_number = error.is_syntax() && error.column() == text.len() && text.ends_with('.');
    error.is_eof() || ends_in_a_number
}

/// A JSON string, kept as bytes since it may hold a lone surrogate, which a `str` cannot.
pub struct RawText<'a>(Cow<'a, [u8]>);

impl RawText<'_> {
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for RawText<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Bytes;

        impl<'de> Visitor<'de> for Bytes {
            type Value = RawText<'de>;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("a string")
            }

            fn visit_borrowed_bytes<E: de::Error>(self, bytes: &'de [u8]) -> Result<Self::Value, E> {
                Ok(RawText(Cow::Borrowed(bytes)))
            }

            fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Self::Value, E> {
                Ok(RawText(Cow::Owned(bytes.to_vec())))
            }
        }

        deserializer.deserialize_bytes(Bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::records::line::{append, tests::record};

    fn line(id: u128, tenant: &str) -> Vec<u8> {
        let mut line = Vec::new();
        append(&shard::reporting::record::Record { tenant: Some(tenant.into()), ..record(id) }, "gateway", &mut line);
        line
    }

    fn tenants(line: &[u8]) -> Vec<Result<String, LineFlaw>> {
        let mut found = Vec::new();
        let keep = |entry: Result<Billable, LineFlaw>| {
            found.push(entry.map(|entry| String::from_utf8_lossy(entry.tenant.bytes()).into_owned()));
            Ok(())
        };
        read_line(line, keep).unwrap();
        found
    }

    #[test]
    fn a_line_torn_at_any_byte_costs_no_other_record() {
        let first = line(1, "caf\u{e9} \0\n{\"v\":1} \u{1f600}");
        let second = line(2, "next");
        for cut in 1..first.len() - 1 {
            for padding in [&b""[..], b"\0\0\0"] {
                let found = tenants(&[&first[..cut], padding, &second].concat());
                assert!(matches!(&found[..], [Err(LineFlaw::Torn), Ok(next)] if next == "next"), "{cut}: {found:?}");
            }
        }
    }

    #[test]
    fn any_string_comes_back_as_it_was_written() {
        let mut random = fastrand::Rng::with_seed(2);
        for id in 0..500 {
            let limit = if random.bool() { '\u{7f}' } else { char::MAX };
            let tenant: String = (0..random.usize(..20)).map(|_| random.char(..=limit)).collect();
            let line = line(id, &tenant);
            assert_eq!(line.iter().position(|byte| *byte < b' '), Some(line.len() - 1));
            assert!(matches!(&tenants(&line)[..], [Ok(found)] if *found == tenant), "{tenant:?}");
        }
    }
}
