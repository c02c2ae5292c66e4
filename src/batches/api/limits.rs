//! What a tenant may keep, and for how long.

use shard::api::error::{ApiError, Code};

use super::call::{Failure, invalid};
use crate::batches::store::LockedShelf;

pub const MAX_FILES: usize = 10_000;
/// OpenAI's, in seconds.
const LIFETIMES: std::ops::RangeInclusive<u64> = 3600..=30 * 86_400;

/// The bytes that the tenant may still store, if there are any.
pub fn free_bytes(shelf: &LockedShelf, max_per_tenant: u64) -> Result<u64, Failure> {
    if shelf.file_ids()?.len() >= MAX_FILES {
        let message = format!("This tenant has {MAX_FILES} files, which is the most. Delete some.");
        return Err(ApiError::new(Code::StorageLimitExceeded, message).into());
    }
    match max_per_tenant.saturating_sub(shelf.used_bytes()?) {
        0 => Err(no_room(max_per_tenant)),
        bytes => Ok(bytes),
    }
}

pub fn no_room(max_per_tenant: u64) -> Failure {
    let message = format!("This tenant's files would be over max_per_tenant, {max_per_tenant} bytes. Delete some.");
    ApiError::new(Code::StorageLimitExceeded, message).into()
}

/// Checks the two parts of `expires_after` or `output_expires_after`.
pub fn lifetime(param: &str, anchor: Option<&str>, seconds: Option<u64>) -> Result<u64, Failure> {
    if anchor != Some("created_at") {
        return Err(invalid(&format!("{param}.anchor"), "`created_at`"));
    }
    let expected = format!("from {} to {}", LIFETIMES.start(), LIFETIMES.end());
    seconds.filter(|seconds| LIFETIMES.contains(seconds)).ok_or_else(|| invalid(&format!("{param}.seconds"), &expected))
}
