//! `expediter sim`: simulated replicas, with a real tokenizer where there is one.

use std::sync::Arc;

use anyhow::{Context, Result};
use loadgen::sim::{Fleet, Settings, Tokenize};
use shard::json::Object;
use shard::prompt::Tokenizer;

use crate::cli::block_on;
use crate::config::Cpus;
use crate::fleet::tokenizers;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    settings: Settings,
    /// A hub id or a folder [default: the model's, and failing that, split prompts into words]
    #[arg(long, value_name = "SOURCE")]
    tokenizer: Option<String>,
    /// The CPUs to run on, such as 0-3 [default: all]
    #[arg(long, value_name = "LIST")]
    cpus: Option<Cpus>,
}

pub fn run(Args { settings, tokenizer, cpus }: Args) -> Result<()> {
    cpus.map(|cpus| loadgen::cpus::pin(&cpus.0)).transpose().context("cannot run on those CPUs")?;
    let tokenizer = match tokenizer {
        Some(source) => Some(block_on(tokenizers::load(&source, None))?),
        None if settings.fixed_pace.is_some() => None,
        None => block_on(tokenizers::load(&settings.model, None))
            .inspect_err(|error| eprintln!("Splitting prompts into words: {error:#}"))
            .ok(),
    };
    let fleet = start(settings, tokenizer)?;
    fleet.urls().iter().for_each(|url| println!("listening on {url}"));
    fleet.wait()
}

pub fn start(settings: Settings, tokenizer: Option<Arc<Tokenizer>>) -> Result<Fleet> {
    Fleet::start(settings, tokenizer.map(|tokenizer| Arc::new(Real(tokenizer)) as Arc<dyn Tokenize>))
}

struct Real(Arc<Tokenizer>);

impl Tokenize for Real {
    fn text(&self, text: &str) -> Vec<u32> {
        self.0.encode(text)
    }

    fn chat(&self, request_body: &str) -> Option<Vec<u32>> {
        self.0.encode_chat(&Object::parse(request_body).ok()?)
    }
}
