//! `/requests`: the latest requests, or those that a filter asks for, each with its story.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::{Query, State};
use futures_util::future::join_all;
use serde_json::Value;
use shard::reporting::record::Record;
use tokio::sync::Semaphore;

use super::{Admin, Failure, REPORT_TIMEOUT, unavailable};
use crate::records::find::{self, Filter};
use crate::records::{line, story};

const SEARCH_TIMEOUT: Duration = Duration::from_secs(60);

/// Searches share the poller's core, so they take turns.
static SEARCHES: Semaphore = Semaphore::const_new(1);

pub async fn page(State(admin): State<Arc<Admin>>, Query(filter): Query<Filter>) -> Result<Json<Vec<Value>>, Failure> {
    let is_search = filter.id.is_some() || filter.tenant.is_some() || filter.from.is_some() || filter.to.is_some();
    let count = if is_search { usize::MAX } else { filter.limit() };
    let recall =
        admin.running.gateway.shards.iter().map(|shard| tokio::time::timeout(REPORT_TIMEOUT, shard.recall(count)));
    let latest = Vec::from_iter(join_all(recall).await.into_iter().flatten().flatten().flatten());
    let journal = admin.running.config().usage.path.clone().filter(|_| is_search);
    let deadline = Instant::now() + SEARCH_TIMEOUT;
    let turn = if is_search { SEARCHES.acquire().await.ok() } else { None };
    let search = move || {
        let _turn = turn;
        let as_json = |record: &Arc<Record>| {
            let mut text = Vec::new();
            line::append(record, &admin.running.name, &mut text);
            serde_json::from_slice(&text).ok()
        };
        let mut records = Vec::from_iter(latest.iter().filter_map(as_json).filter(|record| filter.matches(record)));
        if let Some(journal) = journal.filter(|_| !filter.is_answered_by(&records)) {
            records.extend(find::search(&[journal], &filter, Some(deadline))?);
        }
        filter.keep_best(&mut records);
        records.iter_mut().for_each(|record| record["story"] = story::tell(record).into());
        anyhow::Ok(records)
    };
    let found = tokio::task::spawn_blocking(search).await.unwrap_or_else(|error| Err(error.into()));
    found.map(Json).map_err(|error| unavailable(format!("{error:#}")))
}
