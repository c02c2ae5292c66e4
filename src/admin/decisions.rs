//! `/decisions`: why recent requests went where they did, newest first. Shards explain only after it has been read.

use std::cmp::Reverse;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use scheduler::router::Considered;
use serde_json::{Value, json};
use shard::reporting::stats::Decision;

use super::query::InQuery;
use super::{Admin, Failure};
use crate::millis;

const MAX_DECISIONS: usize = 64;
/// The candidates listed for each decision unless more are asked for, so that the page does not grow with the fleet.
const USUAL_SHORTLIST: usize = 64;

#[derive(serde::Deserialize)]
pub struct Shortlist {
    /// How many candidates to list for each decision.
    best: Option<usize>,
}

pub async fn page(
    State(admin): State<Arc<Admin>>,
    InQuery(shortlist): InQuery<Shortlist>,
) -> Result<Json<Vec<Value>>, Failure> {
    for shard in &admin.running.gateway.shards {
        shard.explain();
    }
    let reports = admin.reports().await?;
    let mut decisions = Vec::from(super::total(&reports).decisions);
    decisions.sort_by_key(|decision| Reverse(decision.time));
    decisions.truncate(MAX_DECISIONS);
    Ok(Json(decisions.iter().map(|decision| describe(decision, shortlist.best)).collect()))
}

fn describe(decision: &Decision, best: Option<usize>) -> Value {
    let mut candidates: Vec<&Considered> = decision.candidates.iter().collect();
    if best.is_some() || candidates.len() > USUAL_SHORTLIST {
        candidates.sort_by(|a, b| b.chosen.cmp(&a.chosen).then(a.cost.total_cmp(&b.cost)));
        candidates.truncate(best.unwrap_or(USUAL_SHORTLIST));
    }
    json!({
        "time": humantime::format_rfc3339_millis(decision.time).to_string(),
        "request_id": decision.request_id,
        "tenant": decision.tenant,
        "pool": decision.pool,
        "prompt_tokens": decision.prompt_tokens,
        "queue_ms": millis(decision.queued),
        "considered": decision.candidates.len(),
        "candidates": candidates,
    })
}
