//! What the router must achieve, and the experiments that show whether it does.

use std::time::Duration;

use loadgen::engine::Profile;
use loadgen::load::Goals;
use loadgen::workload::{Mix, Size};
use rayon::prelude::*;
use scheduler::request::Tier;

use super::capacities::{Capacities, Work};
use super::outcome::{MAX_REFUSED, Outcome, Record};
use super::rules::Rule;
use super::scenario::{Policy, Scenario};
use super::table::{Bound, Target};
use super::world::Change;

/// The load, as a share of capacity, of the experiments that are not about overload.
const BUSY: f64 = 0.8;
const TENANTS: u32 = 10;
const FLOOD: f64 = 10.0;
const CHANGE_AT: Duration = Duration::from_secs(240);

pub fn measure(works: &[Work], capacities: &Capacities, seeds: &[u64]) -> Vec<Target> {
    let mut study =
        Study { seeds, capacity: capacities.best(0, |policy| policy == Policy::Expediter), targets: Vec::new() };
    study.against_other_rules(capacities);
    study.refusals(works, capacities);
    study.within_capacity();
    study.overload();
    study.memory_bound();
    study.flood();
    study.adapters();
    study.replica_changes();
    study.slow_pool();
    study.targets
}

struct Study<'a> {
    seeds: &'a [u64],
    /// Ours on *Shared*, for each seed.
    capacity: Vec<f64>,
    targets: Vec<Target>,
}

impl Study<'_> {
    fn against_other_rules(&mut self, capacities: &Capacities) {
        let ratio = |work, included: fn(Policy) -> bool| {
            ratios(&capacities.best(work, |policy| policy == Policy::Expediter), &capacities.best(work, included))
        };
        let rival = ratio(0, |policy| policy == Policy::Peer(Rule::PrefillTimesBatch));
        self.add("Shared: capacity ÷ that of prefill × batch", Bound::AtLeast(1.15), rival);
        let others = ratio(0, |policy| matches!(policy, Policy::Peer(rule) if rule != Rule::PrefillTimesBatch));
        self.add("Shared: capacity ÷ the best of the rest", Bound::AtLeast(2.5), others);
        for (work, name) in capacities.works.iter().enumerate().skip(1) {
            let figures = ratio(work, |policy| policy != Policy::Expediter);
            self.add(&format!("{name}: capacity ÷ the best other rule's"), Bound::AtLeast(1.0), figures);
        }
    }

    /// Capacity itself allows no more refusals than this, so the loads below it are what is tested.
    fn refusals(&mut self, works: &[Work], capacities: &Capacities) {
        for (index, work) in works.iter().enumerate() {
            let rates = capacities.best(index, |policy| policy == Policy::Expediter);
            let most = |(&seed, rate): (&u64, &f64)| {
                let refused = |load: f64| Scenario { seed, ..work.scenario.clone() }.run(rate * load).most_refused();
                100.0 * [0.5, 0.8, 0.9, 1.0].map(refused).into_iter().fold(0.0, f64::max)
            };
            let what = format!("{}: most refused of a size class, at 50 to 100% of capacity, %", work.name);
            self.add(&what, Bound::Under(100.0 * MAX_REFUSED), self.seeds.par_iter().zip(&rates).map(most).collect());
        }
    }

    fn within_capacity(&mut self) {
        let full = self.run(&Scenario::default(), 1.0);
        self.add("At capacity: p50 TTFT, ms", Bound::Under(180.0), each(&full, |run| run.ttft_ms(0.5, |_| true)));
        let busy = self.run(&Scenario::default(), BUSY);
        let large = |holds: fn(&Record) -> bool| each(&busy, |run| 100.0 * run.share(Record::is_large, holds));
        self.add("At 80% of it: large prompts served, %", Bound::AtLeast(99.0), large(Record::is_served));
        self.add(
            "At 80% of it: large prompts within their own TTFT, %",
            Bound::None,
            large(|it| it.meets_ttft(Goals::DEFAULT)),
        );
        let in_time = each(&busy, |run| 100.0 * run.in_time(|_| true));
        self.add("At 80% of it: all requests served in time, %", Bound::None, in_time);
    }

    fn overload(&mut self) {
        let runs = self.run(&Scenario::default(), 2.0);
        let in_time = each(&runs, |run| 200.0 * run.in_time(|_| true));
        self.add("At twice capacity: served in time, % of capacity", Bound::AtLeast(90.0), in_time);
        let admitted = each(&runs, |run| 100.0 * run.in_time(Record::is_served));
        self.add("At twice capacity: admitted requests in time, %", Bound::AtLeast(95.0), admitted);
        let served = |large| each(&runs, |run| run.share(|record| record.is_large() == large, Record::is_served));
        let large = ratios(&served(true), &served(false));
        self.add("At twice capacity: large prompts' admission rate ÷ the others'", Bound::AtLeast(0.5), large);
    }

    /// Long answers fill the cache while steps are still fast.
    fn memory_bound(&mut self) {
        let question = Size::Around(1_000);
        let output = Size::Around(1_500);
        let mix = Mix { system_tokens: 500, question, output, large_share: 0.0, ..Mix::shared() };
        let runs = self.run(&Scenario { requests: 10_000, ..Scenario::default().with_mix(mix) }, 0.3);
        self.add("Long answers: KV occupancy, %", Bound::AtLeast(75.0), each(&runs, |run| 100.0 * run.kv_usage()));
        let preemptions = each(&runs, |run| 1e3 * run.preemptions_per_request());
        self.add("Long answers: preemptions in 1,000 requests", Bound::Under(1.0), preemptions);
    }

    fn flood(&mut self) {
        let load = BUSY * (f64::from(TENANTS - 1) + FLOOD) / f64::from(TENANTS);
        let runs = self.run(&Scenario::default().with_mix(Mix::tenants(TENANTS, FLOOD)), load);
        let others = each(&runs, |run| run.ttft_ms(0.99, |record| record.tenant != 0));
        self.add("One of ten tenants floods: the others' p99 TTFT, ms", Bound::Under(400.0), others);
    }

    fn adapters(&mut self) {
        let runs = self.run(&Scenario::default().with_mix(Mix::adapters(60)), BUSY);
        let resident = each(&runs, |run| 100.0 * run.adapters_resident() * run.share(|_| true, Record::is_served));
        self.add("60 adapters in 64 slots: requests that find theirs resident, %", Bound::AtLeast(95.0), resident);
    }

    /// Compares the minute before the change with the half minute around the end of the next.
    fn replica_changes(&mut self) {
        let seconds = Duration::from_secs;
        let leaves = vec![(CHANGE_AT, Change::Health(false))];
        let joins = vec![(Duration::ZERO, Change::Health(false)), (CHANGE_AT, Change::Health(true))];
        for (verb, changes) in [("leaves", leaves), ("joins", joins)] {
            let runs = self.run(&Scenario { changes, ..Scenario::default() }, BUSY * 7.0 / 8.0);
            let before = CHANGE_AT - seconds(60)..CHANGE_AT;
            let after = CHANGE_AT + seconds(45)..CHANGE_AT + seconds(75);
            let lost = each(&runs, |run| 100.0 * (run.hit_rate(before.clone()) - run.hit_rate(after.clone())));
            self.add(&format!("A replica {verb}: points of hit rate lost a minute later"), Bound::Under(5.0), lost);
        }
    }

    /// Offered just what it can serve, a pool that refuses loses most; offered more, it always has work.
    fn slow_pool(&mut self) {
        let tiered = Scenario { requests: 5_000, ..Scenario::default().with_fleet(Profile::Llama70bTp2, 8) };
        let untiered = Scenario { tier: Tier::default(), ..tiered.clone() };
        let most = each(&self.run(&untiered, 0.2), Outcome::requests_per_second);
        for (offered, load) in [("that throughput", 1.0), ("twice that", 2.0)] {
            let throughputs = |scenario: &Scenario| {
                let run = |(&seed, most): (_, &f64)| Scenario { seed, ..scenario.clone() }.run(most * load);
                each(&self.seeds.iter().zip(&most).map(run).collect::<Vec<_>>(), Outcome::output_tokens_per_second)
            };
            let figures = ratios(&throughputs(&tiered), &throughputs(&untiered));
            let what = format!("70B on two cards: throughput ÷ that with no tier, offered {offered}");
            self.add(&what, Bound::AtLeast(0.9), figures);
        }
    }

    /// One run for each seed, at `load` times that seed's capacity.
    fn run(&self, scenario: &Scenario, load: f64) -> Vec<Outcome> {
        let run = |(&seed, capacity): (_, &f64)| Scenario { seed, ..scenario.clone() }.run(capacity * load);
        self.seeds.par_iter().zip(&self.capacity).map(run).collect()
    }

    fn add(&mut self, what: &str, bound: Bound, figures: Vec<f64>) {
        self.targets.push(Target::new(what, bound, figures));
    }
}

fn each(runs: &[Outcome], figure: impl Fn(&Outcome) -> f64) -> Vec<f64> {
    runs.iter().map(figure).collect()
}

fn ratios(ours: &[f64], theirs: &[f64]) -> Vec<f64> {
    ours.iter().zip(theirs).map(|(ours, theirs)| ours / theirs).collect()
}
