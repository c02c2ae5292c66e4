//! `serve --replica`: makes a pool for each model that the replicas say they serve.

use std::sync::Arc;

use futures_util::future::join_all;

use super::Fleet;
use super::probe::{Access, Prober};
use crate::config::{Config, PoolConfig, ReplicaUrl};

/// Adds the replicas that answer now, and returns the others. `template` holds what flags say of every pool.
pub async fn add_answering(
    fleet: &Arc<Fleet>,
    urls: Vec<ReplicaUrl>,
    template: &PoolConfig,
) -> anyhow::Result<Vec<ReplicaUrl>> {
    let mut config = Config::clone(&fleet.config());
    let access =
        Access::to(&PoolConfig { replicas: urls.iter().cloned().map(Into::into).collect(), ..template.clone() })?;
    let probers = urls
        .iter()
        .map(|url| Prober::new(url, None, &access, config.poller.timeout.0))
        .collect::<Result<Vec<_>, _>>()?;
    let answers = join_all(probers.iter().map(Prober::models)).await;
    let mut silent = Vec::new();
    for (url, answer) in urls.into_iter().zip(answers) {
        let cards = answer.map_err(|error| error.to_string());
        let names: Vec<_> =
            cards.iter().flatten().filter(|card| card.parent.is_none()).map(|card| card.id.clone()).collect();
        let Some((model, aliases)) = names.split_first() else {
            fleet.note_undiscovered(&url, Some(cards.err().unwrap_or_else(|| "it lists no model".to_owned())));
            silent.push(url);
            continue;
        };
        fleet.note_undiscovered(&url, None);
        let is_taken =
            |name: &String| config.pools.values().any(|pool| pool.model == *name || pool.aliases.contains(name));
        let aliases = aliases.iter().filter(|alias| !is_taken(alias)).cloned().collect();
        config.pools.values_mut().for_each(|pool| pool.aliases.retain(|alias| alias != model));
        let new_pool = || PoolConfig { model: model.clone(), aliases, ..template.clone() };
        config.pools.entry(model.clone()).or_insert_with(new_pool).replicas.push(url.into());
    }
    if config != *fleet.config() {
        fleet.apply(config).await?;
    }
    Ok(silent)
}

/// Goes on asking until every replica has answered.
pub async fn add_the_rest(fleet: &Arc<Fleet>, mut urls: Vec<ReplicaUrl>, template: &PoolConfig) -> anyhow::Result<()> {
    while !urls.is_empty() {
        tokio::time::sleep(fleet.config().poller.interval.0).await;
        urls = add_answering(fleet, urls, template).await?;
    }
    Ok(())
}
