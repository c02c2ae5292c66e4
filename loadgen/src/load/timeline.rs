//! A run's times in enough detail to plot. They are kept only if the plan asks for them.

use std::time::Duration;

use hdrhistogram::Histogram;

use super::Plan;
use super::counts::Counts;

const SLICES: u32 = 60;
/// A slice is long enough for about this many requests, or its percentiles would be noise.
const REQUESTS_A_SLICE: f64 = 10.0;

pub type Points = Vec<(f64, f64)>;

/// What was due within one stretch of a run.
#[derive(Default)]
pub struct Slice {
    pub requests: Counts,
    pub ttft: CoarseTimings,
    pub tpot: CoarseTimings,
    pub end_to_end: CoarseTimings,
    /// By when each token came.
    pub token_delay: CoarseTimings,
}

/// Durations up to an hour, to two digits: 26 kB.
pub struct CoarseTimings(pub Histogram<u64>);

impl Default for CoarseTimings {
    fn default() -> Self {
        Self(Histogram::new_with_max(3_600_000_000, 2).expect("the bounds are valid"))
    }
}

impl CoarseTimings {
    pub fn record(&mut self, time: Duration) {
        self.0.saturating_record(time.as_micros().try_into().unwrap_or(u64::MAX));
    }
}

/// The timed part of a run, in equal slices. The default has none, and so records nothing.
#[derive(Default)]
pub struct Timeline {
    start: Duration,
    pub width: Duration,
    slices: Vec<Slice>,
}

impl Timeline {
    pub fn new(plan: &Plan) -> Self {
        if !plan.keeps_plots {
            return Self::default();
        }
        let due = plan.workload.requests().map(|request| request.at).skip_while(|at| *at < plan.warm_up);
        let enough = (REQUESTS_A_SLICE * f64::from(SLICES)) as usize;
        let requests = due.take_while(|at| *at < plan.end()).take(enough).count();
        let count = ((requests as f64 / REQUESTS_A_SLICE) as u32).max(2);
        Self::with_slices(plan.warm_up, plan.duration / count, count)
    }

    pub fn with_slices(start: Duration, width: Duration, count: u32) -> Self {
        Self { start, width, slices: (0..count).map(|_| Slice::default()).collect() }
    }

    /// `at` counts from the start of the run.
    pub fn slice(&mut self, at: Duration) -> Option<&mut Slice> {
        let index = at.checked_sub(self.start)?.as_nanos().checked_div(self.width.as_nanos())?;
        self.slices.get_mut(usize::try_from(index).ok()?)
    }

    pub fn add(&mut self, other: Self) {
        if self.slices.is_empty() {
            *self = other;
            return;
        }
        for (slice, other) in self.slices.iter_mut().zip(other.slices) {
            slice.requests += other.requests;
            slice.ttft.0 += other.ttft.0;
            slice.tpot.0 += other.tpot.0;
            slice.end_to_end.0 += other.end_to_end.0;
            slice.token_delay.0 += other.token_delay.0;
        }
    }

    /// A figure at the middle of each slice, in seconds, as far as the run got.
    pub fn points(&self, figure: impl Fn(&Slice) -> Option<f64>) -> Points {
        let reached = self.slices.iter().rposition(|slice| slice.requests.offered > 0).map_or(0, |last| last + 1);
        let point = |(index, slice)| Some(((index as f64 + 0.5) * self.width.as_secs_f64(), figure(slice)?));
        self.slices[..reached].iter().enumerate().filter_map(point).collect()
    }
}
