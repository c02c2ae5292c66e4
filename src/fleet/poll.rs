//! Polls one replica. Each replica has its own task and each probe its own loop, so a slow answer
//! delays nothing else.

use std::time::Duration;

use futures_channel::mpsc::UnboundedReceiver;
use shard::clock;
use shard::table::pool::AdapterNeed;
use tokio::time::{Instant, sleep, sleep_until};

use super::handle::ReplicaHandle;
use super::identity::Identity;
use super::{adapters, kv_events};
use crate::process::Task;

/// The list of models seldom changes.
const MODELS_INTERVAL: Duration = Duration::from_secs(5);

/// Each poll gives the time from its start to the next one's, or `None` once the replica is gone.
impl ReplicaHandle {
    async fn poll_health(&self) -> Option<Duration> {
        let result = self.prober()?.health().await;
        self.update(|replica| replica.handle_health(result))?;
        self.interval()
    }

    async fn poll_models(&self) -> Option<Duration> {
        let adapter_calls = self.with(|replica| replica.adapter_calls)?;
        let result = self.prober()?.models().await;
        if result.is_ok() {
            self.identify().await?;
        }
        let is_settled = self.update(|replica| {
            replica.handle_models(result, adapter_calls);
            replica.models_problem.is_none() && replica.card().is_some()
        })?;
        let interval = self.interval()?;
        Some(if is_settled { interval.max(MODELS_INTERVAL) } else { interval })
    }

    /// Asks once for each start of the replica.
    async fn identify(&self) -> Option<()> {
        let restarts = self.with(|replica| replica.restarts)?;
        let is_known = self.with(|replica| replica.identified_after == Some(restarts))?;
        if !is_known && let Ok(identity) = Identity::ask(&self.prober()?).await {
            self.update(|replica| {
                replica.identity = identity;
                replica.identified_after = Some(restarts);
            })?;
        }
        Some(())
    }

    async fn poll_metrics(&self) -> Option<Duration> {
        let result = self.prober()?.metrics().await;
        self.update(|replica| replica.handle_metrics(result, clock::now()))?;
        self.interval()
    }
}

/// Polls once, and leaves a task polling for as long as the replica is listed.
pub async fn start(owner: ReplicaHandle, adapter_needs: UnboundedReceiver<AdapterNeed>) {
    let handle = owner.duplicate();
    // Health last, so that the first request finds the replica's engines and capacity known.
    tokio::join!(handle.poll_models(), handle.poll_metrics());
    handle.poll_health().await;
    let task = Task::spawn(async move {
        // Spread out, so that a large fleet's pages do not all arrive together.
        let offset = handle.interval().unwrap_or_default().mul_f64(fastrand::f64());
        tokio::join!(
            repeat(offset, || handle.poll_health()),
            repeat(offset, || handle.poll_models()),
            repeat(offset, || handle.poll_metrics()),
            adapters::serve_needs(&handle, adapter_needs),
            kv_events::follow(&handle),
        );
    });
    owner.with(|replica| replica.task = Some(task));
}

async fn repeat<Poll: Future<Output = Option<Duration>>>(offset: Duration, poll: impl Fn() -> Poll) {
    sleep(offset).await;
    loop {
        let started = Instant::now();
        let Some(interval) = poll().await else { return };
        sleep_until(started + interval).await;
    }
}
