//! What shards know of the configuration and the fleet.
//!
//! Only the poller writes here, by swapping in immutable snapshots; shards read them without locks.
//! The [`Table`] changes with the configuration, and each pool's [replicas](crate::table::pool::Replicas) with every poll.

pub mod alias;
mod key_trie;
pub mod keys;
pub mod last_use;
pub mod pool;
pub mod sign_in;
pub mod tenant;
pub mod tier;
pub mod waiting;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};

use self::alias::Alias;
use self::pool::Model;
use self::sign_in::TokenChecker;
use self::tenant::Tenant;
use crate::api::error::{ApiError, Code, quote};
use crate::reporting::journal::Journal;
use crate::reporting::trace::Tracer;
use crate::settings::Limits;
use crate::wire::proxy::Proxies;

#[derive(Default)]
pub struct Table {
    /// With `aliases`, every name that a client may use.
    pub models: BTreeMap<String, Arc<Model>>,
    pub aliases: BTreeMap<String, Alias>,
    pub journal: Option<Arc<Journal>>,
    pub tracer: Option<Arc<Tracer>>,
    /// Set if people may sign in.
    pub sign_in: Option<Arc<dyn TokenChecker>>,
    pub limits: Limits,
    pub proxies: Proxies,
    /// Toward clients.
    pub tls: Option<Arc<rustls::ServerConfig>>,
    /// The origins whose pages may call the gateway, or `*`.
    pub cors_origins: Vec<String>,
    /// Why the gateway should not get traffic yet, if it should not.
    pub unready: Option<String>,
    /// When the gateway started, in Unix seconds.
    pub created: u64,
}

impl Table {
    /// A model that the tenant may not use does not exist for it. Like vLLM, a gateway that
    /// offers just one pool needs no `model`.
    pub fn resolve(&self, name: Option<&str>, tenant: &Tenant) -> Result<&Arc<Model>, ApiError> {
        if self.is_empty() {
            return Err(ApiError::new(Code::NoHealthyReplica, "No replica has said yet which model it serves."));
        }
        let Some(name) = name else {
            let required = || ApiError::new(Code::InvalidField, "`model` is required.").with_param("model");
            return self.model_of_only_pool(tenant).ok_or_else(required);
        };
        self.find(name, tenant).ok_or_else(|| {
            let message = format!("The model {} does not exist.", quote(name));
            ApiError::new(Code::ModelNotFound, message).with_param("model").with_asked(name)
        })
    }

    /// For an alias, this gives the first of its sides that the tenant may use.
    fn find(&self, name: &str, tenant: &Tenant) -> Option<&Arc<Model>> {
        if let Some(model) = self.models.get(name)
            && model.is_open_to(tenant)
        {
            return Some(model);
        }
        self.aliases.get(name)?.side_models().find(|model| model.is_open_to(tenant))
    }

    fn model_of_only_pool(&self, tenant: &Tenant) -> Option<&Arc<Model>> {
        let mut bases = self.offered_to(tenant).filter(|model| model.adapter.is_none());
        let first = bases.next()?;
        let is_only_pool = bases.all(|model| Arc::ptr_eq(&model.pool, &first.pool));
        is_only_pool.then_some(first)
    }

    pub fn is_empty(&self) -> bool {
        self.models.is_empty() && self.aliases.is_empty()
    }

    /// The model that an adapter adapts. Any other model is its own base.
    pub fn base_of<'a>(&'a self, model: &'a Arc<Model>) -> &'a Arc<Model> {
        let mut bases = self.models.values().filter(|other| other.adapter.is_none());
        bases.find(|base| Arc::ptr_eq(&base.pool, &model.pool)).unwrap_or(model)
    }

    /// Every model that a request of this tenant could start at.
    pub fn open_to(&self, tenant: &Tenant) -> impl Iterator<Item = &Arc<Model>> {
        let sides = self.aliases.values().flat_map(Alias::side_models);
        self.models.values().chain(sides).filter(|model| model.is_open_to(tenant))
    }

    fn offered_to(&self, tenant: &Tenant) -> impl Iterator<Item = &Arc<Model>> {
        let aliases = self.aliases.keys().filter_map(|name| self.find(name, tenant));
        self.models.values().filter(|model| model.is_open_to(tenant)).chain(aliases)
    }

    /// The answer to `GET /v1/models` or `GET /v1/models/{name}`, which needs no replica.
    pub fn show_models(&self, name: Option<&str>, tenant: &Tenant) -> Result<Value, ApiError> {
        if name.is_some() {
            return Ok(self.describe(self.resolve(name, tenant)?));
        }
        let models = Vec::from_iter(self.offered_to(tenant).map(|model| self.describe(model)));
        let first_id = models.first().map(|model| &model["id"]);
        let last_id = models.last().map(|model| &model["id"]);
        Ok(json!({"object": "list", "data": models, "has_more": false, "first_id": first_id, "last_id": last_id}))
    }

    pub fn started(&self) -> jiff::Timestamp {
        jiff::Timestamp::from_second(self.created as i64).unwrap_or_default()
    }

    /// With OpenAI's fields and Anthropic's.
    fn describe(&self, model: &Model) -> Value {
        json!({
            "id": model.name,
            "object": "model",
            "created": self.created,
            "owned_by": "expediter",
            "max_model_len": model.pool.max_model_len(),
            "kind": model.pool.dispatch.replicas.load().kind,
            "type": "model",
            "display_name": model.name,
            "created_at": self.started(),
        })
    }
}
