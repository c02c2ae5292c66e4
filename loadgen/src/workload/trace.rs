//! Recorded traffic, in the formats of two public traces.
//!
//! Mooncake's is JSON lines, with an id for each 512-token block of a prompt. Azure's is CSV with
//! sizes alone, so each of its prompts is unique.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use serde::Deserialize;

use super::{Request, Role, Segment};
use crate::random;

const BLOCK_TOKENS: u32 = 512;
const AZURE_COLUMNS: [&str; 3] = ["TIMESTAMP", "ContextTokens", "GeneratedTokens"];
const SEPARATORS: [char; 3] = [',', ';', '\t'];

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum TraceError {
    #[error("it has no requests")]
    Empty,
    #[error("it is neither Mooncake's JSON lines nor Azure's CSV, whose columns are {}", AZURE_COLUMNS.join(", "))]
    UnknownFormat,
    #[error("line {number}: {fault}")]
    Line { number: usize, fault: String },
}

/// At least one record, in order of time.
#[derive(Debug, PartialEq)]
pub struct Trace(Vec<Record>);

#[derive(Debug, PartialEq)]
struct Record {
    time: Duration,
    prompt_tokens: u32,
    output_tokens: u32,
    blocks: Vec<u32>,
}

impl Trace {
    /// Reads either format. In CSV, whatever is above the header is passed over.
    pub fn parse(text: &str) -> Result<Self, TraceError> {
        let lines = text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r')).zip(1..);
        // A spreadsheet writes an empty row as its separators.
        let is_empty = |line: &str| line.chars().all(|c| c.is_whitespace() || SEPARATORS.contains(&c));
        let mut lines = lines.filter(|(line, _)| !is_empty(line)).peekable();
        let (first_line, _) = lines.peek().ok_or(TraceError::Empty)?;
        let columns = if first_line.trim_start().starts_with('{') {
            None
        } else {
            Some(lines.find_map(|(line, _)| Columns::of(line)).ok_or(TraceError::UnknownFormat)?)
        };
        let records = lines.map(|(line, number)| {
            let record = columns.map_or_else(|| mooncake_record(line), |columns| azure_record(line, columns));
            record.map_err(|fault| TraceError::Line { number, fault })
        });
        let mut records = records.collect::<Result<Vec<_>, _>>()?;
        records.sort_by_key(|record| record.time);
        if records.is_empty() { Err(TraceError::Empty) } else { Ok(Self(records)) }
    }

    /// The requests at their recorded times.
    pub(super) fn requests(self: Arc<Self>, seed: u64) -> impl Iterator<Item = Request> {
        (0..self.0.len()).map(move |index| {
            let record = &self.0[index];
            // Serials below 2³² belong to the trace's block ids.
            let unique = |part: u64| random::unique_content(seed, (part << 32) + index as u64);
            let mut left = record.prompt_tokens.max(1);
            let mut prompt = Vec::with_capacity(record.blocks.len() + 1);
            for &block in &record.blocks {
                let tokens = left.min(BLOCK_TOKENS);
                prompt.push(Segment { role: Role::User, content: random::unique_content(seed, block.into()), tokens });
                left -= tokens;
            }
            prompt.push(Segment { role: Role::User, content: unique(1), tokens: left });
            let output = Segment { role: Role::Assistant, content: unique(2), tokens: record.output_tokens.max(1) };
            Request { at: record.time - self.0[0].time, prompt, output, tenant: 0, adapter: None }
        })
    }
}

fn mooncake_record(line: &str) -> Result<Record, String> {
    #[derive(Deserialize)]
    struct Line {
        timestamp: f64,
        input_length: f64,
        output_length: f64,
        #[serde(default)]
        hash_ids: Vec<u32>,
    }
    let line: Line = serde_json::from_str(line).map_err(|error| error.to_string().replace(" at line 1 ", " at "))?;
    let time = Duration::try_from_secs_f64(line.timestamp / 1e3).map_err(|_| "the timestamp is out of range")?;
    let count = |number| whole(number).ok_or_else(|| format!("{number} is not a number of tokens"));
    let prompt_tokens = count(line.input_length)?;
    let output_tokens = count(line.output_length)?;
    Ok(Record { time, prompt_tokens, output_tokens, blocks: line.hash_ids })
}

/// Data frames and spreadsheets write 374 as 374.0 or 3.74E+02.
fn whole(number: f64) -> Option<u32> {
    Some(number as u32).filter(|&whole| f64::from(whole) == number)
}

fn fields(line: &str, separator: char) -> impl Iterator<Item = &str> {
    line.split(separator).map(|field| field.trim().trim_matches('"'))
}

#[derive(Clone, Copy)]
struct Columns {
    separator: char,
    /// Where each of [`AZURE_COLUMNS`] is.
    positions: [usize; 3],
}

impl Columns {
    fn of(header: &str) -> Option<Self> {
        SEPARATORS.into_iter().find_map(|separator| {
            let position = |name| fields(header, separator).position(|field| field.eq_ignore_ascii_case(name));
            let [time, prompt, output] = AZURE_COLUMNS.map(position);
            Some(Self { separator, positions: [time?, prompt?, output?] })
        })
    }
}

fn azure_record(line: &str, Columns { separator, positions }: Columns) -> Result<Record, String> {
    let [time, prompt, output] = positions.map(|column| fields(line, separator).nth(column).unwrap_or_default());
    let count = |field: &str| {
        // In much of the world, 2.000 is two thousand.
        let is_ambiguous = field.ends_with(".000");
        let count = field.parse().ok().filter(|_| !is_ambiguous).and_then(whole);
        count.ok_or_else(|| format!("{field:?} is not a number of tokens, such as 2000"))
    };
    let time = humantime::parse_rfc3339_weak(time.trim_end_matches("+00:00"))
        .ok()
        .and_then(|time| time.duration_since(UNIX_EPOCH).ok())
        .ok_or_else(|| format!("{time:?} is not a time such as 2023-11-16 18:15:46.68"))?;
    Ok(Record { time, prompt_tokens: count(prompt)?, output_tokens: count(output)?, blocks: Vec::new() })
}

#[cfg(test)]
mod tests {
    use super::super::{Arrivals, Source, Workload};
    use super::*;

    const MOONCAKE: &str = r#"{"timestamp": 1000, "input_length": 1100, "output_length": 7, "hash_ids": [0, 1, 2]}
{"timestamp": 3500, "input_length": 600, "output_length": 9, "hash_ids": [0, 3]}"#;
    const AZURE: &str =
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-02-29 23:59:59.5000000,70,4\n2024-03-01 00:00:01+00:00,90,6";

    fn replay(text: &str, arrivals: Option<Arrivals>) -> Vec<Request> {
        let source = Source::Trace(Arc::new(Trace::parse(text).unwrap()));
        Workload { source, arrivals, seed: 1, max_prompt_tokens: 36_000 }.requests().collect()
    }

    fn sizes(requests: &[Request]) -> Vec<(u128, u32, u32)> {
        requests.iter().map(|r| (r.at.as_millis(), r.prompt_tokens(), r.output.tokens)).collect()
    }

    fn common_prefix(requests: &[Request]) -> usize {
        requests[0].token_ids().zip(requests[1].token_ids()).take_while(|(a, b)| a == b).count()
    }

    #[test]
    fn mooncake_prompts_share_their_equal_blocks() {
        let requests = replay(MOONCAKE, None);
        assert_eq!(sizes(&requests), [(0, 1_100, 7), (2_500, 600, 9)]);
        assert_eq!(common_prefix(&requests), 512);
    }

    #[test]
    fn azure_prompts_share_nothing() {
        let requests = replay(AZURE, None);
        assert_eq!(sizes(&requests), [(0, 70, 4), (1_500, 90, 6)]);
        assert_eq!(common_prefix(&requests), 0);
    }

    #[test]
    fn a_rate_replaces_the_recorded_times() {
        assert_eq!(sizes(&replay(AZURE, Some(Arrivals::Even(2.0)))), [(250, 70, 4), (750, 90, 6)]);
    }

    #[test]
    fn a_file_as_an_editor_saves_it_reads_like_a_clean_one() {
        for clean in [MOONCAKE, AZURE] {
            let saved = format!("\u{feff}{}\r\n", clean.replace('\n', "\r\n\r\n"));
            assert_eq!(Trace::parse(&saved).unwrap(), Trace::parse(clean).unwrap());
        }
    }

    #[test]
    fn a_file_as_a_spreadsheet_or_a_data_frame_saves_it_reads_like_a_clean_one() {
        for (clean, saved) in [
            (AZURE, AZURE.replace('\n', "\r")),
            (AZURE, AZURE.replace(',', "\t")),
            (AZURE, format!("sep=;\nMonday;;\n{}\n;;\n", AZURE.replace(',', ";"))),
            (AZURE, AZURE.replace(",70", ",70.0").replace(",90", ",9.0E+01")),
            (MOONCAKE, MOONCAKE.replace("1100", "1100.0")),
        ] {
            assert_eq!(Trace::parse(&saved), Trace::parse(clean), "{saved}");
        }
    }

    #[test]
    fn faults_name_their_line() {
        let fault = |text: &str| Trace::parse(text).unwrap_err().to_string();
        assert_eq!(fault(&AZURE.replace(",90", ",many")), "line 3: \"many\" is not a number of tokens, such as 2000");
        for count in ["2.000", "1.5", "-1", "NaN", "1e10"] {
            assert!(fault(&AZURE.replace(",90", &format!(",{count}"))).starts_with("line 3: "), "{count}");
        }
        assert!(fault(&MOONCAKE.replace("3500", "-1")).starts_with("line 2: the timestamp"));
        assert!(fault("a,b\n1,2").contains("neither"));
        assert_eq!(fault("\n"), "it has no requests");
    }

    #[test]
    fn a_file_cut_anywhere_is_refused_or_replayed() {
        for text in [MOONCAKE, AZURE] {
            for cut in (0..text.len()).map(|end| &text[..end]).filter(|cut| Trace::parse(cut).is_ok()) {
                assert!(replay(cut, None).iter().all(|request| request.prompt_tokens() > 0));
            }
        }
    }
}
