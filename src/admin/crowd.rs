//! `/crowd`: whose requests this gateway had in a pool at some moment.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::query::InQuery;
use super::requests::{off_the_poller, recall};
use super::{Admin, Failure};
use crate::records::crowd;
use crate::records::line::{HeldUp, Line};

const SEARCH_TIMEOUT: Duration = Duration::from_secs(20);
/// After this long, what is in flight says nothing of what was.
const RECENT: SignedDuration = SignedDuration::from_mins(10);

pub async fn page(State(admin): State<Arc<Admin>>, InQuery(moment): InQuery<HeldUp>) -> Result<Response, Failure> {
    let is_recent = Timestamp::now().duration_since(moment.at) < RECENT;
    // Read first, so that a request that ends meanwhile is not missed.
    let in_flight = if is_recent { in_flight(&admin, &moment.pool) } else { BTreeMap::new() };
    let latest = recall(&admin, usize::MAX).await;
    let journal = admin.running.config().usage.path.clone();
    let deadline = Instant::now() + SEARCH_TIMEOUT;
    let search = move || {
        let latest = latest.iter().map(|record| Line::new(record, &admin.running.name));
        let mut crowd = crowd::find(&moment, latest, journal.as_slice(), Some(deadline))?;
        crowd.in_flight = in_flight;
        let mut reply = json!(crowd);
        reply["story"] = crowd.tell(&moment).into();
        Ok(Json(reply).into_response())
    };
    off_the_poller(true, search).await
}

/// A tenant's sequences are not counted by pool, so they all go to the pool that it last used.
fn in_flight(admin: &Admin, pool: &str) -> BTreeMap<String, u64> {
    let mut counts = BTreeMap::new();
    for tenant in admin.running.tenants.served() {
        let sequences = tenant.allowance.quota.in_flight();
        let is_in_pool = tenant.state.last_pool.load().as_deref().is_some_and(|last| **last == *pool);
        if is_in_pool && sequences > 0 {
            counts.insert(tenant.name.to_string(), sequences);
        }
    }
    counts
}
