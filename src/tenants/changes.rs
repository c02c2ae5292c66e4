//! How a change to keys or tenants is made. Each is checked whole, and is on disk, in the audit and in force before it
//! is acknowledged. Its reply says whether every other gateway has it too.

use jiff::Timestamp;
use serde_json::Value;

use super::Tenants;
use super::audit::{Actor, Event};
use super::database::Disk;
use super::entries::{EntryOrigin, StateEntry};
use super::roster::Roster;
use super::sharing::SharingOutcome;
use crate::config::{Mistake, suggest};

const MAX_TEXT_BYTES: usize = 200;

pub enum Rejection {
    Invalid(Mistake),
    Unknown(Mistake),
    Conflict(Mistake),
    Failed(anyhow::Error),
}

pub(super) struct Change {
    pub entries: Vec<StateEntry>,
    /// For the audit. There is none if all is as the caller wants it already.
    pub event: Option<Event>,
}

impl Tenants {
    /// Makes a change that may let someone in, and so is in force only once it is on disk.
    pub(super) async fn grant<E: From<Rejection>>(
        &self,
        actor: &Actor,
        decide: impl FnOnce(&Roster) -> Result<Change, E>,
    ) -> Result<SharingOutcome, E> {
        let disk = self.state_disk()?;
        let turn = self.changing.lock().await;
        self.read_disk(disk).await.map_err(Rejection::Failed)?;
        let change = decide(&self.lock().roster)?;
        let entries = self.with_record(change, actor);
        let to_write = entries.clone();
        disk.with(move |database| database.merge(&to_write, true)).await.map_err(Rejection::Failed)?;
        self.merge(entries, EntryOrigin::Disk);
        drop(turn);
        self.await_other_process().await;
        Ok(self.await_others().await)
    }

    /// Makes a change that shuts someone out, and so is in force, and goes to the others, whatever the disk does.
    pub(super) async fn withdraw<E: From<Rejection>>(
        &self,
        actor: &Actor,
        decide: impl FnOnce(&Roster) -> Result<Change, E>,
    ) -> Result<SharingOutcome, E> {
        let disk = self.state_disk()?;
        let change = decide(&self.lock().roster)?;
        self.merge(self.with_record(change, actor), EntryOrigin::Here);
        let (saved, mut shared) = tokio::join!(self.save(disk), self.await_others());
        if self.is_anyone_silent() {
            shared = SharingOutcome::Unconfirmed;
        }
        if let Err(error) = saved {
            let reach = if shared == SharingOutcome::Confirmed { "on every gateway" } else { "on this gateway" };
            let error = error.context(format!("that is in force {reach}, but is not on this one's disk"));
            tracing::error!("{error:#}");
            return Err(Rejection::Failed(error).into());
        }
        self.await_other_process().await;
        Ok(shared)
    }

    fn with_record(&self, Change { mut entries, event }: Change, actor: &Actor) -> Vec<StateEntry> {
        entries.extend(event.map(|event| event.entry(actor, &self.gateway_name, Timestamp::now())));
        entries
    }

    /// For an order that has been carried out or refused. A disk that fails gets the record later, and is reported by
    /// whoever keeps saving.
    pub async fn record_order(&self, actor: &Actor, event: Event) {
        tracing::info!(by = actor.name, action = event.action, details = %event.details, "an order was given");
        let Some(disk) = &self.disk else { return };
        self.merge(vec![event.entry(actor, &self.gateway_name, Timestamp::now())], EntryOrigin::Here);
        self.has_unsent.notify_one();
        let _ = self.save(disk).await;
    }

    pub fn list_audit(&self, tenant: Option<&str>, after: &str) -> Result<Value, Rejection> {
        self.state_disk()?;
        let roster = &self.lock().roster;
        Ok(roster.audit.page(tenant, after, &roster.entries))
    }

    fn state_disk(&self) -> Result<&Disk, Rejection> {
        let message = "this gateway keeps no state; set `state` in [server], and restart or upgrade it";
        self.disk.as_ref().ok_or_else(|| Rejection::Conflict(Mistake::new("state", message)))
    }
}

pub(super) fn no_such_tenant(name: &str, field: &str, roster: &Roster) -> Rejection {
    let mut hint = suggest(name, roster.served.keys().map(String::as_str));
    if hint.is_empty() {
        hint = "; `expediter tenant set NAME` makes one".to_owned();
    }
    Rejection::Unknown(Mistake::new(field, format!("there is no tenant {name:.200?}{hint}")))
}

pub(super) fn in_the_file(field: &str, tenant: &str) -> Rejection {
    Rejection::Conflict(Mistake::new(
        field,
        format!("that is in [tenants.{tenant}] of the gateway's file; change it there, and reload"),
    ))
}

pub(super) fn invalid(field: &str, cause: &str) -> Rejection {
    Rejection::Invalid(Mistake::new(field, format!("`{field}`: {cause}")))
}

pub(super) fn check_text(field: &str, text: &str) -> Result<(), Rejection> {
    if text.len() > MAX_TEXT_BYTES || text.chars().any(char::is_control) {
        return Err(invalid(field, "it may have up to 200 bytes, and no control characters"));
    }
    Ok(())
}
