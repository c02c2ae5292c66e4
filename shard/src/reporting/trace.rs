//! Which requests are traced, and the way of their records to the thread that makes spans of them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crossbeam::queue::ArrayQueue;

use super::record::{Record, Trace, TracedHead};
use crate::api::error::clip;
use crate::wire::http::request::RequestHead;

/// Records that wait for the exporter. Any more are dropped and counted.
const MAX_WAITING: usize = 8192;
/// As much as must be passed on (W3C Trace Context §3.3.1.5). Our spans go without a longer one.
const MAX_TRACESTATE_BYTES: usize = 512;
const TRACESTATE: &[u8] = b"tracestate: ";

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
    if let Some(caller) = traceparent.and_then(Traceparent::parse) {
        let is_sampled = caller.is_sampled && tracer.is_some();
        return Some(Trace { id: caller.trace, parent: Some(caller.span), span: is_sampled.then(new_span) });
    }
    let is_sampled = fastrand::f64() < tracer?.sample;
    is_sampled.then(|| Trace { id: fastrand::u128(1..), parent: None, span: Some(new_span()) })
}

/// For a request that gets spans. A new trace does not pass on the state of another (W3C Trace Context §4.3).
#[cold]
pub fn note_head(head: &mut RequestHead, trace: Trace, is_secure: bool) -> Box<TracedHead> {
    let is_state =
        |line: &&[u8]| line.get(..TRACESTATE.len()).is_some_and(|name| name.eq_ignore_ascii_case(TRACESTATE));
    let (states, others): (Vec<_>, Vec<_>) = head.forwarded.split_inclusive(|byte| *byte == b'\n').partition(is_state);
    let mut tracestate = None;
    if trace.parent.is_none() {
        head.forwarded = others.concat();
    } else {
        let list = Vec::from_iter(states.iter().map(|line| line[TRACESTATE.len()..].trim_ascii())).join(&b',');
        if (1..=MAX_TRACESTATE_BYTES).contains(&list.len()) {
            tracestate = String::from_utf8(list).ok();
        }
    }
    Box::new(TracedHead { method: head.method, path: clip(&head.path).to_owned(), is_secure, tracestate })
}

/// Leaves room for the ids of the span's children, which follow it.
fn new_span() -> u64 {
    fastrand::u64(1..u64::MAX / 2)
}

/// A caller's header (W3C Trace Context §3.2).
struct Traceparent {
    trace: u128,
    span: u64,
    is_sampled: bool,
}

impl Traceparent {
    fn parse(header: &[u8]) -> Option<Self> {
        let mut parts = str::from_utf8(header).ok()?.split('-');
        let version = parse_hex(parts.next()?, 2)?;
        let trace = parse_hex(parts.next()?, 32)?;
        let span = parse_hex(parts.next()?, 16)? as u64;
        let flags = parse_hex(parts.next()?, 2)?;
        // Only a later version may have more parts.
        let has_surplus = version == 0 && parts.next().is_some();
        if version == 0xff || trace == 0 || span == 0 || has_surplus {
            return None;
        }
        Some(Self { trace, span, is_sampled: flags & 1 == 1 })
    }
}

fn parse_hex(text: &str, digits: usize) -> Option<u128> {
    let is_lower_hex = text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    if text.len() != digits || !is_lower_hex {
        return None;
    }
    u128::from_str_radix(text, 16).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_callers_decision_holds_and_a_bad_header_is_none() {
        let header = |flags: &str| format!("00-{:032x}-{:016x}-{flags}", 7, 9);
        let joined = |header: &str, sample| {
            let trace = join(Some(header.as_bytes()), Some(&Tracer::new(sample)))?;
            Some((trace.parent, trace.span.is_some()))
        };
        assert_eq!(joined(&header("01"), 0.0), Some((Some(9), true)));
        assert_eq!(joined(&header("00"), 1.0), Some((Some(9), false)));
        for bad in
            [header("1"), header("01-more"), header("01").replace('7', "0"), header("01").replace('9', "A"), "é".into()]
        {
            assert_eq!(joined(&bad, 0.0), None, "{bad}");
            assert_eq!(joined(&bad, 1.0), Some((None, true)), "{bad}");
        }
    }
}
