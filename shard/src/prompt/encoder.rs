//! Text to token ids. Only this module and `patterns` know the `tokenizers` crate.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering};

use scheduler::blocks::BlockHash;
use serde_json::Value;
use tokenizers::pipeline::{
    EncodeOptions, Override, PipelineToken, PipelineTokenizer, Segment, SpecialSegmentIterator,
};
use tokenizers::utils::byte_level::BYTES_CHAR_LOOKUP;

use super::cache::TokenCache;
use super::patterns::RegexEncoder;
use super::size::{Fallback, Halt};
use super::turns::give_way;

/// For each thread that tokenizes. With its index, the cache takes 10 MiB.
const CACHE_TOKENS: usize = 2 << 20;
/// The most that is tokenized at once. The worst text takes 15 ms and a few megabytes for it.
const TURN_BYTES: usize = 64 << 10;

/// A tokenizer that makes nothing of this would make nothing of any prompt.
const SAMPLE: &str = "A naïve sample: 12 words.\n";

const TEXT_ONLY: EncodeOptions = EncodeOptions {
    add_special_tokens: false,
    encode_special_tokens: false,
    padding: Override::Off,
    truncation: Override::Off,
};

thread_local! {
    static CACHE: RefCell<TokenCache> = RefCell::new(TokenCache::new(CACHE_TOKENS));
}

/// Makes the calling thread's cache now, and not in the middle of some later request.
pub fn prepare_thread() {
    CACHE.with(|_| {});
}

pub struct Encoder {
    pipeline: PipelineTokenizer,
    /// Present if the pipeline cannot split text by itself.
    regex: Option<RegexEncoder>,
    /// Tells this encoder's cache entries from those of every other, past or present.
    serial: u64,
    /// Whether special tokens are found without regard to their neighbours, so that text may be cut at them.
    can_split: bool,
    /// Ids from here up stand for bytes that the vocabulary lacks.
    first_filler_id: Option<u32>,
    /// Whether the tokenizer puts a space before every text, so that a text must be cut after one and not before.
    adds_space: bool,
    /// The most text that one token can stand for.
    pub longest_token_bytes: usize,
}

/// An encoder with a part of this thread's cache. That cache is divided as the engines' are, since the time that
/// tokenizing takes would also tell one tenant what another has sent.
#[derive(Clone, Copy)]
pub struct CachedEncoder<'a> {
    pub encoder: &'a Encoder,
    pub scope: u64,
}

impl CachedEncoder<'_> {
    /// Appends the text's ids, segment by segment and through this thread's cache. Between two turns the work
    /// stops if there are over `max_tokens`.
    pub async fn encode(
        &self,
        text: &str,
        adds_special_tokens: bool,
        max_tokens: usize,
        ids: &mut Vec<u32>,
    ) -> Result<(), Halt> {
        let frame = &self.encoder.pipeline.get_post_processor().single;
        // Growing would copy the ids, and what is not used is never touched.
        ids.reserve(text.len() + 2);
        if adds_special_tokens {
            ids.extend(frame.prefix.iter().map(|(token, _)| token.id()));
        }
        let mut scratch = Vec::new();
        let mut turn_bytes = 0;
        for piece in self.encoder.segments(text).flat_map(|segment| self.encoder.pieces(segment)) {
            turn_bytes += piece.len();
            if turn_bytes > TURN_BYTES {
                if ids.len() > max_tokens {
                    return Err(Halt::TooLong);
                }
                turn_bytes = piece.len();
                give_way().await;
            }
            self.encode_piece(piece, &mut scratch, ids).ok_or(Fallback::Unrenderable)?;
        }
        if adds_special_tokens {
            ids.extend(frame.suffix.iter().map(|(token, _)| token.id()));
        }
        Ok(())
    }

    fn encode_piece(&self, piece: &str, scratch: &mut Vec<PipelineToken>, ids: &mut Vec<u32>) -> Option<()> {
        let encode = |ids: &mut Vec<u32>| self.encoder.append_ids(piece, scratch, ids);
        CACHE.with_borrow_mut(|cache| cache.append_ids(self.scope, piece, ids, encode))
    }
}

impl Encoder {
    /// Builds the encoder that the contents of a `tokenizer.json` describe.
    pub fn new(mut file: Value) -> Result<Self, tokenizers::Error> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        tokenizers::canonicalize_value(&mut file)?;
        let first_filler_id = fill_missing_bytes(&mut file);
        let can_split = !added_tokens(&file).any(|token| token["single_word"] == true);
        let longest_token_bytes = longest_token_bytes(&file["model"]);
        let json = file.to_string();
        drop(file);
        let pipeline = tokenizers::from_json(&json)?;
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        let can_split_words = pipeline.encode_into(SAMPLE, &TEXT_ONLY, &mut Vec::new()).is_ok();
        let regex = if can_split_words { None } else { Some(RegexEncoder::new(&pipeline)?) };
        let mut encoder =
            Self { pipeline, regex, serial, can_split, first_filler_id, adds_space: false, longest_token_bytes };
        if encoder.encode_whole(SAMPLE).is_none_or(|ids| ids.is_empty()) {
            return Err("it makes no tokens of a sample text".into());
        }
        let ids_of = |text| encoder.encode_whole(text).unwrap_or_default();
        encoder.adds_space = [ids_of("a"), ids_of("b")].concat() == ids_of("a b");
        Ok(encoder)
    }

    /// Tokenizes the text in one piece, without the cache.
    pub fn encode_whole(&self, text: &str) -> Option<Vec<u32>> {
        let mut ids = Vec::new();
        self.append_ids(text, &mut Vec::new(), &mut ids)?;
        Some(ids)
    }

    /// `root` is that of the prompt's blocks.
    pub fn cached_under(&self, root: BlockHash) -> CachedEncoder<'_> {
        CachedEncoder { encoder: self, scope: self.serial ^ root }
    }

    /// Cuts a long segment into pieces of at most one turn.
    fn pieces<'a>(&self, mut rest: &'a str) -> impl Iterator<Item = &'a str> {
        std::iter::from_fn(move || {
            if rest.is_empty() {
                return None;
            }
            let (piece, after) = self.split_first_piece(rest);
            rest = after;
            Some(piece)
        })
    }

    /// Cuts between two words, or else between two lines, where no token spans the cut.
    /// A text with neither is cut anywhere, which may add a token.
    fn split_first_piece<'a>(&self, text: &'a str) -> (&'a str, &'a str) {
        if text.len() <= TURN_BYTES {
            return (text, "");
        }
        let turn = &text.as_bytes()[..TURN_BYTES];
        if let Some(space) = last_between(turn, b' ', u8::is_ascii_alphabetic) {
            let next_start = if self.adds_space { space + 1 } else { space };
            return (&text[..space], &text[next_start..]);
        }
        if let Some(newline) = last_between(turn, b'\n', |byte| !byte.is_ascii_whitespace()) {
            return text.split_at(newline + 1);
        }
        text.split_at(text.floor_char_boundary(TURN_BYTES))
    }

    /// Cuts the text before each run of special tokens, where the pipeline's own first step cuts it.
    ///
    /// A segment keeps the tokens that lead it, because SentencePiece-style tokenizers treat text
    /// at the very start differently from text after a token.
    pub fn segments<'a>(&self, text: &'a str) -> impl Iterator<Item = &'a str> {
        let searched = if self.can_split { text } else { "" };
        let pieces = SpecialSegmentIterator::new(searched, self.pipeline.get_added_vocabulary(), false, false);
        let ends = pieces.filter_map(|piece| match piece {
            Segment::Text { text, input_offset } => Some(input_offset + text.len()),
            Segment::SpecialToken(_) => None,
        });
        let mut start = 0;
        let segments = ends.chain([text.len()]).map(move |end| {
            let segment = &text[start..end];
            start = end;
            segment
        });
        segments.filter(|segment| !segment.is_empty())
    }

    fn append_ids(&self, text: &str, scratch: &mut Vec<PipelineToken>, ids: &mut Vec<u32>) -> Option<()> {
        scratch.clear();
        match &self.regex {
            Some(regex) => regex.encode(&self.pipeline, text, scratch).ok()?,
            None => self.pipeline.encode_into(text, &TEXT_ONLY, scratch).ok()?,
        }
        if let Some(first_filler_id) = self.first_filler_id {
            scratch.retain(|token| token.id() < first_filler_id);
        }
        ids.extend_from_slice(PipelineToken::cast_slice(scratch));
        Some(())
    }
}

/// The place of the last `separator` that has a neighbour on each side.
fn last_between(bytes: &[u8], separator: u8, is_neighbour: fn(&u8) -> bool) -> Option<usize> {
    let is_cut = |three: &[u8]| three[1] == separator && is_neighbour(&three[0]) && is_neighbour(&three[2]);
    Some(bytes.windows(3).rposition(is_cut)? + 1)
}

fn longest_token_bytes(model: &Value) -> usize {
    // WordPiece and Unigram make one token of a word of any length that they do not know.
    if !model["merges"].is_array() {
        return usize::MAX;
    }
    let Some(vocabulary) = model["vocab"].as_object() else { return usize::MAX };
    let is_byte_level = model["byte_level"] == true;
    let length = |token: &String| if is_byte_level { token.chars().count() } else { token.len() };
    vocabulary.keys().map(length).max().unwrap_or(usize::MAX).max(1)
}

fn added_tokens(file: &Value) -> impl Iterator<Item = &Value> {
    file["added_tokens"].as_array().into_iter().flatten()
}

/// Gives an id to each byte that a byte-level vocabulary lacks, and returns the first such id.
///
/// The crate refuses these vocabularies (SmolLM2's is one), whereas the engine drops the bytes. We
/// load them with fillers, and drop the fillers.
fn fill_missing_bytes(file: &mut Value) -> Option<u32> {
    if file["model"]["byte_level"] != true {
        return None;
    }
    let added: Vec<(String, Value)> =
        added_tokens(file).filter_map(|token| Some((token["content"].as_str()?.into(), token["id"].clone()))).collect();
    let vocabulary = file["model"]["vocab"].as_object_mut()?;
    let utf8_bytes = (0..=0xBF).chain(0xC2..=0xF4);
    let atoms = utf8_bytes.map(|byte| BYTES_CHAR_LOOKUP[byte].to_string());
    let missing: Vec<String> = atoms.filter(|atom| !vocabulary.contains_key(atom)).collect();
    if missing.is_empty() {
        return None;
    }
    // Added tokens outside the vocabulary are numbered from its end, which is about to move.
    vocabulary.extend(added);
    let first = vocabulary.values().filter_map(Value::as_u64).max().map_or(0, |last| last.saturating_add(1));
    for (atom, id) in missing.into_iter().zip(first..=u64::MAX) {
        vocabulary.insert(atom, id.into());
    }
    first.try_into().ok()
}
