//! A running gateway: its shards and its admin port, from start to stop.

use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use host::cpus;
use listenfd::ListenFd;
use rustix::process::{Resource, getrlimit};
use shard::settings::{Driver, ShardSettings};
use shard::workers::Workers;
use shard::{Gateway, Phase, ShardHandle};

use super::sockets::Sockets;
use crate::admin::{Admin, Instruction};
use crate::config::Config;
use crate::process::Task;
use crate::process::logging::{self, Logging};
use crate::table::{EarlyHandover, Running};

/// A connection that was accepted just before the drain gets this long to send its request.
const FIRST_REQUEST_GRACE: Duration = Duration::from_secs(1);
/// Requests notice within a second that they are cut.
const CUT_TIMEOUT: Duration = Duration::from_secs(3);
/// Three probes, or two and the KV events.
const DESCRIPTORS_PER_REPLICA: usize = 3;
const SHARDS_PER_WORKER: usize = 4;
const MAX_WORKERS: usize = 256;
const CHECK_INTERVAL: Duration = Duration::from_millis(10);

pub struct Server {
    pub running: Arc<Running>,
    pub listen: SocketAddr,
    pub admin: SocketAddr,
    pub(super) sockets: Sockets,
    /// What the admin port asks of the process.
    pub(super) instructions: tokio::sync::mpsc::Receiver<Instruction>,
    instruction_sender: tokio::sync::mpsc::Sender<Instruction>,
    pub(super) admin_task: Option<Task>,
    logging: Logging,
}

impl Server {
    /// Opens the ports, loads the tokenizers that `config` names and polls each replica once.
    pub async fn prepare(
        config: Config,
        inherited: &mut ListenFd,
        handover: EarlyHandover,
        flagged_replicas: usize,
    ) -> Result<Self> {
        if !handover.had_tenants {
            config.check_door()?;
        }
        let allowed = cpus::allowed();
        let mut shards = config.shards.settings(&allowed)?;
        let worker_cpus = config.workers.cpus.as_ref().map_or(&allowed, |cpus| &cpus.0).clone();
        config.check_cpus(&allowed)?;
        let sockets = Sockets::open(&config.server, inherited)?;
        // Threads inherit this, so the queues, the log and the journal run on the poller core too.
        if let Some(cpu) = config.poller.cpu {
            cpus::pin(&[cpu])?;
        }
        let logging = logging::start(&config.log);

        let listed_replicas: usize = config.pools.values().map(|pool| pool.members().count()).sum();
        fit_to_descriptors(&mut shards, flagged_replicas + listed_replicas);
        let threads = match config.workers.threads {
            Some(threads) => threads.get(),
            None => shards.len().div_ceil(SHARDS_PER_WORKER),
        };
        let workers = Workers::start(threads.min(MAX_WORKERS), move || {
            let _ = cpus::pin(&worker_cpus);
            shard::prompt::prepare_thread();
        })?;
        let running = Running::new(Arc::new(Gateway::new(shards, workers)), &config, handover)?;
        running.apply(config).await?;
        running.tenants.catch_up().await;
        let listen = sockets.clients.local_addr()?;
        let admin = sockets.admin.local_addr()?;
        let (instruction_sender, instructions) = tokio::sync::mpsc::channel(8);
        Ok(Self { running, listen, admin, sockets, instructions, instruction_sender, admin_task: None, logging })
    }

    pub fn start(&mut self) -> Result<()> {
        let running = Arc::downgrade(&self.running);
        crate::process::set_fatal_hook(move || {
            if let Some(running) = running.upgrade() {
                cut_and_record(&running);
            }
        });
        // Before the shards, which would otherwise take its routes for missing.
        if let Some(batches) = &self.running.batches {
            batches.start()?;
        }
        let mut drivers = Vec::new();
        for index in 0..self.running.gateway.shards.len() {
            drivers.push(self.start_shard(index)?);
        }
        let admin = Admin {
            drivers,
            running: Arc::clone(&self.running),
            orders: self.instruction_sender.clone(),
            dropped_log_lines: self.logging.dropped_lines.clone(),
            recent: Default::default(),
        };
        self.admin_task = Some(admin.serve(self.sockets.admin.try_clone()?)?);
        Ok(())
    }

    fn start_shard(&self, index: usize) -> Result<Driver> {
        let gateway = Arc::clone(&self.running.gateway);
        let listener = self.sockets.clients.try_clone()?;
        let cpu = gateway.shards[index].settings.cpu;
        let (report, outcome) = mpsc::channel();
        crate::process::spawn_vital(format!("shard-{cpu}"), move || {
            let on_start = |started| {
                let _ = report.send(Ok(started));
            };
            let run = || {
                cpus::pin(&[cpu])?;
                shard::prompt::prepare_thread();
                shard::serve::run(gateway, index, listener, &on_start)
            };
            if let Err(error) = run() {
                let _ = report.send(Err(error));
            }
        })?;
        let started = outcome.recv()?.with_context(|| format!("cannot start the shard on CPU {cpu}"))?;
        match started.io_uring_error {
            Some(error) => tracing::warn!(cpu, %error, "io_uring is not available, so this shard runs on epoll"),
            None => tracing::info!(cpu, driver = started.driver.name(), "a shard has started"),
        }
        Ok(started.driver)
    }

    pub async fn await_ready(&self) {
        until(|| self.running.gateway.table.load().unready.is_none()).await;
    }

    /// Stops accepting, lets open requests finish until the deadline or `next_stop`, and flushes what they leave.
    pub async fn drain(self, phase: Phase, next_stop: impl Future<Output = ()>) -> Result<()> {
        let Self { running, sockets, instructions, admin_task: _admin_task, logging: _logging, .. } = self;
        let gateway = &running.gateway;
        let started = Instant::now();
        gateway.enter(phase);
        if phase == Phase::Replaced {
            running.bills.hand_over();
        }
        drop(sockets);
        drop(instructions);

        let total = |count: fn(&ShardHandle) -> usize| gateway.shards.iter().map(count).sum::<usize>();
        let is_idle = || total(ShardHandle::requests) == 0;
        // Closing an idle connection can cross a request on its way, whereas a reply can announce the close.
        // After an upgrade nobody waits for this process, so each connection has its usual `idle_timeout`.
        let grace = if phase == Phase::Replaced { Duration::MAX } else { FIRST_REQUEST_GRACE };
        let is_grace_over = || total(ShardHandle::connections) == 0 || started.elapsed() > grace;
        // The successor watches only this process, which must therefore outlive those before it.
        let is_oldest = || phase != Phase::Replaced || !crate::process::has_predecessor();
        // The pause lets each shard take the connections that had queued, and the admin port answer its last ones.
        tokio::time::sleep(if phase == Phase::Replaced { FIRST_REQUEST_GRACE } else { 2 * CHECK_INTERVAL }).await;
        tokio::select! {
            () = until(|| is_oldest() && is_idle() && is_grace_over()) => {}
            () = tokio::time::sleep(running.config().server.drain_timeout.0) => {}
            () = next_stop => {}
        }
        if !is_idle() {
            tracing::warn!(requests = total(ShardHandle::requests), "cutting the requests that are still open");
        }
        gateway.enter(Phase::Cutting);
        let _ = tokio::time::timeout(CUT_TIMEOUT, until(is_idle)).await;

        if let Some(batches) = &running.batches {
            let _ = tokio::time::timeout(CUT_TIMEOUT, until(|| batches.is_idle())).await;
        }
        let saved = running.tenants.close().await;
        if let Some(journal) = &running.journal {
            journal.close()?;
        }
        running.bills.close();
        if let Some(exporter) = &running.exporter {
            exporter.close();
        }
        saved?;
        tracing::info!("stopped");
        Ok(())
    }
}

/// Even when a part of the process has died, the open requests get an error and a record.
fn cut_and_record(running: &Running) {
    running.gateway.enter(Phase::Cutting);
    let deadline = Instant::now() + CUT_TIMEOUT;
    while running.gateway.shards.iter().any(|shard| shard.requests() > 0) && Instant::now() < deadline {
        std::thread::sleep(CHECK_INTERVAL);
    }
    if let Some(journal) = &running.journal
        && let Err(error) = journal.close()
    {
        tracing::error!("{error:#}");
    }
}

/// Connections are shed while there are still descriptors for their replicas, the probes and the journal.
fn fit_to_descriptors(shards: &mut [ShardSettings], replicas: usize) {
    let Some(descriptors) = getrlimit(Resource::Nofile).current.map(|limit| limit as usize) else { return };
    let usual_reserve = (descriptors / 3).min(1024 + 256 * shards.len());
    let reserve = usual_reserve.max(DESCRIPTORS_PER_REPLICA * replicas + usual_reserve / 4);
    // Each client's connection needs another to a replica.
    let connections = descriptors.saturating_sub(reserve) / 2;
    let share = (connections / shards.len()).max(1);
    if shards.iter().any(|shard| shard.max_connections > share) {
        tracing::info!(
            descriptors,
            max_connections = share,
            "the limit on descriptors lowers each shard's max_connections"
        );
    }
    for shard in shards {
        shard.max_connections = shard.max_connections.min(share);
    }
}

async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        tokio::time::sleep(CHECK_INTERVAL).await;
    }
}
