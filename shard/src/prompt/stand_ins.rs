//! Spares a text that was seen before its unescaping, its way through the template, and its tokenizing.
//!
//! A long text is known by the hash of its raw JSON. The template is given a short *stand-in* made of that
//! hash, and the cache has the real ids of each rendered segment that holds one. Those are *learned* by
//! rendering the conversation both ways, and only if the two differ in nothing else. So the template still
//! decides every prompt's shape, and may do so anew each turn.

use super::conversation::{Conversation, Part};
use super::encoder::{CachedEncoder, Encoder, STAND_IN_MARK};
use super::size::Halt;
use crate::api::route::Form;
use crate::wire::json::Json;

/// A shorter text costs no more than its stand-in would.
const MIN_TEXT_BYTES: usize = 256;
/// A text that keeps turning up in segments that we have not seen shares them with new text.
const MAX_MISSES: u32 = 8;

#[derive(Default)]
pub struct StandIns<'a> {
    /// In the order of their addresses.
    texts: Vec<LongText<'a>>,
}

struct LongText<'a> {
    json: Json<'a>,
    key: u128,
    is_tools: bool,
    /// Whether the cache knew of the text.
    is_seen: bool,
    is_learned: bool,
    misses: u32,
}

/// Gives the rendering of a conversation in which these texts are stand-ins.
pub type Render<'r> = &'r (dyn Fn(&StandIns) -> Option<String> + Sync);

impl<'a> StandIns<'a> {
    /// `form` tells apart equal JSON that is read in different ways.
    pub fn find(cached: CachedEncoder<'_>, conversation: &Conversation<'a>, form: Form) -> Self {
        let is_long = |json: &Json| json.0.len() >= MIN_TEXT_BYTES;
        let mut texts = Vec::new();
        for json in conversation.parts().filter_map(Part::text).filter(is_long) {
            texts.push(LongText::recall(cached, json, form));
        }
        if is_long(&conversation.tools_json) {
            let mut tools = LongText::recall(cached, conversation.tools_json, form);
            tools.is_tools = true;
            texts.push(tools);
        }
        texts.sort_unstable_by_key(|text| text.json.0.as_ptr());
        Self { texts }
    }

    pub fn are_in_use(&self) -> bool {
        self.texts.iter().any(|text| text.is_learned)
    }

    pub fn of(&self, json: Json) -> Option<String> {
        let at = self.texts.binary_search_by_key(&json.0.as_ptr(), |text| text.json.0.as_ptr()).ok()?;
        let text = &self.texts[at];
        if text.is_learned { Some(text.stand_in()) } else { None }
    }

    /// The cache had no ids for `segment`, so every text must be read again.
    pub fn forget(&mut self, cached: CachedEncoder<'_>, segment: &str) {
        for text in self.texts.iter_mut().filter(|text| text.is_learned) {
            text.is_learned = false;
            if segment.contains(&text.stand_in()) {
                text.misses += 1;
            }
            text.store(cached);
        }
    }

    /// Learns the texts that have come a second time, once that is worth another rendering. `before` is the
    /// present one. The template must be `blind_to` a text, or it could treat it differently in a later turn.
    pub async fn learn(
        mut self,
        cached: CachedEncoder<'_>,
        before: &str,
        messages: usize,
        render: Render<'_>,
        is_blind_to: impl Fn(&str) -> bool,
    ) -> Result<(), Halt> {
        let due = self.due(messages);
        if due.is_empty() {
            return Ok(());
        }
        let had_stand_ins = self.are_in_use();
        let can_stand_in = |text: &str| is_blind_to(text) && cached.encoder.is_one_segment(text);
        for &at in &due {
            let text = &mut self.texts[at];
            text.is_learned = text.is_tools || text.json.string().is_some_and(|text| can_stand_in(&text));
        }
        let after = render(&self).unwrap_or_default();
        let is_sound = differ_only_by_stand_ins(cached.encoder, before, &after);
        if is_sound {
            for (real, with_stand_in) in changed_segments(cached.encoder, before, &after) {
                let mut ids = Vec::new();
                cached.encode(real, had_stand_ins, false, usize::MAX, &mut ids).await?;
                cached.store(cached.key_of(with_stand_in), &ids);
            }
        }
        for at in due {
            let text = &mut self.texts[at];
            if !is_sound || !text.is_learned {
                // The text is not tried again.
                text.is_learned = false;
                text.misses = MAX_MISSES;
            }
            text.store(cached);
        }
        Ok(())
    }

    /// The places of the texts to learn now, in a conversation of so many `messages`.
    fn due(&self, messages: usize) -> Vec<usize> {
        let mut due = Vec::new();
        let mut due_bytes = 0;
        for (at, text) in self.texts.iter().enumerate() {
            if text.is_seen && !text.is_learned && text.misses < MAX_MISSES {
                due.push(at);
                due_bytes += text.json.0.len();
            }
        }
        if due_bytes < MIN_TEXT_BYTES * messages {
            return Vec::new();
        }
        // Some templates frame each tool with special tokens, which must not keep the messages from being learned.
        match due.iter().find(|&&at| self.texts[at].is_tools) {
            Some(&tools) => vec![tools],
            None => due,
        }
    }
}

/// The segments in which two renderings differ, side by side.
fn changed_segments<'t>(
    encoder: &Encoder,
    before: &'t str,
    after: &'t str,
) -> impl Iterator<Item = (&'t str, &'t str)> {
    encoder.segments(before).zip(encoder.segments(after)).filter(|(before, after)| before != after)
}

fn differ_only_by_stand_ins(encoder: &Encoder, before: &str, after: &str) -> bool {
    if encoder.segments(before).count() != encoder.segments(after).count() {
        return false;
    }
    changed_segments(encoder, before, after).all(|(_, after)| after.contains(STAND_IN_MARK))
}

impl<'a> LongText<'a> {
    /// With what the cache knows of the text. A new text is noted there.
    fn recall(cached: CachedEncoder<'_>, json: Json<'a>, form: Form) -> Self {
        let form_bits = (form as u128 + 1) << 64;
        let key = cached.key_of(json.0) ^ form_bits;
        let mut text = Self { json, key, is_tools: false, is_seen: false, is_learned: false, misses: 0 };
        match cached.note_at(key) {
            Some([is_learned, misses]) => {
                text.is_seen = true;
                text.is_learned = is_learned != 0;
                text.misses = misses;
            }
            None => text.store(cached),
        }
        text
    }

    /// The mark, and a letter for each four bits of the key.
    fn stand_in(&self) -> String {
        let letters = (0..32).map(|place| char::from(b'a' + (self.key >> (4 * place)) as u8 % 16));
        STAND_IN_MARK.chars().chain(letters).collect()
    }

    fn store(&self, cached: CachedEncoder<'_>) {
        cached.store(self.key, &[self.is_learned.into(), self.misses]);
    }
}
