//! Finds each pool's tokenizer: by its `tokenizer` key, else a replica's `root`, else its `model`.

use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result};
use shard::prompt::Tokenizer;
use tokio::time::{Instant, sleep};

use super::Fleet;
use super::pool::PoolState;
use crate::hub;

/// After a failure, as when the hub is down.
const RETRY_INTERVAL: Duration = Duration::from_secs(300);
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub enum TokenizerState {
    Loading,
    Loaded {
        source: String,
        tokenizer: Arc<Tokenizer>,
    },
    /// Prompts are estimated from their bytes.
    Missing {
        cause: String,
    },
}

impl TokenizerState {
    pub async fn load(source: &str, chat_template: Option<String>) -> Result<Self> {
        let tokenizer = load(source, chat_template).await?;
        Ok(Self::Loaded { source: source.to_owned(), tokenizer })
    }

    pub fn tokenizer(&self) -> Option<Arc<Tokenizer>> {
        match self {
            Self::Loaded { tokenizer, .. } => Some(Arc::clone(tokenizer)),
            _ => None,
        }
    }
}

/// Loads the tokenizer of a hub id or a folder.
pub async fn load(source: &str, chat_template: Option<String>) -> Result<Arc<Tokenizer>> {
    let load = async {
        let folder = hub::tokenizer_folder(source).await?;
        anyhow::Ok(tokio::task::spawn_blocking(move || Tokenizer::load(&folder, chat_template.as_deref())).await??)
    };
    load.await.map(Arc::new).with_context(|| format!("cannot load the tokenizer `{source}`"))
}

/// Looks for the tokenizer of a pool that names none, and again whenever a replica gives a new `root`.
pub async fn keep_looking(fleet: Weak<Fleet>, pool: Arc<PoolState>) {
    let (mut tried, mut retry_at) = (Vec::new(), None);
    loop {
        let (sources, chat_template) = {
            let inner = pool.lock();
            let root = inner.replicas.iter().find_map(|replica| replica.card.as_ref()?.root.clone());
            let mut sources: Vec<_> = root.into_iter().chain([inner.config.model.clone()]).collect();
            sources.dedup();
            (sources, inner.config.chat_template.clone())
        };
        if sources != tried || retry_at.is_some_and(|time| time <= Instant::now()) {
            let state = load_first(&sources, chat_template).await;
            retry_at = None;
            if let TokenizerState::Missing { cause } = &state {
                tracing::warn!(pool = &*pool.name, cause, "no tokenizer: prompts are estimated from their bytes");
                retry_at = Some(Instant::now() + RETRY_INTERVAL);
            }
            pool.lock().tokenizer = state;
            fleet.upgrade().inspect(|fleet| fleet.publish());
            tried = sources;
        }
        sleep(CHECK_INTERVAL).await;
    }
}

async fn load_first(sources: &[String], chat_template: Option<String>) -> TokenizerState {
    let mut causes = Vec::new();
    for source in sources {
        match TokenizerState::load(source, chat_template.clone()).await {
            Ok(state) => return state,
            Err(error) => causes.push(format!("{error:#}")),
        }
    }
    TokenizerState::Missing { cause: causes.join("; ") }
}
