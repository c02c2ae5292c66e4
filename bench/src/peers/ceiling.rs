//! The highest rate at which a proxy adds under 10 ms to the 99th percentile.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use loadgen::load::{Plan, Report, Target};
use loadgen::workload::Arrivals;

use super::arena::{Arena, shared_prompts};
use super::contender::Contender::{Expediter, Smg, VllmRouter};
use super::contender::Proxy;
use super::finding::{Bound, Finding};
use super::{EXPEDITER, LLM_ROUTERS};

const MAX_ADDED_MS: f64 = 10.0;
const MAX_DOUBLINGS: u32 = 8;
/// They leave the answer at most 9% low.
const BISECTIONS: u32 = 3;
/// One stall of the host must not end the search.
const TRIES: u32 = 2;

pub fn run(arena: &Arena) -> Result<Finding> {
    let replicas = arena.paced_replicas(Duration::ZERO, 0)?;
    let direct = replicas.targets()?;
    let contenders = Vec::from_iter(arena.chosen(&[Expediter, Smg, VllmRouter]));
    let title = format!("Highest rate with under {MAX_ADDED_MS} ms added at p99");
    let mut finding = Finding::new(title, contenders.iter().map(|contender| contender.name()));
    let mut rates = Vec::new();
    let first_rate = arena.args.rate / 10.0;
    let mut is_router_understated = false;
    for contender in contenders {
        // One at a time, so that none is still working off a backlog while the next is timed.
        let proxy = arena.start(contender, &replicas)?;
        arena.warm_up(&proxy, shared_prompts(), first_rate)?;
        let mut load_ran_out = false;
        let rate = search(first_rate, |rate| {
            let verdict = try_rate(arena, &proxy, &direct, rate)?;
            if verdict != RateVerdict::Carried {
                load_ran_out = verdict == RateVerdict::LoadRanOut;
            }
            Ok(verdict == RateVerdict::Carried)
        })?;
        proxy.check()?;
        rates.push(vec![rate]);
        is_router_understated |= load_ran_out && contender != Expediter;
        if load_ran_out {
            finding
                .notes
                .push(format!("The load's CPU ran out before that of {}, so its rate is a lower bound.", proxy.name));
        }
    }
    let rates = finding.figure("Requests/s", &rates, |&rate| rate);
    let against_better = LLM_ROUTERS.into_iter().filter_map(|router| rates.ratio(EXPEDITER, router)).reduce(f64::min);
    // Against a lower bound, or against no rate at all, a ratio would prove nothing.
    let against_better = against_better.filter(|ratio| ratio.is_finite() && !is_router_understated);
    finding.target("Rate, × the better LLM router's", against_better, Bound::AtLeast(4.0));
    Ok(finding)
}

#[derive(PartialEq)]
enum RateVerdict {
    Carried,
    TooSlow,
    /// The replicas were too slow at this rate even without a proxy.
    LoadRanOut,
}

fn try_rate(arena: &Arena, proxy: &Proxy, direct: &[Target], rate: f64) -> Result<RateVerdict> {
    let p99 = |report: &Report| if report.failed() == 0 { Some(report.end_to_end_ms?.p99) } else { None };
    let mut verdict = RateVerdict::TooSlow;
    for _ in 0..TRIES {
        let plan = arena.plan(proxy, shared_prompts(), Arrivals::Poisson(rate));
        let plan = Plan { duration: plan.duration / 2, ..plan };
        let through = plan.run(&Arc::default())?;
        // No baseline is below zero, so none is needed.
        if p99(&through).is_some_and(|p99| p99 < MAX_ADDED_MS) {
            return Ok(RateVerdict::Carried);
        }
        let baseline = Plan { targets: direct.to_vec(), ..plan }.run(&Arc::default())?;
        verdict = match (p99(&through), p99(&baseline).filter(|p99| *p99 < MAX_ADDED_MS)) {
            (_, None) => RateVerdict::LoadRanOut,
            (Some(through), Some(baseline)) if through - baseline < MAX_ADDED_MS => return Ok(RateVerdict::Carried),
            _ => RateVerdict::TooSlow,
        };
    }
    Ok(verdict)
}

/// The highest rate found to be carried, or zero.
pub fn search(first_rate: f64, mut is_carried: impl FnMut(f64) -> Result<bool>) -> Result<f64> {
    let mut carried = 0.0;
    let mut too_high = first_rate;
    for _ in 0..MAX_DOUBLINGS {
        if !is_carried(too_high)? {
            break;
        }
        carried = too_high;
        too_high *= 2.0;
    }
    for _ in 0..BISECTIONS {
        let rate = if carried > 0.0 { (carried * too_high).sqrt() } else { too_high / 2.0 };
        if is_carried(rate)? {
            carried = rate;
        } else {
            too_high = rate;
        }
    }
    Ok(carried)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_search_ends_a_little_below_the_limit() {
        for limit in [500.0, 999.0, 1_300.0, 21_000.0] {
            let found = search(500.0, |rate| Ok(rate <= limit)).unwrap();
            assert!((0.91 * limit..=limit).contains(&found), "{found} for {limit}");
        }
        assert_eq!(search(500.0, |_| Ok(false)).unwrap(), 0.0);
    }
}
