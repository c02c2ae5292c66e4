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
    /// Their members are admins on the admin port.
    #[serde(default)]
    pub admin_groups: Vec<String>,
    #[serde(default = "default_groups_claim")]
    pub groups_claim: String,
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
        let names = [
            ("issuer", &self.issuer),
            ("audience", &self.audience),
            ("tenant_claim", &self.tenant_claim),
            ("groups_claim", &self.groups_claim),
        ];
        let groups = self.admin_groups.iter().map(|group| ("admin_groups", group));
        for (key, value) in names.into_iter().chain(groups) {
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

fn default_groups_claim() -> String {
    "groups".to_owned()
}

fn default_refresh() -> Timeout {
    Timeout(Duration::from_secs(60))
}
