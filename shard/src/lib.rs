//! What one serving core runs.
//!
//! [`request`] shows a request's way in one function. [`http`], [`sse`], [`json`], [`api`] and
//! [`prompt`] take bytes and touch no socket, and monoio appears only in [`runtime`].

mod account;
pub mod allocator;
pub mod api;
pub mod budget;
mod client;
pub mod clock;
mod event_loop;
pub mod http;
pub mod json;
pub mod prompt;
pub mod quota;
mod relay;
mod request;
mod runtime;
pub mod settings;
mod socket;
pub mod sse;
pub mod stats;
pub mod table;
pub mod tenant;
mod tls;
mod upstream;
pub mod usage;
pub mod waiting;
pub mod workers;

pub use event_loop::{Gateway, Phase, ShardHandle, Started};
pub use runtime::try_io_uring;
pub use upstream::is_exhaustion;
