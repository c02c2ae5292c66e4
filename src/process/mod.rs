//! The process as a whole: threads and tasks that it cannot do without, and its place in an upgrade.

pub mod allocator;
pub mod logging;
pub mod tls;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use crossbeam::atomic::AtomicCell;
use futures_util::FutureExt;
use host::process::Process;
use rustix::process::Signal;
use rustix::time::{ClockId, clock_gettime};

static PREDECESSOR: AtomicCell<Option<Process>> = AtomicCell::new(None);
static FATAL_HOOK: OnceLock<Box<dyn Fn() + Send + Sync>> = OnceLock::new();
static IS_HANDING_OVER: AtomicBool = AtomicBool::new(false);

/// Watches the gateway that this one replaces, so that its end is seen before its id can be used again.
pub fn watch_predecessor(predecessor: Process) {
    PREDECESSOR.store(Some(predecessor));
    tokio::spawn(async move {
        while predecessor.is_running() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        PREDECESSOR.store(None);
    });
}

/// Whether the process that this one replaced is still finishing requests, which we cannot count.
pub fn has_predecessor() -> bool {
    PREDECESSOR.load().is_some()
}

/// Has that process read the file again too. Says whether there is one.
pub fn reload_predecessor() -> bool {
    PREDECESSOR.load().is_some_and(|predecessor| predecessor.signal(Signal::HUP).is_ok())
}

pub fn set_handing_over(is_handing_over: bool) {
    IS_HANDING_OVER.store(is_handing_over, Relaxed);
}

/// From the moment that a successor is started, a change made here would not reach it.
pub fn is_handing_over() -> bool {
    IS_HANDING_OVER.load(Relaxed)
}

/// If `work` panics, the process ends rather than serve on without it.
pub fn spawn_vital(name: String, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    std::thread::Builder::new().name(name.clone()).spawn(move || {
        if catch_unwind(AssertUnwindSafe(work)).is_err() {
            die(&format!("the thread {name} panicked"));
        }
    })?;
    Ok(())
}

/// For work that can wait, on a CPU that the poller or a shard may need.
pub fn spawn_modest(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    const NICENESS: i32 = 10;
    spawn_vital(name.to_owned(), move || {
        let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICENESS);
        work();
    })
}

/// What the calling thread has used so far.
pub fn cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}

/// A background task, which stops when dropped. If it panics the process ends, rather than serve on from a table that
/// nobody keeps up.
pub struct Task(tokio::task::AbortHandle);

impl Task {
    /// An error ends the process too.
    pub fn spawn_fallible(work: impl Future<Output = anyhow::Result<()>> + Send + 'static) -> Self {
        Self::spawn(async {
            if let Err(error) = work.await {
                die(&format!("{error:#}"));
            }
        })
    }

    pub fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        let guarded = async {
            if AssertUnwindSafe(work).catch_unwind().await.is_err() {
                die("a background task panicked");
            }
        };
        Self(tokio::spawn(guarded).abort_handle())
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// What [`die`] does first. The hook may run on any thread, and must end.
pub fn set_fatal_hook(hook: impl Fn() + Send + Sync + 'static) {
    let _ = FATAL_HOOK.set(Box::new(hook));
}

pub fn die(cause: &str) -> ! {
    tracing::error!(cause, "exiting, because a part of the gateway has died");
    if let Some(hook) = FATAL_HOOK.get() {
        hook();
    }
    // Time for the log to be written.
    std::thread::sleep(Duration::from_millis(100));
    std::process::exit(70)
}

/// Runs a command's asynchronous part on the calling thread.
pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    // A DNS lookup or a download may still be running, and must not hold up the exit.
    runtime.shutdown_background();
    result
}
