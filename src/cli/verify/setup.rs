//! What is put to the test: the CPUs, the tuning and the tokenizer, from the flags and `--config`.
//!
//! The gateway under test gets a file of its own, and only the tables named here are copied into it.
//! So a file that is in service lends its tuning, and never its ports, replicas, journal or quotas.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use host::cpus;
use loadgen::workload::Prose;
use toml::{Table, Value};

use super::Args;
use crate::cli::rig::{DEFAULT_TOKENIZER, LoadedTokenizer, Rig, RigCpus};
use crate::config::{self, Config, PoolConfig};

const TUNING_TABLES: [&str; 3] = ["shards", "workers", "limits"];
const DEFAULT_LOAD_CPUS: usize = 8;

pub struct Setup {
    pub rig: Rig,
    /// The gateway's tables of tuning.
    pub tuning: Table,
    /// As the user named it. None for byte estimates.
    pub tokenizer: Option<String>,
}

impl Setup {
    pub fn new(args: &Args) -> Result<Self> {
        ensure!(!args.duration.is_zero(), "--duration must be more than zero");
        let (config, tuning) = match &args.config {
            Some(path) => read_config(path)?,
            None => (Config::default(), Table::new()),
        };
        let gateway_cpus = args.cpus.clone().or(config.shards.cpus.clone().map(|cpus| cpus.0));
        let cpus = divide_cpus(&cpus::allowed(), gateway_cpus, args.load_cpus.clone())?;
        let tuning = move_to_cpus(tuning, &cpus.gateway);
        let pool = choose_pool(&config, args.pool.as_deref())?;
        let program = std::env::current_exe().context("cannot find this program")?;
        if args.estimates {
            let prose = Arc::new(Prose::new(None));
            let rig = Rig { program, cpus, launcher: Vec::new(), tokenizer_folder: None, chat_template: None, prose };
            return Ok(Self { rig, tuning, tokenizer: None });
        }

        let source = args.tokenizer.clone().or(pool.tokenizer).unwrap_or(pool.model);
        let chat_template = pool.chat_template;
        let loaded = LoadedTokenizer::load(&source, chat_template.as_deref()).with_context(|| {
            format!(
                "cannot load the tokenizer `{source}` (name another with --tokenizer, or do without by --estimates)"
            )
        })?;
        let rig = Rig {
            program,
            cpus,
            launcher: Vec::new(),
            tokenizer_folder: Some(loaded.folder),
            chat_template,
            prose: loaded.prose,
        };
        Ok(Self { rig, tuning, tokenizer: Some(source) })
    }
}

fn divide_cpus(allowed: &[usize], gateway: Option<Vec<usize>>, others: Option<Vec<usize>>) -> Result<RigCpus> {
    // From the top, since low-numbered CPUs tend to take the host's interrupts. If none is spare, share.
    let spare = |taken: &[usize], most: usize| {
        let spare: Vec<usize> = allowed.iter().copied().filter(|cpu| !taken.contains(cpu)).collect();
        let from = if spare.is_empty() { allowed } else { &spare };
        from[from.len().saturating_sub(most)..].to_vec()
    };
    let gateway = gateway.unwrap_or_else(|| spare(others.as_deref().unwrap_or_default(), 1));
    let others = others.unwrap_or_else(|| spare(&gateway, DEFAULT_LOAD_CPUS));
    for cpu in gateway.iter().chain(&others) {
        ensure!(
            allowed.contains(cpu),
            "CPU {cpu} is not one that this process may use: choose --cpus and --load-cpus from {}",
            cpus::format(allowed)
        );
    }
    // Half each, and a single CPU serves both.
    let (load, replicas) = others.split_at(others.len().div_ceil(2));
    let replicas = if replicas.is_empty() { load } else { replicas };
    Ok(RigCpus { gateway, load: load.to_vec(), replicas: replicas.to_vec() })
}

/// The file as `serve` would check it, and its tables of tuning as they were written.
fn read_config(path: &Path) -> Result<(Config, Table)> {
    let config = Config::load(path)?;
    config.shards.settings(&cpus::allowed()).with_context(|| path.display().to_string())?;
    let mut tuning: Table = config::read_text(path)?.parse()?;
    tuning.retain(|name, _| TUNING_TABLES.contains(&name));
    Ok((config, tuning))
}

/// Puts a shard on each of `cpus`, and keeps the tokenizing workers there too.
fn move_to_cpus(mut tuning: Table, cpus: &[usize]) -> Table {
    for name in ["shards", "workers"] {
        let Value::Table(table) = tuning.entry(name).or_insert(Table::new().into()) else { continue };
        table.insert("cpus".to_owned(), cpus::format(cpus).into());
        if let Some(Value::Table(overrides)) = table.get_mut("cpu") {
            overrides.retain(|cpu, _| cpu.parse().is_ok_and(|cpu| cpus.contains(&cpu)));
        }
    }
    tuning
}

fn choose_pool(config: &Config, name: Option<&str>) -> Result<PoolConfig> {
    let Some(name) = name else {
        let first = config.pools.values().next().cloned();
        return Ok(first.unwrap_or_else(|| PoolConfig { model: DEFAULT_TOKENIZER.to_owned(), ..PoolConfig::default() }));
    };
    let names = Vec::from_iter(config.pools.keys().map(String::as_str)).join(", ");
    config.pools.get(name).cloned().with_context(|| format!("the file has no pool `{name}`; it has {names}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpus_are_shared_only_when_none_is_spare() {
        let divide = |count: usize, gateway, others| {
            let cpus = divide_cpus(&Vec::from_iter(0..count), gateway, others).unwrap();
            ([&cpus.gateway, &cpus.load, &cpus.replicas].map(|list| cpus::format(list)).join(" "), cpus.overlap())
        };
        assert_eq!(divide(1, None, None), ("0 0 0".to_owned(), true));
        assert_eq!(divide(2, None, None), ("1 0 0".to_owned(), false));
        assert_eq!(divide(2, None, Some(vec![1])), ("0 1 1".to_owned(), false));
        assert_eq!(divide(64, Some(vec![1, 2]), None), ("1-2 56-59 60-63".to_owned(), false));
        assert!(divide_cpus(&[0, 1], Some(vec![2]), None).unwrap_err().to_string().starts_with("CPU 2 is not"));
    }

    #[test]
    fn moved_shards_keep_only_the_overrides_of_their_cpus() {
        let tuning = toml::toml! { shards = { cpus = [1, 2], cpu = { "1" = { driver = "epoll" }, "2" = {} } } };
        let moved = toml::toml! {
            shards = { cpus = "0-1", cpu = { "1" = { driver = "epoll" } } }
            workers = { cpus = "0-1" }
        };
        assert_eq!(move_to_cpus(tuning, &[0, 1]), moved);
    }
}
