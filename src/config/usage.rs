//! The `[usage]` table.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use jiff::civil::Date;
use jiff::tz::Offset;
use serde::Deserialize;
use shard::api::event::Usage;
use shard::reporting::journal::OnFailure;
use shard::table::tenant::Tariff;
use shard::vllm::TOKENS_PER_AUDIO_SECOND;

use super::redis::RedisConfig;
use super::values::Retention;
use shard::limits::money::Money;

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
    /// Each in place of the same price above, for that tenant.
    pub tenants: BTreeMap<String, Rates>,
    /// Each in place of the same price before, from the start of that day in UTC.
    pub from: BTreeMap<Date, Change>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Change {
    pools: BTreeMap<String, Price>,
    adapters: BTreeMap<String, Price>,
    tenants: BTreeMap<String, Rates>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rates {
    pools: BTreeMap<String, Price>,
    adapters: BTreeMap<String, Price>,
}

/// The prices of pools, and those of adapters.
type Lists<'a> = [&'a BTreeMap<String, Price>; 2];

impl Prices {
    pub fn is_empty(&self) -> bool {
        self.all().all(|lists| lists.iter().all(|list| list.is_empty()))
    }

    /// A tenant's own price comes before everyone's. An adapter with neither has its pool's.
    pub fn find(&self, tenant: &str, pool: Option<&str>, adapter: Option<&str>, day: Date) -> Option<&Price> {
        let own = self.until(day).filter_map(|(_, tenants)| tenants.get(tenant)).map(|own| [&own.pools, &own.adapters]);
        let lists = own.chain(self.until(day).map(|(lists, _)| lists));
        let find = |kind: usize, name: &str| lists.clone().find_map(|lists| lists[kind].get(name));
        adapter.and_then(|name| find(1, name)).or_else(|| find(0, pool?))
    }

    /// The first day with the prices of `day`.
    pub fn era(&self, day: Date) -> Date {
        self.from.range(..=day).next_back().map_or(Date::MIN, |(first, _)| *first)
    }

    /// Of every date and every tenant.
    pub fn all(&self) -> impl Iterator<Item = Lists<'_>> {
        self.until(Date::MAX)
            .flat_map(|(lists, tenants)| tenants.values().map(|own| [&own.pools, &own.adapters]).chain([lists]))
    }

    /// The latest first.
    fn until(&self, day: Date) -> impl Iterator<Item = (Lists<'_>, &BTreeMap<String, Rates>)> + Clone {
        let changes =
            self.from.range(..=day).rev().map(|(_, change)| ([&change.pools, &change.adapters], &change.tenants));
        changes.chain([([&self.pools, &self.adapters], &self.tenants)])
    }
}

impl Tariff for Prices {
    fn price(&self, tenant: &str, pool: &str, adapter: Option<&str>, usage: Usage, time: SystemTime) -> Option<Money> {
        let day = Offset::UTC.to_datetime(time.try_into().unwrap_or_default()).date();
        let used = Used {
            input_tokens: usage.input_tokens.into(),
            cached_tokens: usage.cached_tokens.unwrap_or(0).min(usage.input_tokens).into(),
            output_tokens: usage.output_tokens.into(),
            audio_seconds: usage.audio_seconds.unwrap_or(0).into(),
        };
        // A part that has no price must not make the others free.
        let parts = self.find(tenant, Some(pool), adapter, day)?.parts(used).flatten();
        Some(parts.fold(Money::default(), |sum, part| sum.checked_add(part).unwrap_or(sum)))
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
pub struct Used {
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
    pub fn amount(&self, used: Used) -> Result<Money, Unpriced> {
        self.parts(used).try_fold(Money::default(), |sum, part| sum.checked_add(part?).ok_or(Unpriced::TooLarge))
    }

    fn parts(&self, used: Used) -> impl Iterator<Item = Result<Money, Unpriced>> {
        let parts = [
            ("input", self.input, used.input_tokens - used.cached_tokens),
            ("cached", self.cached.or(self.input), used.cached_tokens),
            ("output", self.output, used.output_tokens),
            match (self.audio_second, self.input) {
                (None, Some(input)) => ("input", Some(input), used.audio_seconds * u128::from(TOKENS_PER_AUDIO_SECOND)),
                (price, _) => ("audio_second", price, used.audio_seconds * 1_000_000),
            },
        ];
        let amount = |(key, price, count): (_, Option<Money>, _)| {
            price.ok_or(Unpriced::Missing(key))?.for_tokens(count).ok_or(Unpriced::TooLarge)
        };
        parts.into_iter().filter(|(.., count)| *count > 0).map(amount)
    }
}

/// What the operator pays.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Costs {
    pub pools: BTreeMap<String, Cost>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cost {
    /// For the whole pool.
    pub hourly: Money,
    /// Per million output tokens.
    pub target: Option<Money>,
}
