//! The fault run: requests through real processes while things go wrong, then an audit.
//!
//! It runs twice, with resume off and on, and each time in two acts. In the first, one gateway
//! process lives through every fault, so that whatever it leaks adds up. The second has the upgrades.
//! The seed decides each request and the order of the faults; where they meet is up to the host.

mod audit;
mod client;
mod cluster;
mod rest;
mod traffic;
mod wire;

use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::{Result, ensure};
use fastrand::Rng;
use loadgen::load::parse_rate;

use self::audit::Tally;
use self::cluster::{Cluster, Loss, Trouble};
use self::rest::Footprint;
use self::traffic::Traffic;
use crate::rig::{self, Rig};

/// Calm between two faults, in which a replica that has come back gets requests again.
const CALM: Duration = Duration::from_secs(1);
const FIRST_ACT: [(Loss, Trouble); 4] = [
    (Loss::Killed, Trouble::RedisGone),
    (Loss::Killed, Trouble::Reload),
    (Loss::Frozen, Trouble::RedisGone),
    (Loss::Frozen, Trouble::Reload),
];
const SECOND_ACT: [(Loss, Trouble); 2] = [(Loss::Killed, Trouble::Upgrade), (Loss::Frozen, Trouble::Upgrade)];

#[derive(clap::Args)]
pub struct Args {
    /// Half are sent with resume off, and half with it on. More follow until every fault has had its turn
    #[arg(long, value_name = "N", default_value = "200000")]
    requests: NonZeroU32,
    /// Requests a second
    #[arg(long, default_value = "2500", value_parser = parse_rate)]
    rate: f64,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The share of requests that must succeed. Without resume, each lost replica breaks a few streams
    #[arg(long, value_name = "PERCENT", default_value_t = 99.95)]
    min_success: f64,
    #[command(flatten)]
    rig: rig::Args,
}

pub fn run(args: &Args) -> Result<()> {
    let (rig, mut rng) = (Rig::new(&args.rig)?, Rng::with_seed(args.seed));
    let (mut violations, mut succeeded, mut wanted) = (Vec::new(), 0, 0);
    for resume in [false, true] {
        let mode = if resume { "Resume on" } else { "Resume off" };
        println!("{mode}");
        let (tally, found) = run_acts(args, &rig, resume, &mut rng)?;
        println!("  {tally}");
        violations.extend(found.into_iter().map(|violation| format!("{mode}: {violation}")));
        (succeeded, wanted) = (succeeded + tally.answered, wanted + tally.wanted());
    }
    let success = 100.0 * succeeded as f64 / wanted as f64;
    println!("{succeeded} of the {wanted} requests whose clients stayed succeeded: {success:.3}%");
    violations.extend((success < args.min_success).then(|| format!("under {}% succeeded", args.min_success)));
    ensure!(violations.is_empty(), "seed {} found violations:\n{}", args.seed, violations.join("\n"));
    println!("No violation.");
    Ok(())
}

fn run_acts(args: &Args, rig: &Rig, resume: bool, rng: &mut Rng) -> Result<(Tally, Vec<String>)> {
    let mut cluster = Cluster::start(rig, resume)?;
    let mut traffic = Traffic::new(rig, &cluster.gateway.url, args.rate, rng.u64(..));
    let half = args.requests.get().div_ceil(2) as usize;
    // What a gateway allocates once, it has allocated after this.
    traffic.send_during(half / 20, |_| Ok(()))?;
    let at_first = Footprint::at_rest(&cluster)?;

    let mut violations = Vec::new();
    for (mut faults, until) in [(FIRST_ACT.to_vec(), half * 4 / 5), (SECOND_ACT.to_vec(), half)] {
        rng.shuffle(&mut faults);
        traffic.send_during(until, |is_sent| {
            for (played, &(loss, trouble)) in faults.iter().cycle().enumerate() {
                std::thread::sleep(CALM);
                if played >= faults.len() && is_sent() {
                    break;
                }
                cluster.suffer(loss, trouble, rng)?;
            }
            Ok(())
        })?;
        violations.extend(rest::leftovers(&cluster, at_first)?);
    }
    let records = audit::read_journal(&cluster.gateway.journal_folder())?;
    let tally = Tally::new(&traffic.endings, &records);
    violations.extend(audit::judge_requests(&traffic.endings, &records, resume));
    Ok((tally, violations))
}
