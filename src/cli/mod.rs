//! The command line, with a file or a folder for each command.

mod admin_client;
mod audit;
mod check;
mod control;
mod demo;
mod explain;
mod key;
mod loadgen;
mod output;
pub mod rig;
mod settings;
mod sim;
mod tenant;
mod usage;
mod verify;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use clap::{CommandFactory, Parser, Subcommand};

use self::admin_client::Gateways;
use crate::serve;

/// An OpenAI-compatible gateway that routes to vLLM replicas by GPU cost
#[derive(Parser)]
#[command(name = "expediter", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a gateway, a simulated fleet and some traffic
    Demo(demo::Args),
    /// Run the gateway
    Serve(serve::Args),
    /// Say what is wrong with a file, this host or the replicas
    Check(check::Args),
    /// Measure what the gateway adds on this host, and pass or fail
    Verify(Box<verify::Args>),
    /// Send load to any OpenAI-compatible server
    Loadgen(Box<loadgen::Args>),
    /// Total all gateways' usage into bills and costs
    Usage(Box<usage::Args>),
    /// Make running gateways read their files again
    Reload(Gateways),
    /// Replace running gateways by new processes, without refusing a connection
    Upgrade(Gateways),
    /// Take a replica out of rotation
    Drain(control::DrainArgs),
    /// Put a drained replica back
    Restore(control::RestoreArgs),
    /// Make, change, list and revoke API keys; alone, make one for a file
    Key(key::Args),
    /// Make, change, list and remove the tenants of running gateways
    #[command(subcommand)]
    Tenant(tenant::TenantCommand),
    /// List who changed keys and tenants or gave orders, and when
    Audit(audit::Args),
    /// Say where a request's time went, or why it was refused
    Explain(explain::Args),
    /// Run simulated vLLM replicas
    Sim(Box<sim::Args>),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    Man { folder: PathBuf },
}

pub fn main() -> ExitCode {
    let command = Cli::parse().command;
    // Every stream holds two descriptors, and the usual soft limit is 1,024.
    host::process::raise_descriptor_limit();
    let result = match command {
        Command::Demo(args) => demo::run(args),
        Command::Serve(args) => serve::run(args),
        Command::Check(args) => check::run(&args),
        Command::Verify(args) => verify::run(&args),
        Command::Loadgen(args) => loadgen::run(*args),
        Command::Usage(args) => usage::run(*args),
        Command::Reload(gateways) => control::instruct("reload", gateways),
        Command::Upgrade(gateways) => control::instruct("upgrade", gateways),
        Command::Drain(args) => control::drain(args),
        Command::Restore(args) => control::restore(args),
        Command::Key(args) => key::run(args),
        Command::Tenant(command) => tenant::run(command),
        Command::Audit(args) => audit::run(args),
        Command::Explain(args) => explain::run(args),
        Command::Sim(args) => sim::run(*args),
        Command::Completions { shell } => print_completions(shell),
        Command::Man { folder } => write_man_pages(&folder),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "expediter", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

fn write_man_pages(folder: &Path) -> anyhow::Result<()> {
    let context = || format!("cannot write to {}", folder.display());
    std::fs::create_dir_all(folder).with_context(context)?;
    clap_mangen::generate_to(Cli::command(), folder).with_context(context)
}

#[cfg(test)]
mod tests {
    use clap::error::ErrorKind;

    use super::*;

    /// Values are not checked, since the docs have names in place of some.
    #[test]
    fn every_command_and_flag_in_the_docs_exists() {
        let root = Path::new(env!("CARGO_MANIFEST_DIR"));
        let pages = std::fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
        let mut commands = 0;
        for page in pages.filter(|path| path.is_file()).chain([root.join("README.md")]) {
            let text = std::fs::read_to_string(&page).unwrap();
            for line in text.lines().filter(|line| line.starts_with("expediter ")) {
                let words = line.split_whitespace().take_while(|word| !word.starts_with(['#', '|', '>', '<', '\\']));
                if let Err(error) = Cli::try_parse_from(words) {
                    let is_unknown = matches!(error.kind(), ErrorKind::UnknownArgument | ErrorKind::InvalidSubcommand);
                    assert!(!is_unknown, "{}: {line}: {error}", page.display());
                }
                commands += 1;
            }
        }
        assert!(commands > 10);
    }
}
