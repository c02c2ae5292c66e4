//! Real processes for a benchmark to drive: gateways on one CPU, and replicas, Redis and load on another.

mod gateway;
mod redis;
mod wire;

use std::net::{Ipv4Addr, TcpListener};
use std::path::{self, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use expediter::process::block_on;
use host::child::Child;
use host::{cpus, process};
use loadgen::engine::Sickness;
use loadgen::workload::Prose;
use shard::prompt::Tokenizer;

pub use expediter::cli::rig::{ANY_PORT, Gateway, MODEL, Replicas};

pub use self::gateway::{check_all_work_was_done, tenant_key, tenant_name};
pub use self::redis::Redis;
pub use self::wire::Connection;

#[derive(clap::Args)]
pub struct TokenizerArg {
    /// A hub id or a folder
    #[arg(long, value_name = "SOURCE", default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    tokenizer: String,
}

impl TokenizerArg {
    /// The tokenizer, its folder, and prose whose sizes are exact in its tokens.
    pub fn load(&self) -> Result<(Tokenizer, PathBuf, Prose)> {
        let load = || {
            let folder = path::absolute(block_on(expediter::fleet::hub::tokenizer_folder(&self.tokenizer))?)?;
            let tokenizer = Tokenizer::load(&folder, None)?;
            let prose = Prose::new(Some(&|text| tokenizer.encode(text).len()));
            anyhow::Ok((tokenizer, folder, prose))
        };
        load().with_context(|| format!("cannot load the tokenizer `{}`", self.tokenizer))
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

pub struct Rig {
    program: PathBuf,
    pub tokenizer_folder: String,
    pub prose: Arc<Prose>,
    /// The two are the same only on a host with one CPU.
    pub proxy_cpu: usize,
    pub load_cpu: usize,
}

impl Rig {
    pub fn new(args: &Args) -> Result<Self> {
        let beside = std::env::current_exe().context("cannot find this program")?.with_file_name("expediter");
        let program = path::absolute(args.gateway.clone().unwrap_or(beside))?;
        ensure!(program.is_file(), "there is no {}: build it, or name another with --gateway", program.display());
        let (_, folder, prose) = args.tokenizer.load()?;
        process::raise_descriptor_limit();
        // From the top, since low-numbered CPUs tend to take the host's interrupts.
        let mut allowed = cpus::allowed();
        let proxy_cpu = allowed.pop().context("no CPU is allowed")?;
        Ok(Self {
            program,
            tokenizer_folder: folder.to_string_lossy().into_owned(),
            prose: Arc::new(prose),
            proxy_cpu,
            load_cpu: allowed.pop().unwrap_or(proxy_cpu),
        })
    }

    /// Starts `command` with every thread on `cpus`, and moves the caller to the load's.
    pub fn start_proxy(&self, name: &'static str, command: &mut Command, cpus: &[usize]) -> Result<Child> {
        let child = Child::start(name, command.env("HF_HUB_OFFLINE", "1"), cpus)?;
        cpus::pin(&[self.load_cpu])?;
        Ok(child)
    }

    /// One process of `expediter sim`, with more of its flags in `flags`.
    pub fn replicas(&self, count: usize, flags: &[&str]) -> Result<Replicas> {
        Replicas::start(&self.program, count, flags, &[self.load_cpu])
    }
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
