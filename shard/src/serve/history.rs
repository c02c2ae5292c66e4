//! Hands a call to `/v1/usage` that has a query to the poller, and waits for its answer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_channel::oneshot;

use super::connection::Connection;
use crate::api::error::{ApiError, Code};
use crate::api::history::HistoryCall;
use crate::relay::Stop;
use crate::table::tenant::Caller;

/// The turn and the totalling each have a shorter limit, so only a stalled disk can reach this.
const MAX_WAIT: Duration = Duration::from_secs(120);

pub async fn ask(connection: &mut Connection<'_>, caller: &Caller, query: String) -> Result<Bytes, Stop> {
    caller.check_manages()?;
    let (reply, answer) = oneshot::channel();
    let call = HistoryCall { tenant: Arc::clone(&caller.tenant.name), query, reply };
    let desk = connection.shard.gateway.history_desk.get().ok_or_else(unanswered)?;
    desk.unbounded_send(call).map_err(|_| unanswered())?;
    match connection.attend(Instant::now() + MAX_WAIT, answer).await? {
        Some(Ok(answer)) => Ok(answer?),
        _ => Err(unanswered().into()),
    }
}

fn unanswered() -> ApiError {
    ApiError::new(Code::JournalUnavailable, "Past usage cannot be read right now.")
}
