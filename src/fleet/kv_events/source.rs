//! Where an engine publishes its KV events.
//!
//! Only ports are taken from the replica's word. The host is always the one that answers its probes,
//! so a replica cannot send the gateway elsewhere.

use std::collections::BTreeMap;
use std::num::NonZeroU16;

use anyhow::{Context, Result};
use serde::Deserialize;
use shard::vllm::path::KV_EVENT_SOURCES;

use crate::config::ReplicaConfig;
use crate::fleet::probe::{ProbeError, Prober};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ports {
    pub events: u16,
    pub replay: Option<u16>,
}

#[derive(Deserialize)]
struct Listed {
    endpoint: String,
    replay_endpoint: Option<String>,
}

/// `None` if the engine publishes nothing, or is too old to say.
pub async fn find(config: &ReplicaConfig, prober: &Prober, rank: Option<u32>) -> Result<Option<Ports>> {
    if let Some(events) = config.kv_events_port {
        return configured(events, config.kv_replay_port, rank).map(Some);
    }
    match prober.get(KV_EVENT_SOURCES).await {
        Ok((_, page)) => listed(&page, rank).context(KV_EVENT_SOURCES),
        Err(ProbeError::Status(404, _)) => Ok(None),
        Err(error) => Err(error).context(KV_EVENT_SOURCES),
    }
}

/// Each engine of a data-parallel server adds its rank to the ports.
fn configured(events: NonZeroU16, replay: Option<NonZeroU16>, rank: Option<u32>) -> Result<Ports> {
    let own = |port: NonZeroU16| {
        u16::try_from(u32::from(port.get()) + rank.unwrap_or(0)).context("the port plus the rank is past 65535")
    };
    Ok(Ports { events: own(events)?, replay: replay.map(own).transpose()? })
}

fn listed(page: &[u8], rank: Option<u32>) -> Result<Option<Ports>> {
    let sources: BTreeMap<u32, Listed> = serde_json::from_slice(page)?;
    let source = match rank {
        Some(rank) => sources.get(&rank),
        // A server with one engine may still be a later rank of a larger deployment.
        None => sources.values().next(),
    };
    let Some(source) = source else { return Ok(None) };
    let events = tcp_port(&source.endpoint).context("the endpoint is not a TCP port")?;
    Ok(Some(Ports { events, replay: source.replay_endpoint.as_deref().and_then(tcp_port) }))
}

fn tcp_port(endpoint: &str) -> Option<u16> {
    let (_, port) = endpoint.strip_prefix("tcp://")?.rsplit_once(':')?;
    port.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rank_has_its_own_ports() {
        let page = br#"{"2":{"endpoint":"tcp://*:7002","replay_endpoint":"tcp://[::]:8002"},
            "3":{"endpoint":"tcp://*:7003","replay_endpoint":null}, "4":{"endpoint":"ipc:///run/kv:1"}}"#;
        assert_eq!(listed(page, None).unwrap(), Some(Ports { events: 7002, replay: Some(8002) }));
        assert_eq!(listed(page, Some(3)).unwrap(), Some(Ports { events: 7003, replay: None }));
        assert!(listed(page, Some(4)).is_err());
        assert_eq!(listed(b"{}", None).unwrap(), None);

        let ports = configured(NonZeroU16::MIN, NonZeroU16::new(10), Some(2)).unwrap();
        assert_eq!(ports, Ports { events: 3, replay: Some(12) });
        assert!(configured(NonZeroU16::MAX, None, Some(1)).is_err());
    }
}
