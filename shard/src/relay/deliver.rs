//! Sending a committed answer to the client.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Instant;

use scheduler::health::{OUTPUT_REPORT_INTERVAL, Vitals};
use scheduler::ledger;

use super::resume::Resume;
use super::{Answer, Content, Outbound, Seat, log_failure, read_events, silent_for};
use crate::account::Account;
use crate::api::event::Usage;
use crate::api::stream::EventStream;
use crate::client::{Client, Left, Stop};
use crate::event_loop::Shard;
use crate::upstream::Upstream;
use crate::{clock, runtime, sse};

pub async fn deliver(
    shard: &Rc<Shard>,
    client: &mut Client,
    account: &mut Account<'_>,
    answer: Answer,
    outbound: Outbound,
) -> Result<(), Left> {
    let Answer { headers, content, seat } = answer;
    match content {
        Content::Whole { status, body } => {
            let route = outbound.call.route;
            let usage = route.form().map_or(Some(Usage::default()), |_| route.dialect.usage_in(&body));
            release(seat, usage.filter(|_| route.generates()));
            match usage {
                Some(usage) => account.bill(usage),
                None => account.bill_estimate(0),
            }
            account.complete(status);
            account.settle();
            client.reply(status, &headers, &body).await
        }
        Content::Stream { upstream, events } => {
            account.note_first_output();
            client.begin_stream(&headers);
            drop(headers);
            // Unless it may be needed again, the body is dropped here, and not at the end of a long stream.
            let resume = Resume::if_sound(outbound);
            stream(shard, client, account, (seat, upstream, events), resume).await
        }
    }
}

/// One replica's part of a stream.
pub(super) type Leg = (Seat, Box<Upstream>, Box<EventStream>);

async fn stream(
    shard: &Rc<Shard>,
    client: &mut Client,
    account: &mut Account<'_>,
    mut leg: Leg,
    mut resume: Option<Box<Resume>>,
) -> Result<(), Left> {
    let (mut events, relayed) = loop {
        let (mut seat, mut upstream, mut events) = leg;
        seat.charge.handle_first_token(clock::now());
        let relayed =
            relay_until_ending(shard, client, &seat.endpoint.vitals, &mut upstream, &mut events, &mut resume).await;
        // The replica is released before the last write, which a slow client could hold up.
        match &events.progress.ending {
            Some(Ok(())) => {
                keep(shard, upstream);
                release(seat, events.progress.usage);
            }
            Some(Err(error)) => {
                log_failure(&seat, error, "a stream broke");
                let broken = seat.charge.replica().id;
                drop((upstream, seat));
                if let Some(resume) = &mut resume {
                    match Box::pin(resume.continue_elsewhere(shard, client, account, &mut events, broken)).await {
                        Ok(Some(next)) => {
                            leg = next;
                            continue;
                        }
                        Ok(None) => {}
                        Err(Left) => break (events, Err(Left)),
                    }
                }
            }
            None => {}
        }
        break (events, relayed);
    };
    match (&resume, events.progress.usage) {
        (Some(resume), _) if resume.has_resumed() => resume.bill(account, &events),
        (_, Some(usage)) => account.bill(usage),
        (_, None) => account.bill_estimate(events.progress.tally.tokens()),
    }
    relayed?;
    match &events.progress.ending {
        Some(Err(error)) => account.fail(error),
        _ => account.complete(200),
    }
    account.settle();
    events.write_failure();
    client.send_events(&events.ready, true).await
}

/// The loop that runs for every token. It reads only after the client has taken the last write,
/// so a slow client pauses its replica, and that pause is not counted as silence.
async fn relay_until_ending(
    shard: &Shard,
    client: &mut Client,
    vitals: &Vitals,
    upstream: &mut Upstream,
    events: &mut EventStream,
    resume: &mut Option<Box<Resume>>,
) -> Result<(), Left> {
    let (silence_timeout, keep_alive_interval) = (client.limits.silence_timeout, client.limits.keep_alive_interval);
    let mut events_counted = 0;
    let [mut last_event, mut last_write, mut next_report] = [Instant::now(); 3];
    loop {
        let new_events =
            events.progress.events_seen - std::mem::replace(&mut events_counted, events.progress.events_seen);
        shard.stats.borrow_mut().events += new_events;
        if let Some(resume) = resume.as_mut().filter(|_| new_events > 0) {
            resume.follow(events);
        }
        if events.progress.ending.is_some() {
            return Ok(());
        }
        if !events.ready.is_empty() {
            client.send_events(&events.ready, false).await?;
            events.ready.clear();
            events.ready.shrink_to(shard.settings.replica_buffer);
            last_write = Instant::now();
        }
        if new_events > 0 {
            last_event = last_write;
            if last_event >= next_report {
                next_report = last_event + OUTPUT_REPORT_INTERVAL;
                vitals.note_output(clock::now());
                if shard.settings.delay_replica_acks {
                    upstream.delay_acks();
                }
            }
        }
        let (give_up, comment) = (last_event + silence_timeout, last_write + keep_alive_interval);
        let outcome = {
            let (mut read, mut has_waited) = (pin!(read_events(upstream, events)), false);
            // A stream that cannot resume has nothing to gain from giving up early.
            let is_lost = || resume.is_some() && vitals.is_lost();
            // Being polled again with nothing to read means a second of silence. Only then is the probes' word sought.
            let work = poll_fn(|context| match read.as_mut().poll(context) {
                Poll::Pending if std::mem::replace(&mut has_waited, true) && is_lost() => Poll::Ready(false),
                progress => progress.map(|()| true),
            });
            client.attend(give_up.min(comment), work).await
        };
        match outcome {
            Ok(Some(true)) => {}
            Ok(None) if comment < give_up => events.ready.extend_from_slice(sse::KEEP_ALIVE),
            Ok(_) => events.fail(silent_for(last_event.elapsed())),
            Err(Stop::Error(error)) => events.fail(error),
            Err(Stop::Left) => return Err(Left),
        }
    }
}

/// An answer that ran to its end teaches the router the replica's speed.
fn release(seat: Seat, usage: Option<Usage>) {
    if let Some(Usage { output_tokens, cached_tokens, .. }) = usage {
        seat.charge.finish(ledger::Usage { output_tokens, cached_tokens }, clock::now());
    }
}

/// The end of the replica's body may follow its last event in another read; the client need not wait for it.
fn keep(shard: &Rc<Shard>, upstream: Box<Upstream>) {
    if upstream.is_finished() {
        return shard.upstreams.keep(upstream);
    }
    let shard = Rc::clone(shard);
    runtime::spawn(async move { shard.upstreams.keep_when_finished(upstream).await });
}
