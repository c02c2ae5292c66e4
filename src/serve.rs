//! `expediter serve`: starts the shards, and makes the calling thread the poller core.

use std::net::{SocketAddr, TcpListener};
use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use loadgen::cpus;
use shard::settings::Driver;
use shard::workers::Workers;
use shard::{Gateway, ShardHandle};
use socket2::{Domain, Socket, Type};
use tokio::signal::unix::{SignalKind, signal};

use crate::admin::Admin;
use crate::config::{Address, Config, Cpus, PoolConfig, ReplicaUrl};
use crate::fleet::{Fleet, Task, discover};
use crate::logging::{self, Logging};

#[derive(clap::Args)]
pub struct Args {
    /// The configuration file
    #[arg(long, value_name = "FILE", required_unless_present = "replicas", conflicts_with = "Flags")]
    config: Option<PathBuf>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Without a file")]
struct Flags {
    /// A vLLM replica; the gateway learns its model from it
    #[arg(long = "replica", value_name = "URL", num_args = 1.., value_delimiter = ',')]
    replicas: Vec<ReplicaUrl>,
    /// Where clients connect [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<Address>,
    /// Where /status and /metrics are served [default: 127.0.0.1:9090]
    #[arg(long, value_name = "ADDRESS")]
    admin: Option<Address>,
    /// The CPUs to run shards on, such as 1-15 [default: all]
    #[arg(long, value_name = "LIST")]
    cpus: Option<Cpus>,
    /// A hub id or a folder [default: the model's]
    #[arg(long, value_name = "SOURCE")]
    tokenizer: Option<String>,
    /// Serve anyone, also on an address that is not loopback
    #[arg(long)]
    allow_anonymous: bool,
}

pub fn run(Args { config, mut flags }: Args) -> Result<()> {
    let config = match config {
        Some(path) => Config::load(&path)?,
        None => flags.config()?,
    };
    let template = PoolConfig { tokenizer: flags.tokenizer, ..PoolConfig::default() };
    flags.replicas.sort();
    flags.replicas.dedup();
    crate::cli::block_on(async {
        let mut server = Server::prepare(config).await?;
        let silent = discover::add_answering(&server.fleet, flags.replicas, &template).await?;
        server.start()?;
        println!("listening on http://{}\nadmin on http://{}", server.listen, server.admin);
        let discovery = async {
            discover::add_the_rest(&server.fleet, silent, &template).await?;
            std::future::pending().await
        };
        tokio::select! {
            result = discovery => result,
            result = stop_signal() => result,
        }
    })
}

impl Flags {
    fn config(&self) -> Result<Config> {
        let mut config = Config::default();
        config.server.listen = self.listen.unwrap_or(config.server.listen);
        config.server.admin = self.admin.unwrap_or(config.server.admin);
        config.server.allow_anonymous = self.allow_anonymous;
        config.shards.cpus = self.cpus.clone();
        config.check().map(|()| config)
    }
}

pub async fn stop_signal() -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}

pub struct Server {
    pub fleet: Arc<Fleet>,
    pub listen: SocketAddr,
    pub admin: SocketAddr,
    listener: TcpListener,
    admin_listener: TcpListener,
    admin_task: Option<Task>,
    logging: Logging,
}

impl Server {
    /// Binds the ports, loads the tokenizers that `config` names and polls each replica once.
    pub async fn prepare(config: Config) -> Result<Self> {
        let allowed = cpus::allowed();
        let shards = config.shards.settings(&allowed)?;
        let worker_cpus = config.workers.cpus.clone().map_or_else(|| allowed.clone(), |cpus| cpus.0);
        for cpu in shards.iter().map(|shard| &shard.cpu).chain(&config.poller.cpu).chain(&worker_cpus) {
            ensure!(
                allowed.contains(cpu),
                "CPU {cpu} is not one that this process may use: {}",
                cpus::format(&allowed)
            );
        }
        let (listener, admin_listener) = (bind(config.server.listen.0)?, bind(config.server.admin.0)?);
        // Threads inherit this, so the log writer and every blocking call stay off the shards' cores too.
        config.poller.cpu.map(|cpu| cpus::pin(&[cpu])).transpose()?;
        let logging = logging::start(&config.log);

        let threads = config.workers.threads.map_or(shards.len().div_ceil(4), NonZeroUsize::get).min(256);
        let workers = Workers::start(threads, move || drop(cpus::pin(&worker_cpus)))?;
        let gateway =
            Gateway { table: Default::default(), workers, shards: shards.into_iter().map(ShardHandle::new).collect() };
        let fleet = Fleet::new(Arc::new(gateway), &config)?;
        fleet.apply(config).await?;
        let (listen, admin) = (listener.local_addr()?, admin_listener.local_addr()?);
        Ok(Self { fleet, listen, admin, listener, admin_listener, admin_task: None, logging })
    }

    pub fn start(&mut self) -> Result<()> {
        let shards = 0..self.fleet.gateway.shards.len();
        let drivers = shards.map(|index| self.start_shard(index)).collect::<Result<_>>()?;
        let admin =
            Admin { fleet: Arc::clone(&self.fleet), drivers, dropped_log_lines: self.logging.dropped_lines.clone() };
        self.admin_task = Some(admin.serve(self.admin_listener.try_clone()?)?);
        Ok(())
    }

    fn start_shard(&self, index: usize) -> Result<Driver> {
        let (gateway, listener) = (Arc::clone(&self.fleet.gateway), self.listener.try_clone()?);
        let cpu = gateway.shards[index].settings.cpu;
        let (report, outcome) = mpsc::channel();
        std::thread::Builder::new().name(format!("shard-{cpu}")).spawn(move || {
            let run = || {
                cpus::pin(&[cpu])
                    .and_then(|()| gateway.run_shard(index, listener, |started| drop(report.send(Ok(started)))))
            };
            match catch_unwind(AssertUnwindSafe(run)) {
                Ok(Err(error)) => drop(report.send(Err(error))),
                _ => die("a shard"),
            }
        })?;
        let started = outcome.recv()?.with_context(|| format!("cannot start the shard on CPU {cpu}"))?;
        match started.io_uring_error {
            Some(error) => tracing::warn!(cpu, %error, "io_uring is not available, so this shard runs on epoll"),
            None => tracing::info!(cpu, driver = started.driver.name(), "a shard has started"),
        }
        Ok(started.driver)
    }
}

fn bind(address: SocketAddr) -> Result<TcpListener> {
    let bind = || {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())?;
        // The kernel lowers this to net.core.somaxconn.
        socket.listen(65_535)?;
        std::io::Result::Ok(socket.into())
    };
    bind().with_context(|| format!("cannot listen on {address}"))
}

/// Ends the process when a part that it cannot do without has died.
pub fn die(part: &str) -> ! {
    tracing::error!(part, "exiting, because a part of the gateway has died");
    // Time for the log writer to say why.
    std::thread::sleep(Duration::from_millis(100));
    std::process::exit(70)
}
