//! Every decision that the gateway makes. Nothing here has a socket, a clock or a runtime:
//! callers pass the time in, so the same code runs on a shard and in virtual time.

pub mod blocks;
pub mod demand;
pub mod ledger;
pub mod prefix;
pub mod replica;
pub mod router;
