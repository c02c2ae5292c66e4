//! Frees what was held for tenants and keys that have gone. That happens on the poller, and never on a shard.

use std::sync::Arc;
use std::time::Duration;

use super::Tenants;

const INTERVAL: Duration = Duration::from_secs(1);

impl Tenants {
    pub(super) async fn keep_freeing(&self) {
        loop {
            tokio::time::sleep(INTERVAL).await;
            self.free_released().await;
        }
    }

    async fn free_released(&self) {
        {
            let inner = &mut *self.lock();
            inner.replaced_keys.retain(|keys| Arc::strong_count(keys) > 1);
            inner.roster.spend.free_released(&mut inner.roster.entries);
        }
        self.quotas.free_released().await;
    }
}

#[cfg(test)]
mod tests;
