//! What shards tell of their requests: records, counts and spans.

pub mod journal;
pub mod punctuality;
pub mod record;
pub mod stats;
pub mod trace;
