//! `expediter serve`: starts the gateway, and makes the calling thread the poller core, where
//! signals and the admin port's orders are carried out one at a time.

mod server;
mod sockets;
mod systemd;
mod upgrade;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use listenfd::ListenFd;
use shard::Phase;
use tokio::signal::unix::{Signal, SignalKind, signal};

pub use self::server::Server;
use self::systemd::notify;
use self::upgrade::Predecessor;
use crate::admin::{Action, Instruction};
use crate::config::{Address, Config, Cpus, PoolConfig, ReplicaUrl};
use crate::process::{self, Task};
use crate::table::{discover, listings};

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

/// What the process needs to reload or replace itself, noted before anything can change it.
struct Origin {
    config_path: Option<PathBuf>,
    program: PathBuf,
    cpus: Vec<usize>,
}

pub fn run(args: Args) -> Result<()> {
    // The kernel would fill the allocator's holes to make huge pages, which save no CPU here.
    let _ = rustix::thread::disable_transparent_huge_pages(true);
    let mut inherited = ListenFd::from_env();
    let predecessor = Predecessor::find(&mut inherited)?;
    // As it was called, so that an upgrade follows a symbolic link that has been moved.
    let program = std::env::args_os().next().map_or_else(std::env::current_exe, |name| Ok(name.into()))?;
    let origin = Origin { config_path: args.config.clone(), program, cpus: host::cpus::allowed() };
    crate::process::block_on(async {
        let (mut hangups, mut upgrades) = (signal(SignalKind::hangup())?, signal(SignalKind::user_defined2())?);
        // With a handler, a limit on the size of files is a failed write and not the end of the process.
        let _oversize = signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?;
        let mut stops = Stops::new()?;
        predecessor.as_ref().inspect(|predecessor| process::watch_predecessor(predecessor.process));
        let started = tokio::select! {
            started = start(args, &mut inherited, predecessor.as_ref()) => started,
            () = stops.next() => return Ok(()),
        };
        predecessor.inspect(|predecessor| predecessor.tell(started.as_ref().map(drop)));
        let (mut server, _tasks) = started?;
        notify("READY=1");
        loop {
            let Instruction { action, reply } = tokio::select! {
                Some(order) = server.orders.recv() => order,
                _ = hangups.recv() => Instruction { action: Action::Reload, reply: None },
                _ = upgrades.recv() => Instruction { action: Action::Upgrade, reply: None },
                () = stops.next() => break,
            };
            // Either may wait for a download, which must not hold up a stop.
            let outcome = tokio::select! {
                outcome = reload(&server, &origin), if action == Action::Reload => outcome,
                outcome = hand_over(&server, &origin), if action == Action::Upgrade => outcome,
                () = stops.next() => break,
            };
            match &outcome {
                Ok(report) => tracing::info!("{report}"),
                Err(error) => tracing::error!(?action, error = format!("{error:#}"), "refused; nothing has changed"),
            }
            let is_replaced = action == Action::Upgrade && outcome.is_ok();
            reply.map(|reply| reply.send(outcome));
            if is_replaced {
                server.admin_task = None;
                return server.drain(Phase::Replaced, stops.next()).await;
            }
        }
        notify("STOPPING=1");
        tracing::info!("draining");
        server.running.gateway.enter(Phase::Unready);
        let _ = tokio::time::timeout(server.running.config().server.drain_delay.0, stops.next()).await;
        server.drain(Phase::Draining, stops.next()).await
    })
}

async fn start(
    Args { config, mut flags }: Args,
    inherited: &mut ListenFd,
    predecessor: Option<&Predecessor>,
) -> Result<(Server, [Task; 4])> {
    let config = config.map_or_else(|| flags.config(), |path| Config::load(&path))?;
    let scheme = if config.server.tls.is_some() { "https" } else { "http" };
    let inheritance = predecessor.map(|predecessor| predecessor.inheritance.clone()).unwrap_or_default();
    let mut server = Server::prepare(config, inherited, inheritance, flags.replicas.len()).await?;

    let template = PoolConfig { tokenizer: flags.tokenizer, ..PoolConfig::default() };
    flags.replicas.sort();
    flags.replicas.dedup();
    let silent = discover::add_answering(&server.running, &flags.replicas, &template).await?;
    // A pool would have loaded it. Without one, a mistake must still show now.
    if let Some(source) = template.tokenizer.as_ref().filter(|_| server.running.fleet.pools().is_empty()) {
        crate::fleet::tokenizer_source::load(source, None).await?;
    }
    let [discovering, following, listing, saving] = [(); 4].map(|()| server.running.clone());
    let tasks = [
        Task::spawn(async move { discover::add_the_rest(&discovering, silent, &template).await }),
        Task::spawn_fallible(async move { following.follow_names().await }),
        Task::spawn(async move { listings::follow(&listing).await }),
        Task::spawn(async move { saving.keep_saving_drains().await }),
    ];
    // The old process is serving, so there is no need to start on estimates.
    if let Some(predecessor) = predecessor {
        server.await_ready().await;
        let handover = async { server.running.take_late_handover(&predecessor.ask_for_handover().await?).await }.await;
        if let Err(error) = &handover {
            tracing::warn!(error = format!("{error:#}"), "balances and what was learned start afresh");
        }
        server.running.tenants.check_upgrade(&handover.unwrap_or_default())?;
    }
    server.start()?;
    // Whoever started the first process may have stopped reading long ago.
    let _ = writeln!(std::io::stdout(), "listening on {scheme}://{}\nadmin on http://{}", server.listen, server.admin);
    Ok((server, tasks))
}

async fn reload(Server { running, .. }: &Server, origin: &Origin) -> Result<String> {
    let path = origin.config_path.as_ref().context("this gateway was started without a file")?;
    let before = running.config();
    let mut config = Config::load_beside(path, &before)?;
    let (unapplied, changes) = (config.keep_fixed_parts(&before), config.outline.changes_since(&before.outline));
    running.apply(config).await?;
    let mut report = format!("reloaded {}: {changes}", std::path::absolute(path)?.display());
    if !unapplied.is_empty() {
        report += &format!("; except for what needs a new process: {}", unapplied.join(", "));
    }
    Ok(running.warnings().into_iter().fold(report, |report, warning| report + "\nwarning: " + &warning))
}

async fn hand_over(server: &Server, origin: &Origin) -> Result<String> {
    ensure!(std::process::id() != 1, "this is process 1, whose exit would end the new one too; restart it instead");
    process::set_handing_over(true);
    let successor = upgrade::start_successor(&origin.program, &server.sockets, &server.running, origin.cpus.clone());
    let id = successor.await.inspect_err(|_| process::set_handing_over(false))?;
    notify(&format!("MAINPID={id}"));
    Ok(format!("process {id} has taken over, and process {} is finishing its requests", std::process::id()))
}

/// SIGTERM and SIGINT.
pub struct Stops([Signal; 2]);

impl Stops {
    pub fn new() -> Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    pub async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
