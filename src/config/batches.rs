//! The `[batches]` table.

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;

use super::values::{Retention, Size};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BatchesConfig {
    pub path: PathBuf,
    #[serde(default = "default_keep")]
    pub keep: Retention,
    #[serde(default = "default_max_file")]
    pub max_file: Size,
    #[serde(default = "default_max_lines")]
    pub max_lines: NonZeroU32,
    /// Uploads and results together.
    #[serde(default = "default_max_per_tenant")]
    pub max_per_tenant: Size,
    /// The lines of all batches on this gateway.
    #[serde(default = "default_max_in_flight")]
    pub max_in_flight: NonZeroU32,
}

impl BatchesConfig {
    /// Makes a relative path start at `folder`.
    pub fn anchor_path(&mut self, folder: &Path) {
        self.path = super::files::locate(folder, &self.path);
    }
}

fn default_keep() -> Retention {
    Retention(Duration::from_secs(30 * 86_400))
}

fn default_max_file() -> Size {
    Size(200 << 20)
}

fn default_max_lines() -> NonZeroU32 {
    const { NonZeroU32::new(50_000).unwrap() }
}

fn default_max_per_tenant() -> Size {
    Size(10 << 30)
}

fn default_max_in_flight() -> NonZeroU32 {
    const { NonZeroU32::new(2048).unwrap() }
}
