//! People who sign in with a token from the company's provider. Another thread checks a token, and gives a [`Pass`]
//! that the shard remembers.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_channel::oneshot;

use crate::api::error::{ApiError, Code};
use crate::wire::digest::{KeyDigest, sha256};

/// For each shard, at about 300 bytes each. A token that is forgotten is only checked again.
const MAX_PASSES: usize = 16_384;
/// An unknown signing key may wait for one fetch to end and for the whole of the next.
pub const MAX_CHECK_WAIT: Duration = Duration::from_secs(20);

pub trait TokenChecker: Send + Sync {
    /// This changes when a signing key is withdrawn or the settings change, which voids every earlier pass.
    fn epoch(&self) -> u64;

    /// Never waits. `client` decides whose turn the check takes, and dropping the receiver calls it off.
    fn check(&self, token: Box<[u8]>, client: IpAddr) -> oneshot::Receiver<Result<Pass, ApiError>>;
}

/// What a good token says.
pub struct Pass {
    pub person: Arc<Person>,
    pub expires: SystemTime,
    pub epoch: u64,
}

pub struct Person {
    /// The token's subject.
    pub user: Arc<str>,
    pub tenant: Box<str>,
    pub(super) tenant_digest: KeyDigest,
}

impl Person {
    pub fn new(user: &str, tenant: &str) -> Self {
        Self { user: user.into(), tenant: tenant.into(), tenant_digest: sha256(tenant.as_bytes()) }
    }
}

/// One shard's passes, by their tokens' digests.
#[derive(Default)]
pub struct Passes(BTreeMap<KeyDigest, Pass>);

impl Passes {
    /// `None` if the token must be checked.
    pub fn recall(&self, digest: &KeyDigest, epoch: u64, now: SystemTime) -> Option<Result<Arc<Person>, ApiError>> {
        let pass = self.0.get(digest).filter(|pass| pass.epoch == epoch)?;
        Some(if now < pass.expires { Ok(Arc::clone(&pass.person)) } else { Err(expired()) })
    }

    pub fn remember(&mut self, digest: KeyDigest, pass: Pass) {
        if self.0.len() >= MAX_PASSES {
            // Digests are uniform, so the next one is as good as a random choice.
            let next = self.0.range(digest..).next().or(self.0.first_key_value());
            if let Some((&next, _)) = next {
                self.0.remove(&next);
            }
        }
        self.0.insert(digest, pass);
    }
}

/// `check` is for the record and the log.
pub fn refusal(check: &'static str, message: impl Into<String>) -> ApiError {
    let error = ApiError::new(Code::InvalidApiKey, message).with_check(check);
    error.with_header("www-authenticate", r#"Bearer error="invalid_token""#)
}

pub fn expired() -> ApiError {
    refusal("expired_token", "The token has expired.")
}

pub fn unavailable(cause: &str) -> ApiError {
    let message = format!("The token cannot be checked right now: {cause}.");
    ApiError::new(Code::SignInUnavailable, message).with_retry_after(Duration::from_secs(3))
}

/// For a check that was dropped, or took too long.
pub fn unchecked() -> ApiError {
    unavailable("too many are waiting")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pass() -> Pass {
        let expires = SystemTime::UNIX_EPOCH + Duration::from_secs(10);
        Pass { person: Arc::new(Person::new("ada", "acme")), expires, epoch: 1 }
    }

    #[test]
    fn a_pass_holds_until_its_token_expires_or_its_epoch_ends() {
        let mut passes = Passes::default();
        passes.remember([7; 32], pass());
        let recall =
            |epoch, second| passes.recall(&[7; 32], epoch, SystemTime::UNIX_EPOCH + Duration::from_secs(second));
        assert_eq!(&*recall(1, 9).unwrap().unwrap().user, "ada");
        assert_eq!(recall(1, 10).unwrap().err().unwrap().check, Some("expired_token"));
        assert!(recall(2, 9).is_none());
    }

    #[test]
    fn a_full_shard_forgets_one_pass_for_each_new_one() {
        let mut passes = Passes::default();
        for number in 0..MAX_PASSES + 100 {
            let digest = sha256(&number.to_le_bytes());
            passes.remember(digest, pass());
            assert!(passes.0.contains_key(&digest));
        }
        assert_eq!(passes.0.len(), MAX_PASSES);
    }
}
