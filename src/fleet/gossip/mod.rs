//! Carries each pool's [gossip](scheduler::gossip) between the gateways that share a Redis.
//!
//! It has a thread of its own on the poller core, so that no scrape or admin page delays a bulletin. Shards only wake
//! that thread, through an eventfd.

mod message;
mod roster;
mod stream;

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use anyhow::{Error, Result};
use rustix::event::{EventfdFlags, eventfd};
use scheduler::Time;
use scheduler::gossip::{Bulletin, Gossip};
use shard::clock;
use shard::table::pool::Dispatch;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, oneshot};

use self::message::{Message, ProcessId};
pub use self::roster::OtherGateway;
use self::roster::Roster;
use self::stream::Direction;
pub use self::stream::Stream;
use super::pool::PoolState;
use crate::config::quota::QuotaConfig;
use crate::config::redis::RedisConfig;

/// Messages that Redis has not taken yet. Further ones are dropped, and later ones make up for them.
const MAX_UNSENT: usize = 16;
/// Between two looks, while there is no pool.
const IDLE_WAIT: Duration = Duration::from_secs(1);

/// The thread ends when this is dropped.
pub struct Courier {
    shared: Arc<Shared>,
    _alive: oneshot::Sender<()>,
}

struct Shared {
    process: ProcessId,
    name: String,
    wake: Arc<OwnedFd>,
    /// Locked only on the poller core, and never across an await.
    inner: Mutex<CourierInner>,
}

#[derive(Default)]
struct CourierInner {
    pools: Vec<GossipingPool>,
    /// The pools that there have ever been.
    pool_count: u16,
    roster: Roster,
    /// Why Redis fails, by [`Direction`].
    problems: [Option<String>; 2],
}

struct GossipingPool {
    name: Arc<str>,
    /// A pool that a reload has removed is told of until its last request ends.
    dispatch: Weak<Dispatch>,
    gossip: Gossip,
}

impl Courier {
    /// A Redis that is down is no error. `name` is the gateway's own.
    pub fn start(quota: &QuotaConfig, redis: &RedisConfig, name: &str) -> Result<Self> {
        let shared = Arc::new(Shared {
            process: ProcessId::random(),
            name: name.to_owned(),
            wake: Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?),
            inner: Mutex::default(),
        });
        let stream = Stream::of(quota, redis);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let wake = {
            let _context = runtime.enter();
            // An eventfd reads like a pipe.
            pipe::Receiver::from_owned_fd_unchecked(shared.wake.try_clone()?)?
        };
        let (alive, dropped) = oneshot::channel();
        let for_thread = Arc::clone(&shared);
        crate::process::spawn_vital("gossip".to_owned(), move || {
            runtime.block_on(for_thread.run(&stream, wake, dropped));
            runtime.shutdown_background();
        })?;
        Ok(Self { shared, _alive: alive })
    }

    /// Starts the gossip of those `pools` that have none.
    pub fn add_pools(&self, pools: &[Arc<PoolState>]) {
        let mut inner = self.shared.lock();
        for pool in pools {
            let dispatch = Arc::downgrade(&pool.dispatch);
            if inner.pools.iter().any(|known| known.dispatch.ptr_eq(&dispatch)) {
                continue;
            }
            inner.pool_count = inner.pool_count.wrapping_add(1);
            let sender = self.shared.process.sender(inner.pool_count);
            let wake = Arc::clone(&self.shared.wake);
            let gossip = Gossip::new(sender, Arc::clone(&pool.dispatch.scheduler), move || ring(&wake), clock::now());
            inner.pools.push(GossipingPool { name: Arc::clone(&pool.name), dispatch, gossip });
        }
        ring(&self.shared.wake);
    }

    /// Those that use any of our replicas, and those whose messages we cannot read.
    pub fn other_gateways(&self) -> Vec<OtherGateway> {
        let inner = self.shared.lock();
        let pools = inner.pools.iter().map(|pool| (&*pool.name, pool.gossip.neighbours()));
        inner.roster.describe(pools, clock::now())
    }

    /// Why bulletins are not getting through, if they are not.
    pub fn problem(&self) -> Option<String> {
        self.shared.lock().problems.iter().flatten().next().cloned()
    }
}

fn ring(wake: &OwnedFd) {
    let _ = rustix::io::write(wake, &1u64.to_ne_bytes());
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, CourierInner> {
        self.inner.lock().expect("a panic on the poller core ends the process")
    }

    async fn run(&self, stream: &Stream, wake: pipe::Receiver, dropped: oneshot::Receiver<()>) {
        let (outbox, unsent) = mpsc::channel(MAX_UNSENT);
        tokio::select! {
            () = self.keep_polling(wake, outbox) => {}
            () = stream.keep_sending(unsent, |result| self.note_result(Direction::Sending, result)) => {}
            () = stream.keep_reading(
                |messages| self.handle_messages(messages),
                |result| self.note_result(Direction::Reading, result),
            ) => {}
            _ = dropped => {}
        }
    }

    /// Goes on while Redis is down, since a poll also forgets the gateways that have fallen silent.
    async fn keep_polling(&self, mut wake: pipe::Receiver, outbox: mpsc::Sender<Message>) {
        loop {
            let now = clock::now();
            let (bulletins, next_poll) = self.poll_pools(now);
            if !bulletins.is_empty() {
                let _ = outbox.try_send(Message::new(self.process, &self.name, &bulletins));
            }
            let _ = tokio::time::timeout(next_poll.saturating_sub(now), wake.read(&mut [0; 8])).await;
        }
    }

    /// Also says when to poll again.
    fn poll_pools(&self, now: Time) -> (Vec<Bulletin>, Time) {
        let mut inner = self.lock();
        inner.pools.retain(|pool| pool.dispatch.strong_count() > 0);
        let mut bulletins = Vec::new();
        let mut next_poll = now + IDLE_WAIT;
        for GossipingPool { dispatch, gossip, .. } in &mut inner.pools {
            if gossip.is_due(now)
                && let Some(dispatch) = dispatch.upgrade()
                && let Some(bulletin) = gossip.poll(&dispatch.replicas.load().candidates, now)
            {
                bulletins.push(bulletin);
            }
            next_poll = next_poll.min(gossip.next_poll());
        }
        (bulletins, next_poll)
    }

    /// Says how long to rest before reading more.
    fn handle_messages(&self, messages: Vec<Message>) -> Duration {
        let now = clock::now();
        let mut inner = self.lock();
        let mut bulletins = Vec::new();
        for message in messages.iter().filter(|message| message.process != self.process) {
            let read = message.bulletins();
            inner.roster.note(message, read.is_some(), now);
            bulletins.extend(read.unwrap_or_default());
        }
        let mut rest = Duration::ZERO;
        for pool in &mut inner.pools {
            rest += pool.gossip.handle_bulletins(&bulletins, now);
        }
        rest.min(scheduler::gossip::TICK)
    }

    fn note_result(&self, direction: Direction, result: Result<(), &Error>) {
        let problems = &mut self.lock().problems;
        let had_problem = problems.iter().any(Option::is_some);
        problems[direction as usize] = result.err().map(|error| format!("{error:#}"));
        match problems.iter().flatten().next() {
            Some(error) if !had_problem => tracing::warn!(error, "the fleet's load is not being shared through Redis"),
            None if had_problem => tracing::info!("the fleet's load is being shared again"),
            _ => {}
        }
    }
}
