//! A name that spreads requests over pools, and moves them on when a pool cannot serve them.

use std::sync::Arc;

use scheduler::Time;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::pool::Model;
use super::tenant::Tenant;
use crate::api::defaults::Defaults;
use crate::reporting::record::Lack;

pub struct Alias {
    pub sides: Vec<AliasSide>,
    pub fallback: Vec<Arc<Model>>,
    pub defaults: Defaults,
}

/// One of the pools over which an alias spreads requests.
pub struct AliasSide {
    pub model: Arc<Model>,
    /// Above zero.
    pub weight: f64,
}

/// Where a request may still go, in order.
#[derive(Default)]
pub struct Spares {
    fallback: Vec<Arc<Model>>,
    /// These take the request only from a pool that is down, so that an overload does not all land on a canary.
    sides: Vec<Arc<Model>>,
}

impl Alias {
    pub fn side_models(&self) -> impl Iterator<Item = &Arc<Model>> {
        self.sides.iter().map(|side| &side.model)
    }

    /// By weighted rendezvous hashing, so that a change of weights moves no more conversations than it must.
    pub fn choose(&self, conversation: u64, tenant: &Tenant) -> Option<(Arc<Model>, Spares)> {
        let distance = |side: &AliasSide| {
            let hash = xxh3_64_with_seed(side.model.pool.name.as_bytes(), conversation);
            let uniform = hash as f64 / u64::MAX as f64;
            -uniform.ln() / side.weight
        };
        let mut sides = Vec::from_iter(self.sides.iter().filter(|side| side.model.is_open_to(tenant)));
        sides.sort_by(|a, b| distance(a).total_cmp(&distance(b)));
        let mut sides = sides.into_iter().map(|side| Arc::clone(&side.model));
        let own = sides.next()?;
        let fallback =
            self.fallback.iter().filter(|model| model.is_open_to(tenant) && model.pool.name != own.pool.name);
        let spares = Spares { fallback: fallback.cloned().collect(), sides: sides.collect() };
        Some((own, spares))
    }
}

impl Spares {
    /// Leaves out the pools that could not serve the request.
    pub fn retain(&mut self, can_serve: impl Fn(&Model) -> bool) {
        self.fallback.retain(|model| can_serve(model));
        self.sides.retain(|model| can_serve(model));
    }

    /// The spares that make up for what `own` lacks, whether or not they are up.
    pub fn for_lack<'a>(&'a self, own: &Model, lack: Lack) -> impl Iterator<Item = &'a Arc<Model>> + use<'a> {
        let sides = if lack == Lack::Down { &self.sides[..] } else { &[] };
        let context_to_exceed = if lack == Lack::Context { own.pool.max_model_len() } else { None };
        let is_long_enough = move |model: &&Arc<Model>| {
            let Some(too_short) = context_to_exceed else { return true };
            // A pool with no replica has no known context, and may have a longer one.
            model.pool.max_model_len().is_none_or(|context| context > too_short)
        };
        self.fallback.iter().chain(sides).filter(is_long_enough)
    }

    pub fn find(&self, own: &Model, lack: Lack, now: Time) -> Option<&Arc<Model>> {
        self.for_lack(own, lack).find(|model| model.pool.is_up(now))
    }

    /// No pool is tried twice.
    pub fn remove(&mut self, tried: &Model) {
        self.retain(|model| model.pool.name != tried.pool.name);
    }
}
