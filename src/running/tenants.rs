//! Turns the tenants and keys of the file, and those that were made at run time, into what shards look up.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use ring::hmac;
use scheduler::request::TenantId;
use shard::state::allowance::Allowance;
use shard::state::tenant::{Caller, Keys, Tariff, Tenant};
use shard::wire::digest::{hex, sha256};

use crate::config::{AllowanceConfig, Config, Digest, Mistake, Secret, TenantConfig, from_json};
use crate::quota::Quotas;
use crate::store::Entry;
use crate::store::registry::{Key, News, Registry, key_id};
use crate::store::spend::Spend;

/// Whoever calls a gateway that has no tenants.
pub const ANONYMOUS: &str = "anonymous";

pub struct Tenants {
    pub registry: Registry,
    pub spend: Spend,
    pub had_any: bool,
    pub by_name: BTreeMap<Arc<str>, Arc<Tenant>>,
    pub keys: Arc<Keys>,
    /// Those of the registry that do not fit this gateway's file, and so are not let in.
    pub unfit: BTreeMap<String, Mistake>,
}

impl Tenants {
    pub fn new(spend: Spend, had_any: bool) -> Self {
        let (registry, by_name, keys, unfit) = Default::default();
        Self { registry, spend, had_any, by_name, keys, unfit }
    }

    /// Those of the registry that the file does not overrule.
    pub fn stored<'a>(
        &'a self,
        config: &'a Config,
    ) -> impl Iterator<Item = (&'a String, Result<TenantConfig, Mistake>)> {
        let read =
            |name, table| from_json(table).and_then(|tenant| config.check_tenant(name, &tenant).map(|()| tenant));
        self.registry
            .tenants()
            .filter(|(name, _)| !config.tenants.contains_key(*name))
            .map(move |(name, table)| (name, read(name, table)))
    }

    /// A key's budget would never run out on a pool that has no price.
    pub fn check_keys<'a>(
        &self,
        config: &Config,
        settings_of: impl Fn(&str) -> Option<&'a TenantConfig>,
    ) -> Result<(), Mistake> {
        let is_live =
            |key: &&Key| key.revoked.is_none() && key.expires.is_none_or(|time| time > jiff::Timestamp::now());
        self.registry.keys.values().filter(|key| key.limits.budget.is_some()).filter(is_live).try_for_each(|key| {
            let outcome =
                settings_of(&key.tenant).map_or(Ok(()), |own| config.check_limits(&key.tenant, own, key.limits));
            outcome.map_err(|mistake| Mistake::new("pools", format!("the key {}'s {mistake}", key.key_id)))
        })
    }

    /// Says whether shards must be told.
    pub fn apply(&mut self, entries: &[Entry], config: &Config, quotas: &Quotas) -> bool {
        let mut news = Vec::new();
        for entry in entries {
            match self.spend.apply(entry).and_then(|()| self.registry.apply(entry)) {
                Ok(more) => news.extend(more),
                Err(error) => tracing::warn!(entry = entry.name, %error, "an entry of the state cannot be read"),
            }
        }
        if news.iter().any(|news| matches!(news, News::Tenant)) {
            self.rebuild(config, quotas);
        } else {
            news.iter()
                .filter_map(|news| if let News::Key(id) = news { Some(id) } else { None })
                .for_each(|id| self.set_key(id, quotas));
        }
        !news.is_empty()
    }

    /// Balances, slots and counters carry over.
    pub fn rebuild(&mut self, config: &Config, quotas: &Quotas) {
        let (mut settings, mut unfit) = (config.tenants.clone(), BTreeMap::new());
        for (name, tenant) in self.stored(config) {
            match tenant {
                Ok(tenant) => drop(settings.insert(name.clone(), tenant)),
                Err(mistake) => drop(unfit.insert(name.clone(), mistake)),
            }
        }
        for (name, mistake) in unfit.iter().filter(|(name, _)| !self.unfit.contains_key(*name)) {
            tracing::warn!(tenant = name, %mistake, "a tenant does not fit this gateway's file, and is not let in");
        }
        self.had_any |= !settings.is_empty() || self.registry.has_had_tenants();
        let is_open = settings.is_empty() && unfit.is_empty() && config.is_open(self.had_any);
        settings.extend(is_open.then(|| (ANONYMOUS.to_owned(), TenantConfig::default())));
        let prices = &config.usage.prices;
        let tariff = (!prices.is_empty()).then(|| Arc::new(prices.clone()) as Arc<dyn Tariff>);
        let (mut by_name, mut keys) = (BTreeMap::new(), Keys::default());
        for (name, own) in &settings {
            let tier = config.tier_of(own);
            let tenant = Arc::new(Tenant {
                name: name.as_str().into(),
                id: TenantId(u64::from_le_bytes(*sha256(name.as_bytes()).first_chunk().expect("32 bytes"))),
                tier: tier.map(|(_, tier)| tier.tier()),
                tier_name: tier.map(|(name, _)| name.as_str().into()),
                tokens_per_event: tier.and_then(|(_, tier)| tier.tokens_per_event).map(Into::into),
                pools: own.pools.as_ref().map(|pools| pools.iter().cloned().collect()),
                salt: salt(config.server.cache_secret.as_ref(), name),
                shares_cache: !config.isolate_cache(own).unwrap_or(!is_open),
                has_neighbours: settings.len() > 1,
                allowance: self.allowance(false, name, config.limits_of(own), quotas),
                tariff: tariff.clone(),
                state: self.by_name.get(name.as_str()).map(|known| Arc::clone(&known.state)).unwrap_or_default(),
            });
            own.key_sha256
                .iter()
                .for_each(|Digest(digest)| keys.set(*digest, Some(Caller::new(&tenant, Some(key_id(digest).into())))));
            keys.anonymous = is_open.then(|| Caller::new(&tenant, None));
            by_name.insert(Arc::clone(&tenant.name), tenant);
        }
        (self.by_name, self.keys, self.unfit) = (by_name, Arc::new(keys), unfit);
        Vec::from_iter(self.registry.keys.keys().cloned()).iter().for_each(|id| self.set_key(id, quotas));
    }

    fn set_key(&mut self, id: &str, quotas: &Quotas) {
        let Some((key, Ok(Digest(digest)))) = self.registry.keys.get(id).map(|key| (key, key.key_sha256.parse()))
        else {
            return;
        };
        let (expires, limits) = (key.expires.and_then(|time| SystemTime::try_from(time).ok()), key.limits);
        let tenant = self.by_name.get(key.tenant.as_str()).filter(|_| key.revoked.is_none()).cloned();
        let caller = tenant.map(|tenant| {
            let has_limits =
                limits != AllowanceConfig::default() && expires.is_none_or(|time| time > SystemTime::now());
            let allowance = has_limits.then(|| Arc::new(self.allowance(true, id, limits, quotas)));
            Caller { expires, allowance, ..Caller::new(&tenant, Some(id.into())) }
        });
        Arc::make_mut(&mut self.keys).set(digest, caller);
    }

    fn allowance(&mut self, is_of_key: bool, name: &str, limits: AllowanceConfig, quotas: &Quotas) -> Allowance {
        let name = format!("{}:{name}", if is_of_key { "key" } else { "tenant" });
        Allowance {
            is_of_key,
            quota: quotas.named(&name, limits.contract()),
            requests: limits.count_contract().map(|contract| quotas.named(&format!("requests:{name}"), contract)),
            budget: limits.budget,
            meter: self.spend.meter(&name, limits.budget.map(|budget| budget.per)),
        }
    }
}

/// It follows from the name and not from a key, so that rotating keys loses no cache.
fn salt(secret: Option<&Secret>, tenant: &str) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA256, secret.map_or("", Secret::expose).as_bytes());
    hex(hmac::sign(&key, tenant.as_bytes()).as_ref())
}
