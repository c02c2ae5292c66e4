//! Several gateways in front of one fleet, beside one.

use std::time::Duration;

use loadgen::engine::{Profile, Sickness};
use loadgen::workload::{Mix, Size};
use rayon::prelude::*;
use scheduler::Time;
use scheduler::request::Tier;

use super::capacities::Work;
use super::network::Link;
use super::outcome::{Outcome, Record};
use super::scenario::{Scenario, TIER, WarmUp};
use super::sick::Illness;
use super::table::{Bound, Target};
use super::world::Change;

const LOSSY: Link = Link { loss: 0.1, ..Link::USUAL };
/// The load, as a share of one gateway's capacity, at which a gateway joins or dies.
const BUSY: f64 = 0.8;
const CHANGE_AT: Time = Time::from_secs(180);

pub fn measure(works: &[Work], seeds: &[u64]) -> Vec<Target> {
    let mut targets = Vec::new();
    for work in works {
        eprintln!("Measuring {}", work.name);
        let one = each_seed(seeds, &work.scenario, |scenario, _| scenario.capacity(work.guess));
        let ratios = |link| {
            let three = Scenario { gateways: 3, link, ..work.scenario.clone() };
            each_seed(seeds, &three, |scenario, index| scenario.capacity(one[index]) / one[index])
        };
        let name = work.name;
        let mut add = |what: &str, bound, figures| targets.push(Target::new(format!("{name}: {what}"), bound, figures));
        add("one gateway's capacity, requests/s", Bound::None, one.clone());
        add("three gateways' capacity ÷ that", Bound::AtLeast(0.95), ratios(Some(Link::USUAL)));
        add("the same with a tenth of the bulletins lost", Bound::AtLeast(0.9), ratios(Some(LOSSY)));
        add("the same with no Redis", Bound::None, ratios(None));
        for (verb, change) in [("joins", Change::GatewayJoins), ("dies", Change::GatewayDies)] {
            let lost =
                each_seed(seeds, &work.scenario, |scenario, index| hits_lost(scenario, change, BUSY * one[index]));
            add(&format!("points of cache hits lost 10 s after a third gateway {verb}"), Bound::Under(3.0), lost);
        }
    }
    targets.push(eight_gateways(seeds));
    targets.extend(under_stress(seeds));
    targets
}

fn each_seed(seeds: &[u64], scenario: &Scenario, figure: impl Fn(Scenario, usize) -> f64 + Sync) -> Vec<f64> {
    seeds.par_iter().enumerate().map(|(index, &seed)| figure(Scenario { seed, ..scenario.clone() }, index)).collect()
}

/// Beside the same requests through one gateway, over the half minute from 10 s after the change.
pub fn hits_lost(scenario: Scenario, change: Change, rate: f64) -> f64 {
    let span = CHANGE_AT + Duration::from_secs(10)..CHANGE_AT + Duration::from_secs(40);
    let requests = (rate * span.end.as_secs_f64() * 1.2) as usize;
    let one = Scenario { requests, warm_up: WarmUp::Steady(0), ..scenario };
    let three = Scenario { gateways: 3, changes: vec![(CHANGE_AT, change)], ..one.clone() };
    let hits = |scenario: Scenario| scenario.run(rate).cache_hits(|record| span.contains(&record.at));
    100.0 * (hits(one) - hits(three))
}

pub fn eight_gateways(seeds: &[u64]) -> Target {
    let fleet = Scenario { requests: 60_000, ..Scenario::shared_on(Profile::Linear, 64) };
    let ratios = each_seed(seeds, &fleet, |scenario, _| {
        let one = scenario.capacity(420.0);
        Scenario { gateways: 8, ..scenario }.capacity(one) / one
    });
    Target::new("Shared on 64 replicas: eight gateways' capacity ÷ one's", Bound::AtLeast(0.9), ratios)
}

/// What must hold for three gateways as it does for one. A gateway carries about 53 requests/s here.
pub fn under_stress(seeds: &[u64]) -> Vec<Target> {
    let three = Scenario { gateways: 3, ..Scenario::default() };
    let percent = |scenario: &Scenario, rate, share: fn(&Outcome) -> f64| {
        each_seed(seeds, scenario, |scenario, _| 100.0 * share(&scenario.run(rate)))
    };
    let overload = percent(&three, 106.0, |run| run.in_time(Record::is_served));
    let flood = Scenario { pins_tenants: true, ..three.clone().with_mix(Mix::tenants(10, 10.0)) };
    let spared = percent(&flood, 80.0, |run| run.share(|record| record.tenant != 0, Record::is_served));
    let adapters = percent(&three.clone().with_mix(Mix::adapters(60)), 42.0, Outcome::adapters_resident);
    let chat = percent(&two_tiers(8, 12_000), 80.0, |run| run.share(|record| record.tenant == 1, Record::is_served));
    let harm = each_seed(seeds, &three, |scenario, _| {
        100.0 * Illness::run_through(scenario.gateways, Sickness::Breaks, 8, 32.0, scenario.seed).harm()
    });
    vec![
        Target::new("At twice capacity: admitted requests in time, %", Bound::AtLeast(90.0), overload),
        Target::new("A tenant floods one gateway: the others served, %", Bound::AtLeast(99.0), spared),
        Target::new("A lower tier floods one gateway: the higher served on another, %", Bound::AtLeast(99.9), chat),
        Target::new("60 adapters in 64 slots: requests that find theirs resident, %", Bound::AtLeast(95.0), adapters),
        Target::new("A replica breaks its streams: failed from 5 s on, %", Bound::None, harm),
    ]
}

/// Tenant 0 brings four fifths of the load in a tier that can wait, and tenant 1 the rest in a higher one. Each has
/// a gateway to itself.
pub fn two_tiers(replicas: usize, requests: usize) -> Scenario {
    let background = Tier { priority: -10, max_queue: Some(Duration::from_secs(300)), ..Tier::default() };
    let mix = Mix { output: Size::Around(500), system_prompts: 75 * replicas as u32, ..Mix::tenants(2, 4.0) };
    Scenario {
        gateways: 2,
        pins_tenants: true,
        tenant_tiers: vec![background, TIER],
        requests,
        ..Scenario::default().with_fleet(Profile::Linear, replicas).with_mix(mix)
    }
}
