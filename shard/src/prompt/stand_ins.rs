//! Spares a text that was seen before its unescaping, its way through the template, and its tokenizing.
//!
//! A long text is known by the hash of its raw JSON. The template is given a short *stand-in* made of that
//! hash, and the cache has the real ids of each rendered segment that holds one. Those are *learned* by
//! rendering the conversation both ways, and only if the two differ in nothing else. So the template still
//! decides every prompt's shape, and may do so anew each turn.

use super::conversation::{Conversation, Part};
use super::encoder::{CachedEncoder, STAND_IN_MARK};
use super::size::Halt;
use crate::wire::json::Json;

/// A shorter text costs no more than its stand-in would.
const MIN_TEXT_BYTES: usize = 256;
/// A text that keeps turning up in segments that we have not seen shares them with new text.
const MAX_MISSES: u32 = 8;

#[derive(Default)]
pub struct StandIns<'a> {
    /// In the order of their addresses.
    texts: Vec<Text<'a>>,
}

struct Text<'a> {
    json: Json<'a>,
    key: u128,
    is_tools: bool,
    /// Whether the cache knew of it.
    is_seen: bool,
    is_learned: bool,
    misses: u32,
}

/// Gives the rendering of a conversation in which these texts are stand-ins.
pub type Render<'r> = &'r (dyn Fn(&StandIns) -> Option<String> + Sync);

impl<'a> StandIns<'a> {
    /// `dialect` tells apart equal JSON that is read in different ways.
    pub fn find(cached: CachedEncoder<'_>, conversation: &Conversation<'a>, dialect: u8) -> Self {
        let parts = conversation.messages.iter().flat_map(|message| &message.parts);
        let texts = parts.filter_map(|part| if let Part::Text(text) = part { Some((*text, false)) } else { None });
        let long = texts.chain([(conversation.tools_json, true)]).filter(|(json, _)| json.0.len() >= MIN_TEXT_BYTES);
        let text = |(json, is_tools): (Json<'a>, bool)| {
            let key = cached.key_of(json.0) ^ u128::from(dialect + 1) << 64;
            let note = cached.note_at(key);
            let [is_learned, misses] = note.unwrap_or_default();
            let text = Text { json, key, is_tools, is_seen: note.is_some(), is_learned: is_learned != 0, misses };
            (!text.is_seen).then(|| text.store(cached));
            text
        };
        let mut texts = Vec::from_iter(long.map(text));
        texts.sort_unstable_by_key(|text| text.json.0.as_ptr());
        Self { texts }
    }

    pub fn are_in_use(&self) -> bool {
        self.texts.iter().any(|text| text.is_learned)
    }

    pub fn of(&self, json: Json) -> Option<String> {
        let at = self.texts.binary_search_by_key(&json.0.as_ptr(), |text| text.json.0.as_ptr()).ok()?;
        self.texts[at].is_learned.then(|| self.texts[at].stand_in())
    }

    /// The cache had no ids for `segment`, so every text must be read again.
    pub fn forget(&mut self, cached: CachedEncoder<'_>, segment: &str) {
        for text in self.texts.iter_mut().filter(|text| text.is_learned) {
            (text.is_learned, text.misses) = (false, text.misses + u32::from(segment.contains(&text.stand_in())));
            text.store(cached);
        }
    }

    /// Learns the texts that have come a second time, once that is worth another rendering. `before` is the
    /// present one. The template must be `blind_to` a text, or it could treat it differently in a later turn.
    pub async fn learn(
        mut self,
        cached: CachedEncoder<'_>,
        (before, messages): (&str, usize),
        render: Render<'_>,
        is_blind_to: impl Fn(&str) -> bool,
    ) -> Result<(), Halt> {
        let is_due = |text: &Text| text.is_seen && !text.is_learned && text.misses < MAX_MISSES;
        let mut due = Vec::from_iter((0..self.texts.len()).filter(|&at| is_due(&self.texts[at])));
        if due.iter().map(|&at| self.texts[at].json.0.len()).sum::<usize>() < MIN_TEXT_BYTES * messages {
            return Ok(());
        }
        // Some templates frame each tool with special tokens, which must not spoil the messages' lesson.
        if let Some(&tools) = due.iter().find(|&&at| self.texts[at].is_tools) {
            due = vec![tools];
        }
        let had_stand_ins = self.are_in_use();
        for &at in &due {
            let Text { json, is_tools, is_learned, .. } = &mut self.texts[at];
            *is_learned = *is_tools
                || json.string().is_some_and(|text| is_blind_to(&text) && cached.encoder.is_one_segment(&text));
        }
        let after = render(&self).unwrap_or_default();
        let pairs = || {
            cached
                .encoder
                .segments(before)
                .zip(cached.encoder.segments(&after))
                .filter(|(before, after)| before != after)
        };
        let is_sound = cached.encoder.segments(before).count() == cached.encoder.segments(&after).count()
            && pairs().all(|(_, after)| after.contains(STAND_IN_MARK));
        for (before, after) in pairs().filter(|_| is_sound) {
            let mut ids = Vec::new();
            cached.encode(before, had_stand_ins, false, usize::MAX, &mut ids).await?;
            cached.store(cached.key_of(after), &ids);
        }
        for at in due {
            let text = &mut self.texts[at];
            text.is_learned &= is_sound;
            text.misses = if text.is_learned { text.misses } else { MAX_MISSES };
            text.store(cached);
        }
        Ok(())
    }
}

impl Text<'_> {
    fn stand_in(&self) -> String {
        let digits = (0..32).map(|digit| char::from(b'a' + (self.key >> (4 * digit)) as u8 % 16));
        STAND_IN_MARK.chars().chain(digits).collect()
    }

    fn store(&self, cached: CachedEncoder<'_>) {
        cached.store(self.key, &[self.is_learned.into(), self.misses]);
    }
}
