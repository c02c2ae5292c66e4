//! Answers the calls to `/v1/keys` that the shards pass on from managing keys.
//!
//! A key that is made here is its managing key's child. It draws on that key's limits beside its own, has no
//! higher tier, and works no longer than that key does, so making keys gains a caller nothing.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use jiff::Timestamp;
use serde_json::{Map, Value, json};
use shard::api::error::{ApiError, Code};
use shard::api::keys::{KeysAction, KeysCall};
use tokio::sync::Semaphore;

use super::Tenants;
use super::audit::Actor;
use super::changes::{Change, Rejection, invalid};
use super::key_changes::{ItsKeys, NewKey, addition, in_limits};
use super::lists::describe_keys_for_tenant;
use super::registry::Key;
use super::roster::Roster;
use super::secret::id_in;
use crate::config::Mistake;

/// With [`TURN_REST`], this holds a tenant to 80 calls a second, so that it cannot fill the poller core.
const TURNS_PER_TENANT: usize = 4;
const TURN_REST: Duration = Duration::from_millis(50);
const MAX_TURN_WAIT: Duration = Duration::from_secs(10);
/// A revoked key stays in the state for good, so this bounds how fast a tenant can make that grow.
const MAX_CHANGES_IN_A_DAY: usize = 500;

impl Tenants {
    pub(super) async fn keep_serving_managers(&self) {
        let mut calls = self.keys_calls.lock().await;
        let mut turns: HashMap<Arc<str>, Arc<Semaphore>> = HashMap::new();
        let answer = |call: KeysCall| {
            turns.retain(|_, turns| Arc::strong_count(turns) > 1);
            let own = turns.entry(Arc::clone(&call.tenant)).or_insert_with(|| Semaphore::new(TURNS_PER_TENANT).into());
            self.answer(call, Arc::clone(own))
        };
        calls.by_ref().for_each_concurrent(None, answer).await;
    }

    async fn answer(&self, call: KeysCall, turns: Arc<Semaphore>) {
        let KeysCall { tenant, key_id, address, action, mut reply } = call;
        let turn = tokio::select! {
            biased;
            () = reply.cancellation() => return,
            turn = tokio::time::timeout(MAX_TURN_WAIT, turns.acquire()) => turn,
        };
        let Ok(_turn) = turn else {
            let error = ApiError::new(Code::TooManyInFlight, "This tenant has too many calls to its keys under way.");
            let _ = reply.send(Err(error.with_retry_after(Duration::from_secs(1))));
            return;
        };
        let actor = Actor::key(&key_id, address);
        let outcome = match action {
            KeysAction::List => self.list_own_keys(&key_id),
            KeysAction::Make(body) => self.make_own_key(&actor, &tenant, &key_id, &body).await,
            KeysAction::Revoke(key) => self.revoke_own_key(&actor, &key_id, &id_in(&key)).await,
        };
        let _ = reply.send(outcome.map(|value| value.to_string().into()));
        tokio::time::sleep(TURN_REST).await;
    }

    fn list_own_keys(&self, manager_id: &str) -> Result<Value, ApiError> {
        let roster = &mut self.lock().roster;
        roster.note_uses();
        let keys = describe_keys_for_tenant(&manager(manager_id, roster)?.tenant, roster);
        Ok(json!({"object": "list", "data": keys}))
    }

    async fn make_own_key(
        &self,
        actor: &Actor,
        tenant: &str,
        manager_id: &str,
        body: &[u8],
    ) -> Result<Value, ApiError> {
        let new = NewKey::new(actor, tenant, None, &read_terms(body)?)?;
        let decide = |roster: &Roster| -> Result<Change, ApiError> {
            let manager = manager(manager_id, roster)?;
            let key = child_of(manager, new.key.clone(), roster)?;
            check_room(tenant, roster)?;
            Ok(addition(&key, roster)?)
        };
        let shared = self.grant(actor, decide).await?;
        Ok(self.announce_key(actor, new, shared))
    }

    async fn revoke_own_key(&self, actor: &Actor, manager_id: &str, id: &str) -> Result<Value, ApiError> {
        check_is_own(manager_id, id, &self.lock().roster)?;
        Ok(self.revoke_key(actor, id, ItsKeys::Revoke).await?)
    }
}

/// The key may have been changed or revoked since the shard let it in.
fn manager<'a>(id: &str, roster: &'a Roster) -> Result<&'a Key, ApiError> {
    let key = roster.registry.key(id).filter(|key| key.manage && key.revoked.is_none() && !key.has_expired());
    key.ok_or_else(|| ApiError::new(Code::PermissionDenied, "This key no longer manages."))
}

fn read_terms(body: &[u8]) -> Result<Value, ApiError> {
    if body.trim_ascii().is_empty() {
        return Ok(json!({}));
    }
    match serde_json::from_slice::<Map<_, _>>(body) {
        Ok(terms) => Ok(Value::Object(terms)),
        Err(error) => Err(ApiError::new(Code::InvalidJson, format!("The body is not a JSON object: {error}."))),
    }
}

/// What `asked` leaves out is copied, so that the key stays bounded if it is kept when its parent is revoked.
fn child_of(manager: &Key, asked: Key, roster: &Roster) -> Result<Key, Rejection> {
    let expires = asked.expires.or(manager.expires);
    if let Some(latest) = manager.expires
        && expires > Some(latest)
    {
        return Err(invalid("expires", &format!("it is after the managing key's own expiry, {latest}")));
    }
    let limits = asked.limits.or(manager.limits);
    if let Some(field) = limits.first_above(manager.limits) {
        return Err(in_limits(Mistake::new(field, format!("`{field}` is above the managing key's own"))));
    }
    let tier = tier_under(manager, asked.tier.clone(), roster)?;
    Ok(Key { expires, tier, limits, parent: Some(manager.key_id.clone()), ..asked })
}

/// Every new key is also checked against its tenant's tier.
fn tier_under(manager: &Key, asked: Option<String>, roster: &Roster) -> Result<Option<String>, Rejection> {
    let Some(ceiling) = roster.lowered_tier(manager) else { return Ok(asked) };
    let name = asked.unwrap_or_else(|| ceiling.name.to_string());
    if name != *ceiling.name && roster.file.tier(&name).rules.priority >= ceiling.rules.priority {
        return Err(invalid("tier", &format!("it must be the managing key's own, `{}`, or below that", ceiling.name)));
    }
    Ok(Some(name))
}

fn check_room(tenant: &str, roster: &Roster) -> Result<(), ApiError> {
    if let Some(served) = roster.served.get(tenant) {
        served.check_not_paused()?;
    }
    let max_keys = roster.file.config.limits.max_keys();
    if roster.registry.keys_of(tenant).count() >= max_keys {
        let message = format!("This tenant has its max_keys of {max_keys}. Revoke one first; expired keys count too.");
        return Err(ApiError::new(Code::TooManyKeys, message));
    }
    if roster.audit.changes_in_a_day(tenant, Timestamp::now()) >= MAX_CHANGES_IN_A_DAY {
        let message = format!("This tenant has made or revoked {MAX_CHANGES_IN_A_DAY} keys within 24 hours.");
        return Err(ApiError::new(Code::TooManyKeys, message));
    }
    Ok(())
}

/// Another tenant's key is answered like one that does not exist.
fn check_is_own(manager_id: &str, id: &str, roster: &Roster) -> Result<(), ApiError> {
    let tenant = &manager(manager_id, roster)?.tenant;
    if roster.registry.key(id).is_some_and(|key| key.tenant == *tenant) {
        return Ok(());
    }
    if roster.file_key_ids(tenant).any(|own| own == id) {
        let message = "That key is in the gateway's file, so only its operator can remove it.";
        return Err(ApiError::new(Code::PermissionDenied, message).with_param("key_id"));
    }
    Err(ApiError::new(Code::KeyNotFound, "This tenant has no such key.").with_param("key_id"))
}

impl From<Rejection> for ApiError {
    fn from(rejection: Rejection) -> Self {
        match rejection {
            Rejection::Invalid(mistake) | Rejection::Unknown(mistake) | Rejection::Conflict(mistake) => {
                Self::new(Code::InvalidField, mistake.message).with_param(&mistake.key)
            }
            // The cause names the operator's files, and is in the log.
            Rejection::Failed(error) => {
                tracing::warn!(error = format!("{error:#}"), "a tenant's change to its keys was not stored");
                Self::new(Code::KeysUnavailable, "The change cannot be stored right now.")
            }
        }
    }
}
