//! The processes under test: simulated replicas, and a gateway in front of them.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use host::cpus;
use loadgen::load::{ApiKey, Target};
use shard::wire::digest::{hex, sha256};

use super::Phase;
use super::setup::Setup;
use crate::cli::rig::{Gateway, MODEL, Replicas};

const FALLBACKS: &str = "expediter_tokenizer_fallbacks_total";

pub struct Rig {
    pub replicas: Vec<Target>,
    pub gateway: Target,
    gateway_process: Gateway,
    sim_process: Replicas,
    pub key: ApiKey,
}

impl Rig {
    /// Returns once the gateway is ready, with the calling thread off the gateway's CPUs.
    pub fn start(setup: &Setup, phase: &Phase, replicas: u32) -> Result<Self> {
        let program = std::env::current_exe().context("cannot find this program")?;
        // At a fixed pace the simulator counts a token for every four bytes, which is more than there are.
        let (pace, context) =
            (format!("{}ms", phase.pace_ms), (4 * phase.prompt_tokens + phase.output_tokens + 4_096).to_string());
        let flags = ["--fixed-pace", &pace, "--max-model-len", &context];
        let sim_process = Replicas::start(&program, replicas as usize, &flags, &setup.cpus.replicas)?;
        let key = format!("{:032x}", fastrand::u128(..));
        let gateway_process =
            Gateway::start(&program, &gateway_config(setup, &sim_process.urls, &key), &setup.cpus.gateway)?;
        cpus::pin(&setup.cpus.load)?;
        Ok(Self {
            replicas: sim_process.urls.iter().map(|url| Target::find(url)).collect::<Result<_>>()?,
            gateway: Target::find(&gateway_process.url)?,
            gateway_process,
            sim_process,
            key: ApiKey::new(&key)?,
        })
    }

    pub fn check_running(&mut self) -> Result<()> {
        self.sim_process.child.check_running().and_then(|()| self.gateway_process.child.check_running())
    }

    pub fn gateway_cpu(&self) -> Result<Duration> {
        self.gateway_process.child.process().cpu_time()
    }

    /// How many requests the gateway did not tokenize, by cause.
    pub fn fallbacks(&self) -> Result<BTreeMap<String, u64>> {
        read_fallbacks(&String::from_utf8_lossy(&self.gateway_process.admin.get("/metrics", None)?))
    }
}

fn gateway_config(setup: &Setup, replicas: &[String], key: &str) -> toml::Table {
    let digest = hex(&sha256(key.as_bytes()));
    let mut pool = setup.pool.clone();
    pool.extend([("model".to_owned(), MODEL.into()), ("replicas".to_owned(), replicas.to_vec().into())]);
    let mut config = toml::toml! {
        pools = { verify = pool }
        // Limits that are counted against, and never reached.
        tenants = { verify = { key_sha256 = digest, tokens_per_second = 1e10, max_in_flight = 1_000_000 } }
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
