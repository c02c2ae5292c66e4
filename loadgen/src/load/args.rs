//! The flags of `expediter loadgen`, and the plan that they describe.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::{ValueEnum, value_parser};

use super::{ApiKey, Goals, Plan, Target};
use crate::workload::{
    Agents, Arrivals, LONGEST_PROMPT_TOKENS, Mix, Prose, Recording, Size, Source, TokenCounter, Trace, Workload,
};
use host::cpus;

const MAX_FILE_BYTES: u64 = 256 << 20;
const MAX_TOKENS: i64 = 1_000_000;
pub(super) const MAX_RATE: f64 = 1e6;
const MAX_DURATION: Duration = Duration::from_secs(7 * 24 * 3_600);
const MAX_AGENTS: i64 = 10_000;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);
/// Claude Code's.
const AGENTS_TIMEOUT: Duration = Duration::from_secs(600);
const DEFAULT_RATE: f64 = 10.0;
const DEFAULT_TENANTS: u32 = 50;
const DEFAULT_WORKERS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Kind {
    /// 600 system prompts, some popular, with unique questions; one in 200 is very long
    Shared,
    /// The same, with half of the traffic on one system prompt
    Hot,
    /// Conversations of four turns on average, ten seconds apart
    Chat,
    /// Coding agents at a fixed rate: histories that grow from 14,000 tokens, with pauses for tools
    Agent,
    /// Tenants with their own system prompts: one for each of --api-keys, or 50
    Tenants,
    /// LoRA adapters of skewed popularity, with their own system prompts
    Adapters,
    /// Requests of one size: 1,800 tokens in and 300 out
    Fixed,
    /// 30,000 tokens with 20 tools, of which only the last 300 are new
    AgentTurn,
}

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The server, with or without /v1. Several take requests in turn
    #[arg(required = true, value_name = "URL")]
    urls: Vec<String>,
    /// The model to ask for [default: the first that the server lists]
    #[arg(long)]
    model: Option<String>,
    /// Sent as a bearer token
    #[arg(long, env = "OPENAI_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,
    /// A file with one tenant's key on each line, used instead of --api-key. Only the tenants workload
    /// and --agents use more than the first
    #[arg(long, value_name = "FILE")]
    api_keys: Option<PathBuf>,

    /// The traffic to send
    #[arg(long, value_enum, default_value = "shared")]
    workload: Kind,
    /// Replay a Mooncake (JSON lines) or Azure (CSV) trace instead
    #[arg(long, value_name = "FILE", conflicts_with_all = ["workload", "prompt_tokens", "output_tokens", "flood", "adapters"])]
    trace: Option<PathBuf>,
    /// Run this many coding agents instead. Each waits for its answer, pauses, and sends its next turn
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_AGENTS))]
    #[arg(conflicts_with_all = ["workload", "trace", "rate", "sweep", "prompt_tokens", "flood", "adapters"])]
    agents: Option<u32>,
    /// With --agents: a folder of recorded sessions, one JSON file each [default: made-up ones like Claude Code's]
    #[arg(long, value_name = "FOLDER", requires = "agents")]
    sessions: Option<PathBuf>,
    /// With --agents: cut longer pauses to this [default: 1m]
    #[arg(long, value_parser = parse_duration, value_name = "DURATION", requires = "agents")]
    max_pause: Option<Duration>,
    /// Requests a second [default: 10, or a trace's recorded times]
    #[arg(long, value_parser = parse_rate)]
    rate: Option<f64>,
    /// Space requests evenly, not as Poisson arrivals
    #[arg(long, requires = "rate")]
    even: bool,
    /// How long to send for
    #[arg(long, default_value = "30s", value_parser = parse_duration)]
    duration: Duration,
    /// Untimed load before that
    #[arg(long, default_value = "0s", value_parser = parse_duration, value_name = "DURATION")]
    warm_up: Duration,
    /// Give every first prompt this size, five sixths of it a system prompt
    #[arg(long, value_parser = value_parser!(u32).range(1..=MAX_TOKENS), value_name = "N")]
    prompt_tokens: Option<u32>,
    /// Give every answer this size
    #[arg(long, value_parser = value_parser!(u32).range(1..=MAX_TOKENS), value_name = "N")]
    output_tokens: Option<u32>,
    /// Cut prompts to this size [default: 36000, or --prompt-tokens if that is more]. Agents' sessions shrink
    /// in proportion instead, from 200000
    #[arg(long, value_parser = value_parser!(u32).range(1..=MAX_TOKENS), value_name = "N")]
    max_prompt_tokens: Option<u32>,
    /// With the tenants workload: the first tenant sends this many times as much as each other
    #[arg(long, value_parser = parse_rate, value_name = "TIMES")]
    flood: Option<f64>,
    /// With the adapters workload: their names, most popular first [default: those that the server lists]
    #[arg(long, value_delimiter = ',', value_name = "NAMES")]
    adapters: Vec<String>,
    /// Leave out vLLM's `ignore_eos`, for servers that refuse it. Answers may then end early
    #[arg(long)]
    allow_eos: bool,
    /// Ask for whole answers. Each is in time if it comes within --ttft, and --tpot for each token
    #[arg(long)]
    unstreamed: bool,
    /// Repeat an earlier run's requests [default: random]
    #[arg(long)]
    seed: Option<u64>,

    /// The first-token time that counts as in time; it grows in proportion past 4,000 prompt tokens
    #[arg(long, default_value = "400ms", value_parser = parse_duration, value_name = "DURATION")]
    ttft: Duration,
    /// The time per output token that counts as in time
    #[arg(long, default_value = "50ms", value_parser = parse_duration, value_name = "DURATION")]
    tpot: Duration,
    /// Run again and again, starting from --rate, to find the highest rate that meets --in-time
    #[arg(long)]
    pub(super) sweep: bool,
    /// The share of requests that must be within --ttft and --tpot
    #[arg(long, default_value = "99", value_parser = parse_percent, value_name = "PERCENT")]
    in_time: f64,
    /// Give up on a request after this long [default: 2m, or 10m with --agents]
    #[arg(long, value_parser = parse_duration, value_name = "DURATION")]
    timeout: Option<Duration>,
    /// The most requests in flight
    #[arg(long, default_value_t = 10_000, value_parser = value_parser!(u32).range(1..), value_name = "N")]
    max_connections: u32,
    /// The CPUs to send from, such as 4-7 [default: the last four]
    // The full path keeps clap from taking this for a flag that repeats.
    #[arg(long, value_parser = cpus::parse, value_name = "LIST")]
    cpus: Option<std::vec::Vec<usize>>,
    /// Print the report as JSON
    #[arg(long)]
    pub(super) json: bool,
    /// Also write the report, with plots, as one HTML file
    #[arg(long, value_name = "FILE")]
    pub(super) html: Option<PathBuf>,
}

impl Args {
    /// Reads the files, finds the servers and asks them for what the flags leave open.
    pub fn plan(&self, counter: Option<TokenCounter>) -> anyhow::Result<Plan> {
        ensure!(!self.duration.is_zero(), "--duration must be more than zero");
        ensure!(self.flood.is_none() || self.workload == Kind::Tenants, "--flood needs --workload tenants");
        ensure!(self.adapters.is_empty() || self.workload == Kind::Adapters, "--adapters needs --workload adapters");
        let keys = self.keys()?;
        let trace = self.trace.as_deref().map(read_trace).transpose()?;
        let seed = self.seed.unwrap_or_else(|| fastrand::u32(..).into());
        let agents = self.agents(seed)?;
        let targets = self.urls.iter().map(|url| Target::find(url)).collect::<Result<Vec<_>, _>>()?;
        let (model, adapters) = self.models(&targets[0], keys.first())?;

        let rate = self.rate.or(trace.is_none().then_some(DEFAULT_RATE));
        let longest = Workload::MAX_PROMPT_TOKENS.max(self.prompt_tokens.unwrap_or(0));
        let workload = Workload {
            source: trace.unwrap_or_else(|| Source::Mix(self.mix(keys.len(), adapters.len()))),
            arrivals: rate.map(if self.even { Arrivals::Even } else { Arrivals::Poisson }),
            seed,
            max_prompt_tokens: self.max_prompt_tokens.unwrap_or(longest),
        };
        let allowed = cpus::allowed();
        Ok(Plan {
            adapters,
            keys,
            ignore_eos: !self.allow_eos,
            is_streamed: !self.unstreamed,
            warm_up: self.warm_up,
            timeout: self.timeout.unwrap_or(if agents.is_some() { AGENTS_TIMEOUT } else { DEFAULT_TIMEOUT }),
            agents,
            cpus: self
                .cpus
                .clone()
                .unwrap_or_else(|| allowed[allowed.len().saturating_sub(DEFAULT_WORKERS)..].to_vec()),
            max_connections: self.max_connections as usize,
            goals: Goals { ttft: self.ttft, tpot: self.tpot },
            in_time_percent: self.in_time,
            workload_name: self.workload_name(),
            keeps_plots: self.html.is_some(),
            ..Plan::new(targets, model, workload, Arc::new(Prose::new(counter)), self.duration)
        })
    }

    fn workload_name(&self) -> String {
        let mut name = match (self.agents, &self.trace) {
            (Some(count), _) => format!("{count} agents"),
            (None, Some(path)) => format!("the trace {}", path.file_name().unwrap_or_default().display()),
            (None, None) => self.workload.to_possible_value().unwrap_or_default().get_name().to_owned(),
        };
        if let Some(tokens) = self.prompt_tokens {
            name += &format!(", prompts of {tokens} tokens");
        }
        if let Some(tokens) = self.output_tokens {
            name += &format!(", answers of {tokens} tokens");
        }
        if self.unstreamed {
            name += ", unstreamed";
        }
        name
    }

    fn agents(&self, seed: u64) -> anyhow::Result<Option<Agents>> {
        let Some(count) = self.agents else { return Ok(None) };
        let mut recordings = match &self.sessions {
            Some(folder) => Recording::read_folder(folder)?,
            None => Agents::synthetic_recordings(),
        };
        for recording in &mut recordings {
            if let Some(longest) = self.max_prompt_tokens {
                recording.shrink((f64::from(longest) / f64::from(LONGEST_PROMPT_TOKENS)).min(1.0));
            }
            if let Some(tokens) = self.output_tokens {
                recording.set_output_tokens(tokens);
            }
        }
        let max_pause = self.max_pause.unwrap_or(Agents::USUAL_MAX_PAUSE);
        Ok(Some(Agents { recordings: recordings.into(), count, max_pause, seed }))
    }

    /// How a run with this many keys differs from what its flags suggest.
    pub(super) fn warning(&self, keys: usize) -> Option<&'static str> {
        match (self.workload == Kind::Tenants, keys > 1) {
            (false, true) if self.agents.is_none() => {
                Some("only the first of --api-keys is sent; --workload tenants sends them all")
            }
            (true, false) => Some("the server will see one tenant; give --api-keys a key for each"),
            _ => None,
        }
    }

    fn keys(&self) -> anyhow::Result<Vec<ApiKey>> {
        let Some(path) = &self.api_keys else {
            return self.api_key.iter().filter(|key| !key.trim().is_empty()).map(|key| ApiKey::new(key)).collect();
        };
        let text = read_text(path)?;
        let lines = text.trim_start_matches('\u{feff}').lines().filter(|line| !line.trim().is_empty());
        let keys = lines.map(ApiKey::new).collect::<Result<Vec<_>, _>>()?;
        ensure!(!keys.is_empty(), "{} has no keys", path.display());
        Ok(keys)
    }

    /// The model and the adapters to ask for.
    fn models(&self, target: &Target, key: Option<&ApiKey>) -> anyhow::Result<(String, Vec<String>)> {
        let find_adapters = self.workload == Kind::Adapters && self.adapters.is_empty();
        if let (Some(model), false) = (&self.model, find_adapters) {
            return Ok((model.clone(), self.adapters.clone()));
        }
        let listed = target.models(key).context("cannot learn what the server serves")?;
        let first = listed.iter().find(|model| model.parent.is_none()).map(|model| &model.id);
        let model = self.model.as_ref().or(first).context("the server lists no model; name one with --model")?;
        if !find_adapters {
            return Ok((model.clone(), self.adapters.clone()));
        }
        let of_model = |parent: &String| self.model.as_ref().is_none_or(|model| model == parent);
        let adapters: Vec<_> =
            listed.iter().filter(|m| m.parent.as_ref().is_some_and(of_model)).map(|m| m.id.clone()).collect();
        ensure!(!adapters.is_empty(), "the server lists no adapters; name them with --adapters");
        Ok((model.clone(), adapters))
    }

    fn mix(&self, keys: usize, adapters: usize) -> Mix {
        let tenants = if self.api_keys.is_some() { keys as u32 } else { DEFAULT_TENANTS };
        let mut mix = match self.workload {
            Kind::Shared => Mix::shared(),
            Kind::Hot => Mix::hot(),
            Kind::Chat => Mix::chat(),
            Kind::Agent => Mix::agent(),
            Kind::Tenants => Mix::tenants(tenants, self.flood.unwrap_or(1.0)),
            Kind::Adapters => Mix::adapters(adapters as u32),
            Kind::Fixed => Mix::fixed(1_800, 300),
            Kind::AgentTurn => Mix::agent_turn(),
        };
        if let Some(tokens) = self.prompt_tokens {
            let Mix { system_tokens, question, large_share, .. } = Mix::fixed(tokens, 1);
            mix = Mix { system_tokens, question, large_share, ..mix };
        }
        if let Some(limit) = self.max_prompt_tokens {
            // Prompts lose their end, and one that is all system prompt would always hit the cache.
            mix.system_tokens = mix.system_tokens.min(Mix::fixed(limit, 1).system_tokens);
        }
        Mix { output: self.output_tokens.map_or(mix.output, Size::Exactly), ..mix }
    }
}

/// Reads a flag's positive number, of at most a million.
pub fn parse_rate(text: &str) -> Result<f64, String> {
    let rate = text.parse().ok().filter(|&rate| rate > 0.0 && rate <= MAX_RATE);
    rate.ok_or_else(|| format!("expected a number above 0 and up to {MAX_RATE}"))
}

fn parse_percent(text: &str) -> Result<f64, &'static str> {
    let percent = text.trim_end_matches('%').parse().ok().filter(|percent| (1.0..=100.0).contains(percent));
    percent.ok_or("expected a percentage from 1 to 100, such as 99.9")
}

/// Reads a flag's duration, of at most a week.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    if duration <= MAX_DURATION { Ok(duration) } else { Err("expected at most a week".to_owned()) }
}

fn read_trace(path: &Path) -> anyhow::Result<Source> {
    let trace = Trace::parse(&read_text(path)?).with_context(|| format!("cannot replay {}", path.display()))?;
    Ok(Source::Trace(Arc::new(trace)))
}

fn read_text(path: &Path) -> anyhow::Result<String> {
    let mut text = String::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(text.len() as u64 <= MAX_FILE_BYTES, "{} is over {} MiB", path.display(), MAX_FILE_BYTES >> 20);
    Ok(text)
}
