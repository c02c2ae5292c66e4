//! What `/status` shows of one engine's KV events.

use serde::Serialize;

#[derive(Debug, Default, Serialize)]
pub struct Subscription {
    pub state: SubscriptionState,
    /// Of the newest batch applied.
    pub sequence: Option<u64>,
    pub replays: u64,
    /// Gaps that no replay filled, and batches that could not be read.
    pub losses: u64,
    /// The latest since the connection was made, or why there is none.
    pub problem: Option<String>,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SubscriptionState {
    /// By the configuration, or while the replica is down.
    #[default]
    Off,
    Unpublished,
    Connecting,
    Subscribed,
}
