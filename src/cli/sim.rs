//! `expediter sim`: simulated replicas, with a real tokenizer where there is one.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use loadgen::engine::Profile;
use loadgen::sim::{Fleet, Settings, Tokenize};
use shard::prompt::Tokenizer;
use shard::wire::json::Object;

use crate::config::{Address, Config, Cpus, ReplicaConfig, ReplicaUrl, is_large_model};
use crate::fleet::tokenizer_source;
use crate::process::block_on;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    settings: Settings,
    /// Stand up the replicas that a gateway's file lists, each at its own address
    #[arg(long, value_name = "FILE", conflicts_with_all = ["replicas", "listen", "model"])]
    config: Option<PathBuf>,
    /// A hub id or a folder [default: the model's, and failing that, split prompts into words]
    #[arg(long, value_name = "SOURCE")]
    tokenizer: Option<String>,
    /// The CPUs to run on, such as 0-3 [default: all]
    #[arg(long, value_name = "LIST")]
    cpus: Option<Cpus>,
}

pub fn run(Args { settings, config, tokenizer, cpus }: Args) -> Result<()> {
    if let Some(cpus) = cpus {
        host::cpus::pin(&cpus.0).context("cannot run on those CPUs")?;
    }
    let fleets = match config {
        Some(path) => stand_up(&Config::load(&path)?, &settings, tokenizer.as_deref())?,
        None => {
            let tokenizer = find_tokenizer(tokenizer.as_deref(), &settings, None)?;
            vec![start(settings, tokenizer)?]
        }
    };
    for url in fleets.iter().flat_map(Fleet::urls) {
        println!("listening on {url}");
    }
    Fleet::wait_for_any(fleets)
}

/// Starts each replica of the file at its own address. `flags` gives what the file does not say.
fn stand_up(config: &Config, flags: &Settings, tokenizer: Option<&str>) -> Result<Vec<Fleet>> {
    let mut fleets = Vec::new();
    for pool in config.pools.values() {
        let is_large = flags.profile == Profile::default() && is_large_model(&pool.model);
        let settings = Settings {
            replicas: 1,
            model: pool.model.clone(),
            profile: if is_large { Profile::Llama70bTp2 } else { flags.profile },
            max_loras: pool.adapter_slots.map_or(flags.max_loras, |slots| slots.get() as usize),
            api_key: pool.api_key.as_ref().map(|key| key.expose().to_owned()),
            ..flags.clone()
        };
        let tokenizer = find_tokenizer(tokenizer.or(pool.tokenizer.as_deref()), &settings, pool.chat_template.clone())?;
        for ReplicaConfig { url, kv_tokens, block_size, .. } in pool.members().map(|replica| pool.filled(replica)) {
            let settings = Settings {
                listen: address_of(&url)?,
                kv_tokens: kv_tokens.map(|tokens| tokens.get() as usize).or(flags.kv_tokens),
                block_size: block_size.map_or(flags.block_size, |size| size.get() as usize),
                ..settings.clone()
            };
            fleets.push(start(settings, tokenizer.clone())?);
        }
    }
    Ok(fleets)
}

fn address_of(url: &ReplicaUrl) -> Result<SocketAddr> {
    let is_plain = !url.is_https() && url.base_path().is_empty();
    match url.authority().parse() {
        Ok(Address(address)) if is_plain => Ok(address),
        _ => bail!("cannot simulate {url}: it must be http://HOST:PORT, on this host"),
    }
}

/// A tokenizer that is named must load.
fn find_tokenizer(
    source: Option<&str>,
    settings: &Settings,
    template: Option<String>,
) -> Result<Option<Arc<Tokenizer>>> {
    if let Some(source) = source {
        return Ok(Some(block_on(tokenizer_source::load(source, template))?));
    }
    if settings.fixed_pace.is_some() {
        return Ok(None);
    }
    match block_on(tokenizer_source::load(&settings.model, template)) {
        Ok(tokenizer) => Ok(Some(tokenizer)),
        Err(error) => {
            eprintln!("Splitting prompts into words: {error:#}");
            Ok(None)
        }
    }
}

pub fn start(settings: Settings, tokenizer: Option<Arc<Tokenizer>>) -> Result<Fleet> {
    Fleet::start(settings, tokenizer.map(|tokenizer| Arc::new(RealTokenizer(tokenizer)) as Arc<dyn Tokenize>))
}

struct RealTokenizer(Arc<Tokenizer>);

impl Tokenize for RealTokenizer {
    fn text(&self, text: &str) -> Vec<u32> {
        self.0.encode(text)
    }

    fn chat(&self, request_body: &str) -> Option<Vec<u32>> {
        self.0.encode_chat(&Object::parse(request_body).ok()?)
    }
}
