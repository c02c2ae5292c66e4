//! Checks every line of an input file, and puts lines that share a prefix side by side.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::{self, BufReader, Read};

use shard::api::error::{clip, quote};
use shard::wire::digest::sha256;

use super::lines::{Lines, Position};
use super::prefix::PrefixKey;
use super::request::Request;
use crate::batches::batch::Flaw;

/// Checking stops at so many.
const MAX_FLAWS: usize = 100;
const READ_BYTES: usize = 256 << 10;

pub struct Rules {
    pub endpoint: String,
    pub max_lines: usize,
    pub max_line_bytes: usize,
}

pub struct Plan {
    pub model: Option<String>,
    pub lines: Vec<Position>,
}

struct Checker<'a> {
    rules: &'a Rules,
    /// The line that has each `custom_id`, by its digest.
    ids: HashMap<[u8; 32], u64>,
    first: Option<FirstLine>,
}

struct FirstLine {
    number: u64,
    model: Option<String>,
}

pub fn make(file: impl Read, rules: &Rules) -> io::Result<Result<Plan, Vec<Flaw>>> {
    let mut lines = Lines::new(BufReader::with_capacity(READ_BYTES, file), rules.max_line_bytes);
    let mut checker = Checker { rules, ids: HashMap::new(), first: None };
    let mut keyed = Vec::new();
    let mut flaws = Vec::new();
    while flaws.len() < MAX_FLAWS
        && let Some((position, text)) = lines.next_line()?
    {
        let line = Some(position.number);
        if keyed.len() + flaws.len() == rules.max_lines {
            let message = format!("The file has more requests than max_lines, {}.", rules.max_lines);
            flaws.push(Flaw { line, ..Flaw::new("too_many_tasks", message) });
            break;
        }
        match checker.check(position, text) {
            Ok(key) => keyed.push((key, position)),
            Err(flaw) => flaws.push(Flaw { line, ..flaw }),
        }
    }
    if !flaws.is_empty() {
        return Ok(Err(flaws));
    }
    let Some(first) = checker.first else {
        return Ok(Err(vec![Flaw::new("empty_file", "The file holds no request.")]));
    };
    keyed.sort_unstable_by_key(|(key, position)| (*key, position.number));
    let lines = keyed.iter().map(|(_, position)| *position).collect();
    Ok(Ok(Plan { model: first.model.as_deref().map(clip).map(str::to_owned), lines }))
}

impl Checker<'_> {
    fn check(&mut self, position: Position, text: &[u8]) -> Result<PrefixKey, Flaw> {
        let Rules { endpoint, max_line_bytes, .. } = self.rules;
        if position.length > *max_line_bytes {
            return Err(Flaw::new("line_too_long", format!("The line is over max_body, {max_line_bytes} bytes.")));
        }
        let request = Request::parse(text)?;
        if request.url != *endpoint {
            let message = format!("The `url` is {}, but the batch's endpoint is `{endpoint}`.", quote(&request.url));
            return Err(Flaw::new("invalid_url", message).with_param("url"));
        }
        self.check_id(&request.custom_id, position.number)?;
        self.check_model(request.model()?, position.number)?;
        Ok(PrefixKey::of(&request))
    }

    fn check_id(&mut self, custom_id: &str, number: u64) -> Result<(), Flaw> {
        match self.ids.entry(sha256(custom_id.as_bytes())) {
            Entry::Vacant(entry) => {
                entry.insert(number);
                Ok(())
            }
            Entry::Occupied(entry) => {
                let message = format!("The `custom_id` {} is also that of line {}.", quote(custom_id), entry.get());
                Err(Flaw::new("duplicate_custom_id", message).with_param("custom_id"))
            }
        }
    }

    /// As at OpenAI, a batch has one model. A refusal of one line then speaks for all.
    fn check_model(&mut self, model: Option<String>, number: u64) -> Result<(), Flaw> {
        let first = self.first.get_or_insert_with(|| FirstLine { number, model: model.clone() });
        if first.model == model {
            return Ok(());
        }
        let message = format!("The model is not that of line {}. A batch has one model.", first.number);
        Err(Flaw::new("mismatched_model", message).with_param("body.model"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn plan(lines: &[String]) -> Result<Plan, Vec<Flaw>> {
        let rules = Rules { endpoint: "/u".into(), max_lines: 200, max_line_bytes: 20_000 };
        make(lines.join("\n").as_bytes(), &rules).unwrap()
    }

    fn line(id: usize, prompt: &str) -> String {
        json!({"custom_id": id.to_string(), "method": "POST", "url": "/u", "body": {"prompt": prompt}}).to_string()
    }

    #[test]
    fn lines_are_grouped_by_their_system_prompt_and_then_by_their_document() {
        let prompt = |index: usize| {
            let system = (index % 3).to_string().repeat(5000);
            let document = (index % 2).to_string().repeat(2000);
            format!("{system}{document}{}", format!("{index} ").repeat(500))
        };
        let planned = plan(&Vec::from_iter((0..60).map(|index| line(index, &prompt(index))))).ok().unwrap();
        let groups = |kinds: u64| planned.lines.chunk_by(|a, b| a.number % kinds == b.number % kinds).count();
        assert_eq!((planned.lines.len(), groups(3), groups(6)), (60, 3, 6));
    }

    #[test]
    fn checking_stops_at_its_limits() {
        let codes = |lines: &[String]| Vec::from_iter(plan(lines).err().unwrap().into_iter().map(|flaw| flaw.code));
        assert_eq!(codes(&vec!["x".to_owned(); 150]).len(), MAX_FLAWS);
        assert_eq!(codes(&Vec::from_iter((0..300).map(|id| line(id, "")))), ["too_many_tasks"]);
        assert_eq!(codes(&[line(0, &"a".repeat(20_000))]), ["line_too_long"]);
        assert_eq!(codes(&[" ".to_owned()]), ["empty_file"]);
        assert!(plan(&Vec::from_iter((0..200).map(|id| line(id, "")))).is_ok());
    }
}
