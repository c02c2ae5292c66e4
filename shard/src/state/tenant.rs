//! Who is calling, and what they may use.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::SystemTime;

use ahash::AHashMap;
use scheduler::request::{TenantId, Tier};

use super::allowance::{Allowance, LIMITS};
use super::money::Money;
use crate::api::error::{ApiError, Code};
use crate::api::event::Usage;
use crate::budget::Budget;
use crate::wire::digest::{KeyDigest, hex, sha256};

/// The configured prices.
pub trait Tariff: Send + Sync {
    /// What has no price costs nothing.
    fn price(&self, tenant: &str, pool: &str, adapter: Option<&str>, usage: Usage, time: SystemTime) -> Money;
}

pub struct Tenant {
    pub name: Arc<str>,
    pub id: TenantId,
    pub tier: Option<Tier>,
    pub tier_name: Option<Arc<str>>,
    /// Its tier's: the engine is asked to send a stream's tokens in groups of this many.
    pub tokens_per_event: Option<u32>,
    /// Every pool, if absent.
    pub pools: Option<BTreeSet<String>>,
    /// Sixty-four hexadecimal digits that follow from its name, and so are the same on every gateway.
    pub salt: String,
    /// Whether it shares cached prefixes with the other tenants that do.
    pub shares_cache: bool,
    /// Whether there are other tenants, for whom this one must leave room.
    pub has_neighbours: bool,
    pub allowance: Allowance,
    pub tariff: Option<Arc<dyn Tariff>>,
    pub state: Arc<TenantState>,
}

/// What outlives a reload.
#[derive(Default)]
pub struct TenantState {
    pub buffered: Budget,
    /// By [`Outcome`](crate::state::record::Outcome).
    pub requests: [AtomicU64; 4],
    /// What requests took from the quota, at their pools' weights.
    pub charged_tokens: AtomicU64,
    /// In the order of [`LIMITS`].
    pub refusals: [AtomicU64; LIMITS.len()],
}

impl Tenant {
    /// The `cache_salt` to send in place of the client's. That one still divides the cache, but never reaches a
    /// replica as it is, so nobody can name another tenant's salt.
    pub fn cache_salt(&self, chosen: Option<&str>) -> Option<String> {
        match (self.shares_cache, chosen) {
            (false, None) => Some(self.salt.clone()),
            (false, Some(chosen)) => Some(self.private_id(chosen.as_bytes())),
            (true, None) => None,
            (true, Some(chosen)) => Some(hex(&sha256(format!("shared:{chosen}").as_bytes()))),
        }
    }

    /// What a replica gets in place of an id that a client chose.
    pub fn private_id(&self, chosen: &[u8]) -> String {
        hex(&sha256(&[self.salt.as_bytes(), chosen].concat()))
    }
}

#[derive(Clone)]
pub struct Caller {
    pub tenant: Arc<Tenant>,
    /// The start of the key's digest, which tells a tenant's keys apart in its records.
    pub key_id: Option<Arc<str>>,
    pub expires: Option<SystemTime>,
    /// Limits of the key's own, which hold beside its tenant's.
    pub allowance: Option<Arc<Allowance>>,
}

impl Caller {
    pub fn new(tenant: &Arc<Tenant>, key_id: Option<Arc<str>>) -> Self {
        Self { tenant: Arc::clone(tenant), key_id, expires: None, allowance: None }
    }

    pub fn allowances(&self) -> impl Iterator<Item = &Allowance> {
        self.allowance.as_deref().into_iter().chain([&self.tenant.allowance])
    }
}

#[derive(Clone)]
pub struct Keys {
    /// By the digest's first byte, so that a change of one key copies few others.
    callers: [Arc<AHashMap<KeyDigest, Caller>>; 256],
    /// Stands for everyone where there is no tenant.
    pub anonymous: Option<Caller>,
}

impl Default for Keys {
    fn default() -> Self {
        Self { callers: std::array::from_fn(|_| Arc::default()), anonymous: None }
    }
}

impl Keys {
    pub fn set(&mut self, digest: KeyDigest, caller: Option<Caller>) {
        let callers = Arc::make_mut(&mut self.callers[usize::from(digest[0])]);
        match caller {
            Some(caller) => callers.insert(digest, caller),
            None => callers.remove(&digest),
        };
    }

    pub fn get(&self, digest: &KeyDigest) -> Option<&Caller> {
        self.callers[usize::from(digest[0])].get(digest)
    }

    /// Any good key among those `offered` will do.
    pub fn authenticate(&self, offered: &[Option<KeyDigest>]) -> Result<&Caller, ApiError> {
        let known = || offered.iter().flatten().filter_map(|key| self.get(key));
        let is_current = |caller: &&Caller| caller.expires.is_none_or(|time| SystemTime::now() < time);
        self.anonymous.as_ref().or_else(|| known().find(is_current)).ok_or_else(|| {
            let (check, message) = match (known().next(), offered.iter().flatten().next()) {
                (Some(_), _) => ("expired_key", "The API key has expired."),
                (_, Some(_)) => ("unknown_key", "The API key is not valid."),
                _ => ("no_key", "There is no API key. Send it as `Authorization: Bearer KEY`."),
            };
            ApiError::new(Code::InvalidApiKey, message).with_check(check).with_header("www-authenticate", "Bearer")
        })
    }
}
