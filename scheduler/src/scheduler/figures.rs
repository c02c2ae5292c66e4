//! What a pool has learned that belongs to no one engine, for the process that takes over.

use super::Scheduler;
use crate::estimate::Estimate;

/// In the order of [`Scheduler::estimates`], which is a format between releases.
#[derive(serde::Deserialize, serde::Serialize)]
pub(crate) struct PoolFigures(Vec<f64>);

impl Scheduler {
    pub(crate) fn figures(&self) -> PoolFigures {
        PoolFigures(self.estimates().map(Estimate::get).collect())
    }

    /// The figures of a release that kept other ones are left out.
    pub(crate) fn set_figures(&self, PoolFigures(figures): PoolFigures) {
        if figures.len() != self.estimates().count() {
            return;
        }
        for (estimate, figure) in self.estimates().zip(figures) {
            estimate.set(figure);
        }
    }

    fn estimates(&self) -> impl Iterator<Item = &Estimate> {
        self.answers.estimates().chain([&self.transfer_base, &self.transfer_per_token, &self.traffic.hit_share])
    }
}
