//! `[tenants.NAME]`: who may call, and how much.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, bail, ensure};
use shard::table::tenant::Purchase;

use super::Config;
use super::allowance::{AllowanceConfig, with_limits};
use super::digest::{Digest, digests};
use super::mistakes::{Mistake, defined};
use super::pools::AdapterConfig;

with_limits! {
    pub struct TenantConfig {
        #[serde(default, deserialize_with = "digests")]
        pub key_sha256: Vec<Digest>,
        pub tier: Option<String>,
        pub pools: Option<Vec<String>>,
        #[serde(default)]
        pub paused: bool,
        isolate_cache: Option<bool>,
    }
}

impl Config {
    pub fn limits_of(&self, tenant: &TenantConfig) -> AllowanceConfig {
        match self.tier_of(tenant) {
            Some((_, tier)) => tenant.limits().or(tier.limits()),
            None => tenant.limits(),
        }
    }

    /// As the tenant or its tier sets it.
    pub fn isolate_cache(&self, tenant: &TenantConfig) -> Option<bool> {
        let of_tier = self.tier_of(tenant).and_then(|(_, tier)| tier.isolate_cache);
        tenant.isolate_cache.or(of_tier)
    }

    /// For a tenant of the file and one that is set at run time alike.
    pub fn check_tenant(&self, name: &str, tenant: &TenantConfig) -> Result<(), Mistake> {
        self.check_tier_and_limits(tenant)?;
        for pool in tenant.pools.iter().flatten() {
            defined("pools", "pool", pool, &self.pools)?;
        }
        self.check_limits(name, tenant, self.limits_of(tenant))
    }

    /// A tenant that fails this cannot be served at all.
    pub fn check_tier_and_limits(&self, tenant: &TenantConfig) -> Result<(), Mistake> {
        if let Some(tier) = &tenant.tier {
            self.check_tier_name(tier)?;
        }
        self.limits_of(tenant).check()
    }

    /// `limits` are the tenant's, or those of one of its keys.
    pub fn check_limits(&self, name: &str, tenant: &TenantConfig, limits: AllowanceConfig) -> Result<(), Mistake> {
        limits.check()?;
        if limits.budget.is_none() {
            return Ok(());
        }
        if self.server.state.is_none() {
            let message = "budget needs `state` in [server], so that the spend outlasts a restart";
            return Err(Mistake::new("budget", message));
        }
        if let Some(pool) = self.pools.keys().find(|pool| self.is_unpriced(pool, name, tenant)) {
            let message = format!("budget needs a price for the pool `{pool}` in [usage.prices.pools]");
            return Err(Mistake::new("budget", message));
        }
        Ok(())
    }

    /// Whether the tenant could use the pool, or one of its adapters, at no price.
    fn is_unpriced(&self, pool: &String, name: &str, tenant: &TenantConfig) -> bool {
        let today = jiff::tz::Offset::UTC.to_datetime(jiff::Timestamp::now()).date();
        let lacks_price = |adapter: Option<&str>| {
            // A request may be served in another tier than its tenant's, so a tier's price is not enough.
            let purchase = Purchase { tenant: name, tier: None, pool: Some(pool), adapter };
            self.usage.prices.find(purchase, today).is_none()
        };
        let may_use_pool = tenant.pools.as_ref().is_none_or(|pools| pools.contains(pool));
        if may_use_pool && lacks_price(None) {
            return true;
        }
        // An adapter serves its tenants whatever their `pools`.
        self.pools[pool].adapters.iter().any(|(adapter, config)| {
            let may_use_adapter = config.tenants.iter().any(|tenant| tenant == name);
            may_use_adapter && lacks_price(Some(adapter))
        })
    }

    pub(super) fn check_tenants(&self) -> Result<()> {
        for (name, tier) in &self.tiers {
            tier.limits().check().map_err(|mistake| anyhow!("[tiers.{name}] {mistake}"))?;
        }
        let mut owners = BTreeMap::new();
        for (name, tenant) in &self.tenants {
            for Digest(digest) in &tenant.key_sha256 {
                if let Some(other) = owners.insert(digest, name)
                    && other != name
                {
                    bail!("[tenants.{name}] has a key that [tenants.{other}] has too");
                }
            }
            self.check_tenant(name, tenant).map_err(|mistake| anyhow!("[tenants.{name}] {mistake}"))?;
        }
        for (pool, config) in &self.pools {
            for (name, adapter) in &config.adapters {
                self.check_adapter(adapter).map_err(|error| anyhow!("[pools.{pool}.adapters.{name}] {error}"))?;
            }
        }
        Ok(())
    }

    fn check_adapter(&self, adapter: &AdapterConfig) -> Result<()> {
        // With a state, the tenant may be one that is set at run time.
        if self.server.state.is_none() {
            for tenant in &adapter.tenants {
                defined("tenants", "tenant", tenant, &self.tenants)?;
            }
        }
        ensure!(self.tenants.is_empty() || !adapter.tenants.is_empty(), "names no `tenants`, so nobody could use it");
        Ok(())
    }
}
