//! The `[usage]` table.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use jiff::civil::Date;
use jiff::tz::Offset;
use serde::Deserialize;
use shard::api::event::Usage;
use shard::limits::money::Money;
use shard::reporting::journal::OnFailure;
use shard::table::tenant::{Purchase, Tariff};
use shard::vllm::TOKENS_PER_AUDIO_SECOND;

use super::redis::RedisConfig;
use super::values::Retention;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct UsageConfig {
    /// The journal's folder. Without one, nothing is recorded.
    pub path: Option<PathBuf>,
    pub on_failure: OnFailure,
    /// Without it, no segment is deleted.
    pub keep: Option<Retention>,
    pub ship: Option<ShipConfig>,
    pub prices: Prices,
    pub costs: Costs,
}

impl UsageConfig {
    /// Makes relative paths start at `folder`.
    pub fn anchor_paths(&mut self, folder: &Path) {
        self.path = self.path.take().map(|path| super::files::locate(folder, path));
        if let Some(ship) = &mut self.ship {
            ship.redis.anchor_paths(folder);
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ShipConfig {
    pub redis: RedisConfig,
    #[serde(default = "default_stream")]
    pub stream: String,
    /// Trims the stream's oldest entries, read or not.
    pub max_entries: Option<NonZeroU64>,
}

fn default_stream() -> String {
    "expediter:usage".to_owned()
}

/// What tenants pay. The names need not be in `[pools]`: last month's bill may be for a pool that is gone.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Prices {
    pub pools: BTreeMap<String, Price>,
    pub adapters: BTreeMap<String, Price>,
    /// Each in place of the same price above, for requests in that tier.
    pub tiers: BTreeMap<String, TierPrices>,
    /// Each in place of the same price above, for that tenant.
    pub tenants: BTreeMap<String, TenantPrices>,
    /// Each in place of the same price before, from the start of that day in UTC.
    pub from: BTreeMap<Date, PriceChange>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PriceChange {
    pools: BTreeMap<String, Price>,
    adapters: BTreeMap<String, Price>,
    tiers: BTreeMap<String, TierPrices>,
    tenants: BTreeMap<String, TenantPrices>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TierPrices {
    pools: BTreeMap<String, Price>,
    adapters: BTreeMap<String, Price>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TenantPrices {
    pools: BTreeMap<String, Price>,
    adapters: BTreeMap<String, Price>,
    tiers: BTreeMap<String, TierPrices>,
}

/// The prices that one table gives: for everyone, a tier or a tenant, from one day on.
#[derive(Clone, Copy)]
pub struct PriceList<'a> {
    pub pools: &'a BTreeMap<String, Price>,
    pub adapters: &'a BTreeMap<String, Price>,
}

#[derive(Clone, Copy)]
struct DatedLists<'a> {
    everyones: PriceList<'a>,
    tiers: &'a BTreeMap<String, TierPrices>,
    tenants: &'a BTreeMap<String, TenantPrices>,
}

impl TierPrices {
    fn list(&self) -> PriceList<'_> {
        PriceList { pools: &self.pools, adapters: &self.adapters }
    }
}

impl TenantPrices {
    fn list(&self) -> PriceList<'_> {
        PriceList { pools: &self.pools, adapters: &self.adapters }
    }
}

impl<'a> DatedLists<'a> {
    /// Everyone's and the tenants' own.
    fn all_tiers(self) -> impl Iterator<Item = (&'a String, &'a TierPrices)> {
        self.tiers.iter().chain(self.tenants.values().flat_map(|own| &own.tiers))
    }
}

impl Prices {
    pub fn is_empty(&self) -> bool {
        self.all().all(|list| list.pools.is_empty() && list.adapters.is_empty())
    }

    /// A tenant's own price comes before a tier's, and that before everyone's. An adapter with none has its pool's.
    pub fn find(&self, Purchase { tenant, tier, pool, adapter }: Purchase, day: Date) -> Option<&Price> {
        let own = self.until(day).filter_map(|lists| lists.tenants.get(tenant));
        let own_of_tier = own.clone().filter_map(|own| own.tiers.get(tier?)).map(TierPrices::list);
        let of_tier = self.until(day).filter_map(|lists| lists.tiers.get(tier?)).map(TierPrices::list);
        let everyones = self.until(day).map(|lists| lists.everyones);
        let mut lists = own_of_tier.chain(own.map(TenantPrices::list)).chain(of_tier).chain(everyones);
        if let Some(adapter) = adapter
            && let Some(price) = lists.clone().find_map(|list| list.adapters.get(adapter))
        {
            return Some(price);
        }
        let pool = pool?;
        lists.find_map(|list| list.pools.get(pool))
    }

    /// The first day with the prices of `day`.
    pub fn era(&self, day: Date) -> Date {
        self.from.range(..=day).next_back().map_or(Date::MIN, |(first, _)| *first)
    }

    /// Of every date, tier and tenant.
    pub fn all(&self) -> impl Iterator<Item = PriceList<'_>> {
        self.until(Date::MAX).flat_map(|lists| {
            let of_tiers = lists.all_tiers().map(|(_, prices)| prices.list());
            lists.tenants.values().map(TenantPrices::list).chain(of_tiers).chain([lists.everyones])
        })
    }

    /// The tiers that have prices of their own, at any date.
    pub fn tier_names(&self) -> impl Iterator<Item = &String> {
        self.until(Date::MAX).flat_map(DatedLists::all_tiers).map(|(name, _)| name)
    }

    /// What each date up to `day` sets. The latest come first.
    fn until(&self, day: Date) -> impl Iterator<Item = DatedLists<'_>> + Clone {
        let changes = self.from.range(..=day).rev().map(|(_, change)| DatedLists {
            everyones: PriceList { pools: &change.pools, adapters: &change.adapters },
            tiers: &change.tiers,
            tenants: &change.tenants,
        });
        let everyones = PriceList { pools: &self.pools, adapters: &self.adapters };
        changes.chain([DatedLists { everyones, tiers: &self.tiers, tenants: &self.tenants }])
    }
}

impl Tariff for Prices {
    fn price(&self, purchase: Purchase, usage: Usage, time: SystemTime) -> Option<Money> {
        let day = Offset::UTC.to_datetime(time.try_into().unwrap_or_default()).date();
        let used = BilledUse {
            input_tokens: usage.input_tokens.into(),
            cached_tokens: usage.cached_tokens.unwrap_or(0).min(usage.input_tokens).into(),
            output_tokens: usage.output_tokens.into(),
            audio_seconds: usage.audio_seconds.unwrap_or(0).into(),
        };
        let price = self.find(purchase, day)?;
        let mut sum = Money::default();
        // A part that has no price must not make the others free.
        for part in price.parts(used).flatten() {
            sum = sum.checked_add(part).unwrap_or(sum);
        }
        Some(sum)
    }
}

/// Per million tokens. What a pool never does needs no price.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Price {
    pub input: Option<Money>,
    /// By default, the price of input.
    pub cached: Option<Money>,
    pub output: Option<Money>,
    /// For one second, not for a million. By default, the price of the input tokens that a second counts as.
    pub audio_second: Option<Money>,
}

/// What a price applies to. Cached tokens are a part of the input, not an addition to it.
#[derive(Clone, Copy, Default)]
pub struct BilledUse {
    pub input_tokens: u128,
    pub cached_tokens: u128,
    pub output_tokens: u128,
    pub audio_seconds: u128,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unpriced {
    /// The key that the price lacks.
    Missing(&'static str),
    TooLarge,
}

impl Price {
    pub fn amount(&self, used: BilledUse) -> Result<Money, Unpriced> {
        let mut sum = Money::default();
        for part in self.parts(used) {
            sum = sum.checked_add(part?).ok_or(Unpriced::TooLarge)?;
        }
        Ok(sum)
    }

    /// What each kind of use costs, of those that there was any of.
    fn parts(&self, used: BilledUse) -> impl Iterator<Item = Result<Money, Unpriced>> {
        let audio = if self.audio_second.is_none() && self.input.is_some() {
            let count = used.audio_seconds * u128::from(TOKENS_PER_AUDIO_SECOND);
            PricedUse { key: "input", per_million: self.input, count }
        } else {
            PricedUse { key: "audio_second", per_million: self.audio_second, count: used.audio_seconds * 1_000_000 }
        };
        let uses = [
            PricedUse { key: "input", per_million: self.input, count: used.input_tokens - used.cached_tokens },
            PricedUse { key: "cached", per_million: self.cached.or(self.input), count: used.cached_tokens },
            PricedUse { key: "output", per_million: self.output, count: used.output_tokens },
            audio,
        ];
        uses.into_iter().filter(|part| part.count > 0).map(PricedUse::amount)
    }
}

struct PricedUse {
    key: &'static str,
    per_million: Option<Money>,
    count: u128,
}

impl PricedUse {
    fn amount(self) -> Result<Money, Unpriced> {
        let price = self.per_million.ok_or(Unpriced::Missing(self.key))?;
        price.for_tokens(self.count).ok_or(Unpriced::TooLarge)
    }
}

/// What the operator pays.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Costs {
    pub pools: BTreeMap<String, PoolCost>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PoolCost {
    /// For the whole pool.
    pub hourly: Money,
    /// Per million output tokens.
    pub target: Option<Money>,
}
