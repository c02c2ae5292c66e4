//! A coding agent's session: the size of each turn, how much of it the last one had, and the pause before it.
//!
//! Files have the format of github.com/callanjfox/kv-cache-tester, which AIPerf calls `weka_trace`.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use serde::Deserialize;

use crate::random;

const MAX_TOKENS: u32 = 2_000_000;
/// Where the public recordings end, and Claude Code has compacted.
pub const LONGEST_PROMPT_TOKENS: u32 = 200_000;

#[derive(Clone, Debug, PartialEq)]
pub struct Recording {
    /// Every prompt starts with these, and all sessions share them.
    pub(super) tool_tokens: u32,
    /// At least one.
    pub(super) turns: Vec<Turn>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Turn {
    /// Since the last answer.
    pub pause: Duration,
    pub prompt_tokens: u32,
    /// The start of the prompt, which the last one had too.
    pub kept_tokens: u32,
    pub output_tokens: u32,
}

#[derive(Deserialize)]
struct File {
    block_size: u32,
    #[serde(default)]
    tool_tokens: u32,
    requests: Vec<Entry>,
}

#[derive(Deserialize)]
struct Entry {
    /// A sub-agent has none, and is left out.
    #[serde(default)]
    hash_ids: Vec<u64>,
    #[serde(default)]
    out: u32,
    think_time: Option<f64>,
}

impl Recording {
    /// Every `.json` file in the folder, in the order of their names.
    pub fn read_folder(folder: &Path) -> Result<Vec<Self>> {
        let entries = fs::read_dir(folder).with_context(|| format!("cannot read the folder {}", folder.display()))?;
        let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        // Archives that were made on a Mac have a hidden file beside each real one.
        let is_hidden = |path: &Path| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        paths.retain(|path| path.extension().is_some_and(|it| it.eq_ignore_ascii_case("json")) && !is_hidden(path));
        paths.sort();
        ensure!(!paths.is_empty(), "{} has no .json file", folder.display());
        let read = |path: &Path| Self::parse(&fs::read_to_string(path)?);
        paths.iter().map(|path| read(path).with_context(|| format!("cannot replay {}", path.display()))).collect()
    }

    pub fn parse(text: &str) -> Result<Self> {
        let file: File = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
        let tokens_of = |blocks: usize| u32::try_from(blocks).unwrap_or(u32::MAX).saturating_mul(file.block_size);
        let mut turns = Vec::new();
        let mut last_blocks: &[u64] = &[];
        for (number, entry) in (1..).zip(&file.requests).filter(|(_, entry)| !entry.hash_ids.is_empty()) {
            let common = std::iter::zip(&entry.hash_ids, last_blocks).take_while(|(new, old)| new == old).count();
            let prompt_tokens = tokens_of(entry.hash_ids.len());
            let is_of_a_size = (1..=MAX_TOKENS).contains(&prompt_tokens) && entry.out <= MAX_TOKENS;
            ensure!(is_of_a_size, "request {number} has no tokens, or over {MAX_TOKENS}");
            let pause = Duration::try_from_secs_f64(entry.think_time.unwrap_or(0.0).max(0.0))
                .with_context(|| format!("request {number} has an impossible think_time"))?;
            turns.push(Turn { pause, prompt_tokens, kept_tokens: tokens_of(common), output_tokens: entry.out.max(1) });
            last_blocks = &entry.hash_ids;
        }
        ensure!(!turns.is_empty(), "it has no request with hash_ids");
        Ok(Self { tool_tokens: file.tool_tokens, turns })
    }

    /// A session like the recorded ones of Claude Code, whose quartiles the distributions are fitted to.
    pub fn synthetic(seed: u64) -> Self {
        const TOOL_TOKENS: u32 = 12_500;
        const COMPACTED_AT: u32 = 160_000;
        let rng = &mut Rng::with_seed(random::scramble(seed));
        let mut draw = |mean: f64, sigma: f64| mean * random::log_normal(rng, sigma).min(20.0);
        let mut turns = Vec::new();
        let mut kept_tokens = 0;
        for _ in 0..draw(80.0, 0.8).ceil() as usize {
            if kept_tokens > COMPACTED_AT {
                kept_tokens = TOOL_TOKENS;
            }
            let is_start = kept_tokens <= TOOL_TOKENS;
            let added = if is_start { draw(27_000.0, 1.0).min(120_000.0) } else { draw(1_500.0, 1.3) };
            let prompt_tokens = kept_tokens.max(TOOL_TOKENS) + added.ceil() as u32;
            let pause = Duration::from_secs_f64(3.5 + draw(50.0, 2.0));
            turns.push(Turn { pause, prompt_tokens, kept_tokens, output_tokens: draw(380.0, 1.0).ceil() as u32 });
            kept_tokens = prompt_tokens;
        }
        Self { tool_tokens: TOOL_TOKENS, turns }
    }

    /// A request that shares nothing, and has no next turn.
    pub fn of_one_turn(prompt_tokens: u32, output_tokens: u32) -> Self {
        let turn = Turn { pause: Duration::ZERO, prompt_tokens, kept_tokens: 0, output_tokens: output_tokens.max(1) };
        Self { tool_tokens: 0, turns: vec![turn] }
    }

    /// With every prompt this share of its size, for a model with a short context.
    pub fn shrink(&mut self, share: f64) {
        let shrunk = |tokens: u32| (f64::from(tokens) * share).ceil() as u32;
        self.tool_tokens = shrunk(self.tool_tokens);
        for turn in &mut self.turns {
            turn.prompt_tokens = shrunk(turn.prompt_tokens);
            turn.kept_tokens = shrunk(turn.kept_tokens);
        }
    }

    pub fn set_output_tokens(&mut self, tokens: u32) {
        for turn in &mut self.turns {
            turn.output_tokens = tokens;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = r#"{"block_size": 64, "tool_tokens": 64, "requests": [
        {"in": 200, "out": 9, "hash_ids": [1, 2, 3], "think_time": 0.0},
        {"type": "subagent", "requests": []},
        {"in": 300, "out": 0, "hash_ids": [1, 2, 4, 5], "think_time": 1.5}]}"#;

    #[test]
    fn a_turn_keeps_the_blocks_that_the_last_one_had_however_the_file_was_saved() {
        let turns = Recording::parse(FILE).unwrap().turns;
        let second =
            Turn { pause: Duration::from_millis(1_500), prompt_tokens: 256, kept_tokens: 128, output_tokens: 1 };
        assert_eq!(turns[1..], [second]);
        assert_eq!(Recording::parse(&format!("\u{feff}{}\r\n", FILE.replace('\n', "\r\n"))).unwrap().turns, turns);
    }

    #[test]
    fn a_bad_file_is_refused_with_its_cause() {
        for (text, cause) in [
            (FILE.replace("\"block_size\": 64,", ""), "missing field `block_size`"),
            (FILE.replace("1.5", "1e300"), "request 3 has an impossible think_time"),
            (FILE.replace("\"block_size\": 64", "\"block_size\": 4000000000"), "request 1 has no tokens, or over"),
            (FILE.replace("hash_ids", "ids"), "no request with hash_ids"),
        ] {
            let error = Recording::parse(&text).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    /// The figures are the medians of 243 recorded sessions.
    #[test]
    fn synthetic_sessions_are_like_the_recorded_ones() {
        let turns = Vec::from_iter((0..300).flat_map(|seed| Recording::synthetic(seed).turns));
        let assert_median = |recorded: f64, figure: fn(&Turn) -> f64| {
            let mut figures = Vec::from_iter(turns.iter().map(figure));
            figures.sort_by(f64::total_cmp);
            let median = figures[figures.len() / 2];
            assert!((0.85..1.15).contains(&(median / recorded)), "{median} against {recorded}");
        };
        assert_median(92_700.0, |turn| turn.prompt_tokens.into());
        assert_median(640.0, |turn| (turn.prompt_tokens - turn.kept_tokens).into());
        assert_median(212.0, |turn| turn.output_tokens.into());
        assert_median(10.0, |turn| turn.pause.as_secs_f64());
    }
}
