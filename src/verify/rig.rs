//! The processes under test: simulated replicas, and a gateway in front of them.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use loadgen::child::Child;
use loadgen::cpus;
use loadgen::load::{ApiKey, Target};
use shard::tenant::{hex, sha256};
use tempfile::TempDir;

use super::Phase;
use super::setup::Setup;

/// No hub has this model, so the gateway uses the tokenizer that it is given, or none.
pub const MODEL: &str = "simulated";
const ANY_PORT: &str = "127.0.0.1:0";
const FALLBACKS: &str = "expediter_tokenizer_fallbacks_total";

pub struct Rig {
    pub replicas: Vec<Target>,
    pub gateway: Target,
    admin: Target,
    gateway_process: Child,
    sim_process: Child,
    pub key: ApiKey,
    _journal: TempDir,
}

impl Rig {
    /// Returns once the gateway is ready, with the calling thread off the gateway's CPUs.
    pub fn start(setup: &Setup, phase: &Phase, replicas: u32) -> Result<Self> {
        let program = std::env::current_exe().context("cannot find this program")?;
        // At a fixed pace the simulator counts a token for every four bytes, which is more than there are.
        let context_tokens = 4 * phase.prompt_tokens + phase.output_tokens + 4_096;
        let mut sim = Command::new(&program);
        sim.args(["sim", "--listen", ANY_PORT, "--model", MODEL, "--replicas", &replicas.to_string()]);
        sim.args(["--fixed-pace", &format!("{}ms", phase.pace_ms), "--max-model-len", &context_tokens.to_string()]);
        let mut sim_process = Child::start("the simulator", &mut sim, &setup.cpus.replicas)?;
        let urls = (0..replicas).map(|_| sim_process.announced("listening on ")).collect::<Result<Vec<_>>>()?;

        let mut file = tempfile::NamedTempFile::with_suffix(".toml").context("cannot make a temporary file")?;
        let (key, journal) =
            (format!("{:032x}", fastrand::u128(..)), TempDir::new().context("cannot make a temporary folder")?);
        file.write_all(gateway_config(setup, &urls, &key, journal.path()).to_string().as_bytes())?;
        let mut serve = Command::new(&program);
        serve.args(["serve", "--config"]).arg(file.path()).env("HF_HUB_OFFLINE", "1");
        let mut gateway_process = Child::start("the gateway", &mut serve, &setup.cpus.gateway)?;
        cpus::pin(&setup.cpus.load)?;

        let mut rig = Self {
            replicas: urls.iter().map(|url| Target::find(url)).collect::<Result<_>>()?,
            gateway: Target::find(&gateway_process.announced("listening on ")?)?,
            admin: Target::find(&gateway_process.announced("admin on ")?)?,
            gateway_process,
            sim_process,
            key: ApiKey::new(&key)?,
            _journal: journal,
        };
        rig.gateway_process.wait_until(|| rig.admin.get("/readyz", None))?;
        Ok(rig)
    }

    pub fn check_running(&mut self) -> Result<()> {
        self.sim_process.check_running().and_then(|()| self.gateway_process.check_running())
    }

    pub fn gateway_cpu(&self) -> Result<Duration> {
        self.gateway_process.process().cpu_time()
    }

    /// How many requests the gateway did not tokenize, by cause.
    pub fn fallbacks(&self) -> Result<BTreeMap<String, u64>> {
        read_fallbacks(&String::from_utf8_lossy(&self.admin.get("/metrics", None)?))
    }
}

fn gateway_config(setup: &Setup, replicas: &[String], key: &str, journal: &Path) -> toml::Table {
    let (digest, journal) = (hex(&sha256(key.as_bytes())), journal.display().to_string());
    let mut pool = setup.pool.clone();
    pool.extend([("model".to_owned(), MODEL.into()), ("replicas".to_owned(), replicas.to_vec().into())]);
    let mut config = toml::toml! {
        server = { listen = ANY_PORT, admin = ANY_PORT }
        pools = { verify = pool }
        // Limits that are counted against, and never reached.
        tenants = { verify = { key_sha256 = digest, tokens_per_second = 1e10, max_in_flight = 1_000_000 } }
        usage = { path = journal }
    };
    config.extend(setup.tuning.clone());
    config
}

fn read_fallbacks(metrics: &str) -> Result<BTreeMap<String, u64>> {
    // Were it ever renamed, its absence must not pass for a count of zero.
    ensure!(metrics.contains(FALLBACKS), "the gateway's metrics have no {FALLBACKS}");
    let mut fallbacks = BTreeMap::new();
    for sample in metrics.lines().filter_map(|line| line.strip_prefix(FALLBACKS)) {
        let cause = sample.split_once("cause=\"").and_then(|(_, rest)| rest.split('"').next());
        let count = sample.rsplit(' ').next().and_then(|count| count.parse::<u64>().ok());
        let (cause, count) = cause.zip(count).with_context(|| format!("cannot read {FALLBACKS}{sample}"))?;
        *fallbacks.entry(cause.to_owned()).or_default() += count;
    }
    fallbacks.retain(|_, count| *count > 0);
    Ok(fallbacks)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fallbacks_add_up_by_cause_and_a_missing_metric_is_an_error() {
        let metrics = format!(
            "# TYPE {FALLBACKS} counter\n{FALLBACKS}{{cause=\"media\"}} 0\n\
             {FALLBACKS}{{pool=\"a\",cause=\"busy\"}} 2\n{FALLBACKS}{{pool=\"b\",cause=\"busy\"}} 3\n"
        );
        assert_eq!(read_fallbacks(&metrics).unwrap(), [("busy".to_owned(), 5)].into());
        assert!(read_fallbacks("expediter_requests_total 1\n").is_err());
    }
}
