//! What shards know of the configuration and the fleet.
//!
//! Only the poller writes it, by swapping in immutable snapshots; shards read them without locks.
//! The [`Table`] changes with the configuration, and each pool's [`Replicas`] with every poll.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use ahash::AHashMap;
use arc_swap::ArcSwap;
use scheduler::replica::{Candidate, ReplicaId};
use serde_json::{Value, json};

use crate::api::error::{ApiError, Code, quote};
use crate::prompt::Tokenizer;
use crate::settings::Limits;

#[derive(Default)]
pub struct Table {
    /// By every name that a client may use.
    pub models: BTreeMap<String, Arc<Model>>,
    pub limits: Limits,
    /// When the gateway started, in Unix seconds.
    pub created: u64,
}

pub struct Model {
    /// The name that the client used.
    pub name: Arc<str>,
    /// The name that the replicas know.
    pub served_name: String,
    pub pool: Arc<Pool>,
}

pub struct Pool {
    pub name: Arc<str>,
    pub tokenizer: Option<Arc<Tokenizer>>,
    /// What one image, clip or recording counts as.
    pub media_tokens: u32,
    pub replicas: Arc<ArcSwap<Replicas>>,
    pub admission: Arc<scheduler::pool::Pool>,
}

#[derive(Default)]
pub struct Replicas {
    pub candidates: Vec<Candidate>,
    pub endpoints: AHashMap<ReplicaId, Arc<Endpoint>>,
    /// The longest context that any replica takes.
    pub max_model_len: Option<u32>,
}

/// Where to reach a replica. The poller has resolved its name, since DNS would block a shard.
#[derive(Debug, PartialEq)]
pub struct Endpoint {
    pub address: SocketAddr,
    /// What goes before a route's path: empty, or starting with a slash.
    pub base_path: String,
    /// Header lines for every request, such as `Host`.
    pub headers: Vec<u8>,
}

impl Table {
    /// Like vLLM, a gateway with one pool needs no `model`.
    pub fn resolve(&self, name: Option<&str>) -> Result<&Arc<Model>, ApiError> {
        let Some(first) = self.models.values().next() else {
            return Err(ApiError::new(Code::NoHealthyReplica, "No replica has said yet which model it serves."));
        };
        let error = match name {
            Some(name) => match self.models.get(name) {
                Some(model) => return Ok(model),
                None => ApiError::new(Code::ModelNotFound, format!("The model {} does not exist.", quote(name))),
            },
            None if self.models.values().all(|model| Arc::ptr_eq(&model.pool, &first.pool)) => return Ok(first),
            None => ApiError::new(Code::InvalidField, "`model` is required."),
        };
        Err(error.with_param("model"))
    }

    /// The answer to `GET /v1/models`, which needs no replica.
    pub fn list_models(&self) -> Value {
        let describe = |model: &Arc<Model>| {
            json!({
                "id": model.name,
                "object": "model",
                "created": self.created,
                "owned_by": "expediter",
                "max_model_len": model.pool.replicas.load().max_model_len,
            })
        };
        json!({"object": "list", "data": self.models.values().map(describe).collect::<Vec<_>>()})
    }
}
