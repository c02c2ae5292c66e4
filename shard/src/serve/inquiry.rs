//! Hands a call to `/v1/files` or `/v1/batches` to the thread that keeps them, and moves its bodies.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_channel::oneshot;

use super::exchange::Exchange;
use crate::api::error::{ApiError, Code};
use crate::batches::desk::{Desk, Inquiry, Response};
use crate::batches::pipe::{PipeReader, PipeWriter};
use crate::io::socket::Pieces;
use crate::relay::{Left, Stop};
use crate::table::tenant::Caller;
use crate::wire::http::body::BodyDecoder;
use crate::wire::http::request::{Method, RequestHead};

/// For each step of the other thread's. Only a stalled disk can reach this.
const MAX_DESK_WAIT: Duration = Duration::from_secs(120);
/// A file of 200 MiB takes this long at half a megabit a second.
const MAX_UPLOAD_TIME: Duration = Duration::from_secs(3600);

/// Sends the whole reply, unless that is an error.
pub async fn serve(
    exchange: &mut Exchange<'_, '_>,
    desk: &Desk,
    head: &RequestHead,
    caller: &Caller,
) -> Result<(), Stop> {
    if head.coding.is_some() {
        return Err(ApiError::new(Code::UnsupportedContentEncoding, "This route takes no Content-Encoding.").into());
    }
    if head.method == Method::Post && !head.path.ends_with("/cancel") {
        caller.tenant.check_not_paused()?;
    }
    let keys = exchange.connection.shard.gateway.keys.load_full();
    let inquiry = Inquiry {
        tenant: Arc::clone(&caller.tenant),
        key: head.keys.into_iter().flatten().find(|key| keys.authenticate(&[Some(*key)]).is_ok()),
        user: caller.user.clone(),
        method: head.method,
        path: head.path.clone(),
        query: head.query.clone(),
        multipart_type: head.multipart_type.clone(),
        length: head.framing.length(),
    };
    drop(keys);
    let (sender, receiver) = oneshot::channel();
    desk.unbounded_send((inquiry, sender)).map_err(|_| unanswered())?;

    let mut response = await_response(exchange, receiver).await?;
    if !matches!(response, Response::SendBody(..)) {
        exchange.pass_over_body(head);
    }
    loop {
        match response {
            Response::SendBody(body, next) => {
                upload(exchange, head, body).await?;
                response = await_response(exchange, next).await?;
            }
            Response::Json(body) => return Ok(exchange.reply(200, &[], body).await?),
            Response::File { length, content } => return Ok(download(exchange, head, length, content).await?),
            Response::Error(error) => return Err(error.into()),
        }
    }
}

async fn await_response(
    exchange: &mut Exchange<'_, '_>,
    response: oneshot::Receiver<Response>,
) -> Result<Response, Stop> {
    match exchange.connection.attend_unread(Instant::now() + MAX_DESK_WAIT, response).await? {
        Some(Ok(response)) => Ok(response),
        _ => Err(unanswered().into()),
    }
}

/// Stops early if the other thread has seen enough to refuse.
async fn upload(exchange: &mut Exchange<'_, '_>, head: &RequestHead, mut body: PipeWriter) -> Result<(), Stop> {
    exchange.invite_body(head).await?;
    let mut decoder = BodyDecoder::new(head.framing);
    let deadline = Instant::now() + MAX_UPLOAD_TIME;
    while let Some(piece) = exchange.read_piece(&mut decoder).await? {
        if Instant::now() > deadline {
            return Err(ApiError::new(Code::RequestTimeout, "The body did not arrive within an hour.").into());
        }
        let written = exchange.connection.attend_unread(Instant::now() + MAX_DESK_WAIT, body.write(piece)).await?;
        if written.ok_or_else(unanswered)?.is_err() {
            return Ok(());
        }
    }
    body.end();
    Ok(())
}

/// Once the head has gone, a failure can only close the connection short of the length.
async fn download(
    exchange: &mut Exchange<'_, '_>,
    head: &RequestHead,
    length: u64,
    mut content: PipeReader,
) -> Result<(), Left> {
    exchange.begin_file(length).await?;
    if head.method == Method::Head {
        return Ok(());
    }
    let mut unsent = length;
    while unsent > 0 {
        let read = exchange.connection.attend(Instant::now() + MAX_DESK_WAIT, content.read()).await;
        let Ok(Some(Ok(Some(piece)))) = read else { return Err(Left) };
        unsent = unsent.checked_sub(piece.len() as u64).ok_or(Left)?;
        exchange.connection.send(Pieces::from([piece])).await?;
    }
    Ok(())
}

fn unanswered() -> ApiError {
    ApiError::new(Code::BatchesUnavailable, "The folder of batches does not answer.")
}
