//! What the configuration says of one replica.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use rustls::pki_types::ServerName;
use scheduler::adapters::Source;
use shard::table::pool::Peer;
use shard::wire::http::fields::write_field;

use crate::config::ReplicaConfig;
use crate::fleet::probe::{Access, Prober};

/// A reload replaces this, and keeps all else that is known of the replica.
#[derive(Clone)]
pub struct ReplicaSpec {
    /// With the pool's defaults filled in.
    pub config: ReplicaConfig,
    /// Which of the host's addresses this is, where each is a replica.
    pub ip: Option<IpAddr>,
    pub model: String,
    pub adapters: Arc<[Source]>,
    pub adapter_slots: Option<u32>,
    pub follows_kv_events: bool,
    pub is_local: bool,
    pub access: Access,
    pub prober: Prober,
}

impl ReplicaSpec {
    /// What `expediter drain` calls the replica. Records and metrics add `#RANK` if it is data-parallel.
    pub fn name(&self) -> String {
        match self.ip {
            Some(ip) => self.config.url.at(ip).to_string(),
            None => self.config.url.to_string(),
        }
    }

    pub fn adapter(&self, name: &str) -> Option<&Source> {
        self.adapters.iter().find(|source| source.name == name)
    }

    /// How shards connect to the replica, once it has answered at `address`.
    pub(super) fn peer(&self, address: SocketAddr) -> Peer {
        let url = &self.config.url;
        let mut tls = None;
        if let Some(config) = &self.access.tls
            && url.is_https()
        {
            let name = ServerName::try_from(url.host().to_owned()).unwrap_or_else(|_| address.ip().into());
            tls = Some((Arc::clone(config), name));
        }
        Peer { address, tls }
    }

    /// The header lines of every request to the replica.
    pub(super) fn headers(&self) -> Vec<u8> {
        let mut headers = Vec::new();
        write_field(&mut headers, "host", self.config.url.authority());
        if let Some(key) = &self.access.api_key {
            write_field(&mut headers, "authorization", format!("Bearer {}", key.expose()));
        }
        headers
    }
}
