//! The changes to keys and tenants that the admin port offers. Each is checked whole, and is on disk and in force
//! before it is acknowledged. Its reply says whether every other gateway has it too.

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use shard::table::keys::key_id;
use shard::wire::digest::sha256;

use super::database::Disk;
use super::entries::{EntryOrigin, StateEntry};
use super::lists::describe_key;
use super::registry::{Key, Subject};
use super::roster::Roster;
use super::sharing::SharingOutcome;
use super::{Tenants, secret};
use crate::config::{AllowanceConfig, Digest, Mistake, TenantConfig, from_json, suggest};

const MAX_TEXT_BYTES: usize = 200;

pub enum Rejection {
    Invalid(Mistake),
    Unknown(Mistake),
    Conflict(Mistake),
    Failed(anyhow::Error),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NewKey {
    tenant: String,
    label: Option<String>,
    expires: Option<String>,
    tier: Option<String>,
    /// The digest of a key that the caller has made, or has from elsewhere.
    key_sha256: Option<Digest>,
    #[serde(default)]
    limits: AllowanceConfig,
}

impl Tenants {
    pub async fn add_key(&self, request: &Value) -> Result<Value, Rejection> {
        let NewKey { tenant, label, expires, tier, key_sha256, limits } =
            from_json(request).map_err(Rejection::Invalid)?;
        if let Some(label) = &label {
            check_text("label", label)?;
        }
        let expires = expires.as_deref().map(read_expiry).transpose()?;
        let mut new_secret = None;
        let key_sha256 = match key_sha256 {
            Some(digest) => digest,
            None => {
                let secret = secret::new_key().map_err(Rejection::Failed)?;
                let digest = Digest(sha256(secret.as_bytes()));
                new_secret = Some(secret);
                digest
            }
        };
        let key_id = key_id(&key_sha256.0);
        let key =
            Key { key_id, key_sha256, tenant, label, created: Timestamp::now(), expires, revoked: None, tier, limits };
        let shared = self.grant(|roster| Ok(vec![key_entry(&key, roster)?])).await?;
        tracing::info!(key_id = key.key_id, tenant = key.tenant, label = key.label, "a key was added");

        let roster = &self.lock().roster;
        let stored = roster.registry.key(&key.key_id).unwrap_or(&key);
        let mut reply = describe_key(stored, roster);
        reply["shared"] = shared.to_json();
        if let Some(secret) = new_secret {
            reply["key"] = secret.into();
        }
        Ok(reply)
    }

    pub async fn revoke_key(&self, id: &str) -> Result<Value, Rejection> {
        let disk = self.disk_for_change()?;
        let entry = revocation(id, &self.lock().roster)?;
        let shared = self.withdraw(vec![entry], disk).await?;
        tracing::info!(key_id = id, "a key was revoked");
        Ok(json!({"key_id": id, "state": "revoked", "shared": shared.to_json()}))
    }

    /// `table` is a JSON merge patch, unless it `replaces` what there is.
    pub async fn set_tenant(&self, name: &str, table: &Value, replaces: bool) -> Result<Value, Rejection> {
        check_text("name", name)?;
        if name.is_empty() || name.trim() != name {
            return Err(invalid("name", "it must not be empty, or have spaces round it"));
        }
        let mut settings = json!({});
        let decide = |roster: &Roster| {
            if !replaces && let Some(known) = roster.registry.tenant(name) {
                settings.clone_from(known);
            }
            json_patch::merge(&mut settings, table);
            check_tenant(name, &settings, roster)?;
            let mut entries = Vec::new();
            // Another gateway may have added a key while this name was being removed.
            if roster.registry.was_removed(name) {
                entries = revocations_of_keys(name, roster);
            }
            entries.push(tenant_entry(name, &settings, roster));
            Ok(entries)
        };
        let shared = self.grant(decide).await?;
        tracing::info!(tenant = name, %settings, "a tenant was set");
        Ok(json!({"name": name, "settings": settings, "shared": shared.to_json()}))
    }

    /// The tenant's keys are revoked, so that a later tenant of that name does not bring them back.
    pub async fn remove_tenant(&self, name: &str) -> Result<Value, Rejection> {
        let disk = self.disk_for_change()?;
        let entries = removal(name, &self.lock().roster)?;
        // One entry is the tenant's own.
        let revoked_keys = entries.len() - 1;
        let shared = self.withdraw(entries, disk).await?;
        tracing::info!(tenant = name, revoked_keys, "a tenant was removed");
        Ok(json!({"name": name, "revoked_keys": revoked_keys, "shared": shared.to_json()}))
    }

    /// Makes a change that may let someone in, and so is in force only once it is on disk.
    async fn grant(
        &self,
        decide: impl FnOnce(&Roster) -> Result<Vec<StateEntry>, Rejection>,
    ) -> Result<SharingOutcome, Rejection> {
        let disk = self.disk_for_change()?;
        let turn = self.changing.lock().await;
        self.read_disk(disk).await.map_err(Rejection::Failed)?;
        let entries = decide(&self.lock().roster)?;
        let to_write = entries.clone();
        disk.with(move |database| database.merge(&to_write, true)).await.map_err(Rejection::Failed)?;
        self.merge(entries, EntryOrigin::Disk);
        drop(turn);
        Ok(self.await_others().await)
    }

    /// Makes a change that shuts someone out, and so is in force, and goes to the others, whatever the disk does.
    async fn withdraw(&self, entries: Vec<StateEntry>, disk: &Disk) -> Result<SharingOutcome, Rejection> {
        self.merge(entries, EntryOrigin::Here);
        let (saved, mut shared) = tokio::join!(self.save(disk), self.await_others());
        if self.is_anyone_silent() {
            shared = SharingOutcome::Unconfirmed;
        }
        if let Err(error) = saved {
            let reach = if shared == SharingOutcome::Confirmed { "on every gateway" } else { "on this gateway" };
            let error = error.context(format!("that is in force {reach}, but is not on this one's disk"));
            tracing::error!("{error:#}");
            return Err(Rejection::Failed(error));
        }
        Ok(shared)
    }

    fn disk_for_change(&self) -> Result<&Disk, Rejection> {
        let message = "this gateway keeps no state; set `state` in [server], and restart or upgrade it";
        self.disk.as_ref().ok_or_else(|| Rejection::Conflict(Mistake::new("state", message)))
    }
}

/// A key that is added again on the same terms only gets the new expiry, so that one key can be given to several gateways.
fn key_entry(key: &Key, roster: &Roster) -> Result<StateEntry, Rejection> {
    let Roster { file, registry, entries, .. } = roster;
    let settings = match file.settings(&key.tenant, registry) {
        Some(Ok(settings)) => settings,
        Some(Err(mistake)) => return Err(invalid("tenant", &format!("it is shut out: {mistake}"))),
        None => return Err(no_such_tenant(&key.tenant, "tenant", roster)),
    };
    if let Err(mistake) = file.config.check_limits(&key.tenant, &settings, key.limits) {
        return Err(Rejection::Invalid(Mistake { key: format!("limits.{}", mistake.key), ..mistake }));
    }
    if let Some(tier) = &key.tier {
        file.config.check_key_tier(tier, &settings).map_err(Rejection::Invalid)?;
    }
    let subject = Subject::Key(&key.key_id);
    if registry.is_damaged(subject) {
        return Err(key_is_taken());
    }
    let stamp = entries.next_stamp(&subject.name());
    let is_in_file = file.owners.contains_key(&key.key_sha256.0);
    match registry.key(&key.key_id) {
        None if !is_in_file => Ok(key.entry(stamp)),
        Some(known) if have_same_terms(known, key) => {
            let renewed = Key { expires: key.expires, ..known.clone() };
            Ok(renewed.entry(stamp))
        }
        _ => Err(key_is_taken()),
    }
}

fn have_same_terms(one: &Key, other: &Key) -> bool {
    one.key_sha256 == other.key_sha256
        && one.tenant == other.tenant
        && one.label == other.label
        && one.tier == other.tier
        && one.limits == other.limits
        && one.expires.is_some() == other.expires.is_some()
        && one.revoked.is_some() == other.revoked.is_some()
}

fn revocation(id: &str, roster: &Roster) -> Result<StateEntry, Rejection> {
    if let Some(key) = roster.registry.key(id) {
        return Ok(key.revocation());
    }
    if let Some((_, owner)) = roster.file.owners.iter().find(|(digest, _)| key_id(digest) == id) {
        return Err(in_the_file("key_id", owner));
    }
    if !roster.registry.is_damaged(Subject::Key(id)) {
        return Err(no_such_key());
    }
    // Of a damaged key, only the id is left.
    let Ok(padded_id) = format!("{id:0<64}").parse() else { return Err(no_such_key()) };
    let remains = Key {
        key_id: id.to_owned(),
        key_sha256: padded_id,
        tenant: String::new(),
        label: None,
        created: Timestamp::now(),
        expires: None,
        revoked: None,
        tier: None,
        limits: AllowanceConfig::default(),
    };
    Ok(remains.revocation())
}

fn revocations_of_keys(tenant: &str, roster: &Roster) -> Vec<StateEntry> {
    roster.registry.keys_of(tenant).map(Key::revocation).collect()
}

/// The entries that revoke a tenant's keys, and then the one that removes the tenant.
fn removal(name: &str, roster: &Roster) -> Result<Vec<StateEntry>, Rejection> {
    let Roster { file, registry, .. } = roster;
    if file.config.tenants.contains_key(name) {
        return Err(in_the_file("name", name));
    }
    let mut entries = revocations_of_keys(name, roster);
    let has_existed = file.settings(name, registry).is_some() || registry.was_removed(name);
    if entries.is_empty() && !has_existed {
        return Err(no_such_tenant(name, "name", roster));
    }
    entries.push(tenant_entry(name, &Value::Null, roster));
    Ok(entries)
}

fn check_tenant(name: &str, table: &Value, roster: &Roster) -> Result<(), Rejection> {
    let config = &roster.file.config;
    if config.tenants.contains_key(name) {
        return Err(in_the_file("name", name));
    }
    let settings: TenantConfig = from_json(table).map_err(Rejection::Invalid)?;
    config.check_tenant(name, &settings).map_err(Rejection::Invalid)?;
    if !settings.key_sha256.is_empty() {
        return Err(invalid("key_sha256", "add each with `expediter key add --sha256`, so that it can be revoked"));
    }
    for key in roster.registry.keys_of(name).filter(|key| !key.has_expired()) {
        if let Err(mistake) = config.check_limits(name, &settings, key.limits) {
            return Err(Rejection::Invalid(Mistake::new("pools", format!("the key {}'s {mistake}", key.key_id))));
        }
    }
    Ok(())
}

fn tenant_entry(tenant: &str, table: &Value, roster: &Roster) -> StateEntry {
    let name = Subject::Tenant(tenant).name();
    let stamp = roster.entries.next_stamp(&name);
    StateEntry { name, stamp, value: table.to_string() }
}

fn no_such_tenant(name: &str, field: &str, roster: &Roster) -> Rejection {
    let mut hint = suggest(name, roster.served.keys().map(String::as_str));
    if hint.is_empty() {
        hint = "; `expediter tenant set NAME` makes one".to_owned();
    }
    Rejection::Unknown(Mistake::new(field, format!("there is no tenant {name:.200?}{hint}")))
}

fn no_such_key() -> Rejection {
    Rejection::Unknown(Mistake::new("key_id", "no key has that id; `expediter key list` shows them"))
}

fn key_is_taken() -> Rejection {
    Rejection::Conflict(Mistake::new("key_sha256", "that key is in use already on other terms, or has been revoked"))
}

fn in_the_file(field: &str, tenant: &str) -> Rejection {
    Rejection::Conflict(Mistake::new(
        field,
        format!("that is in [tenants.{tenant}] of the gateway's file; change it there, and reload"),
    ))
}

fn invalid(field: &str, cause: &str) -> Rejection {
    Rejection::Invalid(Mistake::new(field, format!("`{field}`: {cause}")))
}

fn check_text(field: &str, text: &str) -> Result<(), Rejection> {
    if text.len() > MAX_TEXT_BYTES || text.chars().any(char::is_control) {
        return Err(invalid(field, "it may have up to 200 bytes, and no control characters"));
    }
    Ok(())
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
