//! Bounds what tenants' questions cost, however often they ask.
//!
//! Each tenant has one turn, which it holds through its question and a rest after it. Two questions are worked on at a
//! time, in the order of their coming, each on a thread of low priority.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use shard::api::error::{ApiError, Code};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use crate::process;

const WORKERS: usize = 2;
/// For a tenant's turn, and again for a worker.
const MAX_WAIT: Duration = Duration::from_secs(10);
const MIN_REST: Duration = Duration::from_millis(200);
/// Times the CPU that the question took, so that a tenant gets at most a fifth of a core.
const REST_FACTOR: u32 = 4;

pub struct Turns {
    tenants: Mutex<HashMap<Arc<str>, Arc<Semaphore>>>,
    workers: Arc<Semaphore>,
}

impl Default for Turns {
    fn default() -> Self {
        Self { tenants: Mutex::default(), workers: Arc::new(Semaphore::new(WORKERS)) }
    }
}

impl Turns {
    /// Once begun, the work keeps its turn even if this future is dropped.
    pub async fn run<T: Send + 'static>(
        &self,
        tenant: &Arc<str>,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        let turn = wait_for(self.turn_of(tenant)).await.ok_or_else(|| {
            let message = "This tenant's questions about its usage are answered one at a time, and others come first.";
            ApiError::new(Code::RateLimitExceeded, message).with_retry_after(MAX_WAIT)
        })?;
        let worker = wait_for(Arc::clone(&self.workers)).await.ok_or_else(busy)?;
        let (sender, receiver) = oneshot::channel();
        let started = process::spawn_modest("bills-history", move || {
            let outcome = work();
            drop(worker);
            let _ = sender.send(outcome);
            std::thread::sleep(MIN_REST.max(process::cpu_time() * REST_FACTOR));
            drop(turn);
        });
        started.map_err(|_| busy())?;
        receiver.await.map_err(|_| busy())
    }

    fn turn_of(&self, tenant: &Arc<str>) -> Arc<Semaphore> {
        let mut tenants = self.tenants.lock().unwrap_or_else(PoisonError::into_inner);
        tenants.retain(|_, turn| Arc::strong_count(turn) > 1);
        Arc::clone(tenants.entry(Arc::clone(tenant)).or_insert_with(|| Arc::new(Semaphore::new(1))))
    }
}

async fn wait_for(semaphore: Arc<Semaphore>) -> Option<OwnedSemaphorePermit> {
    tokio::time::timeout(MAX_WAIT, semaphore.acquire_owned()).await.ok()?.ok()
}

fn busy() -> ApiError {
    ApiError::new(Code::GatewayBusy, "The gateway is busy with other questions about usage.").with_retry_after(MAX_WAIT)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Instant;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_tenant_that_hangs_up_and_asks_again_waits_for_itself_and_holds_up_no_other() {
        let turns = Turns::default();
        let (eager, calm) = ("eager".into(), "calm".into());
        let (release, released) = mpsc::channel::<()>();
        assert!(turns.run(&eager, move || released.recv()).now_or_never().is_none());
        for _ in 0..10 {
            assert!(turns.run(&eager, || unreachable!("it has no turn")).now_or_never().is_none());
        }
        assert_eq!(turns.run(&calm, || 1).await.unwrap(), 1);

        let before = Instant::now();
        drop(release);
        assert!(turns.run(&eager, Instant::now).await.unwrap() >= before + MIN_REST);
    }
}
