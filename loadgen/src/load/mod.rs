//! The load generator: it sends a workload to OpenAI-compatible servers and reports how they did.
//!
//! The loop is open. Requests leave when they are due, whatever became of earlier ones, and every
//! time counts from that moment, so a slow target cannot hide by slowing the generator. Only agents wait
//! for their answers, as real ones do.

mod alarm;
mod args;
mod body;
mod command;
mod counts;
mod failure;
pub mod html;
mod plots;
mod pool;
mod report;
mod stream;
mod sweep;
mod tally;
mod target;
mod timeline;
mod verdict;
mod worker;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, ensure};

pub use args::{Args, parse_duration, parse_rate};
pub use counts::Counts;
pub use failure::Failure;
pub use plots::{Curves, Plots};
pub use report::{Errors, Percentiles, Report};
pub use stream::Stream;
pub use tally::{Open, Tokens};
pub use target::{ApiKey, Model, Target};
pub use verdict::{State, Verdict};

use self::timeline::Timeline;
use crate::workload::{Agents, LARGE_PROMPT_TOKENS, Prose, Request, Workload};
use host::cpus;

/// Time for the workers to start before the first request is due.
const HEAD_START: Duration = Duration::from_millis(20);

/// The latency within which a request counts as served in time.
#[derive(Clone, Copy, Debug)]
pub struct Goals {
    /// Holds for prompts up to 4,000 tokens, and grows in proportion beyond.
    pub ttft: Duration,
    pub tpot: Duration,
}

impl Goals {
    pub const DEFAULT: Self = Self { ttft: Duration::from_millis(400), tpot: Duration::from_millis(50) };

    pub fn ttft_for(&self, prompt_tokens: u32) -> Duration {
        self.ttft.saturating_mul(prompt_tokens.max(LARGE_PROMPT_TOKENS)) / LARGE_PROMPT_TOKENS
    }
}

/// Everything about a run. It ends at most `timeout` and two seconds after its last request is due.
#[derive(Clone)]
pub struct Plan {
    /// Requests go to each in turn.
    pub targets: Vec<Target>,
    pub model: String,
    /// The model names of the workload's adapters.
    pub adapters: Vec<String>,
    /// Tenants take these in turn.
    pub keys: Vec<ApiKey>,
    pub workload: Workload,
    /// What the report calls it.
    pub workload_name: String,
    /// These take the place of the workload, each with one of the keys in turn.
    pub agents: Option<Agents>,
    pub prose: Arc<Prose>,
    /// Asks vLLM for exactly the workload's output sizes. Other servers may refuse the field.
    pub ignore_eos: bool,
    /// An unstreamed answer shows no first token, so it is in time if all of it comes within both targets.
    pub is_streamed: bool,
    /// Load that comes before `duration` and is not timed.
    pub warm_up: Duration,
    pub duration: Duration,
    /// For a whole request.
    pub timeout: Duration,
    /// A worker is pinned to each.
    pub cpus: Vec<usize>,
    /// Requests in flight, of all workers together. One that finds no room fails unsent.
    pub max_connections: usize,
    pub goals: Goals,
    /// The share of offered requests that must meet them.
    pub in_time_percent: f64,
    /// For a target known to send a token at this interval: times how far behind it each token arrives,
    /// and how long after the one before.
    pub token_pace: Option<Duration>,
    /// Whether the report gets [`Plots`], for up to 6 MB a worker.
    pub keeps_plots: bool,
}

impl Plan {
    /// A plan for one worker, on the last CPU that the caller may use.
    pub fn new(targets: Vec<Target>, model: String, workload: Workload, prose: Arc<Prose>, duration: Duration) -> Self {
        Self {
            targets,
            model,
            adapters: Vec::new(),
            keys: Vec::new(),
            workload,
            workload_name: "custom".to_owned(),
            agents: None,
            prose,
            ignore_eos: true,
            is_streamed: true,
            warm_up: Duration::ZERO,
            duration,
            timeout: Duration::from_secs(120),
            cpus: cpus::allowed().pop().into_iter().collect(),
            max_connections: 10_000,
            goals: Goals::DEFAULT,
            in_time_percent: 99.0,
            token_pace: None,
            keeps_plots: false,
        }
    }

    /// Sends the load and blocks until it is over, or until `progress` is stopped.
    pub fn run(&self, progress: &Arc<Progress>) -> anyhow::Result<Report> {
        ensure!(!self.targets.is_empty() && !self.cpus.is_empty(), "a run needs a target and a CPU");
        // If this is refused, the report shows the requests that found no descriptor.
        host::process::raise_descriptor_limit();

        let timelines: Vec<_> = self.cpus.iter().map(|_| Timeline::new(self)).collect();
        let started = SystemTime::now();
        let start = Instant::now() + HEAD_START;
        let work = |index: usize, timeline| {
            let cpu = self.cpus[index];
            cpus::pin(&[cpu])
                .with_context(|| format!("cannot run on CPU {cpu}"))
                .and_then(|()| Ok(worker::run(self.clone(), index, start, timeline, Arc::clone(progress))?))
                .inspect_err(|_| progress.stop())
        };
        let mut total = tally::Tally::default();
        thread::scope(|scope| {
            let workers: Vec<_> =
                timelines.into_iter().enumerate().map(|(i, timeline)| scope.spawn(move || work(i, timeline))).collect();
            for worker in workers {
                let tally = worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
                total.add(tally);
            }
            anyhow::Ok(())
        })?;
        Ok(Report::new(self, started, total))
    }

    /// The JSON that is sent for `request`.
    pub fn body(&self, request: &Request) -> bytes::Bytes {
        body::chat(request, self)
    }

    /// How long a request may take to its first output, which if it is not streamed is all of its output.
    fn ttft_allowed(&self, request: &Request) -> Duration {
        let hidden_tokens = if self.is_streamed { 0 } else { request.output.tokens };
        self.goals.ttft_for(request.prompt_tokens()).saturating_add(self.goals.tpot.saturating_mul(hidden_tokens))
    }

    /// When the last request may be due, from the start of the run.
    fn end(&self) -> Duration {
        self.warm_up.saturating_add(self.duration)
    }
}

/// Lets other threads watch a run, and stop it.
#[derive(Debug, Default)]
pub struct Progress {
    completed: AtomicU64,
    failed: AtomicU64,
    in_flight: AtomicUsize,
    stopped: AtomicBool,
}

impl Progress {
    pub fn completed(&self) -> u64 {
        self.completed.load(Relaxed)
    }

    pub fn failed(&self) -> u64 {
        self.failed.load(Relaxed)
    }

    /// Ends the run. Requests in flight are dropped, and the report says how many.
    pub fn stop(&self) {
        self.stopped.store(true, Relaxed);
    }

    fn is_stopped(&self) -> bool {
        self.stopped.load(Relaxed)
    }

    /// Whether there was room for one more request in flight.
    fn take_connection(&self, most: usize) -> bool {
        self.in_flight.fetch_update(Relaxed, Relaxed, |count| (count < most).then_some(count + 1)).is_ok()
    }

    fn return_connection(&self) {
        self.in_flight.fetch_sub(1, Relaxed);
    }

    fn count(&self, completed: bool) {
        (if completed { &self.completed } else { &self.failed }).fetch_add(1, Relaxed);
    }
}

#[cfg(test)]
mod tests;
