//! A shard's loop, its connections, and a request's way through it. All waiting is here.

mod accept;
mod connection;
mod door;
mod driver;
mod exchange;
mod history;
mod inquiry;
mod keys;
mod limits;
mod reading_time;
mod received;
mod request;
mod shard;
mod sign_in;
mod upstream;

pub use self::accept::{Started, run};
