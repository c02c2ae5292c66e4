//! One shard's loop: accepting its share of the connections, and taking messages from other cores.
//!
//! All shards accept from one socket. One that holds more than the least loaded passes the new
//! connection there before reading from it, so that even a few long-lived connections spread out.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::net::{TcpListener, TcpStream};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Acquire, Ordering::Relaxed, Ordering::Release};
use std::task::Poll;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use crossbeam::atomic::AtomicCell;
use crossbeam::queue::ArrayQueue;
use crossbeam::utils::CachePadded;
use futures_channel::oneshot;
use futures_util::task::AtomicWaker;

use crate::api::dialect::Dialect;
use crate::api::error::{ApiError, Code};
use crate::budget::Budget;
use crate::client::Client;
use crate::runtime::{self, Listener, Runtime};
use crate::settings::{Driver, ShardSettings};
use crate::stats::Stats;
use crate::table::Table;
use crate::upstream::Upstreams;
use crate::workers::Workers;
use crate::{allocator, request};

/// With a full inbox, a connection stays where it was accepted and a report goes unanswered.
const INBOX_MESSAGES: usize = 1024;
/// Connections over the limit that a shard tells so at one time. Any more are just closed.
const MAX_REFUSING: usize = 256;
/// A burst of connections is accepted in batches, between which the open ones are served.
const ACCEPT_BATCH: usize = 128;
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_millis(100);
const ROUNDS_OF_KEPT_BLOCKS: u32 = 10;

/// What the shards share.
pub struct Gateway {
    pub table: ArcSwap<Table>,
    pub workers: Workers,
    pub shards: Vec<ShardHandle>,
    /// Request bodies and unstreamed answers.
    pub buffered: Budget,
    phase: AtomicCell<Phase>,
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

impl Phase {
    pub fn is_ready(self) -> bool {
        matches!(self, Self::Serving | Self::Replaced)
    }
}

/// A shard as other cores see it.
pub struct ShardHandle {
    pub settings: ShardSettings,
    connections: CachePadded<AtomicUsize>,
    requests: CachePadded<AtomicUsize>,
    inbox: ArrayQueue<Message>,
    waker: AtomicWaker,
}

enum Message {
    Connection(TcpStream),
    Report(oneshot::Sender<Stats>),
}

/// How a shard's loop came up.
pub struct Started {
    pub driver: Driver,
    /// Why it runs on epoll although io_uring was asked for.
    pub io_uring_error: Option<io::Error>,
}

impl ShardHandle {
    fn new(settings: ShardSettings) -> Self {
        Self {
            settings,
            connections: CachePadded::default(),
            requests: CachePadded::default(),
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

    /// Asks the shard for a copy of its counts.
    pub fn report(&self) -> oneshot::Receiver<Stats> {
        let (sender, receiver) = oneshot::channel();
        let _ = self.send(Message::Report(sender));
        receiver
    }

    fn send(&self, message: Message) -> Result<(), Message> {
        self.inbox.push(message).map(|()| self.waker.wake())
    }

    /// Counts one more connection, unless that would pass the limit.
    fn claim(&self) -> bool {
        let add = |count: usize| (count < self.settings.max_connections).then_some(count + 1);
        self.connections.fetch_update(Relaxed, Relaxed, add).is_ok()
    }
}

impl Gateway {
    pub fn new(shards: Vec<ShardSettings>, workers: Workers) -> Self {
        let shards = shards.into_iter().map(ShardHandle::new).collect();
        Self {
            table: ArcSwap::default(),
            workers,
            shards,
            buffered: Budget::default(),
            phase: AtomicCell::new(Phase::Serving),
        }
    }

    pub fn phase(&self) -> Phase {
        self.phase.load()
    }

    pub fn enter(&self, phase: Phase) {
        self.phase.store(phase);
        self.shards.iter().for_each(|shard| shard.waker.wake());
    }

    /// Runs one shard on the calling thread. It returns only if it cannot start.
    pub fn run_shard(
        self: Arc<Self>,
        index: usize,
        listener: TcpListener,
        on_start: &dyn Fn(Started),
    ) -> io::Result<()> {
        let settings = self.shards[index].settings.clone();
        let (mut runtime, started) = match Runtime::new(settings.driver, settings.ring_entries) {
            Ok(runtime) => (runtime, Started { driver: settings.driver, io_uring_error: None }),
            Err(error) => (
                Runtime::new(Driver::Epoll, settings.ring_entries)?,
                Started { driver: Driver::Epoll, io_uring_error: Some(error) },
            ),
        };
        let shard = Rc::new(Shard {
            gateway: self,
            index,
            upstreams: Upstreams::new(settings.clone()),
            settings,
            stats: RefCell::default(),
            phase: Rc::new(Cell::new(Phase::Serving)),
            refusing: Cell::new(0),
            next_id: Cell::new(random_id()?),
        });
        runtime.block_on(async {
            let listener = Listener::new(listener)?;
            on_start(started);
            futures_util::future::join3(shard.read_inbox(), shard.accept_until_draining(listener), shard.keep_house())
                .await;
            Ok(())
        })
    }
}

fn random_id() -> io::Result<u128> {
    let mut bytes = [0; 16];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(u128::from_le_bytes(bytes))
}

/// One core's private state.
pub(crate) struct Shard {
    pub gateway: Arc<Gateway>,
    index: usize,
    pub settings: ShardSettings,
    pub upstreams: Upstreams,
    pub stats: RefCell<Stats>,
    /// A private copy, since every token looks at it.
    phase: Rc<Cell<Phase>>,
    refusing: Cell<usize>,
    next_id: Cell<u128>,
}

/// Gives a connection's place back, however its task ends.
struct Counted(Rc<Shard>);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.handle().connections.fetch_sub(1, Relaxed);
    }
}

impl Shard {
    /// Unique across shards and gateways: a count from a random 128-bit start.
    pub fn new_id(&self) -> u128 {
        self.next_id.replace(self.next_id.get().wrapping_add(1))
    }

    /// Keeps a draining process alive until the guard is dropped.
    pub fn count_request(&self) -> impl Drop {
        struct Busy<'a>(&'a AtomicUsize);

        impl Drop for Busy<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, Release);
            }
        }

        self.handle().requests.fetch_add(1, Relaxed);
        Busy(&self.handle().requests)
    }

    fn handle(&self) -> &ShardHandle {
        &self.gateway.shards[self.index]
    }

    async fn accept_until_draining(self: &Rc<Self>, listener: Listener) {
        let mut accepting = std::pin::pin!(self.accept(listener));
        // A change of phase wakes this task through the inbox. Connections that have queued are taken first.
        poll_fn(|context| match accepting.as_mut().poll(context) {
            Poll::Pending if self.phase.get() < Phase::Draining => Poll::Pending,
            _ => Poll::Ready(()),
        })
        .await;
    }

    async fn accept(self: &Rc<Self>, listener: Listener) {
        loop {
            for _ in 0..ACCEPT_BATCH {
                match listener.accept().await {
                    Ok(stream) => self.place(stream),
                    Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                    Err(error) => {
                        tracing::warn!(%error, "cannot accept a connection");
                        runtime::sleep(HOUSEKEEPING_INTERVAL).await;
                    }
                }
            }
            runtime::sleep(Duration::ZERO).await;
        }
    }

    fn place(self: &Rc<Self>, mut stream: TcpStream) {
        let own = self.handle();
        let has_room = |shard: &&ShardHandle| shard.connections() < shard.settings.max_connections;
        // The first of equals is chosen, so a tie keeps the connection here.
        let least =
            [own].into_iter().chain(&self.gateway.shards).filter(has_room).min_by_key(|shard| shard.connections());
        if let Some(other) = least.filter(|shard| !std::ptr::eq(*shard, own) && shard.claim()) {
            let Err(Message::Connection(returned)) = other.send(Message::Connection(stream)) else { return };
            other.connections.fetch_sub(1, Relaxed);
            stream = returned;
        }
        if own.claim() { self.serve(stream) } else { self.turn_away(stream) }
    }

    fn serve(self: &Rc<Self>, stream: TcpStream) {
        let counted = Counted(Rc::clone(self));
        let Some(client) = self.client(stream) else { return };
        runtime::spawn(async move {
            let _ = request::serve_connection(&counted.0, client).await;
            drop(counted);
        });
    }

    fn turn_away(self: &Rc<Self>, stream: TcpStream) {
        *self.stats.borrow_mut().errors.entry(Code::TooManyConnections).or_default() += 1;
        let most = MAX_REFUSING.min(self.settings.max_connections.div_ceil(8));
        let Some(mut client) = self.client(stream).filter(|_| self.refusing.get() < most) else { return };
        let shard = Rc::clone(self);
        shard.refusing.update(|count| count + 1);
        runtime::spawn(async move {
            let error = ApiError::new(Code::TooManyConnections, "Every shard is at its max_connections.");
            let error = error.with_retry_after(Duration::from_secs(1));
            if client.shake_hands().await.is_ok()
                && request::refuse(&mut client, shard.new_id(), Dialect::default(), &error).await.is_ok()
            {
                client.close().await;
            }
            shard.refusing.update(|count| count - 1);
        });
    }

    fn client(&self, stream: TcpStream) -> Option<Client> {
        Client::new(stream, &self.settings, &self.gateway.table.load(), Rc::clone(&self.phase))
            .inspect_err(|error| tracing::warn!(%error, "cannot set up a connection"))
            .ok()
    }

    async fn read_inbox(self: &Rc<Self>) {
        poll_fn(|context| {
            self.handle().waker.register(context.waker());
            self.phase.set(self.gateway.phase());
            while let Some(message) = self.handle().inbox.pop() {
                match message {
                    Message::Connection(stream) => self.serve(stream),
                    Message::Report(sender) => {
                        let cpu_time = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
                        let _ = sender.send(Stats {
                            cpu_time: cpu_time.try_into().unwrap_or_default(),
                            ..self.stats.borrow().clone()
                        });
                    }
                }
            }
            Poll::Pending
        })
        .await
    }

    async fn keep_house(&self) {
        for round in (0..ROUNDS_OF_KEPT_BLOCKS).cycle() {
            if round == 0 {
                allocator::start_keeping_blocks();
            }
            let due = Instant::now() + HOUSEKEEPING_INTERVAL;
            runtime::sleep(HOUSEKEEPING_INTERVAL).await;
            let now = Instant::now();
            self.stats.borrow_mut().loop_delay.record(now - due);
            self.upstreams.close_expired(now);
        }
    }
}
