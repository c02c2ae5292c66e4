//! One client connection: waiting for its bytes, writing to it, and noticing when it leaves.

use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, Ipv4Addr, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::future::{Either, select};

use super::shard::Shard;
use crate::api::error::{ApiError, Code};
use crate::batches::line::Line;
use crate::gateway::Phase;
use crate::io::runtime::{self, Alarm};
use crate::io::socket::{self, Input, MAX_TRANSFER_BYTES, Output, Pieces};
use crate::io::tls::TlsSession;
use crate::relay::{Left, Stop};
use crate::settings::Limits;
use crate::wire::proxy;

/// Pipelined bytes that we read while answering. The rest wait in the kernel.
const MAX_SURPLUS_BYTES: usize = 64 * 1024;
/// How often a request that is only waiting looks up, to see a shutdown.
const TICK: Duration = Duration::from_secs(1);
/// With reading paused, a hang-up has to be asked for.
const PAUSED_TICK: Duration = Duration::from_millis(20);
/// How long we discard an unread body before closing: a reset could erase our answer (9112 §9.6).
const LINGER: Duration = Duration::from_secs(5);

pub struct Connection<'s> {
    pub shard: &'s Shard,
    pub input: Input,
    pub output: Output,
    alarm: Alarm,
    pub limits: Limits,
    /// The other end, or whoever its PROXY header names.
    pub peer: IpAddr,
    /// Set if the other end is no client, but one of this gateway's batches.
    pub line: Option<Arc<Line>>,
}

/// How a wait for the client's bytes ended, if the client is still there.
#[derive(Clone, Copy, PartialEq)]
pub enum Waited {
    Received,
    TimedOut,
}

impl<'s> Connection<'s> {
    /// This reads a PROXY header and shakes hands, where those are due.
    pub async fn open(shard: &'s Shard, stream: TcpStream) -> Result<Self, Left> {
        let settings = &shard.handle().settings;
        let table = shard.gateway.table.load_full();
        let peer = stream.peer_addr()?.ip().to_canonical();
        let opened = runtime::adopt(stream).and_then(|halves| socket::open(halves, settings.client_buffer, settings));
        let (input, output) = match opened {
            Ok(halves) => halves,
            Err(error) => {
                tracing::warn!(%error, "cannot set up a connection");
                return Err(Left);
            }
        };
        let mut connection =
            Self { shard, input, output, alarm: Alarm::default(), limits: table.limits, peer, line: None };
        let deadline = Instant::now() + table.limits.head_timeout;
        if table.proxies.send_header && table.proxies.trust(peer) {
            connection.read_proxy_header(deadline).await?;
        }
        if let Some(config) = table.tls.clone() {
            let session = TlsSession::new(rustls::ServerConnection::new(config).map_err(|_| Left)?);
            let handshake = socket::secure(&mut connection.input, &mut connection.output, session);
            let outcome = connection.alarm.limit(deadline, handshake).await.ok_or(Left)?;
            if let Err(error) = outcome {
                tracing::debug!(%error, "a TLS handshake failed");
                return Err(Left);
            }
        }
        Ok(connection)
    }

    pub fn open_for_line(shard: &'s Shard, stream: UnixStream, line: Arc<Line>) -> Result<Self, Left> {
        // Reading and writing are the same on any stream socket.
        let halves = runtime::adopt(OwnedFd::from(stream).into())?;
        let (input, output) = socket::open_untuned(halves, shard.handle().settings.client_buffer);
        let limits = shard.gateway.table.load().limits;
        let peer = Ipv4Addr::LOCALHOST.into();
        Ok(Self { shard, input, output, alarm: Alarm::default(), limits, peer, line: Some(line) })
    }

    /// The header's own format bounds it at 64 KiB.
    async fn read_proxy_header(&mut self, deadline: Instant) -> Result<(), Left> {
        loop {
            if self.fill(0, deadline).await? == Waited::TimedOut {
                return Err(Left);
            }
            match proxy::read_header(self.input.received()) {
                Ok(None) => {}
                Ok(Some(proxy::ProxyHeader { source, length })) => {
                    self.input.consume(length);
                    self.peer = source.unwrap_or(self.peer);
                    return Ok(());
                }
                Err(cause) => {
                    if let Some(unlogged) = self.shard.stats.borrow_mut().may_log_stranger(crate::clock::now()) {
                        tracing::warn!(client = %self.peer, unlogged, "{cause}");
                    }
                    return Err(Left);
                }
            }
        }
    }

    /// Waits for the first byte of the next request. After `grace`, the connection would make room for another.
    pub async fn await_request(&mut self, grace: Duration) -> Result<(), Left> {
        let shard = self.shard;
        let now = Instant::now();
        let idle_timeout = self.limits.idle_timeout;
        if self.skip_line_breaks(now + grace.min(idle_timeout)).await? == Waited::Received {
            return Ok(());
        }
        match select(Box::pin(self.skip_line_breaks(now + idle_timeout)), Box::pin(shard.offer_place())).await {
            Either::Left((Ok(Waited::Received), _)) => Ok(()),
            _ => Err(Left),
        }
    }

    /// Some clients end a body with a line break, which starts no request (9112 §2.2).
    async fn skip_line_breaks(&mut self, deadline: Instant) -> Result<Waited, Left> {
        loop {
            self.input.consume(leading_line_breaks(self.input.received()));
            if !self.input.received().is_empty() {
                return Ok(Waited::Received);
            }
            if Instant::now() >= deadline || self.fill(0, deadline).await? == Waited::TimedOut {
                return Ok(Waited::TimedOut);
            }
        }
    }

    /// Reads more, with room for `expected` bytes.
    pub async fn fill(&mut self, expected: usize, deadline: Instant) -> Result<Waited, Left> {
        match self.alarm.limit(deadline, self.input.fill(expected)).await {
            Some(Ok(0) | Err(_)) => Err(Left),
            Some(Ok(_)) => Ok(Waited::Received),
            None => Ok(Waited::TimedOut),
        }
    }

    /// The same for the rest of a request, which a shutdown cuts short.
    pub async fn read_request(
        &mut self,
        deadline: Instant,
        read: impl AsyncFnOnce(&mut Input) -> io::Result<usize>,
    ) -> Result<Waited, Stop> {
        let mut filling = pin!(read(&mut self.input));
        poll_fn(|context| {
            if self.shard.phase.get() == Phase::Cutting {
                return Poll::Ready(Err(shutting_down()));
            }
            match filling.as_mut().poll(context) {
                Poll::Ready(Ok(0) | Err(_)) => Poll::Ready(Err(Stop::Left)),
                Poll::Ready(Ok(_)) => Poll::Ready(Ok(Waited::Received)),
                Poll::Pending => self.alarm.poll_with_ticks(deadline, TICK, context).map(|()| Ok(Waited::TimedOut)),
            }
        })
        .await
    }

    /// Runs `work` for as long as the client stays, and gives `None` at the deadline.
    /// A half-close counts as leaving, as it does for vLLM.
    pub async fn attend<T>(&mut self, deadline: Instant, work: impl Future<Output = T>) -> Result<Option<T>, Stop> {
        let mut work = pin!(work);
        poll_fn(|context| {
            if self.shard.phase.get() != Phase::Cutting
                && let Poll::Ready(output) = work.as_mut().poll(context)
            {
                return Poll::Ready(Ok(Some(output)));
            }
            self.poll_interruption(deadline, context).map_ok(|()| None)
        })
        .await
    }

    /// The same for a request whose body stays with the kernel meanwhile. A hang-up is seen only at the next tick.
    pub async fn attend_unread<T>(
        &mut self,
        deadline: Instant,
        work: impl Future<Output = T>,
    ) -> Result<Option<T>, Stop> {
        let mut work = pin!(work);
        poll_fn(|context| {
            if self.shard.phase.get() == Phase::Cutting {
                return Poll::Ready(Err(shutting_down()));
            }
            if let Poll::Ready(output) = work.as_mut().poll(context) {
                return Poll::Ready(Ok(Some(output)));
            }
            if self.output.has_peer_closed() {
                return Poll::Ready(Err(Stop::Left));
            }
            self.alarm.poll_with_ticks(deadline, TICK, context).map(|()| Ok(None))
        })
        .await
    }

    /// Is ready with an error when the client has left or the gateway stops, and without one at the deadline.
    pub fn poll_interruption(&mut self, deadline: Instant, context: &mut Context) -> Poll<Result<(), Stop>> {
        let was_paused = is_paused(&self.input);
        let has_left = watch(&mut self.input, context).is_ready() || (was_paused && self.output.has_peer_closed());
        if has_left {
            return Poll::Ready(Err(Stop::Left));
        }
        if self.shard.phase.get() == Phase::Cutting {
            return Poll::Ready(Err(shutting_down()));
        }
        let tick = if is_paused(&self.input) { PAUSED_TICK } else { TICK };
        self.alarm.poll_with_ticks(deadline, tick, context).map(Ok)
    }

    pub async fn flush(&mut self) -> Result<(), Left> {
        self.write(Output::flush).await
    }

    /// Sends what is pending, and then `pieces`. The write timeout applies to each part, so a long answer may take longer.
    pub async fn send(&mut self, mut pieces: Pieces) -> Result<(), Left> {
        while !pieces.is_empty() {
            self.write(async |output| output.send_some(&mut pieces).await).await?;
        }
        Ok(())
    }

    async fn write(&mut self, write: impl AsyncFnOnce(&mut Output) -> io::Result<()>) -> Result<(), Left> {
        let mut write = pin!(write(&mut self.output));
        let mut deadline = None;
        poll_fn(|context| {
            if let Poll::Ready(result) = write.as_mut().poll(context) {
                return Poll::Ready(Ok(result?));
            }
            // The write gets its chance first, so that a client that has half-closed can still read a refusal.
            let has_waited = deadline.is_some();
            if has_waited {
                let has_left = watch(&mut self.input, context).is_ready();
                if has_left || self.shard.phase.get() == Phase::Cutting {
                    return Poll::Ready(Err(Left));
                }
            }
            let deadline = *deadline.get_or_insert_with(|| Instant::now() + self.limits.write_timeout);
            self.alarm.poll_with_ticks(deadline, TICK, context).map(|()| Err(Left))
        })
        .await
    }

    /// Closes after a reply, without letting unread bytes turn the close into a reset.
    pub async fn close(&mut self, is_fully_read: bool) {
        let deadline = Instant::now() + LINGER;
        let Some(Ok(())) = self.alarm.limit(deadline, self.output.shut_down()).await else { return };
        while Instant::now() < deadline {
            let unread_bytes = self.input.received().len();
            if is_fully_read && unread_bytes == 0 {
                return;
            }
            self.input.consume(unread_bytes);
            let Ok(Waited::Received) = self.fill(MAX_TRANSFER_BYTES / 16, deadline).await else { return };
        }
    }
}

fn leading_line_breaks(bytes: &[u8]) -> usize {
    bytes.iter().take_while(|byte| matches!(byte, b'\r' | b'\n')).count()
}

fn is_paused(input: &Input) -> bool {
    input.received().len() >= MAX_SURPLUS_BYTES
}

fn shutting_down() -> Stop {
    ApiError::new(Code::ShuttingDown, "The gateway is shutting down.").into()
}

/// Keeps a read pending, and is ready when the client has left. Pipelined bytes are kept.
fn watch(input: &mut Input, context: &mut Context) -> Poll<Left> {
    while !is_paused(input) {
        if let Ok(0) | Err(_) = std::task::ready!(input.poll_read_ahead(context)) {
            return Poll::Ready(Left);
        }
    }
    Poll::Pending
}
