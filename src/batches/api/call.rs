//! One call of a tenant's, and the ways in which it can fail.

use std::io;
use std::sync::Arc;

use futures_channel::oneshot;
use shard::api::error::{ApiError, Code};
use shard::batches::desk::{Inquiry, Response};
use shard::batches::pipe::{self, Broken, PipeReader};

use crate::batches::context::{Context, on_disk};
use crate::batches::store::Shelf;

pub struct Call {
    pub context: Arc<Context>,
    /// The caller's own.
    pub shelf: Shelf,
    pub inquiry: Inquiry,
    responder: Option<oneshot::Sender<Response>>,
}

pub enum Failure {
    Refused(ApiError),
    Disk(io::Error),
    /// The shard has dealt with the client already.
    Left,
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        Self::Refused(error)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Disk(error)
    }
}

impl From<Broken> for Failure {
    fn from(Broken: Broken) -> Self {
        Self::Left
    }
}

pub fn invalid(param: &str, expected: &str) -> Failure {
    ApiError::new(Code::InvalidField, format!("`{param}` must be {expected}.")).with_param(param).into()
}

impl Call {
    pub fn new(context: Arc<Context>, shelf: Shelf, inquiry: Inquiry, responder: oneshot::Sender<Response>) -> Self {
        Self { context, shelf, inquiry, responder: Some(responder) }
    }

    pub fn respond(&mut self, response: Response) {
        if let Some(responder) = self.responder.take() {
            let _ = responder.send(response);
        }
    }

    /// Ends when the client has left.
    pub async fn abandoned(&mut self) {
        if let Some(responder) = &mut self.responder {
            responder.cancellation().await;
        }
    }

    /// Has the shard start to read the body.
    pub fn body(&mut self) -> PipeReader {
        let (writer, reader) = pipe::pipe();
        let (responder, next) = oneshot::channel();
        self.respond(Response::SendBody(writer, next));
        self.responder = Some(responder);
        reader
    }

    pub async fn on_shelf<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Shelf) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let shelf = self.shelf.clone();
        on_disk(move || work(&shelf)).await
    }
}
