//! Follows one engine's events: it connects, catches up, mends gaps, and starts again after a failure.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use scheduler::blocks;
use scheduler::engine::Engine;
use scheduler::kv_events::{Event, Gap, Mirror};
use scheduler::prefix::PrefixMap;
use tokio::time::{sleep, timeout};

use super::decode::{Owner, decode};
use super::source::{self, Ports};
use super::zmtp::ZmtpSocket;
use crate::fleet::engine::EngineState;
use crate::fleet::handle::ReplicaHandle;
use crate::fleet::subscription::{Subscription, SubscriptionState};

const RETRY: Duration = Duration::from_secs(1);
/// An engine only starts publishing by restarting, which is usually noticed sooner than this.
const LOOK_AGAIN: Duration = Duration::from_secs(60);
/// For a whole replay, which is 10,000 batches at most by default.
const REPLAY_TIMEOUT: Duration = Duration::from_secs(30);
const END_OF_REPLAY: u64 = u64::MAX;

pub struct Subscriber<'a> {
    handle: &'a ReplicaHandle,
    ip: IpAddr,
    rank: Option<u32>,
    engine: Arc<Engine>,
    map: Arc<PrefixMap>,
    mirror: Mirror,
    /// The group of layers that is followed, once an event has shown which one attends to the whole prompt.
    group: Option<u64>,
    /// The newest batch that was not a replay. The number outlasts a connection, since a step back shows a restart.
    last_published: Option<u64>,
}

/// A replay that has come to its end.
struct WholeReplay {
    /// The number of its last batch, if it had any.
    newest: Option<u64>,
}

impl<'a> Subscriber<'a> {
    pub fn new(handle: &'a ReplicaHandle, ip: IpAddr, engine: &EngineState) -> Self {
        Self {
            handle,
            ip,
            rank: engine.rank,
            engine: Arc::clone(engine.engine()),
            map: Arc::clone(&engine.candidate.prefixes),
            mirror: Mirror::default(),
            group: None,
            last_published: None,
        }
    }

    /// Ends only when the replica is gone.
    pub async fn run(mut self) -> Option<Infallible> {
        self.report(|status| status.state = SubscriptionState::Connecting);
        loop {
            let config = self.handle.with(|replica| replica.spec.config.clone())?;
            let prober = self.handle.prober()?;
            let Err(error) = match source::find(&config, &prober, self.rank).await {
                Ok(Some(ports)) => self.follow(ports).await,
                Ok(None) => {
                    self.report(|status| {
                        status.state = SubscriptionState::Unpublished;
                        status.problem = None;
                    });
                    sleep(LOOK_AGAIN).await;
                    continue;
                }
                Err(error) => Err(error),
            };
            self.mirror.handle_loss(&self.map);
            self.note_problem(&error);
            self.report(|status| status.state = SubscriptionState::Connecting);
            sleep(RETRY).await;
        }
    }

    async fn follow(&mut self, ports: Ports) -> Result<Infallible> {
        let replay = ports.replay.map(|port| SocketAddr::new(self.ip, port));
        let mut socket = ZmtpSocket::subscribe((self.ip, ports.events).into()).await?;
        self.report(|status| status.problem = None);
        // A history that ends before what we have seen is another process's.
        if let Some(WholeReplay { newest }) = self.replay(replay, 0).await
            && newest < self.last_published
        {
            self.handle_restart();
            self.replay(replay, 0).await;
        }
        self.report(|status| status.state = SubscriptionState::Subscribed);
        tracing::info!(replica = self.engine.name, "following KV events");
        loop {
            let (sequence, payload) = next_batch(&mut socket).await?;
            if Some(sequence) <= self.last_published {
                self.handle_restart();
            }
            self.last_published = Some(sequence);
            let events = self.decode(&payload);
            if let Err(Gap { replay_from }) = self.mirror.handle_batch(sequence, &events, &self.map) {
                self.replay(replay, replay_from).await;
                self.apply(sequence, &events);
            }
            self.report(|status| status.sequence = status.sequence.max(Some(sequence)));
        }
    }

    /// `None` if the engine offers no replay, or this one fails.
    async fn replay(&mut self, address: Option<SocketAddr>, from: u64) -> Option<WholeReplay> {
        let outcome = timeout(REPLAY_TIMEOUT, self.read_replay(address?, from)).await;
        match outcome.context("it did not end in time").flatten() {
            Ok(replay) => {
                self.report(|status| {
                    status.replays += 1;
                    status.sequence = replay.newest.or(status.sequence);
                });
                Some(replay)
            }
            Err(error) => {
                self.note_problem(&error.context("replay"));
                None
            }
        }
    }

    async fn read_replay(&mut self, address: SocketAddr, from: u64) -> Result<WholeReplay> {
        let mut socket = ZmtpSocket::request(address, from.to_be_bytes()).await?;
        let mut newest = None;
        loop {
            let (sequence, payload) = next_batch(&mut socket).await?;
            if sequence == END_OF_REPLAY {
                return Ok(WholeReplay { newest });
            }
            let events = self.decode(&payload);
            self.apply(sequence, &events);
            newest = Some(sequence);
        }
    }

    /// Whatever is still missing before this batch is lost for good.
    fn apply(&mut self, sequence: u64, events: &[Event]) {
        while self.mirror.handle_batch(sequence, events, &self.map).is_err() {
            self.handle_loss();
        }
    }

    /// A batch that cannot be read keeps its place in the sequence, as an empty one.
    fn decode(&mut self, payload: &[u8]) -> Vec<Event> {
        let root = |Owner { adapter, salt }: Owner| {
            let cache_name = self.handle.with(|replica| replica.cache_name(adapter)).unwrap_or_default();
            blocks::root(&cache_name, salt)
        };
        match decode(payload, &mut self.group, root) {
            Ok(events) => {
                self.check_block_size(&events);
                events
            }
            Err(error) => {
                self.note_problem(&error.into());
                self.handle_loss();
                Vec::new()
            }
        }
    }

    fn check_block_size(&self, events: &[Event]) {
        let size_of = |event: &Event| match event {
            Event::Stored { hashes, token_ids, .. } => token_ids.len().checked_div(hashes.len()),
            _ => None,
        };
        let Some(size) = events.iter().find_map(size_of) else { return };
        if size == 0 || size == self.map.block_tokens() {
            return;
        }
        if !size.is_multiple_of(blocks::BLOCK_TOKENS) {
            self.note_problem(&anyhow!("its blocks have {size} tokens, which is no multiple of 16"));
            return;
        }
        // The engine gets a new map, and with it a new subscriber.
        self.handle.update(|replica| {
            for engine in replica.engines.iter_mut().filter(|engine| engine.rank == self.rank) {
                engine.handle_published_block_size(size as u32, &replica.spec.config);
            }
        });
    }

    fn handle_loss(&mut self) {
        self.mirror.handle_loss(&self.map);
        self.report(|status| status.losses += 1);
    }

    fn handle_restart(&mut self) {
        tracing::info!(replica = self.engine.name, "KV events have started again, so the cache is lost");
        self.mirror = Mirror::default();
        self.last_published = None;
        self.map.clear();
        self.report(|status| status.sequence = None);
    }

    /// Only the first of a run of problems is logged.
    fn note_problem(&self, error: &anyhow::Error) {
        self.report(|status| {
            let is_first = status.problem.is_none();
            status.problem = Some(format!("{error:#}"));
            if is_first {
                tracing::warn!(replica = self.engine.name, cause = status.problem, "KV events are being missed");
            }
        });
    }

    fn report(&self, change: impl FnOnce(&mut Subscription)) {
        self.handle.with(|replica| {
            if let Some(engine) = replica.engines.iter_mut().find(|engine| engine.engine().id == self.engine.id) {
                change(&mut engine.kv_events);
            }
        });
    }
}

impl Drop for Subscriber<'_> {
    /// Nobody would remove what has been confirmed.
    fn drop(&mut self) {
        self.mirror.handle_loss(&self.map);
    }
}

/// A topic or an empty frame may come first, depending on the socket and the engine's version.
async fn next_batch(socket: &mut ZmtpSocket) -> Result<(u64, Vec<u8>)> {
    // One batch for each turn of the loop, however many are buffered, so that polls keep their time.
    tokio::task::yield_now().await;
    let mut frames = socket.receive().await?;
    let payload = frames.pop().unwrap_or_default();
    let Ok(sequence) = frames.pop().unwrap_or_default().try_into() else { bail!("a message has no sequence number") };
    Ok((u64::from_be_bytes(sequence), payload))
}
