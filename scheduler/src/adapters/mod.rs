//! Where LoRA adapters are.
//!
//! An adapter is *registered* on an engine that accepts requests for it, and *resident* while it
//! also has one of the engine's few slots. The router prices both, so an adapter stays where it is
//! until waiting there costs more than loading it elsewhere: that is how a hot one spreads. A grant
//! says when its engine must register the adapter first, and the [`Loader`](crate::loader::Loader)
//! turns any number of such needs into one call.

mod slots;

use std::num::NonZeroU32;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

pub use slots::Residency;
pub(crate) use slots::{Slot, Slots};

/// An adapter's name and the path of its weights: `id` and `root` in the engine's `/v1/models`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    pub name: String,
    pub path: String,
}

impl Source {
    /// A path is the same with a slash at its end.
    pub fn new(name: &str, path: &str) -> Self {
        let short = path.trim().trim_end_matches('/');
        let path = if short.is_empty() { path } else { short };
        Self { name: name.to_owned(), path: path.to_owned() }
    }

    pub fn id(&self) -> AdapterId {
        AdapterId::new(&self.name, &self.path)
    }
}

/// Names one set of weights: the same name at another path is another adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Deserialize, serde::Serialize)]
pub struct AdapterId(NonZeroU32);

impl AdapterId {
    pub fn new(name: &str, path: &str) -> Self {
        let hash = xxh3_64_with_seed(path.as_bytes(), xxh3_64(name.as_bytes()));
        Self(NonZeroU32::new(hash as u32).unwrap_or(NonZeroU32::MIN))
    }

    pub(crate) fn bits(self) -> u32 {
        self.0.get()
    }
}
