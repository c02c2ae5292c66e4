//! What a real agent's turn costs, among hundreds of sessions.
//!
//! A recording has each turn's size and the ids of its blocks, but no text. So each run of new blocks becomes a call
//! and its result, or an answer and a question, as Claude Code writes them on the Messages API.

use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use loadgen::workload::{Prose, Role, Segment};
use serde::Deserialize;

use super::arena::{self, Arena, REPLICAS, SHORT_ANSWER_TOKENS};
use super::contender::{Contender, Proxy};
use super::finding::{Bound, Finding};
use super::requests::agents_config;
use super::{EXPEDITER, NGINX};
use crate::rig::{self, Connection, MODEL};

const SESSIONS: usize = 400;
const BLOCK_TOKENS: u32 = 64;
/// History that is new all at once, as after a compaction, is cut into exchanges of this many blocks.
const EXCHANGE_BLOCKS: usize = 32;
const TOOL_TOKENS: u32 = 600;
const SCHEMA: &str = concat!(
    r#"{"type":"object","properties":{"path":{"type":"string","description":"The file to work on"},"#,
    r#""limit":{"type":"integer","minimum":1},"mode":{"type":"string","enum":["read","write"]}},"required":["path"]}"#
);

#[derive(Deserialize)]
struct Recording {
    tool_tokens: u32,
    system_tokens: u32,
    requests: Vec<Turn>,
}

#[derive(Deserialize)]
struct Turn {
    /// Empty for a sub-agent.
    #[serde(default)]
    hash_ids: Vec<u64>,
    #[serde(default)]
    input_types: Vec<String>,
}

/// One replay of a recording.
struct Session<'a> {
    recording: &'a Recording,
    number: u64,
    next_turn: usize,
    /// The last turn's blocks after the tools and the system prompt.
    blocks: &'a [u64],
    exchanges: Vec<Exchange>,
}

/// A message of the model's, and the one after it.
struct Exchange {
    blocks: std::ops::Range<usize>,
    content: u64,
    is_call: bool,
}

struct Round {
    micros: f64,
    tokens: f64,
    new_tokens: f64,
}

pub fn run(arena: &Arena) -> Result<Vec<Finding>> {
    let Some(folder) = &arena.args.sessions else { return Ok(Vec::new()) };
    let recordings = read(folder)?;
    let flags = ["--fixed-pace", "0us", "--kv-tokens", "2000000", "--max-model-len", "524288", "--pad-metrics"];
    let replicas = arena.rig.replicas(REPLICAS, &flags)?;
    let proxies = arena.line_up(&agents_config(arena, &replicas), &[Contender::Nginx], &replicas)?;
    let rounds = arena.args.rounds.get();
    let mut sides = Vec::new();
    for proxy in &proxies {
        let mut sessions = begin(&recordings, rounds)?;
        play_round(proxy, &mut sessions, &arena.rig.prose)?;
        sides.push((proxy, std::cell::RefCell::new(sessions)));
    }
    let runs =
        arena.rounds(&sides, |(proxy, sessions)| play_round(proxy, &mut sessions.borrow_mut(), &arena.rig.prose))?;
    let mut finding = Finding::new(format!("Recorded agents, {SESSIONS} sessions"), arena::names(&proxies));
    let cpu = finding.figure("CPU per turn, µs", &runs, |round| round.micros);
    finding.figure("Tokens a turn", &runs, |round| round.tokens);
    finding.figure("Of which new", &runs, |round| round.new_tokens);
    finding.target("CPU per turn, × nginx's", cpu.ratio(EXPEDITER, NGINX), Bound::AtMost(2.5));
    Ok(vec![finding])
}

fn read(folder: &Path) -> Result<Vec<Recording>> {
    let entries = fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?;
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "json"));
    paths.sort();
    let mut recordings = Vec::new();
    for path in paths {
        let parsed = serde_json::from_slice(&fs::read(&path)?);
        let mut recording: Recording = parsed.with_context(|| format!("{} is no recorded session", path.display()))?;
        recording.requests.retain(|turn| !turn.hash_ids.is_empty());
        recordings.push(recording);
    }
    Ok(recordings)
}

/// Each session is somewhere in its course, with a turn left for each round and one to warm up.
fn begin(recordings: &[Recording], rounds: usize) -> Result<Vec<Session<'_>>> {
    let long_enough = recordings.iter().filter(|recording| recording.requests.len() > rounds);
    let mut random = fastrand::Rng::with_seed(1);
    let mut sessions = Vec::new();
    for (number, recording) in (0..).zip(long_enough.cycle().take(SESSIONS)) {
        let mut session = Session { recording, number, next_turn: 0, blocks: &[], exchanges: Vec::new() };
        for _ in 0..random.usize(..recording.requests.len() - rounds) {
            session.advance();
        }
        sessions.push(session);
    }
    ensure!(!sessions.is_empty(), "no recorded session has more than {rounds} turns");
    Ok(sessions)
}

/// One turn of each session, one after another.
fn play_round(proxy: &Proxy, sessions: &mut [Session], prose: &Prose) -> Result<Round> {
    let mut connection = Connection::open(rig::address(&proxy.url), Duration::from_secs(20))?;
    let mut blocks = 0;
    let mut new_blocks = 0;
    let before = proxy.process().cpu_time()?;
    for session in &mut *sessions {
        new_blocks += session.advance();
        blocks += session.recording.requests[session.next_turn - 1].hash_ids.len();
        let request = rig::chat_request(0, "", &session.body(prose)).replacen("chat/completions", "messages", 1);
        connection.send(request.as_bytes())?;
        let status = connection.read_head()?;
        while let Some(piece) = connection.read_piece()? {
            ensure!(status == 200, "{} answered {status}: {}", proxy.name, String::from_utf8_lossy(&piece));
        }
    }
    let cpu = proxy.process().cpu_time()? - before;
    proxy.check()?;
    let each = |total: f64| total / sessions.len() as f64;
    let tokens = |blocks: usize| each(blocks as f64 * f64::from(BLOCK_TOKENS));
    Ok(Round { micros: each(cpu.as_secs_f64() * 1e6), tokens: tokens(blocks), new_tokens: tokens(new_blocks) })
}

impl Session<'_> {
    /// Goes on to the next turn, and gives how many of its blocks are in messages that are new.
    fn advance(&mut self) -> usize {
        let Recording { tool_tokens, system_tokens, requests } = self.recording;
        let turn = &requests[self.next_turn];
        self.next_turn += 1;
        let preamble = ((tool_tokens + system_tokens) / BLOCK_TOKENS) as usize;
        let blocks = &turn.hash_ids[preamble.min(turn.hash_ids.len() - 1)..];
        let common = std::iter::zip(blocks, self.blocks).take_while(|(new, old)| new == old).count();
        self.blocks = blocks;
        // A turn's last block may be a partial one, which the next turn fills.
        self.exchanges.retain(|exchange| exchange.blocks.end <= (common + 1).min(blocks.len()));
        let kept = self.exchanges.last().map_or(0, |exchange| exchange.blocks.end);
        let has_text = turn.input_types.iter().any(|kind| kind == "text");
        for start in (kept..blocks.len()).step_by(EXCHANGE_BLOCKS) {
            let end = (start + EXCHANGE_BLOCKS).min(blocks.len());
            let is_question = has_text && end == blocks.len();
            let content = (self.number << 40) | (blocks[start] << 1);
            self.exchanges.push(Exchange { blocks: start..end, content, is_call: !is_question });
        }
        blocks.len() - kept
    }

    fn body(&self, prose: &Prose) -> String {
        let text = |content: u64, tokens: u32| {
            let mut text = String::new();
            prose.write(&[Segment { role: Role::User, content, tokens }], &mut text);
            text
        };
        let shared = |number: u32| u64::MAX - u64::from(number);
        let tool = |number| {
            let description = text(shared(1 + number), TOOL_TOKENS - 50);
            format!(r#"{{"name":"tool_{number}","description":"{description}","input_schema":{SCHEMA}}}"#)
        };
        let tools = Vec::from_iter((0..self.recording.tool_tokens / TOOL_TOKENS).map(tool)).join(",");
        let system = text(shared(0), self.recording.system_tokens.max(1));
        let mut json = format!(
            r#"{{"model":"{MODEL}","max_tokens":{SHORT_ANSWER_TOKENS},"stream":true,"tools":[{tools}],
            "system":[{{"type":"text","text":"{system}"}}],"messages":[{{"role":"user","content":"Task {}"}}"#,
            self.number
        );
        for (index, Exchange { blocks, content, is_call }) in self.exchanges.iter().enumerate() {
            let tokens = blocks.len() as u32 * BLOCK_TOKENS;
            let said = text(*content, tokens / 5);
            let heard = text(content | 1, tokens - tokens / 5);
            let is_last = index + 1 == self.exchanges.len();
            let mark = if is_last { r#","cache_control":{"type":"ephemeral"}"# } else { "" };
            // Writing to a string cannot fail.
            let _ = if *is_call {
                write!(
                    json,
                    r#",{{"role":"assistant","content":[{{"type":"tool_use","id":"toolu_{content}","name":"tool_0","input":{{"path":"{said}"}}}}]}},
                    {{"role":"user","content":[{{"type":"tool_result","tool_use_id":"toolu_{content}","content":"{heard}"{mark}}}]}}"#
                )
            } else {
                write!(
                    json,
                    r#",{{"role":"assistant","content":[{{"type":"text","text":"{said}"}}]}},
                    {{"role":"user","content":[{{"type":"text","text":"{heard}"{mark}}}]}}"#
                )
            };
        }
        json + "]}"
    }
}
