//! One replica as the tasks that watch it see it.

use std::sync::Weak;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use super::pool::PoolState;
use super::probe::Prober;
use super::replica::ReplicaState;

/// Each method gives `None` once the replica is gone.
pub struct ReplicaHandle {
    pool: Weak<PoolState>,
    pub name: String,
    /// Where the replica last was in its pool's list.
    place: AtomicUsize,
}

impl ReplicaHandle {
    pub fn new(pool: Weak<PoolState>, name: String) -> Self {
        Self { pool, name, place: AtomicUsize::new(0) }
    }

    pub fn duplicate(&self) -> Self {
        Self::new(self.pool.clone(), self.name.clone())
    }

    /// For a change that shards must see.
    pub fn update<T>(&self, change: impl FnOnce(&mut ReplicaState) -> T) -> Option<T> {
        self.pool.upgrade()?.update(|replicas| self.find(replicas), change)
    }

    /// For a look, or a change that shards need not see.
    pub fn with<T>(&self, work: impl FnOnce(&mut ReplicaState) -> T) -> Option<T> {
        let pool = self.pool.upgrade()?;
        let mut inner = pool.lock();
        Some(work(self.find(&mut inner.replicas)?))
    }

    fn find<'a>(&self, replicas: &'a mut [ReplicaState]) -> Option<&'a mut ReplicaState> {
        let has_name = |replica: &ReplicaState| replica.name == self.name;
        let mut place = self.place.load(Relaxed);
        if !replicas.get(place).is_some_and(has_name) {
            place = replicas.iter().position(has_name)?;
            self.place.store(place, Relaxed);
        }
        replicas.get_mut(place)
    }

    /// The latest, since a reload may change the key or the authority.
    pub fn prober(&self) -> Option<Prober> {
        self.with(|replica| replica.spec.prober.clone())
    }

    pub fn interval(&self) -> Option<Duration> {
        Some(self.pool.upgrade()?.lock().poller.interval.0)
    }
}
