//! `[tiers.NAME]`: how urgent a request is, and which tiers are background work.

use std::num::NonZeroU32;
use std::sync::LazyLock;
use std::time::Duration;

use scheduler::request::{Targets, Tier};
use shard::api::service_tier::FLEX;
use shard::reporting::punctuality::REFERENCE;
use shard::table::tier::NamedTier;

use super::allowance::with_limits;
use super::mistakes::defined;
use super::{AllowanceConfig, Config, Mistake, Note, TenantConfig, TimeSpan, Timeout};

/// The tier of whoever has none, if it is defined.
const DEFAULT_TIER: &str = "default";
const FLEX_QUEUE: Duration = Duration::from_secs(600);
/// Stands for `[tiers.flex]` in a file that lacks it.
static EMPTY_TIER: LazyLock<TierConfig> = LazyLock::new(TierConfig::default);

with_limits! {
    /// Its limits are for each of its tenants that has none of its own.
    pub struct TierConfig {
        priority: Option<i32>,
        ttft: Option<Timeout>,
        tpot: Option<Timeout>,
        max_queue: Option<TimeSpan>,
        tokens_per_event: Option<NonZeroU32>,
        pub(super) isolate_cache: Option<bool>,
    }
}

impl TierConfig {
    /// What the tier's own table says, whatever other tiers there are.
    fn rules(&self, name: &str) -> Tier {
        let mut rules = Tier {
            priority: self.priority.unwrap_or(0).max(i32::MIN + 1),
            ttft: self.ttft.map(|time| time.0),
            tpot: self.tpot.map(|time| time.0),
            max_queue: self.max_queue.map(|time| time.0),
            yields_to: None,
        };
        if name == FLEX {
            rules.priority = i32::MIN;
            rules.max_queue.get_or_insert(FLEX_QUEUE);
        }
        rules
    }
}

impl Config {
    /// With its name.
    pub fn tier_of<'a>(&'a self, tenant: &'a TenantConfig) -> Option<(&'a str, &'a TierConfig)> {
        let name = tenant.tier.as_deref().unwrap_or(DEFAULT_TIER);
        Some((name, self.tier_table(name)?))
    }

    fn tier_table(&self, name: &str) -> Option<&TierConfig> {
        self.tiers.get(name).or((name == FLEX).then_some(&*EMPTY_TIER))
    }

    /// A tier that can wait is background work if any other is above it. Ordinary traffic may have `default` only for
    /// its limits, so that tier can wait only if it says so.
    pub fn tier_rules(&self, name: &str) -> Option<Tier> {
        let mut rules = self.tier_table(name)?.rules(name);
        let has_targets = rules.ttft.is_some() || rules.tpot.is_some();
        let can_wait = !has_targets && (name != DEFAULT_TIER || rules.max_queue.is_some());
        if can_wait || name == FLEX {
            rules.yields_to = self.strictest_above(rules.priority);
        }
        Some(rules)
    }

    fn strictest_above(&self, priority: i32) -> Option<Targets> {
        let all = self.tiers.iter().map(|(name, tier)| tier.rules(name));
        let mut higher = Vec::from_iter(all.filter(|tier| tier.priority > priority));
        let lacks_targets = higher.iter().all(|tier| tier.ttft.is_none() && tier.tpot.is_none());
        // Requests with no tier are held to the reference fleet's targets in reports, so background work is too.
        if lacks_targets && REFERENCE.priority > priority && !self.tiers.contains_key(DEFAULT_TIER) {
            higher.push(REFERENCE);
        }
        let ttft = higher.iter().filter_map(|tier| tier.ttft).min();
        let tpot = higher.iter().filter_map(|tier| tier.tpot).min();
        (!higher.is_empty()).then_some(Targets { ttft, tpot })
    }

    pub fn named_tier(&self, name: &str) -> Option<NamedTier> {
        let tokens_per_event = self.tier_table(name)?.tokens_per_event.map(Into::into);
        Some(NamedTier::new(name, self.tier_rules(name)?, tokens_per_event))
    }

    pub fn check_tier_name(&self, name: &String) -> Result<(), Mistake> {
        if name != FLEX {
            defined("tier", "tier", name, &self.tiers)?;
        }
        Ok(())
    }

    /// Nobody may raise their own tier, so a key's must be its tenant's, or one of a lower priority.
    pub fn check_key_tier(&self, name: &String, tenant: &TenantConfig) -> Result<(), Mistake> {
        self.check_tier_name(name)?;
        let own = self.tier_of(tenant).map(|(own, _)| own);
        let priority = |name: Option<&str>| name.and_then(|name| self.tier_rules(name)).unwrap_or_default().priority;
        if own == Some(name) || priority(Some(name)) < priority(own) {
            return Ok(());
        }
        Err(Mistake::new("tier", format!("`tier`: a key's tier must be below its tenant's, and `{name}` is not")))
    }

    pub(super) fn note_on_flex(&self) -> Option<Note> {
        self.tiers.get(FLEX)?.priority?;
        let text = "[tiers.flex] has a `priority`, but that tier is always the lowest".to_owned();
        Some(Note { text, remedy: "remove it, or give the tier another name" })
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    fn config(tiers: &str) -> Config {
        Config::parse(&format!("[pools.a]\nmodel = 'm'\nreplicas = []\n{tiers}"), Path::new(".")).unwrap()
    }

    fn yields_to(config: &Config, tier: &str) -> Option<Targets> {
        config.tier_rules(tier).unwrap().yields_to
    }

    #[test]
    fn a_tier_that_can_wait_yields_to_the_strictest_targets_above_it() {
        let config = config(
            "[tiers]
            gold = { priority = 9, ttft = '1s', tpot = '80ms' }
            silver = { priority = 5, ttft = '2s', tpot = '60ms', max_queue = '1m' }
            default = { max_in_flight = 8 }
            bulk = { max_queue = '1h' }",
        );
        let strictest = Targets { ttft: Some(Duration::from_secs(1)), tpot: Some(Duration::from_millis(60)) };
        assert_eq!(yields_to(&config, "gold"), None);
        assert_eq!(yields_to(&config, "silver"), None);
        assert_eq!(yields_to(&config, "default"), None);
        assert_eq!(yields_to(&config, "bulk"), Some(strictest));
        assert_eq!(yields_to(&config, FLEX), Some(strictest));
    }

    #[test]
    fn flex_exists_below_every_other_tier() {
        assert_eq!(yields_to(&config(""), FLEX).unwrap().tpot, REFERENCE.tpot);
        assert_eq!(yields_to(&config("[tiers.bulk]"), "bulk"), None);
        let config = config("[tiers]\nflex = { priority = 5 }\nlow = { priority = -2147483648 }");
        assert!(config.tier_rules(FLEX).unwrap().priority < config.tier_rules("low").unwrap().priority);
        assert_eq!(config.notes.len(), 1);
    }
}
