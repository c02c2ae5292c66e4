//! A managing key's question about its tenant's past usage, on its way to the poller.

use std::sync::Arc;

use bytes::Bytes;
use futures_channel::{mpsc, oneshot};

use super::error::ApiError;

/// A connection has one call at a time, which bounds the channel.
pub type HistoryDesk = mpsc::UnboundedSender<HistoryCall>;

pub struct HistoryCall {
    pub tenant: Arc<str>,
    pub query: String,
    /// For the JSON of the answer.
    pub reply: oneshot::Sender<Result<Bytes, ApiError>>,
}
