//! `expediter reload`, `upgrade`, `drain` and `restore`: instructions to running gateways, through their admin ports.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use reqwest::Method;
use serde::Deserialize;

use crate::cli::admin_client::{AdminClient, Gateways, Replies, escape};
use crate::config::ReplicaUrl;
use crate::process::block_on;

const WAIT_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct RestoreArgs {
    /// The replica's URL
    replica: ReplicaUrl,
    #[command(flatten)]
    gateways: Gateways,
}

#[derive(clap::Args)]
pub struct DrainArgs {
    #[command(flatten)]
    target: RestoreArgs,
    /// Return only when no gateway has a stream on the replica
    #[arg(long)]
    wait: bool,
    /// Fail if that takes longer
    #[arg(long, default_value = "1h", value_parser = humantime::parse_duration, requires = "wait")]
    timeout: Duration,
}

#[derive(Deserialize)]
struct ControlReply {
    report: String,
    #[serde(default)]
    sequences: u64,
}

/// For a route that needs no more than its name.
pub fn instruct(route: &str, gateways: Gateways) -> Result<()> {
    let client = AdminClient::new(gateways)?;
    block_on(send_and_print(&client, route))?;
    Ok(())
}

pub fn restore(args: RestoreArgs) -> Result<()> {
    instruct(&route("restore", &args.replica), args.gateways)
}

pub fn drain(DrainArgs { target, wait, timeout }: DrainArgs) -> Result<()> {
    let route = route("drain", &target.replica);
    let client = AdminClient::new(target.gateways)?;
    let started = Instant::now();
    block_on(async {
        let mut sequences = send_and_print(&client, &route).await?;
        if !wait {
            return Ok(());
        }
        // At least once more, for a request that was being admitted as the drain came.
        loop {
            let has_time = started.elapsed() < timeout;
            ensure!(has_time || sequences == 0, "{sequences} sequences are still running after {timeout:?}");
            tokio::time::sleep(WAIT_INTERVAL).await;
            sequences = sequences_in(client.ask_all(Method::POST, &route, None).await)?;
            if sequences == 0 {
                println!("{} is idle", target.replica);
                return Ok(());
            }
        }
    })
}

fn route(action: &str, replica: &ReplicaUrl) -> String {
    format!("{action}?replica={}", escape(&replica.to_string()))
}

/// Gives the sequences that the gateways report.
async fn send_and_print(client: &AdminClient, route: &str) -> Result<u64> {
    let replies = client.ask_all::<ControlReply>(Method::POST, route, None).await;
    for (gateway, reply) in &replies.received {
        println!("{gateway}: {}", reply.report);
    }
    sequences_in(replies)
}

fn sequences_in(replies: Replies<ControlReply>) -> Result<u64> {
    replies.outcome?;
    Ok(replies.received.iter().map(|(_, reply)| reply.sequences).sum())
}
