//! The inference API as the gateway reads it: routes, requests, events and errors.

mod audio;
pub mod call;
pub mod cors;
pub mod defaults;
pub mod dialect;
pub mod error;
pub mod event;
pub mod fan_out;
pub mod history;
pub mod keys;
mod messages;
pub mod opening;
mod responses;
pub mod route;
mod running;
mod scan;
pub mod service_tier;
mod shape;
pub mod stream;
pub mod tally;
pub mod uuids;
