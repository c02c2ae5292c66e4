//! A gateway and simulated replicas as processes of their own, for `verify` and the benchmarks to drive.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use host::child::Child;
use loadgen::load::Target;
use serde_json::Value;
use tempfile::TempDir;

/// No hub has this model, so a gateway uses the tokenizer that it is given, or none.
pub const MODEL: &str = "simulated";
pub const ANY_PORT: &str = "127.0.0.1:0";
const CONFIG_FILE: &str = "expediter.toml";

/// One process of `expediter sim`, which ends when this is dropped.
pub struct Replicas {
    pub urls: Vec<String>,
    pub child: Child,
}

impl Replicas {
    pub fn start(program: &Path, count: usize, flags: &[&str], cpus: &[usize]) -> Result<Self> {
        let mut sim = Command::new(program);
        sim.args(["sim", "--replicas", &count.to_string()]).args(flags);
        for (flag, default) in [("--listen", ANY_PORT), ("--model", MODEL)] {
            if !flags.contains(&flag) {
                sim.args([flag, default]);
            }
        }
        let mut child = Child::start("the simulator", &mut sim, cpus)?;
        let urls = (0..count).map(|_| child.announced("listening on ")).collect::<Result<_>>()?;
        Ok(Self { urls, child })
    }
}

pub struct Gateway {
    pub url: String,
    pub admin_url: String,
    pub admin: Target,
    pub child: Child,
    folder: TempDir,
}

impl Gateway {
    /// Returns once it is ready. It runs on `cpus`, listens on free ports, and keeps a journal.
    pub fn start(program: &Path, config: &toml::Table, cpus: &[usize]) -> Result<Self> {
        let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
        let mut serve = Command::new(program);
        serve.args(["serve", "--config"]).arg(write_config(folder.path(), config)?).env("HF_HUB_OFFLINE", "1");
        let mut child = Child::start("the gateway", &mut serve, cpus)?;
        let (url, admin_url) = (child.announced("listening on ")?, child.announced("admin on ")?);
        let admin = Target::find(&admin_url)?;
        child.wait_until(|| admin.get("/readyz", None))?;
        Ok(Self { url, admin_url, admin, child, folder })
    }

    /// For its next reload or upgrade.
    pub fn write_config(&self, config: &toml::Table) -> Result<()> {
        write_config(self.folder.path(), config).map(drop)
    }

    pub fn status(&self) -> Result<Value> {
        Ok(serde_json::from_slice(&self.admin.get("/status", None)?)?)
    }

    pub fn journal_folder(&self) -> PathBuf {
        self.folder.path().join("usage")
    }
}

fn write_config(folder: &Path, config: &toml::Table) -> Result<PathBuf> {
    let mut whole = toml::toml! {
        server = { listen = ANY_PORT, admin = ANY_PORT }
        usage = { path = "usage" }
    };
    whole.extend(config.clone());
    fs::write(folder.join(CONFIG_FILE), whole.to_string())?;
    Ok(folder.join(CONFIG_FILE))
}
