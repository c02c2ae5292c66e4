//! What one serving core runs.

pub mod json;
