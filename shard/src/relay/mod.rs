//! Takes an order to a replica and brings its answer back, as a state machine with no I/O.
//!
//! The client hears nothing until there is output, so an attempt that fails before then is
//! invisible, and an error gets its proper status. From then on nothing is held back.

mod account;
mod answer;
mod ending;
mod isolation;
mod judging;
mod machine;
mod order;
mod output_limit;
mod plan;
mod resume;
mod seating;
mod split;
mod story;
#[cfg(test)]
mod tests;

pub use self::account::Account;
pub use self::machine::{Action, Event, Last, Moving, Relay};
pub use self::order::Order;
pub use self::story::{Ending, Left, Stop};
