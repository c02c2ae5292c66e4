//! Reads a streamed chat completion, however its bytes are split.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::failure::{self, Cause, Failure};

const MAX_LINE_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub struct Usage {
    pub prompt_tokens: u32,
    pub completion_tokens: u32,
    prompt_tokens_details: Option<PromptDetails>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
struct PromptDetails {
    cached_tokens: Option<u32>,
}

impl Usage {
    pub fn cached_tokens(&self) -> Option<u32> {
        self.prompt_tokens_details?.cached_tokens
    }
}

#[derive(Deserialize)]
struct Event<'a> {
    #[serde(borrow)]
    choices: Option<Vec<Choice<'a>>>,
    usage: Option<Usage>,
    error: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Choice<'a> {
    #[serde(borrow)]
    delta: Option<Delta<'a>>,
}

#[derive(Deserialize)]
struct Delta<'a> {
    #[serde(borrow)]
    content: Option<&'a RawValue>,
    reasoning: Option<&'a RawValue>,
    reasoning_content: Option<&'a RawValue>,
    tool_calls: Option<&'a RawValue>,
}

impl Delta<'_> {
    fn has_output(&self) -> bool {
        let fields = [self.content, self.reasoning, self.reasoning_content, self.tool_calls];
        fields.into_iter().flatten().any(|value| !matches!(value.get(), "\"\"" | "[]"))
    }
}

/// The counts in an unstreamed answer.
pub fn read_whole(body: &[u8]) -> Result<Option<Usage>, Failure> {
    match serde_json::from_slice(body) {
        Ok(Event { choices: Some(_), usage, .. }) => Ok(usage),
        _ => Err(Cause::BadEvent.with("the answer has no choices")),
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Stream {
    /// Events that carried output. A role alone is not output.
    pub output_events: u32,
    pub usage: Option<Usage>,
    has_choice: bool,
    done: bool,
    unfinished_line: Vec<u8>,
}

impl Stream {
    pub fn handle_bytes(&mut self, mut bytes: &[u8]) -> Result<(), Failure> {
        while !bytes.is_empty() {
            let end = memchr::memchr(b'\n', bytes);
            let (piece, rest) = bytes.split_at(end.map_or(bytes.len(), |end| end + 1));
            bytes = rest;
            if self.unfinished_line.len() + piece.len() > MAX_LINE_BYTES {
                return Err(Cause::BadEvent.with(format_args!("a line is longer than {MAX_LINE_BYTES} bytes")));
            }
            if end.is_some() && self.unfinished_line.is_empty() {
                self.handle_line(piece)?;
                continue;
            }
            self.unfinished_line.extend_from_slice(piece);
            if end.is_some() {
                self.handle_unfinished_line()?;
            }
        }
        Ok(())
    }

    /// Judges the stream at the end of its body.
    pub fn handle_end(&mut self) -> Result<(), Failure> {
        self.handle_unfinished_line()?;
        match (self.done, self.has_choice) {
            (true, true) => Ok(()),
            (true, false) => Err(Cause::BadEvent.with("no event before [DONE] had a choice")),
            (false, _) => Err(Cause::NoDone.with(format_args!("it ended after {} output events", self.output_events))),
        }
    }

    fn handle_unfinished_line(&mut self) -> Result<(), Failure> {
        let line = std::mem::take(&mut self.unfinished_line);
        self.handle_line(&line)
    }

    fn handle_line(&mut self, line: &[u8]) -> Result<(), Failure> {
        let data = line.strip_prefix(b"data:").unwrap_or_default().trim_ascii();
        match data {
            b"" => {}
            b"[DONE]" => self.done = true,
            _ => {
                let event: Event = serde_json::from_slice(data).map_err(|error| Cause::BadEvent.with(error))?;
                // vLLM follows an error with [DONE], so that alone proves nothing.
                if event.error.is_some() {
                    return Err(Cause::ErrorEvent.with(failure::message_in(data)));
                }
                let choices = event.choices.unwrap_or_default();
                self.has_choice |= !choices.is_empty();
                self.output_events += u32::from(choices.iter().flat_map(|c| &c.delta).any(Delta::has_output));
                self.usage = event.usage.or(self.usage);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OUTPUT: &str = r#": keep-alive

data: {"choices":[{"delta":{"role":"assistant","content":""}}]}

data: {"choices":[{"delta":{"content":null,"reasoning":"Hm"}}],"usage":null}

data:{"choices":[{"delta":{"content":"é \"error\""},"finish_reason":"length"}]}

data: {"choices":[],"usage":{"prompt_tokens":34,"completion_tokens":3,"prompt_tokens_details":{"cached_tokens":32}}}

"#;

    fn read(parts: &[&[u8]]) -> Result<Stream, Failure> {
        let mut stream = Stream::default();
        parts.iter().try_for_each(|part| stream.handle_bytes(part))?;
        stream.handle_end().map(|()| stream)
    }

    #[test]
    fn a_stream_reads_the_same_wherever_it_is_split() {
        for line_end in ["\n", "\r\n"] {
            let whole = format!("{OUTPUT}data: [DONE]\n\n").replace('\n', line_end).into_bytes();
            for split in 0..whole.len() {
                let stream = read(&[&whole[..split], &whole[split..]]).unwrap();
                let usage = stream.usage.unwrap();
                assert_eq!((stream.output_events, usage.completion_tokens, usage.cached_tokens()), (2, 3, Some(32)));
            }
        }
    }

    #[test]
    fn a_stream_that_goes_wrong_is_a_failure() {
        let failure = |text: &str| read(&[text.as_bytes()]).unwrap_err();
        assert_eq!(failure(OUTPUT).cause, Cause::NoDone);
        assert_eq!(failure("data: [DONE]\n\n").cause, Cause::BadEvent);
        assert_eq!(failure("data: {\n\n").cause, Cause::BadEvent);
        assert_eq!(failure(&"x".repeat(MAX_LINE_BYTES + 1)).cause, Cause::BadEvent);
        let error = r#"data: {"error":{"message":"engine\u001bdead"}}"#;
        assert_eq!(failure(&format!("{OUTPUT}{error}\n\ndata: [DONE]\n\n")), Cause::ErrorEvent.with("engine dead"));
    }
}
