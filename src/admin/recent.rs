//! Keeps the last minute's samples, and ten minutes of how each pool has stood against its targets.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};

use super::targets::{self, Facts, Targets};
use super::window::{Sample, Window};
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
    /// Both are oldest first.
    lists: Mutex<(VecDeque<Arc<Sample>>, VecDeque<Point>)>,
    /// Why the latest sample could not be taken.
    pub(super) failure: ArcSwapOption<Failure>,
}

impl Recent {
    pub(super) fn samples(&self) -> Vec<Arc<Sample>> {
        self.lock().0.iter().cloned().collect()
    }

    fn push(&self, sample: Arc<Sample>, point: Point) {
        let (samples, points) = &mut *self.lock();
        samples.push_back(sample);
        samples.drain(..samples.len().saturating_sub(MAX_SAMPLES));
        points.push_back(point);
        points.drain(..points.len().saturating_sub(MAX_POINTS));
    }

    fn lock(&self) -> MutexGuard<'_, (VecDeque<Arc<Sample>>, VecDeque<Point>)> {
        self.lists.lock().expect("a panic on the poller core ends the process")
    }
}

pub async fn keep_up(admin: &Admin) {
    loop {
        let reports = admin.reports().await;
        admin.recent.failure.store(reports.as_ref().err().cloned().map(Arc::new));
        // A stuck shard makes the window longer, until it answers again.
        if let Ok(reports) = reports {
            let window = Window::new(admin.recent.samples(), Sample::new(&admin.running, &reports));
            let pools = admin.running.fleet.pools();
            let point = pools.iter().map(|pool| {
                (Arc::clone(&pool.name), targets::judge(&Facts::gather(pool, &window, &admin.running)).shares())
            });
            admin.recent.push(Arc::clone(&window.last), point.collect());
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

/// `/history`: how each pool has stood against its targets.
pub async fn history(State(admin): State<Arc<Admin>>) -> Json<Value> {
    Json(json!({"interval_seconds": INTERVAL.as_secs(), "points": admin.recent.lock().1}))
}

#[cfg(test)]
mod tests {
    use shard::reporting::punctuality::Holdup;
    use shard::reporting::stats::Stats;

    use super::*;
    use crate::admin::window::tests::sample;

    #[test]
    fn a_bad_start_leaves_the_window() {
        let (recent, mut total) = (Recent::default(), Stats::default());
        let mut serve = |ttft, failures| {
            let pool = total.pool(&"p".into());
            pool.tiers.entry(None).or_default().times[0].record(Duration::from_micros(ttft));
            *pool.unserved.entry(("overloaded", Holdup::Others)).or_default() += failures;
            let window = Window::new(recent.samples(), sample(&total, (0, 0)));
            recent.push(Arc::clone(&window.last), Point::new());
            let traffic = window.traffic("p");
            (traffic.tiers[&None].times[0].quantile(1.0).map(|ttft| ttft.as_micros()), traffic.unserved.len())
        };
        assert_eq!(serve(1, 0), (None, 0));
        assert_eq!(serve(200, 1), (Some(200), 1));
        (1..MAX_SAMPLES).for_each(|_| assert_eq!(serve(7, 0), (Some(200), 1)));
        assert_eq!(serve(7, 0), (Some(7), 0));
    }
}
