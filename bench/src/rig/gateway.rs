//! A gateway as it is run in service: with tenants' keys and quotas, a real tokenizer and the journal.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use expediter::cli::rig::{ANY_PORT, Gateway, MODEL};
use host::cpus;
use shard::wire::digest::{hex, sha256};
use toml::{Table, toml};

use super::Rig;

pub fn tenant_key(tenant: u32) -> String {
    format!("sk-bench-{tenant}")
}

pub fn tenant_name(tenant: u32) -> String {
    format!("tenant-{tenant}")
}

impl Rig {
    pub fn pool(&self, model: &str, replicas: &[String]) -> Table {
        let (tokenizer, replicas) = (self.tokenizer_folder.as_str(), replicas.to_vec());
        toml! {
            model = model
            tokenizer = tokenizer
            replicas = replicas
        }
    }

    /// A configuration with one pool. Its quotas are enforced, and too high to refuse anything.
    pub fn config(&self, replicas: &[String], tenants: u32) -> Table {
        let tenant = |index| {
            let digest = hex(&sha256(tenant_key(index).as_bytes()));
            let contract = toml! {
                key_sha256 = digest
                tokens_per_second = 1e9
                max_in_flight = 100_000
            };
            (tenant_name(index), toml::Value::from(contract))
        };
        let (tenants, pool) = (Table::from_iter((0..tenants).map(tenant)), self.pool(MODEL, replicas));
        toml! {
            server = { listen = ANY_PORT, admin = ANY_PORT }
            usage = { path = "usage" }
            pools = { main = pool }
            tenants = tenants
        }
    }

    /// It has a shard on each of `cpus`. The caller moves to the load's CPU.
    pub fn gateway(&self, config: &Table, cpus: &[usize]) -> Result<Gateway> {
        self.gateway_of(&self.program, config, cpus)
    }

    pub fn gateway_of(&self, program: &Path, config: &Table, cpus: &[usize]) -> Result<Gateway> {
        let gateway = Gateway::start(program, config, cpus)?;
        cpus::pin(&[self.load_cpu])?;
        Ok(gateway)
    }
}

/// Fails if the gateway has left out any of the work that it is being timed on.
pub fn check_all_work_was_done(gateway: &Gateway) -> Result<()> {
    let status = gateway.status()?;
    let (fallbacks, redis, journal) = (&status["tokenizer_fallbacks"], &status["redis"], &status["journal"]);
    let none = fallbacks.as_object().is_some_and(|causes| causes.values().all(|count| count == 0));
    ensure!(none, "the gateway estimated prompts instead of tokenizing them: {fallbacks}");
    ensure!(redis.is_null() || redis["errors"] == 0, "the gateway went without Redis: {redis}");
    ensure!(fs::read_dir(gateway.journal_folder())?.next().is_some(), "the gateway wrote no journal");
    let is_whole = journal["healthy"] == true && journal["dropped"] == 0 && journal["refused"] == 0;
    ensure!(is_whole, "the gateway did not record every request: {journal}");
    Ok(())
}
