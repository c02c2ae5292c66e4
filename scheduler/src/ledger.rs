//! The work that this gateway has sent to each replica and that is not finished.
//!
//! Scrapes lag and cannot show pending prefill, so the router steers by this ledger. Every shard
//! writes it, at dispatch, first token and end; never per token.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crossbeam::utils::CachePadded;

use crate::replica::Replica;

/// The three counters change together, so they share one cache line.
#[derive(Default)]
pub struct Ledger(CachePadded<Counters>);

#[derive(Default)]
struct Counters {
    prefill_tokens: AtomicU64,
    sequences: AtomicU64,
    kv_tokens: AtomicU64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct Load {
    /// Uncached prompt tokens that await a first token.
    pub prefill_tokens: u64,
    pub sequences: u64,
    /// KV tokens held or promised.
    pub kv_tokens: u64,
}

impl Ledger {
    pub fn load(&self) -> Load {
        Load {
            prefill_tokens: self.0.prefill_tokens.load(Relaxed),
            sequences: self.0.sequences.load(Relaxed),
            kv_tokens: self.0.kv_tokens.load(Relaxed),
        }
    }
}

/// One request's share of a replica's ledger. Dropping it releases whatever is left.
pub struct Charge {
    replica: Arc<Replica>,
    held: Load,
}

impl Charge {
    pub(crate) fn new(replica: &Arc<Replica>, load: Load) -> Self {
        let counters = &replica.ledger.0;
        counters.prefill_tokens.fetch_add(load.prefill_tokens, Relaxed);
        counters.sequences.fetch_add(load.sequences, Relaxed);
        counters.kv_tokens.fetch_add(load.kv_tokens, Relaxed);
        Self { replica: Arc::clone(replica), held: load }
    }

    pub fn replica(&self) -> &Arc<Replica> {
        &self.replica
    }

    /// The prompt no longer delays others.
    pub fn finish_prefill(&mut self) {
        self.replica.ledger.0.prefill_tokens.fetch_sub(std::mem::take(&mut self.held.prefill_tokens), Relaxed);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.finish_prefill();
        self.replica.ledger.0.sequences.fetch_sub(self.held.sequences, Relaxed);
        self.replica.ledger.0.kv_tokens.fetch_sub(self.held.kv_tokens, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_charge_returns_once_whichever_thread_ends_it() {
        let replica = Replica::new("a".into());
        std::thread::scope(|scope| {
            for seed in 0..4 {
                let replica = &replica;
                scope.spawn(move || {
                    let mut random = fastrand::Rng::with_seed(seed);
                    let mut charges = Vec::new();
                    for _ in 0..2000 {
                        let load = Load { prefill_tokens: random.u64(..900), sequences: 2, kv_tokens: 1000 };
                        charges.push(Charge::new(replica, load));
                        let chosen = random.usize(..charges.len());
                        match random.bool() {
                            true => charges[chosen].finish_prefill(),
                            false => drop(charges.swap_remove(chosen)),
                        }
                    }
                    assert!(replica.ledger.load().sequences >= 2 * charges.len() as u64);
                });
            }
        });
        assert_eq!(replica.ledger.load(), Load::default());
    }
}
