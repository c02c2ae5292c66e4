//! OpenAI's `x-ratelimit-*` headers.

use std::time::Duration;

use scheduler::quota::{Balance, SlotBalance};

use crate::wire::http::fields::write_field;

#[derive(Default)]
pub(super) struct RateHeaders {
    pub tokens: Option<Balance>,
    /// With no limit on `requests`, the headers for requests describe the sequences in flight.
    pub slots: Option<SlotBalance>,
    pub requests: Option<Balance>,
}

impl RateHeaders {
    pub fn write(&self, out: &mut Vec<u8>) {
        let mut number = itoa::Buffer::new();
        if let Some(tokens) = self.tokens {
            write_field(out, "x-ratelimit-limit-tokens", number.format(tokens.limit_tokens));
            write_field(out, "x-ratelimit-remaining-tokens", number.format(tokens.remaining_tokens));
            write_field(out, "x-ratelimit-reset-tokens", go_duration(tokens.reset_tokens));
        }
        if let Some(requests) = self.requests {
            write_field(out, "x-ratelimit-limit-requests", number.format(requests.limit_tokens));
            write_field(out, "x-ratelimit-remaining-requests", number.format(requests.remaining_tokens));
            write_field(out, "x-ratelimit-reset-requests", go_duration(requests.reset_tokens));
        } else if let Some(slots) = self.slots {
            write_field(out, "x-ratelimit-limit-requests", number.format(slots.limit));
            write_field(out, "x-ratelimit-remaining-requests", number.format(slots.remaining));
        }
    }
}

fn go_duration(duration: Duration) -> String {
    let milliseconds = duration.as_micros().div_ceil(1000);
    if milliseconds < 1000 {
        return format!("{milliseconds}ms");
    }
    let seconds = milliseconds.div_ceil(1000);
    if seconds < 60 {
        return format!("{seconds}s");
    }
    format!("{}m{}s", seconds / 60, seconds % 60)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resets_are_written_as_openai_writes_them() {
        assert_eq!([20, 1500, 120_000].map(|ms| go_duration(Duration::from_millis(ms))), ["20ms", "2s", "2m0s"]);
    }
}
