//! Times each stage of a request alone, with Expediter's own code and no socket.

mod contention;
mod request;

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::Result;
use loadgen::load::parse_duration;
use loadgen::spread::Spread;

use crate::rig::TokenizerArg;

/// Enough that reading the clock does not show, and few enough that the inputs stay in the CPU's cache.
const BATCH: usize = 32;

#[derive(clap::Args)]
pub struct Args {
    /// Runs only the stages whose names contain this; `threads` is the comparison of two with one
    #[arg(default_value = "")]
    filter: String,
    /// How long each stage runs
    #[arg(long, default_value = "1s", value_parser = parse_duration)]
    duration: Duration,
    #[command(flatten)]
    tokenizer: TokenizerArg,
}

pub fn run(args: &Args) -> Result<()> {
    println!("| Stage | ns, median of batches | Fastest batch |\n|---|---|---|");
    request::time_stages(args)?;
    if "threads".contains(&args.filter) {
        contention::compare(args.duration)?;
    }
    Ok(())
}

impl Args {
    /// Prints how long `work` takes. Making its inputs is not timed, and the first batches warm its caches.
    fn time<I, O>(&self, stage: &str, mut input: impl FnMut() -> I, mut work: impl FnMut(&I) -> O) {
        if !stage.contains(&self.filter) {
            return;
        }
        let started = Instant::now();
        let mut batches = Vec::new();
        while batches.is_empty() || started.elapsed() < self.duration {
            let inputs: [I; BATCH] = std::array::from_fn(|_| input());
            let began = Instant::now();
            for input in &inputs {
                black_box(work(black_box(input)));
            }
            batches.push(began.elapsed());
        }
        let nanos = Spread::over(&batches[batches.len() / 4..], |batch| batch.as_nanos() as f64 / BATCH as f64);
        println!("| {stage} | {:.0} | {:.0} |", nanos.median, nanos.min);
    }
}
