//! What one serving core runs, in layers. Each uses only those below it.
//!
//! | Layer | Holds |
//! |---|---|
//! | [`serve`] | The loop, connections, and a request's way in one function. All waiting is here |
//! | [`relay`] | Attempts, commit, resume and the bill, as one state machine with no I/O |
//! | [`gateway`], [`workers`] | All that shards share, and the threads that read large bodies |
//! | [`batches`] | What passes between a shard and the thread that keeps batches |
//! | [`table`] | Models, pools, tenants and keys, as the poller publishes them |
//! | [`reporting`] | Records, the journal's queue, counts and spans |
//! | [`limits`] | Quotas, budgets and what has been used of them |
//! | [`prompt`] | A conversation, its tokens and its block hashes |
//! | [`api`] | Routes, dialects and errors, and a request's body |
//! | [`wire`] | HTTP, server-sent events and JSON, as bytes in and out |
//! | `io` | monoio, sockets and TLS |
//!
//! [`buffers`], [`clock`], [`settings`] and [`vllm`] use none of them.

pub mod api;
pub mod batches;
pub mod buffers;
pub mod clock;
pub mod gateway;
mod io;
pub mod limits;
pub mod prompt;
pub mod relay;
pub mod reporting;
pub mod serve;
pub mod settings;
pub mod table;
pub mod vllm;
pub mod wire;
pub mod workers;

pub use gateway::{Gateway, Phase, ShardHandle};
pub use io::runtime::try_io_uring;
pub use io::socket::is_exhaustion;
