//! What the benchmarks add to the rig of `verify`. Gateways run on one CPU, and replicas, Redis and load on another.

mod redis;
mod wire;

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{self, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
pub use expediter::cli::rig::{ANY_PORT, GatewayProcess, MODEL, Rig, SimProcess, tenant_name};
use expediter::cli::rig::{DEFAULT_TOKENIZER, LoadedTokenizer, RigCpus, tokenizer_fallbacks};
use host::{cpus, process};
use loadgen::engine::Sickness;

pub use self::redis::Redis;
pub use self::wire::Connection;

#[derive(clap::Args)]
pub struct TokenizerArg {
    /// A hub id or a folder
    #[arg(long, value_name = "SOURCE", default_value = DEFAULT_TOKENIZER)]
    tokenizer: String,
}

impl TokenizerArg {
    pub fn load(&self) -> Result<LoadedTokenizer> {
        let source = &self.tokenizer;
        LoadedTokenizer::load(source, None).with_context(|| format!("cannot load the tokenizer `{source}`"))
    }
}

#[derive(clap::Args)]
#[group(id = "Rig")]
pub struct Args {
    /// The program to test, which also simulates the replicas [default: the `expediter` beside this one]
    #[arg(long, value_name = "PATH")]
    gateway: Option<PathBuf>,
    #[command(flatten)]
    tokenizer: TokenizerArg,
}

impl Args {
    /// The gateway and the load share a CPU only on a host that has one.
    pub fn rig(&self) -> Result<Rig> {
        let beside = std::env::current_exe().context("cannot find this program")?.with_file_name("expediter");
        let program = path::absolute(self.gateway.clone().unwrap_or(beside))?;
        ensure!(program.is_file(), "there is no {}: build it, or name another with --gateway", program.display());
        let LoadedTokenizer { folder, prose, .. } = self.tokenizer.load()?;
        process::raise_descriptor_limit();
        // From the top, since low-numbered CPUs tend to take the host's interrupts.
        let mut allowed = cpus::allowed();
        let gateway_cpu = allowed.pop().context("no CPU is allowed")?;
        let load_cpu = allowed.pop().unwrap_or(gateway_cpu);
        let cpus = RigCpus { gateway: vec![gateway_cpu], load: vec![load_cpu], replicas: vec![load_cpu] };
        Ok(Rig { program, cpus, launcher: Vec::new(), tokenizer_folder: Some(folder), chat_template: None, prose })
    }
}

pub fn tenant_key(tenant: u32) -> String {
    format!("sk-bench-{tenant}")
}

pub fn tenant_keys(tenants: u32) -> Vec<String> {
    (0..tenants).map(tenant_key).collect()
}

/// Fails if the gateway has left out any of the work that it is being timed on.
pub fn check_all_work_was_done(gateway: &GatewayProcess) -> Result<()> {
    let status = gateway.status()?;
    let fallbacks = tokenizer_fallbacks(&status)?;
    ensure!(fallbacks.is_empty(), "the gateway estimated prompts instead of tokenizing them: {fallbacks:?}");
    let redis = &status["redis"];
    ensure!(redis.is_null() || redis["errors"] == 0, "the gateway went without Redis: {redis}");
    ensure!(fs::read_dir(gateway.journal_folder())?.next().is_some(), "the gateway wrote no journal");
    let journal = &status["journal"];
    let is_whole = journal["healthy"] == true && journal["dropped"] == 0 && journal["refused"] == 0;
    ensure!(is_whole, "the gateway did not record every request: {journal}");
    Ok(())
}

pub fn set_sickness(url: &str, sickness: Option<Sickness>) -> Result<()> {
    let mut replica = Connection::open(address(url), Duration::from_secs(10))?;
    let body = serde_json::json!({"sickness": sickness}).to_string();
    let head = format!(
        "POST /sim/sickness HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n",
        body.len()
    );
    replica.send((head + &body).as_bytes())?;
    ensure!(replica.read_head()? == 200, "the simulator refused the sickness {sickness:?}");
    Ok(())
}

/// The `host:port` of a URL that has nothing else.
pub fn address(url: &str) -> &str {
    url.trim_start_matches("http://")
}

/// For programs that cannot tell which port the kernel gave them.
pub fn free_port() -> Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port())
}

/// A request as it goes over the wire. Each line of `headers` ends in CRLF.
pub fn chat_request(tenant: u32, headers: &str, body: &str) -> String {
    format!(
        "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {}\r\n{headers}\
         content-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
        tenant_key(tenant),
        body.len()
    )
}
