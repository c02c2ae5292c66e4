//! A pool's `replicas_file`: a URL on each line, then any of a replica's keys as `key=value`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::files::read_text;
use super::mistakes::from_json;
use super::pools::ReplicaConfig;

/// Far more than a pool has, so that a wrong file is no flood of probes.
const MAX_REPLICAS: usize = 10_000;

pub fn read(file: &Path) -> Result<Vec<ReplicaConfig>> {
    parse(&read_text(file)?).with_context(|| file.display().to_string())
}

/// Of two lines with one URL, the later counts.
pub fn parse(text: &str) -> Result<Vec<ReplicaConfig>> {
    let mut replicas = BTreeMap::new();
    for (number, line) in (1..).zip(text.lines()) {
        if let Some(replica) = parse_line(line).with_context(|| format!("line {number}"))? {
            replicas.insert(replica.url.clone(), replica);
        }
        ensure!(replicas.len() <= MAX_REPLICAS, "it lists more than {MAX_REPLICAS} replicas");
    }
    Ok(replicas.into_values().collect())
}

fn parse_line(line: &str) -> Result<Option<ReplicaConfig>> {
    // Spaces round an equals sign do not end a word.
    let line = line.split('=').map(str::trim).collect::<Vec<_>>().join("=");
    let words = line.split(|letter: char| letter.is_whitespace() || letter == ',').filter(|word| !word.is_empty());
    let mut words = words.take_while(|word| !word.starts_with('#'));
    let unquoted = |word: &str| word.trim_matches(['"', '\'']).to_owned();
    let Some(url) = words.next() else { return Ok(None) };
    let mut table = json!({"url": unquoted(url)});
    for word in words {
        let (key, value) = word.split_once('=').context("after the URL, write settings as in zone=b role=prefill")?;
        let key = key.to_lowercase();
        let value = unquoted(value);
        table[&key] = match key.as_str() {
            "zone" => value.into(),
            _ => serde_json::from_str(&value).unwrap_or_else(|_| Value::from(value.to_lowercase())),
        };
    }
    Ok(Some(from_json(&table)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_as_people_type_it_reads_like_a_clean_one() {
        let clean = parse("http://a:1 zone=1 role=prefill\nhttp://b:1 kv_tokens=9").unwrap();
        let typed =
            "# GPUs\n\n  \"b:1/v1\",\tkv_tokens = 9 # old\nhttp://a:1\nHTTP://A:1/ zone='1', Role=Prefill\u{a0}";
        assert_eq!(clean.len(), 2);
        assert_eq!(parse(typed).unwrap(), clean);
    }

    #[test]
    fn a_mistake_names_its_line_and_its_cause() {
        for (line, cause) in [
            ("a:1 rol=prefill", "did you mean `role`"),
            ("a:1 role=prefil", "did you mean `prefill`"),
            ("a:1 b:1", "after the URL"),
            ("ftp://a", "http://"),
        ] {
            let error = format!("{:#}", parse(&format!("c:1\n{line}")).unwrap_err());
            assert!(error.starts_with("line 2: ") && error.contains(cause), "{error}");
        }
    }
}
