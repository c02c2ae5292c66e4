//! The fault run: requests through real processes while things go wrong, then an audit.
//!
//! It runs twice, with resume off and on, and each time in three acts. One gateway process lives through
//! lost replicas and then sick ones, so that whatever it leaks adds up. The last act has the upgrades.
//! The seed decides each request and the order of the faults; where they meet is up to the host.

mod audit;
mod client;
mod cluster;
mod rest;
mod traffic;

use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use fastrand::Rng;
use loadgen::engine::Sickness;
use loadgen::load::parse_rate;

use self::audit::Tally;
use self::cluster::{Cluster, Loss, REPLICAS, Trouble};
use self::rest::Footprint;
use self::traffic::Traffic;
use crate::rig::{self, Rig};

/// Calm between two faults, in which a replica that has come back gets requests again.
const CALM: Duration = Duration::from_secs(1);
const FIRST_ACT: [(Loss, Trouble); 5] = [
    (Loss::Killed, Trouble::GatewayDies),
    (Loss::Killed, Trouble::RedisGone),
    (Loss::Killed, Trouble::Reload),
    (Loss::Frozen, Trouble::RedisGone),
    (Loss::Frozen, Trouble::Reload),
];
const LAST_ACT: [(Loss, Trouble); 2] = [(Loss::Killed, Trouble::Upgrade), (Loss::Frozen, Trouble::Upgrade)];
/// At a low rate, chance may spare every stream or one leg of every split. These are then repeated until it does not.
const ENCORE: [(Loss, Trouble); 3] = [
    (Loss::Killed, Trouble::Reload),
    (Loss::Sick(Sickness::Breaks), Trouble::Reload),
    (Loss::Sick(Sickness::Errors), Trouble::Reload),
];
const MAX_ENCORES: usize = 12;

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
    /// The share of requests that must succeed while replicas are lost. Without resume, each lost replica breaks a few streams
    #[arg(long, value_name = "PERCENT", default_value_t = 99.95)]
    min_success: f64,
    /// The megabytes by which the gateway may grow: in allocated bytes if it is a debug build, and otherwise in resident ones, which include some of what a pile-up behind a frozen replica took
    #[arg(long, value_name = "MB", default_value_t = 8)]
    max_growth: u32,
    /// The gateways that share the requests and a Redis
    #[arg(long, value_name = "N", default_value = "3")]
    gateways: NonZeroUsize,
    /// Run only the half with resume off, or with it on
    #[arg(long, value_name = "BOOL")]
    resume: Option<bool>,
    /// Make two replicas prefill for the others, and lose one of each kind in turn
    #[arg(long)]
    split: bool,
    #[command(flatten)]
    rig: rig::Args,
}

pub fn run(args: &Args) -> Result<()> {
    let mut rig = args.rig.rig()?;
    // A shard on each CPU, since nothing is timed.
    rig.cpus.gateway.extend(&rig.cpus.load);
    let mut rng = Rng::with_seed(args.seed);
    let mut violations = Vec::new();
    let mut succeeded = 0;
    let mut wanted = 0;
    for resume in args.resume.map_or(vec![false, true], |only| vec![only]) {
        let mode = if resume { "Resume on" } else { "Resume off" };
        println!("{mode}");
        let (tally, found) = run_acts(args, &rig, resume, &mut rng)?;
        println!("  {tally}");
        violations.extend(found.into_iter().map(|violation| format!("{mode}: {violation}")));
        succeeded += tally.answered;
        wanted += tally.wanted();
    }
    let success = 100.0 * succeeded as f64 / wanted as f64;
    println!("{succeeded} of the {wanted} requests whose clients stayed succeeded: {success:.3}%");
    if success < args.min_success {
        violations.push(format!("under {}% succeeded", args.min_success));
    }
    ensure!(violations.is_empty(), "seed {} found violations:\n{}", args.seed, violations.join("\n"));
    println!("No violation.");
    Ok(())
}

fn run_acts(args: &Args, rig: &Rig, resume: bool, rng: &mut Rng) -> Result<(Tally, Vec<String>)> {
    let mut cluster = Cluster::start(rig, args.gateways.get(), resume, if args.split { 2 } else { 0 })?;
    let urls = Vec::from_iter(cluster.gateways().map(|gateway| gateway.url.as_str()));
    let mut traffic = Traffic::new(rig, &urls, args.rate, rng.u64(..), args.split);
    let half = args.requests.get().div_ceil(2) as usize;
    // What a gateway allocates once, it has allocated after this.
    traffic.send_during(half / 20, |_| Ok(()))?;
    let at_first = Footprint::at_rest(&cluster)?;

    let first = play(&mut cluster, &mut traffic, FIRST_ACT.to_vec(), half * 4 / 5 - half / 20, rng)?;
    // A frozen engine is what the first act's frozen process is.
    let sicknesses = Sickness::value_variants().iter().filter(|&&sickness| sickness != Sickness::Frozen);
    let mut sick =
        play(&mut cluster, &mut traffic, sicknesses.map(|&it| (Loss::Sick(it), Trouble::Reload)).collect(), 0, rng)?;
    for _ in 0..MAX_ENCORES {
        if audit::has_shown_enough(&traffic.endings, &read_journals(&cluster)?, args.split) {
            break;
        }
        sick = play(&mut cluster, &mut traffic, ENCORE.to_vec(), 0, rng)?;
    }
    let mut violations = rest::leftovers(&cluster, at_first, args.max_growth)?;
    play(&mut cluster, &mut traffic, LAST_ACT.to_vec(), half / 5, rng)?;
    violations.extend(rest::leftovers(&cluster, at_first, args.max_growth)?);

    let records = read_journals(&cluster)?;
    violations.extend(audit::judge_requests(&traffic.endings, &records, resume, traffic.prompt_tokens));
    if args.split
        && let Some(violation) = audit::judge_splits(&records)
    {
        violations.push(violation);
    }
    // One replica is sick for most of that act, and a stream that it breaks cannot be saved without resume.
    let while_sick = Tally::new(&Vec::from_iter(traffic.endings.drain(first..sick)), &[]);
    let answered = while_sick.answered;
    let wanted = while_sick.wanted();
    println!("  beside sick replicas, {answered} of {wanted} were answered");
    let has_harmed_many = (wanted - answered) * REPLICAS > wanted;
    if has_harmed_many {
        violations.push("sick replicas failed more than one replica's share".to_owned());
    }
    Ok((Tally::new(&traffic.endings, &records), violations))
}

fn read_journals(cluster: &Cluster) -> Result<Vec<audit::AuditedRecord>> {
    let mut records = Vec::new();
    for gateway in cluster.gateways() {
        records.extend(audit::read_journal(&gateway.journal_folder())?);
    }
    Ok(records)
}

/// Goes on until `requests` more are sent and each fault has had its turn. Gives the count of all requests so far.
fn play(
    cluster: &mut Cluster,
    traffic: &mut Traffic,
    mut faults: Vec<(Loss, Trouble)>,
    requests: usize,
    rng: &mut Rng,
) -> Result<usize> {
    rng.shuffle(&mut faults);
    traffic.send_during(traffic.endings.len() + requests, |is_sent| {
        for (played, &(loss, trouble)) in faults.iter().cycle().enumerate() {
            std::thread::sleep(CALM);
            if played >= faults.len() && is_sent() {
                break;
            }
            cluster.suffer(loss, trouble, rng)?;
        }
        Ok(())
    })?;
    Ok(traffic.endings.len())
}
