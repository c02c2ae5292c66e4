//! Takes an order to a replica and brings its answer back, as a state machine with no I/O.
//!
//! The client hears nothing until there is output, so an attempt that fails before then is
//! invisible, and an error gets its proper status. From then on nothing is held back.

mod account;
mod action;
mod answer;
mod bill;
mod ending;
mod giving_way;
mod holdup;
mod isolation;
mod latency;
mod machine;
mod message;
mod open_request;
mod order;
mod outcome;
mod output_limit;
mod plan;
mod reading;
mod resume;
mod sizing;
mod split;
mod splitting;
mod starting;
mod stop;
mod story;
#[cfg(test)]
mod tests;
mod waiting;

pub use self::account::Account;
pub use self::action::{Last, Moving, RelayAction, RelayEvent};
pub use self::machine::Relay;
pub use self::open_request::OpenRequest;
pub use self::order::Order;
pub use self::stop::{Ending, Left, Stop};
