//! The counts that the engine adds to each event of a chat or completion, which bill a stream that ends early.
//!
//! The counts are those of the event's own choice. This runs for every token, so it only scans.

use std::ops::Range;
use std::sync::LazyLock;

use super::event::USAGE;
use super::scan::{KeyFinder, after_colon, split_number};
use crate::wire::json::split_string;

static INDEX: LazyLock<KeyFinder> = LazyLock::new(|| KeyFinder::new("\"index\""));

/// A request with more has its output counted by us.
const MAX_CHOICES: usize = 4096;

pub struct RunningCounts {
    /// Empty until any event has had counts.
    choices: Box<[ChoiceCounts]>,
    prompts: u32,
    /// The request's `n`.
    choices_per_prompt: u32,
    output_tokens: u64,
}

#[derive(Clone, Copy, Default)]
struct ChoiceCounts {
    input_tokens: u32,
    output_tokens: u32,
}

impl RunningCounts {
    pub fn new(prompts: u32, choices_per_prompt: u32) -> Self {
        Self { choices: Box::default(), prompts, choices_per_prompt, output_tokens: 0 }
    }

    /// Notes the event's counts, and gives the bytes to leave out for a client that did not ask for them.
    pub fn handle_event(&mut self, data: &[u8]) -> Option<Range<usize>> {
        let from_usage = USAGE.last(data, b'{')?;
        let (counts, length) = read_counts(from_usage)?;
        self.note(data, counts);
        let value_start = data.len() - from_usage.len();
        let member_start = comma_before_usage(&data[..value_start])?;
        Some(member_start..value_start + length)
    }

    fn note(&mut self, data: &[u8], counts: ChoiceCounts) {
        let total = self.prompts as usize * self.choices_per_prompt as usize;
        if self.choices.is_empty() && total <= MAX_CHOICES {
            self.choices = vec![ChoiceCounts::default(); total].into();
        }
        let index = if total == 1 { Some(0) } else { INDEX.values(data).next().and_then(number) };
        let Some(index) = index else { return };
        let Some(choice) = self.choices.get_mut(index as usize) else { return };
        choice.input_tokens = counts.input_tokens;
        self.note_output(index as usize, counts.output_tokens);
    }

    pub fn note_output(&mut self, choice: usize, tokens: u32) {
        if let Some(choice) = self.choices.get_mut(choice)
            && tokens > choice.output_tokens
        {
            self.output_tokens += u64::from(tokens - choice.output_tokens);
            choice.output_tokens = tokens;
        }
    }

    pub fn has_one_choice(&self) -> bool {
        self.prompts == 1 && self.choices_per_prompt == 1
    }

    pub fn output_tokens(&self) -> Option<u64> {
        if self.choices.is_empty() { None } else { Some(self.output_tokens) }
    }

    /// Known once every prompt has had an event.
    pub fn input_tokens(&self) -> Option<u64> {
        if self.choices.is_empty() {
            return None;
        }
        let mut tokens = 0;
        for choices in self.choices.chunks(self.choices_per_prompt as usize) {
            let counted = choices.iter().find(|choice| choice.input_tokens > 0)?;
            tokens += u64::from(counted.input_tokens);
        }
        Some(tokens)
    }
}

/// The place of the comma in JSON that ends with `,"usage":`, however that is spaced.
fn comma_before_usage(json: &[u8]) -> Option<usize> {
    let before_colon = json.trim_ascii_end().strip_suffix(b":")?;
    let before_key = before_colon.trim_ascii_end().strip_suffix(b"\"usage\"")?;
    let before_comma = before_key.trim_ascii_end().strip_suffix(b",")?;
    Some(before_comma.len())
}

/// The counts in the object at the start of `json`, and that object's length.
fn read_counts(json: &[u8]) -> Option<(ChoiceCounts, usize)> {
    let mut input_tokens = None;
    let mut output_tokens = None;
    let mut rest = json;
    let mut depth = 0;
    loop {
        let mark = *rest.first()?;
        if mark == b'"' {
            let (key, after) = split_string(rest)?;
            if depth == 1 && key == b"prompt_tokens" {
                input_tokens = after_colon(after).and_then(number);
            } else if depth == 1 && key == b"completion_tokens" {
                output_tokens = after_colon(after).and_then(number);
            }
            rest = after;
        } else {
            match mark {
                b'{' => depth += 1,
                b'}' => depth -= 1,
                _ => {}
            }
            rest = &rest[1..];
        }
        if depth == 0 {
            let counts = ChoiceCounts { input_tokens: input_tokens?, output_tokens: output_tokens? };
            return Some((counts, json.len() - rest.len()));
        }
    }
}

fn number(json: &[u8]) -> Option<u32> {
    split_number(json).map(|(number, _)| number)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn event(index: u32, prompt: u32, output: u32) -> Value {
        let details = json!({"completion_tokens": 999});
        let usage = json!({"prompt_tokens": prompt, "completion_tokens": output, "completion_tokens_details": details});
        json!({"choices": [{"index": index, "text": ",\"usage\":{}"}], "usage": usage, "more": null})
    }

    #[test]
    fn each_prompt_counts_once_and_each_choice_as_far_as_it_has_come() {
        let mut counts = RunningCounts::new(2, 2);
        let mut after = |index, prompt, output| {
            counts.handle_event(event(index, prompt, output).to_string().as_bytes());
            (counts.input_tokens(), counts.output_tokens())
        };
        assert_eq!([after(0, 10, 1), after(1, 10, 4)], [(None, Some(1)), (None, Some(5))]);
        assert_eq!([after(3, 20, 2), after(0, 10, 3), after(9, 1, 1)], [7, 9, 9].map(|sum| (Some(30), Some(sum))));
    }

    #[test]
    fn only_the_counts_are_left_out_however_the_event_is_spaced() {
        let mut expected = event(0, 1, 1);
        for text in [format!("{expected}"), format!("{expected:#}")] {
            let cut = RunningCounts::new(1, 1).handle_event(text.as_bytes()).unwrap();
            expected.as_object_mut().unwrap().shift_remove("usage");
            assert_eq!(
                serde_json::from_str::<Value>(&[&text[..cut.start], &text[cut.end..]].concat()).unwrap(),
                expected
            );
            for end in 0..cut.end {
                assert_eq!(RunningCounts::new(1, 1).handle_event(&text.as_bytes()[..end]), None);
            }
        }
    }
}
