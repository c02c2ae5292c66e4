//! Connections to replicas, and one shard's pool of idle ones.
//!
//! Dropping an [`Upstream`] closes it, which is how the engine learns to abort a request.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use ahash::AHashMap;

use crate::api::error::{ApiError, Code};
use crate::io::runtime::{self, Alarm};
use crate::io::socket::{self, Input, Output, Pieces, is_exhaustion};
use crate::io::tls::TlsSession;
use crate::settings::ShardSettings;
use crate::table::pool::Peer;
use crate::vllm::MAX_IDLE;
use crate::wire::http::Malformed;
use crate::wire::http::body::{BodyDecoder, Framing};
use crate::wire::http::response::{self, ResponseHead};

/// A connection that answered so lately is not worth a system call. If it has closed, another is opened.
const TRUSTED_IDLE: Duration = Duration::from_millis(20);
/// How long the end of a body may follow its last event, if the connection is to be kept.
const MAX_FINISHING: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum UpstreamError {
    #[error("{0}")]
    Unreachable(io::Error),
    #[error("{0}")]
    Exhausted(io::Error),
    #[error("it closed the connection without answering")]
    Unanswered,
    #[error("it closed the connection before the answer was complete")]
    Truncated,
    #[error(transparent)]
    Malformed(#[from] Malformed),
}

impl From<UpstreamError> for ApiError {
    fn from(error: UpstreamError) -> Self {
        match error {
            UpstreamError::Unreachable(_) => {
                Self::new(Code::ReplicaUnreachable, format!("The replica is unreachable: {error}."))
            }
            UpstreamError::Exhausted(_) => {
                Self::new(Code::TooManyConnections, format!("The gateway cannot open another connection: {error}."))
                    .with_retry_after(Duration::from_secs(1))
            }
            _ => Self::replica_failed(error),
        }
    }
}

pub struct Upstream {
    peer: Peer,
    input: Input,
    output: Output,
    body: BodyDecoder,
    keep_alive: bool,
}

impl Upstream {
    async fn connect(peer: Peer, settings: &ShardSettings) -> io::Result<Box<Self>> {
        let halves = runtime::connect(peer.address).await?;
        let (mut input, mut output) = socket::open(halves, settings.replica_buffer, settings)?;
        if let Some((config, name)) = peer.tls.clone() {
            let session = TlsSession::new(rustls::ClientConnection::new(config, name).map_err(io::Error::other)?);
            socket::secure(&mut input, &mut output, session).await?;
        }
        let body = BodyDecoder::new(Framing::Length(0));
        Ok(Box::new(Self { peer, input, output, body, keep_alive: false }))
    }

    /// Sends a request and reads the head of its response.
    pub async fn exchange(&mut self, mut request: Pieces) -> Result<ResponseHead, UpstreamError> {
        // A replica may refuse a request and close before reading it all, so its answer is read anyway.
        while !request.is_empty() {
            if self.output.send_some(&mut request).await.is_err() {
                break;
            }
        }
        let mut error_at_close = UpstreamError::Unanswered;
        while let Ok(1..) = self.input.fill(0).await {
            if let Some((head, length)) = response::parse(self.input.received())? {
                self.input.consume(length);
                self.body = BodyDecoder::new(head.framing);
                self.keep_alive = head.keep_alive && request.is_empty();
                return Ok(head);
            }
            error_at_close = UpstreamError::Truncated;
        }
        Err(error_at_close)
    }

    /// Waits until there is more of the body, with room for `expected` bytes.
    pub async fn fill(&mut self, expected: usize) -> Result<(), UpstreamError> {
        if !self.needs_bytes() {
            return Ok(());
        }
        let read = self.input.fill(expected).await;
        self.handle_read(read)
    }

    /// Whether the next bytes may be waited for with [`Self::poll_fill`].
    pub fn is_pollable(&self) -> bool {
        self.needs_bytes() && !self.input.is_turn_over()
    }

    pub fn poll_fill(&mut self, context: &mut Context) -> Poll<Result<(), UpstreamError>> {
        self.input.poll_fill(context).map(|read| self.handle_read(read))
    }

    fn needs_bytes(&self) -> bool {
        self.input.received().is_empty() && !self.body.is_done()
    }

    fn handle_read(&mut self, read: io::Result<usize>) -> Result<(), UpstreamError> {
        match read {
            Ok(0) if self.body.ends_at_close() => self.body = BodyDecoder::new(Framing::Length(0)),
            Ok(0) | Err(_) => return Err(UpstreamError::Truncated),
            Ok(_) => {}
        }
        Ok(())
    }

    /// Passes on what has come, and says whether that was all.
    pub fn decode(&mut self, sink: impl FnMut(&[u8])) -> Result<bool, UpstreamError> {
        let used = self.body.decode(self.input.received(), sink)?;
        self.input.consume(used);
        Ok(self.body.is_done())
    }

    async fn discard_body(&mut self) -> Result<(), UpstreamError> {
        while !self.is_finished() {
            self.fill(0).await?;
            self.decode(|_| {})?;
        }
        Ok(())
    }

    pub fn delay_acks(&self) {
        self.output.delay_acks();
    }

    pub fn is_finished(&self) -> bool {
        self.body.is_done()
    }
}

struct Idle {
    upstream: Box<Upstream>,
    since: Instant,
}

pub struct Upstreams {
    settings: ShardSettings,
    /// Oldest first. The newest is reused, so that spare connections expire.
    idle: RefCell<AHashMap<Peer, VecDeque<Idle>>>,
}

impl Upstreams {
    pub fn new(settings: ShardSettings) -> Self {
        Self { settings, idle: RefCell::default() }
    }

    /// Idle connections and those of the shard's `requests` together stay within `max_connections`.
    pub async fn connect(
        &self,
        peer: &Peer,
        timeout: Duration,
        requests: usize,
    ) -> Result<Box<Upstream>, UpstreamError> {
        self.make_room(requests);
        let connecting = Upstream::connect(peer.clone(), &self.settings);
        match Alarm::default().limit(Instant::now() + timeout, connecting).await {
            Some(Ok(upstream)) => Ok(upstream),
            Some(Err(error)) if is_exhaustion(&error) => {
                self.idle.borrow_mut().clear();
                Err(UpstreamError::Exhausted(error))
            }
            Some(Err(error)) => Err(UpstreamError::Unreachable(error)),
            None => Err(UpstreamError::Unreachable(io::ErrorKind::TimedOut.into())),
        }
    }

    /// Closes one idle connection, if there are too many beside those of the shard's `requests`.
    fn make_room(&self, requests: usize) {
        let mut idle = self.idle.borrow_mut();
        let idle_count: usize = idle.values().map(VecDeque::len).sum();
        if requests + idle_count > self.settings.max_connections
            && let Some(connections) = idle.values_mut().find(|connections| !connections.is_empty())
        {
            connections.pop_front();
        }
    }

    pub fn take_idle(&self, peer: &Peer) -> Option<Box<Upstream>> {
        let Idle { upstream, since } = self.idle.borrow_mut().get_mut(peer)?.pop_back()?;
        let idle_time = since.elapsed();
        let is_open = idle_time < TRUSTED_IDLE || (idle_time < MAX_IDLE && !upstream.output.has_peer_closed());
        is_open.then_some(upstream)
    }

    /// Keeps a connection whose response ended cleanly (9112 §9.3), and closes any other.
    pub fn keep(&self, upstream: Box<Upstream>) {
        let has_ended_cleanly = upstream.is_finished() && upstream.input.received().is_empty();
        if !has_ended_cleanly || !upstream.keep_alive {
            return;
        }
        let mut idle = self.idle.borrow_mut();
        let connections = idle.entry(upstream.peer.clone()).or_default();
        connections.push_back(Idle { upstream, since: Instant::now() });
        if connections.len() > self.settings.max_idle_per_replica {
            connections.pop_front();
        }
    }

    /// Reads the end of a body whose last event has come, so that the connection can be kept.
    pub async fn keep_when_finished(&self, mut upstream: Box<Upstream>) {
        Alarm::default().limit(Instant::now() + MAX_FINISHING, upstream.discard_body()).await;
        self.keep(upstream);
    }

    pub fn close_expired(&self, now: Instant) {
        self.idle.borrow_mut().retain(|_, connections| {
            let expired = connections.partition_point(|idle| now - idle.since >= MAX_IDLE);
            connections.drain(..expired);
            !connections.is_empty()
        });
    }
}
