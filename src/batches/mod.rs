//! OpenAI's Batch API: tenants' files, and the batches that run their lines through the shards.
//!
//! One thread, of low priority, does all of it, and waits for the disk on a few more. The folder is the only state,
//! so any gateway that shares it can answer any call, and can go on with a batch whose gateway has gone.

mod api;
mod batch;
mod board;
mod context;
mod file;
mod id;
mod input;
mod results;
mod run;
mod store;

use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use futures_channel::mpsc;
use shard::Gateway;

pub use self::board::BatchesStatus;
use self::context::Context;
use self::store::Store;
use crate::config::BatchesConfig;
use crate::process;

const MAX_DISK_THREADS: usize = 16;
/// The thread may share a CPU with a shard or with the pools' queues, and they come first.
const NICENESS: i32 = 10;
/// The two ends of its socket pair, and its connection to a replica.
const DESCRIPTORS_PER_LINE: usize = 3;
const OTHER_DESCRIPTORS: usize = 64;

pub struct Batches(Arc<Context>);

impl Batches {
    pub fn open(config: &BatchesConfig, gateway: Arc<Gateway>) -> Result<Self> {
        let store = Store::open(&config.path, config.keep.0)
            .with_context(|| format!("cannot keep batches in {}", config.path.display()))?;
        Ok(Self(Arc::new(Context::new(gateway, store, config.clone()))))
    }

    pub fn start(&self) -> Result<()> {
        let (desk, inquiries) = mpsc::unbounded();
        ensure!(self.0.gateway.desk.set(desk).is_ok(), "batches have been started already");
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(MAX_DISK_THREADS)
            .thread_name("batches-disk")
            .build()?;
        grow_descriptor_table(DESCRIPTORS_PER_LINE * self.0.max_places + OTHER_DESCRIPTORS);
        let context = Arc::clone(&self.0);
        process::spawn_vital("batches".to_owned(), move || {
            let _ = rustix::process::nice(NICENESS);
            runtime.block_on(async {
                tokio::join!(api::serve(&context, inquiries), run::take_up_batches(&context), run::sweep(&context))
            });
        })?;
        Ok(())
    }

    pub fn status(&self) -> BatchesStatus {
        self.0.board.status()
    }

    /// Whether every result has been stored and every batch let go, as happens by itself when the gateway drains.
    pub fn is_idle(&self) -> bool {
        self.0.board.running() == 0
    }
}

/// Each time that the kernel doubles the table, a shard that opens a socket waits for about 15 ms. The table never
/// shrinks, so one high descriptor spares the shards that as a batch starts.
fn grow_descriptor_table(descriptors: usize) {
    let _ = rustix::io::fcntl_dupfd_cloexec(std::io::stderr(), descriptors.try_into().unwrap_or(i32::MAX));
}
