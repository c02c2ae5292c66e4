//! `[tenants.NAME]` and `[tiers.NAME]`: who may call, how much, and how urgently.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::str::FromStr;

use anyhow::{Result, anyhow, bail, ensure};
use scheduler::request::Tier;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use shard::wire::digest::{KeyDigest, hex};

use super::Config;
use super::allowance::{AllowanceConfig, with_limits};
use super::mistakes::{Mistake, defined};
use super::values::{Period, Timeout};

/// The tier of whoever has none, if it is defined.
const DEFAULT_TIER: &str = "default";

with_limits! {
    pub struct TenantConfig {
        #[serde(default, deserialize_with = "digests")]
        pub key_sha256: Vec<Digest>,
        pub tier: Option<String>,
        pub pools: Option<Vec<String>>,
        isolate_cache: Option<bool>,
    }
}

with_limits! {
    /// Its limits are for each of its tenants that has none of its own.
    pub struct TierConfig {
        #[serde(default)]
        priority: i32,
        ttft: Option<Timeout>,
        tpot: Option<Timeout>,
        max_queue: Option<Period>,
        pub tokens_per_event: Option<NonZeroU32>,
        isolate_cache: Option<bool>,
    }
}

impl TierConfig {
    pub fn tier(&self) -> Tier {
        let Self { priority, ttft, tpot, max_queue, .. } = *self;
        Tier {
            priority,
            ttft: ttft.map(|time| time.0),
            tpot: tpot.map(|time| time.0),
            max_queue: max_queue.map(|time| time.0),
        }
    }
}

impl Config {
    /// With its name.
    pub fn tier_of(&self, tenant: &TenantConfig) -> Option<(&String, &TierConfig)> {
        self.tiers.get_key_value(tenant.tier.as_deref().unwrap_or(DEFAULT_TIER))
    }

    pub fn limits_of(&self, tenant: &TenantConfig) -> AllowanceConfig {
        tenant.limits().or(self.tier_of(tenant).map(|(_, tier)| tier.limits()).unwrap_or_default())
    }

    /// As the tenant or its tier sets it.
    pub fn isolate_cache(&self, tenant: &TenantConfig) -> Option<bool> {
        tenant.isolate_cache.or_else(|| self.tier_of(tenant)?.1.isolate_cache)
    }

    /// For a tenant of the file and one that is set at run time alike.
    pub fn check_tenant(&self, name: &str, tenant: &TenantConfig) -> Result<(), Mistake> {
        self.check_tier_and_limits(tenant)?;
        tenant.pools.iter().flatten().try_for_each(|pool| defined("pools", "pool", pool, &self.pools))?;
        self.check_limits(name, tenant, self.limits_of(tenant))
    }

    /// A tenant that fails this cannot be served at all.
    pub fn check_tier_and_limits(&self, tenant: &TenantConfig) -> Result<(), Mistake> {
        if let Some(tier) = &tenant.tier {
            defined("tier", "tier", tier, &self.tiers)?;
        }
        self.limits_of(tenant).check()
    }

    /// `limits` are the tenant's, or those of one of its keys.
    pub fn check_limits(&self, name: &str, tenant: &TenantConfig, limits: AllowanceConfig) -> Result<(), Mistake> {
        limits.check()?;
        let may_use = |pool: &&String| tenant.pools.as_ref().is_none_or(|pools| pools.contains(pool));
        let today = jiff::tz::Offset::UTC.to_datetime(jiff::Timestamp::now()).date();
        let lacks_price =
            |pool: &str, adapter: Option<&str>| self.usage.prices.find(name, Some(pool), adapter, today).is_none();
        // An adapter serves its tenants whatever their `pools`.
        let is_free = |pool: &&String| {
            let mut own =
                self.pools[*pool].adapters.iter().filter(|(_, it)| it.tenants.iter().any(|tenant| tenant == name));
            (may_use(pool) && lacks_price(pool, None)) || own.any(|(adapter, _)| lacks_price(pool, Some(adapter)))
        };
        match (limits.budget, self.pools.keys().find(is_free)) {
            (Some(_), _) if self.server.state.is_none() => {
                Err(Mistake::new("budget", "budget needs `state` in [server], so that the spend outlasts a restart"))
            }
            (Some(_), Some(pool)) => Err(Mistake::new(
                "budget",
                format!("budget needs a price for the pool `{pool}` in [usage.prices.pools]"),
            )),
            _ => Ok(()),
        }
    }

    pub(super) fn check_tenants(&self) -> Result<()> {
        for (name, tier) in &self.tiers {
            tier.limits().check().map_err(|mistake| anyhow!("[tiers.{name}] {mistake}"))?;
        }
        let mut owners = BTreeMap::new();
        for (name, tenant) in &self.tenants {
            for Digest(digest) in &tenant.key_sha256 {
                if let Some(other) = owners.insert(digest, name).filter(|other| *other != name) {
                    bail!("[tenants.{name}] has a key that [tenants.{other}] has too");
                }
            }
            self.check_tenant(name, tenant).map_err(|mistake| anyhow!("[tenants.{name}] {mistake}"))?;
        }
        for (pool, name, adapter) in self
            .pools
            .iter()
            .flat_map(|(pool, config)| config.adapters.iter().map(move |(name, adapter)| (pool, name, adapter)))
        {
            let table = format!("[pools.{pool}.adapters.{name}]");
            // With a state, the tenant may be one that is set at run time.
            for tenant in adapter.tenants.iter().filter(|_| self.server.state.is_none()) {
                defined("tenants", "tenant", tenant, &self.tenants).map_err(|mistake| anyhow!("{table} {mistake}"))?;
            }
            ensure!(
                self.tenants.is_empty() || !adapter.tenants.is_empty(),
                "{table} names no `tenants`, so nobody could use it"
            );
        }
        Ok(())
    }
}

/// A key's SHA-256 in hexadecimal, in either case.
#[derive(Clone, Debug, PartialEq)]
pub struct Digest(pub KeyDigest);

impl FromStr for Digest {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // `sha256sum` puts a file's name after the digest.
        let mut words = text.split_whitespace();
        let digits: Option<Vec<u32>> =
            words.next().unwrap_or_default().chars().map(|digit| digit.to_digit(16)).collect();
        if words.any(|word| word.chars().filter(char::is_ascii_hexdigit).count() >= 64) {
            return Err("each digest needs its own quotes, as in [\"…\", \"…\"]");
        }
        // The text is not repeated, since the usual mistake is to paste the key itself.
        let digits = digits
            .filter(|digits| digits.len() == 64)
            .ok_or("a digest is 64 hexadecimal digits; `expediter key` makes a key and its digest")?;
        Ok(Self(std::array::from_fn(|index| (digits[2 * index] * 16 + digits[2 * index + 1]) as u8)))
    }
}

/// Takes one digest as well as a list. An error is raised inside its item, so that it has that item's line.
fn digests<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Digest>, D::Error> {
    struct OneOrMany;

    impl<'de> Visitor<'de> for OneOrMany {
        type Value = Vec<Digest>;

        fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
            formatter.write_str("a list of digests")
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
            Ok(vec![text.parse().map_err(E::custom)?])
        }

        fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
            Vec::deserialize(SeqAccessDeserializer::new(items))
        }
    }

    deserializer.deserialize_any(OneOrMany)
}

impl<'de> Deserialize<'de> for Digest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        super::values::from_text(deserializer, "a digest in quotes")
    }
}

impl serde::Serialize for Digest {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&hex(&self.0))
    }
}
