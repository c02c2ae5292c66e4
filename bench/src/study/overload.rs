//! Twice the load that a pool can serve, beside the best that a fixed cap on concurrency does.

use std::ops::Range;
use std::time::Duration;

use clap::ValueEnum;
use loadgen::engine::{Profile, Surprise};
use loadgen::load::Goals;
use rayon::prelude::*;

use super::outcome::{Outcome, Record};
use super::scenario::{Policy, Scenario, WarmUp};
use super::table::{Bound, Target};

/// Admission has this long to notice that the load has risen.
const SETTLING: Duration = Duration::from_secs(15);
const AFTER_RISE: Range<Duration> = Duration::from_secs(8)..Duration::from_secs(30);
/// Long enough for one slowdown of each replica.
const LEAST_SECONDS: f64 = 240.0;
const LEAST_REQUESTS: f64 = 3_000.0;
/// The caps that are tried lie this far apart.
const CAP_STEP: f64 = 1.08;
/// The 70B model cannot meet the usual goals even when idle. It meets these at half its speed.
const GOALS_70B: Goals = Goals { ttft: Duration::from_secs(2), tpot: Duration::from_millis(150) };

pub const SURPRISES: [Option<Surprise>; 4] =
    [None, Some(Surprise::Delay), Some(Surprise::Slowdown), Some(Surprise::Bypass)];

/// A profile, with about what one replica serves in time and how many requests it then has in flight.
pub const PROFILES: [(Profile, f64, f64); 5] = [
    (Profile::Linear, 7.0, 80.0),
    (Profile::Llama8b, 10.0, 120.0),
    (Profile::H200, 20.0, 120.0),
    (Profile::Llama70bTp4, 7.0, 220.0),
    (Profile::Llama70bTp2, 0.7, 22.0),
];

pub struct Pool {
    pub scenario: Scenario,
    /// Twice the most that any cap serves in time, with no surprise. That is above the pool's capacity,
    /// which on one replica is set by the rare long prompt, and is no measure of overload.
    pub rate: f64,
    cap: f64,
}

/// Shares of the requests that came once admission had settled.
#[derive(Clone, Copy)]
pub struct Served {
    pub of_offered: f64,
    pub of_admitted: f64,
}

/// For each pool, the worst of the runs with each surprise and with none.
pub fn measure(seeds: &[u64]) -> Vec<Target> {
    let pools = Vec::from_iter(PROFILES.into_iter().flat_map(|profile| [(profile, 1), (profile, 8)]));
    let rows = |(profile, replicas): ((Profile, f64, f64), usize)| {
        let worst = |&seed: &u64| {
            let pool = Pool::new(profile, replicas, seed);
            let runs = SURPRISES.map(|surprise| (pool.serve(Policy::Expediter, surprise), pool.yardstick(surprise).1));
            let least =
                |figure: fn((Served, Served)) -> f64| 100.0 * runs.map(figure).into_iter().fold(f64::MAX, f64::min);
            (least(|(ours, capped)| ours.of_offered / capped.of_offered), least(|(ours, _)| ours.of_admitted))
        };
        let (against_cap, admitted) = seeds.par_iter().map(worst).unzip();
        let pool = pool_name(profile.0, replicas);
        [
            Target::new(format!("{pool}: served in time, % of the best cap's"), Bound::AtLeast(90.0), against_cap),
            Target::new(format!("{pool}: admitted requests in time, %"), Bound::AtLeast(90.0), admitted),
        ]
    };
    pools.into_par_iter().flat_map_iter(rows).collect()
}

/// Of the requests that were admitted from 8 to 30 s after the load rose, the share that was in time.
pub fn measure_rise(seeds: &[u64]) -> Vec<Target> {
    let pools = Vec::from_iter(PROFILES.into_iter().flat_map(|profile| [(profile, 1), (profile, 8)]));
    let row = |(profile, replicas): ((Profile, f64, f64), usize)| {
        let figures = seeds
            .par_iter()
            .map(|&seed| 100.0 * in_time_after_rise(&Pool::new(profile, replicas, seed).run(Policy::Expediter, None)));
        Target::new(pool_name(profile.0, replicas), Bound::AtLeast(90.0), figures.collect())
    };
    pools.into_par_iter().map(row).collect()
}

pub fn in_time_after_rise(outcome: &Outcome) -> f64 {
    let span = outcome.start() + AFTER_RISE.start..outcome.start() + AFTER_RISE.end;
    outcome.in_time(|record| span.contains(&record.at) && record.is_served())
}

pub fn pool_name(profile: Profile, replicas: usize) -> String {
    format!("{replicas} × `{}`", profile.to_possible_value().expect("no profile is hidden").get_name())
}

impl Pool {
    pub fn new((profile, rate, cap): (Profile, f64, f64), replicas: usize, seed: u64) -> Self {
        let goals =
            if matches!(profile, Profile::Llama70bTp2 | Profile::Llama70bTp4) { GOALS_70B } else { Goals::DEFAULT };
        let scenario = Scenario { seed, ..Scenario::shared_on(profile, replicas).with_goals(goals) };
        let guess = Self { scenario, rate: 2.0 * rate * replicas as f64, cap: cap * replicas as f64 };
        let (cap, served) = guess.yardstick(None);
        Self { rate: 2.0 * guess.rate * served.of_offered, cap, ..guess }
    }

    pub fn serve(&self, policy: Policy, surprise: Option<Surprise>) -> Served {
        let outcome = self.run(policy, surprise);
        let settled = outcome.start() + SETTLING;
        let is_settled = |record: &Record| record.at >= settled;
        Served {
            of_offered: outcome.in_time(is_settled),
            of_admitted: outcome.in_time(|it| is_settled(it) && it.is_served()),
        }
    }

    pub fn run(&self, policy: Policy, surprise: Option<Surprise>) -> Outcome {
        // A minute at half of what the pool can serve, or as long as it takes to fill the caches.
        let warm_up = (15.0 * self.rate).max(200.0 * self.scenario.engines.len() as f64) as usize;
        let requests = warm_up + (LEAST_SECONDS * self.rate).max(LEAST_REQUESTS) as usize;
        Scenario { policy, surprise, requests, warm_up: WarmUp::BeforeRise(warm_up), ..self.scenario.clone() }
            .run(self.rate)
    }

    /// The best cap in hindsight, and what it serves. It climbs until two caps in a row are no better.
    pub fn yardstick(&self, surprise: Option<Surprise>) -> (f64, Served) {
        let capped = |cap: f64| (cap, self.serve(Policy::Capped(cap.round() as usize), surprise));
        let mut best = capped(self.cap);
        for step in [1.0 / CAP_STEP, CAP_STEP] {
            let mut cap = self.cap;
            let mut worse = 0;
            while cap >= 1.0 && (worse < 2 || (step < 1.0 && best.1.of_admitted < 0.5)) {
                cap *= step;
                let tried = capped(cap);
                if tried.1.of_offered > best.1.of_offered {
                    best = tried;
                    worse = 0;
                } else {
                    worse += 1;
                }
            }
        }
        best
    }
}
