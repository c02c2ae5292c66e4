//! Copies the journal to a Redis Stream, at least once, on a thread of its own.
//!
//! The journal is the queue: while Redis is away nothing builds up in memory and no request notices.

mod backlog;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use arc_swap::ArcSwapOption;
use crossbeam::channel::{self, Receiver};
use tokio::sync::watch;
use tokio::time::timeout;

pub use self::backlog::is_shipped;
use self::backlog::{Backlog, Batch, Shipment};
use crate::config::usage::ShipConfig;
use crate::redis::{RedisConnection, SupervisedConnection};

const INTERVAL: Duration = Duration::from_millis(250);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Shipper {
    progress: Arc<ShipProgress>,
    closing: watch::Sender<()>,
    closed: Receiver<()>,
}

#[derive(Default)]
struct ShipProgress {
    shipped: AtomicU64,
    problem: ArcSwapOption<String>,
}

impl Shipper {
    /// Redis need not be up.
    pub fn start(config: ShipConfig, folder: PathBuf) -> Result<Self> {
        config.redis.check().context("[usage.ship]")?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let progress = Arc::<ShipProgress>::default();
        let (closing, stop) = watch::channel(());
        let (report_closed, closed) = channel::bounded(1);
        let connection = SupervisedConnection::new(config.redis.clone());
        let courier =
            Courier { config, folder, progress: Arc::clone(&progress), backlog: None, unsent: None, connection };
        crate::process::spawn_vital("usage-ship".to_owned(), move || {
            runtime.block_on(courier.run(stop));
            let _ = report_closed.send(());
        })?;
        Ok(Self { progress, closing, closed })
    }

    pub fn shipped(&self) -> u64 {
        self.progress.shipped.load(Relaxed)
    }

    pub fn problem(&self) -> Option<String> {
        self.progress.problem.load().as_deref().cloned()
    }

    /// Gives the last records a moment to go. What stays is shipped by the folder's next process.
    pub fn close(&self) {
        self.closing.send_replace(());
        let _ = self.closed.recv_timeout(CLOSE_TIMEOUT);
    }
}

struct Courier {
    config: ShipConfig,
    folder: PathBuf,
    progress: Arc<ShipProgress>,
    backlog: Option<Backlog>,
    /// Kept through an outage, since reading the batch again may mean unpacking its segment.
    unsent: Option<Batch>,
    connection: SupervisedConnection,
}

impl Courier {
    async fn run(mut self, mut stop: watch::Receiver<()>) {
        loop {
            let pause = if self.ship().await { INTERVAL } else { RETRY_INTERVAL };
            if timeout(pause, stop.changed()).await.is_ok() {
                self.ship().await;
                return;
            }
        }
    }

    /// Returns whether all was shipped. An outage is logged once.
    async fn ship(&mut self) -> bool {
        let Err(error) = self.catch_up().await else {
            self.progress.clear_problem();
            return true;
        };
        let problem = format!("cannot ship usage: {error:#}");
        let earlier = self.progress.problem.swap(Some(Arc::new(problem.clone())));
        if earlier.is_none() {
            tracing::warn!(problem, "usage records wait in the journal");
        }
        false
    }

    async fn catch_up(&mut self) -> Result<()> {
        let in_folder = || self.folder.display().to_string();
        if self.backlog.is_none() {
            self.backlog = Backlog::claim(&self.folder).with_context(in_folder)?;
        }
        let Some(backlog) = &mut self.backlog else { return Ok(()) };
        loop {
            if self.unsent.is_none() {
                self.unsent = backlog.next_batch().with_context(in_folder)?;
            }
            let Some(batch) = &self.unsent else {
                return match backlog.problem() {
                    Some(problem) => Err(anyhow!(problem).context(in_folder())),
                    None => Ok(()),
                };
            };
            if !batch.records.is_empty() {
                self.connection.run(|connection| send(batch, &self.config, connection)).await?;
            }
            let sent = self.unsent.take().expect("it was just sent");
            let records = sent.records.len() as u64;
            backlog.acknowledge(sent).with_context(in_folder)?;
            self.progress.shipped.fetch_add(records, Relaxed);
            if backlog.problem().is_none() {
                self.progress.clear_problem();
            }
        }
    }
}

impl ShipProgress {
    fn clear_problem(&self) {
        if self.problem.swap(None).is_some() {
            tracing::info!("usage is being shipped again");
        }
    }
}

async fn send(batch: &Batch, config: &ShipConfig, mut connection: RedisConnection) -> Result<()> {
    let mut pipeline = redis::Pipeline::with_capacity(batch.records.len());
    let trim = config.max_entries.map(|entries| ("MAXLEN", "~", entries.get()));
    for Shipment { id, line } in &batch.records {
        pipeline.cmd("XADD").arg(&config.stream).arg(trim).arg("*").arg(("id", id)).arg(("record", line));
    }
    match timeout(REPLY_TIMEOUT, pipeline.query_async::<Vec<String>>(&mut connection)).await {
        Ok(Ok(_)) => Ok(()),
        // A pipeline's error repeats itself for each command.
        Ok(Err(error)) => Err(anyhow!("{}: {:.200}", config.redis, error.to_string())),
        Err(_) => Err(anyhow!("{} did not answer within {REPLY_TIMEOUT:?}", config.redis)),
    }
}
