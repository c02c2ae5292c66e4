//! Keeps the last minute's samples, and ten minutes of how each pool has stood against its targets.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};
use shard::reporting::stats::Stats;

use super::targets::{self, Facts, Targets};
use super::window::{Window, WindowSample};
use super::{Admin, Failure};

const INTERVAL: Duration = Duration::from_secs(5);
/// A minute. A sample takes about 80 kB for each pool, 50 more for each of its tiers, and 25 for each shard.
const MAX_SAMPLES: usize = 12;
/// Ten minutes.
const MAX_POINTS: usize = 120;

/// For each pool, each figure as a share of its target.
type Point = BTreeMap<Arc<str>, Targets<Option<f32>>>;

#[derive(Default)]
pub struct Recent {
    lists: Mutex<RecentLists>,
    /// Why the latest sample could not be taken.
    pub(super) failure: ArcSwapOption<Failure>,
}

/// Both are oldest first.
#[derive(Default)]
struct RecentLists {
    samples: VecDeque<Arc<WindowSample>>,
    points: VecDeque<Point>,
}

impl Recent {
    pub(super) fn samples(&self) -> Vec<Arc<WindowSample>> {
        self.lock().samples.iter().cloned().collect()
    }

    fn push(&self, sample: Arc<WindowSample>, point: Point) {
        let mut lists = self.lock();
        if lists.samples.len() == MAX_SAMPLES {
            lists.samples.pop_front();
        }
        lists.samples.push_back(sample);
        if lists.points.len() == MAX_POINTS {
            lists.points.pop_front();
        }
        lists.points.push_back(point);
    }

    fn lock(&self) -> MutexGuard<'_, RecentLists> {
        self.lists.lock().expect("a panic on the poller core ends the process")
    }
}

pub async fn keep_up(admin: &Admin) {
    loop {
        match admin.reports().await {
            Ok(reports) => {
                admin.recent.failure.store(None);
                take_sample(admin, &reports);
            }
            // A stuck shard makes the window longer, until it answers again.
            Err(failure) => admin.recent.failure.store(Some(Arc::new(failure))),
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

fn take_sample(admin: &Admin, reports: &[Stats]) {
    let window = Window::new(admin.recent.samples(), WindowSample::new(&admin.running, reports));
    let mut point = Point::new();
    for pool in admin.running.fleet.pools() {
        let facts = Facts::gather(&pool, &window, &admin.running);
        point.insert(Arc::clone(&pool.name), targets::judge(&facts).shares());
    }
    admin.recent.push(Arc::clone(&window.last), point);
}

/// `/history`: how each pool has stood against its targets.
pub async fn history(State(admin): State<Arc<Admin>>) -> Json<Value> {
    Json(json!({"interval_seconds": INTERVAL.as_secs(), "points": admin.recent.lock().points}))
}

#[cfg(test)]
mod tests {
    use shard::reporting::punctuality::Holdup;

    use super::*;
    use crate::admin::window::tests::sample;

    #[test]
    fn a_bad_start_leaves_the_window() {
        let recent = Recent::default();
        let mut total = Stats::default();
        let mut serve = |ttft, failures| {
            let pool = total.pool(&"p".into());
            pool.tiers.entry(None).or_default().times[0].record(Duration::from_micros(ttft));
            *pool.unserved.entry(("overloaded", Holdup::Others)).or_default() += failures;
            let window = Window::new(recent.samples(), sample(&total, 0, 0));
            recent.push(Arc::clone(&window.last), Point::new());
            let traffic = window.traffic("p");
            (traffic.tiers[&None].times[0].quantile(1.0).map(|ttft| ttft.as_micros()), traffic.unserved.len())
        };
        assert_eq!(serve(1, 0), (None, 0));
        assert_eq!(serve(200, 1), (Some(200), 1));
        for _ in 1..MAX_SAMPLES {
            assert_eq!(serve(7, 0), (Some(200), 1));
        }
        assert_eq!(serve(7, 0), (Some(7), 0));
    }
}
