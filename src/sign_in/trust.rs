//! What is known of the provider. The poller swaps it in whole after each fetch.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use anyhow::Result;
use serde_json::Value;

use super::keys::SigningKeys;

/// Epochs are never used twice, since a shard's passes outlive a reload.
static NEXT_EPOCH: AtomicU64 = AtomicU64::new(0);

#[derive(Clone)]
pub struct Trust {
    /// As the provider gave them.
    pub jwks: Vec<Value>,
    pub keys: Arc<SigningKeys>,
    pub epoch: u64,
    /// When the last fetch began.
    pub tried: Option<Instant>,
    /// Why it failed.
    pub failure: Option<String>,
}

impl Trust {
    pub fn new(jwks: Vec<Value>) -> Self {
        let keys = Arc::new(SigningKeys::new(&jwks));
        Self { jwks, keys, epoch: NEXT_EPOCH.fetch_add(1, Relaxed), tried: None, failure: None }
    }

    /// A failure keeps every key, and only a withdrawn key ends the epoch.
    pub fn after_fetch(&self, began: Instant, fetched: Result<Vec<Value>>) -> Self {
        let mut next = match fetched {
            Ok(jwks) => Self::new(jwks),
            Err(error) => Self { failure: Some(format!("{error:#}")), ..self.clone() },
        };
        if next.keys.has_all_of(&self.keys) {
            next.epoch = self.epoch;
        }
        next.tried = Some(began);
        next
    }

    pub fn problem(&self) -> Option<String> {
        let has_keys = self.keys.count() > 0;
        match &self.failure {
            Some(cause) if has_keys => Some(format!("the provider's last keys stay in use: {cause}")),
            Some(cause) => Some(format!("no token can be checked: {cause}")),
            None if has_keys || self.tried.is_none() => None,
            None => Some("the provider has no signing key that can be used".to_owned()),
        }
    }
}
