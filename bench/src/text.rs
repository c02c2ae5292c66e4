//! What the load's text costs the tokenizer, beside real files.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use loadgen::spread::Spread;
use loadgen::workload::{Role, Segment};

use crate::rig::TokenizerArg;

/// About a prompt.
const PIECE_BYTES: usize = 8 << 10;
const PIECE_TOKENS: u32 = 1_800;
const ROUNDS: usize = 7;
/// The load is timed once the tokenizer has had this many prompts, as it has a second into a run.
const WARM_UP_PIECES: usize = 2_000;

#[derive(clap::Args)]
pub struct Args {
    /// Documents and source code, a few megabytes in all
    #[arg(required = true)]
    files: Vec<PathBuf>,
    #[command(flatten)]
    tokenizer: TokenizerArg,
}

struct PerToken {
    nanos: f64,
    bytes: f64,
}

struct TextRound {
    files: PerToken,
    load: PerToken,
}

pub fn run(args: &Args) -> Result<()> {
    let mut real = Vec::new();
    for path in &args.files {
        let text = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        real.extend(text.chunks(PIECE_BYTES).map(|piece| String::from_utf8_lossy(piece).into_owned()));
    }
    ensure!(real.len() >= 100, "give at least a megabyte of files");
    // Requests come from many sources at once.
    fastrand::Rng::with_seed(1).shuffle(&mut real);
    let prose = args.tokenizer.load()?.prose;
    let write = |content| {
        let mut json = String::from('"');
        prose.write(&[Segment { role: Role::User, content, tokens: PIECE_TOKENS }], &mut json);
        serde_json::from_str::<String>(&(json + "\""))
    };
    let generated = (0..(WARM_UP_PIECES + real.len()) as u64).map(write).collect::<Result<Vec<_>, _>>()?;
    // No piece is timed twice on one tokenizer, whose cache of words would flatter it.
    let time = |pieces: &[String], warm_up: usize| {
        let tokenizer = args.tokenizer.load()?.tokenizer;
        for piece in &pieces[..warm_up] {
            tokenizer.encode(piece);
        }
        let started = Instant::now();
        let tokens: usize = pieces[warm_up..].iter().map(|piece| tokenizer.encode(piece).len()).sum();
        let nanos = started.elapsed().as_nanos();
        let bytes = pieces[warm_up..].iter().map(String::len).sum::<usize>();
        anyhow::Ok(PerToken { nanos: nanos as f64 / tokens as f64, bytes: bytes as f64 / tokens as f64 })
    };
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        rounds.push(TextRound { files: time(&real, real.len() / 2)?, load: time(&generated, WARM_UP_PIECES)? });
    }
    println!("| Text | ns a token | Bytes a token |\n|---|---|---|");
    println!("| The files | {} | {:.2} |", Spread::over(&rounds, |round| round.files.nanos), rounds[0].files.bytes);
    println!("| The load | {} | {:.2} |", Spread::over(&rounds, |round| round.load.nanos), rounds[0].load.bytes);
    println!(
        "\nThe load's cost, × the files': {}",
        Spread::over(&rounds, |round| round.load.nanos / round.files.nanos)
    );
    Ok(())
}
