//! A call to `/v1/files` or `/v1/batches`, once its key has been checked, and the answers to it.

use std::sync::Arc;

use bytes::Bytes;
use futures_channel::{mpsc, oneshot};

use super::pipe::{PipeReader, PipeWriter};
use crate::api::error::ApiError;
use crate::table::tenant::Tenant;
use crate::wire::digest::KeyDigest;
use crate::wire::http::request::Method;

/// A connection has one inquiry at a time, which bounds the channel.
pub type Desk = mpsc::UnboundedSender<(Inquiry, oneshot::Sender<Response>)>;

pub struct Inquiry {
    pub tenant: Arc<Tenant>,
    /// The key that let the caller in. The anonymous tenant may have none.
    pub key: Option<KeyDigest>,
    /// Set in its place if the caller has signed in.
    pub user: Option<Arc<str>>,
    pub method: Method,
    pub path: String,
    pub query: String,
    pub multipart_type: Vec<u8>,
    /// The body's length, if the head gives it.
    pub length: Option<u64>,
}

pub enum Response {
    /// The body is read only now, so that a call can be refused from its head. Another response follows.
    SendBody(PipeWriter, oneshot::Receiver<Response>),
    Json(Bytes),
    File {
        length: u64,
        content: PipeReader,
    },
    Error(ApiError),
}
