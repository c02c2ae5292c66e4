//! Tells the poller when a key is used, at most once a minute, so that a busy key's requests write nothing shared.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use crossbeam::queue::SegQueue;

/// The poller empties this many times a minute, so it holds about one use of each key at most.
pub type KeyUses = SegQueue<KeyUse>;

pub struct KeyUse {
    pub key_id: Arc<str>,
    pub unix_seconds: u64,
}

pub struct LastUse {
    key_id: Arc<str>,
    minute: AtomicU64,
    uses: Arc<KeyUses>,
}

impl LastUse {
    pub fn new(key_id: Arc<str>, uses: Arc<KeyUses>) -> Self {
        Self { key_id, minute: AtomicU64::new(0), uses }
    }

    pub fn note(&self, now: SystemTime) {
        let unix_seconds = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
        let minute = unix_seconds / 60;
        if self.minute.load(Relaxed) < minute && self.minute.fetch_max(minute, Relaxed) < minute {
            self.uses.push(KeyUse { key_id: Arc::clone(&self.key_id), unix_seconds });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn only_the_first_use_of_each_minute_is_passed_on() {
        let uses = Arc::new(KeyUses::new());
        let last_use = LastUse::new("a".into(), Arc::clone(&uses));
        for seconds in [61, 62, 119, 120, 119, 179, 500] {
            last_use.note(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds));
        }
        let passed_on = Vec::from_iter(std::iter::from_fn(|| uses.pop()).map(|used| used.unix_seconds));
        assert_eq!(passed_on, [61, 120, 500]);
    }
}
