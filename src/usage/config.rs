//! The `[usage]` table.

use std::path::PathBuf;

use serde::Deserialize;
use shard::usage::OnFailure;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct UsageConfig {
    /// The journal's folder. Without one, nothing is recorded.
    pub path: Option<PathBuf>,
    pub on_failure: OnFailure,
}
