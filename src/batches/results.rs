//! A batch's results, which are appended to its output and error files as they come.
//!
//! Those two files are all that says which lines are done. A line's result and the note that it has one are
//! therefore the same bytes, and no crash can part them.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::Path;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::batch::{Flaw, Tally, Tokens};
use super::store::disk;

const BUFFER_BYTES: usize = 64 << 10;

/// The line that a result is for.
pub struct Subject {
    pub record_id: u128,
    pub number: u64,
    pub custom_id: String,
}

pub struct LineResult {
    text: String,
    /// Only if the line succeeded.
    pub tokens: Option<Tokens>,
}

impl LineResult {
    pub fn answered(subject: &Subject, status: u16, request_id: &str, mut body: Vec<u8>) -> Self {
        let is_json = serde_json::from_slice::<&RawValue>(&body).is_ok();
        if is_json {
            // In valid JSON these can only be white space.
            body.retain(|byte| !matches!(byte, b'\n' | b'\r'));
        }
        let body = String::from_utf8_lossy(&body);
        let body = if is_json { body } else { Value::from(body).to_string().into() };
        let start = subject.start();
        let request_id = Value::from(request_id);
        let response = format_args!(r#"{{"status_code":{status},"request_id":{request_id},"body":{body}}}"#);
        let text = format!("{start},\"response\":{response},\"error\":null}}\n");
        Self { text, tokens: (status == 200).then(|| tokens_in(&body)) }
    }

    /// For a line that the batch ended without.
    pub fn unanswered(subject: &Subject, why: &Flaw) -> Self {
        let error = json!({"code": why.code, "message": why.message});
        Self { text: format!("{},\"response\":null,\"error\":{error}}}\n", subject.start()), tokens: None }
    }

    pub fn bytes(&self) -> u64 {
        self.text.len() as u64
    }
}

impl Subject {
    fn start(&self) -> String {
        let Self { record_id, number, custom_id } = self;
        let custom_id = Value::from(custom_id.as_str());
        format!(r#"{{"id":"batch_req_{record_id:032x}","custom_id":{custom_id},"line":{number}"#)
    }
}

pub struct Results {
    output: File,
    errors: File,
}

/// What an earlier run of the batch has left.
#[derive(Default)]
pub struct Recovered {
    pub done: HashSet<u64>,
    pub tally: Tally,
}

#[derive(Deserialize)]
struct StoredResult<'a> {
    line: u64,
    #[serde(borrow)]
    response: Option<StoredResponse<'a>>,
}

#[derive(Deserialize)]
struct StoredResponse<'a> {
    status_code: u16,
    #[serde(borrow)]
    body: &'a RawValue,
}

impl Results {
    pub fn open(output: &Path, errors: &Path) -> io::Result<(Self, Recovered)> {
        let mut recovered = Recovered::default();
        let results = Self { output: recover(output, &mut recovered)?, errors: recover(errors, &mut recovered)? };
        disk::sync_name(output)?;
        Ok((results, recovered))
    }

    /// After an error the files must be opened anew, since one may end in half a line.
    pub fn append(&self, results: impl IntoIterator<Item = io::Result<LineResult>>) -> io::Result<()> {
        let mut output = BufWriter::with_capacity(BUFFER_BYTES, &self.output);
        let mut errors = BufWriter::with_capacity(BUFFER_BYTES, &self.errors);
        for result in results {
            let result = result?;
            let file = if result.tokens.is_some() { &mut output } else { &mut errors };
            file.write_all(result.text.as_bytes())?;
        }
        output.flush()?;
        errors.flush()
    }

    pub fn sync(&self) -> io::Result<()> {
        self.output.sync_data()?;
        self.errors.sync_data()
    }
}

/// Cuts the file off at the first line that is not whole. The lines after that are run again.
fn recover(path: &Path, recovered: &mut Recovered) -> io::Result<File> {
    let file = disk::private().read(true).append(true).create(true).open(path)?;
    let mut reader = BufReader::with_capacity(BUFFER_BYTES, &file);
    let mut text = Vec::new();
    let mut whole_bytes = 0;
    loop {
        text.clear();
        reader.read_until(b'\n', &mut text)?;
        let Some(line) = text.strip_suffix(b"\n") else { break };
        let Ok(result) = serde_json::from_slice::<StoredResult>(line) else { break };
        let success = result.response.filter(|response| response.status_code == 200);
        recovered.tally.add(success.map(|response| tokens_in(response.body.get())));
        recovered.done.insert(result.line);
        whole_bytes += text.len() as u64;
    }
    file.set_len(whole_bytes)?;
    Ok(file)
}

/// Chat and Responses have different names for the same counts.
fn tokens_in(body: &str) -> Tokens {
    #[derive(Default, Deserialize)]
    struct Answer {
        usage: Value,
    }
    let Answer { usage } = serde_json::from_str(body).unwrap_or_default();
    let count = |places: [&str; 2]| places.iter().find_map(|place| usage.pointer(place)?.as_u64()).unwrap_or(0);
    Tokens {
        input: count(["/prompt_tokens", "/input_tokens"]),
        cached: count(["/prompt_tokens_details/cached_tokens", "/input_tokens_details/cached_tokens"]),
        output: count(["/completion_tokens", "/output_tokens"]),
        reasoning: count(["/completion_tokens_details/reasoning_tokens", "/output_tokens_details/reasoning_tokens"]),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn answered(number: u64, body: &str) -> LineResult {
        LineResult::answered(&Subject { record_id: 1, number, custom_id: "a\"\n".into() }, 200, "r", body.into())
    }

    #[test]
    fn any_answer_becomes_one_line_of_json() {
        for (body, expected) in [("{\r\n\"a\": \"\\n\"\n}", json!({"a": "\n"})), ("{\"a\n", json!("{\"a\n"))] {
            let text = answered(1, body).text;
            assert_eq!(text.lines().count(), 1);
            let result: Value = serde_json::from_str(&text).unwrap();
            assert_eq!((&result["response"]["body"], &result["custom_id"]), (&expected, &json!("a\"\n")));
        }
    }

    #[test]
    fn a_file_that_was_cut_at_any_byte_keeps_just_its_whole_results() {
        let folder = tempfile::tempdir().unwrap();
        let output = folder.path().join("output");
        let first = answered(3, r#"{"usage":{"prompt_tokens":7}}"#).text;
        let second = answered(5, "{}").text;
        for length in 0..second.len() {
            fs::write(&output, format!("{first}{}", &second[..length])).unwrap();
            let mut recovered = Recovered::default();
            recover(&output, &mut recovered).unwrap();
            assert_eq!((recovered.done, recovered.tally.tokens.input), ([3].into(), 7));
            assert_eq!(fs::read_to_string(&output).unwrap(), first);
        }
    }
}
