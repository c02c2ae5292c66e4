//! What one serving core runs.

pub mod json;
pub mod prompt;
