//! Loads a pool's tokenizer: by its `tokenizer` key, else a replica's `root`, else its `model`.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use shard::prompt::Tokenizer;

use crate::config::PoolConfig;
use crate::fleet::hub;

/// Loads the tokenizer of a hub id or a folder.
pub async fn load(source: &str, chat_template: Option<String>) -> Result<Arc<Tokenizer>> {
    load_from(source, chat_template).await.with_context(|| format!("cannot load the tokenizer `{source}`"))
}

async fn load_from(source: &str, chat_template: Option<String>) -> Result<Arc<Tokenizer>> {
    let folder = hub::tokenizer_folder(source).await?;
    let tokenizer = tokio::task::spawn_blocking(move || Tokenizer::load(&folder, chat_template.as_deref())).await??;
    Ok(Arc::new(tokenizer))
}

/// Where to look, best first.
pub fn sources(pool: &PoolConfig, root: Option<String>) -> Vec<String> {
    match (&pool.tokenizer, root) {
        (Some(source), _) => vec![source.clone()],
        (None, Some(root)) if root != pool.model => vec![root, pool.model.clone()],
        (None, _) => vec![pool.model.clone()],
    }
}

/// Also gives the source that loaded.
pub async fn load_first(sources: &[String], chat_template: Option<String>) -> Result<(String, Arc<Tokenizer>)> {
    let mut causes = Vec::new();
    for source in sources {
        match load(source, chat_template.clone()).await {
            Ok(tokenizer) => return Ok((source.clone(), tokenizer)),
            Err(error) => causes.push(format!("{error:#}")),
        }
    }
    bail!(causes.join("; "))
}
