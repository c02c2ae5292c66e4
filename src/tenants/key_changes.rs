//! Making, changing and revoking a key.

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use shard::table::keys::key_id;
use shard::wire::digest::sha256;

use super::audit::{Actor, Event};
use super::changes::{Change, Rejection, check_text, in_the_file, invalid, no_such_tenant};
use super::entries::StateEntry;
use super::lists::describe_key;
use super::registry::{Key, Subject};
use super::roster::Roster;
use super::sharing::SharingOutcome;
use super::{Tenants, secret};
use crate::config::{AllowanceConfig, Digest, Mistake, from_json};

/// What can be changed of a key, as a caller writes it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct KeyTerms {
    label: Option<String>,
    expires: Option<String>,
    tier: Option<String>,
    #[serde(default)]
    limits: AllowanceConfig,
    #[serde(default)]
    manage: bool,
}

/// What an operator says of a new key, beside its terms.
#[derive(Deserialize)]
struct KeyIdentity {
    tenant: String,
    /// The digest of a key that the caller has made, or has from elsewhere.
    key_sha256: Option<Digest>,
}

/// What becomes of the keys that a managing key has made, when it is revoked.
#[derive(Clone, Copy, PartialEq)]
pub enum ItsKeys {
    /// Whoever had the key may have made them.
    Revoke,
    Keep,
}

pub(super) struct NewKey {
    pub key: Key,
    /// Absent if only the digest is known.
    pub secret: Option<String>,
}

impl NewKey {
    pub fn new(actor: &Actor, tenant: &str, digest: Option<Digest>, terms: &Value) -> Result<Self, Rejection> {
        let mut secret = None;
        let digest = match digest {
            Some(digest) => digest,
            None => {
                let made = secret.insert(secret::new_key().map_err(Rejection::Failed)?);
                Digest(sha256(made.as_bytes()))
            }
        };
        let key = Key { created_by: Some(actor.name.clone()), ..Key::new(digest, tenant) };
        Ok(Self { key: with_terms(key, terms)?, secret })
    }
}

impl Tenants {
    pub async fn add_key(&self, actor: &Actor, request: &Value) -> Result<Value, Rejection> {
        let KeyIdentity { tenant, key_sha256 } = from_json(request).map_err(Rejection::Invalid)?;
        let mut terms = request.clone();
        if let Some(fields) = terms.as_object_mut() {
            fields.retain(|field, _| field != "tenant" && field != "key_sha256");
        }
        let new = NewKey::new(actor, &tenant, key_sha256, &terms)?;
        let shared = self.grant(actor, |roster| addition(&new.key, roster)).await?;
        Ok(self.announce_key(actor, new, shared))
    }

    /// Logs a key that has been added, and gives the reply.
    pub(super) fn announce_key(&self, actor: &Actor, NewKey { key, secret }: NewKey, shared: SharingOutcome) -> Value {
        tracing::info!(by = actor.name, key_id = key.key_id, tenant = key.tenant, label = key.label, "a key was added");
        let mut reply = self.describe_stored(&key.key_id, shared);
        if let Some(secret) = secret {
            reply["key"] = secret.into();
        }
        reply
    }

    /// `patch` is a JSON merge patch of the key's terms.
    pub async fn set_key(&self, actor: &Actor, id: &str, patch: &Value) -> Result<Value, Rejection> {
        let shared = self.grant(actor, |roster| amendment(id, patch, roster)).await?;
        tracing::info!(by = actor.name, key_id = id, "a key was changed");
        Ok(self.describe_stored(id, shared))
    }

    fn describe_stored(&self, id: &str, shared: SharingOutcome) -> Value {
        let roster = &self.lock().roster;
        let mut reply = roster.registry.key(id).map(|key| describe_key(key, roster)).unwrap_or_default();
        reply["shared"] = shared.to_json();
        reply
    }

    pub async fn revoke_key(&self, actor: &Actor, id: &str, its_keys: ItsKeys) -> Result<Value, Rejection> {
        let mut reply = json!({"key_id": id, "state": "revoked"});
        let decide = |roster: &Roster| {
            let key = key_to_revoke(id, roster)?;
            let mut entries = Vec::new();
            let mut ids = Vec::new();
            for made in roster.registry.keys_made_by(id) {
                ids.push(made.key_id.as_str());
                entries.push(match its_keys {
                    ItsKeys::Revoke => made.revocation(),
                    ItsKeys::Keep => next_entry(&Key { parent: None, ..made.clone() }, roster),
                });
            }
            entries.push(key.revocation());
            let field = if its_keys == ItsKeys::Keep { "kept_keys" } else { "revoked_keys" };
            reply[field] = json!(ids);
            let is_news = key.revoked.is_none() || !ids.is_empty();
            let details = if ids.is_empty() { json!({}) } else { json!({field: ids}) };
            Ok::<_, Rejection>(Change { entries, event: is_news.then(|| event("key.revoke", &key, details)) })
        };
        let shared = self.withdraw(actor, decide).await?;
        tracing::info!(by = actor.name, key_id = id, "a key was revoked");
        reply["shared"] = shared.to_json();
        Ok(reply)
    }
}

fn with_terms(key: Key, terms: &Value) -> Result<Key, Rejection> {
    let KeyTerms { label, expires, tier, limits, manage } = from_json(terms).map_err(Rejection::Invalid)?;
    if let Some(label) = &label {
        check_text("label", label)?;
    }
    let expires = expires.as_deref().map(read_expiry).transpose()?;
    Ok(Key { label, expires, tier, limits, manage, ..key })
}

/// Those that are set.
fn terms_of(key: &Key) -> Value {
    let Key { label, expires, tier, limits, manage, .. } = key;
    let limits = (*limits != AllowanceConfig::default()).then_some(limits);
    let manage = manage.then_some(true);
    let all = json!({"label": label, "expires": expires, "tier": tier, "limits": limits, "manage": manage});
    let mut terms = json!({});
    json_patch::merge(&mut terms, &all);
    terms
}

fn event(action: &'static str, key: &Key, details: Value) -> Event {
    Event { action, tenant: Some(key.tenant.clone()), key_id: Some(key.key_id.clone()), details }
}

fn next_entry(key: &Key, roster: &Roster) -> StateEntry {
    key.entry(roster.entries.next_stamp(&Subject::Key(&key.key_id).name()))
}

/// A key that is added again on the same terms only gets the new expiry, so that one key can be given to several gateways.
pub(super) fn addition(key: &Key, roster: &Roster) -> Result<Change, Rejection> {
    let Roster { file, registry, .. } = roster;
    check_key(key, key.tier.as_ref(), roster)?;
    let is_an_admins = file.config.admins.values().any(|admin| admin.key_sha256.contains(&key.key_sha256));
    if is_an_admins || registry.is_damaged(Subject::Key(&key.key_id)) {
        return Err(key_is_taken());
    }
    let is_in_file = file.owners.contains_key(&key.key_sha256.0);
    let stored = match registry.key(&key.key_id) {
        None if !is_in_file => key.clone(),
        Some(known) if have_same_terms(known, key) => Key { expires: key.expires, ..known.clone() },
        _ => return Err(key_is_taken()),
    };
    let event = event("key.add", &stored, terms_of(&stored));
    Ok(Change { entries: vec![next_entry(&stored, roster)], event: Some(event) })
}

fn have_same_terms(one: &Key, other: &Key) -> bool {
    one.key_sha256 == other.key_sha256
        && one.tenant == other.tenant
        && one.label == other.label
        && one.tier == other.tier
        && one.limits == other.limits
        && one.manage == other.manage
        && one.expires.is_some() == other.expires.is_some()
        && one.revoked.is_some() == other.revoked.is_some()
}

fn amendment(id: &str, patch: &Value, roster: &Roster) -> Result<Change, Rejection> {
    if roster.registry.is_damaged(Subject::Key(id)) {
        return Err(Rejection::Conflict(Mistake::new("key_id", "that key's entry is damaged; it can only be revoked")));
    }
    let known = roster.registry.key(id).ok_or_else(|| not_in_the_state(id, roster))?;
    if known.revoked.is_some() {
        return Err(Rejection::Conflict(Mistake::new("key_id", "that key has been revoked, which is final")));
    }
    // The expiry is read only if it is new, since the old one may have passed.
    let mut terms = terms_of(&Key { expires: None, ..known.clone() });
    json_patch::merge(&mut terms, patch);
    let mut key = with_terms(known.clone(), &terms)?;
    if patch.get("expires").is_none() {
        key.expires = known.expires;
    }
    // Likewise, the tenant's tier may since have dropped below the old one.
    let new_tier = key.tier.as_ref().filter(|_| patch.get("tier").is_some());
    check_key(&key, new_tier, roster)?;
    let (from, to) = (terms_of(known), terms_of(&key));
    let event = (from != to).then(|| event("key.set", &key, json!({"from": from, "to": to})));
    Ok(Change { entries: vec![next_entry(&key, roster)], event })
}

fn check_key(key: &Key, new_tier: Option<&String>, roster: &Roster) -> Result<(), Rejection> {
    let settings = match roster.file.settings(&key.tenant, &roster.registry) {
        Some(Ok(settings)) => settings,
        Some(Err(mistake)) => return Err(invalid("tenant", &format!("it is shut out: {mistake}"))),
        None => return Err(no_such_tenant(&key.tenant, "tenant", roster)),
    };
    if key.manage && key.parent.is_some() {
        return Err(invalid("manage", "a key that another key has made cannot manage"));
    }
    if let Some(tier) = new_tier {
        roster.file.config.check_key_tier(tier, &settings).map_err(Rejection::Invalid)?;
    }
    roster.file.config.check_limits(&key.tenant, &settings, key.limits).map_err(in_limits)
}

pub(super) fn in_limits(mistake: Mistake) -> Rejection {
    Rejection::Invalid(Mistake { key: format!("limits.{}", mistake.key), ..mistake })
}

fn key_to_revoke(id: &str, roster: &Roster) -> Result<Key, Rejection> {
    if let Some(key) = roster.registry.key(id) {
        return Ok(key.clone());
    }
    // Of a damaged key, only the id is left.
    if roster.registry.is_damaged(Subject::Key(id))
        && let Ok(padded_id) = format!("{id:0<64}").parse()
    {
        return Ok(Key::new(padded_id, ""));
    }
    Err(not_in_the_state(id, roster))
}

fn not_in_the_state(id: &str, roster: &Roster) -> Rejection {
    match roster.file.owners.iter().find(|(digest, _)| key_id(digest) == id) {
        Some((_, owner)) => in_the_file("key_id", owner),
        None => Rejection::Unknown(Mistake::new("key_id", "there is no such key; `expediter key list` shows the ids")),
    }
}

fn key_is_taken() -> Rejection {
    Rejection::Conflict(Mistake::new("key_sha256", "that key is in use already on other terms, or has been revoked"))
}

fn read_expiry(text: &str) -> Result<Timestamp, Rejection> {
    let length = humantime::parse_duration(text.trim()).ok();
    let from_now = length.and_then(|length| Timestamp::now().checked_add(length).ok());
    let Some(time) = from_now.or_else(|| crate::records::instant(text).ok()) else {
        let cause = "write a length such as 90d, or a UTC date or time such as 2027-01-31 or 2027-01-31T12:00";
        return Err(invalid("expires", cause));
    };
    if time <= Timestamp::now() {
        return Err(invalid("expires", "that time has passed"));
    }
    Ok(time)
}
