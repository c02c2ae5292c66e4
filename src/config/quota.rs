//! The `[quota]` table. `docs/redis.md` describes every key.

use std::num::NonZeroU64;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::redis::RedisConfig;
use crate::config::Timeout;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct QuotaConfig {
    pub redis: Option<RedisConfig>,
    pub prefix: String,
    pub timeout: Timeout,
    pub lease: Timeout,
    /// What to divide the limits by in an outage. By default, the gateways last seen.
    pub gateways: Option<NonZeroU64>,
    pub when_down: WhenDown,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WhenDown {
    Share,
    Refuse,
}

impl Default for QuotaConfig {
    fn default() -> Self {
        Self {
            redis: None,
            prefix: "expediter".to_owned(),
            timeout: Timeout(Duration::from_millis(100)),
            lease: Timeout(Duration::from_secs(15)),
            gateways: None,
            when_down: WhenDown::Share,
        }
    }
}

impl QuotaConfig {
    /// Checks the table, and the files that it names. Relative paths start at `folder`.
    pub fn read_files(&mut self, folder: &Path) -> Result<()> {
        ensure!((1..=600).contains(&self.lease.0.as_secs()), "`lease` must be between 1s and 10m");
        if let Some(redis) = &mut self.redis {
            redis.anchor_paths(folder);
            redis.check()?;
        }
        Ok(())
    }

    /// A release that changes what a key holds must change the `v1`.
    pub(crate) fn key(&self, name: &str) -> String {
        format!("{}:v1:{name}", self.prefix)
    }
}

#[cfg(test)]
mod tests {
    use crate::config::Config;

    #[test]
    fn mistakes_are_found_when_the_file_is_read() {
        for (line, expected) in [
            ("lease = '100ms'", "[quota]: `lease` must be between"),
            ("when_down = 'refuze'", "did you mean `refuse`"),
            ("redis = { url = 'cache', password_file = 'absent' }", "cannot read /nowhere/absent"),
        ] {
            let text = format!("[pools.p]\nmodel = 'm'\nreplicas = ['gpu:8000']\n[quota]\n{line}");
            let error = format!("{:#}", Config::parse(&text, "/nowhere".as_ref()).unwrap_err());
            assert!(error.contains(expected), "{error}");
        }
    }
}
