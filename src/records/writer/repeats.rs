//! Keeps requests that bill nothing from filling the disk, however fast a client repeats them.
//!
//! After a burst, each kind gets one line a second. That line stands for all since the last, and says how many.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use shard::api::event::Usage;
use shard::reporting::record::{Outcome, Record};

const INTERVAL: Duration = Duration::from_secs(1);
const BURST: u32 = 100;

/// A record, and the number of requests that it stands for.
pub type Counted = (Arc<Record>, u32);

#[derive(Default)]
pub struct Repeats {
    runs: HashMap<Kind, Run>,
    next_sweep: Option<Instant>,
}

/// It holds nothing that a client chooses freely, which bounds the kinds.
#[derive(PartialEq, Eq, Hash)]
struct Kind {
    tenant: Option<Arc<str>>,
    key_id: Option<Arc<str>>,
    pool: Option<Arc<str>>,
    model: Option<Arc<str>>,
    outcome: &'static str,
    error_code: Option<&'static str>,
    refused_by: Option<&'static str>,
}

struct Run {
    /// Each line moves this on by an interval, and it may be a burst ahead of the present.
    paid_until: Instant,
    held: Option<Counted>,
}

impl Repeats {
    /// Gives the record back if it is to be written now.
    pub fn offer(&mut self, record: Arc<Record>, now: Instant) -> Option<Counted> {
        if !is_repeatable(&record) {
            return Some((record, 1));
        }
        let run = self.runs.entry(Kind::of(&record)).or_insert(Run { paid_until: now, held: None });
        let earlier = run.held.take().map_or(0, |(_, count)| count);
        run.held = Some((record, earlier + 1));
        run.take_turn(now)
    }

    /// The records that have been held for long enough.
    pub fn take_due(&mut self, now: Instant) -> Vec<Counted> {
        if self.next_sweep.is_some_and(|time| now < time) {
            return Vec::new();
        }
        self.next_sweep = Some(now + INTERVAL / 4);
        let due = self.runs.values_mut().filter_map(|run| run.take_turn(now)).collect();
        self.runs.retain(|_, run| run.paid_until > now);
        due
    }

    pub fn take_all(&mut self) -> Vec<Counted> {
        self.runs.drain().filter_map(|(_, run)| run.held).collect()
    }
}

impl Run {
    fn take_turn(&mut self, now: Instant) -> Option<Counted> {
        let held = self.held.take_if(|_| self.paid_until <= now + INTERVAL * (BURST - 1))?;
        self.paid_until = self.paid_until.max(now) + INTERVAL;
        Some(held)
    }
}

/// A replica's failure always keeps its own record, which is what explains it.
fn is_repeatable(record: &Record) -> bool {
    let is_clients_doing =
        matches!(record.outcome, Outcome::Completed | Outcome::Cancelled) || matches!(record.status, Some(400..500));
    record.usage == Usage::default() && (record.attempts == 0 || is_clients_doing)
}

impl Kind {
    fn of(record: &Record) -> Self {
        Self {
            tenant: record.tenant.clone(),
            key_id: record.key_id.clone(),
            pool: record.pool.clone(),
            model: record.model.clone(),
            outcome: record.outcome.name(),
            error_code: record.error_code,
            refused_by: record.refused_by,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::records::line::tests::record;

    fn refusal(tenant: &str) -> Arc<Record> {
        let usage = Usage::default();
        Arc::new(Record { tenant: Some(tenant.into()), outcome: Outcome::Rejected, attempts: 0, usage, ..record(1) })
    }

    #[test]
    fn only_a_replicas_failure_keeps_its_own_record_when_nothing_is_billed() {
        let is_folded = |outcome, status| {
            is_repeatable(&Record { outcome, status, attempts: 1, usage: Usage::default(), ..record(1) })
        };
        assert!(is_folded(Outcome::Completed, Some(200)));
        assert!(is_folded(Outcome::Cancelled, None));
        assert!(is_folded(Outcome::Failed, Some(400)));
        assert!(!is_folded(Outcome::Failed, Some(502)));
    }

    #[test]
    fn an_hour_of_refusals_takes_a_line_a_second_and_loses_no_count() {
        let mut repeats = Repeats::default();
        let start = Instant::now();
        let flood = refusal("flood");
        let mut lines = Vec::new();
        for tick in 0..360_000 {
            let now = start + Duration::from_millis(10 * tick);
            lines.extend(repeats.offer(Arc::clone(&flood), now));
            lines.extend(repeats.take_due(now));
            if tick % 1_000 == 0 {
                assert!(matches!(repeats.offer(refusal("calm"), now), Some((_, 1))));
                assert!(matches!(repeats.offer(Arc::new(record(2)), now), Some((_, 1))));
            }
        }
        lines.extend(repeats.take_due(start + Duration::from_secs(3_601)));
        assert_eq!((lines.len(), lines.iter().map(|(_, count)| count).sum::<u32>()), (3_700, 360_000));
        repeats.take_due(start + Duration::from_secs(3_800));
        assert!(repeats.runs.is_empty());
    }
}
