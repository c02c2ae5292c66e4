//! `expediter reload`, `upgrade`, `drain` and `restore`: orders to running gateways, through their admin ports.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use reqwest::Method;
use serde::Deserialize;

use crate::cli::admin_client::{Gateways, Panel, escape};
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
struct Reply {
    report: String,
    #[serde(default)]
    sequences: u64,
}

pub fn order(route: &str, gateways: Gateways) -> Result<()> {
    block_on(async { send(&Panel::new(gateways)?, route, true).await.map(drop) })
}

pub fn restore(args: RestoreArgs) -> Result<()> {
    order(&route("restore", &args.replica), args.gateways)
}

pub fn drain(DrainArgs { target, wait, timeout }: DrainArgs) -> Result<()> {
    let (route, panel, started) = (route("drain", &target.replica), Panel::new(target.gateways)?, Instant::now());
    block_on(async {
        let mut sequences = send(&panel, &route, true).await?;
        if wait {
            // At least once more, for a request that was being admitted as the order came.
            loop {
                ensure!(
                    started.elapsed() < timeout || sequences == 0,
                    "{sequences} sequences are still running after {timeout:?}"
                );
                tokio::time::sleep(WAIT_INTERVAL).await;
                sequences = send(&panel, &route, false).await?;
                if sequences == 0 {
                    break println!("{} is idle", target.replica);
                }
            }
        }
        Ok(())
    })
}

fn route(action: &str, replica: &ReplicaUrl) -> String {
    format!("{action}?replica={}", escape(&replica.to_string()))
}

/// Gives the sequences that the gateways report.
async fn send(panel: &Panel, route: &str, is_verbose: bool) -> Result<u64> {
    let (replies, outcome) = panel.ask_all::<Reply>(Method::POST, route, None).await;
    replies.iter().filter(|_| is_verbose).for_each(|(gateway, reply)| println!("{gateway}: {}", reply.report));
    outcome.map(|()| replies.iter().map(|(_, reply)| reply.sequences).sum())
}
