//! Does what a [`Relay`] asks for, and tells it what came of that. The driver decides nothing.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_channel::oneshot;
use scheduler::Time;

use super::exchange::Exchange;
use super::limits;
use super::shard::Shard;
use super::upstream::{Upstream, UpstreamError};
use crate::api::error::ApiError;
use crate::clock;
use crate::gateway::Phase;
use crate::io::runtime::{self, Alarm};
use crate::io::socket::{MAX_TRANSFER_BYTES, Pieces};
use crate::relay::{Last, Left, Moving, Relay, RelayAction, RelayEvent, Stop};
use crate::table::pool::{AdapterNeed, Peer};

/// The kernel forgets the setting after a pause.
const ACK_SETTING_INTERVAL: Duration = Duration::from_secs(1);
/// An answer that is over so soon has too few packets to be worth the system call.
const SHORT_ANSWER: Duration = Duration::from_millis(50);
/// A backlog comes in large reads, of which the last may wait 40 ms for a delayed ACK. New tokens come in small ones.
const BACKLOG_GAP: Duration = Duration::from_millis(50);
const LEAST_BACKLOG_BYTES: usize = 1024;
const MAX_CATCH_UP: Duration = Duration::from_secs(2);

pub async fn drive(shard: &Rc<Shard>, exchange: &mut Exchange<'_, '_>, relay: Relay<'_>) -> Result<(), Stop> {
    let mut upstream: Option<Box<Upstream>> = None;
    let acks_due = if shard.handle().settings.delay_replica_acks { clock::now() + SHORT_ANSWER } else { Time::MAX };
    let mut driver = RelayDriver { exchange, relay, acks_due };
    loop {
        let action = driver.relay.action.take().expect("each outcome leads to an action");
        // The replica is released before the last write, which a slow client could hold up.
        if !matches!(action, RelayAction::Read(_) | RelayAction::CatchUp)
            && let Some(upstream) = upstream.take()
        {
            release(shard, upstream, &action);
        }
        match action {
            RelayAction::Bind(moving) => match driver.wait(Box::pin(bind(shard, moving))).await {
                Some(Ok(moving)) => driver.tell(RelayEvent::Bound(moving)),
                Some(Err(error)) => driver.tell(RelayEvent::Stop(error.into())),
                None => {}
            },
            RelayAction::Queue(pool, request) => {
                if let Some(admitted) = driver.wait(Box::pin(pool.waiting_room.wait(request))).await {
                    driver.tell(RelayEvent::Admitted(admitted.map(Box::new)));
                }
            }
            RelayAction::LoadAdapter(endpoint, source) => {
                let (loaded, outcome) = oneshot::channel();
                let _ = endpoint.adapter_needs.unbounded_send(AdapterNeed { source: *source, loaded });
                if let Some(outcome) = driver.wait(outcome).await {
                    driver.tell(RelayEvent::Loaded(outcome == Ok(true)));
                }
            }
            RelayAction::Send(endpoint, request) => match Box::pin(driver.send(&endpoint.peer, request)).await {
                Some(Ok(answering)) => upstream = Some(answering),
                Some(Err(error)) => driver.tell(RelayEvent::Stop(Stop::Error(error.into()))),
                None => {}
            },
            RelayAction::Read(expected) => {
                let upstream = upstream.as_mut().expect("reading follows a head");
                let Some(filled) = driver.wait(upstream.fill(expected)).await else { continue };
                driver.take_in(upstream, filled);
                if driver.relay.is_flowing() && driver.exchange.can_send_now() {
                    let has_sent_all = poll_fn(|context| driver.poll_tokens(upstream, context)).await;
                    if !has_sent_all {
                        let written = driver.exchange.connection.flush().await;
                        driver.note_write(written);
                    }
                }
            }
            RelayAction::CatchUp => {
                let upstream = upstream.as_mut().expect("a stream has a connection");
                Box::pin(driver.catch_up(upstream)).await;
            }
            RelayAction::End(Last::Stop(stop)) => return Err(stop),
            RelayAction::End(Last::Events { .. }) => return Ok(driver.write(true).await?),
            RelayAction::End(Last::Answer(head, body)) => {
                return Ok(Box::pin(driver.exchange.reply(head.status, &head.forwarded, body)).await?);
            }
        }
    }
}

/// Gives up the connection to a replica, which the `next` action does not use.
fn release(shard: &Rc<Shard>, upstream: Box<Upstream>, next: &RelayAction) {
    let has_ended_well = matches!(next, RelayAction::End(Last::Events { is_whole: true }));
    if has_ended_well && !upstream.is_finished() {
        // The end of the body may follow the last event in another read, and the client need not wait for that.
        let shard = Rc::clone(shard);
        runtime::spawn(async move { shard.upstreams.keep_when_finished(upstream).await });
    } else {
        shard.upstreams.keep(upstream);
    }
}

/// Counts and reserves a request for the pool that it is moving to.
async fn bind(shard: &Shard, mut moving: Box<Moving>) -> Result<Box<Moving>, ApiError> {
    let table = shard.gateway.table.load_full();
    let tenant = moving.caller.tenant.id;
    let counting = async move {
        moving.order.bind(&table, None, clock::now()).await?;
        Ok::<_, ApiError>(moving)
    };
    let Ok(counted) = shard.gateway.workers.run(tenant, counting).await else { return Err(ApiError::worker_failed()) };
    let mut moving = counted?;
    limits::reserve(&moving.caller, &moving.order, &mut moving.holdings).await?;
    Ok(moving)
}

struct RelayDriver<'e, 'c, 's, 'a> {
    exchange: &'e mut Exchange<'c, 's>,
    relay: Relay<'a>,
    /// When the replica's connection is next told to delay its ACKs.
    acks_due: Time,
}

impl RelayDriver<'_, '_, '_, '_> {
    fn tell(&mut self, event: RelayEvent) {
        self.relay.handle(event, clock::now());
    }

    /// Gives `None` if the relay wants something else done first. The wait begins only after the client has
    /// taken the last write, so a slow client pauses its replica.
    async fn wait<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        while self.relay.action.is_none() {
            if !self.relay.outbox.is_empty() {
                let written = self.write(false).await;
                self.note_write(written);
                continue;
            }
            match self.exchange.connection.attend(clock::instant_of(self.relay.deadline()), &mut work).await {
                Ok(Some(output)) => return Some(output),
                Ok(None) => self.tell(RelayEvent::Timeout),
                Err(stop) => self.tell(RelayEvent::Stop(stop)),
            }
        }
        None
    }

    fn note_write(&mut self, written: Result<(), Left>) {
        self.tell(RelayEvent::Written);
        if let Err(Left) = written {
            self.tell(RelayEvent::Stop(Stop::Left));
        }
    }

    /// Gives the relay what a read has brought.
    fn take_in(&mut self, upstream: &mut Upstream, filled: Result<(), UpstreamError>) {
        let read = filled.and_then(|()| upstream.decode(|bytes| self.relay.handle_bytes(bytes)));
        let now = clock::now();
        self.relay.handle(RelayEvent::Read(read.map_err(Into::into)), now);
        if now >= self.acks_due && self.relay.is_streaming() {
            self.acks_due = now + ACK_SETTING_INTERVAL;
            upstream.delay_acks();
        }
    }

    /// The short way of a committed stream: each read is sent on at once, with no future made for either. This is
    /// ready as soon as anything else is to be done, with false if that is to wait for the client to take the rest.
    fn poll_tokens(&mut self, upstream: &mut Upstream, context: &mut Context) -> Poll<bool> {
        while self.relay.is_flowing() {
            if !self.relay.outbox.is_empty() && !self.exchange.send_events_now(&mut self.relay.outbox) {
                return Poll::Ready(false);
            }
            if !upstream.is_pollable() || self.exchange.connection.shard.phase.get() == Phase::Cutting {
                break;
            }
            let Poll::Ready(filled) = upstream.poll_fill(context) else {
                let deadline = clock::instant_of(self.relay.deadline());
                match std::task::ready!(self.exchange.connection.poll_interruption(deadline, context)) {
                    Ok(()) => self.tell(RelayEvent::Timeout),
                    Err(stop) => self.tell(RelayEvent::Stop(stop)),
                }
                break;
            };
            self.take_in(upstream, filled);
        }
        Poll::Ready(true)
    }

    /// Reads for as long as the replica has a backlog to send.
    async fn catch_up(&mut self, upstream: &mut Upstream) {
        let mut alarm = Alarm::default();
        let deadline = Instant::now() + MAX_CATCH_UP;
        while Instant::now() < deadline {
            let filled = alarm.limit(Instant::now() + BACKLOG_GAP, upstream.fill(MAX_TRANSFER_BYTES)).await;
            let Some(Ok(())) = filled else { break };
            let mut read_bytes = 0;
            let is_done = upstream.decode(|bytes| {
                read_bytes += bytes.len();
                self.relay.handle_bytes(bytes);
            });
            self.relay.outbox.clear();
            if read_bytes < LEAST_BACKLOG_BYTES || !matches!(is_done, Ok(false)) {
                break;
            }
        }
        self.tell(RelayEvent::CaughtUp);
    }

    async fn write(&mut self, is_last: bool) -> Result<(), Left> {
        if let Some(headers) = self.relay.stream_headers.take() {
            self.exchange.begin_stream(&headers);
        }
        self.exchange.send_events(&mut self.relay.outbox, is_last).await
    }

    /// Sends a request, and tells the relay the head of its response.
    async fn send(&mut self, peer: &Peer, request: Pieces) -> Option<Result<Box<Upstream>, UpstreamError>> {
        let shard = self.exchange.connection.shard;
        let timeout = self.exchange.connection.limits.connect_timeout;
        let mut was_unanswered = false;
        if let Some(idle) = shard.upstreams.take_idle(peer) {
            match self.send_on(idle, request.clone()).await? {
                // The replica closed the connection as we reused it, which is nobody's fault (9112 §9.5).
                Err(UpstreamError::Unanswered) => was_unanswered = true,
                result => return Some(result),
            }
        }
        match self.wait(Box::pin(shard.upstreams.connect(peer, timeout, shard.handle().requests()))).await? {
            Ok(upstream) => self.send_on(upstream, request).await,
            // The replica was there until it had this request, which may be what ended it.
            Err(UpstreamError::Unreachable(_)) if was_unanswered => Some(Err(UpstreamError::Unanswered)),
            error => Some(error),
        }
    }

    async fn send_on(
        &mut self,
        mut upstream: Box<Upstream>,
        request: Pieces,
    ) -> Option<Result<Box<Upstream>, UpstreamError>> {
        self.tell(RelayEvent::Sent);
        let head = self.wait(upstream.exchange(request)).await?;
        match head {
            Ok(head) => {
                self.tell(RelayEvent::Head(head));
                Some(Ok(upstream))
            }
            Err(error) => Some(Err(error)),
        }
    }
}
