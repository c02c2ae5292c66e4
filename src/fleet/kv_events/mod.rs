//! Keeps the prefix maps of one replica's engines in step with the KV events that they publish.
//!
//! Events only sharpen a map that works without them, so no failure here touches a request.

mod decode;
mod source;
mod subscriber;
mod zmtp;

use std::net::IpAddr;
use std::num::NonZeroU16;

use futures_util::future::join_all;
use scheduler::engine::{Capacity, EngineId};
use scheduler::health::Verdict;

use self::subscriber::Subscriber;
use super::engine::EngineState;
use super::handle::ReplicaHandle;
use super::replica::ReplicaState;
use super::subscription::Subscription;

/// All that subscribers take for granted. They start again when any of it changes.
#[derive(PartialEq)]
struct Premises {
    ip: IpAddr,
    events_port: Option<NonZeroU16>,
    replay_port: Option<NonZeroU16>,
    restarts: u64,
    engines: Vec<EnginePremises>,
}

/// A new capacity or block size means a new map.
#[derive(PartialEq)]
struct EnginePremises {
    id: EngineId,
    capacity: Option<Capacity>,
    block_tokens: usize,
}

impl Premises {
    /// `None` while no events are wanted. A host that vanishes closes no connection, but it fails its probes.
    fn of(replica: &ReplicaState) -> Option<Self> {
        if !replica.spec.follows_kv_events || replica.health.verdict() != Verdict::Up {
            return None;
        }
        let of_engine = |EngineState { candidate, .. }: &EngineState| EnginePremises {
            id: candidate.engine.id,
            capacity: candidate.capacity,
            block_tokens: candidate.prefixes.block_tokens(),
        };
        Some(Self {
            ip: replica.address?.ip(),
            events_port: replica.spec.config.kv_events_port,
            replay_port: replica.spec.config.kv_replay_port,
            restarts: replica.restarts,
            engines: replica.engines.iter().map(of_engine).collect(),
        })
    }
}

/// Ends when the replica is gone.
pub(super) async fn follow(handle: &ReplicaHandle) -> Option<()> {
    loop {
        let premises = handle.with(|replica| Premises::of(replica))?;
        let mut subscribers = Vec::new();
        handle.with(|replica| {
            for engine in &mut replica.engines {
                engine.kv_events = Subscription::default();
                if let Some(premises) = &premises {
                    subscribers.push(Subscriber::new(handle, premises.ip, engine));
                }
            }
        })?;
        tokio::select! {
            change = await_change(handle, &premises) => change?,
            _ = join_all(subscribers.into_iter().map(Subscriber::run)), if premises.is_some() => return None,
        }
    }
}

async fn await_change(handle: &ReplicaHandle, premises: &Option<Premises>) -> Option<()> {
    while handle.with(|replica| Premises::of(replica))? == *premises {
        tokio::time::sleep(handle.interval()?).await;
    }
    Some(())
}
