//! The lines of a report's charts.

use hdrhistogram::Histogram;

use super::counts::Counts;
use super::tally::{Tally, Timings};
use super::timeline::{CoarseTimings, Points, Slice};

/// Points on a distribution for each nine in its percentiles.
const STEPS_A_NINE: u32 = 20;

/// One kind of time, in milliseconds.
#[derive(Clone, Debug, Default)]
pub struct Curves {
    /// Against the nines in a percentile: 1 is p90, and 2 is p99.
    pub distribution: Points,
    /// Against seconds.
    pub p50: Points,
    pub p99: Points,
}

/// Rates are in requests a second, against seconds.
#[derive(Clone, Debug, Default)]
pub struct Plots {
    pub offered: Points,
    pub completed: Points,
    pub in_time: Points,
    pub ttft: Curves,
    pub tpot: Curves,
    pub end_to_end: Curves,
    pub token_delay: Curves,
}

impl Plots {
    pub(super) fn new(tally: &Tally) -> Self {
        let timeline = &tally.timeline;
        let rate = |count: fn(&Counts) -> u64| {
            timeline.points(|slice| Some(count(&slice.requests) as f64 / timeline.width.as_secs_f64()))
        };
        let curves = |whole: &Timings, part: fn(&Slice) -> &CoarseTimings| {
            let [p50, p99] = [0.5, 0.99].map(|quantile| timeline.points(|slice| millis(&part(slice).0, quantile)));
            Curves { distribution: distribution(&whole.0), p50, p99 }
        };
        Self {
            offered: rate(|counts| counts.offered),
            completed: rate(|counts| counts.completed),
            in_time: rate(|counts| counts.in_time),
            ttft: curves(&tally.ttft, |slice| &slice.ttft),
            tpot: curves(&tally.tpot, |slice| &slice.tpot),
            end_to_end: curves(&tally.end_to_end, |slice| &slice.end_to_end),
            token_delay: curves(&tally.token_delay, |slice| &slice.token_delay),
        }
    }
}

/// It goes as far into the tail as there are samples for.
fn distribution(micros: &Histogram<u64>) -> Points {
    let steps = ((micros.len() as f64).log10() * f64::from(STEPS_A_NINE)).ceil() as u32;
    let nines = (0..=steps).map(|step| f64::from(step) / f64::from(STEPS_A_NINE));
    nines.filter_map(|nines| Some((nines, millis(micros, 1.0 - 0.1f64.powf(nines))?))).collect()
}

fn millis(micros: &Histogram<u64>, quantile: f64) -> Option<f64> {
    (!micros.is_empty()).then(|| micros.value_at_quantile(quantile) as f64 / 1e3)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::timeline::Timeline;
    use super::*;

    #[test]
    fn a_stall_shows_when_it_happened_whichever_worker_saw_it() {
        let worker = |at_second, ttft_micros| {
            let mut timeline = Timeline::with_slices(Duration::from_secs(10), Duration::from_secs(1), 4);
            assert!(timeline.slice(Duration::from_secs(9)).is_none());
            let slice = timeline.slice(Duration::from_secs(at_second)).unwrap();
            slice.requests.offered += 1;
            slice.ttft.record(Duration::from_micros(ttft_micros));
            Tally { timeline, ..Tally::default() }
        };
        let mut total = Tally::default();
        for tally in [worker(10, 5), worker(12, 250), worker(12, 5)] {
            total.add(tally);
        }
        let plots = Plots::new(&total);
        assert_eq!(plots.ttft.p99, [(0.5, 0.005), (2.5, 0.25)]);
        assert_eq!(plots.offered, [(0.5, 1.0), (1.5, 0.0), (2.5, 2.0)]);
    }

    #[test]
    fn a_distribution_runs_from_the_least_time_to_the_most() {
        let mut times = Timings::default();
        for micros in 1..=1_000 {
            times.record(Duration::from_micros(micros));
        }
        let points = distribution(&times.0);
        assert_eq!(points[0], (0.0, 0.001));
        assert!((points[STEPS_A_NINE as usize].1 - 0.9).abs() < 0.002 && points.last().unwrap().1 >= 0.999);
        assert_eq!(distribution(&Timings::default().0), []);
    }
}
