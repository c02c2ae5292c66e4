//! A managing key's call to `/v1/keys`, on its way to the poller, which alone changes keys.

use std::net::IpAddr;
use std::sync::Arc;

use bytes::Bytes;
use futures_channel::{mpsc, oneshot};

use super::error::ApiError;

/// A connection has one call at a time, which bounds the channel.
pub type KeysDesk = mpsc::UnboundedSender<KeysCall>;

pub struct KeysCall {
    pub tenant: Arc<str>,
    /// The managing key's.
    pub key_id: Arc<str>,
    pub address: Option<IpAddr>,
    pub action: KeysAction,
    /// For the JSON of the answer.
    pub reply: oneshot::Sender<Result<Bytes, ApiError>>,
}

pub enum KeysAction {
    List,
    /// With the request's body.
    Make(Vec<u8>),
    /// With what the path names.
    Revoke(String),
}
