//! Spares the known start of a conversation its rendering and its tokenizing, and learns more of it.
//!
//! A start is known by one hash over its messages' JSON, under a secret and the root of its blocks. So no client can
//! give its text another's tokens, and tenants share what is known only if they share prefixes.

use std::hash::Hash;
use std::sync::{Arc, LazyLock};

use ring::rand::{SecureRandom, SystemRandom};
use scheduler::demand::Prompt;
use xxhash_rust::xxh3::{Xxh3Builder, xxh3_64};

use super::conversation::{ChatMessage, Conversation};
use super::encoder::CachedEncoder;
use super::excerpt;
use super::memory::{Checkpoint, MEMORY, Prefix};
use super::render::render;
use super::size::{Halt, Settings};
use super::template::Template;
use crate::api::tally::BYTES_PER_TOKEN;

/// Less new text than this is quicker to tokenize again than to learn.
const MIN_LEARNED_BYTES: usize = 1024;
/// More than any special token has.
const NEAR_BYTES: usize = 256;

static SECRET: LazyLock<[u8; 192]> = LazyLock::new(|| {
    let mut secret = [0; _];
    SystemRandom::new().fill(&mut secret).expect("the kernel gives random bytes");
    secret
});

/// One of a conversation's [places](excerpt::places).
#[derive(Clone, Copy)]
struct Place {
    messages: usize,
    key: u128,
    /// The text that the conversation has up to here.
    bytes: usize,
}

/// A conversation, and how much of it is known.
pub struct Recall<'a> {
    conversation: &'a Conversation<'a>,
    template: &'a Template,
    encoder: CachedEncoder<'a>,
    settings: Settings,
    places: Vec<Place>,
    known: Option<(Place, Arc<Checkpoint>)>,
}

/// A rendered excerpt, cut at the first special token after its known part.
pub struct Continuation {
    text: String,
    cut: usize,
}

impl Continuation {
    fn opening(&self) -> u64 {
        xxh3_64(&self.text.as_bytes()[..self.cut])
    }

    pub fn new_text(&self) -> &str {
        &self.text[self.cut..]
    }
}

impl<'a> Recall<'a> {
    pub fn new(
        conversation: &'a Conversation<'a>,
        template: &'a Template,
        encoder: CachedEncoder<'a>,
        settings: Settings,
    ) -> Self {
        let places = places_in(conversation, encoder.scope);
        let known = places.iter().rev().find_map(|place| Some((*place, MEMORY.find(place.key)?)));
        Self { conversation, template, encoder, settings, places, known }
    }

    /// What the template must be given, if any of the conversation is known.
    pub fn excerpt(&self) -> Option<Conversation<'a>> {
        let (place, _) = self.known.as_ref()?;
        Some(excerpt::after(place.messages, self.conversation))
    }

    /// Gives `None` if the template now writes the known part in another way. That part is then not known after all.
    pub fn render(&mut self, excerpt: &Conversation) -> Option<Continuation> {
        let (_, checkpoint) = self.known.as_ref()?;
        let continuation = self.continuation(excerpt).filter(|it| it.opening() == checkpoint.opening);
        if continuation.is_none() {
            self.known = None;
        }
        continuation
    }

    fn continuation(&self, excerpt: &Conversation) -> Option<Continuation> {
        let text = render(self.template, excerpt)?;
        let end = excerpt::end_of_known(&text)?;
        // From the mark's last letter, so that the first segment is the one in which the known text ends.
        let cut = end - 1 + self.encoder.encoder.segments(&text[end - 1..]).next()?.len();
        let is_usable = cut < text.len() && !excerpt::lacks_anything(&text[cut..]);
        is_usable.then_some(Continuation { text, cut })
    }

    /// The known part as it is, and the rest by its bytes. Only [`Self::render`] shows whether it is known.
    pub fn estimate(&self) -> Option<Prompt> {
        let (place, checkpoint) = self.known.as_ref()?;
        let prefix = checkpoint.prefix(self.settings.root);
        let new_bytes: usize = self.conversation.messages[place.messages..].iter().map(ChatMessage::text_bytes).sum();
        Some(prompt(prefix.tokens() + new_bytes.div_ceil(BYTES_PER_TOKEN), prefix))
    }

    /// `text` is all that the template writes after the known part.
    pub async fn finish(self, text: &str) -> Result<Prompt, Halt> {
        let mut last = self.known.as_ref().map(|(_, checkpoint)| Arc::clone(checkpoint));
        let mut prefix = match &last {
            Some(checkpoint) => checkpoint.prefix(self.settings.root),
            None => Prefix::empty(self.settings.root),
        };
        let mut done = 0;
        for place in self.worth_learning() {
            let Some((cut, opening)) = self.locate(place, text).filter(|(cut, _)| *cut > done) else { continue };
            self.append(&text[done..cut], &mut prefix).await?;
            done = cut;
            last = MEMORY.add(place.key, opening, last.clone(), &prefix).or(last);
        }
        self.append(&text[done..], &mut prefix).await?;
        Ok(prompt(prefix.tokens(), prefix))
    }

    async fn append(&self, text: &str, prefix: &mut Prefix) -> Result<(), Halt> {
        let max_tokens = self.settings.max_tokens.saturating_sub(prefix.tokens());
        let mut ids = Vec::new();
        self.encoder.encode(text, false, max_tokens, &mut ids).await?;
        prefix.extend(&ids);
        Ok(())
    }

    /// The place before the last message, which other questions may follow. And the one after it, unless nothing
    /// has been answered yet, since most first questions have no next turn.
    fn worth_learning(&self) -> Vec<Place> {
        let messages = &self.conversation.messages;
        let has_answer = messages.iter().any(|message| message.role == "assistant");
        let before_last = self.places.iter().rfind(|place| place.messages < messages.len());
        let at_end = self.places.last().filter(|place| has_answer && place.messages == messages.len());
        let mut learned_bytes = self.known.as_ref().map_or(0, |(place, _)| place.bytes);
        let mut places = Vec::new();
        for place in before_last.into_iter().chain(at_end) {
            if place.bytes >= learned_bytes + MIN_LEARNED_BYTES && !self.is_in_disguise(&messages[place.messages - 1]) {
                learned_bytes = place.bytes;
                places.push(*place);
            }
        }
        places
    }

    /// Some templates take a user's message for a tool's result if it starts with their tag for one.
    fn is_in_disguise(&self, message: &ChatMessage) -> bool {
        if message.role != "user" {
            return false;
        }
        let text = message.parts.first().and_then(|part| part.text()?.string());
        text.is_some_and(|text| self.template.knows_tag_at_start_of(&text))
    }

    /// Where a place lies in `text`, and how its excerpt opens. `None` unless that excerpt ends as `text` does.
    fn locate(&self, place: Place, text: &str) -> Option<(usize, u64)> {
        let continuation = self.continuation(&excerpt::after(place.messages, self.conversation))?;
        let cut = text.strip_suffix(continuation.new_text())?.len();
        self.is_between_segments(text, cut).then(|| (cut, continuation.opening()))
    }

    /// A message may itself end with a special token, or with spaces that the next token swallows.
    fn is_between_segments(&self, text: &str, cut: usize) -> bool {
        let mut end = text.floor_char_boundary(cut.saturating_sub(NEAR_BYTES));
        let near = &text[end..text.floor_char_boundary(cut + NEAR_BYTES)];
        self.encoder.encoder.segments(near).any(|segment| {
            end += segment.len();
            end == cut
        })
    }
}

fn places_in(conversation: &Conversation, scope: u64) -> Vec<Place> {
    let mut hasher = Xxh3Builder::new().with_secret(*SECRET).build();
    let Conversation { messages, tools, documents, template_options, reasoning_effort, .. } = conversation;
    (scope, tools, documents, template_options, reasoning_effort).hash(&mut hasher);
    let mut bytes = conversation.bytes_before_messages();
    let mut hashed = 0;
    let mut places = Vec::new();
    for place in excerpt::places(conversation) {
        for message in &messages[hashed..place] {
            message.hash(&mut hasher);
            bytes += message.text_bytes();
        }
        hashed = place;
        if bytes >= MIN_LEARNED_BYTES {
            places.push(Place { messages: place, key: hasher.digest128(), bytes });
        }
    }
    places
}

fn prompt(tokens: usize, prefix: Prefix) -> Prompt {
    Prompt { tokens: tokens.try_into().unwrap_or(u32::MAX), hashes: prefix.hashes }
}
