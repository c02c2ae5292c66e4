//! Measurements that take too long, or depend too much on the host, to be tests.

mod batch;
mod bodies;
mod busy_pool;
mod decision;
mod faults;
mod palette;
mod peers;
mod rig;
mod stages;
mod study;
mod text;

use clap::Parser;
use mimalloc::MiMalloc;

/// The gateway's, so that its stages cost here what they cost there.
#[global_allocator]
static ALLOCATOR: MiMalloc = MiMalloc;

/// Expediter's benchmarks and studies. Build them with --release.
#[derive(Parser)]
enum Command {
    /// Compare the router with other rules, on simulated engines in virtual time
    Study(study::Args),
    /// Time one routing decision among 64 replicas
    Decision,
    /// Compare the gateway with nginx, HAProxy, SMG and vllm-router, over real sockets
    Peers(peers::Args),
    /// Send requests while replicas, Redis, clients and the gateway itself come and go, then audit them
    Faults(faults::Args),
    /// Measure what very large or odd bodies cost in memory, and other clients in time
    Bodies(rig::Args),
    /// Run a large batch from upload to results, and measure the gateway's memory and its shard's stalls
    Batch(batch::Args),
    /// Time each stage of a request, and two threads against one
    Stages(stages::Args),
    /// Compare what the load's text and real files cost the tokenizer
    Text(text::Args),
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Study(args) => study::run(&args),
        Command::Decision => decision::run(),
        Command::Peers(args) => peers::run(&args),
        Command::Faults(args) => faults::run(&args),
        Command::Bodies(args) => bodies::run(&args),
        Command::Batch(args) => batch::run(&args),
        Command::Stages(args) => stages::run(&args),
        Command::Text(args) => text::run(&args),
    }
}
