//! The changes to keys and tenants that the admin port offers. Each is checked whole, and is on disk and in force
//! before it is acknowledged. Its reply says whether every other gateway has it too.

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use shard::table::keys::key_id;
use shard::wire::digest::sha256;

use super::database::Disk;
use super::entries::{Entry, Origin};
use super::lists::describe_key;
use super::registry::{Key, Subject};
use super::roster::Roster;
use super::{Inner, Tenants};
use crate::config::{AllowanceConfig, Digest, Mistake, TenantConfig, from_json, suggest};

const MAX_TEXT_BYTES: usize = 200;

pub enum Rejection {
    Invalid(Mistake),
    Unknown(Mistake),
    Conflict(Mistake),
    Failed(anyhow::Error),
}

type Outcome<T = Value> = Result<T, Rejection>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NewKey {
    tenant: String,
    label: Option<String>,
    expires: Option<String>,
    /// Of a key that the caller has made, or has from elsewhere.
    key_sha256: Option<Digest>,
    #[serde(default)]
    limits: AllowanceConfig,
}

impl Tenants {
    pub async fn add_key(&self, request: &Value) -> Outcome {
        let NewKey { tenant, label, expires, key_sha256, limits } = from_json(request).map_err(Rejection::Invalid)?;
        if let Some(label) = &label {
            check_text("label", label)?;
        }
        let expires = expires.as_deref().map(read_expiry).transpose().map_err(|cause| invalid("expires", cause))?;
        let (secret, key_sha256) = match key_sha256 {
            Some(digest) => (None, digest),
            None => {
                let secret = crate::tenants::secret::new_key().map_err(Rejection::Failed)?;
                let digest = Digest(sha256(secret.as_bytes()));
                (Some(secret), digest)
            }
        };
        let key_id = key_id(&key_sha256.0);
        let key = Key { key_id, key_sha256, tenant, label, created: Timestamp::now(), expires, revoked: None, limits };
        let shared = self.grant(|inner| key_entries(&key, inner)).await?;
        tracing::info!(key_id = key.key_id, tenant = key.tenant, label = key.label, "a key was added");

        let roster = &self.lock().roster;
        let mut reply = describe_key(roster.registry.key(&key.key_id).unwrap_or(&key), roster);
        reply["shared"] = shared.into();
        if let Some(secret) = secret {
            reply["key"] = secret.into();
        }
        Ok(reply)
    }

    pub async fn revoke_key(&self, id: &str) -> Outcome {
        let shared = self.withdraw(|inner| Ok(vec![revocation(id, &inner.roster)?])).await?;
        tracing::info!(key_id = id, "a key was revoked");
        Ok(json!({"key_id": id, "state": "revoked", "shared": shared}))
    }

    /// `table` is a JSON merge patch, unless it `replaces` what there is.
    pub async fn set_tenant(&self, name: &str, table: &Value, replaces: bool) -> Outcome {
        check_text("name", name)?;
        if name.is_empty() || name.trim() != name {
            return Err(invalid("name", "it must not be empty, or have spaces round it"));
        }
        let mut settings = json!({});
        let decide = |inner: &Inner| {
            let registry = &inner.roster.registry;
            if let Some(known) = registry.tenant(name).filter(|_| !replaces) {
                settings.clone_from(known);
            }
            json_patch::merge(&mut settings, table);
            check_tenant(name, &settings, &inner.roster)?;
            let mut entries = vec![tenant_entry(name, &settings, inner)];
            // Another gateway may have added a key while this name was being removed.
            if registry.was_removed(name) {
                entries.splice(..0, registry.keys_of(name).map(Key::revocation));
            }
            Ok(entries)
        };
        let shared = self.grant(decide).await?;
        tracing::info!(tenant = name, %settings, "a tenant was set");
        Ok(json!({"name": name, "settings": settings, "shared": shared}))
    }

    /// Its keys are revoked, so that a later tenant of that name does not bring them back.
    pub async fn remove_tenant(&self, name: &str) -> Outcome {
        let mut revoked = 0;
        let decide = |inner: &Inner| {
            let Roster { file, registry, .. } = &inner.roster;
            if file.config.tenants.contains_key(name) {
                return Err(in_the_file("name", name));
            }
            let mut entries = Vec::from_iter(registry.keys_of(name).map(Key::revocation));
            if entries.is_empty() && file.settings(name, registry).is_none() && !registry.was_removed(name) {
                return Err(no_such_tenant(name, "name", &inner.roster));
            }
            revoked = entries.len();
            entries.push(tenant_entry(name, &Value::Null, inner));
            Ok(entries)
        };
        let shared = self.withdraw(decide).await?;
        tracing::info!(tenant = name, revoked_keys = revoked, "a tenant was removed");
        Ok(json!({"name": name, "revoked_keys": revoked, "shared": shared}))
    }

    /// For a change that may let someone in. It is in force only once it is on disk.
    async fn grant(&self, decide: impl FnOnce(&Inner) -> Outcome<Vec<Entry>>) -> Outcome<Option<bool>> {
        let disk = self.disk_for_change()?;
        let turn = self.changing.lock().await;
        self.read_disk(disk).await.map_err(Rejection::Failed)?;
        let entries = decide(&self.lock())?;
        let written = disk.with(move |database| database.merge(&entries, true).map(|()| entries)).await;
        self.merge(written.map_err(Rejection::Failed)?, Origin::Disk);
        drop(turn);
        Ok(self.await_others().await)
    }

    /// For a change that shuts someone out. It is in force, and goes to the other gateways, whatever the disk does.
    async fn withdraw(&self, decide: impl FnOnce(&Inner) -> Outcome<Vec<Entry>>) -> Outcome<Option<bool>> {
        let disk = self.disk_for_change()?;
        let entries = decide(&self.lock())?;
        self.merge(entries, Origin::Here);
        let (saved, shared) = tokio::join!(self.save(disk), self.await_others());
        let shared = shared.map(|is_heard| is_heard && !self.is_anyone_silent());
        if let Err(error) = saved {
            let reach = if shared == Some(true) { "on every gateway" } else { "on this gateway" };
            let error = error.context(format!("that is in force {reach}, but is not on this one's disk"));
            tracing::error!("{error:#}");
            return Err(Rejection::Failed(error));
        }
        Ok(shared)
    }

    fn disk_for_change(&self) -> Outcome<&Disk> {
        let message = "this gateway keeps no state; set `state` in [server], and restart or upgrade it";
        self.disk.as_ref().ok_or_else(|| Rejection::Conflict(Mistake::new("state", message)))
    }
}

/// A key that is added again on the same terms only gets the new expiry, so that one key can be given to several gateways.
fn key_entries(key: &Key, inner: &Inner) -> Outcome<Vec<Entry>> {
    let Roster { file, registry, .. } = &inner.roster;
    let settings =
        file.settings(&key.tenant, registry).ok_or_else(|| no_such_tenant(&key.tenant, "tenant", &inner.roster))?;
    let settings = settings.map_err(|mistake| invalid("tenant", &format!("it is shut out: {mistake}")))?;
    if let Err(Mistake { key, message }) = file.config.check_limits(&key.tenant, &settings, key.limits) {
        return Err(Rejection::Invalid(Mistake { key: format!("limits.{key}"), message }));
    }
    let subject = Subject::Key(&key.key_id);
    let stamp = inner.entries.next_stamp(&subject.name());
    let is_taken = registry.is_damaged(subject) || file.owners.contains_key(&key.key_sha256.0);
    match registry.key(&key.key_id) {
        None if !is_taken => Ok(vec![key.entry(stamp)]),
        Some(known) if terms(known) == terms(key) && !registry.is_damaged(subject) => {
            Ok(vec![Key { expires: key.expires, ..known.clone() }.entry(stamp)])
        }
        _ => {
            let message = "that key is in use already on other terms, or has been revoked";
            Err(Rejection::Conflict(Mistake::new("key_sha256", message)))
        }
    }
}

fn terms(key: &Key) -> impl PartialEq {
    (&key.key_sha256, &key.tenant, &key.label, key.limits, key.expires.is_some(), key.revoked.is_some())
}

fn revocation(id: &str, roster: &Roster) -> Outcome<Entry> {
    if let Some(key) = roster.registry.key(id) {
        return Ok(key.revocation());
    }
    if let Some((_, owner)) = roster.file.owners.iter().find(|(digest, _)| key_id(digest) == id) {
        return Err(in_the_file("key_id", owner));
    }
    // Of a damaged key, only the id is left.
    let digest = format!("{id:0<64}").parse().ok().filter(|_| roster.registry.is_damaged(Subject::Key(id)));
    let unknown = || Rejection::Unknown(Mistake::new("key_id", "no key has that id; `expediter key list` shows them"));
    let remains = Key {
        key_id: id.to_owned(),
        key_sha256: digest.ok_or_else(unknown)?,
        tenant: String::new(),
        label: None,
        created: Timestamp::now(),
        expires: None,
        revoked: None,
        limits: AllowanceConfig::default(),
    };
    Ok(remains.revocation())
}

fn check_tenant(name: &str, table: &Value, roster: &Roster) -> Outcome<()> {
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

fn tenant_entry(name: &str, table: &Value, inner: &Inner) -> Entry {
    let name = Subject::Tenant(name).name();
    Entry { stamp: inner.entries.next_stamp(&name), name, value: table.to_string() }
}

fn no_such_tenant(name: &str, field: &str, roster: &Roster) -> Rejection {
    let hint = Some(suggest(name, roster.served.keys().map(String::as_str))).filter(|hint| !hint.is_empty());
    let hint = hint.unwrap_or("; `expediter tenant set NAME` makes one".into());
    Rejection::Unknown(Mistake::new(field, format!("there is no tenant {name:.200?}{hint}")))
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

fn check_text(field: &str, text: &str) -> Outcome<()> {
    let is_plain = text.len() <= MAX_TEXT_BYTES && !text.chars().any(char::is_control);
    is_plain.then_some(()).ok_or_else(|| invalid(field, "it may have up to 200 bytes, and no control characters"))
}

fn read_expiry(text: &str) -> Result<Timestamp, &'static str> {
    let from_now =
        humantime::parse_duration(text.trim()).ok().and_then(|length| Timestamp::now().checked_add(length).ok());
    let time = from_now.or_else(|| crate::records::instant(text).ok());
    let time =
        time.ok_or("write a length such as 90d, or a UTC date or time such as 2027-01-31 or 2027-01-31T12:00")?;
    Some(time).filter(|time| *time > Timestamp::now()).ok_or("that time has passed")
}
