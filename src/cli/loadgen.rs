//! `expediter loadgen`: the load generator, with a real tokenizer to size its prompts by.

use anyhow::Result;

use crate::fleet::tokenizer_source;
use crate::process::block_on;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    load: loadgen::load::Args,
    /// A hub id or a folder, to make prompt sizes exact [default: estimate them]
    #[arg(long, value_name = "SOURCE")]
    tokenizer: Option<String>,
}

pub fn run(Args { load, tokenizer }: Args) -> Result<()> {
    let Some(source) = tokenizer else { return load.run(None) };
    let tokenizer = block_on(tokenizer_source::load(&source, None))?;
    load.run(Some(&|text| tokenizer.encode(text).len()))
}
