//! What a tenant or a key may use, in requests, tokens and money, and what it has used.

pub mod allowance;
mod holdings;
pub mod meter;
pub mod money;
pub mod quota;
mod rate_headers;
pub mod weights;
