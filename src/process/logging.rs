//! Structured logs on standard error, written by a thread of their own so that no shard waits for them.

use std::io::IsTerminal;

use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};

use crate::config::{LogConfig, LogFormat};

/// Lines that may wait for the writer. Any more are dropped and counted.
const MAX_WAITING_LINES: usize = 8192;

/// The lines that are waiting are written when this is dropped.
pub struct Logging {
    pub dropped_lines: ErrorCounter,
    _writer: WorkerGuard,
}

pub fn start(config: &LogConfig) -> Logging {
    let builder = NonBlockingBuilder::default().buffered_lines_limit(MAX_WAITING_LINES).thread_name("log");
    let (writer, guard) = builder.finish(std::io::stderr());
    let dropped_lines = writer.error_counter();
    let subscriber = tracing_subscriber::fmt().with_writer(writer).with_max_level(config.level.0).with_target(false);
    let default_format = if std::io::stderr().is_terminal() { LogFormat::Text } else { LogFormat::Json };
    match config.format.unwrap_or(default_format) {
        LogFormat::Text => subscriber.init(),
        LogFormat::Json => subscriber.json().flatten_event(true).init(),
    }
    // The default hook writes from the thread that panicked, and its message could quote a prompt.
    std::panic::set_hook(Box::new(|panic| {
        let place = panic.location().map(ToString::to_string);
        let cause = panic.payload().downcast_ref::<&'static str>();
        tracing::error!(place, cause, thread = std::thread::current().name(), "panic");
    }));
    Logging { dropped_lines, _writer: guard }
}
