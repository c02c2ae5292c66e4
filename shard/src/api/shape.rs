//! Knows a stream's next event by the last one, from which it differs only in its text and a few counts.
//!
//! This is the usual way of a token. Whatever has another shape is [read](super::event) in full, and gives the
//! shape for those after it.

use std::ops::Range;
use std::sync::LazyLock;

use memchr::{memchr, memmem};

use super::scan::{KeyFinder, split_number};
use crate::wire::json::split_string;
use crate::wire::sse::write_named_event;

/// A longer event holds more than a token, such as log probabilities, and the next will not be like it.
const MAX_DATA_BYTES: usize = 1024;

static OUTPUT_TOKENS: LazyLock<KeyFinder> = LazyLock::new(|| KeyFinder::new("\"completion_tokens\""));
static TOTAL_TOKENS: LazyLock<KeyFinder> = LazyLock::new(|| KeyFinder::new("\"total_tokens\""));
static SEQUENCE_NUMBER: LazyLock<KeyFinder> = LazyLock::new(|| KeyFinder::new("\"sequence_number\""));

pub struct EventShape {
    /// The last event, as it came over the wire.
    frame: Box<[u8]>,
    /// In order. Everything between them must be the same in the next event.
    gaps: Box<[Gap]>,
}

#[derive(Clone, Copy)]
struct Gap {
    start: u16,
    end: u16,
    filling: Filling,
}

#[derive(Clone, Copy, PartialEq)]
enum Filling {
    Text,
    OutputTokens,
    OtherNumber,
    /// These two are empty, and lie at the ends of what the client is not to get.
    HiddenStart,
    HiddenEnd,
}

/// An event that was read in full, and held one text.
pub struct Example<'a> {
    pub name: &'a [u8],
    pub data: &'a [u8],
    /// These two lie in `data`. The text is without its quotes.
    pub text: Range<usize>,
    pub running_counts: Option<Range<usize>>,
    pub hides_counts: bool,
}

/// The event at the start of some bytes.
pub struct Recognised<'a> {
    pub length: usize,
    /// Still escaped, and never empty.
    pub text: &'a [u8],
    pub output_tokens: Option<u32>,
    pub hidden: Range<usize>,
}

impl EventShape {
    /// Gives `None` unless every event of this shape would be read as the example was.
    pub fn of(example: &Example) -> Option<Self> {
        let Example { name, data, text, .. } = example;
        if name.len() + data.len() > MAX_DATA_BYTES || memchr(b'\n', data).is_some() {
            return None;
        }
        let quoted = text.start - 1..text.end + 1;
        let after_text = &data[quoted.end..];
        // Some versions send reasoning twice, under two names.
        let is_repeated = memmem::find(after_text, &data[quoted.clone()]).is_some();
        if is_repeated || !matches!(after_text.first(), Some(b',' | b'}')) {
            return None;
        }
        let mut gaps = number_gaps(example)?;
        gaps.push((quoted, Filling::Text));
        gaps.sort_unstable_by_key(|(place, _)| (place.start, place.end));
        if !gaps.is_sorted_by(|(before, _), (after, _)| before.end <= after.start) {
            return None;
        }

        let mut frame = Vec::new();
        write_named_event(&mut frame, name, data);
        let data_start = frame.len() - data.len() - "\n\n".len();
        let in_frame = |(place, filling): (Range<usize>, _)| Gap {
            start: (data_start + place.start) as u16,
            end: (data_start + place.end) as u16,
            filling,
        };
        Some(Self { frame: frame.into(), gaps: gaps.into_iter().map(in_frame).collect() })
    }

    pub fn recognise<'a>(&self, bytes: &'a [u8]) -> Option<Recognised<'a>> {
        let mut event = Recognised { length: 0, text: &[], output_tokens: None, hidden: 0..0 };
        let mut rest = bytes;
        let mut matched = 0;
        for gap in &self.gaps {
            rest = rest.strip_prefix(&self.frame[matched..gap.start.into()])?;
            matched = gap.end.into();
            match gap.filling {
                Filling::Text => (event.text, rest) = split_string(rest)?,
                Filling::OutputTokens => {
                    let (number, after) = split_number(rest)?;
                    event.output_tokens = Some(number);
                    rest = after;
                }
                Filling::OtherNumber => (_, rest) = split_number(rest)?,
                Filling::HiddenStart => event.hidden.start = bytes.len() - rest.len(),
                Filling::HiddenEnd => event.hidden.end = bytes.len() - rest.len(),
            }
        }
        rest = rest.strip_prefix(&self.frame[matched..])?;
        event.length = bytes.len() - rest.len();
        if event.text.is_empty() { None } else { Some(event) }
    }
}

/// The gaps of an example other than its text.
fn number_gaps(Example { data, running_counts, hides_counts, .. }: &Example) -> Option<Vec<(Range<usize>, Filling)>> {
    let mut gaps = Vec::with_capacity(5);
    let Some(counts) = running_counts else {
        gaps.extend(only_number(&SEQUENCE_NUMBER, data, 0..data.len()).map(|place| (place, Filling::OtherNumber)));
        return Some(gaps);
    };
    gaps.push((only_number(&OUTPUT_TOKENS, data, counts.clone())?, Filling::OutputTokens));
    gaps.extend(only_number(&TOTAL_TOKENS, data, counts.clone()).map(|place| (place, Filling::OtherNumber)));
    if *hides_counts {
        gaps.push((counts.start..counts.start, Filling::HiddenStart));
        gaps.push((counts.end..counts.end, Filling::HiddenEnd));
    }
    Some(gaps)
}

/// Where the number under a key lies in `data`, if that key occurs just once `within` it.
fn only_number(key: &KeyFinder, data: &[u8], within: Range<usize>) -> Option<Range<usize>> {
    let mut values = key.values(&data[within.clone()]);
    let value = values.next()?;
    let (_, after) = split_number(value)?;
    values.next().is_none().then(|| within.end - value.len()..within.end - after.len())
}
