//! The thread that checks tokens. A bad token costs it one signature at most, and costs a shard none.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use arc_swap::ArcSwap;
use crossbeam::channel::Receiver;
use futures_channel::oneshot;
use shard::api::error::{ApiError, Code};
use shard::table::sign_in::{Pass, Person, refusal, unavailable};
use tokio::sync::mpsc;

use super::token::{self, Claims, Rejection};
use super::trust::Trust;
use super::turns::Turns;
use crate::config::SignInConfig;

/// In the inbox, and again in the queue.
pub const MAX_WAITING: usize = 2048;
/// The thread may share a CPU with a shard or with the poller, and they come first.
const NICENESS: i32 = 10;

/// It outlives the checker, which a reload may replace.
static CHECKS: AtomicU64 = AtomicU64::new(0);

/// A token that waited for a fetch counts twice.
pub fn checks_so_far() -> u64 {
    CHECKS.load(Relaxed)
}

/// Whoever waits for a check that is dropped answers 503.
pub struct Check {
    pub token: Box<[u8]>,
    pub client: IpAddr,
    pub asked: Instant,
    pub asker: Asker,
}

pub enum Asker {
    Shard(oneshot::Sender<Result<Pass, ApiError>>),
    /// It gets the subject of an admin's token. An admin needs no tenant.
    AdminPort(oneshot::Sender<Result<String, ApiError>>),
}

impl Asker {
    fn has_left(&self) -> bool {
        match self {
            Self::Shard(reply) => reply.is_canceled(),
            Self::AdminPort(reply) => reply.is_canceled(),
        }
    }
}

pub struct Checker {
    pub config: Arc<SignInConfig>,
    pub trust: Arc<ArcSwap<Trust>>,
    /// Checks that need a fetch. They come back to the inbox after it.
    pub parked: mpsc::Sender<Check>,
}

impl Checker {
    /// Returns once nobody can send to `inbox`.
    pub fn run(&self, inbox: &Receiver<Check>) {
        let _ = rustix::process::nice(NICENESS);
        let mut turns = Turns::new(MAX_WAITING);
        loop {
            if turns.is_empty() {
                let Ok(check) = inbox.recv() else { return };
                turns.push(check.client, check);
            }
            for check in inbox.try_iter().take(MAX_WAITING) {
                turns.push(check.client, check);
            }
            if let Some(check) = turns.pop()
                && !check.asker.has_left()
            {
                self.answer(check);
            }
        }
    }

    fn answer(&self, check: Check) {
        CHECKS.fetch_add(1, Relaxed);
        let trust = self.trust.load();
        let has_fetched_since = trust.tried.is_some_and(|began| began >= check.asked);
        let verdict = match token::verify(&check.token, &self.config, &trust.keys) {
            Ok(claims) => Ok(claims),
            Err(Rejection::Final(error)) => Err(error),
            Err(Rejection::UnknownKey) if has_fetched_since => Err(unknown_key(&trust)),
            Err(Rejection::UnknownKey) => {
                let _ = self.parked.try_send(check);
                return;
            }
        };
        match check.asker {
            Asker::Shard(reply) => drop(reply.send(verdict.and_then(|claims| self.pass(&claims, trust.epoch)))),
            Asker::AdminPort(reply) => drop(reply.send(verdict.and_then(|claims| self.admin(claims)))),
        }
    }

    fn admin(&self, claims: Claims) -> Result<String, ApiError> {
        if !claims.is_admin(&self.config) {
            let message = format!("The token's `{}` has none of the `admin_groups`.", self.config.groups_claim);
            return Err(ApiError::new(Code::PermissionDenied, message));
        }
        Ok(claims.subject)
    }

    fn pass(&self, claims: &Claims, epoch: u64) -> Result<Pass, ApiError> {
        let person = Person::new(&claims.subject, claims.tenant(&self.config.tenant_claim)?);
        Ok(Pass { person: Arc::new(person), expires: claims.expires, epoch })
    }
}

fn unknown_key(trust: &Trust) -> ApiError {
    match trust.failure {
        Some(_) => unavailable("its signing key is not known here, and the provider's keys cannot be fetched"),
        None => refusal("unknown_signing_key", "The token was not signed with any of the provider's present keys."),
    }
}
