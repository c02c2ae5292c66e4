//! Polls one replica. Each replica has its own task and each probe its own loop, so a slow answer
//! delays nothing else.

use std::sync::Arc;
use std::time::Duration;

use scheduler::replica::Replica;
use tokio::time::{Instant, sleep, sleep_until};

use super::pool::PoolState;
use super::probe::Prober;

/// The list of models seldom changes.
const MODELS_INTERVAL: Duration = Duration::from_secs(5);

pub struct ReplicaPoller {
    pub pool: Arc<PoolState>,
    pub replica: Arc<Replica>,
    pub prober: Prober,
    pub interval: Duration,
}

impl ReplicaPoller {
    pub async fn poll_once(&self) {
        tokio::join!(self.poll_health(), self.poll_models(), self.poll_metrics());
    }

    pub async fn keep_polling(self) {
        // Spread out, so that a large fleet's pages do not all arrive together.
        sleep(self.interval.mul_f64(fastrand::f64())).await;
        let health = async {
            loop {
                let started = Instant::now();
                self.poll_health().await;
                sleep_until(started + self.interval).await;
            }
        };
        let models = async {
            loop {
                let is_settled = self.poll_models().await;
                sleep(if is_settled { MODELS_INTERVAL.max(self.interval) } else { self.interval }).await;
            }
        };
        let metrics = async {
            loop {
                let started = Instant::now();
                self.poll_metrics().await;
                sleep_until(started + self.interval).await;
            }
        };
        tokio::join!(health, models, metrics);
    }

    async fn poll_health(&self) {
        let result = self.prober.health().await;
        self.pool.update(self.replica.id, |state| state.handle_health(result));
    }

    async fn poll_models(&self) -> bool {
        let result = self.prober.models().await;
        let has_answered = result.is_ok();
        self.pool.update(self.replica.id, |state| state.handle_models(result));
        has_answered
    }

    async fn poll_metrics(&self) {
        let result = self.prober.metrics().await;
        self.pool.update(self.replica.id, |state| state.handle_metrics(result));
    }
}
