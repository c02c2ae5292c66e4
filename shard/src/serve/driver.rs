//! Does what a [`Relay`] asks for, and tells it what came of that. It decides nothing.

use std::pin::pin;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_channel::oneshot;
use scheduler::Time;

use super::exchange::Exchange;
use super::limits;
use super::shard::Shard;
use super::upstream::{Upstream, UpstreamError};
use crate::api::error::ApiError;
use crate::clock;
use crate::io::runtime::{self, Alarm};
use crate::io::socket::{MAX_TRANSFER_BYTES, Pieces};
use crate::relay::{Action, Event, Last, Left, Moving, Relay, Stop};
use crate::table::pool::{AdapterNeed, Peer};

/// The kernel forgets the setting after a pause.
const ACK_SETTING_INTERVAL: Duration = Duration::from_secs(1);
/// An answer that is over so soon has too few packets to be worth the system call.
const SHORT_ANSWER: Duration = Duration::from_millis(50);
/// A backlog comes in large reads that follow each other at once. New tokens come in small ones.
const BACKLOG_GAP: Duration = Duration::from_millis(5);
const LEAST_BACKLOG_BYTES: usize = 1024;
const MAX_CATCH_UP: Duration = Duration::from_secs(2);

pub async fn drive(shard: &Rc<Shard>, exchange: &mut Exchange<'_, '_>, relay: Relay<'_>) -> Result<(), Stop> {
    let (mut driver, mut upstream) = (Driver { exchange, relay }, None::<Box<Upstream>>);
    let mut acks_due = if shard.handle().settings.delay_replica_acks { clock::now() + SHORT_ANSWER } else { Time::MAX };
    loop {
        let action = driver.relay.action.take().expect("each outcome leads to an action");
        // The replica is released before the last write, which a slow client could hold up.
        match (upstream.take_if(|_| !matches!(action, Action::Read(_) | Action::CatchUp)), &action) {
            // The end of its body may follow its last event in another read, and the client need not wait for that.
            (Some(upstream), Action::End(Last::Events { is_whole: true })) if !upstream.is_finished() => {
                let shard = Rc::clone(shard);
                runtime::spawn(async move { shard.upstreams.keep_when_finished(upstream).await });
            }
            (upstream, _) => upstream.into_iter().for_each(|upstream| shard.upstreams.keep(upstream)),
        }
        match action {
            Action::Bind(moving) => {
                match driver.wait(Box::pin(bind(shard, moving))).await {
                    Some(Ok(moving)) => driver.tell(Event::Bound(moving)),
                    Some(Err(error)) => driver.tell(Event::Stop(error.into())),
                    None => {}
                }
                continue;
            }
            Action::Queue(pool, request) => {
                let admitted = driver.wait(Box::pin(pool.waiting_room.wait(request))).await;
                admitted.map(|admitted| driver.tell(Event::Admitted(admitted.map(Box::new))))
            }
            Action::LoadAdapter(endpoint, source) => {
                let (loaded, outcome) = oneshot::channel();
                let _ = endpoint.adapter_needs.unbounded_send(AdapterNeed { source: *source, loaded });
                driver.wait(outcome).await.map(|outcome| driver.tell(Event::Loaded(outcome == Ok(true))))
            }
            Action::Send(endpoint, request) => match Box::pin(driver.send(&endpoint.peer, request)).await {
                Some(Ok(answering)) => upstream.replace(answering).map(drop),
                sent => sent.and_then(Result::err).map(|error| driver.tell(Event::Stop(Stop::Error(error.into())))),
            },
            Action::Read(expected) => {
                let upstream = upstream.as_mut().expect("reading follows a head");
                let Some(filled) = driver.wait(upstream.fill(expected)).await else { continue };
                let read = filled.and_then(|()| upstream.decode(|bytes| driver.relay.handle_bytes(bytes)));
                let now = clock::now();
                driver.relay.handle(Event::Read(read.map_err(Into::into)), now);
                (now >= acks_due && driver.relay.is_streaming()).then(|| {
                    acks_due = now + ACK_SETTING_INTERVAL;
                    upstream.delay_acks();
                })
            }
            Action::CatchUp => {
                Box::pin(driver.catch_up(upstream.as_mut().expect("a stream has a connection"))).await;
                continue;
            }
            Action::End(Last::Stop(stop)) => return Err(stop),
            Action::End(Last::Events { .. }) => return Ok(driver.write(true).await?),
            Action::End(Last::Answer(head, body)) => {
                return Ok(Box::pin(driver.exchange.reply(head.status, &head.forwarded, body)).await?);
            }
        };
    }
}

/// Counts and reserves a request for the pool that it is moving to.
async fn bind(shard: &Shard, mut moving: Box<Moving>) -> Result<Box<Moving>, ApiError> {
    let table = shard.gateway.table.load_full();
    let tenant = moving.caller.tenant.id;
    let counting = async move { moving.order.bind(&table, None, clock::now()).await.map(|()| moving) };
    let mut moving = shard.gateway.workers.run(tenant, counting).await.map_err(|_| ApiError::worker_failed())??;
    limits::reserve(&moving.caller, &moving.order, &mut moving.holdings).await?;
    Ok(moving)
}

struct Driver<'e, 'c, 's, 'a> {
    exchange: &'e mut Exchange<'c, 's>,
    relay: Relay<'a>,
}

impl Driver<'_, '_, '_, '_> {
    fn tell(&mut self, event: Event) {
        self.relay.handle(event, clock::now());
    }

    /// Gives `None` if the relay wants something else done first. It waits only after the client has
    /// taken the last write, so a slow client pauses its replica.
    async fn wait<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        while self.relay.action.is_none() {
            let event = if self.relay.outbox.is_empty() {
                match self.exchange.connection.attend(clock::instant_of(self.relay.deadline()), &mut work).await {
                    Ok(Some(output)) => return Some(output),
                    Ok(None) => Event::Timeout,
                    Err(stop) => Event::Stop(stop),
                }
            } else {
                let written = self.write(false).await;
                self.tell(Event::Written);
                match written {
                    Ok(()) => continue,
                    Err(Left) => Event::Stop(Stop::Left),
                }
            };
            self.tell(event);
        }
        None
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
        self.tell(Event::CaughtUp);
    }

    async fn write(&mut self, is_last: bool) -> Result<(), Left> {
        self.relay.stream_headers.take().inspect(|headers| self.exchange.begin_stream(headers));
        self.exchange.send_events(&mut self.relay.outbox, is_last).await
    }

    /// Sends a request, and tells the relay the head of its response.
    async fn send(&mut self, peer: &Peer, request: Pieces) -> Option<Result<Box<Upstream>, UpstreamError>> {
        let (shard, timeout) = (self.exchange.connection.shard, self.exchange.connection.limits.connect_timeout);
        let mut was_unanswered = false;
        if let Some(idle) = shard.upstreams.take_idle(peer) {
            match self.send_on(idle, request.clone()).await? {
                // The replica closed it as we reused it, which is nobody's fault (9112 §9.5).
                Err(UpstreamError::Unanswered) => was_unanswered = true,
                result => return Some(result),
            }
        }
        match self.wait(Box::pin(shard.upstreams.connect(peer, timeout, shard.handle().requests()))).await? {
            Ok(upstream) => self.send_on(upstream, request).await,
            // It was there until it had this request, which may be what ended it.
            Err(UpstreamError::Unreachable(_)) if was_unanswered => Some(Err(UpstreamError::Unanswered)),
            error => Some(error),
        }
    }

    async fn send_on(
        &mut self,
        mut upstream: Box<Upstream>,
        request: Pieces,
    ) -> Option<Result<Box<Upstream>, UpstreamError>> {
        self.tell(Event::Sent);
        let head = self.wait(upstream.exchange(request)).await?;
        Some(head.map(|head| self.tell(Event::Head(head))).map(|()| upstream))
    }
}
