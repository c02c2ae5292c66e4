//! How long a batch holds back after a refusal. All of its lines would get the same, so all of them wait.

use std::time::Duration;

use tokio::time::Instant;

const FIRST: Duration = Duration::from_millis(50);
const LONGEST: Duration = Duration::from_secs(10);

pub struct Pause {
    pub until: Instant,
    /// The code of the last refusal, until a line is answered.
    pub cause: Option<String>,
    next: Duration,
}

impl Pause {
    pub fn new(now: Instant) -> Self {
        Self { until: now, cause: None, next: FIRST }
    }

    /// Lines that were sent together are refused together, which counts once.
    pub fn handle_refusal(&mut self, code: String, retry_after: Option<Duration>, now: Instant) {
        self.cause = Some(code);
        if now < self.until {
            return;
        }
        self.until = now + retry_after.unwrap_or(self.next).max(FIRST);
        self.next = LONGEST.min(2 * self.next);
    }

    pub fn handle_answer(&mut self) {
        self.cause = None;
        self.next = FIRST;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_a_limit_and_an_answer_resets_them() {
        let mut pause = Pause::new(Instant::now());
        let refuse = |pause: &mut Pause, retry_after| {
            let now = pause.until;
            pause.handle_refusal("a".into(), retry_after, now);
            pause.handle_refusal("a".into(), retry_after, now);
            (pause.until - now).as_millis()
        };
        let lengths = Vec::from_iter((0..10).map(|_| refuse(&mut pause, None)));
        assert_eq!(lengths, [50, 100, 200, 400, 800, 1600, 3200, 6400, 10_000, 10_000]);
        assert_eq!(refuse(&mut pause, Some(Duration::from_millis(300))), 300);
        pause.handle_answer();
        assert_eq!(refuse(&mut pause, None), 50);
    }
}
