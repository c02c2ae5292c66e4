//! A background task on the poller core.

use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;

/// Stops when dropped. If it panics the process ends, rather than serve on from a table that
/// nobody keeps up.
pub struct Task(tokio::task::AbortHandle);

impl Task {
    /// An error ends the process too.
    pub fn spawn_fallible(work: impl Future<Output = anyhow::Result<()>> + Send + 'static) -> Self {
        Self::spawn(work.map(|result| result.unwrap_or_else(|error| crate::process::die(&format!("{error:#}")))))
    }

    pub fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        let guarded = AssertUnwindSafe(work)
            .catch_unwind()
            .map(|result| result.unwrap_or_else(|_| crate::process::die("a poller task")));
        Self(tokio::spawn(guarded).abort_handle())
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}
