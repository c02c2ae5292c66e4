//! Learns how long clients wait, from those that give up.
//!
//! A timeout makes a client's requests leave after the same time, where people stop answers at any time. So each
//! departure votes for its wait, as in Boyer and Moore's majority vote, and whoever waits longer votes against.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::{Time, mix};

const SLOTS: usize = 256;
/// Two waits that differ by less than this share are one timeout.
const TOLERANCE: f64 = 0.1;
const TELLING_VOTES: u64 = 3;
const MAX_VOTES: u64 = 15;
/// A client that leaves sooner wanted no more, and one that leaves later waits as long as our queue does.
const TIMEOUTS: std::ops::Range<Duration> = Duration::from_secs(2)..Duration::from_secs(500);
/// A timeout that nobody has met for this long is forgotten, in case it was raised.
const MEMORY: Duration = Duration::from_secs(600);

/// Any number that stays with one program of one tenant.
#[derive(Clone, Copy, Default)]
pub struct ClientId(pub u64);

/// How long a client waits, as far as that is known.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Patience {
    pub for_output: Option<Duration>,
    pub for_answer: Option<Duration>,
}

/// Of one pool. Every shard writes the table, and of two racing votes one may be lost.
pub struct Timeouts(Box<[Ballots]>);

/// Each is a packed [`Ballot`].
#[derive(Default)]
struct Ballots {
    for_output: AtomicU64,
    for_answer: AtomicU64,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self((0..SLOTS).map(|_| Ballots::default()).collect())
    }
}

impl Timeouts {
    pub fn of(&self, client: ClientId, now: Time) -> Patience {
        let (slot, tag) = self.find(client);
        let timeout = |packed: &AtomicU64| {
            let ballot = Ballot::read(packed, now);
            (ballot.tag == tag && ballot.votes >= TELLING_VOTES).then_some(ballot.timeout)
        };
        Patience { for_output: timeout(&slot.for_output), for_answer: timeout(&slot.for_answer) }
    }

    /// Says whether the client left at its timeout, as far as that is known.
    pub fn note_departure(&self, client: ClientId, waited: Duration, had_output: bool, now: Time) -> bool {
        if !TIMEOUTS.contains(&waited) {
            return false;
        }
        let (slot, tag) = self.find(client);
        let vote = Ballot { tag, timeout: waited, votes: 1, lapses: now + MEMORY };
        vote.cast(&slot.for_answer, now);
        if !had_output {
            vote.cast(&slot.for_output, now);
        }
        let patience = self.of(client, now);
        [patience.for_output, patience.for_answer].into_iter().flatten().any(|timeout| are_alike(timeout, waited))
    }

    /// The client has stayed for a whole answer.
    pub fn note_answer(&self, client: ClientId, first_output: Duration, whole: Duration, now: Time) {
        let (slot, tag) = self.find(client);
        for (packed, waited) in [(&slot.for_output, first_output), (&slot.for_answer, whole)] {
            let ballot = Ballot::read(packed, now);
            let is_own = ballot.tag == tag && ballot.votes > 0;
            if is_own && waited > ballot.timeout.mul_f64(1.0 + TOLERANCE) {
                Ballot { votes: ballot.votes / 2, ..ballot }.write(packed);
            }
        }
    }

    /// The tag tells apart the clients that share a slot.
    fn find(&self, client: ClientId) -> (&Ballots, u64) {
        let hash = mix(client.0, 0);
        (&self.0[hash as usize % SLOTS], hash >> 48)
    }
}

fn are_alike(timeout: Duration, waited: Duration) -> bool {
    timeout.abs_diff(waited) <= timeout.mul_f64(TOLERANCE)
}

/// In 64 bits: 16 of the tag, 16 of hundredths of a second, 4 of votes, and 28 of the second at which it lapses.
#[derive(Clone, Copy)]
struct Ballot {
    tag: u64,
    timeout: Duration,
    votes: u64,
    lapses: Time,
}

impl Ballot {
    fn read(packed: &AtomicU64, now: Time) -> Self {
        let packed = packed.load(Relaxed);
        let lapses = Time::from_secs(packed & 0xfff_ffff);
        Self {
            tag: packed >> 48,
            timeout: Duration::from_millis(10 * (packed >> 32 & 0xffff)),
            votes: if now < lapses { packed >> 28 & 0xf } else { 0 },
            lapses,
        }
    }

    fn write(self, packed: &AtomicU64) {
        let hundredths = self.timeout.as_millis() as u64 / 10;
        packed.store(self.tag << 48 | hundredths << 32 | self.votes << 28 | self.lapses.as_secs(), Relaxed);
    }

    fn cast(self, packed: &AtomicU64, now: Time) {
        let leader = Self::read(packed, now);
        let agrees = leader.tag == self.tag && are_alike(leader.timeout, self.timeout);
        let result = if leader.votes == 0 {
            self
        } else if !agrees {
            Self { votes: leader.votes - 1, ..leader }
        } else if leader.lapses.as_secs() == self.lapses.as_secs() {
            // A program that is stopped drops all its requests at once, which says no more than one would.
            leader
        } else {
            Self { votes: (leader.votes + 1).min(MAX_VOTES), ..self }
        };
        result.write(packed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ms;

    const CLIENT: ClientId = ClientId(7);
    const TIMEOUT: Duration = Duration::from_secs(30);

    fn after_timeouts(count: u64, had_output: bool) -> Timeouts {
        let timeouts = Timeouts::default();
        for second in 0..count {
            timeouts.note_departure(CLIENT, TIMEOUT, had_output, Time::from_secs(second));
        }
        timeouts
    }

    #[test]
    fn a_timeout_is_learned_of_one_client_alone_and_lapses() {
        assert_eq!(after_timeouts(2, false).of(CLIENT, ms(0)), Patience::default());
        let timeouts = after_timeouts(3, true);
        assert_eq!(timeouts.of(CLIENT, ms(0)), Patience { for_output: None, for_answer: Some(TIMEOUT) });
        assert!((8..5_000).all(|other| timeouts.of(ClientId(other), ms(0)) == Patience::default()));
        assert_eq!(timeouts.of(CLIENT, 2 * MEMORY), Patience::default());
    }

    #[test]
    fn a_client_that_outstays_a_timeout_has_it_only_for_its_first_output() {
        let timeouts = after_timeouts(4, false);
        for _ in 0..2 {
            timeouts.note_answer(CLIENT, ms(500), 2 * TIMEOUT, ms(0));
        }
        assert_eq!(timeouts.of(CLIENT, ms(0)), Patience { for_output: Some(TIMEOUT), for_answer: None });
    }

    #[test]
    fn people_who_stop_answers_teach_nothing() {
        let timeouts = Timeouts::default();
        let mut random = fastrand::Rng::with_seed(1);
        let mut believed = 0;
        for second in 0..10_000 {
            let now = Time::from_secs(second);
            let waited = ms(random.u64(..30_000));
            if random.u8(..10) == 0 {
                timeouts.note_departure(CLIENT, waited, true, now);
            } else {
                timeouts.note_answer(CLIENT, ms(200), waited, now);
            }
            believed += usize::from(timeouts.of(CLIENT, now).for_answer.is_some());
        }
        assert!(believed < 100, "{believed}");
    }

    #[test]
    fn a_program_that_is_stopped_teaches_nothing() {
        let timeouts = Timeouts::default();
        for millisecond in 980..1_020 {
            assert!(!timeouts.note_departure(CLIENT, TIMEOUT, false, ms(millisecond)));
        }
    }
}
