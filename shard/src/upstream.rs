//! Connections to replicas, and one shard's pool of idle ones.
//!
//! Dropping an [`Upstream`] closes it, which is how the engine learns to abort a request.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use ahash::AHashMap;
use rustix::io::Errno;

use crate::http::Malformed;
use crate::http::body::{BodyDecoder, Framing};
use crate::http::response::{self, ResponseHead};
use crate::runtime::{self, Alarm};
use crate::settings::ShardSettings;
use crate::socket::{self, Input, Output};
use crate::table::Peer;
use crate::tls::Session;

/// vLLM closes an idle connection after five seconds, without warning.
const MAX_IDLE: Duration = Duration::from_secs(4);
/// Reads grow to this while each one fills its buffer.
const MAX_READ_BYTES: usize = 256 * 1024;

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

/// Whether this host has run out of descriptors, ports or memory, which is no fault of a replica's.
pub fn is_exhaustion(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::MFILE | Errno::NFILE | Errno::ADDRNOTAVAIL | Errno::NOBUFS | Errno::NOMEM)
    )
}

pub struct Upstream {
    peer: Peer,
    input: Input,
    output: Output,
    body: BodyDecoder,
    keep_alive: bool,
    last_read_bytes: usize,
}

impl Upstream {
    async fn connect(peer: Peer, settings: &ShardSettings) -> io::Result<Box<Self>> {
        let (mut input, mut output) =
            socket::open(runtime::connect(peer.address).await?, settings.replica_buffer, settings)?;
        if let Some((config, name)) = peer.tls.clone() {
            let session = Session::new(rustls::ClientConnection::new(config, name).map_err(io::Error::other)?);
            socket::secure(&mut input, &mut output, session).await?;
        }
        let body = BodyDecoder::new(Framing::Length(0));
        Ok(Box::new(Self { peer, input, output, body, keep_alive: false, last_read_bytes: 0 }))
    }

    async fn exchange(&mut self, write_request: impl Fn(&mut Vec<u8>)) -> Result<ResponseHead, UpstreamError> {
        write_request(&mut self.output.pending);
        // A replica may refuse a request and close before reading it all, so its answer is read anyway.
        let was_sent = self.output.flush().await.is_ok();
        let mut silence = UpstreamError::Unanswered;
        while let Ok(1..) = self.input.fill(0).await {
            if let Some((head, length)) = response::parse(self.input.received())? {
                self.input.consume(length);
                self.body = BodyDecoder::new(head.framing);
                self.keep_alive = head.keep_alive && was_sent;
                self.last_read_bytes = 0;
                return Ok(head);
            }
            silence = UpstreamError::Truncated;
        }
        Err(silence)
    }

    /// Passes on the body bytes of one read. May be dropped and called again without losing any.
    pub async fn read_body(&mut self, sink: impl FnMut(&[u8])) -> Result<(), UpstreamError> {
        if self.input.received().is_empty() && !self.body.is_done() {
            match self.input.fill((2 * self.last_read_bytes).min(MAX_READ_BYTES)).await {
                Ok(0) if self.body.ends_at_close() => self.body = BodyDecoder::new(Framing::Length(0)),
                Ok(0) | Err(_) => return Err(UpstreamError::Truncated),
                Ok(bytes) => self.last_read_bytes = bytes,
            }
        }
        let used = self.body.decode(self.input.received(), sink)?;
        self.input.consume(used);
        Ok(())
    }

    pub fn delay_acks(&self) {
        self.output.delay_acks();
    }

    pub fn is_finished(&self) -> bool {
        self.body.is_done()
    }
}

/// An idle connection, and since when.
type Idle = (Box<Upstream>, Instant);

pub struct Upstreams {
    settings: ShardSettings,
    /// Oldest first. The newest is reused, so that spare connections expire.
    idle: RefCell<AHashMap<Peer, VecDeque<Idle>>>,
}

impl Upstreams {
    pub fn new(settings: ShardSettings) -> Self {
        Self { settings, idle: RefCell::default() }
    }

    /// Sends a request and reads the head of its response.
    pub async fn send(
        &self,
        peer: &Peer,
        connect_timeout: Duration,
        write_request: impl Fn(&mut Vec<u8>),
    ) -> Result<(Box<Upstream>, ResponseHead), UpstreamError> {
        let mut was_unanswered = false;
        if let Some(mut upstream) = self.take_idle(peer) {
            match upstream.exchange(&write_request).await {
                // The replica closed it as we reused it, which is nobody's fault (9112 §9.5).
                Err(UpstreamError::Unanswered) => was_unanswered = true,
                result => return result.map(|head| (upstream, head)),
            }
        }
        let connecting = Box::pin(Upstream::connect(peer.clone(), &self.settings));
        let connected = Alarm::default().limit(Instant::now() + connect_timeout, connecting).await;
        let mut upstream =
            connected.unwrap_or(Err(io::ErrorKind::TimedOut.into())).map_err(|error| match self.explain(error) {
                // It was there until it had this request, which may be what ended it.
                UpstreamError::Unreachable(_) if was_unanswered => UpstreamError::Unanswered,
                error => error,
            })?;
        upstream.exchange(write_request).await.map(|head| (upstream, head))
    }

    fn explain(&self, error: io::Error) -> UpstreamError {
        if !is_exhaustion(&error) {
            return UpstreamError::Unreachable(error);
        }
        self.idle.borrow_mut().clear();
        UpstreamError::Exhausted(error)
    }

    fn take_idle(&self, peer: &Peer) -> Option<Box<Upstream>> {
        let (upstream, since) = self.idle.borrow_mut().get_mut(peer)?.pop_back()?;
        (since.elapsed() < MAX_IDLE && !upstream.output.has_peer_closed()).then_some(upstream)
    }

    /// Keeps a connection whose response ended cleanly (9112 §9.3), and closes any other.
    pub fn keep(&self, upstream: Box<Upstream>) {
        if upstream.is_finished() && upstream.keep_alive && upstream.input.received().is_empty() {
            let mut idle = self.idle.borrow_mut();
            let connections = idle.entry(upstream.peer.clone()).or_default();
            connections.push_back((upstream, Instant::now()));
            if connections.len() > self.settings.max_idle_per_replica {
                connections.pop_front();
            }
        }
    }

    /// Reads the end of a body whose last event has come, so that the connection can be kept.
    pub async fn keep_when_finished(&self, mut upstream: Box<Upstream>) {
        let finish = async { while !upstream.is_finished() && upstream.read_body(|_| {}).await.is_ok() {} };
        Alarm::default().limit(Instant::now() + Duration::from_secs(1), finish).await;
        self.keep(upstream);
    }

    pub fn close_expired(&self, now: Instant) {
        self.idle.borrow_mut().retain(|_, connections| {
            connections.drain(..connections.partition_point(|(_, since)| now - *since >= MAX_IDLE));
            !connections.is_empty()
        });
    }
}
