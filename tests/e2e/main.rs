//! End-to-end tests through the real binary. They share one executable, since linking is slow.

mod support;

mod cancel;
mod fleet;
mod http;
mod redis_connections;
mod redis_limiter;
mod redis_script;
mod relay;
mod start_up;
mod usage_report;
