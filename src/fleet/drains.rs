//! The replicas that an operator has taken out of rotation.
//!
//! The fleet's one set of names decides. Each replica's `is_drained` follows from it, and the state and an upgrade's
//! hand-over only carry it to the next process. A drain outlasts reloads for as long as its name is listed.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Fleet, FleetInner, Membership, PoolState};

pub enum DrainError {
    /// No replica has the name.
    Unknown,
    /// An address was restored, but this DNS name, which stands for it too, is still drained.
    HeldBy(String),
}

impl Fleet {
    pub fn drained(&self) -> BTreeSet<String> {
        self.lock().drained.clone()
    }

    /// Takes a replica out of rotation or puts it back, and gives the sequences that it still has.
    pub fn set_drained(&self, name: &str, is_drained: bool) -> Result<u64, DrainError> {
        let mut inner = self.lock();
        let pools: Vec<_> = inner.pools.values().chain(&inner.retired).cloned().collect();
        let has_replica = |pool: &Arc<PoolState>| pool.lock().replicas.iter().any(|replica| replica.is_called(name));
        if !inner.drained.contains(name) && !pools.iter().any(has_replica) {
            return Err(DrainError::Unknown);
        }
        let outcome = if is_drained {
            inner.drain(name);
            Ok(())
        } else {
            inner.restore(name, &pools)
        };
        let mut sequences = 0;
        for pool in &pools {
            pool.set_drained(&inner.drained);
            for replica in pool.lock().replicas.iter().filter(|replica| replica.is_called(name)) {
                sequences += replica.sequences();
            }
        }
        outcome?;
        Ok(sequences)
    }

    /// The drained names that some pool lists now.
    pub(super) fn listed_drains(&self) -> Vec<String> {
        let inner = self.lock();
        inner.drained.iter().filter(|name| inner.lists(name)).cloned().collect()
    }

    /// Whatever comes to a removed replica's address later is another replica.
    pub(super) fn end_drains_of_removed(&self, listed_before: Vec<String>, memberships: &[Membership]) {
        for name in listed_before {
            if !memberships.iter().any(|membership| membership.pool.lists(&name)) {
                self.lock().drained.remove(&name);
            }
        }
    }
}

impl FleetInner {
    fn lists(&self, name: &str) -> bool {
        self.pools.values().any(|pool| pool.lists(name))
    }

    /// A replica that has been removed is only asked about.
    fn drain(&mut self, name: &str) {
        if self.lists(name) {
            self.drained.insert(name.to_owned());
        }
    }

    /// Restoring a DNS name also restores each of its addresses.
    fn restore(&mut self, name: &str, pools: &[Arc<PoolState>]) -> Result<(), DrainError> {
        self.drained.remove(name);
        let mut holder = None;
        for pool in pools {
            for replica in pool.lock().replicas.iter().filter(|replica| replica.is_called(name)) {
                self.drained.remove(&replica.name);
                let dns_name = replica.spec.config.url.to_string();
                if holder.is_none() && self.drained.contains(&dns_name) {
                    holder = Some(dns_name);
                }
            }
        }
        match holder {
            Some(dns_name) => Err(DrainError::HeldBy(dns_name)),
            None => Ok(()),
        }
    }
}
