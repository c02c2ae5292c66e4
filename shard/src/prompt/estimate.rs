//! Counts and hashes a prompt by its bytes, where its tokens are unknown.
//!
//! The JSON text is taken as it came, undecoded: a message's punctuation stands in for the few
//! tokens that a template puts around it, and a client writes the earlier turns of a conversation
//! the same way each time, so they keep their hashes.

use scheduler::blocks::{self, BLOCK_TOKENS, BlockHash};
use scheduler::demand::Prompt;
use xxhash_rust::xxh3::xxh3_64;

use super::conversation::{Conversation, Part};
use super::media::{self, MediaKind};
use super::size::{Fallback, Measured, Settings, Truncation};
use crate::api::fan_out::{DOCUMENT_FIELDS, QUERY_FIELDS, prompts};
use crate::api::route::Form;
use crate::api::tally::BYTES_PER_TOKEN;
use crate::wire::json::{Json, Object};

const BLOCK_BYTES: usize = BLOCK_TOKENS * BYTES_PER_TOKEN;
/// One row of 1,536 16-bit numbers, in base64. Larger models are counted too high.
const EMBEDDING_BYTES_PER_TOKEN: usize = 4096;
/// A million tokens' worth for a whole request. A few bytes of media stand for many blocks, so the
/// size of the body is no bound.
const MAX_HASHES: usize = 65_536;

/// What a template may put in the prompt besides the messages, in any dialect. Most put it first.
const EXTRAS: [&str; 8] = [
    "chat_template",
    "chat_template_kwargs",
    "reasoning_effort",
    "tools",
    "documents",
    "system",
    "instructions",
    "previous_input_messages",
];

/// Takes time linear in the size of the body, and no memory but the hashes.
pub fn of_body(form: Form, body: &Object, settings: Settings, why: Fallback) -> Measured {
    match form {
        Form::Completion => lists(body, &["prompt"], settings, why),
        Form::Embedding => lists(body, &["input", "messages", "data"], settings, why),
        Form::Pairs => pairs(body, settings, why),
        Form::Audio => recording(body, settings, why),
        Form::Chat => chat(body, "messages", Truncation::of(body), settings, why),
        Form::Responses => chat(body, "input", Truncation::NONE, settings, why),
        Form::Messages => chat(body, "messages", Truncation::NONE, settings, why),
    }
}

/// For requests in which `field` holds the messages of one conversation.
fn chat(body: &Object, field: &str, truncation: Truncation, settings: Settings, why: Fallback) -> Measured {
    let mut estimator = Estimator::new(settings, truncation);
    for extra in EXTRAS.into_iter().filter(|field| body.has(field)) {
        estimator.add_text(body.get(extra).0.as_bytes());
    }
    let messages = if body.has(field) { body.get(field).0 } else { "" };
    let prompts = vec![conversation(messages, &mut estimator)];
    estimator.measured(prompts, why)
}

pub fn of_conversation(conversation: &Conversation, settings: Settings, why: Fallback) -> Measured {
    let mut estimator = Estimator::new(settings, Truncation::NONE);
    for part in conversation.contents() {
        match part {
            Part::Text(json) | Part::Unknown(json) => estimator.add_text(json.0.as_bytes()),
            Part::File(file) => estimator.add_media(MediaKind::File, file.0.as_bytes()),
        }
    }
    let prompts = vec![estimator.finish()];
    estimator.measured(prompts, why)
}

fn conversation(messages: &str, estimator: &mut Estimator) -> Prompt {
    // Without its closing bracket, one turn's list is a prefix of the next turn's.
    let messages = messages.strip_suffix(']').unwrap_or(messages).trim_end();
    let mut position = 0;
    media::find(messages, |kind, place| {
        estimator.add_text(&messages.as_bytes()[position..place.start]);
        position = place.end;
        estimator.add_media(kind, &messages.as_bytes()[place]);
    });
    estimator.add_text(&messages.as_bytes()[position..]);
    estimator.finish()
}

/// For requests in which each of `fields` holds a prompt or a list of them.
fn lists(body: &Object, fields: &[&str], settings: Settings, why: Fallback) -> Measured {
    let estimator = &mut Estimator::new(settings, Truncation::of(body));
    let mut sizes = Vec::new();
    for tensor in prompts(body.get("prompt_embeds")) {
        estimator.add_media(MediaKind::Embeddings, tensor.0.as_bytes());
        sizes.push(estimator.finish());
    }
    for prompt in fields.iter().flat_map(|field| prompts(body.get(field))) {
        let is_conversation = prompt.first().0.starts_with('{');
        if is_conversation {
            sizes.push(conversation(prompt.0, estimator));
            continue;
        }
        estimator.add_text(prompt.escaped().unwrap_or(prompt.0).as_bytes());
        if prompt.is_array() {
            // The engine also takes ids written as `1.0` or `"1"`, and an id can be two bytes long.
            let ids = memchr::memchr_iter(b',', prompt.0.as_bytes()).count() + 1;
            estimator.bytes = ids * BYTES_PER_TOKEN;
        }
        estimator.add_text(body.get("suffix").escaped().unwrap_or_default().as_bytes());
        sizes.push(estimator.finish());
    }
    if sizes.is_empty() {
        sizes.push(estimator.finish());
    }
    estimator.measured(sizes, why)
}

/// Each document is read with its own query, or with the only one.
fn pairs(body: &Object, settings: Settings, why: Fallback) -> Measured {
    let queries = side_of_pairs(body, QUERY_FIELDS);
    let documents = side_of_pairs(body, DOCUMENT_FIELDS);
    let mut estimator = Estimator::new(settings, Truncation::of(body));
    let mut prompts = Vec::with_capacity(documents.len());
    for (&query, &document) in queries.iter().cycle().zip(&documents) {
        for Json(part) in [body.get("instruction"), query, document] {
            let bytes = part.as_bytes();
            if part.starts_with('{') {
                // Only the start of media is hashed, since a query is repeated for each document.
                estimator.add_media(MediaKind::File, &bytes[..bytes.len().min(EMBEDDING_BYTES_PER_TOKEN)]);
            } else {
                estimator.add_text(bytes);
            }
        }
        prompts.push(estimator.finish());
    }
    estimator.measured(prompts, why)
}

/// The queries or the documents, from the first of `fields` that is given. Never empty.
fn side_of_pairs<'a>(body: &Object<'a>, fields: [&str; 4]) -> Vec<Json<'a>> {
    let side = fields.into_iter().map(|field| body.get(field)).find(|value| !value.is_null()).unwrap_or_default();
    let mut items = Vec::from_iter(side.items());
    if items.is_empty() {
        items.push(side);
    }
    items
}

/// A recording counts as one media part. Its size says little, and it shares no prefix.
fn recording(body: &Object, settings: Settings, why: Fallback) -> Measured {
    let bytes_of = |field| body.get(field).escaped().map_or(0, str::len);
    let text_tokens = (bytes_of("prompt") + bytes_of("hotwords")).div_ceil(BYTES_PER_TOKEN);
    let tokens = settings.media_tokens.saturating_add(text_tokens as u32);
    Measured { prompts: vec![Prompt { tokens, hashes: Vec::new() }], fallback: Some(why) }
}

/// Counts and hashes the prompts of one request, one after another, each as a stream of bytes.
struct Estimator {
    settings: Settings,
    truncation: Truncation,
    hashes_left: usize,
    bytes: usize,
    hashes: Vec<BlockHash>,
    /// The bytes after the last full block.
    partial: Vec<u8>,
    has_media: bool,
}

impl Estimator {
    fn new(settings: Settings, truncation: Truncation) -> Self {
        let partial = Vec::with_capacity(BLOCK_BYTES);
        Self { settings, truncation, hashes_left: MAX_HASHES, bytes: 0, hashes: Vec::new(), partial, has_media: false }
    }

    /// Media outranks any other cause, since its bytes set no bound on its tokens.
    fn measured(&self, prompts: Vec<Prompt>, why: Fallback) -> Measured {
        Measured { prompts, fallback: Some(if self.has_media { Fallback::Media } else { why }) }
    }

    fn add_text(&mut self, text: &[u8]) {
        self.bytes = self.bytes.saturating_add(text.len());
        self.hash(text);
    }

    /// Adds as many bytes as the media's tokens would take, all made from its digest.
    fn add_media(&mut self, kind: MediaKind, media: &[u8]) {
        self.has_media = true;
        let tokens = match kind {
            MediaKind::File => self.settings.media_tokens as usize,
            MediaKind::Embeddings => (self.settings.media_tokens as usize).max(media.len() / EMBEDDING_BYTES_PER_TOKEN),
        };
        let mut bytes = tokens * BYTES_PER_TOKEN;
        self.bytes = self.bytes.saturating_add(bytes);
        let block = [xxh3_64(media).to_le_bytes(); BLOCK_BYTES / 8];
        while bytes > 0 && self.hashes_left > 0 {
            let filler = &block.as_flattened()[..bytes.min(BLOCK_BYTES)];
            self.hash(filler);
            bytes -= filler.len();
        }
    }

    fn hash(&mut self, bytes: &[u8]) {
        let (head, rest) = bytes.split_at(bytes.len().min(BLOCK_BYTES - self.partial.len()));
        self.partial.extend_from_slice(head);
        if self.partial.len() < BLOCK_BYTES {
            return;
        }
        for run in [&self.partial, rest] {
            let parent = self.hashes.last().copied().unwrap_or(self.settings.root);
            let before = self.hashes.len();
            self.hashes.extend(blocks::hash_bytes(parent, run, BLOCK_BYTES).take(self.hashes_left));
            self.hashes_left -= self.hashes.len() - before;
        }
        self.partial.clear();
        let (_blocks, remainder) = rest.as_chunks::<BLOCK_BYTES>();
        self.partial.extend_from_slice(remainder);
    }

    /// Ends one prompt and starts the next.
    fn finish(&mut self) -> Prompt {
        let kept = self.truncation.kept(self.bytes.div_ceil(BYTES_PER_TOKEN));
        self.bytes = 0;
        let mut hashes = std::mem::take(&mut self.hashes);
        self.partial.clear();
        // A kept tail has the hashes of its place in the whole, so it matches only a repeat of itself.
        hashes.drain(..hashes.len().min(kept.start / BLOCK_TOKENS));
        hashes.truncate(kept.len() / BLOCK_TOKENS);
        Prompt { tokens: kept.len().try_into().unwrap_or(u32::MAX), hashes }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::buffers::{BufferedBytes, Share};
    use crate::prompt::{finish, measure};

    const SETTINGS: Settings = Settings { root: 7, media_tokens: 800, max_tokens: usize::MAX, hurry: None };

    fn estimated(form: Form, body: Value) -> Measured {
        let body = body.to_string();
        let mut share = Share::new(&BufferedBytes::default(), None, 1);
        finish(measure(Err(Fallback::NoTokenizer), form, &Object::parse(&body).unwrap(), SETTINGS, &mut share)).unwrap()
    }

    fn of_chat(body: Value) -> Prompt {
        estimated(Form::Chat, body).prompts.remove(0)
    }

    fn counts(body: Value) -> Vec<u32> {
        estimated(Form::Completion, body).prompts.iter().map(|prompt| prompt.tokens).collect()
    }

    fn with_image(url: &str, text: &str) -> Value {
        json!({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}, "text": text}]}]})
    }

    #[test]
    fn the_next_turn_keeps_the_hashes_of_the_last() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut messages = Vec::new();
        let mut last = Vec::new();
        for turn in 0..100 {
            let text: String = (0..random.usize(..300)).map(|_| random.char(' '..='é')).collect();
            let content = if random.bool() { json!(text) } else { json!([{"image_url": text}]) };
            messages.push(json!({"role": "user", "content": content}));
            let prompt = of_chat(json!({"seed": turn, "messages": messages, "tools": [{"type": "function"}]}));
            assert!(prompt.hashes.starts_with(&last));
            assert!(prompt.hashes.len().abs_diff(prompt.tokens as usize / BLOCK_TOKENS) <= 1);
            last = prompt.hashes;
        }
    }

    #[test]
    fn an_image_has_a_fixed_count_and_hashes_of_its_own() {
        let small = of_chat(with_image("a", ""));
        let large = of_chat(with_image(&"a".repeat(100_000), ""));
        assert_eq!(small.tokens, large.tokens);
        assert!((800..840).contains(&small.tokens));
        assert_ne!(small.hashes.last(), large.hashes.last());
        assert_eq!(of_chat(with_image("a", &"word".repeat(500))).tokens, small.tokens + 500);
    }

    #[test]
    fn everything_that_can_reach_the_prompt_is_counted() {
        let text = "word".repeat(1000);
        for field in ["tools", "documents", "chat_template_kwargs", "chat_template", "messages"] {
            assert!(of_chat(json!({field: [{"a": text}]})).tokens > 1000, "{field}");
        }
        assert_eq!(of_chat(json!({"user": text})).tokens, 0);
        assert_eq!(counts(json!({"prompt": text, "prompt_embeds": ["AAAA", text.repeat(1024)]})), [800, 1000, 1000]);
    }

    #[test]
    fn token_ids_are_exact() {
        let ids: Vec<u32> = (0..40).collect();
        let exact = Prompt { tokens: 40, hashes: blocks::hash_tokens(7, &ids).collect() };
        let measured = estimated(Form::Completion, json!({"prompt": [ids, ids]}));
        assert_eq!(measured, Measured { prompts: vec![exact.clone(), exact], fallback: None });
        assert_eq!(counts(json!({"prompt": ids})), [40]);
        assert_eq!(counts(json!({"prompt": [[1, 1, 1, 1, 1, "1"], [1.0]]})), [6, 1]);
    }

    #[test]
    fn truncation_limits_the_count_and_the_hashes() {
        let text = "word".repeat(100);
        let whole =
            estimated(Form::Completion, json!({"prompt": text, "truncate_prompt_tokens": -1})).prompts.remove(0);
        assert_eq!(whole.tokens, 100);
        for (side, hashes) in [("right", &whole.hashes[..2]), ("left", &whole.hashes[3..5])] {
            let body = json!({"prompt": text, "truncate_prompt_tokens": "40", "truncation_side": side});
            assert_eq!(estimated(Form::Completion, body).prompts, [Prompt { tokens: 40, hashes: hashes.to_vec() }]);
        }
    }

    #[test]
    fn a_flood_of_media_is_counted_in_full_and_hashed_in_part() {
        let prompt = of_chat(json!({"messages": [{"content": vec![json!({"image_url": "a"}); 5000]}]}));
        assert!(prompt.tokens > 5000 * 800);
        assert_eq!(prompt.hashes.len(), MAX_HASHES);
    }

    #[test]
    fn any_json_gives_at_least_one_prompt() {
        fn value(random: &mut fastrand::Rng, depth: u32) -> Value {
            let words = ["content", "image_url", "data", "\\", "\"", "é]", ""];
            let word = |random: &mut fastrand::Rng| words[random.usize(..words.len())];
            match random.u32(..if depth == 0 { 3 } else { 9 }) {
                0 => Value::Null,
                1 => random.i8(..).into(),
                2 => word(random).into(),
                3..6 => (0..random.u32(..4)).map(|_| value(random, depth - 1)).collect(),
                _ => (0..random.u32(..4)).map(|_| (word(random), value(random, depth - 1))).collect(),
            }
        }
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..3000 {
            let odd = value(&mut random, 5);
            assert_eq!(estimated(Form::Chat, json!({"messages": odd})).prompts.len(), 1);
            assert!(!counts(json!({"prompt": odd})).is_empty());
            let body = json!({"input": odd, "messages": odd, "tools": odd, "system": odd, "query": odd, "items": odd});
            for form in [Form::Responses, Form::Messages, Form::Embedding, Form::Pairs, Form::Audio] {
                assert!(!estimated(form, body.clone()).prompts.is_empty());
            }
        }
    }
}
