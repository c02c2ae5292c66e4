//! What must hold of the requests and their usage records.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::{fmt, fs};

use anyhow::{Context, Result};
use serde::Deserialize;

use super::client::{Ending, Purchase};
use crate::rig::tenant_name;

/// Read apart from the gateway's own type, and strictly, so that a field which goes missing is found.
#[derive(Debug, Deserialize)]
pub struct AuditedRecord {
    id: String,
    request_id: String,
    tenant: String,
    outcome: String,
    /// The requests that it stands for, if not one.
    count: Option<u32>,
    input_tokens: u32,
    /// The gateway's own count.
    prompt_tokens: Option<u32>,
    output_tokens: u32,
    attempts: u32,
    estimated: bool,
    #[serde(default)]
    tries: Vec<AuditedAttempt>,
}

#[derive(Debug, Deserialize)]
struct AuditedAttempt {
    part: Option<String>,
    first_token_ms: Option<f64>,
    end: String,
}

impl AuditedRecord {
    /// A split's second leg is no retry.
    fn was_retried(&self) -> bool {
        let second_legs = self.tries.iter().filter(|attempt| attempt.part.as_deref() == Some("decode")).count();
        self.attempts as usize > 1 + second_legs
    }

    /// Of the answers that complete, only those that were resumed are billed by the gateway's own count.
    fn was_resumed(&self) -> bool {
        self.outcome == "completed" && self.estimated && self.attempts > 1
    }
}

/// Fails at a line that is not a whole record.
pub fn read_journal(folder: &Path) -> Result<Vec<AuditedRecord>> {
    let mut records = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "jsonl") {
            for line in BufReader::new(fs::File::open(&path)?).lines() {
                let line = line?;
                records.push(serde_json::from_str(&line).with_context(|| format!("the journal has the line {line}"))?);
            }
        }
    }
    Ok(records)
}

/// One line for each kind of violation, with its count and an example.
pub fn judge_requests(
    endings: &[(Purchase, Ending)],
    records: &[AuditedRecord],
    resume: bool,
    prompt_tokens: u32,
) -> Vec<String> {
    let mut found = BTreeMap::new();
    let mut note = |kind: &'static str, example: String| {
        let (count, _example) = found.entry(kind).or_insert((0, example));
        *count += 1;
    };
    let mut by_request = HashMap::new();
    let mut ids = HashSet::new();
    for record in records {
        let repeats_id = !ids.insert(&record.id);
        let repeats_request = by_request.insert(record.request_id.as_str(), record).is_some();
        if repeats_id || repeats_request {
            note("records that repeat an id or a request", format!("{record:?}"));
        }
    }
    // A replica at a fixed pace counts a prompt by its bytes, so the gateway's own count differs from it.
    let mut prompt_sizes = HashMap::new();
    let mut folded: u32 = records.iter().filter_map(|record| Some(record.count? - 1)).sum();
    for (id, (purchase, ending)) in endings.iter().enumerate() {
        let record = by_request.remove(id.to_string().as_str());
        let example = || format!("request {id}: {purchase:?}, {ending:?}, {record:?}");
        match ending {
            Ending::Failed(_) => note("requests that failed other than by a stream's breaking", example()),
            Ending::Broke(_) if resume => note("streams that broke and were not resumed", example()),
            _ => {}
        }
        let Some(record) = record else {
            if folded > 0 && !matches!(ending, Ending::Answered | Ending::Broke(_)) {
                folded -= 1;
            } else {
                note("requests without a record", example());
            }
            continue;
        };
        if record.tenant != tenant_name(purchase.tenant) {
            note("requests that were billed to another tenant", example());
        }
        // Whoever got output pays for the prompt, once. A chat template adds far less than a second prompt.
        if record.input_tokens > 0 || matches!(ending, Ending::Answered | Ending::Broke(_)) {
            // A record whose output is estimated may still have the replica's count of the prompt.
            let is_own_count = record.estimated && record.prompt_tokens == Some(record.input_tokens);
            let usual = *prompt_sizes.entry((purchase.prompt, is_own_count)).or_insert(record.input_tokens);
            if record.input_tokens != usual || !(1..2 * prompt_tokens).contains(&record.input_tokens) {
                note("prompts that were billed wrongly", format!("{}, where the first had {usual}", example()));
            }
        }
        match ending {
            Ending::Answered if record.outcome != "completed" || record.output_tokens != purchase.output_tokens => {
                note("answers that were billed wrongly", example());
            }
            Ending::Broke(_) if record.outcome != "failed" => {
                note("broken streams that are not recorded as failed", example());
            }
            _ if record.output_tokens > purchase.output_tokens => {
                note("requests that were billed more output than they asked for", example());
            }
            _ => {}
        }
    }
    for record in by_request.values() {
        note("records without a request", format!("{record:?}"));
    }

    let mut violations = Vec::new();
    for (kind, (count, example)) in found {
        violations.push(format!("{count} {kind}, such as {example}"));
    }
    if !Tally::new(endings, records).has_hit_a_stream() {
        violations.push("no fault hit a stream, so the run shows nothing".to_owned());
    }
    violations
}

/// Whether faults have hit a stream and, if requests are split, each of their legs.
pub fn has_shown_enough(endings: &[(Purchase, Ending)], records: &[AuditedRecord], are_split: bool) -> bool {
    let has_hit_legs = !are_split || PARTS.iter().all(|part| Legs::count(records, part).failed > 0);
    has_hit_legs && Tally::new(endings, records).has_hit_a_stream()
}

/// Prints how the legs of split requests ended before any output. A run that spared either leg shows nothing.
pub fn judge_splits(records: &[AuditedRecord]) -> Option<String> {
    let mut was_one_spared = false;
    for part in PARTS {
        let Legs { all, failed, left } = Legs::count(records, part);
        println!("  of {all} {part} legs, {failed} failed and {left} were left before any output");
        was_one_spared |= failed == 0;
    }
    was_one_spared.then(|| "no fault hit one of the two legs, so the run shows nothing".to_owned())
}

const PARTS: [&str; 2] = ["prefill", "decode"];

struct Legs {
    all: usize,
    /// These two ended before any output.
    failed: usize,
    left: usize,
}

impl Legs {
    fn count(records: &[AuditedRecord], part: &str) -> Self {
        let legs = || records.iter().flat_map(|record| &record.tries).filter(|leg| leg.part.as_deref() == Some(part));
        let early = || legs().filter(|leg| leg.first_token_ms.is_none() && leg.end != "completed");
        let left = early().filter(|leg| leg.end == "left").count();
        Self { all: legs().count(), failed: early().count() - left, left }
    }
}

pub struct Tally {
    pub answered: usize,
    hung_up: usize,
    broke: usize,
    failed: usize,
    retried: usize,
    resumed: usize,
}

impl Tally {
    pub fn new(endings: &[(Purchase, Ending)], records: &[AuditedRecord]) -> Self {
        let count = |is_one: fn(&Ending) -> bool| endings.iter().filter(|(_, ending)| is_one(ending)).count();
        Self {
            answered: count(|ending| matches!(ending, Ending::Answered)),
            hung_up: count(|ending| matches!(ending, Ending::HungUp)),
            broke: count(|ending| matches!(ending, Ending::Broke(_))),
            failed: count(|ending| matches!(ending, Ending::Failed(_))),
            retried: records.iter().filter(|record| record.was_retried() && !record.was_resumed()).count(),
            resumed: records.iter().filter(|record| record.was_resumed()).count(),
        }
    }

    fn has_hit_a_stream(&self) -> bool {
        self.broke + self.resumed > 0
    }

    /// Requests whose clients stayed for the answer.
    pub fn wanted(&self) -> usize {
        self.answered + self.broke + self.failed
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { answered, hung_up, broke, failed, retried, resumed } = self;
        write!(f, "{answered} answered, {hung_up} hung up, {broke} broke in mid-stream, {failed} failed otherwise; ")?;
        write!(f, "{retried} were retried and {resumed} resumed")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(request: usize, outcome: &str, output_tokens: u32) -> AuditedRecord {
        let id = format!("id-{request}");
        let request_id = request.to_string();
        let outcome = outcome.to_owned();
        AuditedRecord {
            count: None,
            id,
            tries: Vec::new(),
            request_id,
            tenant: tenant_name(0),
            outcome,
            input_tokens: 130,
            prompt_tokens: Some(150),
            output_tokens,
            attempts: 1,
            estimated: false,
        }
    }

    #[test]
    fn each_kind_of_violation_is_found() {
        type Spoil = fn(&mut Vec<Ending>, &mut Vec<AuditedRecord>);
        let judge = |resume, spoil: Spoil| {
            let mut endings = vec![Ending::Answered, Ending::HungUp, Ending::Broke(String::new())];
            let mut records = vec![record(0, "completed", 5), record(1, "cancelled", 0), record(2, "failed", 2)];
            spoil(&mut endings, &mut records);
            let purchase = Purchase { tenant: 0, prompt: 0, output_tokens: 5 };
            let endings = Vec::from_iter(endings.into_iter().map(|ending| (purchase, ending)));
            judge_requests(&endings, &records, resume, 100).join("\n")
        };
        assert_eq!(judge(false, |_, _| {}), "");
        let either_count: Spoil = |_, records| {
            records[1].estimated = true;
            records[2].estimated = true;
            records[2].input_tokens = 150;
        };
        assert_eq!(judge(false, either_count), "");
        assert!(judge(true, |_, _| {}).starts_with("1 streams that broke and were not resumed"));
        let double_prompts: Spoil = |_, records| {
            for record in records {
                record.input_tokens *= 2;
            }
        };
        let cases: [(Spoil, &str); 12] = [
            (|endings, _| endings[1] = Ending::Failed(String::new()), "1 requests that failed"),
            (|endings, _| endings[2] = Ending::HungUp, "no fault hit a stream"),
            (|_, records| drop(records.remove(1)), "1 requests without a record"),
            (|_, records| records.push(record(1, "cancelled", 0)), "1 records that repeat"),
            (|_, records| records.push(record(3, "completed", 5)), "1 records without a request"),
            (|_, records| records[0].output_tokens = 6, "1 answers that were billed wrongly"),
            (|_, records| records[0].tenant = tenant_name(1), "1 requests that were billed to another"),
            (|_, records| records[1].input_tokens = 131, "1 prompts that were billed wrongly"),
            (|_, records| records[2].input_tokens = 0, "1 prompts that were billed wrongly"),
            (double_prompts, "3 prompts that were"),
            (|_, records| records[1].output_tokens = 6, "1 requests that were billed more output"),
            (|_, records| records[2] = record(2, "completed", 2), "1 broken streams that are not recorded"),
        ];
        for (spoil, violation) in cases {
            assert!(judge(false, spoil).starts_with(violation), "{violation}");
        }
    }
}
