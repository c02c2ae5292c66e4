//! `[admins.NAME]`: who may use the admin port, and for what.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use shard::wire::digest::sha256;

use super::Config;
use super::digest::{Digest, digests};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AdminConfig {
    #[serde(deserialize_with = "digests")]
    pub key_sha256: Vec<Digest>,
    #[serde(default)]
    pub role: Role,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Reads everything.
    #[default]
    Viewer,
    /// Also changes keys and tenants, and gives orders.
    Admin,
}

impl Config {
    /// Without any, the admin port is open to whoever reaches it.
    pub fn has_admins(&self) -> bool {
        let has_admin_groups = self.sign_in.as_ref().is_some_and(|sign_in| !sign_in.admin_groups.is_empty());
        self.server.admin_token.is_some() || !self.admins.is_empty() || has_admin_groups
    }

    pub(super) fn check_admins(&self) -> Result<()> {
        let address = self.server.admin.0;
        ensure!(
            address.ip().is_loopback() || self.has_admins(),
            "the admin port {address} is not on loopback, so it needs [admins.NAME], or `admin_token_env` or \
             `admin_token_file` in [server]"
        );
        // A key with two holders would have an unclear role, and no one name in the audit.
        let mut holders = BTreeMap::new();
        if let Some(token) = &self.server.admin_token {
            holders.insert(sha256(token.expose().as_bytes()), "the admin token is".to_owned());
        }
        for (name, tenant) in &self.tenants {
            for Digest(digest) in &tenant.key_sha256 {
                holders.insert(*digest, format!("[tenants.{name}] has"));
            }
        }
        for (name, admin) in &self.admins {
            let holder = format!("[admins.{name}] has");
            for Digest(digest) in &admin.key_sha256 {
                ensure!(*digest != sha256(b""), "{holder} the digest of an empty key");
                if let Some(other) = holders.insert(*digest, holder.clone())
                    && other != holder
                {
                    bail!("{holder} a key that {other} too");
                }
            }
        }
        Ok(())
    }
}
