//! What the Responses and Messages APIs share: one answer, told in named events.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use serde_json::Value;

use super::reply::Reply;

/// An answer, as far as it has come.
pub(super) struct Answer {
    pub id: u64,
    pub model: String,
    /// The function that the answer calls, in which case `text` is its arguments.
    pub tool: Option<String>,
    pub text: String,
    pub input_tokens: usize,
    pub output_tokens: usize,
    /// Prompt tokens found in the cache and added to it, if they are to be reported.
    pub cache: Option<(usize, usize)>,
    /// Whether it ends by itself, short of its limit.
    pub stops: bool,
}

/// How an API tells of an answer. An event's `type` is also its name.
pub(super) trait Telling {
    const NUMBERS_EVENTS: bool;

    fn before_prefill(&self, answer: &Answer) -> Vec<Value>;
    fn opening(&self, answer: &Answer) -> Vec<Value>;
    fn delta(&self, answer: &Answer, text: &str) -> Value;
    fn ending(&self, answer: &Answer) -> Vec<Value>;
    fn whole(&self, answer: &Answer) -> Value;
}

pub(super) struct Teller<T> {
    reply: Reply,
    telling: T,
    answer: Answer,
}

impl<T: Telling + 'static> Teller<T> {
    pub fn new(reply: Reply, telling: T, model: &str) -> Self {
        let completion = reply.completion();
        let answer = Answer {
            id: fastrand::u64(..),
            model: completion.adapter.as_ref().map_or(model, |adapter| &adapter.name).to_owned(),
            tool: completion.tool.as_ref().map(|tool| tool.name.clone()),
            text: String::new(),
            input_tokens: completion.prompts[0].tokens,
            output_tokens: 0,
            cache: None,
            stops: completion.prompts[0].stops,
        };
        Self { reply, telling, answer }
    }

    pub async fn into_whole(mut self) -> String {
        while poll_fn(|cx| self.poll_token(cx)).await.is_some() {}
        self.telling.whole(&self.answer).to_string()
    }

    /// A function that polls for the stream's next event.
    pub fn into_events(mut self) -> impl FnMut(&mut Context<'_>) -> Poll<Option<Bytes>> {
        let mut ready = VecDeque::from(self.telling.before_prefill(&self.answer));
        let mut sent = 0;
        let mut has_ended = false;
        move |cx| {
            while ready.is_empty() && !has_ended {
                let token = ready!(self.poll_token(cx));
                let Self { telling, answer, .. } = &self;
                has_ended = token.is_none();
                match token {
                    Some(text) => {
                        if answer.output_tokens == 1 {
                            ready.extend(telling.opening(answer));
                        }
                        if !text.is_empty() {
                            ready.push_back(telling.delta(answer, text));
                        }
                    }
                    None => ready.extend(telling.ending(answer)),
                }
            }
            Poll::Ready(ready.pop_front().map(|mut event| {
                if T::NUMBERS_EVENTS {
                    event["sequence_number"] = sent.into();
                    sent += 1;
                }
                format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap_or_default()).into()
            }))
        }
    }

    fn poll_token(&mut self, cx: &mut Context<'_>) -> Poll<Option<&'static str>> {
        Poll::Ready(ready!(self.reply.poll_output(cx)).map(|output| {
            let (text, _) = self.reply.token(0, output.index);
            self.answer.text += text;
            self.answer.output_tokens += 1;
            self.answer.cache = self.reply.cache_counts().map(|(read, written)| (read, written.unwrap_or(0)));
            text
        }))
    }
}
