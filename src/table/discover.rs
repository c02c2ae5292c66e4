//! `serve --replica`: makes a pool for each model that the replicas say they serve.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use futures_util::future::join_all;

use super::Running;
use crate::config::{Config, PoolConfig, ReplicaUrl};
use crate::fleet::probe::{Access, ModelCard, ProbeError, Prober};

impl Running {
    /// The replicas that have not said what they serve, and why.
    pub fn undiscovered(&self) -> BTreeMap<String, String> {
        self.lock().undiscovered.clone()
    }

    fn note_undiscovered(&self, url: &ReplicaUrl, error: &anyhow::Error) {
        let cause = format!("{error:#}");
        let is_first = self.lock().undiscovered.insert(url.to_string(), cause.clone()).is_none();
        if is_first {
            tracing::warn!(replica = %url, cause, "a replica has not said which model it serves");
        }
    }

    fn note_discovered(&self, url: &ReplicaUrl) {
        self.lock().undiscovered.remove(&url.to_string());
    }
}

/// Adds the replicas that answer now, and returns the others. `template` holds what flags say of every pool.
pub async fn add_answering(running: &Running, urls: &[ReplicaUrl], template: &PoolConfig) -> Result<Vec<ReplicaUrl>> {
    let mut config = Config::clone(&running.config());
    let replicas = urls.iter().cloned().map(Into::into).collect();
    let access = Access::to(&PoolConfig { replicas, ..template.clone() })?;
    let mut probers = Vec::new();
    for url in urls {
        probers.push(Prober::new(url, None, &access, config.poller.timeout.0)?);
    }
    let answers = join_all(probers.iter().map(Prober::models)).await;

    let mut added = Vec::new();
    let mut left = Vec::new();
    for (url, answer) in urls.iter().zip(answers) {
        match with_replica(config.clone(), url, answer, template) {
            Ok(larger) => {
                config = larger;
                added.push(url);
            }
            Err(error) => {
                running.note_undiscovered(url, &error);
                left.push(url.clone());
            }
        }
    }
    if added.is_empty() {
        return Ok(left);
    }

    let outcome = running.apply(config).await;
    for url in added {
        match &outcome {
            Ok(()) => running.note_discovered(url),
            Err(error) => running.note_undiscovered(url, error),
        }
    }
    outcome?;
    Ok(left)
}

/// The first base model that a replica lists names its pool, and the others are aliases.
fn with_replica(
    mut config: Config,
    url: &ReplicaUrl,
    answer: Result<Vec<ModelCard>, ProbeError>,
    template: &PoolConfig,
) -> Result<Config> {
    let cards = answer?;
    let mut names = cards.iter().filter(|card| card.parent.is_none()).map(|card| &card.id);
    let model = names.next().context("it lists no model")?;
    let is_taken = |name: &String| config.pools.values().any(|pool| pool.model == *name || pool.aliases.contains(name));
    let aliases = names.filter(|alias| !is_taken(alias)).cloned().collect();
    for pool in config.pools.values_mut() {
        pool.aliases.retain(|alias| alias != model);
    }
    let new_pool = || PoolConfig { model: model.clone(), aliases, ..template.clone() };
    let pool = config.pools.entry(model.clone()).or_insert_with(new_pool);
    pool.replicas.push(url.clone().into());
    config.check()?;
    Ok(config)
}

/// Goes on asking until every replica has been added. The gateway is serving, so a failure only shows in `/status`.
pub async fn add_the_rest(running: &Running, mut urls: Vec<ReplicaUrl>, template: &PoolConfig) {
    while !urls.is_empty() {
        tokio::time::sleep(running.config().poller.interval.0).await;
        if let Ok(left) = add_answering(running, &urls, template).await {
            urls = left;
        }
    }
}
