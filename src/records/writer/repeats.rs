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

pub struct Counted {
    pub record: Arc<Record>,
    /// The requests that the record stands for.
    pub count: u32,
}

#[derive(Default)]
pub struct RepeatFolder {
    series: HashMap<RecordKind, RepeatSeries>,
    next_sweep: Option<Instant>,
}

/// A kind holds nothing that a client chooses freely, which bounds the kinds.
#[derive(PartialEq, Eq, Hash)]
struct RecordKind {
    tenant: Option<Arc<str>>,
    key_id: Option<Arc<str>>,
    pool: Option<Arc<str>>,
    model: Option<Arc<str>>,
    outcome: &'static str,
    error_code: Option<&'static str>,
    refused_by: Option<&'static str>,
}

struct RepeatSeries {
    /// Each line moves this on by an interval, and it may be a burst ahead of the present.
    paid_until: Instant,
    held: Option<Counted>,
}

impl RepeatFolder {
    /// Gives the record back if it is to be written now.
    pub fn offer(&mut self, record: Arc<Record>, now: Instant) -> Option<Counted> {
        if !is_repeatable(&record) {
            return Some(Counted { record, count: 1 });
        }
        let series = self.series.entry(RecordKind::of(&record)).or_insert(RepeatSeries { paid_until: now, held: None });
        let earlier = series.held.as_ref().map_or(0, |held| held.count);
        series.held = Some(Counted { record, count: earlier + 1 });
        series.take_turn(now)
    }

    /// The records that have been held for long enough.
    pub fn take_due(&mut self, now: Instant) -> Vec<Counted> {
        if self.next_sweep.is_some_and(|time| now < time) {
            return Vec::new();
        }
        self.next_sweep = Some(now + INTERVAL / 4);
        let mut due = Vec::new();
        for series in self.series.values_mut() {
            if let Some(counted) = series.take_turn(now) {
                due.push(counted);
            }
        }
        self.series.retain(|_, series| series.paid_until > now);
        due
    }

    pub fn take_all(&mut self) -> Vec<Counted> {
        self.series.drain().filter_map(|(_, series)| series.held).collect()
    }
}

impl RepeatSeries {
    fn take_turn(&mut self, now: Instant) -> Option<Counted> {
        if self.paid_until > now + INTERVAL * (BURST - 1) {
            return None;
        }
        let held = self.held.take()?;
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

impl RecordKind {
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
        let mut repeats = RepeatFolder::default();
        let start = Instant::now();
        let flood = refusal("flood");
        let mut lines = Vec::new();
        for tick in 0..360_000 {
            let now = start + Duration::from_millis(10 * tick);
            lines.extend(repeats.offer(Arc::clone(&flood), now));
            lines.extend(repeats.take_due(now));
            if tick % 1_000 == 0 {
                assert!(matches!(repeats.offer(refusal("calm"), now), Some(Counted { count: 1, .. })));
                assert!(matches!(repeats.offer(Arc::new(record(2)), now), Some(Counted { count: 1, .. })));
            }
        }
        lines.extend(repeats.take_due(start + Duration::from_secs(3_601)));
        assert_eq!((lines.len(), lines.iter().map(|line| line.count).sum::<u32>()), (3_700, 360_000));
        repeats.take_due(start + Duration::from_secs(3_800));
        assert!(repeats.series.is_empty());
    }
}
