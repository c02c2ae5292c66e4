//! What shards share with each other and with the poller.

pub mod alias;
pub mod allowance;
pub mod gateway;
pub mod journal;
pub mod keys;
pub mod meter;
pub mod money;
pub mod pool;
pub mod pricing;
pub mod punctuality;
pub mod quota;
pub mod record;
pub mod stats;
pub mod table;
pub mod tenant;
pub mod trace;
pub mod waiting;
pub mod workers;
