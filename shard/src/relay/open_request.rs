//! What follows a request from its first byte to its end.

use super::account::Account;
use super::latency::LatencyTracker;
use crate::clock;

/// However the request ends, a panic included, dropping this gives it its last results against its targets.
/// The account then closes itself.
pub struct OpenRequest {
    pub account: Account,
    pub(super) latency: LatencyTracker,
}

impl OpenRequest {
    pub fn new(account: Account) -> Self {
        Self { account, latency: LatencyTracker::default() }
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.latency.handle_end(&self.account, clock::now());
    }
}
