//! Answers the calls to `/v1/files` and `/v1/batches` that the shards pass on.

mod batches;
mod call;
mod creation;
mod files;
mod limits;
mod listing;
mod upload;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_channel::{mpsc, oneshot};
use futures_util::StreamExt;
use shard::api::error::{ApiError, Code};
use shard::api::route::unknown_route;
use shard::batches::desk::{Inquiry, Response};
use shard::wire::http::request::Method;
use tokio::sync::Semaphore;

use self::call::{Call, Failure};
use super::context::Context;
use super::store::Store;

/// An upload or a download holds about a megabyte. A tenant's further calls wait for their turn.
const MAX_CALLS_PER_TENANT: usize = 8;
const MAX_TURN_WAIT: Duration = Duration::from_secs(60);

pub async fn serve(
    context: &Arc<Context>,
    mut inquiries: mpsc::UnboundedReceiver<(Inquiry, oneshot::Sender<Response>)>,
) {
    let mut turns: HashMap<String, Arc<Semaphore>> = HashMap::new();
    while let Some((inquiry, responder)) = inquiries.next().await {
        turns.retain(|_, turns| Arc::strong_count(turns) > 1);
        let shelf = context.store.shelf(&Store::shelf_name(&inquiry.tenant));
        let own = turns.entry(shelf.name.clone()).or_insert_with(|| Arc::new(Semaphore::new(MAX_CALLS_PER_TENANT)));
        tokio::spawn(answer(Call::new(Arc::clone(context), shelf, inquiry, responder), Arc::clone(own)));
    }
}

async fn answer(mut call: Call, turns: Arc<Semaphore>) {
    let turn = tokio::select! {
        biased;
        () = call.abandoned() => return,
        turn = tokio::time::timeout(MAX_TURN_WAIT, turns.acquire()) => turn,
    };
    let outcome = match &turn {
        Ok(_) => route(&mut call).await,
        Err(_) => {
            let message = format!("This tenant has {MAX_CALLS_PER_TENANT} other calls to its files under way.");
            Err(ApiError::new(Code::TooManyInFlight, message).into())
        }
    };
    match outcome {
        Ok(()) | Err(Failure::Left) => {}
        Err(Failure::Refused(error)) => call.respond(Response::Error(error)),
        Err(Failure::Disk(error)) => {
            call.context.board.report(format!("cannot use the folder of batches: {error}"));
            let message = format!("The folder of batches cannot be used: {}.", error.kind());
            call.respond(Response::Error(ApiError::new(Code::BatchesUnavailable, message)));
        }
    }
}

async fn route(call: &mut Call) -> Result<(), Failure> {
    use Method::{Delete, Get, Head, Post};

    let path = call.inquiry.path.clone();
    let parts: Vec<_> = path.split('/').skip(2).collect();
    let answer = match (&parts[..], call.inquiry.method) {
        (["files"], Post) => upload::upload(call).await,
        (["files"], Get | Head) => files::list(call).await,
        (["files", id], Get | Head) => files::read(call, id).await,
        (["files", id], Delete) => files::delete(call, id).await,
        (["files", id, "content"], Get | Head) => return files::download(call, id).await,
        (["batches"], Post) => creation::create(call).await,
        (["batches"], Get | Head) => batches::list(call).await,
        (["batches", id], Get | Head) => batches::read(call, id).await,
        (["batches", id, "cancel"], Post) => batches::cancel(call, id).await,
        (["files" | "batches"], _) => Err(takes_only("GET, HEAD, POST")),
        (["files", _], _) => Err(takes_only("GET, HEAD, DELETE")),
        (["files", _, "content"] | ["batches", _], _) => Err(takes_only("GET, HEAD")),
        (["batches", _, "cancel"], _) => Err(takes_only("POST")),
        _ => Err(unknown_route(&path).into()),
    };
    call.respond(Response::Json(answer?.to_string().into()));
    Ok(())
}

fn takes_only(allowed: &str) -> Failure {
    ApiError::new(Code::MethodNotAllowed, format!("This route takes {allowed}.")).with_header("allow", allowed).into()
}
