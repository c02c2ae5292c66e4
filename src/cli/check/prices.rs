//! Prices that would leave a bill blank or wrong.

use shard::limits::money::Money;

use super::Findings;
use crate::config::usage::Prices;
use crate::config::{Config, suggest};

/// No model costs so little for a million tokens, and none so much for one.
const LEAST_PRICE: &str = "0.0002";

/// All are warnings, since last month's bill may need the price of a pool that is gone.
pub fn check(config: &Config, findings: &mut Findings) {
    let prices = &config.usage.prices;
    for list in prices.all() {
        for name in list.pools.keys() {
            check_pool_name(config, "prices", name, findings);
        }
    }
    for name in config.usage.costs.pools.keys() {
        check_pool_name(config, "costs", name, findings);
    }
    for list in prices.all() {
        for name in list.adapters.keys() {
            check_adapter_name(config, name, findings);
        }
    }
    for name in config.pools.keys() {
        let has_price = prices.all().any(|list| list.pools.contains_key(name));
        if !has_price && !prices.is_empty() {
            let what = format!("the pool `{name}` has no price, so its bills will be blank");
            findings.warning(what, "add it to [usage.prices.pools]");
        }
    }
    for name in prices.tier_names() {
        if let Err(mistake) = config.check_tier_name(name) {
            findings.warning(format!("[usage.prices.tiers] {mistake}"), "use the name in [tiers.NAME]");
        }
    }
    check_units(prices, findings);
}

fn check_pool_name(config: &Config, table: &str, name: &String, findings: &mut Findings) {
    if config.pools.contains_key(name) {
        return;
    }
    let owner = config.pools.iter().find(|(_, pool)| pool.model == *name || pool.aliases.contains(name));
    let hint = match owner {
        Some((pool, _)) => format!(", but a name of the pool `{pool}`"),
        None => suggest(name, config.pools.keys().map(String::as_str)),
    };
    let what = format!("[usage.{table}.pools] has `{name}`, which is no pool{hint}");
    findings.warning(what, "use the name in [pools.NAME]");
}

fn check_adapter_name(config: &Config, name: &str, findings: &mut Findings) {
    let adapters = || config.pools.values().flat_map(|pool| pool.adapters.keys()).map(String::as_str);
    if adapters().any(|adapter| adapter == name) {
        return;
    }
    let what = format!("[usage.prices.adapters] has `{name}`, which is no adapter{}", suggest(name, adapters()));
    findings.warning(what, "use the name in [pools.POOL.adapters.NAME]");
}

fn check_units(prices: &Prices, findings: &mut Findings) {
    let least: Money = LEAST_PRICE.parse().expect("it is an amount");
    for (name, price) in prices.all().flat_map(|list| list.pools.iter().chain(list.adapters)) {
        let mut amounts = [price.input, price.cached, price.output].into_iter().flatten();
        if let Some(tiny) = amounts.find(|&amount| amount > Money::default() && amount < least) {
            findings.warning(
                format_args!("`{name}` has the price {tiny}, which looks like one per token"),
                "write prices per million tokens",
            );
        }
    }
}
