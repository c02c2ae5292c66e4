//! Which requests are traced, and the way of their records to the thread that makes spans of them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crossbeam::queue::ArrayQueue;

use super::record::{Record, Trace};

/// Records that wait for the exporter. Any more are dropped and counted.
const MAX_WAITING: usize = 8192;

pub struct Tracer {
    /// The share that is sampled, of the requests whose caller has not decided.
    sample: f64,
    pub records: ArrayQueue<Arc<Record>>,
    /// Requests whose spans never reached the collector.
    pub dropped: AtomicU64,
}

impl Tracer {
    pub fn new(sample: f64) -> Arc<Self> {
        Arc::new(Self { sample, records: ArrayQueue::new(MAX_WAITING), dropped: 0.into() })
    }

    pub fn send(&self, record: Arc<Record>) {
        if self.records.push(record).is_err() {
            self.dropped.fetch_add(1, Relaxed);
        }
    }
}

/// The trace that a request is part of, if its caller or the `tracer` gives it one.
pub fn join(traceparent: Option<&[u8]>, tracer: Option<&Tracer>) -> Option<Trace> {
    // Leaves room for the ids of its children, which follow it.
    let span = |is_sampled: bool| (is_sampled && tracer.is_some()).then(|| fastrand::u64(1..u64::MAX / 2));
    match traceparent.and_then(parse) {
        Some((id, parent, is_sampled)) => Some(Trace { id, parent: Some(parent), span: span(is_sampled) }),
        None if fastrand::f64() < tracer?.sample => {
            Some(Trace { id: fastrand::u128(1..), parent: None, span: span(true) })
        }
        None => None,
    }
}

/// W3C Trace Context §3.2: the trace, the caller's span, and whether it is sampled.
fn parse(traceparent: &[u8]) -> Option<(u128, u64, bool)> {
    let mut parts = str::from_utf8(traceparent).ok()?.split('-');
    let mut number = |digits: usize| {
        let is_hex =
            |part: &&str| part.len() == digits && part.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        u128::from_str_radix(parts.next().filter(is_hex)?, 16).ok()
    };
    let (version, trace, span, flags) = (number(2)?, number(32)?, number(16)?, number(2)?);
    let is_valid = version != 0xff && trace != 0 && span != 0 && (version > 0 || parts.next().is_none());
    is_valid.then_some((trace, span as u64, flags & 1 == 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_callers_decision_holds_and_a_bad_header_is_none() {
        let header = |flags: &str| format!("00-{:032x}-{:016x}-{flags}", 7, 9);
        let joined = |header: &str, sample| {
            join(Some(header.as_bytes()), Some(&Tracer::new(sample))).map(|it| (it.parent, it.span.is_some()))
        };
        assert_eq!(
            [joined(&header("01"), 0.0), joined(&header("00"), 1.0)],
            [Some((Some(9), true)), Some((Some(9), false))]
        );
        for bad in
            [header("1"), header("01-more"), header("01").replace('7', "0"), header("01").replace('9', "A"), "é".into()]
        {
            assert_eq!([joined(&bad, 0.0), joined(&bad, 1.0)], [None, Some((None, true))], "{bad}");
        }
    }
}
