//! The `[sign_in]` table.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Deserialize;
use url::{Host, Url};

use super::values::Timeout;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SignInConfig {
    /// As tokens spell it.
    pub issuer: String,
    pub audience: String,
    pub tenant_claim: String,
    /// Between fetches of the provider's keys.
    #[serde(default = "default_refresh")]
    pub refresh: Timeout,
    pub ca_file: Option<PathBuf>,
}

impl SignInConfig {
    /// Makes a relative path start at `folder`.
    pub fn anchor_path(&mut self, folder: &Path) {
        if let Some(ca_file) = &mut self.ca_file {
            *ca_file = super::files::locate(folder, &*ca_file);
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        let is_bare = |url: &Url| url.query().is_none() && url.fragment().is_none() && !url.authority().contains('@');
        let issuer = Url::parse(&self.issuer).ok().filter(is_bare);
        ensure!(
            issuer.is_some_and(|url| url.scheme() == "https" || is_on_loopback(&url)),
            "`issuer` must be a URL such as \"https://login.example.com\"; http:// is only for loopback"
        );
        for (key, value) in
            [("issuer", &self.issuer), ("audience", &self.audience), ("tenant_claim", &self.tenant_claim)]
        {
            ensure!(!value.is_empty() && value.trim() == value, "`{key}` is empty, or has spaces round it");
        }
        Ok(())
    }
}

/// Whether the URL is plain HTTP that stays on this host.
pub fn is_on_loopback(url: &Url) -> bool {
    let is_local = match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    };
    is_local && url.scheme() == "http"
}

fn default_refresh() -> Timeout {
    Timeout(Duration::from_secs(60))
}
