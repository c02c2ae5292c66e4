//! The lists of keys and tenants that the admin port gives. They say what a request would find.

use serde_json::{Value, json};
use shard::table::keys::key_id;

use super::Tenants;
use super::registry::{Key, Subject};
use super::roster::Roster;
use crate::config::Digest;

impl Tenants {
    pub fn list_keys(&self, tenant: Option<&str>) -> Value {
        let roster = &self.lock().roster;
        let mut rows = Vec::new();
        for (name, settings) in &roster.file.config.tenants {
            for Digest(digest) in &settings.key_sha256 {
                let id = key_id(digest);
                let is_in_state = roster.registry.key(&id).is_some_and(|key| key.key_sha256.0 == *digest);
                if !is_in_state && !roster.registry.is_damaged(Subject::Key(&id)) {
                    rows.push(json!({"key_id": id, "tenant": name, "state": "active", "source": "file"}));
                }
            }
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

pub(super) fn describe_key(key: &Key, roster: &Roster) -> Value {
    let Key { key_id, tenant, label, created, expires, revoked, tier, limits, .. } = key;
    let lacks_tenant = revoked.is_none() && !roster.served.contains_key(tenant);
    let why_blocked = match roster.keys.why_blocked(key_id) {
        None if lacks_tenant => Some("there is no such tenant"),
        cause => cause,
    };
    let state = if revoked.is_some() {
        "revoked"
    } else if why_blocked.is_some() {
        "blocked"
    } else if key.has_expired() {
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
        "expires": expires,
        "revoked": revoked,
        "tier": tier,
        "limits": limits,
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
        "settings": table,
        "problem": misfit.map(|misfit| &misfit.mistake.message).or(roster.shut_out.get(name)),
    }))
}
