//! Loads a pool's tokenizer, and searches for one that the configuration does not name.

use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep};

use super::pool::{PoolState, TokenizerState};
use super::tokenizer_source::{load, load_first, sources};
use crate::config::PoolConfig;

/// After a failure, as when the hub is down.
const RETRY_INTERVAL: Duration = Duration::from_secs(300);
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// Whether the two would load the same tokenizer.
pub fn is_same(before: &PoolConfig, after: &PoolConfig) -> bool {
    before.tokenizer == after.tokenizer && before.chat_template == after.chat_template && before.model == after.model
}

/// A pool that names none is left `Loading`, for [`keep_looking`].
pub async fn load_named(pool: &PoolConfig) -> Result<TokenizerState> {
    let Some(source) = &pool.tokenizer else { return Ok(TokenizerState::Loading) };
    let tokenizer = load(source, pool.chat_template.clone()).await?;
    Ok(TokenizerState::Loaded { source: source.clone(), tokenizer })
}

/// Looks for the tokenizer of a pool that names none, and again whenever a replica gives a new `root`.
pub async fn keep_looking(pool: Weak<PoolState>, on_change: Arc<dyn Fn() + Send + Sync>) {
    let mut tried = Vec::new();
    let mut retry_at = None;
    while let Some(pool) = pool.upgrade() {
        let sources = sources_of(&pool);
        if sources != tried || retry_at.is_some_and(|time| time <= Instant::now()) {
            let chat_template = pool.lock().config.chat_template.clone();
            match load_first(&sources, chat_template).await {
                Ok((source, tokenizer)) => {
                    pool.lock().tokenizer = TokenizerState::Loaded { source, tokenizer };
                    retry_at = None;
                }
                Err(error) => {
                    note_failure(&pool, error.to_string());
                    retry_at = Some(Instant::now() + RETRY_INTERVAL);
                }
            }
            on_change();
            tried = sources;
        }
        drop(pool);
        sleep(CHECK_INTERVAL).await;
    }
}

fn sources_of(pool: &PoolState) -> Vec<String> {
    let inner = pool.lock();
    let root = inner.replicas.iter().find_map(|replica| replica.card()?.root.clone());
    sources(&inner.config, root)
}

fn note_failure(pool: &PoolState, cause: String) {
    let mut inner = pool.lock();
    if let TokenizerState::Loaded { source, .. } = &inner.tokenizer {
        tracing::warn!(pool = &*pool.name, source, cause, "no new tokenizer: the old one stays");
    } else {
        tracing::warn!(pool = &*pool.name, cause, "no tokenizer: prompts are estimated from their bytes");
        inner.tokenizer = TokenizerState::Missing { cause };
    }
}
