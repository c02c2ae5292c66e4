//! How a [`Relay`] takes in a replica's answer, and passes it on.

use scheduler::Time;

use super::account::Account;
use super::action::{Action, Last};
use super::answer::{self, Answer, SPARED_BYTES, Stream};
use super::machine::{Leg, REVIEW_INTERVAL, Relay};
use super::resume::Resume;
use super::split;
use super::stop::Stop;
use super::story::Work;
use crate::api::dialect::Dialect;
use crate::api::error::{ApiError, Code};
use crate::api::route::Form;
use crate::api::tally::BYTES_PER_TOKEN;
use crate::buffers::Overflow;
use crate::io::socket::{MAX_TRANSFER_BYTES, SMALL_WRITE_BYTES};
use crate::reporting::record::Part;

/// What an ordinary stream's events take is part of its connection's cost, and is not asked of the budget.
const UNCOUNTED_BYTES: usize = 2 * SMALL_WRITE_BYTES;

impl Relay<'_> {
    pub(super) fn handle_read(&mut self, read: Result<bool, ApiError>, now: Time) {
        // Reads grow while they come full, as long as the budget has room.
        self.read_room = (2 * std::mem::take(&mut self.read_bytes)).min(MAX_TRANSFER_BYTES);
        let has_room = self.count_memory();
        self.read_room *= usize::from(has_room);
        self.action = Some(Action::Read(self.read_room));
        let Some(Leg { answer, .. }) = &mut self.leg else { return };
        let (is_cramped, max_answer) = (!has_room && answer.held_bytes() > SPARED_BYTES, self.limits.max_answer);
        match answer {
            Answer::Stream(Stream { events, .. }) => {
                match read {
                    Ok(false) if is_cramped => events.overflow(Overflow::NoRoom),
                    // The SDKs would take a stream that just stops for a success.
                    Ok(true) if events.progress.ending.is_none() => {
                        events.fail(ApiError::replica_failed("its stream stopped before the end"));
                    }
                    Ok(_) => {}
                    Err(error) => events.fail(error),
                }
                self.relay_events(now);
            }
            Answer::Whole(_, body) => {
                let overflow = |why| ApiError::overflow(why, Code::AnswerTooLarge, "answer", max_answer);
                match body.spare().map_err(overflow).and(read) {
                    Ok(false) => {}
                    Ok(true) => self.take_whole(now),
                    Err(error) => self.end_attempt(Err(error.into()), now),
                }
            }
            Answer::Awaited => {}
        }
    }

    /// False if the budget has no room for what the answer holds.
    pub(super) fn count_memory(&mut self) -> bool {
        let kept = self.plan.as_ref().and_then(|plan| plan.resume.as_ref()).map_or(0, Resume::held_bytes);
        let held = self.leg.as_ref().map_or(0, |leg| leg.answer.held_bytes());
        self.share.resize((self.read_room + held + kept + self.outbox.capacity()).saturating_sub(UNCOUNTED_BYTES))
    }

    pub(super) fn take_whole(&mut self, now: Time) {
        let (Some(leg), Some(plan)) = (&mut self.leg, &self.plan) else { return };
        let Answer::Whole(head, body) = std::mem::replace(&mut leg.answer, Answer::Awaited) else { return };
        let (body, has_adapter) = (body.freeze(), plan.order.adapter().is_some());
        if leg.part == Part::Prefill {
            return self.hand_over(&head, &body, now);
        }
        // Another gateway may have unloaded the adapter.
        if head.status == 404 && has_adapter && !std::mem::replace(&mut leg.has_met_404, true) {
            return self.send(true);
        }
        match answer::read_whole(&head, &body, &plan.order.call, has_adapter) {
            Ok(counted) => {
                // A translation has no counts, and is little but its text.
                let text_bytes = if plan.order.call.route.form == Some(Form::Audio) { body.len() } else { 0 };
                let seen_tokens = (text_bytes / BYTES_PER_TOKEN) as u64;
                self.account.story.work = Some(Work { counted, seen_tokens, ..Work::default() });
                self.end_split();
                self.release(&Ok(counted), now);
                let cached = self.cached_tokens_to_show();
                let body =
                    match cached.and_then(|tokens| Some((split::wrong_count(&body, tokens)?, tokens.to_string()))) {
                        Some((place, tokens)) => {
                            [&body[..place.start], tokens.as_bytes(), &body[place.end..]].concat().into()
                        }
                        None => body,
                    };
                self.end(Last::Answer(head, body));
            }
            Err(error) => self.end_attempt(Err(error.into()), now),
        }
    }

    /// The prefill replica's count. Messages has no field of that name, except by chance in a tool's input.
    pub(super) fn cached_tokens_to_show(&self) -> Option<u64> {
        self.account.story.prefill_cached.flatten().filter(|_| self.account.dialect() != Dialect::Messages)
    }

    /// The present attempt has its first output, so the client gets what was held back.
    pub(super) fn commit(&mut self, [headers, first_events]: [Vec<u8>; 2], now: Time) {
        self.outbox.extend(first_events);
        self.begins_at = Time::MAX;
        self.end_split();
        let Account { story, stats, started, .. } = &mut *self.account;
        story
            .attempt_log
            .last_mut()
            .into_iter()
            .for_each(|noted| noted.first_token = Some(now - *started - noted.began));
        if !std::mem::replace(&mut story.has_begun, true) {
            self.stream_headers = Some(headers);
        }
        if story.committed.is_some() {
            return stats.borrow_mut().pool(&self.pool.name).resumes += 1;
        }
        (story.committed, story.work, story.is_replica_silent) = (Some(now), Some(Work::default()), false);
        self.account.judge_first_output(now);
        self.plan = self.plan.take().and_then(|mut plan| {
            plan.resume = Some(Resume::if_sound(&plan.order)?);
            Some(plan)
        });
    }

    /// This runs for every token.
    pub(super) fn relay_events(&mut self, now: Time) {
        if let Some(Leg { answer: Answer::Stream(Stream { events, held, events_noted }), .. }) = &mut self.leg
            && let Some(held) = held.take_if(|held| events.has_answer() || held[1].len() > self.limits.max_event)
        {
            (self.identity, *events_noted) = (events.progress.identity.take(), 0);
            self.commit(*held, now);
        }
        let cached_tokens = self.cached_tokens_to_show();
        let Some(Leg { attempt, heard_at, answer: Answer::Stream(stream), .. }) = &mut self.leg else { return };
        let (Stream { events, held, events_noted }, Account { story, stats, .. }) = (stream, &mut *self.account);
        let progress = &mut events.progress;
        let new_events = progress.events_seen - std::mem::replace(events_noted, progress.events_seen);
        if new_events > 0 && (held.is_none() || (progress.has_opened && progress.ending.is_none())) {
            // An event may hold several tokens, and only running counts say how many.
            let counted = progress.running.output_tokens().filter(|_| progress.tally.events > 0);
            attempt.handle_event(counted.map_or(progress.tally.events, |tokens| tokens.max(1)), now);
            *heard_at = now;
        }
        if let Some(work) = story.work.as_mut().filter(|_| held.is_none()) {
            work.counted = progress.usage;
        }
        if let Some(tokens) = cached_tokens.filter(|_| progress.usage.is_some())
            && let Some(place) = split::wrong_count(&self.outbox, tokens)
        {
            self.outbox.splice(place, tokens.to_string().into_bytes());
        }
        if new_events > 0 && held.is_none() {
            self.events_sent += new_events;
            self.spoke_at = if self.outbox.is_empty() { self.spoke_at } else { now };
            stats.borrow_mut().events += new_events;
            if let Some(resume) = self.plan.as_mut().and_then(|plan| plan.resume.as_mut()) {
                resume.follow(&mut self.outbox, story.bill().usage);
            }
        }
        if let Some(ending) = progress.ending.take() {
            let counted = progress.usage;
            self.end_attempt(ending.map(|()| counted).map_err(Stop::Error), now);
        } else if now >= self.reviewed_at + REVIEW_INTERVAL {
            self.review(true, now);
        }
    }
}
