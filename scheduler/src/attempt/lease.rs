//! The KV that a prefill engine keeps until another engine has read it.

use std::sync::Arc;
use std::time::Duration;

use super::Attempt;
use crate::Time;
use crate::engine::Engine;
use crate::feedback::{AttemptTag, Feedback, Finding, Stage};
use crate::ledger::Load;
use crate::scheduler::{AbandonedLease, Scheduler};

/// vLLM's `kv_lease_duration`.
const LEASE: Duration = Duration::from_secs(30);

/// Only the engine that reads the KV can end a lease early. So the ledger counts one that is just dropped
/// for as long as the prefill engine does.
pub struct Lease {
    pool: Arc<Scheduler>,
    engine: Arc<Engine>,
    tag: AttemptTag,
    kv_tokens: u64,
    until: Time,
}

impl Attempt {
    /// The prefill of a split request is done.
    pub fn hand_over(mut self, cached_tokens: Option<u64>, now: Time) -> Lease {
        self.handle_event(1, now);
        self.charge.pool.traffic.note_cached_tokens(self.charge.held.cached_tokens, cached_tokens);
        Lease {
            pool: Arc::clone(&self.charge.pool),
            engine: Arc::clone(self.engine()),
            tag: self.tag,
            kv_tokens: std::mem::take(&mut self.charge.held.kv_tokens),
            until: now + LEASE,
        }
    }
}

impl Lease {
    /// The other engine has read the KV, or has been told to let it go.
    pub fn free(&mut self) {
        self.engine.ledger.subtract(Load { kv_tokens: self.kv_tokens, ..Load::default() });
        self.kv_tokens = 0;
    }

    pub fn is_held(&self) -> bool {
        self.kv_tokens > 0
    }

    /// [Frees](Self::free) the KV, and reports that the prefill engine has done its part.
    pub fn release(mut self) {
        self.report(Finding::Completed { steps: None, tpot_target: None, had_paused: false });
        self.free();
    }

    /// The other engine could not read the KV, and then served the request without it.
    pub fn fail(self) {
        self.report(Finding::Failed { stage: Stage::AfterOutput, is_silence: false });
    }

    fn report(&self, finding: Finding) {
        self.pool.send_feedback(Feedback { tag: self.tag, finding });
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.is_held() {
            self.pool.abandoned_leases.push(AbandonedLease {
                engine: Arc::clone(&self.engine),
                kv_tokens: self.kv_tokens,
                until: self.until,
            });
        }
    }
}
