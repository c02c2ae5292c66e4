//! Tokens on a fixed schedule. Each is due at a time counted from the request's arrival, so one
//! that is late does not delay the next.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

use super::completion::{Completion, Output};

pub(super) struct Pace {
    interval: Duration,
    next: Output,
    due: Instant,
    /// Made when first needed: an answer written back to back needs none.
    timer: Option<Pin<Box<Sleep>>>,
}

impl Pace {
    pub fn new(ttft: Duration, interval: Duration) -> Self {
        let next = Output { choice: 0, index: 0, cached_tokens: 0 };
        Self { interval, next, due: Instant::now() + ttft, timer: None }
    }

    /// Every interval, gives one token of each choice that has not ended.
    pub fn poll_output(&mut self, completion: &Completion, cx: &mut Context<'_>) -> Poll<Option<Output>> {
        let unfinished = |from: usize, index: usize| {
            (from..completion.choices()).find(|&choice| index < completion.prompt_of(choice).output_tokens)
        };
        if let Some(choice) = unfinished(self.next.choice, self.next.index) {
            self.next.choice = choice;
        } else if let Some(choice) = unfinished(0, self.next.index + 1) {
            self.next = Output { choice, index: self.next.index + 1, ..self.next };
            self.due += self.interval;
        } else {
            return Poll::Ready(None);
        }
        ready!(self.poll_due(cx));
        let output = self.next;
        self.next.choice += 1;
        Poll::Ready(Some(output))
    }

    /// How many choices have tokens still to come.
    pub fn unfinished(&self, completion: &Completion) -> usize {
        let sent = |choice| self.next.index + usize::from(choice < self.next.choice);
        (0..completion.choices()).filter(|&choice| sent(choice) < completion.prompt_of(choice).output_tokens).count()
    }

    fn poll_due(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.due <= Instant::now() {
            return Poll::Ready(());
        }
        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(self.due)));
        if timer.deadline() != self.due {
            timer.as_mut().reset(self.due);
        }
        timer.as_mut().poll(cx)
    }
}

#[cfg(test)]
mod tests {
    use super::super::completion::{Api, Prompt};
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_late_reader_does_not_shift_the_schedule() {
        let prompt = |output_tokens| Prompt { ids: Vec::new(), tokens: 1, output_tokens, stops: false };
        let prompts = vec![prompt(1), prompt(4)];
        let completion = Completion {
            leg: Default::default(),
            api: Api::Completions,
            adapter: None,
            salt: None,
            prompts,
            n: 1,
            tool: None,
            stream: None,
            stream_interval: 1,
            late_error: None,
        };
        let start = Instant::now();
        let mut pace = Pace::new(Duration::from_millis(100), Duration::from_millis(20));
        let mut seen = Vec::new();
        while let Some(output) = std::future::poll_fn(|cx| pace.poll_output(&completion, cx)).await {
            seen.push((output.choice, output.index, start.elapsed().as_millis()));
            if output.index == 1 {
                tokio::time::advance(Duration::from_millis(30)).await;
            }
        }
        assert_eq!(seen, [(0, 0, 100), (1, 0, 100), (1, 1, 120), (1, 2, 150), (1, 3, 160)]);
    }
}
