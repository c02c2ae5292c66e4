//! `/requests`: the latest requests, or those that a filter asks for, each with its story.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use futures_util::future::join_all;
use shard::reporting::record::Record;
use tokio::sync::Semaphore;

use super::query::InQuery;
use super::{Admin, Failure, REPORT_TIMEOUT, unavailable};
use crate::records::find::{self, Filter};
use crate::records::line::Line;
use crate::records::story;

const SEARCH_TIMEOUT: Duration = Duration::from_secs(60);

/// Searches share the poller's core, so they take turns.
static SEARCHES: Semaphore = Semaphore::const_new(1);

pub async fn page(State(admin): State<Arc<Admin>>, InQuery(filter): InQuery<Filter>) -> Result<Response, Failure> {
    let is_search = filter.is_search();
    let count = if is_search { usize::MAX } else { filter.limit() };
    let latest = recall(&admin, count).await;
    let journal = if is_search { admin.running.config().usage.path.clone() } else { None };
    let deadline = Instant::now() + SEARCH_TIMEOUT;
    let search = move || answer(&filter, &latest, &admin.running.name, journal, deadline);
    off_the_poller(is_search, search).await
}

/// Runs `work` on another thread. If it `is_search`, it first waits for its turn.
pub(super) async fn off_the_poller(
    is_search: bool,
    work: impl FnOnce() -> anyhow::Result<Response> + Send + 'static,
) -> Result<Response, Failure> {
    let turn = if is_search { SEARCHES.acquire().await.ok() } else { None };
    let task = tokio::task::spawn_blocking(move || {
        // The search keeps its turn, even if its client has left.
        let _turn = turn;
        work()
    });
    match task.await {
        Ok(Ok(response)) => Ok(response),
        Ok(Err(error)) => Err(unavailable(format!("{error:#}"))),
        Err(error) => Err(unavailable(error.to_string())),
    }
}

/// The latest records of each shard that answers.
pub(super) async fn recall(admin: &Admin, count: usize) -> Vec<Arc<Record>> {
    let shards = admin.running.gateway.shards.iter();
    let replies = join_all(shards.map(|shard| tokio::time::timeout(REPORT_TIMEOUT, shard.recall(count)))).await;
    let mut latest = Vec::new();
    for reply in replies {
        if let Ok(Ok(records)) = reply {
            latest.extend(records);
        }
    }
    latest
}

fn answer(
    filter: &Filter,
    latest: &[Arc<Record>],
    gateway: &str,
    journal: Option<PathBuf>,
    deadline: Instant,
) -> anyhow::Result<Response> {
    let mut lines: Vec<_> =
        latest.iter().map(|record| Line::new(record, gateway)).filter(|line| filter.matches(line)).collect();
    if let Some(journal) = journal
        && !filter.is_answered_by(&lines)
    {
        lines.append(&mut find::search(&[journal], filter, Some(deadline))?);
    }
    filter.keep_best(&mut lines);
    for line in &mut lines {
        line.story = Some(story::tell(line));
        line.held_up = story::held_up(line);
    }
    Ok(Json(lines).into_response())
}
