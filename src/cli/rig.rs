//! A gateway and simulated replicas as processes of their own, for `verify` and the benchmarks to drive.
//!
//! The gateway runs as it does in service: with tenants' keys and quotas, a real tokenizer and the journal.

use std::collections::BTreeMap;
use std::fs;
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result};
use host::child::Child;
use host::cpus;
use loadgen::load::Target;
use loadgen::workload::Prose;
use serde::Serialize;
use serde_json::Value;
use shard::prompt::Tokenizer;
use shard::wire::digest::{hex, sha256};
use tempfile::TempDir;
use toml::{Table, toml};

use crate::fleet::hub;
use crate::process::block_on;

pub const DEFAULT_TOKENIZER: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// No hub has this model, so a gateway uses the tokenizer that it is given, or none.
pub const MODEL: &str = "simulated";
pub const ANY_PORT: &str = "127.0.0.1:0";
const CONFIG_FILE: &str = "expediter.toml";

/// How the processes are started.
#[derive(Clone)]
pub struct Rig {
    /// An `expediter`, which is the gateway and simulates the replicas too.
    pub program: PathBuf,
    pub cpus: RigCpus,
    /// A program and its flags, such as valgrind's, under which each proxy runs. Usually empty.
    pub launcher: Vec<String>,
    /// None for byte estimates.
    pub tokenizer_folder: Option<String>,
    pub chat_template: Option<String>,
    /// For prompts whose sizes are exact in that tokenizer's tokens.
    pub prose: Arc<Prose>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct RigCpus {
    pub gateway: Vec<usize>,
    pub load: Vec<usize>,
    pub replicas: Vec<usize>,
}

impl RigCpus {
    pub fn overlap(&self) -> bool {
        self.load.iter().chain(&self.replicas).any(|cpu| self.gateway.contains(cpu))
    }
}

pub struct LoadedTokenizer {
    pub tokenizer: Tokenizer,
    /// Absolute, since a gateway's file lies elsewhere.
    pub folder: String,
    pub prose: Arc<Prose>,
}

impl LoadedTokenizer {
    /// `source` is a hub id or a folder.
    pub fn load(source: &str, chat_template: Option<&str>) -> Result<Self> {
        let folder = block_on(hub::tokenizer_folder(source))?;
        let tokenizer = Tokenizer::load(&folder, chat_template)?;
        let prose = Arc::new(Prose::new(Some(&|text| tokenizer.encode(text).len())));
        let folder = path::absolute(folder)?.to_string_lossy().into_owned();
        Ok(Self { tokenizer, folder, prose })
    }
}

pub fn tenant_name(index: u32) -> String {
    format!("tenant-{index}")
}

/// Makes a gateway do all of each request's work, even after a pause of the host, so that its cost is whole.
pub fn forbid_shedding(config: &mut Table) {
    if let toml::Value::Table(shards) = config.entry("shards").or_insert(Table::new().into()) {
        shards.insert("max_backlog".to_owned(), "10m".into());
    }
}

impl Rig {
    /// One process of `expediter sim`, with more of its flags in `flags`.
    pub fn replicas(&self, count: usize, flags: &[&str]) -> Result<SimProcess> {
        let mut sim = Command::new(&self.program);
        sim.args(["sim", "--replicas", &count.to_string()]).args(flags);
        for (flag, default) in [("--listen", ANY_PORT), ("--model", MODEL)] {
            if !flags.contains(&flag) {
                sim.args([flag, default]);
            }
        }
        let mut child = self.start("the simulator", &mut sim, &self.cpus.replicas)?;
        let mut urls = Vec::new();
        for _ in 0..count {
            urls.push(child.announced("listening on ")?);
        }
        Ok(SimProcess { urls, child })
    }

    /// Replicas that count prompts with the gateway's tokenizer.
    pub fn tokenizing_replicas(&self, count: usize, flags: &[&str]) -> Result<SimProcess> {
        let mut flags = flags.to_vec();
        if let Some(folder) = &self.tokenizer_folder {
            flags.extend(["--tokenizer", folder]);
        }
        self.replicas(count, &flags)
    }

    pub fn pool(&self, model: &str, replicas: &[String]) -> Table {
        let mut pool = Table::new();
        pool.insert("model".to_owned(), model.into());
        pool.insert("replicas".to_owned(), replicas.to_vec().into());
        if let Some(folder) = self.tokenizer_folder.as_deref() {
            pool.insert("tokenizer".to_owned(), folder.into());
        }
        if let Some(template) = self.chat_template.as_deref() {
            pool.insert("chat_template".to_owned(), template.into());
        }
        pool
    }

    /// A configuration with one pool, and a tenant for each key. Their quotas are enforced, and never reached.
    pub fn config(&self, replicas: &[String], keys: &[String]) -> Table {
        let mut tenants = Table::new();
        for (index, key) in (0..).zip(keys) {
            let digest = hex(&sha256(key.as_bytes()));
            let tenant = toml! {
                key_sha256 = digest
                tokens_per_second = 1e10
                max_in_flight = 1_000_000
            };
            tenants.insert(tenant_name(index), tenant.into());
        }
        let pool = self.pool(MODEL, replicas);
        toml! {
            pools = { main = pool }
            tenants = tenants
        }
    }

    /// Returns once the gateway is ready. It listens on free ports, and keeps a journal.
    pub fn gateway(&self, config: &Table) -> Result<GatewayProcess> {
        let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
        write_config(folder.path(), config)?;
        let mut serve = Command::new(&self.program);
        serve.args(["serve", "--config"]).arg(folder.path().join(CONFIG_FILE));
        let mut child = self.start_proxy("the gateway", &mut serve)?;
        let url = child.announced("listening on ")?;
        let admin_url = child.announced("admin on ")?;
        let admin = Target::find(&admin_url)?;
        child.wait_until(|| admin.get("/readyz", None))?;
        Ok(GatewayProcess { url, admin_url, admin, child, folder })
    }

    /// Starts a gateway, or a proxy that it is compared with.
    pub fn start_proxy(&self, name: &'static str, command: &mut Command) -> Result<Child> {
        command.env("HF_HUB_OFFLINE", "1");
        let Some((launcher, flags)) = self.launcher.split_first() else {
            return self.start(name, command, &self.cpus.gateway);
        };
        let mut launched = Command::new(launcher);
        launched.args(flags).arg(command.get_program()).args(command.get_args());
        launched.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        self.start(name, &mut launched, &self.cpus.gateway)
    }

    /// Starts `command` with every thread on `cpus`, and moves the caller to the load's.
    fn start(&self, name: &'static str, command: &mut Command, cpus: &[usize]) -> Result<Child> {
        let child = Child::start(name, command, cpus)?;
        cpus::pin(&self.cpus.load)?;
        Ok(child)
    }
}

/// One process of `expediter sim`, which ends when this is dropped.
pub struct SimProcess {
    pub urls: Vec<String>,
    pub child: Child,
}

impl SimProcess {
    /// For a load that goes round the gateway.
    pub fn targets(&self) -> Result<Vec<Target>> {
        self.urls.iter().map(|url| Target::find(url)).collect()
    }
}

pub struct GatewayProcess {
    pub url: String,
    pub admin_url: String,
    admin: Target,
    pub child: Child,
    folder: TempDir,
}

impl GatewayProcess {
    /// For the gateway's next reload or upgrade.
    pub fn write_config(&self, config: &Table) -> Result<()> {
        write_config(self.folder.path(), config)
    }

    pub fn status(&self) -> Result<Value> {
        Ok(serde_json::from_slice(&self.admin.get("/status", None)?)?)
    }

    pub fn journal_folder(&self) -> PathBuf {
        self.folder.path().join("usage")
    }
}

/// How many requests a gateway did not tokenize, by cause.
pub fn tokenizer_fallbacks(status: &Value) -> Result<BTreeMap<String, u64>> {
    // Were the field ever renamed, its absence must not pass for a count of zero.
    let fallbacks = serde_json::from_value(status["tokenizer_fallbacks"].clone());
    let mut fallbacks: BTreeMap<String, u64> = fallbacks.context("the gateway's status has no tokenizer_fallbacks")?;
    fallbacks.retain(|_, count| *count > 0);
    Ok(fallbacks)
}

fn write_config(folder: &Path, config: &Table) -> Result<()> {
    let mut whole = toml! {
        server = { listen = ANY_PORT, admin = ANY_PORT }
        usage = { path = "usage" }
    };
    whole.extend(config.clone());
    Ok(fs::write(folder.join(CONFIG_FILE), whole.to_string())?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn fallbacks_are_given_by_cause_and_a_missing_field_is_an_error() {
        let status = json!({"tokenizer_fallbacks": {"media": 0, "busy": 5}});
        assert_eq!(tokenizer_fallbacks(&status).unwrap(), [("busy".to_owned(), 5)].into());
        assert!(tokenizer_fallbacks(&json!({"ready": true})).is_err());
    }
}
