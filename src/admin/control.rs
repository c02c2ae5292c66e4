//! The admin routes that change something.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::query::InQuery;
use super::{Admin, unavailable};
use crate::config::{Mistake, ReplicaUrl};
use crate::fleet::DrainError;
use crate::process;
use crate::tenants::changes::Rejection;
use crate::tenants::{Actor, Event};

/// What only the process's main loop can do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Reload,
    Upgrade,
}

impl Action {
    /// The cause of a refusal is left to the log, since it may quote the file.
    pub fn event(self, outcome: &anyhow::Result<String>) -> Event {
        let details = match outcome {
            Ok(report) => json!({"report": report.lines().next()}),
            Err(_) => json!({"refused": true}),
        };
        match self {
            Self::Reload => Event::order("reload", details),
            Self::Upgrade => Event::order("upgrade", details),
        }
    }
}

pub struct Instruction {
    pub action: Action,
    pub actor: Actor,
    /// A signal expects no reply.
    pub reply: Option<oneshot::Sender<anyhow::Result<String>>>,
}

#[derive(serde::Deserialize)]
pub struct ReplicaQuery {
    replica: ReplicaUrl,
}

type Reply = axum::response::Result<Json<Value>>;

pub async fn reload(State(admin): State<Arc<Admin>>, Extension(actor): Extension<Actor>) -> Reply {
    instruct(&admin, actor, Action::Reload).await
}

pub async fn upgrade(State(admin): State<Arc<Admin>>, Extension(actor): Extension<Actor>) -> Reply {
    instruct(&admin, actor, Action::Upgrade).await
}

async fn instruct(admin: &Admin, actor: Actor, action: Action) -> Reply {
    let (reply, outcome) = oneshot::channel();
    let busy = || unavailable("the gateway is stopping, or busy with other orders".to_owned());
    admin.orders.try_send(Instruction { action, actor, reply: Some(reply) }).map_err(|_| busy())?;
    match outcome.await.map_err(|_| busy())? {
        Ok(report) => Ok(Json(json!({"report": report}))),
        Err(error) => Err((StatusCode::UNPROCESSABLE_ENTITY, format!("{error:#}\n")).into()),
    }
}

/// Asking again changes nothing, and tells how many sequences are left.
pub async fn drain(
    State(admin): State<Arc<Admin>>,
    Extension(actor): Extension<Actor>,
    InQuery(query): InQuery<ReplicaQuery>,
) -> Reply {
    set_drained(&admin, &actor, &query.replica, true).await
}

pub async fn restore(
    State(admin): State<Arc<Admin>>,
    Extension(actor): Extension<Actor>,
    InQuery(query): InQuery<ReplicaQuery>,
) -> Reply {
    set_drained(&admin, &actor, &query.replica, false).await
}

async fn set_drained(admin: &Admin, actor: &Actor, replica: &ReplicaUrl, is_drained: bool) -> Reply {
    if process::is_handing_over() {
        return Err(unavailable("an upgrade is under way; ask again when it is over".to_owned()).into());
    }
    let mistake = |message: String| Mistake::new("replica", message);
    let drained_before = admin.running.fleet.drained();
    let sequences = admin.running.fleet.set_drained(&replica.to_string(), is_drained).map_err(|error| match error {
        DrainError::Unknown => Rejection::Unknown(mistake(format!("there is no replica {replica}"))),
        DrainError::HeldBy(set) => {
            Rejection::Conflict(mistake(format!("{replica} stays drained until {set} is restored")))
        }
    })?;
    // `drain --wait` repeats its order five times a second.
    if admin.running.fleet.drained() != drained_before {
        let action = if is_drained { "drain" } else { "restore" };
        admin.running.tenants.record_order(actor, Event::order(action, json!({"replica": replica}))).await;
    }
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
