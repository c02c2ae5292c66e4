//! Our readings of other routers' published rules. None of them holds a request back.
//!
//! Where a reading had a choice it favours the rule: every one gets Expediter's prefix map, which
//! models eviction, exact token counts, and a ledger that is never stale.

use std::collections::hash_map::Entry;
use std::time::Duration;

use ahash::AHashMap;
use loadgen::engine::{self, Server, Stats};
use scheduler::Time;
use scheduler::blocks::{BLOCK_TOKENS, BlockHash};
use scheduler::demand::Prompt;
use scheduler::prefix::PrefixMap;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::job::{Job, JobId};
use super::router::{Decision, End, Router, capacity_of};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    RoundRobin,
    LeastConnections,
    /// SMG's and vllm-router's `cache_aware`.
    LongestPrefix,
    /// SMG's `prefix_hash`: a hash of the first 256 tokens, with loads bounded at 1.25 × the mean.
    PrefixHash,
    /// Dynamo: the least prefill blocks + decode blocks.
    Blocks,
    /// llm-d until July 2026: 3 × prefix + 2 × queue + 2 × KV, from scrapes every 50 ms.
    WeightedScores,
    /// llm-d since its pull request 2071: of the replicas that hold 80% of the prompt, unless they are
    /// 18 s of prefill behind the others, the least pending prefill + uncached tokens.
    AffinityThenTokens,
    /// AIBrix: the best match within two deviations of the mean load.
    MatchWithinDeviation,
    /// LMetric: the least (pending prefill + uncached tokens + 128) × (batch + 1).
    PrefillTimesBatch,
    /// vllm-router's `consistent_hash` of a header. Only agents send one, so it is not among [`Rule::ALL`].
    SessionHash,
}

impl Rule {
    pub const ALL: [Self; 9] = [
        Self::RoundRobin,
        Self::LeastConnections,
        Self::LongestPrefix,
        Self::PrefixHash,
        Self::Blocks,
        Self::WeightedScores,
        Self::AffinityThenTokens,
        Self::MatchWithinDeviation,
        Self::PrefillTimesBatch,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::RoundRobin => "Round robin",
            Self::LeastConnections => "Least connections",
            Self::LongestPrefix => "Longest prefix",
            Self::PrefixHash => "Prefix hash, bounded load",
            Self::Blocks => "Prefill + decode blocks",
            Self::WeightedScores => "Weighted scores",
            Self::AffinityThenTokens => "Affinity, then token load",
            Self::MatchWithinDeviation => "Match within 2 deviations",
            Self::PrefillTimesBatch => "Prefill × batch",
            Self::SessionHash => "Hash of the session",
        }
    }
}

pub struct Peer {
    rule: Rule,
    replicas: Vec<Replica>,
    running: AHashMap<JobId, Running>,
    /// Rotates, so that ties do not all fall to one replica.
    turn: usize,
    /// llm-d has its operators measure this.
    prefill_tokens_per_second: f64,
    decisions: Vec<(JobId, Decision)>,
}

struct Replica {
    index: usize,
    healthy: bool,
    prefixes: PrefixMap,
    requests: usize,
    prefill_tokens: u32,
    /// The blocks of running prompts, with the holders of each. Only [`Rule::Blocks`] keeps them.
    active_blocks: AHashMap<BlockHash, u32>,
    scraped: Stats,
}

struct Running {
    job: Job,
    replica: usize,
    prefill_tokens: u32,
}

impl Peer {
    pub fn new(rule: Rule, engines: &[engine::Config]) -> Self {
        let replica = |(index, config)| Replica {
            index,
            healthy: true,
            prefixes: PrefixMap::new(capacity_of(config)),
            requests: 0,
            prefill_tokens: 0,
            active_blocks: AHashMap::new(),
            scraped: Stats::default(),
        };
        let replicas = engines.iter().enumerate().map(replica).collect();
        let tokens = engines[0].max_step_tokens;
        let step = engines[0].profile.step_time(engine::Batch { tokens, ..Default::default() });
        let prefill_tokens_per_second = tokens as f64 / step.as_secs_f64();
        Self { rule, replicas, running: AHashMap::new(), turn: 0, prefill_tokens_per_second, decisions: Vec::new() }
    }

    fn choose(&self, job: &Job) -> usize {
        let prompt = job.prompt();
        let mut replicas: Vec<&Replica> = self.replicas.iter().filter(|replica| replica.healthy).collect();
        let count = replicas.len();
        replicas.rotate_left(self.turn % count);
        let least = |score: &dyn Fn(&Replica) -> (f64, f64)| {
            let scores = replicas.iter().map(|replica| (score(replica), replica.index));
            scores.reduce(|best, next| if next.0 < best.0 { next } else { best }).expect("a replica is healthy").1
        };
        let load = |replica: &Replica| replica.requests as f64;
        let loads = || replicas.iter().map(|replica| load(replica));
        let lightest = loads().fold(f64::MAX, f64::min);
        let heaviest = loads().fold(0.0, f64::max);
        let mean = loads().sum::<f64>() / count as f64;
        let matched = |replica: &Replica| f64::from(replica.prefixes.cached_tokens(prompt)) / f64::from(prompt.tokens);
        let prefill = |replica: &Replica| f64::from(replica.prefill_tokens + replica.uncached_tokens(prompt));

        match self.rule {
            Rule::RoundRobin => replicas[0].index,
            Rule::LeastConnections => least(&|replica| (load(replica), 0.0)),
            Rule::LongestPrefix => {
                let is_balanced = heaviest - lightest <= 64.0 || heaviest <= 1.5 * lightest;
                let credit = |matched| if is_balanced && matched > 0.3 { matched } else { 0.0 };
                least(&|replica| (-credit(matched(replica)), load(replica)))
            }
            Rule::PrefixHash => {
                let key =
                    prompt.hashes.iter().take(256 / BLOCK_TOKENS).next_back().map_or(self.turn as u64, |&key| key);
                let bound = (1.25 * (mean + 1.0 / count as f64)).ceil();
                let rank = |replica: &Replica| xxh3_64_with_seed(&key.to_le_bytes(), replica.index as u64) as f64;
                least(&|replica| (f64::from(load(replica) >= bound), rank(replica)))
            }
            Rule::SessionHash => {
                let key = job.session.unwrap_or(self.turn as u64).to_le_bytes();
                least(&|replica| (xxh3_64_with_seed(&key, replica.index as u64) as f64, 0.0))
            }
            Rule::Blocks => least(&|replica| {
                let held = prompt.hashes.partition_point(|hash| replica.active_blocks.contains_key(hash));
                let decode_blocks = replica.active_blocks.len() + prompt.hashes.len() - held;
                (prefill(replica) / BLOCK_TOKENS as f64 + decode_blocks as f64, 0.0)
            }),
            Rule::WeightedScores => {
                let queues = || replicas.iter().map(|replica| replica.scraped.waiting as f64);
                let shortest = queues().fold(f64::MAX, f64::min);
                let longest = queues().fold(0.0, f64::max);
                least(&|replica| {
                    let queue = (replica.scraped.waiting as f64 - shortest) / (longest - shortest).max(1.0);
                    (2.0 * queue + 2.0 * replica.scraped.kv_usage - 3.0 * matched(replica), 0.0)
                })
            }
            Rule::AffinityThenTokens => {
                let is_sticky = |replica: &Replica| matched(replica) >= 0.8;
                let least_pending = |sticky| {
                    let group = replicas.iter().filter(|replica| is_sticky(replica) == sticky);
                    group.map(|replica| f64::from(replica.prefill_tokens)).fold(f64::INFINITY, f64::min)
                };
                let sticks = least_pending(true) - least_pending(false) <= 18.0 * self.prefill_tokens_per_second;
                least(&|replica| (f64::from(sticks && !is_sticky(replica)), prefill(replica)))
            }
            Rule::MatchWithinDeviation => {
                let deviation = (loads().map(|load| (load - mean).powi(2)).sum::<f64>() / count as f64).sqrt();
                let counts = |replica: &Replica| heaviest - lightest <= 8.0 && load(replica) <= mean + 2.0 * deviation;
                least(&|replica| (if counts(replica) { -matched(replica) } else { 0.0 }, load(replica)))
            }
            Rule::PrefillTimesBatch => least(&|replica| ((prefill(replica) + 128.0) * (load(replica) + 1.0), 0.0)),
        }
    }
}

impl Replica {
    fn uncached_tokens(&self, prompt: &Prompt) -> u32 {
        prompt.tokens - self.prefixes.cached_tokens(prompt)
    }
}

impl Router for Peer {
    fn scrape_interval(&self) -> Option<Duration> {
        (self.rule == Rule::WeightedScores).then_some(Duration::from_millis(50))
    }

    fn handle_arrival(&mut self, job: Job) {
        let index = self.choose(&job);
        self.turn += 1;
        let replica = &mut self.replicas[index];
        let prefill_tokens = replica.uncached_tokens(job.prompt());
        replica.requests += 1;
        replica.prefill_tokens += prefill_tokens;
        replica.prefixes.insert(job.prompt());
        if self.rule == Rule::Blocks {
            for &hash in &job.prompt().hashes {
                *replica.active_blocks.entry(hash).or_default() += 1;
            }
        }
        self.decisions.push((job.id, Decision::Send(index, engine::Leg::Whole)));
        self.running.insert(job.id, Running { job, replica: index, prefill_tokens });
    }

    fn handle_token(&mut self, job: JobId, tokens: u64, _now: Time) {
        if tokens == 1 {
            let running = self.running.get_mut(&job).expect("a token comes from a running job");
            self.replicas[running.replica].prefill_tokens -= std::mem::take(&mut running.prefill_tokens);
        }
    }

    fn handle_end(&mut self, job: JobId, end: End, _now: Time) {
        let output_tokens = match end {
            End::Completed { output_tokens, .. } => output_tokens,
            End::Left => 0,
            End::Prefilled | End::Failed(_) => unreachable!("only Expediter splits, or meets sick replicas"),
        };
        let running = self.running.remove(&job).expect("only a running job ends");
        let replica = &mut self.replicas[running.replica];
        replica.prefill_tokens -= running.prefill_tokens;
        replica.requests -= 1;
        replica.prefixes.note_unknown_tokens(output_tokens);
        if self.rule == Rule::Blocks {
            for &hash in &running.job.prompt().hashes {
                if let Entry::Occupied(holders) = replica.active_blocks.entry(hash).and_modify(|holders| *holders -= 1)
                    && *holders.get() == 0
                {
                    holders.remove();
                }
            }
        }
    }

    fn handle_scrape(&mut self, servers: &[Server], _now: Time) {
        for (replica, server) in self.replicas.iter_mut().zip(servers) {
            replica.scraped = *server.engine().stats();
        }
    }

    fn handle_health(&mut self, replica: usize, healthy: bool, _now: Time) {
        self.replicas[replica].healthy = healthy;
    }

    fn poll(&mut self, _now: Time) -> Vec<(JobId, Decision)> {
        std::mem::take(&mut self.decisions)
    }

    fn next_deadline(&self) -> Option<Time> {
        None
    }

    fn holds_nothing(&self) -> bool {
        let is_idle = |replica: &Replica| replica.requests == 0 && replica.prefill_tokens == 0;
        self.replicas.iter().all(|replica| is_idle(replica) && replica.active_blocks.is_empty())
    }
}
