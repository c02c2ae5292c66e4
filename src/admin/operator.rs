//! Whose a token of the admin port is.

use std::net::IpAddr;

use shard::api::error::{ApiError, Code};
use shard::wire::digest::sha256;
use shard::wire::token::is_jwt;

use crate::config::{Config, Digest, Role};
use crate::table::Running;

/// Someone who has been let in to the admin port.
#[derive(Clone)]
pub struct Operator {
    /// For the audit. It starts with its kind, as in `admin:alice`, so that one kind cannot pass for another.
    pub name: String,
    pub role: Role,
}

impl Operator {
    /// Whoever reaches a port that has no admins.
    pub fn anyone() -> Self {
        Self { name: "anyone".to_owned(), role: Role::Admin }
    }

    pub async fn find(token: Option<&[u8]>, peer: IpAddr, running: &Running) -> Result<Self, ApiError> {
        let unknown = || ApiError::new(Code::InvalidApiKey, "this needs the admin token, or an admin's key");
        let token = token.ok_or_else(unknown)?;
        if let Some(operator) = Self::with_key(token, &running.config()) {
            return Ok(operator);
        }
        let sign_in = running.sign_in().filter(|_| is_jwt(token)).ok_or_else(unknown)?;
        let subject = sign_in.find_admin(token, peer).await?;
        Ok(Self { name: format!("user:{subject}"), role: Role::Admin })
    }

    /// Comparing digests keeps the time taken from telling how much of a guess was right.
    fn with_key(token: &[u8], config: &Config) -> Option<Self> {
        let digest = Digest(sha256(token));
        if let Some(shared) = &config.server.admin_token
            && sha256(shared.expose().as_bytes()) == digest.0
        {
            return Some(Self { name: "admin_token".to_owned(), role: Role::Admin });
        }
        let (name, admin) = config.admins.iter().find(|(_, admin)| admin.key_sha256.contains(&digest))?;
        Some(Self { name: format!("admin:{name}"), role: admin.role })
    }
}
