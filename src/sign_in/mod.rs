//! Company sign-in: tokens from an OpenID Connect provider, in place of keys.
//!
//! The poller fetches the provider's keys, and one thread checks tokens against them. Shards remember its verdicts.

mod checker;
mod crypto;
mod follower;
mod kept;
mod keys;
mod provider;
mod token;
mod trust;
mod turns;

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use arc_swap::ArcSwap;
use crossbeam::channel::Sender;
use futures_channel::oneshot;
use shard::api::error::ApiError;
use shard::table::sign_in::{MAX_CHECK_WAIT, Pass, TokenChecker, unchecked};

pub use self::checker::checks_so_far;
use self::checker::{Asker, Check, Checker, MAX_WAITING};
use self::follower::Follower;
pub use self::kept::KeptKeys;
pub use self::keys::SigningKeys;
pub use self::provider::Provider;
use self::token::MAX_TOKEN_BYTES;
use self::trust::Trust;
use crate::config::SignInConfig;
use crate::process::{self, Task};

/// Tokens that wait for a fetch. Each holds a connection meanwhile.
const MAX_PARKED: usize = 512;

/// Its thread and its task end when it is dropped.
pub struct SignIn {
    pub config: Arc<SignInConfig>,
    trust: Arc<ArcSwap<Trust>>,
    inbox: Sender<Check>,
    _following: Task,
}

impl SignIn {
    /// Until the provider answers, the keys are those `inherited` in a reload or an upgrade, or else those in `state`.
    pub fn start(config: &SignInConfig, state: Option<&Path>, inherited: Option<KeptKeys>) -> Result<Self> {
        let provider = Provider::new(config)?;
        crypto::install();
        let config = Arc::new(config.clone());
        let saved = state.and_then(read_kept);
        let known = inherited.iter().chain(&saved).find(|kept| kept.issuer == config.issuer);
        let trust = Trust::new(known.map(|kept| kept.keys.clone()).unwrap_or_default());
        let trust = Arc::new(ArcSwap::from_pointee(trust));

        let (inbox, checks) = crossbeam::channel::bounded(MAX_WAITING);
        let (parking, parked) = tokio::sync::mpsc::channel(MAX_PARKED);
        let checker = Checker { config: Arc::clone(&config), trust: Arc::clone(&trust), parked: parking };
        process::spawn_vital("sign-in".to_owned(), move || checker.run(&checks))?;
        let follower = Follower {
            config: Arc::clone(&config),
            provider,
            trust: Arc::clone(&trust),
            parked,
            inbox: inbox.clone(),
            state: state.map(Path::to_owned),
            saved,
        };
        Ok(Self { config, trust, inbox, _following: Task::spawn(follower.run()) })
    }

    pub fn kept_keys(&self) -> KeptKeys {
        KeptKeys::new(&self.config.issuer, self.trust.load().jwks.clone())
    }

    pub fn problem(&self) -> Option<String> {
        self.trust.load().problem()
    }

    /// The token's subject, if that is in one of the `admin_groups`.
    pub async fn find_admin(&self, token: &[u8], client: IpAddr) -> Result<String, ApiError> {
        let (reply, verdict) = oneshot::channel();
        self.submit(token.into(), client, Asker::AdminPort(reply));
        match tokio::time::timeout(MAX_CHECK_WAIT, verdict).await {
            Ok(Ok(verdict)) => verdict,
            _ => Err(unchecked()),
        }
    }

    fn submit(&self, mut token: Vec<u8>, client: IpAddr, asker: Asker) {
        // That is enough for the checker to refuse a longer one, and bounds what waits.
        token.truncate(MAX_TOKEN_BYTES + 1);
        let _ = self.inbox.try_send(Check { token: token.into(), client, asked: Instant::now(), asker });
    }
}

impl TokenChecker for SignIn {
    fn epoch(&self) -> u64 {
        self.trust.load().epoch
    }

    fn check(&self, token: Box<[u8]>, client: IpAddr) -> oneshot::Receiver<Result<Pass, ApiError>> {
        let (reply, verdict) = oneshot::channel();
        self.submit(token.into(), client, Asker::Shard(reply));
        verdict
    }
}

/// The file is only a copy, so no fault in it stops a start.
fn read_kept(state: &Path) -> Option<KeptKeys> {
    match KeptKeys::read(state) {
        Ok(kept) => kept,
        Err(error) => {
            tracing::warn!("sign-in passes over {}: {error:#}", kept::file_in(state).display());
            None
        }
    }
}
