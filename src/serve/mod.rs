//! `expediter serve`: starts the gateway, and makes the calling thread the poller core, where
//! signals and the admin port's instructions are carried out one at a time.

mod server;
mod sockets;
mod stops;
mod systemd;
mod upgrade;

use std::convert::Infallible;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use listenfd::ListenFd;
use shard::Phase;
use tokio::signal::unix::{Signal, SignalKind, signal};

pub use self::server::Server;
pub use self::stops::Stops;
use self::systemd::notify;
use self::upgrade::Predecessor;
use crate::admin::{Action, Instruction};
use crate::config::{Address, Config, Cpus, PoolConfig, ReplicaUrl, scheme};
use crate::fleet::tokenizer_source;
use crate::process::{self, Task};
use crate::table::{EarlyHandover, Running, discover, listings};
use crate::tenants::Actor;

/// The process that this one replaced gets this long to take a new file, before the reload is acknowledged.
const PREDECESSOR_RELOAD: Duration = Duration::from_millis(300);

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
        config.check()?;
        Ok(config)
    }
}

/// What the process needs to reload or replace itself, noted before anything can change it.
struct Invocation {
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
    let program = match std::env::args_os().next() {
        Some(name) => name.into(),
        None => std::env::current_exe()?,
    };
    let invocation = Invocation { config_path: args.config.clone(), program, cpus: host::cpus::allowed() };
    process::block_on(serve(args, &mut inherited, predecessor, &invocation))
}

async fn serve(
    args: Args,
    inherited: &mut ListenFd,
    predecessor: Option<Predecessor>,
    invocation: &Invocation,
) -> Result<()> {
    let mut hangups = signal(SignalKind::hangup())?;
    let mut upgrades = signal(SignalKind::user_defined2())?;
    // With a handler, a limit on the size of files is a failed write and not the end of the process.
    let _oversize = signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?;
    let mut stops = Stops::new()?;
    if let Some(predecessor) = &predecessor {
        process::watch_predecessor(predecessor.process);
    }
    let started = tokio::select! {
        started = start(args, inherited, predecessor.as_ref()) => started,
        () = stops.next() => return Ok(()),
    };
    if let Some(predecessor) = predecessor {
        match &started {
            Ok(_) => predecessor.report_ready(),
            Err(error) => predecessor.report_failure(error),
        }
    }
    let (mut server, _tasks) = started?;
    notify("READY=1");

    loop {
        let Instruction { action, actor, reply } = tokio::select! {
            Some(instruction) = server.instructions.recv() => instruction,
            _ = hangups.recv() => Instruction { action: Action::Reload, actor: Actor::signal("SIGHUP"), reply: None },
            _ = upgrades.recv() => Instruction { action: Action::Upgrade, actor: Actor::signal("SIGUSR2"), reply: None },
            () = stops.next() => break,
        };
        // Either action may wait for a download, which must not hold up a stop.
        let outcome = tokio::select! {
            outcome = carry_out(action, &server, invocation) => outcome,
            () = stops.next() => break,
        };
        match &outcome {
            Ok(report) => tracing::info!("{report}"),
            Err(error) => tracing::error!(?action, error = format!("{error:#}"), "refused; nothing has changed"),
        }
        server.running.tenants.record_order(&actor, action.event(&outcome)).await;
        let is_replaced = action == Action::Upgrade && outcome.is_ok();
        if let Some(reply) = reply {
            let _ = reply.send(outcome);
        }
        if is_replaced {
            server.admin_task = None;
            let running = Arc::clone(&server.running);
            return tokio::select! {
                outcome = server.drain(Phase::Replaced, stops.next()) => outcome,
                never = follow_successor(&running, invocation, &mut hangups) => match never {},
            };
        }
    }

    notify("STOPPING=1");
    tracing::info!("draining");
    server.running.gateway.enter(Phase::Unready);
    let _ = tokio::time::timeout(server.running.config().server.drain_delay.0, stops.next()).await;
    server.drain(Phase::Draining, stops.next()).await
}

/// Idle connections still bring requests to a process that has been replaced, so it takes each file that its successor does.
async fn follow_successor(running: &Running, invocation: &Invocation, hangups: &mut Signal) -> Infallible {
    loop {
        if invocation.config_path.is_some()
            && let Err(error) = reload(running, invocation).await
        {
            tracing::warn!(error = format!("{error:#}"), "the old process keeps its old settings to its end");
        }
        hangups.recv().await;
    }
}

async fn start(
    Args { config, mut flags }: Args,
    inherited: &mut ListenFd,
    predecessor: Option<&Predecessor>,
) -> Result<(Server, Vec<Task>)> {
    let config = match config {
        Some(path) => Config::load(&path)?,
        None => flags.config()?,
    };
    let client_scheme = scheme(config.server.tls.as_ref());
    let admin_scheme = scheme(config.server.admin_tls.as_ref());
    let handover = match predecessor {
        Some(predecessor) => predecessor.early_handover().await.context("the old process has handed nothing over")?,
        None => EarlyHandover::default(),
    };
    let mut server = Server::prepare(config, inherited, handover, flags.replicas.len()).await?;

    let template = PoolConfig { tokenizer: flags.tokenizer, ..PoolConfig::default() };
    flags.replicas.sort();
    flags.replicas.dedup();
    let silent = discover::add_answering(&server.running, &flags.replicas, &template).await?;
    // A pool would have loaded the tokenizer. Without one, a mistake must still show now.
    if let Some(source) = &template.tokenizer
        && server.running.fleet.pools().is_empty()
    {
        tokenizer_source::load(source, None).await?;
    }
    let tasks = start_tasks(&server.running, silent, template);
    if let Some(predecessor) = predecessor {
        // The old process is serving, so there is no need to start on estimates.
        server.await_ready().await;
        take_over(&server.running, predecessor).await?;
    }
    server.start()?;
    let Server { listen, admin, .. } = &server;
    // Whoever started the first process may have stopped reading long ago.
    let _ = writeln!(std::io::stdout(), "listening on {client_scheme}://{listen}\nadmin on {admin_scheme}://{admin}");
    Ok((server, tasks))
}

/// The tasks that keep the fleet up to date. `silent` are the replicas of `--replica` that have not answered yet.
fn start_tasks(running: &Arc<Running>, silent: Vec<ReplicaUrl>, template: PoolConfig) -> Vec<Task> {
    let for_discovery = Arc::clone(running);
    let for_names = Arc::clone(running);
    let for_listings = Arc::clone(running);
    let for_drains = Arc::clone(running);
    vec![
        Task::spawn(async move { discover::add_the_rest(&for_discovery, silent, &template).await }),
        Task::spawn_fallible(async move { for_names.follow_names().await }),
        Task::spawn(async move { listings::follow(&for_listings).await }),
        Task::spawn(async move { for_drains.keep_saving_drains().await }),
    ]
}

/// Fails only if the new file would shut out someone whom the old process lets in.
async fn take_over(running: &Running, predecessor: &Predecessor) -> Result<()> {
    let misfits = match predecessor.late_handover().await {
        Ok(bytes) => running.take_late_handover(&bytes).await,
        Err(error) => Err(error),
    };
    if let Err(error) = &misfits {
        tracing::warn!(error = format!("{error:#}"), "balances and what was learned start afresh");
    }
    running.tenants.check_upgrade(&misfits.unwrap_or_default())
}

/// Gives the report for the operator.
async fn carry_out(action: Action, server: &Server, invocation: &Invocation) -> Result<String> {
    match action {
        Action::Reload => reload(&server.running, invocation).await,
        Action::Upgrade => hand_over(server, invocation).await,
    }
}

async fn reload(running: &Running, invocation: &Invocation) -> Result<String> {
    let path = invocation.config_path.as_ref().context("this gateway was started without a file")?;
    let before = running.config();
    let mut config = Config::load_beside(path, &before)?;
    let unapplied = config.keep_fixed_parts(&before);
    let changes = config.outline.changes_since(&before.outline);
    running.apply(config).await?;
    if process::reload_predecessor() {
        tokio::time::sleep(PREDECESSOR_RELOAD).await;
    }

    let mut report = format!("reloaded {}: {changes}", std::path::absolute(path)?.display());
    if !unapplied.is_empty() {
        report += &format!("; except for what needs a new process: {}", unapplied.join(", "));
    }
    for warning in running.warnings() {
        report += &format!("\nwarning: {warning}");
    }
    Ok(report)
}

async fn hand_over(server: &Server, Invocation { program, cpus, .. }: &Invocation) -> Result<String> {
    ensure!(std::process::id() != 1, "this is process 1, whose exit would end the new one too; restart it instead");
    process::set_handing_over(true);
    let id = match upgrade::start_successor(program, &server.sockets, &server.running, cpus.clone()).await {
        Ok(id) => id,
        Err(error) => {
            process::set_handing_over(false);
            return Err(error);
        }
    };
    notify(&format!("MAINPID={id}"));
    Ok(format!("process {id} has taken over, and process {} is finishing its requests", std::process::id()))
}
