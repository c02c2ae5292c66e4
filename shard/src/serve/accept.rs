//! One shard's loop: accepting its share of the connections, and taking messages from other cores.
//!
//! All shards accept from one socket. One that holds more than the least loaded passes the new
//! connection there before reading from it, so that even a few long-lived connections spread out.

use std::future::poll_fn;
use std::io;
use std::net::{TcpListener, TcpStream};
use std::ops::Deref;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::connection::Connection;
use super::exchange::Exchange;
use super::request;
use super::shard::Shard;
use crate::api::error::Code;
use crate::batches::line::Line;
use crate::clock;
use crate::gateway::{Gateway, Phase, ShardHandle, ShardMessage};
use crate::io::runtime::{self, Listener, Runtime};
use crate::reporting::stats::{EXPLAINING, Stats};
use crate::settings::Driver;

/// Connections over the limit that a shard tells so at one time. Any more are just closed.
const MAX_REFUSING: usize = 256;
/// A burst of connections is accepted in batches, between which the open ones are served.
const ACCEPT_BATCH: usize = 128;
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_millis(100);

/// How a shard's loop came up.
pub struct Started {
    pub driver: Driver,
    /// Why the shard runs on epoll although io_uring was asked for.
    pub io_uring_error: Option<io::Error>,
}

/// Runs one shard on the calling thread. Returns only if the shard cannot start.
pub fn run(gateway: Arc<Gateway>, index: usize, listener: TcpListener, on_start: &dyn Fn(Started)) -> io::Result<()> {
    let shard = Shard::new(gateway, index)?;
    let settings = &shard.handle().settings;
    let mut started = Started { driver: settings.driver, io_uring_error: None };
    let mut runtime = match Runtime::new(settings.driver, settings.ring_entries) {
        Ok(runtime) => runtime,
        Err(error) => {
            started = Started { driver: Driver::Epoll, io_uring_error: Some(error) };
            Runtime::new(Driver::Epoll, settings.ring_entries)?
        }
    };
    runtime.block_on(async {
        let listener = Listener::new(listener)?;
        on_start(started);
        let keeper = Rc::clone(&shard);
        runtime::spawn(async move { keeper.door.keep().await });
        futures_util::future::join3(read_inbox(&shard), accept_until_draining(&shard, listener), keep_house(&shard))
            .await;
        Ok(())
    })
}

async fn accept_until_draining(shard: &Rc<Shard>, listener: Listener) {
    let mut accepting = std::pin::pin!(accept(shard, listener));
    // A change of phase wakes this task through the inbox. Connections that have queued are taken first.
    poll_fn(|context| match accepting.as_mut().poll(context) {
        Poll::Pending if shard.phase.get() < Phase::Draining => Poll::Pending,
        _ => Poll::Ready(()),
    })
    .await;
}

async fn accept(shard: &Rc<Shard>, listener: Listener) {
    loop {
        for _ in 0..ACCEPT_BATCH {
            match listener.accept().await {
                Ok(stream) => place(shard, stream),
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

fn place(shard: &Rc<Shard>, mut stream: TcpStream) {
    let own = shard.handle();
    if let Some(other) = least_loaded(shard)
        && !std::ptr::eq(other, own)
        && other.claim()
    {
        let Err(ShardMessage::Connection(returned)) = other.send(ShardMessage::Connection(stream)) else { return };
        other.connections.fetch_sub(1, Relaxed);
        stream = returned;
    }
    if own.claim() {
        serve(shard, stream);
    } else {
        turn_away(shard, stream);
    }
}

/// Of the shards that have room. The first of equals is chosen, so a tie keeps a connection on its own shard.
fn least_loaded(own: &Shard) -> Option<&ShardHandle> {
    let shards = std::iter::once(own.handle()).chain(&own.gateway.shards);
    shards.filter(|shard| shard.has_room_beside(shard.connections())).min_by_key(|shard| shard.connections())
}

fn serve(shard: &Rc<Shard>, stream: TcpStream) {
    let counted = take_place(shard);
    runtime::spawn(async move { _ = request::serve_connection(&counted, stream).await });
}

fn serve_line(shard: &Rc<Shard>, stream: UnixStream, line: Arc<Line>) {
    let counted = take_place(shard);
    runtime::spawn(async move {
        let Ok(mut connection) = Connection::open_for_line(&counted, stream, line) else { return };
        let _ = request::answer(&counted, Exchange::new(&mut connection)).await;
    });
}

/// For a connection that has been claimed. The guard gives its place back.
fn take_place(shard: &Rc<Shard>) -> impl Deref<Target = Rc<Shard>> + use<> {
    shard.make_room();
    scopeguard::guard(Rc::clone(shard), |shard| {
        shard.handle().connections.fetch_sub(1, Relaxed);
    })
}

fn turn_away(shard: &Rc<Shard>, stream: TcpStream) {
    *shard.stats.borrow_mut().errors.entry(Code::TooManyConnections).or_default() += 1;
    let max_refusing = MAX_REFUSING.min(shard.handle().settings.max_connections.div_ceil(8));
    if shard.refusing.get() >= max_refusing {
        return;
    }
    shard.refusing.update(|count| count + 1);
    let counted = scopeguard::guard(Rc::clone(shard), |shard| shard.refusing.update(|count| count - 1));
    runtime::spawn(async move { _ = request::turn_away(&counted, stream).await });
}

async fn read_inbox(shard: &Rc<Shard>) {
    poll_fn(|context| {
        shard.handle().waker.register(context.waker());
        shard.phase.set(shard.gateway.phase());
        while let Some(message) = shard.handle().inbox.pop() {
            match message {
                ShardMessage::Connection(stream) => serve(shard, stream),
                ShardMessage::Line(stream, line) => serve_line(shard, stream, line),
                ShardMessage::Explain => shard.stats.borrow_mut().explains_until = clock::now() + EXPLAINING,
                ShardMessage::Recall(count, sender) => {
                    let records = shard.latest.borrow().iter().rev().take(count).cloned().collect();
                    let _ = sender.send(records);
                }
                ShardMessage::Report(sender) => {
                    let cpu_time = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
                    let cpu_time = cpu_time.try_into().unwrap_or_default();
                    let _ = sender.send(Stats { cpu_time, ..shard.stats.borrow().clone() });
                }
            }
        }
        Poll::Pending
    })
    .await
}

async fn keep_house(shard: &Shard) {
    loop {
        let due = Instant::now() + HOUSEKEEPING_INTERVAL;
        runtime::sleep(HOUSEKEEPING_INTERVAL).await;
        let now = Instant::now();
        shard.stats.borrow_mut().loop_delay.record(now - due);
        shard.upstreams.close_expired(now);
    }
}
