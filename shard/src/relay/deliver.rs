//! Sending a committed answer to the client.

use std::rc::Rc;
use std::time::Instant;

use super::{Answer, Content, read_events, silent_for};
use crate::account::Account;
use crate::api::error::Code;
use crate::api::event;
use crate::api::stream::EventStream;
use crate::client::{Client, Left};
use crate::event_loop::Shard;
use crate::upstream::Upstream;
use crate::{runtime, sse};

pub async fn deliver(
    shard: &Rc<Shard>,
    client: &mut Client,
    account: &mut Account<'_>,
    answer: Answer,
) -> Result<(), Left> {
    let Answer { headers, content, charge } = answer;
    let (mut upstream, mut events) = match content {
        Content::Stream { upstream, events } => (upstream, events),
        Content::Whole { status, body } => {
            drop(charge);
            account.note_usage(event::usage_in(&body), || 0);
            account.complete();
            return client.reply(status, &headers, &body).await;
        }
    };
    account.note_first_output(Instant::now());
    client.begin_stream(&headers);
    let relayed = relay_until_ending(shard, client, &mut upstream, &mut events).await;

    // The replica is released before the last write, which a slow client could hold up.
    match &events.progress.ending {
        Some(Ok(())) => {
            account.complete();
            keep(shard, upstream);
        }
        Some(Err(error)) => {
            account.fail(error);
            drop(upstream);
            let cause = if error.code == Code::EngineError { "The engine sent an error." } else { error.message() };
            tracing::warn!(replica = charge.replica().name, cause, "a stream broke");
        }
        None => drop(upstream),
    }
    drop(charge);
    account.note_usage(events.progress.usage, || events.progress.tally.tokens());
    relayed?;
    events.write_failure();
    client.send_events(&events.ready, true).await
}

/// The loop that runs for every token. It reads only after the client has taken the last write,
/// so a slow client pauses its replica, and that pause is not counted as silence.
async fn relay_until_ending(
    shard: &Shard,
    client: &mut Client,
    upstream: &mut Upstream,
    events: &mut EventStream,
) -> Result<(), Left> {
    let (silence_timeout, keep_alive_interval) = (client.limits.silence_timeout, client.limits.keep_alive_interval);
    let mut events_counted = 0;
    let (mut last_event, mut last_write) = (Instant::now(), Instant::now());
    loop {
        let new_events =
            events.progress.events_seen - std::mem::replace(&mut events_counted, events.progress.events_seen);
        shard.stats.borrow_mut().events += new_events;
        if events.progress.ending.is_some() {
            return Ok(());
        }
        if !events.ready.is_empty() {
            client.send_events(&events.ready, false).await?;
            events.ready.clear();
            events.ready.shrink_to(shard.settings.replica_buffer);
            last_write = Instant::now();
            if new_events > 0 {
                last_event = last_write;
            }
        }
        let (give_up, comment) = (last_event + silence_timeout, last_write + keep_alive_interval);
        match client.attend(give_up.min(comment), read_events(upstream, events)).await? {
            Some(()) => {}
            None if give_up <= comment => events.fail(silent_for(silence_timeout)),
            None => events.ready.extend_from_slice(sse::KEEP_ALIVE),
        }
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
