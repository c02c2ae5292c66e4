//! The lists of keys and tenants that the admin port and `/v1/keys` give. They say what a request would find.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::registry::{Key, Subject};
use super::roster::Roster;
use super::{Tenants, last_use};

impl Tenants {
    pub fn list_keys(&self, tenant: Option<&str>) -> Value {
        let roster = &mut self.lock().roster;
        roster.note_uses();
        let mut rows = Vec::new();
        for name in roster.file.config.tenants.keys() {
            rows.extend(describe_file_keys(name, roster));
        }
        for subject in roster.registry.subjects() {
            let Subject::Key(id) = subject else { continue };
            let row = match roster.registry.key(id) {
                Some(key) => describe_key(key, roster),
                None => describe_damaged_key(id, roster),
            };
            rows.push(row);
        }
        if let Some(wanted) = tenant {
            rows.retain(|row| row["tenant"] == wanted);
        }
        json!({"keys": rows})
    }

    pub fn list_tenants(&self) -> Value {
        let roster = &self.lock().roster;
        let in_file = &roster.file.config.tenants;
        let mut rows = Vec::from_iter(in_file.keys().filter_map(|name| describe_tenant(name, roster)));
        for subject in roster.registry.subjects() {
            if let Subject::Tenant(name) = subject
                && !in_file.contains_key(name)
                && let Some(row) = describe_tenant(name, roster)
            {
                rows.push(row);
            }
        }
        json!({"tenants": rows})
    }
}

/// Those that have not been revoked, with nothing that could name another tenant.
pub(super) fn describe_keys_for_tenant(tenant: &str, roster: &Roster) -> Vec<Value> {
    let mut rows = Vec::from_iter(describe_file_keys(tenant, roster));
    for key in roster.registry.keys_of(tenant) {
        let mut row = describe_key(key, roster);
        row["problem"] = why_blocked(key, roster).into();
        rows.push(row);
    }
    rows
}

fn describe_file_keys(tenant: &str, roster: &Roster) -> impl Iterator<Item = Value> {
    roster.file_key_ids(tenant).map(move |id| {
        let last_used = last_use::of(&id, &roster.entries);
        json!({"key_id": id, "tenant": tenant, "state": "active", "source": "file", "last_used": last_used})
    })
}

fn why_blocked<'a>(key: &Key, roster: &'a Roster) -> Option<&'a str> {
    match roster.keys.why_blocked(&key.key_id) {
        None if key.revoked.is_some() => None,
        None if !roster.served.contains_key(&key.tenant) => Some("there is no such tenant"),
        None if roster.registry.has_lost_parent(key) => Some("the key that made it is gone"),
        cause => cause,
    }
}

pub(super) fn describe_key(key: &Key, roster: &Roster) -> Value {
    let Key { key_id, tenant, label, created, revoked, limits, .. } = key;
    let expires = roster.registry.expiry_of(key);
    let tier = roster.lowered_tier(key).map(|tier| tier.name.to_string());
    let why_blocked = why_blocked(key, roster);
    let state = if revoked.is_some() {
        "revoked"
    } else if why_blocked.is_some() {
        "blocked"
    } else if expires.is_some_and(|time| time <= Timestamp::now()) {
        "expired"
    } else {
        "active"
    };
    let misfit = roster.misfits.get(&Subject::Key(key_id).name());
    json!({
        "key_id": key_id,
        "tenant": tenant,
        "state": state,
        "source": "state",
        "label": label,
        "created": created,
        "created_by": key.created_by,
        "parent": key.parent,
        "last_used": last_use::of(key_id, &roster.entries),
        "expires": expires,
        "revoked": revoked,
        "tier": tier,
        "limits": limits,
        "manage": key.manage,
        "problem": misfit.map(|misfit| misfit.mistake.message.as_str()).or(why_blocked),
    })
}

fn describe_damaged_key(id: &str, roster: &Roster) -> Value {
    json!({"key_id": id, "state": "blocked", "source": "state", "problem": roster.keys.why_blocked(id)})
}

fn describe_tenant(name: &str, roster: &Roster) -> Option<Value> {
    let config = &roster.file.config;
    let is_in_file = config.tenants.contains_key(name);
    let table = if is_in_file { None } else { roster.registry.tenant(name) };
    let settings = roster.file.settings(name, &roster.registry)?.ok();
    let limits = settings.as_ref().map(|own| config.limits_of(own));
    let budget_left = roster.served.get(name).and_then(|tenant| tenant.allowance.budget_left());
    let misfit = roster.misfits.get(&Subject::Tenant(name).name());
    Some(json!({
        "name": name,
        "source": if is_in_file { "file" } else { "state" },
        "tier": settings.as_ref().and_then(|own| config.tier_of(own)).map(|(name, _)| name),
        "pools": settings.as_ref().and_then(|own| own.pools.as_ref()),
        "limits": limits,
        "budget_left": budget_left,
        "paused": settings.as_ref().is_some_and(|own| own.paused),
        "settings": table,
        "problem": misfit.map(|misfit| &misfit.mistake.message).or(roster.shut_out.get(name)),
    }))
}
