//! `serve --replica`: makes a pool for each model that the replicas say they serve.

use anyhow::{Context, Result};
use futures_util::future::join_all;

use super::Running;
use crate::config::{Config, PoolConfig, ReplicaUrl};
use crate::fleet::probe::{Access, ModelCard, Prober};

/// Adds the replicas that answer now, and returns the others. `template` holds what flags say of every pool.
pub async fn add_answering(running: &Running, urls: Vec<ReplicaUrl>, template: &PoolConfig) -> Result<Vec<ReplicaUrl>> {
    let mut config = Config::clone(&running.config());
    let access =
        Access::to(&PoolConfig { replicas: urls.iter().cloned().map(Into::into).collect(), ..template.clone() })?;
    let probers = urls
        .iter()
        .map(|url| Prober::new(url, None, &access, config.poller.timeout.0))
        .collect::<Result<Vec<_>, _>>()?;
    let answers = join_all(probers.iter().map(Prober::models)).await;
    let (mut added, mut left) = (Vec::new(), Vec::new());
    for (url, answer) in urls.into_iter().zip(answers) {
        match answer.map_err(Into::into).and_then(|cards| with_replica(config.clone(), &url, &cards, template)) {
            Ok(larger) => {
                config = larger;
                added.push(url);
            }
            Err(error) => {
                running.note_undiscovered(&url, Some(format!("{error:#}")));
                left.push(url);
            }
        }
    }
    let outcome = if added.is_empty() { Ok(()) } else { running.apply(config).await };
    for url in &added {
        running.note_undiscovered(url, outcome.as_ref().err().map(|error| format!("{error:#}")));
    }
    outcome.map(|()| left)
}

fn with_replica(mut config: Config, url: &ReplicaUrl, cards: &[ModelCard], template: &PoolConfig) -> Result<Config> {
    let mut names = cards.iter().filter(|card| card.parent.is_none()).map(|card| &card.id);
    let model = names.next().context("it lists no model")?;
    let is_taken = |name: &String| config.pools.values().any(|pool| pool.model == *name || pool.aliases.contains(name));
    let aliases = names.filter(|alias| !is_taken(alias)).cloned().collect();
    config.pools.values_mut().for_each(|pool| pool.aliases.retain(|alias| alias != model));
    let new_pool = || PoolConfig { model: model.clone(), aliases, ..template.clone() };
    config.pools.entry(model.clone()).or_insert_with(new_pool).replicas.push(url.clone().into());
    config.check().map(|()| config)
}

/// Goes on asking until every replica has been added. The gateway is serving, so a failure only shows in `/status`.
pub async fn add_the_rest(running: &Running, mut urls: Vec<ReplicaUrl>, template: &PoolConfig) {
    while !urls.is_empty() {
        tokio::time::sleep(running.config().poller.interval.0).await;
        urls = add_answering(running, urls.clone(), template).await.unwrap_or(urls);
    }
}
