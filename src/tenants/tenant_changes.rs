//! Making, changing and removing a tenant.

use serde_json::{Value, json};

use super::Tenants;
use super::audit::{Actor, Event};
use super::changes::{Change, Rejection, check_text, in_the_file, invalid, no_such_tenant};
use super::entries::StateEntry;
use super::registry::{Key, Subject};
use super::roster::Roster;
use crate::config::{Mistake, TenantConfig, from_json, nearest};

impl Tenants {
    /// `table` is a JSON merge patch, unless it `replaces` what there is.
    pub async fn set_tenant(
        &self,
        actor: &Actor,
        name: &str,
        table: &Value,
        replaces: bool,
    ) -> Result<Value, Rejection> {
        check_text("name", name)?;
        if name.is_empty() || name.trim() != name {
            return Err(invalid("name", "it must not be empty, or have spaces round it"));
        }
        let mut reply = json!({"name": name});
        let decide = |roster: &Roster| {
            let is_new = roster.file.settings(name, &roster.registry).is_none();
            // A mistyped name must not look like a pause.
            if is_new && !replaces && table.get("paused").is_some() {
                return Err(no_such_tenant(name, "name", roster));
            }
            let known = roster.registry.tenant(name);
            let settings = patched(known.filter(|_| !replaces), table);
            check_tenant(name, &settings, roster)?;
            let mut entries = Vec::new();
            // Another gateway may have added a key while this name was being removed.
            if roster.registry.was_removed(name) {
                entries = revocations_of_keys(name, roster);
            }
            entries.push(tenant_entry(name, &settings, roster));
            let event = event("tenant.set", name, json!({"from": known, "to": settings}));
            reply["settings"] = settings;
            reply["is_new"] = is_new.into();
            if is_new {
                reply["was_removed"] = roster.registry.was_removed(name).into();
                reply["similar"] = nearest(name, roster.served.keys().map(String::as_str)).into();
            }
            Ok(Change { entries, event: Some(event) })
        };
        let shared = self.grant(actor, decide).await?;
        tracing::info!(by = actor.name, tenant = name, settings = %reply["settings"], "a tenant was set");
        reply["shared"] = shared.to_json();
        Ok(reply)
    }

    /// The tenant's keys are revoked, so that a later tenant of that name does not bring them back.
    pub async fn remove_tenant(&self, actor: &Actor, name: &str) -> Result<Value, Rejection> {
        let mut revoked_keys = 0;
        let decide = |roster: &Roster| {
            let Roster { file, registry, .. } = roster;
            if file.config.tenants.contains_key(name) {
                return Err(in_the_file("name", name));
            }
            let mut entries = revocations_of_keys(name, roster);
            let has_existed = file.settings(name, registry).is_some() || registry.was_removed(name);
            if entries.is_empty() && !has_existed {
                return Err(no_such_tenant(name, "name", roster));
            }
            revoked_keys = entries.len();
            entries.push(tenant_entry(name, &Value::Null, roster));
            let details = json!({"from": registry.tenant(name), "revoked_keys": revoked_keys});
            Ok(Change { entries, event: Some(event("tenant.remove", name, details)) })
        };
        let shared = self.withdraw(actor, decide).await?;
        tracing::info!(by = actor.name, tenant = name, revoked_keys, "a tenant was removed");
        Ok(json!({"name": name, "revoked_keys": revoked_keys, "shared": shared.to_json()}))
    }
}

fn patched(known: Option<&Value>, patch: &Value) -> Value {
    let mut settings = known.cloned().unwrap_or_else(|| json!({}));
    json_patch::merge(&mut settings, patch);
    // An earlier release shuts out a tenant that has this setting at all, which is right only while it is paused.
    if settings["paused"] == false {
        json_patch::merge(&mut settings, &json!({"paused": null}));
    }
    settings
}

fn event(action: &'static str, tenant: &str, details: Value) -> Event {
    Event { action, tenant: Some(tenant.to_owned()), key_id: None, details }
}

fn revocations_of_keys(tenant: &str, roster: &Roster) -> Vec<StateEntry> {
    roster.registry.keys_of(tenant).map(Key::revocation).collect()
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
