//! Tokenizes with a split pattern that the `tokenizers` crate has no scanner for, such as Qwen 3.5's.
//!
//! The crate loads such a file without a regex engine, and then fails on every text. This module repeats
//! its steps with one.

use crossbeam::queue::SegQueue;
use tokenizers::pipeline::{
    Model, PipelineModelScratch, PipelinePreTokenizer, PipelineToken, PipelineTokenizer, PreTokenizer,
    PreTokenizerScratch, Segment, SpecialSegmentIterator, normalize_all,
};
use tokenizers::pre_tokenizers::sequence::PipelineSequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::utils::SysRegex;

pub struct RegexEncoder {
    exact: PipelinePreTokenizer,
    /// For text without combining marks. The crate often has a scanner for this, which is ten times as fast.
    unmarked: PipelinePreTokenizer,
    mark: SysRegex,
    /// One for each thread that is at work.
    scratches: SegQueue<Scratch>,
}

struct Scratch {
    model: PipelineModelScratch,
    pre_tokenizer: PreTokenizerScratch,
}

impl RegexEncoder {
    pub fn new(pipeline: &PipelineTokenizer) -> tokenizers::Result<Self> {
        let unmarked = |pattern: &str| pattern.replace(r"[\p{L}\p{M}]", r"\p{L}").replace(r"\p{L}\p{M}", r"\p{L}");
        Ok(Self {
            exact: compiled(pipeline.get_pre_tokenizer(), &str::to_owned)?,
            unmarked: compiled(pipeline.get_pre_tokenizer(), &unmarked)?,
            mark: SysRegex::new(r"\p{M}")?,
            scratches: SegQueue::new(),
        })
    }

    pub fn encode(
        &self,
        pipeline: &PipelineTokenizer,
        text: &str,
        out: &mut Vec<PipelineToken>,
    ) -> tokenizers::Result<()> {
        let model = pipeline.get_model();
        let added = pipeline.get_added_vocabulary();
        let mut scratch = match self.scratches.pop() {
            Some(scratch) => scratch,
            None => Scratch { model: model.init_scratch(), pre_tokenizer: PreTokenizerScratch::default() },
        };
        let mut spans = Vec::new();
        for segment in SpecialSegmentIterator::new(text, added, false, false) {
            let normalized = match segment {
                Segment::Text { text, input_offset } => normalize_all(pipeline.get_normalizers(), text, input_offset)?,
                Segment::SpecialToken(id) => {
                    out.push(id.into());
                    continue;
                }
            };
            for segment in SpecialSegmentIterator::new(&normalized, added, true, false) {
                match segment {
                    Segment::SpecialToken(id) => out.push(id.into()),
                    Segment::Text { text, .. } => {
                        let has_mark = !text.is_ascii() && self.mark.find_iter(text).next().is_some();
                        let pre_tokenizer = if has_mark { &self.exact } else { &self.unmarked };
                        spans.clear();
                        pre_tokenizer.pre_tokenize(text, &mut scratch.pre_tokenizer, &mut spans)?;
                        model.tokenize_spans(text, &spans, &mut scratch.model, out)?;
                    }
                }
            }
        }
        self.scratches.push(scratch);
        Ok(())
    }
}

fn compiled(step: &PipelinePreTokenizer, rewrite: &dyn Fn(&str) -> String) -> tokenizers::Result<PipelinePreTokenizer> {
    Ok(match step {
        PipelinePreTokenizer::Split(Split { pattern: SplitPattern::Regex(pattern), behavior, invert, .. }) => {
            PipelinePreTokenizer::Split(Split::new(SplitPattern::Regex(rewrite(pattern)), *behavior, *invert)?)
        }
        PipelinePreTokenizer::Sequence(steps) => {
            let steps = steps.pre_tokenizers().iter().map(|step| compiled(step, rewrite));
            PipelinePreTokenizer::Sequence(PipelineSequence::new(steps.collect::<Result<_, _>>()?))
        }
        other => other.clone(),
    })
}
