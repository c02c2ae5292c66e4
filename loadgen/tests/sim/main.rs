//! The simulated replicas, seen from outside through their sockets.

mod captures;
mod client;
mod kv_events;
mod serving;
