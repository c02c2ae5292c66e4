//! Prices that would leave a bill blank or wrong.

use super::Findings;
use crate::config::{Config, suggest};
use shard::limits::money::Money;

/// No model costs so little for a million tokens, and none so much for one.
const LEAST_PRICE: &str = "0.0002";

/// All are warnings, since last month's bill may need the price of a pool that is gone.
pub fn check(config: &Config, findings: &mut Findings) {
    let (prices, pools) = (&config.usage.prices, || config.pools.keys().map(String::as_str));
    for (table, name) in prices
        .all()
        .flat_map(|[pools, _]| pools.keys())
        .map(|name| ("prices", name))
        .chain(config.usage.costs.pools.keys().map(|name| ("costs", name)))
    {
        let owner = config.pools.iter().find(|(_, pool)| pool.model == *name || pool.aliases.contains(name));
        let hint =
            owner.map_or_else(|| suggest(name, pools()), |(pool, _)| format!(", but a name of the pool `{pool}`"));
        if !config.pools.contains_key(name) {
            findings.warning(
                format_args!("[usage.{table}.pools] has `{name}`, which is no pool{hint}"),
                "use the name in [pools.NAME]",
            );
        }
    }
    let adapters = || config.pools.values().flat_map(|pool| pool.adapters.keys()).map(String::as_str);
    for name in
        prices.all().flat_map(|[_, adapters]| adapters.keys()).filter(|name| adapters().all(|adapter| adapter != *name))
    {
        let what = format!("[usage.prices.adapters] has `{name}`, which is no adapter{}", suggest(name, adapters()));
        findings.warning(what, "use the name in [pools.POOL.adapters.NAME]");
    }
    for name in pools().filter(|name| !prices.is_empty() && prices.all().all(|[pools, _]| !pools.contains_key(*name))) {
        findings.warning(
            format_args!("the pool `{name}` has no price, so its bills will be blank"),
            "add it to [usage.prices.pools]",
        );
    }
    let least: Money = LEAST_PRICE.parse().expect("it is an amount");
    for (name, price) in prices.all().flatten().flatten() {
        let mut amounts = [price.input, price.cached, price.output].into_iter().flatten();
        if let Some(tiny) = amounts.find(|&amount| amount > Money::default() && amount < least) {
            findings.warning(
                format_args!("`{name}` has the price {tiny}, which looks like one per token"),
                "write prices per million tokens",
            );
        }
    }
}
