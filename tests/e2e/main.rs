//! End-to-end tests through the real binary. They share one executable, since linking is slow.

mod support;

mod cancel;
mod fleet;
mod http;
mod relay;
mod start_up;
