//! A gateway as it is run in service: with tenants' keys and quotas, a real tokenizer and the journal.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use loadgen::child::Child;
use loadgen::load::Target;
use serde_json::Value;
use shard::tenant::{hex, sha256};
use tempfile::TempDir;
use toml::{Table, toml};

use super::{ANY_PORT, MODEL, Rig};

const CONFIG_FILE: &str = "expediter.toml";

pub struct Gateway {
    pub url: String,
    pub admin_url: String,
    admin: Target,
    pub child: Child,
    folder: TempDir,
}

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
}

impl Gateway {
    /// Returns once it is ready. It has a shard on each of `cpus`.
    pub fn start(rig: &Rig, config: &Table, cpus: &[usize]) -> Result<Self> {
        let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
        let path = folder.path().join(CONFIG_FILE);
        fs::write(&path, config.to_string())?;
        let mut serve = Command::new(&rig.program);
        let mut child = rig.start_proxy("the gateway", serve.args(["serve", "--config"]).arg(path), cpus)?;
        let (url, admin_url) = (child.announced("listening on ")?, child.announced("admin on ")?);
        let admin = Target::find(&admin_url)?;
        child.wait_until(|| admin.get("/readyz", None))?;
        Ok(Self { url, admin_url, admin, child, folder })
    }

    /// For its next reload or upgrade.
    pub fn write_config(&self, config: &Table) -> Result<()> {
        Ok(fs::write(self.folder.path().join(CONFIG_FILE), config.to_string())?)
    }

    pub fn status(&self) -> Result<Value> {
        Ok(serde_json::from_slice(&self.admin.get("/status", None)?)?)
    }

    pub fn journal_folder(&self) -> PathBuf {
        self.folder.path().join("usage")
    }

    /// Fails if the gateway has left out any of the work that it is being timed on.
    pub fn check_all_work_was_done(&self) -> Result<()> {
        let status = self.status()?;
        let (fallbacks, redis, journal) = (&status["tokenizer_fallbacks"], &status["redis"], &status["journal"]);
        let none = fallbacks.as_object().is_some_and(|causes| causes.values().all(|count| count == 0));
        ensure!(none, "the gateway estimated prompts instead of tokenizing them: {fallbacks}");
        ensure!(redis.is_null() || redis["errors"] == 0, "the gateway went without Redis: {redis}");
        ensure!(fs::read_dir(self.journal_folder())?.next().is_some(), "the gateway wrote no journal");
        let is_whole = journal["healthy"] == true && journal["dropped"] == 0 && journal["refused"] == 0;
        ensure!(is_whole, "the gateway did not record every request: {journal}");
        Ok(())
    }
}
