//! Whose each API key is, and which tenants people can sign in to.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use super::key_trie::KeyTrie;
use super::sign_in::{self, Person};
use super::tenant::{Caller, Tenant};
use crate::api::error::{ApiError, Code, quote};
use crate::reporting::record::RefusedKey;
use crate::wire::digest::{KeyDigest, hex, sha256};

/// Enough of a digest to tell keys apart.
const KEY_ID_BYTES: usize = 6;

pub fn key_id(digest: &KeyDigest) -> String {
    hex(&digest[..KEY_ID_BYTES])
}

#[derive(Clone, Default)]
pub struct Keys {
    callers: KeyTrie<Caller>,
    /// By the digests of their names. A tenant that is shut out has the cause.
    tenants: KeyTrie<Result<Arc<Tenant>, Arc<str>>>,
    /// The tenant of each revoked key, only so that an operator can see who still sends it.
    revoked: KeyTrie<Arc<str>>,
    /// By their ids, the keys that are shut out through no fault of their holders, each with the cause.
    blocked: Arc<BTreeMap<String, String>>,
    /// Stands for everyone where there is no tenant.
    pub anonymous: Option<Caller>,
    /// Whether a tenant must leave room for others.
    pub has_several_tenants: bool,
    /// The gateway's own state is empty, and it has yet to hear from the other gateways.
    pub are_awaited: bool,
}

pub const AWAITED: &str = "this gateway's state is empty, and it cannot get the other gateways' keys from Redis";

impl Keys {
    /// With no `caller`, the key is no longer known.
    pub fn set(&mut self, digest: KeyDigest, caller: Option<Caller>) {
        self.callers.set(digest, caller);
    }

    pub fn get(&self, digest: &KeyDigest) -> Option<&Caller> {
        self.callers.get(digest)
    }

    /// With no `standing`, there is no longer such a tenant.
    pub fn set_tenant(&mut self, name: &str, standing: Option<Result<Arc<Tenant>, Arc<str>>>) {
        self.tenants.set(sha256(name.as_bytes()), standing);
    }

    pub fn note_revoked(&mut self, digest: KeyDigest, tenant: &str) {
        self.revoked.set(digest, Some(tenant.into()));
    }

    /// Of keys that have all been refused, one that is or was a tenant's.
    pub fn recognize(&self, offered: &[Option<KeyDigest>]) -> Option<RefusedKey> {
        offered.iter().flatten().find_map(|digest| {
            let tenant = match self.get(digest) {
                Some(caller) => &caller.tenant.name,
                None => self.revoked.get(digest)?,
            };
            Some(RefusedKey { tenant: Arc::clone(tenant), key_id: key_id(digest).into() })
        })
    }

    /// With no `cause`, the key is no longer blocked.
    pub fn block(&mut self, key_id: &str, cause: Option<String>) {
        if self.blocked.get(key_id) == cause.as_ref() {
            return;
        }
        let blocked = Arc::make_mut(&mut self.blocked);
        match cause {
            Some(cause) => blocked.insert(key_id.to_owned(), cause),
            None => blocked.remove(key_id),
        };
    }

    pub fn why_blocked(&self, key_id: &str) -> Option<&str> {
        self.blocked.get(key_id).map(String::as_str)
    }

    /// Any good key among those `offered` will do.
    pub fn authenticate(&self, offered: &[Option<KeyDigest>]) -> Result<&Caller, ApiError> {
        if let Some(anyone) = &self.anonymous {
            return Ok(anyone);
        }
        let mut flaw = KeyFlaw::Missing;
        for digest in offered.iter().flatten() {
            match self.check(digest) {
                Ok(caller) => return Ok(caller),
                Err(own) => flaw = flaw.max(own),
            }
        }
        Err(flaw.into())
    }

    /// Whether [`Self::authenticate`] would succeed, without the cost of its error.
    pub fn lets_in(&self, offered: &[Option<KeyDigest>]) -> bool {
        self.anonymous.is_some() || offered.iter().flatten().any(|digest| self.check(digest).is_ok())
    }

    /// The tenant is looked up for each request, so that a change to it holds for tokens at once.
    pub fn admit(&self, person: &Person) -> Result<Caller, ApiError> {
        match self.tenants.get(&person.tenant_digest) {
            Some(Ok(tenant)) => Ok(Caller { user: Some(Arc::clone(&person.user)), ..Caller::new(tenant, None) }),
            Some(Err(cause)) => Err(KeyFlaw::Blocked(cause).into()),
            None if self.are_awaited => Err(KeyFlaw::Blocked(AWAITED).into()),
            None => {
                let message = format!("The token names the tenant {}, which does not exist.", quote(&person.tenant));
                Err(sign_in::refusal("unknown_tenant", message))
            }
        }
    }

    fn check(&self, digest: &KeyDigest) -> Result<&Caller, KeyFlaw<'_>> {
        if !self.blocked.is_empty()
            && let Some(cause) = self.why_blocked(&key_id(digest))
        {
            return Err(KeyFlaw::Blocked(cause));
        }
        let Some(caller) = self.get(digest) else {
            if self.revoked.get(digest).is_some() {
                return Err(KeyFlaw::Revoked);
            }
            return Err(if self.are_awaited { KeyFlaw::Blocked(AWAITED) } else { KeyFlaw::Unknown });
        };
        if caller.expires.is_some_and(|time| time <= SystemTime::now()) {
            return Err(KeyFlaw::Expired);
        }
        Ok(caller)
    }
}

/// Why a request is not let in. Of two keys' flaws, the client is told the one that is listed later here.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum KeyFlaw<'a> {
    Missing,
    Unknown,
    Revoked,
    Expired,
    Blocked(&'a str),
}

impl From<KeyFlaw<'_>> for ApiError {
    fn from(flaw: KeyFlaw) -> Self {
        let (check, message) = match flaw {
            KeyFlaw::Missing => ("no_key", "There is no API key. Send it as `Authorization: Bearer KEY`."),
            KeyFlaw::Unknown => ("unknown_key", "The API key is not valid."),
            KeyFlaw::Revoked => ("revoked_key", "The API key is not valid."),
            KeyFlaw::Expired => ("expired_key", "The API key has expired."),
            KeyFlaw::Blocked(cause) => {
                let message = format!("This key cannot be used until the gateway's operator mends a fault: {cause}.");
                return Self::new(Code::KeyBlocked, message);
            }
        };
        Self::new(Code::InvalidApiKey, message).with_check(check).with_header("www-authenticate", "Bearer")
    }
}
