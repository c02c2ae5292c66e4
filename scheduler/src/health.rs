//! Whether an engine answers its probes. What requests find there is the [review](crate::review)'s business.

use std::time::Duration;

use crate::Time;

/// A busy engine may miss a probe or two. A refused connection or an error status counts at once.
const MAX_MISSED_PROBES: u32 = 3;
/// For this long after any output, an engine is up although its probes fail.
const UP_AFTER_OUTPUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Probe {
    Passed,
    Missed,
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Up,
    /// The probes fail, or have never passed. The engine may still be finishing what it has.
    Down,
    /// The probes get no answer, and the requests no output.
    Unresponsive,
}

pub struct Health {
    verdict: Verdict,
    missed_probes: u32,
}

impl Default for Health {
    fn default() -> Self {
        Self { verdict: Verdict::Down, missed_probes: MAX_MISSED_PROBES }
    }
}

impl Health {
    pub fn verdict(&self) -> Verdict {
        self.verdict
    }

    pub fn handle_probe(&mut self, probe: Probe, last_output: Option<Time>, now: Time) {
        self.missed_probes = match probe {
            Probe::Passed => 0,
            Probe::Missed => self.missed_probes.saturating_add(1),
            Probe::Failed => MAX_MISSED_PROBES,
        };
        let is_delivering = last_output.is_some_and(|time| now < time + UP_AFTER_OUTPUT);
        self.verdict = if self.missed_probes < MAX_MISSED_PROBES || is_delivering {
            Verdict::Up
        } else if probe == Probe::Missed {
            Verdict::Unresponsive
        } else {
            Verdict::Down
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdicts<const N: usize>(probes: [(Probe, u64); N], last_output: Option<Time>) -> [Verdict; N] {
        let mut health = Health::default();
        health.handle_probe(Probe::Passed, None, Time::ZERO);
        probes.map(|(probe, second)| {
            health.handle_probe(probe, last_output, Time::from_secs(second));
            health.verdict()
        })
    }

    #[test]
    fn a_few_missed_probes_take_an_engine_out_and_one_that_passes_brings_it_back() {
        let probes = [(Probe::Missed, 1), (Probe::Missed, 2), (Probe::Missed, 3), (Probe::Passed, 4)];
        assert_eq!(verdicts(probes, None), [Verdict::Up, Verdict::Up, Verdict::Unresponsive, Verdict::Up]);
    }

    #[test]
    fn an_engine_that_delivers_is_alive_whatever_its_probes_say() {
        let probes = [(Probe::Failed, 6), (Probe::Failed, 8)];
        assert_eq!(verdicts(probes, Some(Time::from_secs(5))), [Verdict::Up, Verdict::Down]);
    }
}
