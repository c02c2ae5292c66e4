//! Who is calling, and what they may use.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::SystemTime;

use arc_swap::ArcSwapOption;
use scheduler::request::{TenantId, Tier};

use super::last_use::LastUse;
use super::tier::NamedTier;
use crate::api::error::{ApiError, Code};
use crate::api::event::Usage;
use crate::buffers::BufferedBytes;
use crate::limits::allowance::{Allowance, LIMITS};
use crate::limits::money::Money;
use crate::wire::digest::{hex, sha256};

/// What a price is looked up by.
#[derive(Clone, Copy)]
pub struct Purchase<'a> {
    pub tenant: &'a str,
    pub tier: Option<&'a str>,
    pub pool: Option<&'a str>,
    pub adapter: Option<&'a str>,
}

/// The configured prices.
pub trait Tariff: Send + Sync {
    /// `None` if there is no price at all. A part that a price leaves out costs nothing.
    fn price(&self, purchase: Purchase, usage: Usage, time: SystemTime) -> Option<Money>;
}

pub struct Tenant {
    pub name: Arc<str>,
    pub id: TenantId,
    pub tier: Option<Arc<NamedTier>>,
    /// The tier that any of its requests may ask for.
    pub flex: Arc<NamedTier>,
    /// Every pool, if absent.
    pub pools: Option<BTreeSet<String>>,
    /// Sixty-four hexadecimal digits that follow from the name, and so are the same on every gateway.
    pub salt: String,
    /// Whether the tenant shares cached prefixes with the other tenants that do.
    pub shares_cache: bool,
    /// The anonymous tenant stands for everyone, on a gateway that has no tenants.
    pub is_anonymous: bool,
    pub is_paused: bool,
    pub allowance: Allowance,
    pub tariff: Option<Arc<dyn Tariff>>,
    pub state: Arc<TenantState>,
}

/// What outlives a reload.
#[derive(Default)]
pub struct TenantState {
    pub buffered: BufferedBytes,
    /// By [`Outcome`](crate::reporting::record::Outcome).
    pub requests: [AtomicU64; 4],
    /// What requests took from the quota, at their pools' weights.
    pub charged_tokens: AtomicU64,
    /// In the order of [`LIMITS`].
    pub refusals: [AtomicU64; LIMITS.len()],
    /// A request that is refused from its head names no pool, and counts against this one.
    pub last_pool: ArcSwapOption<Arc<str>>,
}

impl TenantState {
    pub fn note_pool(&self, name: &Arc<str>) {
        if self.last_pool.load().as_deref() != Some(name) {
            self.last_pool.store(Some(Arc::new(Arc::clone(name))));
        }
    }
}

impl Tenant {
    pub fn check_not_paused(&self) -> Result<(), ApiError> {
        if self.is_paused {
            return Err(ApiError::new(Code::TenantPaused, "The gateway's operator has paused this tenant."));
        }
        Ok(())
    }

    /// The `cache_salt` to send in place of the client's. The client's salt still divides the cache, but never reaches a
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
    /// Set if the caller has signed in, and so has no key.
    pub user: Option<Arc<str>>,
    pub expires: Option<SystemTime>,
    /// Its tenant's, unless the key or the request has a lower one.
    pub tier: Option<Arc<NamedTier>>,
    /// Limits of the key's own, which hold beside its tenant's.
    pub allowance: Option<Arc<Allowance>>,
    /// Those of the managing key that made this one, which all of its keys share with it.
    pub parent_allowance: Option<Arc<Allowance>>,
    /// Absent on a gateway that keeps no state.
    pub last_use: Option<Arc<LastUse>>,
    /// Whether the caller may manage its tenant's keys, and see what all of them have used.
    pub manages: bool,
}

impl Caller {
    pub fn new(tenant: &Arc<Tenant>, key_id: Option<Arc<str>>) -> Self {
        Self {
            tenant: Arc::clone(tenant),
            key_id,
            user: None,
            expires: None,
            tier: tenant.tier.clone(),
            allowance: None,
            parent_allowance: None,
            last_use: None,
            manages: false,
        }
    }

    pub fn check_manages(&self) -> Result<(), ApiError> {
        if self.manages {
            return Ok(());
        }
        Err(ApiError::new(Code::PermissionDenied, "This needs a key that has `manage = true`."))
    }

    pub fn lower_to_flex(&mut self) {
        self.tier = Some(Arc::clone(&self.tenant.flex));
    }

    pub fn tier_rules(&self) -> Option<Tier> {
        self.tier.as_ref().map(|tier| tier.rules)
    }

    pub fn tier_name(&self) -> Option<Arc<str>> {
        self.tier.as_ref().map(|tier| Arc::clone(&tier.name))
    }

    pub fn allowances(&self) -> impl Iterator<Item = &Allowance> {
        [self.allowance.as_deref(), self.parent_allowance.as_deref(), Some(&self.tenant.allowance)]
            .into_iter()
            .flatten()
    }
}
