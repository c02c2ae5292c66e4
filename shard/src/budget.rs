//! Bytes that all requests share, of which one tenant may take only half.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The bytes in use, by everyone or by one tenant.
#[derive(Clone, Default)]
pub struct Budget(Arc<AtomicUsize>);

impl Budget {
    pub fn used(&self) -> usize {
        self.0.load(Relaxed)
    }
}

/// One request's bytes, given back when it is dropped.
pub struct Share {
    whole: Budget,
    /// Absent for a tenant that has the gateway to itself.
    tenant: Option<Budget>,
    limit: usize,
    bytes: usize,
}

impl Share {
    pub fn new(whole: &Budget, tenant: Option<&Budget>, limit: usize) -> Self {
        Self { whole: whole.clone(), tenant: tenant.cloned(), limit, bytes: 0 }
    }

    /// False if the budget was already used up. The last taker may overshoot, so any one body can fit.
    pub fn grow_to(&mut self, bytes: usize) -> bool {
        let Some(more @ 1..) = bytes.checked_sub(self.bytes) else { return true };
        self.bytes = bytes;
        let had_room = |budget: &Budget, limit| budget.0.fetch_add(more, Relaxed) < limit;
        had_room(&self.whole, self.limit) & self.tenant.as_ref().is_none_or(|own| had_room(own, self.limit / 2))
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        for budget in self.tenant.iter().chain([&self.whole]) {
            budget.0.fetch_sub(self.bytes, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_tenant_leaves_half_for_the_others() {
        let [whole, greedy, other] = [(); 3].map(|()| Budget::default());
        let take = |tenant| {
            let mut share = Share::new(&whole, Some(tenant), 100);
            share.grow_to(10).then_some(share)
        };
        let held: Vec<_> = (0..20).filter_map(|_| take(&greedy)).collect();
        assert!(held.len() == 5 && take(&other).is_some());
        drop(held);
        assert_eq!((whole.used(), greedy.used()), (0, 0));
    }
}
