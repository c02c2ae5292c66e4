//! The admin routes that change something.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::{Admin, Failure, unavailable};
use crate::config::ReplicaUrl;
use crate::fleet::DrainError;
use crate::process;

/// What only the process's main loop can do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Reload,
    Upgrade,
}

pub struct Instruction {
    pub action: Action,
    /// A signal expects no reply.
    pub reply: Option<oneshot::Sender<anyhow::Result<String>>>,
}

#[derive(serde::Deserialize)]
pub struct ReplicaQuery {
    replica: ReplicaUrl,
}

type Reply = Result<Json<Value>, Failure>;

pub async fn reload(State(admin): State<Arc<Admin>>) -> Reply {
    instruct(&admin, Action::Reload).await
}

pub async fn upgrade(State(admin): State<Arc<Admin>>) -> Reply {
    instruct(&admin, Action::Upgrade).await
}

async fn instruct(admin: &Admin, action: Action) -> Reply {
    let (reply, outcome) = oneshot::channel();
    let busy = || unavailable("the gateway is stopping, or busy with other orders".to_owned());
    admin.orders.try_send(Instruction { action, reply: Some(reply) }).map_err(|_| busy())?;
    match outcome.await.map_err(|_| busy())? {
        Ok(report) => Ok(Json(json!({"report": report}))),
        Err(error) => Err((StatusCode::UNPROCESSABLE_ENTITY, format!("{error:#}\n"))),
    }
}

/// Asking again changes nothing, and tells how many sequences are left.
pub async fn drain(State(admin): State<Arc<Admin>>, Query(query): Query<ReplicaQuery>) -> Reply {
    set_drained(&admin, &query.replica, true).await
}

pub async fn restore(State(admin): State<Arc<Admin>>, Query(query): Query<ReplicaQuery>) -> Reply {
    set_drained(&admin, &query.replica, false).await
}

async fn set_drained(admin: &Admin, replica: &ReplicaUrl, is_drained: bool) -> Reply {
    if process::is_handing_over() {
        return Err(unavailable("an upgrade is under way; ask again when it is over".to_owned()));
    }
    let sequences = admin.running.fleet.set_drained(&replica.to_string(), is_drained).map_err(|error| match error {
        DrainError::Unknown => (StatusCode::NOT_FOUND, format!("there is no replica {replica}\n")),
        DrainError::HeldBy(set) => (StatusCode::CONFLICT, format!("{replica} stays drained until {set} is restored\n")),
    })?;
    let unsaved = |error| unavailable(format!("that is in force, but will not outlast a restart: {error:#}"));
    admin.running.save_drains().await.map_err(unsaved)?;
    let report = if is_drained {
        format!("{replica} is drained, with {sequences} sequences left")
    } else {
        format!("{replica} is restored")
    };
    // Whatever the process before an upgrade still has counts as one, so that nobody takes the replica for idle.
    let sequences = sequences + u64::from(process::has_predecessor());
    Ok(Json(json!({"report": report, "sequences": sequences})))
}
