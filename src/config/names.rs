//! Which pool each model name leads to.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};

use super::{AliasConfig, Config, PoolConfig};

impl Config {
    /// The pool of each name that leads straight to one.
    pub fn model_names(&self) -> Result<BTreeMap<&str, &str>> {
        let mut pool_of = BTreeMap::new();
        for (name, pool) in &self.pools {
            for model in self.names_of(name, pool)? {
                ensure!(!model.trim().is_empty(), "[pools.{name}] has an empty model or alias");
                if let Some(other) = pool_of.insert(model.as_str(), name.as_str())
                    && other != name
                {
                    bail!("`{model}` leads to both [pools.{other}] and [pools.{name}]");
                }
            }
        }
        pool_of.retain(|model, _| !self.aliases.contains_key(*model));
        Ok(pool_of)
    }

    /// The pool's model if it owns that, its aliases, and its adapters.
    fn names_of<'a>(&self, name: &str, pool: &'a PoolConfig) -> Result<Vec<&'a String>> {
        let mut names = Vec::new();
        if self.owns_model(pool)? {
            names.push(&pool.model);
        }
        names.extend(&pool.aliases);
        names.extend(pool.adapters.keys());
        ensure!(
            !names.is_empty() || self.is_aliased(name),
            "[pools.{name}] does not own its model, so it needs an alias or an adapter"
        );
        for model in pool.aliases.iter().chain([&pool.model]) {
            ensure!(
                !pool.adapters.contains_key(model),
                "[pools.{name}] uses `{model}` for both the model and an adapter"
            );
        }
        Ok(names)
    }

    /// Of several pools that serve a model, one must own its name, unless `[aliases]` leads to them all.
    fn owns_model(&self, pool: &PoolConfig) -> Result<bool> {
        let rivals: Vec<_> = self.pools.iter().filter(|(_, other)| other.model == pool.model).collect();
        if rivals.len() == 1 {
            return Ok(true);
        }
        let is_settled = match rivals.iter().filter(|(_, rival)| rival.owns_model).count() {
            0 => rivals.iter().all(|(name, _)| self.is_aliased(name)),
            1 => true,
            _ => false,
        };
        if !is_settled {
            let tables: Vec<_> = rivals.iter().map(|(name, _)| format!("[pools.{name}]")).collect();
            bail!("{} serve `{}`: set `owns_model = true` in exactly one", tables.join(" and "), pool.model);
        }
        Ok(pool.owns_model)
    }

    /// Whether `[aliases]` leads to the pool, which then needs no name of its own.
    fn is_aliased(&self, pool: &str) -> bool {
        self.aliases.values().flat_map(AliasConfig::pool_names).any(|name| name == pool)
    }
}
