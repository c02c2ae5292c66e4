//! Measurements that take too long, or depend too much on the host, to be tests.

mod decision;
mod palette;
mod peers;
mod rig;
mod study;

use clap::Parser;

/// Expediter's benchmarks and studies. Build them with --release.
#[derive(Parser)]
enum Command {
    /// Compare the router with other rules, on simulated engines in virtual time
    Study(study::Args),
    /// Time one routing decision among 64 replicas
    Decision,
    /// Compare the gateway with nginx, HAProxy, SMG and vllm-router, over real sockets
    Peers(peers::Args),
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Study(args) => study::run(&args),
        Command::Decision => decision::run(),
        Command::Peers(args) => peers::run(&args),
    }
}
