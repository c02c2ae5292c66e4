//! One client connection: reading its requests, noticing when it leaves, and writing replies.

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant, SystemTime};

use crate::api::error::{ApiError, Code};
use crate::budget::Share;
use crate::event_loop::Phase;
use crate::http::body::{BodyDecoder, Framing};
use crate::http::fields::write_field;
use crate::http::reply::{self, write_chunk, write_status};
use crate::http::request::{self, Method, RequestHead};
use crate::runtime::{self, Alarm};
use crate::settings::{Limits, ShardSettings};
use crate::socket::{self, Input, Output};
use crate::table::Table;
use crate::tls::Session;

/// Pipelined bytes that we read while answering. The rest wait in the kernel.
const MAX_SURPLUS_BYTES: usize = 64 * 1024;
/// How often a request that is only waiting looks up: to see a shutdown, or that its replica is lost.
const TICK: Duration = Duration::from_secs(1);
/// With reading paused, a hang-up has to be asked for.
const PAUSED_TICK: Duration = Duration::from_millis(20);
/// How long we discard an unread body before closing: a reset could erase our answer (9112 §9.6).
const LINGER: Duration = Duration::from_secs(5);
/// The write timeout applies to each piece of this size, so that a long answer may take longer.
const WRITE_PIECE_BYTES: usize = 256 * 1024;
pub const BULK_READ_BYTES: usize = 64 * 1024;

/// The client hung up, or stopped reading for too long.
#[derive(Debug)]
pub struct Left;

/// Why a request ends early.
pub enum Stop {
    Left,
    Error(ApiError),
}

impl From<Left> for Stop {
    fn from(Left: Left) -> Self {
        Self::Left
    }
}

impl From<ApiError> for Stop {
    fn from(error: ApiError) -> Self {
        Self::Error(error)
    }
}

pub struct Client {
    input: Input,
    output: Output,
    /// Until the handshake.
    tls: Option<Arc<rustls::ServerConfig>>,
    alarm: Alarm,
    phase: Rc<Cell<Phase>>,
    pub limits: Limits,
    exchange: Exchange,
    /// Header lines for the reply, whatever it turns out to be.
    pub reply_headers: Vec<u8>,
}

/// What the current request implies for its reply.
#[derive(Default)]
struct Exchange {
    is_http_10: bool,
    is_head: bool,
    keep_alive: bool,
    is_fully_read: bool,
}

impl Client {
    pub fn new(
        stream: std::net::TcpStream,
        settings: &ShardSettings,
        table: &Table,
        phase: Rc<Cell<Phase>>,
    ) -> io::Result<Self> {
        let (input, output) = socket::open(runtime::adopt(stream)?, settings.client_buffer, settings)?;
        let (limits, tls) = (table.limits, table.tls.clone());
        Ok(Self {
            input,
            output,
            tls,
            alarm: Alarm::default(),
            phase,
            limits,
            exchange: Exchange::default(),
            reply_headers: Vec::new(),
        })
    }

    /// Does nothing on a port without TLS.
    pub async fn shake_hands(&mut self) -> Result<(), Left> {
        let Some(config) = self.tls.take() else { return Ok(()) };
        let session = Session::new(rustls::ServerConnection::new(config).map_err(|_| Left)?);
        let handshake = socket::secure(&mut self.input, &mut self.output, session);
        let outcome = self.alarm.limit(Instant::now() + self.limits.head_timeout, handshake).await.ok_or(Left)?;
        outcome.inspect_err(|error| tracing::debug!(%error, "a TLS handshake failed")).map_err(|_| Left)
    }

    /// Waits for the first byte of the next request.
    pub async fn await_request(&mut self) -> Result<(), Left> {
        self.exchange = Exchange::default();
        self.reply_headers.clear();
        let deadline = Instant::now() + self.limits.idle_timeout;
        loop {
            // Some clients end a body with a line break, which starts no request (9112 §2.2).
            self.input.consume(self.input.received().iter().take_while(|byte| matches!(byte, b'\r' | b'\n')).count());
            if !self.input.received().is_empty() {
                return Ok(());
            }
            self.fill(0, deadline).await?.filter(|()| Instant::now() < deadline).ok_or(Left)?;
        }
    }

    pub async fn read_head(&mut self, started: Instant) -> Result<RequestHead, Stop> {
        let mut seen = 0;
        loop {
            let parsed = request::parse(self.input.received(), seen, self.limits.max_head);
            if let Some((head, length)) = parsed.map_err(|error| ApiError::bad_head(error, self.limits.max_head))? {
                self.input.consume(length);
                self.exchange = Exchange {
                    is_http_10: head.is_http_10,
                    is_head: head.method == Method::Head,
                    keep_alive: head.keep_alive,
                    is_fully_read: head.framing == Framing::Length(0),
                };
                return Ok(head);
            }
            seen = self.input.received().len();
            let timeout = self.limits.head_timeout;
            self.fill(0, started + timeout).await?.ok_or_else(|| ApiError::too_slow("head", timeout))?;
        }
    }

    pub async fn read_body(&mut self, head: &RequestHead, buffered: &mut Share) -> Result<Vec<u8>, Stop> {
        let Limits { max_body, max_buffered, body_timeout, .. } = self.limits;
        let mut hold =
            |bytes| buffered.grow_to(bytes).then_some(()).ok_or_else(|| ApiError::buffers_full(max_buffered));
        let too_large = || ApiError::new(Code::BodyTooLarge, format!("The body is over max_body, {max_body} bytes."));
        if matches!(head.framing, Framing::Length(length) if length > max_body as u64) {
            return Err(too_large().into());
        }
        if head.expects_continue && !self.exchange.is_fully_read && self.input.received().is_empty() {
            self.output.pending.extend_from_slice(reply::CONTINUE);
            self.flush().await?;
        }
        let deadline = Instant::now() + body_timeout;
        let too_slow = || ApiError::too_slow("body", body_timeout);
        let body = if let Framing::Length(length) = head.framing {
            while let Some(missing @ 1..) = (length as usize).checked_sub(self.input.received().len()) {
                // Memory follows the bytes that came, not the length that was claimed.
                let room = missing.min(self.input.received().len().max(BULK_READ_BYTES));
                hold(self.input.received().len() + room)?;
                self.fill(room, deadline).await?.ok_or_else(too_slow)?;
            }
            hold(length as usize)?;
            self.input.take(length as usize)
        } else {
            let (mut decoder, mut body) = (BodyDecoder::new(head.framing), Vec::new());
            loop {
                let used = decoder.decode(self.input.received(), |data| body.extend_from_slice(data));
                self.input.consume(used.map_err(ApiError::bad_http)?);
                if body.len() > max_body {
                    return Err(too_large().into());
                }
                hold(body.len())?;
                if decoder.is_done() {
                    break body;
                }
                self.fill(BULK_READ_BYTES, deadline).await?.ok_or_else(too_slow)?;
            }
        };
        self.exchange.is_fully_read = true;
        Ok(body)
    }

    /// Reads more, or gives `None` at the deadline.
    async fn fill(&mut self, expected: usize, deadline: Instant) -> Result<Option<()>, Left> {
        match self.alarm.limit(deadline, self.input.fill(expected)).await {
            Some(Ok(0) | Err(_)) => Err(Left),
            outcome => Ok(outcome.map(drop)),
        }
    }

    /// Runs `work` for as long as the client stays, and gives `None` at the deadline.
    /// A half-close counts as leaving, as it does for vLLM. `work` is polled at least every [`TICK`].
    pub async fn attend<T>(&mut self, deadline: Instant, work: impl Future<Output = T>) -> Result<Option<T>, Stop> {
        let mut work = pin!(work);
        poll_fn(|context| {
            let is_paused = self.input.received().len() >= MAX_SURPLUS_BYTES;
            if watch(&mut self.input, context).is_ready() || (is_paused && self.output.has_peer_closed()) {
                return Poll::Ready(Err(Stop::Left));
            }
            if self.phase.get() == Phase::Cutting {
                return Poll::Ready(Err(ApiError::new(Code::ShuttingDown, "The gateway is shutting down.").into()));
            }
            if let Poll::Ready(output) = work.as_mut().poll(context) {
                return Poll::Ready(Ok(Some(output)));
            }
            let tick = if self.input.received().len() >= MAX_SURPLUS_BYTES { PAUSED_TICK } else { TICK };
            self.alarm.poll_with_ticks(deadline, tick, context).map(|()| Ok(None))
        })
        .await
    }

    /// Sends a whole JSON reply.
    pub async fn reply(&mut self, status: u16, headers: &[u8], body: &[u8]) -> Result<(), Left> {
        self.write_head(status, headers);
        write_field(&mut self.output.pending, "content-type", "application/json");
        write_field(&mut self.output.pending, "content-length", itoa::Buffer::new().format(body.len()));
        self.output.pending.extend_from_slice(b"\r\n");
        let body = if self.exchange.is_head { &[] } else { body };
        let mut pieces = body.chunks(WRITE_PIECE_BYTES);
        loop {
            self.output.pending.extend_from_slice(pieces.next().unwrap_or_default());
            self.flush().await?;
            if pieces.len() == 0 {
                return Ok(());
            }
        }
    }

    /// Prepares a stream's head, which leaves with the first events.
    pub fn begin_stream(&mut self, headers: &[u8]) {
        // HTTP/1.0 has no chunks: closing ends the stream.
        self.exchange.keep_alive &= !self.exchange.is_http_10;
        self.write_head(200, headers);
        let out = &mut self.output.pending;
        out.extend_from_slice(b"content-type: text/event-stream; charset=utf-8\r\ncache-control: no-cache\r\n");
        write_field(out, "x-accel-buffering", "no");
        if !self.exchange.is_http_10 {
            write_field(out, "transfer-encoding", "chunked");
        }
        out.extend_from_slice(b"\r\n");
    }

    /// Sends events in one write, and with the last ones the end of the body.
    pub async fn send_events(&mut self, events: &[u8], is_last: bool) -> Result<(), Left> {
        let out = &mut self.output.pending;
        if self.exchange.is_http_10 {
            out.extend_from_slice(events);
        } else {
            write_chunk(out, events);
            out.extend_from_slice(if is_last { reply::LAST_CHUNK } else { &[] });
        }
        self.flush().await
    }

    fn write_head(&mut self, status: u16, headers: &[u8]) {
        let out = &mut self.output.pending;
        write_status(out, status, SystemTime::now());
        out.extend_from_slice(&self.reply_headers);
        out.extend_from_slice(headers);
        self.exchange.keep_alive &= self.exchange.is_fully_read && self.phase.get() == Phase::Serving;
        match (self.exchange.keep_alive, self.exchange.is_http_10) {
            (false, _) => write_field(out, "connection", "close"),
            (true, true) => write_field(out, "connection", "keep-alive"),
            (true, false) => {}
        }
    }

    async fn flush(&mut self) -> Result<(), Left> {
        let mut flush = pin!(self.output.flush());
        let (mut was_pending, mut deadline) = (false, None);
        poll_fn(|context| {
            if let Poll::Ready(result) = flush.as_mut().poll(context) {
                return Poll::Ready(result.map_err(|_| Left));
            }
            // The write gets its chance first, so that a client that has half-closed can still read a refusal.
            let is_slow = std::mem::replace(&mut was_pending, true);
            if is_slow && (watch(&mut self.input, context).is_ready() || self.phase.get() == Phase::Cutting) {
                return Poll::Ready(Err(Left));
            }
            let deadline = *deadline.get_or_insert_with(|| Instant::now() + self.limits.write_timeout);
            self.alarm.poll_with_ticks(deadline, TICK, context).map(|()| Err(Left))
        })
        .await
    }

    pub fn keeps_alive(&self) -> bool {
        self.exchange.keep_alive
    }

    /// Closes after a reply, without letting unread bytes turn the close into a reset.
    pub async fn close(mut self) {
        let deadline = Instant::now() + LINGER;
        let is_shut = matches!(self.alarm.limit(deadline, self.output.shut_down()).await, Some(Ok(())));
        if !is_shut || (self.exchange.is_fully_read && self.input.received().is_empty()) {
            return;
        }
        while Instant::now() < deadline {
            self.input.consume(self.input.received().len());
            let Ok(Some(())) = self.fill(BULK_READ_BYTES, deadline).await else { return };
        }
    }
}

/// Keeps a read pending, and is ready when the client has left. Pipelined bytes are kept.
fn watch(input: &mut Input, context: &mut std::task::Context) -> Poll<Left> {
    while input.received().len() < MAX_SURPLUS_BYTES {
        if let Ok(0) | Err(_) = std::task::ready!(input.poll_read_ahead(context)) {
            return Poll::Ready(Left);
        }
    }
    Poll::Pending
}
