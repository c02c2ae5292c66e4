//! Loads a pool's tokenizer: by its `tokenizer` key, else a replica's `root`, else its `model`.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use shard::prompt::Tokenizer;

use crate::config::PoolConfig;
use crate::fleet::hub;

/// Loads the tokenizer of a hub id or a folder.
pub async fn load(source: &str, chat_template: Option<String>) -> Result<Arc<Tokenizer>> {
    let load = async {
        let folder = hub::tokenizer_folder(source).await?;
        anyhow::Ok(tokio::task::spawn_blocking(move || Tokenizer::load(&folder, chat_template.as_deref())).await??)
    };
    load.await.map(Arc::new).with_context(|| format!("cannot load the tokenizer `{source}`"))
}

/// Where to look, best first.
pub fn sources(pool: &PoolConfig, root: Option<String>) -> Vec<String> {
    match &pool.tokenizer {
        Some(source) => vec![source.clone()],
        None => root.filter(|root| *root != pool.model).into_iter().chain([pool.model.clone()]).collect(),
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
