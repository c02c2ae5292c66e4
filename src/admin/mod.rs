//! The admin port, served from the poller core.

mod access;
mod control;
mod crowd;
mod decisions;
mod exposition;
mod listener;
mod metrics;
mod operator;
mod page;
mod query;
mod recent;
mod registry;
mod requests;
mod status;
mod summary;
mod targets;
mod window;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use futures_util::future::join_all;
use shard::reporting::stats::Stats;
use shard::settings::Driver;
use tracing_appender::non_blocking::ErrorCounter;

pub use self::access::ORDER_HEADER;
pub use self::control::{Action, Instruction};
use self::recent::Recent;
use crate::process::Task;
use crate::table::Running;

/// A shard that takes longer than this to send its counts is stuck.
const REPORT_TIMEOUT: Duration = Duration::from_secs(5);
/// A burst of connections can fill a sound shard's inbox for a moment.
const FULL_INBOX_PAUSE: Duration = Duration::from_millis(10);

type Failure = (StatusCode, String);

pub struct Admin {
    pub running: Arc<Running>,
    /// What each shard really runs on.
    pub drivers: Vec<Driver>,
    pub orders: tokio::sync::mpsc::Sender<Instruction>,
    pub dropped_log_lines: ErrorCounter,
    pub recent: Recent,
}

impl Admin {
    pub fn serve(self, listener: std::net::TcpListener) -> std::io::Result<Task> {
        listener.set_nonblocking(true)?;
        let listener = tokio::net::TcpListener::from_std(listener)?;
        let admin = Arc::new(self);
        let routes = page::routes()
            .merge(registry::routes())
            .route("/requests", get(requests::page))
            .route("/crowd", get(crowd::page))
            .route("/status", get(status::page))
            .route("/decisions", get(decisions::page))
            .route("/history", get(recent::history))
            .route("/metrics", get(metrics::page))
            .route("/reload", post(control::reload))
            .route("/upgrade", post(control::upgrade))
            .route("/drain", post(control::drain))
            .route("/restore", post(control::restore))
            .layer(axum::middleware::from_fn_with_state(Arc::clone(&admin), access::guard))
            .route("/healthz", get(healthz))
            .route("/readyz", get(readyz))
            .with_state(Arc::clone(&admin));
        Ok(Task::spawn(async move {
            tokio::select! {
                () = listener::serve(listener, routes, &admin.running) => {}
                () = recent::keep_up(&admin) => {}
            }
        }))
    }

    /// Each shard's counts, in the order of the shards.
    async fn reports(&self) -> Result<Vec<Stats>, Failure> {
        let reports = self.running.gateway.shards.iter().map(async |shard| {
            let ask = async {
                loop {
                    match shard.report().await {
                        Ok(report) => return report,
                        Err(_) => tokio::time::sleep(FULL_INBOX_PAUSE).await,
                    }
                }
            };
            match tokio::time::timeout(REPORT_TIMEOUT, ask).await {
                Ok(report) => Ok(report),
                Err(_) => Err(unavailable(format!("the shard on CPU {} does not answer", shard.settings.cpu))),
            }
        });
        join_all(reports).await.into_iter().collect()
    }
}

fn unavailable(cause: String) -> Failure {
    (StatusCode::SERVICE_UNAVAILABLE, cause + "\n")
}

fn total(reports: &[Stats]) -> Stats {
    let mut total = Stats::default();
    for report in reports {
        total.add(report);
    }
    total
}

/// Anyone may ask, so this costs the shards nothing.
async fn healthz(State(admin): State<Arc<Admin>>) -> Result<&'static str, Failure> {
    match admin.recent.failure.load().as_deref() {
        Some(failure) => Err(failure.clone()),
        None => Ok("ok\n"),
    }
}

async fn readyz(State(admin): State<Arc<Admin>>) -> Result<&'static str, Failure> {
    match admin.running.gateway.unready() {
        Some(cause) => Err(unavailable(cause)),
        None => Ok("ready\n"),
    }
}
