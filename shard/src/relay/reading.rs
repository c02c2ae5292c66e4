//! How a [`Relay`] takes in a replica's answer, and passes it on.

use bytes::Bytes;
use scheduler::Time;

use super::account::Account;
use super::action::{Last, RelayAction};
use super::answer::{self, Answer, Held, SPARED_BYTES};
use super::machine::{OpenAttempt, REVIEW_INTERVAL, Relay};
use super::resume::Resume;
use super::split;
use super::story::{Prefill, WorkDone};
use crate::api::dialect::Dialect;
use crate::api::error::{ApiError, Code};
use crate::api::event::Usage;
use crate::api::route::Form;
use crate::api::service_tier;
use crate::api::stream::StreamProgress;
use crate::api::tally::BYTES_PER_TOKEN;
use crate::buffers::Overflow;
use crate::io::socket::{MAX_TRANSFER_BYTES, SMALL_WRITE_BYTES};
use crate::reporting::record::Part;
use crate::wire::http::response::ResponseHead;

/// What an ordinary stream's events take is part of its connection's cost, and is not held against the buffer limit.
const UNCOUNTED_BYTES: usize = 2 * SMALL_WRITE_BYTES;

impl Relay<'_> {
    /// Whether the stream has begun, and its events come a few at a time.
    pub fn is_flowing(&self) -> bool {
        let wants_little = matches!(self.action, Some(RelayAction::Read(..=SMALL_WRITE_BYTES)));
        wants_little
            && self.stream_headers.is_none()
            && self.outbox.capacity() <= SMALL_WRITE_BYTES
            && self.is_streaming()
    }

    pub(super) fn handle_read(&mut self, read: Result<bool, ApiError>, now: Time) {
        // Reads grow while they come full, as long as the buffer limit leaves room.
        self.read_room = (2 * self.read_bytes).min(MAX_TRANSFER_BYTES);
        self.read_bytes = 0;
        let has_room = self.count_memory();
        if !has_room {
            self.read_room = 0;
        }
        self.action = Some(RelayAction::Read(self.read_room));

        let Some(current) = &mut self.current else { return };
        let holds_too_much = !has_room && current.answer.held_bytes() > SPARED_BYTES;
        match &mut current.answer {
            Answer::Stream(stream) => {
                let events = &mut stream.events;
                match read {
                    Ok(false) if holds_too_much => events.overflow(Overflow::NoRoom),
                    // The SDKs would take a stream that just stops for a success.
                    Ok(true) if events.progress.ending.is_none() => {
                        events.fail(ApiError::replica_failed("its stream stopped before the end"));
                    }
                    Ok(_) => {}
                    Err(error) => events.fail(error),
                }
                self.commit_if_answered(now);
                self.relay_events(now);
            }
            Answer::Whole(_, body) => {
                if let Err(why) = body.spare() {
                    let error = ApiError::overflow(why, Code::AnswerTooLarge, "answer", self.limits.max_answer);
                    return self.stop_attempt(error.into(), now);
                }
                match read {
                    Ok(false) => {}
                    Ok(true) => self.take_whole(now),
                    Err(error) => self.stop_attempt(error.into(), now),
                }
            }
            Answer::Awaited => {}
        }
    }

    /// False if the buffer limit leaves no room for what the answer holds.
    pub(super) fn count_memory(&mut self) -> bool {
        let resume = self.plan.as_ref().and_then(|plan| plan.resume.as_ref());
        let resume_bytes = resume.map_or(0, Resume::held_bytes);
        let answer_bytes = self.current.as_ref().map_or(0, |current| current.answer.held_bytes());
        let bytes = self.read_room + answer_bytes + resume_bytes + self.outbox.capacity();
        self.share.resize(bytes.saturating_sub(UNCOUNTED_BYTES))
    }

    /// An unstreamed answer has come to its end.
    fn take_whole(&mut self, now: Time) {
        let part = self.part();
        let (Some(current), Some(plan)) = (&mut self.current, &self.plan) else { return };
        let Answer::Whole(head, body) = std::mem::replace(&mut current.answer, Answer::Awaited) else { return };
        let body = body.freeze();
        if part == Part::Prefill {
            return self.handle_prefill_reply(&head, &body, now);
        }
        let has_adapter = plan.order.adapter().is_some();
        // Another gateway may have unloaded the adapter.
        if head.status == 404 && has_adapter && !current.has_met_404 {
            current.has_met_404 = true;
            return self.load_adapter();
        }
        match answer::read_whole(&head, &body, &plan.order.call, has_adapter) {
            Ok(counted) => {
                // A translation has no counts, and is little but its text.
                let text_bytes = if plan.order.call.route.form == Some(Form::Audio) { body.len() } else { 0 };
                let seen_tokens = (text_bytes / BYTES_PER_TOKEN) as u64;
                self.account.story.work = Some(WorkDone { counted, seen_tokens, ..WorkDone::default() });
                self.complete_whole(head, body, counted, now);
            }
            Err(error) => self.stop_attempt(error.into(), now),
        }
    }

    fn complete_whole(&mut self, head: Box<ResponseHead>, mut body: Bytes, counted: Option<Usage>, now: Time) {
        self.finish_split();
        self.release(Ok(counted), now);
        if let Some(tokens) = self.cached_tokens_to_show()
            && let Some(place) = split::wrong_count(&body, tokens)
        {
            body = [&body[..place.start], tokens.to_string().as_bytes(), &body[place.end..]].concat().into();
        }
        if self.marks_tier() {
            body = service_tier::mark(&body).into();
        }
        self.end(Last::Answer(head, body));
    }

    fn marks_tier(&self) -> bool {
        self.plan.as_ref().is_some_and(|plan| plan.order.marks_tier())
    }

    /// The prefill replica's count. Messages has no field of that name, except by chance in a tool's input.
    fn cached_tokens_to_show(&self) -> Option<u64> {
        match self.account.story.prefill {
            Prefill::Remote { cached_tokens } if self.account.dialect() != Dialect::Messages => cached_tokens,
            _ => None,
        }
    }

    /// A stream is held back until it has output, or until too much has been held.
    fn commit_if_answered(&mut self, now: Time) {
        let Some(OpenAttempt { answer: Answer::Stream(stream), .. }) = &mut self.current else { return };
        let is_due = |held: &mut Box<Held>| stream.events.has_answer() || held.events.len() > self.limits.max_event;
        let Some(held) = stream.held.take_if(is_due) else { return };
        self.identity = stream.events.progress.identity.take();
        stream.events_noted = 0;
        self.commit(*held, now);
    }

    /// The present attempt has its first output, so the client gets what was held back.
    fn commit(&mut self, mut held: Held, now: Time) {
        if self.marks_tier() {
            held.events = service_tier::mark(&held.events);
        }
        self.outbox.extend(held.events);
        self.begins_at = Time::MAX;
        self.finish_split();
        let Account { story, stats, started, .. } = &mut *self.account;
        if let Some(logged) = story.attempt_log.last_mut() {
            logged.first_token = Some(now - *started - logged.began);
        }
        if !story.has_begun {
            story.has_begun = true;
            self.stream_headers = Some(held.headers);
        }
        let is_resumed = story.committed.is_some();
        if is_resumed {
            let has_broken = story.attempt_log.iter().nth_back(1).is_some_and(|last| last.end.is_failure());
            stats.borrow_mut().pool(&self.pool.name).resumes += u64::from(has_broken);
            return;
        }
        story.committed = Some(now);
        story.work = Some(WorkDone::default());
        self.latency.is_replica_silent = false;
        self.latency.handle_first_output(self.account, now);

        // From here on, only a resume can make another attempt.
        if let Some(plan) = &mut self.plan {
            plan.resume = Resume::if_sound(&plan.order);
            if plan.resume.is_none() {
                self.plan = None;
            }
        }
        if let (None, Some(current)) = (&self.plan, &mut self.current) {
            current.attempt.stand_fast();
        }
    }

    /// This runs for every token.
    fn relay_events(&mut self, now: Time) {
        let cached_tokens = self.cached_tokens_to_show();
        let Some(current) = &mut self.current else { return };
        let Answer::Stream(stream) = &mut current.answer else { return };
        let Account { story, stats, .. } = &mut *self.account;
        let is_relayed = stream.held.is_none();
        let progress = &mut stream.events.progress;
        let new_events = progress.events_seen - stream.events_noted;
        stream.events_noted = progress.events_seen;

        let is_decoding = is_relayed || (progress.has_opened && progress.ending.is_none());
        if new_events > 0 && is_decoding {
            current.attempt.handle_event(output_so_far(progress), now);
            current.heard_at = now;
        }
        if is_relayed && let Some(work) = &mut story.work {
            work.counted = progress.usage;
        }
        if progress.usage.is_some()
            && let Some(tokens) = cached_tokens
            && let Some(place) = split::wrong_count(&self.outbox, tokens)
        {
            self.outbox.splice(place, tokens.to_string().into_bytes());
        }
        if new_events > 0 && is_relayed {
            self.events_sent += new_events;
            if !self.outbox.is_empty() {
                self.spoke_at = now;
            }
            stats.borrow_mut().events += new_events;
            if let Some(plan) = &mut self.plan
                && let Some(resume) = &mut plan.resume
            {
                resume.follow(&mut self.outbox, story.bill().usage);
            }
        }

        let counted = progress.usage;
        match progress.ending.take() {
            Some(Ok(())) => {
                self.release(Ok(counted), now);
                self.end(Last::Events { is_whole: true });
            }
            Some(Err(error)) => self.stop_attempt(error.into(), now),
            None if now >= self.reviewed_at + REVIEW_INTERVAL => self.review(true, now),
            None => {}
        }
    }
}

/// An event may hold several tokens, and only running counts say how many.
fn output_so_far(progress: &StreamProgress) -> u64 {
    match progress.running.output_tokens() {
        Some(tokens) if progress.tally.events > 0 => tokens.max(1),
        _ => progress.tally.events,
    }
}
