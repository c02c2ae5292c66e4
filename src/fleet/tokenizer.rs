//! Loads a pool's tokenizer, and searches for one that the configuration does not name.

use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep};

use super::pool::{PoolState, TokenizerState};
use crate::fleet::tokenizer_source::{load_first, sources};

/// After a failure, as when the hub is down.
const RETRY_INTERVAL: Duration = Duration::from_secs(300);
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

pub async fn load(source: &str, chat_template: Option<String>) -> Result<TokenizerState> {
    let tokenizer = crate::fleet::tokenizer_source::load(source, chat_template).await?;
    Ok(TokenizerState::Loaded { source: source.to_owned(), tokenizer })
}

/// Looks for the tokenizer of a pool that names none, and again whenever a replica gives a new `root`.
pub async fn keep_looking(pool: Weak<PoolState>, on_change: Arc<dyn Fn() + Send + Sync>) {
    let (mut tried, mut retry_at) = (Vec::new(), None);
    while let Some(pool) = pool.upgrade() {
        let (sources, chat_template) = {
            let inner = pool.lock();
            let root = inner.replicas.iter().find_map(|replica| replica.card()?.root.clone());
            (sources(&inner.config, root), inner.config.chat_template.clone())
        };
        if sources != tried || retry_at.is_some_and(|time| time <= Instant::now()) {
            let found = load_first(&sources, chat_template).await;
            retry_at = found.is_err().then(|| Instant::now() + RETRY_INTERVAL);
            match (found.map_err(|error| error.to_string()), &mut pool.lock().tokenizer) {
                (Ok((source, tokenizer)), state) => *state = TokenizerState::Loaded { source, tokenizer },
                (Err(cause), TokenizerState::Loaded { source, .. }) => {
                    tracing::warn!(pool = &*pool.name, source, cause, "no new tokenizer: the old one stays");
                }
                (Err(cause), state) => {
                    tracing::warn!(pool = &*pool.name, cause, "no tokenizer: prompts are estimated from their bytes");
                    *state = TokenizerState::Missing { cause };
                }
            }
            on_change();
            tried = sources;
        }
        drop(pool);
        sleep(CHECK_INTERVAL).await;
    }
}
