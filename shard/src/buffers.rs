//! The memory that requests may hold together, of which one tenant may take only half.
//!
//! A request has room while the others leave any. The request may then overshoot, so that any one request fits.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;

/// The bytes in use, by everyone or by one tenant.
#[derive(Clone, Default)]
pub struct BufferedBytes(Arc<AtomicUsize>);

impl BufferedBytes {
    pub fn used(&self) -> usize {
        self.0.load(Relaxed)
    }

    /// Gives the bytes that were in use before. `change` wraps round to subtract.
    fn add(&self, change: usize) -> usize {
        self.0.fetch_add(change, Relaxed)
    }
}

/// All that one request holds, and the totals that it counts in.
struct Claim {
    whole: BufferedBytes,
    /// Absent for a tenant that has the gateway to itself.
    tenant: Option<BufferedBytes>,
    /// The buffer limit, of which a tenant may take half.
    limit: usize,
    bytes: AtomicUsize,
}

/// The bytes of one thing that a request holds, given back when it is dropped.
pub struct Share {
    claim: Arc<Claim>,
    bytes: usize,
}

impl Share {
    pub fn new(whole: &BufferedBytes, tenant: Option<&BufferedBytes>, limit: usize) -> Self {
        let claim = Claim { whole: whole.clone(), tenant: tenant.cloned(), limit, bytes: AtomicUsize::new(0) };
        Self { claim: Arc::new(claim), bytes: 0 }
    }

    /// An empty share of the same request.
    pub fn sibling(&self) -> Self {
        Self { claim: Arc::clone(&self.claim), bytes: 0 }
    }

    /// Counts `bytes` from now on. False if there was no room for them, and the caller should then let go.
    pub fn resize(&mut self, bytes: usize) -> bool {
        if bytes == 0 && self.bytes == 0 {
            return true;
        }
        let change = bytes.wrapping_sub(self.bytes);
        self.bytes = bytes;
        let claim = &*self.claim;
        let own_bytes = claim.bytes.fetch_add(change, Relaxed);
        let other_bytes = claim.whole.add(change).saturating_sub(own_bytes);
        let has_room = other_bytes < claim.limit;
        let Some(tenant) = &claim.tenant else { return has_room };
        let tenants_other_bytes = tenant.add(change).saturating_sub(own_bytes);
        has_room && tenants_other_bytes < claim.limit / 2
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Overflow {
    TooLarge,
    NoRoom,
}

const MIN_CAPACITY: usize = 4096;

/// A body or an answer on its way in. Its memory is counted until the last view of it is dropped.
pub struct Buffer {
    bytes: Vec<u8>,
    share: Share,
    /// The length if that is known, and otherwise the limit.
    max_capacity: usize,
    /// The factor from one capacity to the next.
    growth: usize,
    /// Up to this size the buffer is counted, but never refused.
    pub spared: usize,
    overflow: Option<Overflow>,
}

impl Buffer {
    /// Memory follows the bytes that come and not the `length` that was claimed, but in long strides:
    /// each one copies what is there, and stalls the shard for that long.
    pub fn new(share: Share, length: Option<u64>, limit: usize) -> Self {
        let is_too_large = length.is_some_and(|length| length > limit as u64);
        Self {
            bytes: Vec::new(),
            share,
            max_capacity: length.map_or(limit, |length| length as usize),
            growth: if length.is_some() { 64 } else { 8 },
            spared: 0,
            overflow: is_too_large.then_some(Overflow::TooLarge),
        }
    }

    /// After an overflow, the buffer takes no more.
    pub fn push(&mut self, data: &[u8]) {
        if self.overflow.is_some() {
            return;
        }
        let needed = self.bytes.len() + data.len();
        if needed > self.bytes.capacity()
            && let Err(overflow) = self.grow(needed)
        {
            self.overflow = Some(overflow);
            return;
        }
        self.bytes.extend_from_slice(data);
    }

    fn grow(&mut self, needed: usize) -> Result<(), Overflow> {
        if needed > self.max_capacity {
            return Err(Overflow::TooLarge);
        }
        let mut capacity = self.max_capacity;
        while capacity / self.growth >= needed.max(MIN_CAPACITY) {
            capacity /= self.growth;
        }
        let has_room = self.share.resize(capacity);
        if !has_room && capacity > self.spared {
            return Err(Overflow::NoRoom);
        }
        self.bytes.try_reserve_exact(capacity - self.bytes.len()).map_err(|_| Overflow::NoRoom)
    }

    pub fn filled_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// The bytes so far, with room after them for at least one more, to be read into where they lie.
    pub fn with_room(&mut self) -> Result<&mut Vec<u8>, Overflow> {
        if self.spare()? == 0 {
            self.grow(self.bytes.len() + 1)?;
        }
        Ok(&mut self.bytes)
    }

    /// The bytes that fit before the buffer must grow again.
    pub fn spare(&self) -> Result<usize, Overflow> {
        match self.overflow {
            Some(overflow) => Err(overflow),
            None => Ok(self.bytes.capacity() - self.bytes.len()),
        }
    }

    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_tenant_leaves_half_for_the_others() {
        let whole = BufferedBytes::default();
        let greedy = BufferedBytes::default();
        let other = BufferedBytes::default();
        let take = |tenant| {
            let mut share = Share::new(&whole, Some(tenant), 100);
            share.resize(10).then_some(share)
        };
        let held: Vec<_> = (0..20).filter_map(|_| take(&greedy)).collect();
        assert!(held.len() == 5 && take(&other).is_some());
        drop(held);
        assert_eq!((whole.used(), greedy.used()), (0, 0));
    }

    #[test]
    fn a_request_is_never_in_its_own_way() {
        let whole = BufferedBytes::default();
        let mut body = Share::new(&whole, None, 100);
        assert!(body.resize(500) && body.sibling().resize(500));
        assert!(!Share::new(&whole, None, 100).resize(1));
    }

    #[test]
    fn a_buffer_is_counted_until_its_last_view_is_dropped() {
        let whole = BufferedBytes::default();
        let mut buffer = Buffer::new(Share::new(&whole, None, 1), Some(48 << 20), 64 << 20);
        buffer.push(b"claimed, and not sent");
        assert_eq!(whole.used(), 12 << 10);
        let view = buffer.freeze().slice(..7);
        assert_eq!((&view[..], whole.used()), (&b"claimed"[..], 12 << 10));
        drop(view);
        assert_eq!(whole.used(), 0);
    }

    #[test]
    fn a_buffer_keeps_to_its_own_limit_and_to_the_buffer_limit() {
        let whole = BufferedBytes::default();
        let filled = |length, bytes| {
            let mut buffer = Buffer::new(Share::new(&whole, None, 100_000), length, 1 << 20);
            for _ in (0..bytes).step_by(1024) {
                buffer.push(&[0; 1024]);
            }
            buffer
        };
        assert_eq!(filled(Some(1 << 21), 0).spare(), Err(Overflow::TooLarge));
        assert_eq!(filled(None, 1 << 21).spare(), Err(Overflow::TooLarge));
        let large = filled(None, 1 << 20);
        assert_eq!((large.spare(), filled(None, 1 << 20).spare()), (Ok(0), Err(Overflow::NoRoom)));
        assert!(filled(Some(2048), 2048).spare().is_err());
    }
}
