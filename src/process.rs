//! Threads that the gateway cannot do without.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

/// If `work` panics, the process ends rather than serve on without it.
pub fn spawn_vital(name: String, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    let thread = std::thread::Builder::new().name(name.clone());
    thread.spawn(move || catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| die(&name))).map(drop)
}

pub fn die(part: &str) -> ! {
    tracing::error!(part, "exiting, because a part of the gateway has died");
    // Time for the log and the journal to be written.
    std::thread::sleep(Duration::from_millis(100));
    std::process::exit(70)
}
