//! The gateway as a whole, and each shard as other cores see it.

use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering::Acquire, Ordering::Relaxed, Ordering::Release};
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;
use crossbeam::atomic::AtomicCell;
use crossbeam::queue::ArrayQueue;
use crossbeam::utils::CachePadded;
use futures_channel::oneshot;
use futures_util::task::AtomicWaker;

use crate::api::history::HistoryDesk;
use crate::api::keys::KeysDesk;
use crate::batches::desk::Desk;
use crate::batches::line::Line;
use crate::buffers::BufferedBytes;
use crate::reporting::record::Record;
use crate::reporting::stats::Stats;
use crate::settings::ShardSettings;
use crate::table::Table;
use crate::table::keys::Keys;
use crate::workers::Workers;

/// With a full inbox, a connection stays where it was accepted and a report goes unanswered.
const INBOX_MESSAGES: usize = 1024;

pub struct Gateway {
    pub table: ArcSwap<Table>,
    pub keys: ArcSwap<Keys>,
    pub workers: Workers,
    pub shards: Vec<ShardHandle>,
    pub buffered: BufferedBytes,
    /// Where questions about past usage go.
    pub history_desk: OnceLock<HistoryDesk>,
    /// Set if the gateway keeps batches.
    pub desk: OnceLock<Desk>,
    pub keys_desk: OnceLock<KeysDesk>,
    phase: AtomicCell<Phase>,
}

impl Gateway {
    pub fn new(shards: Vec<ShardSettings>, workers: Workers) -> Self {
        Self {
            table: ArcSwap::default(),
            keys: ArcSwap::default(),
            workers,
            history_desk: OnceLock::new(),
            shards: shards.into_iter().map(ShardHandle::new).collect(),
            buffered: BufferedBytes::default(),
            desk: OnceLock::new(),
            keys_desk: OnceLock::new(),
            phase: AtomicCell::new(Phase::Serving),
        }
    }

    pub fn phase(&self) -> Phase {
        self.phase.load()
    }

    /// Why the gateway should get no traffic, if it should not. A dead pool or Redis is no reason, since no other
    /// gateway could do better.
    pub fn unready(&self) -> Option<String> {
        let table = self.table.load();
        if !matches!(self.phase(), Phase::Serving | Phase::Replaced) {
            Some("draining".to_owned())
        } else if table.journal.as_ref().is_some_and(|journal| journal.is_refusing()) {
            Some("the usage journal cannot be written".to_owned())
        } else if self.keys.load().are_awaited {
            Some(crate::table::keys::AWAITED.to_owned())
        } else {
            table.unready.clone()
        }
    }

    /// Has the least loaded shard serve one request on `stream`. False if it has no room.
    pub fn send_line(&self, stream: UnixStream, line: Arc<Line>) -> bool {
        let with_room = self.shards.iter().filter(|shard| shard.has_room_beside(shard.connections()));
        let Some(shard) = with_room.min_by_key(|shard| shard.connections()) else { return false };
        if !shard.claim() {
            return false;
        }
        let is_sent = shard.send(ShardMessage::Line(stream, line)).is_ok();
        if !is_sent {
            shard.connections.fetch_sub(1, Relaxed);
        }
        is_sent
    }

    pub fn enter(&self, phase: Phase) {
        self.phase.store(phase);
        for shard in &self.shards {
            shard.waker.wake();
        }
    }
}

/// The steps of a shutdown, in order.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Phase {
    Serving,
    /// `/readyz` fails and replies close their connections, but new ones are still accepted.
    Unready,
    /// Nothing more is accepted, and open requests run to their end.
    Draining,
    /// The same, but a new process has the sockets, so the gateway as a whole is still ready.
    Replaced,
    /// Open requests end with an error.
    Cutting,
}

pub struct ShardHandle {
    pub settings: ShardSettings,
    pub(crate) connections: CachePadded<AtomicUsize>,
    /// The connections that have been idle for so long that they would make room for a new one.
    pub(crate) spare: AtomicUsize,
    requests: CachePadded<AtomicUsize>,
    pub(crate) inbox: ArrayQueue<ShardMessage>,
    pub(crate) waker: AtomicWaker,
}

pub(crate) enum ShardMessage {
    Connection(TcpStream),
    Line(UnixStream, Arc<Line>),
    Report(oneshot::Sender<Stats>),
    Explain,
    Recall(usize, oneshot::Sender<Vec<Arc<Record>>>),
}

impl ShardHandle {
    fn new(settings: ShardSettings) -> Self {
        Self {
            settings,
            connections: CachePadded::new(AtomicUsize::new(0)),
            spare: AtomicUsize::new(0),
            requests: CachePadded::new(AtomicUsize::new(0)),
            inbox: ArrayQueue::new(INBOX_MESSAGES),
            waker: AtomicWaker::new(),
        }
    }

    pub fn connections(&self) -> usize {
        self.connections.load(Relaxed)
    }

    /// Requests whose usage record is still to be written or whose reply is still to be sent.
    pub fn requests(&self) -> usize {
        self.requests.load(Acquire)
    }

    /// Keeps a draining process alive until the guard is dropped.
    pub(crate) fn count_request(&self) -> impl Drop {
        self.requests.fetch_add(1, Relaxed);
        scopeguard::guard((), |()| {
            self.requests.fetch_sub(1, Release);
        })
    }

    /// Asks the shard for a copy of its counts.
    pub fn report(&self) -> oneshot::Receiver<Stats> {
        let (sender, receiver) = oneshot::channel();
        let _ = self.send(ShardMessage::Report(sender));
        receiver
    }

    /// Has the shard explain its routing decisions for a while.
    pub fn explain(&self) {
        let _ = self.send(ShardMessage::Explain);
    }

    /// Asks the shard for up to `count` of its latest records.
    pub fn recall(&self, count: usize) -> oneshot::Receiver<Vec<Arc<Record>>> {
        let (sender, receiver) = oneshot::channel();
        let _ = self.send(ShardMessage::Recall(count, sender));
        receiver
    }

    pub(crate) fn send(&self, message: ShardMessage) -> Result<(), ShardMessage> {
        self.inbox.push(message)?;
        self.waker.wake();
        Ok(())
    }

    pub(crate) fn has_room_beside(&self, connections: usize) -> bool {
        connections < self.settings.max_connections + self.spare.load(Relaxed)
    }

    /// Counts one more connection, unless that would pass the limit.
    pub(crate) fn claim(&self) -> bool {
        let one_more = |count| self.has_room_beside(count).then_some(count + 1);
        self.connections.fetch_update(Relaxed, Relaxed, one_more).is_ok()
    }
}
