//! How one engine has let its own requests down, for those who look after it. Routing does not read this.

use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Failing {
    Unreachable,
    Declined,
    /// The engine gave an error, or something that is no answer.
    Error,
    /// After the request's first output.
    Broke,
    Silent,
    Slow,
}

impl Failing {
    pub const ALL: [Self; 6] = [Self::Unreachable, Self::Declined, Self::Error, Self::Broke, Self::Silent, Self::Slow];

    pub fn name(self) -> &'static str {
        match self {
            Self::Unreachable => "unreachable",
            Self::Declined => "declined",
            Self::Error => "error",
            Self::Broke => "broke",
            Self::Silent => "silent",
            Self::Slow => "slow",
        }
    }

    /// The rest of a sentence that starts with "it".
    pub fn habit(self) -> &'static str {
        match self {
            Self::Unreachable => "cannot be reached",
            Self::Declined => "declines requests",
            Self::Error => "answers with errors",
            Self::Broke => "breaks its streams",
            Self::Silent => "leaves requests unanswered",
            Self::Slow => "is slow",
        }
    }
}

/// By [`Failing`].
pub type Counts = [u64; Failing::ALL.len()];

#[derive(Default)]
pub struct Failings {
    counts: [AtomicU64; Failing::ALL.len()],
    latest: AtomicU8,
    is_slow: AtomicBool,
}

impl Failings {
    pub fn note(&self, failing: Failing) {
        self.counts[failing as usize].fetch_add(1, Relaxed);
        self.latest.store(failing as u8, Relaxed);
    }

    pub fn counts(&self) -> Counts {
        self.counts.each_ref().map(|count| count.load(Relaxed))
    }

    pub fn latest(&self) -> Option<Failing> {
        let latest = usize::from(self.latest.load(Relaxed));
        (self.counts[latest].load(Relaxed) > 0).then_some(Failing::ALL[latest])
    }

    /// Whether the engine's steps now take much longer than they did, or than its peers' do.
    pub fn is_slow(&self) -> bool {
        self.is_slow.load(Relaxed)
    }

    pub(crate) fn set_slow(&self, is_slow: bool) {
        self.is_slow.store(is_slow, Relaxed);
    }
}
