//! From where late requests spent their time, and the state of their pool, to what an operator should mend.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use shard::reporting::punctuality::Holdup;

use super::facts::Facts;

/// A cause is named if it accounts for this share of the misses.
const TELLING_SHARE: f64 = 1.0 / 3.0;
/// Load from elsewhere is named if it is this share of all.
const FOREIGN_SHARE: f64 = 0.1;
const MAX_NAMES: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Upload,
    Gateway,
    NoReplica,
    SickReplica,
    SlowReplica,
    Delay,
    Bypass,
    ColdCache,
    Hardware,
    Overload,
    Quota,
}

/// The target that was missed.
#[derive(Clone, Copy)]
pub struct Miss {
    /// The TTFT target, if that is what was missed.
    pub ttft: Option<Duration>,
    pub is_out_of_reach: bool,
}

pub fn find(facts: &Facts, miss: Miss, holdups: impl Iterator<Item = (Holdup, u64)>) -> Vec<Cause> {
    let mut counts = BTreeMap::<Cause, u64>::new();
    for (holdup, count) in holdups {
        *counts.entry(behind(holdup, facts, miss)).or_default() += count;
    }
    let least = (TELLING_SHARE * counts.values().sum::<u64>() as f64).max(1.0);
    let mut telling = Vec::from_iter(counts.into_iter().filter(|(_, count)| *count as f64 >= least));
    telling.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    telling.into_iter().map(|(cause, _)| cause).collect()
}

/// The first arm that fits decides.
fn behind(holdup: Holdup, facts: &Facts, Miss { ttft, is_out_of_reach }: Miss) -> Cause {
    let Facts { gauges, need, .. } = facts;
    let are_shards_stalled = ttft.is_some_and(|target| facts.loop_delay.quantile(0.9) > Some(target / 2));
    let are_half_slow = !facts.slow.is_empty() && 2 * facts.slow_replicas >= facts.replicas;
    let is_cache_cold = facts.cache_hit_share.is_none_or(|share| share < 0.5);
    let are_engine_queues_short = gauges.engine_waiting < need.serving as f64;
    let would_do_if_all_worked = need.serving < facts.replicas && need.engines <= facts.replicas as f64;
    let is_delayed = ttft.is_some_and(|target| gauges.delay > target.as_secs_f64() / 2.0);
    let foreign_share = gauges.foreign_sequences / gauges.all_sequences().max(1.0);
    match holdup {
        Holdup::Upload => Cause::Upload,
        Holdup::Gateway => Cause::Gateway,
        _ if facts.replicas == 0 => Cause::NoReplica,
        Holdup::Failure => Cause::SickReplica,
        _ if are_shards_stalled => Cause::Gateway,
        Holdup::SlowReplica => Cause::SlowReplica,
        // A request that was held back has no replica of its own to tell by.
        Holdup::Others if are_half_slow => Cause::SlowReplica,
        Holdup::OwnPrefill if is_cache_cold || !is_out_of_reach => Cause::ColdCache,
        Holdup::OwnPrefill => Cause::Hardware,
        Holdup::Others if is_out_of_reach && ttft.is_none() => Cause::Hardware,
        Holdup::Unexplained if are_engine_queues_short => Cause::Delay,
        _ if would_do_if_all_worked => Cause::SickReplica,
        _ if is_delayed && need.load_ratio() < 1.0 => Cause::Delay,
        _ if foreign_share > FOREIGN_SHARE => Cause::Bypass,
        _ => Cause::Overload,
    }
}

impl Cause {
    /// With the figures that show it.
    pub fn describe(self, facts: &Facts) -> String {
        let Facts { gauges, need, .. } = facts;
        match self {
            Self::Upload => "Clients take that long to send their requests.".to_owned(),
            Self::Gateway => "The time goes in the gateway itself; see its cores, its buffers and Redis.".to_owned(),
            Self::NoReplica => "The pool has no replica that is not drained.".to_owned(),
            Self::SickReplica => format!(
                "Replicas fail or fall silent, and {} of {} are in rotation.{}",
                need.serving,
                facts.replicas,
                list(&facts.sick)
            ),
            Self::SlowReplica => {
                format!("Replicas are slower than they were, or than their peers.{}", list(&facts.slow))
            }
            Self::Delay => {
                "First tokens take longer than the replicas' work explains, as when an API process or a proxy is slow."
                    .to_owned()
            }
            Self::Bypass => format!(
                "{:.0} of the {:.0} sequences on the replicas came through no gateway that this one hears from.",
                gauges.foreign_sequences,
                gauges.all_sequences()
            ),
            Self::ColdCache => {
                let mut text =
                    "The late prompts were not in the cache, and their own prefill took the time.".to_owned();
                if let Some(share) = facts.cache_hit_share {
                    text += &format!(" {:.0}% of all prompt tokens miss it.", (1.0 - share) * 100.0);
                }
                text
            }
            Self::Hardware => "Even an idle replica is too slow. This takes faster GPUs or a looser target.".to_owned(),
            Self::Overload if need.wanted() > need.serving as u64 => {
                format!(
                    "Requests wait for each other: the load needs {} replicas, and {} are in rotation.",
                    need.wanted(),
                    need.serving
                )
            }
            Self::Overload => {
                "Requests wait for each other, in bursts that the replicas cannot take at once.".to_owned()
            }
            Self::Quota => format!("Tenants are at their own limits.{}", list(&facts.limited_tenants)),
        }
    }
}

fn list(items: &[String]) -> String {
    match items.len() {
        0 => String::new(),
        1..=MAX_NAMES => format!(" See {}.", items.join(", ")),
        count => format!(" See {}, {} more.", items[..MAX_NAMES].join(", "), count - MAX_NAMES),
    }
}
