//! Whether a replica should get requests, from its probes and from what requests find there.
//!
//! Shards report into [`Vitals`]; the poller owns the [`Health`] that judges.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::Time;

/// A busy engine may miss a probe or two. A refused connection or an error status counts at once.
const MAX_MISSED_PROBES: u32 = 3;
/// Failures in a row that eject a replica.
const MAX_FAILURES: u32 = 3;
/// Each stream reports its output this often, so that nothing shared is written per token.
pub const OUTPUT_REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// How long output vouches for a replica whose probes fail.
const OUTPUT_VOUCHES_FOR: Duration = Duration::from_secs(2);
/// Each ejection soon after another lasts twice as long.
const FIRST_EJECTION: Duration = Duration::from_secs(2);
const LONGEST_EJECTION: Duration = Duration::from_secs(60);
/// A replica that comes back starts at [`FIRST_SHARE`] of the traffic, and takes this long to reach all of it.
const RAMP: Duration = Duration::from_secs(10);
const FIRST_SHARE: f64 = 0.1;

#[derive(Default)]
pub struct Vitals {
    failures: AtomicU32,
    /// In milliseconds.
    vouched_until: AtomicU64,
    is_lost: AtomicBool,
}

impl Vitals {
    /// Only for a failure that is known to be the replica's and not the request's.
    pub fn note_failure(&self) {
        self.failures.fetch_add(1, Relaxed);
    }

    /// A new request has got its first output.
    pub fn note_success(&self, now: Time) {
        if self.failures.load(Relaxed) > 0 {
            self.failures.store(0, Relaxed);
        }
        self.note_output(now);
    }

    pub fn note_output(&self, now: Time) {
        let until = (now + OUTPUT_VOUCHES_FOR).as_millis() as u64;
        // Most calls only read, so the cache line stays shared.
        if self.vouched_until.load(Relaxed) + 100 < until {
            self.vouched_until.store(until, Relaxed);
        }
    }

    /// Whether the replica neither answers probes nor delivers, while another could take its requests.
    pub fn is_lost(&self) -> bool {
        self.is_lost.load(Relaxed)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Probe {
    Passed,
    Missed,
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Up,
    /// Its probes fail, or have never passed.
    Down,
    /// Requests fail on it.
    Ejected,
}

pub struct Health {
    verdict: Verdict,
    missed_probes: u32,
    ejected_until: Time,
    next_ejection: Duration,
    /// When it last came up, unless it has been up from the start.
    ramp_start: Option<Time>,
    starts_gradually: bool,
}

impl Health {
    /// A replica that joins a serving pool `starts_gradually`; those that a gateway starts with do not.
    pub fn new(starts_gradually: bool) -> Self {
        Self {
            verdict: Verdict::Down,
            missed_probes: MAX_MISSED_PROBES,
            ejected_until: Time::ZERO,
            next_ejection: FIRST_EJECTION,
            ramp_start: None,
            starts_gradually,
        }
    }

    pub fn verdict(&self) -> Verdict {
        self.verdict
    }

    /// `has_healthy_peer` is false for the last replica of a pool, which failed requests never eject.
    pub fn handle_probe(&mut self, probe: Probe, vitals: &Vitals, has_healthy_peer: bool, now: Time) {
        self.missed_probes = match probe {
            Probe::Passed => 0,
            Probe::Missed => self.missed_probes.saturating_add(1),
            Probe::Failed => MAX_MISSED_PROBES,
        };
        let is_delivering = now < Duration::from_millis(vitals.vouched_until.load(Relaxed));
        let is_down = self.missed_probes >= MAX_MISSED_PROBES && !is_delivering;
        // A replica that refuses connections may still be finishing what it has.
        vitals.is_lost.store(is_down && probe == Probe::Missed && has_healthy_peer, Relaxed);

        if vitals.failures.load(Relaxed) >= MAX_FAILURES {
            vitals.failures.store(0, Relaxed);
            if self.verdict == Verdict::Up && has_healthy_peer {
                self.eject(now);
            }
        }
        let verdict = match () {
            () if is_down => Verdict::Down,
            () if now < self.ejected_until && has_healthy_peer => Verdict::Ejected,
            () => Verdict::Up,
        };
        if verdict == Verdict::Up && self.verdict != Verdict::Up && self.starts_gradually {
            self.ramp_start = Some(now);
        }
        (self.verdict, self.starts_gradually) = (verdict, true);
    }

    fn eject(&mut self, now: Time) {
        if now > self.ejected_until + LONGEST_EJECTION {
            self.next_ejection = FIRST_EJECTION;
        }
        self.ejected_until = now + self.next_ejection;
        self.next_ejection = LONGEST_EJECTION.min(2 * self.next_ejection);
    }

    /// The part of a full share of the traffic that the replica should get.
    pub fn ramp(&self, now: Time) -> f64 {
        self.ramp_start.map_or(1.0, |start| ramp_after(now.saturating_sub(start)))
    }
}

/// The part of a full share of the traffic for a replica that came back `elapsed` ago.
pub fn ramp_after(elapsed: Duration) -> f64 {
    elapsed.div_duration_f64(RAMP).clamp(FIRST_SHARE, 1.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Watched(Health, Vitals);

    impl Watched {
        fn up() -> Self {
            let mut replica = Self(Health::new(false), Vitals::default());
            assert_eq!((replica.probe(Probe::Passed, 0), replica.0.ramp(Time::ZERO)), (Verdict::Up, 1.0));
            replica
        }

        fn probe(&mut self, probe: Probe, second: u64) -> Verdict {
            self.0.handle_probe(probe, &self.1, true, Time::from_secs(second));
            self.0.verdict()
        }

        fn fail_thrice(&self) {
            (0..3).for_each(|_| self.1.note_failure());
        }
    }

    #[test]
    fn a_few_missed_probes_take_a_replica_out_and_it_returns_gradually() {
        let mut replica = Watched::up();
        assert_eq!(
            [1, 2, 3].map(|second| replica.probe(Probe::Missed, second)),
            [Verdict::Up, Verdict::Up, Verdict::Down]
        );
        assert!(replica.1.is_lost());
        assert_eq!(replica.probe(Probe::Passed, 10), Verdict::Up);
        assert_eq!([10, 15, 30].map(|second| replica.0.ramp(Time::from_secs(second))), [0.1, 0.5, 1.0]);
    }

    #[test]
    fn a_replica_that_delivers_is_alive_whatever_its_probes_say() {
        let mut replica = Watched::up();
        replica.1.note_output(Time::from_secs(5));
        assert_eq!([6, 8].map(|second| replica.probe(Probe::Failed, second)), [Verdict::Up, Verdict::Down]);
    }

    #[test]
    fn failures_in_a_row_eject_for_longer_each_time() {
        let mut replica = Watched::up();
        replica.fail_thrice();
        replica.1.note_success(Time::ZERO);
        assert_eq!(replica.probe(Probe::Passed, 0), Verdict::Up);
        for (start, end) in [(1, 3), (4, 8), (200, 202)] {
            replica.fail_thrice();
            let verdicts = [start, end - 1, end].map(|second| replica.probe(Probe::Passed, second));
            assert_eq!(verdicts, [Verdict::Ejected, Verdict::Ejected, Verdict::Up]);
        }
    }

    #[test]
    fn failed_requests_never_eject_the_last_replica() {
        let Watched(mut health, vitals) = Watched::up();
        (0..100).for_each(|_| vitals.note_failure());
        health.handle_probe(Probe::Passed, &vitals, false, Time::from_secs(1));
        assert_eq!(health.verdict(), Verdict::Up);
        (2..9).for_each(|second| health.handle_probe(Probe::Missed, &vitals, false, Time::from_secs(second)));
        assert!(health.verdict() == Verdict::Down && !vitals.is_lost());
    }
}
