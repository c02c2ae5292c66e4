//! A pool as shards see it: the models that it serves, its replicas, and how to reach them.

use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::SystemTime;

use ahash::AHashMap;
use arc_swap::ArcSwap;
use futures_channel::{mpsc, oneshot};
use rustls::pki_types::ServerName;
use scheduler::Time;
use scheduler::adapters::Source;
use scheduler::candidate::Candidate;
use scheduler::engine::EngineId;
use scheduler::retry::{RetryCredit, RetryPolicy};

use super::tenant::{Caller, Purchase, Tenant};
use super::waiting::WaitingRoom;
use crate::api::event::Usage;
use crate::limits::money::Money;
use crate::limits::weights::Weights;
use crate::prompt::Tokenizer;

pub struct Model {
    /// The name that the client used.
    pub name: Arc<str>,
    /// The name that the replicas know.
    pub served_name: String,
    /// What its prefixes are filed under: see [`cache_name`].
    pub cache_name: String,
    pub adapter: Option<Adapter>,
    pub pool: Arc<Pool>,
}

impl Model {
    /// An adapter is private: being named for it is what counts, whatever its pool.
    pub fn is_open_to(&self, tenant: &Tenant) -> bool {
        match &self.adapter {
            Some(adapter) => tenant.is_anonymous || adapter.tenants.contains(&*tenant.name),
            None => tenant.pools.as_ref().is_none_or(|pools| pools.contains(&*self.pool.name)),
        }
    }

    /// `None` if the model has no price for that caller.
    pub fn price(&self, caller: &Caller, usage: Usage, time: SystemTime) -> Option<Money> {
        let adapter = if self.adapter.is_some() { Some(&*self.name) } else { None };
        let tier = caller.tier.as_ref().map(|tier| &*tier.name);
        let purchase = Purchase { tenant: &caller.tenant.name, tier, pool: Some(&self.pool.name), adapter };
        caller.tenant.tariff.as_ref()?.price(purchase, usage, time)
    }
}

pub struct Adapter {
    pub source: Source,
    pub tenants: BTreeSet<String>,
}

/// An adapter's blocks belong to its weights, and so to its path as well as its name.
pub fn cache_name(model: &str, adapter: Option<&Source>) -> String {
    match adapter {
        Some(adapter) => format!("{}\n{}", adapter.name, adapter.path),
        None => model.to_owned(),
    }
}

pub struct Pool {
    pub name: Arc<str>,
    pub tokenizer: Option<Arc<Tokenizer>>,
    /// What one image, clip or recording counts as.
    pub media_tokens: u32,
    pub weights: Weights,
    pub retry_policy: RetryPolicy,
    /// Whether a broken stream goes on at another replica.
    pub resumes: bool,
    pub dispatch: Arc<Dispatch>,
}

impl Pool {
    pub fn max_model_len(&self) -> Option<u32> {
        self.dispatch.replicas.load().max_model_len
    }

    pub fn is_up(&self, now: Time) -> bool {
        self.dispatch.replicas.load().candidates.iter().any(|candidate| candidate.is_live(now))
    }
}

/// The part of a pool that outlives reloads.
pub struct Dispatch {
    pub replicas: Arc<ArcSwap<Replicas>>,
    pub scheduler: Arc<scheduler::Scheduler>,
    pub waiting_room: WaitingRoom,
    pub retry_credit: RetryCredit,
}

#[derive(Default)]
pub struct Replicas {
    pub candidates: Vec<Candidate>,
    pub endpoints: AHashMap<EngineId, Arc<Endpoint>>,
    /// The longest context that any replica takes.
    pub max_model_len: Option<u32>,
    /// One of [`KINDS`](crate::vllm::KINDS), if a replica has shown it.
    pub kind: Option<&'static str>,
    /// Whether any replica is too old to heed `cache_salt` on the Messages API.
    pub ignores_messages_salt: bool,
    pub has_prefillers: bool,
}

/// How to reach one engine.
pub struct Endpoint {
    pub peer: Peer,
    /// What goes before a route's path: empty, or starting with a slash.
    pub base_path: String,
    /// Header lines for every request, such as `Host` and the replica's own key.
    pub headers: Vec<u8>,
    /// Each need comes from a request that holds a grant, so admission bounds their number.
    pub adapter_needs: mpsc::UnboundedSender<AdapterNeed>,
}

/// The other end of a connection. The poller has resolved its name, since DNS would block a shard.
#[derive(Clone)]
pub struct Peer {
    pub address: SocketAddr,
    pub tls: Option<(Arc<rustls::ClientConfig>, ServerName<'static>)>,
}

/// A connection serves only the name and the authorities that it was verified against.
#[derive(PartialEq, Hash)]
struct PeerIdentity<'a> {
    address: SocketAddr,
    tls_config: Option<*const rustls::ClientConfig>,
    server_name: Option<&'a ServerName<'static>>,
}

impl Peer {
    fn identity(&self) -> PeerIdentity<'_> {
        PeerIdentity {
            address: self.address,
            tls_config: self.tls.as_ref().map(|(config, _)| Arc::as_ptr(config)),
            server_name: self.tls.as_ref().map(|(_, name)| name),
        }
    }
}

impl PartialEq for Peer {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Peer {}

impl Hash for Peer {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

/// Asks the poller to load an adapter, and to say whether that worked.
pub struct AdapterNeed {
    pub source: Source,
    pub loaded: oneshot::Sender<bool>,
}
