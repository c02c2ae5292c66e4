//! What a [`Sickness`] does to a replica's replies.

use bytes::Bytes;
use hyper::StatusCode;
use memchr::memmem;

use super::content::Content;
use super::error::ApiError;
use super::replica::Replica;
use super::reply::DONE;
use crate::engine::Sickness;

const WEB_PAGE: &str = "<!doctype html><title>It works!</title>";
const ABORT_EVENT: &str = "data: {\"choices\":[{\"index\":0,\"delta\":{},\"finish_reason\":\"abort\"}]}\n\n";
const ABORT_ANSWER: &str = r#"{"choices":[{"index":0,"text":"","finish_reason":"abort"}]}"#;

/// Gives the web page that a replica sends without reading the request, if it does.
pub(super) async fn instead_of_serving(replica: &Replica) -> Result<Option<&'static str>, ApiError> {
    let sickness = replica.sickness();
    if Sickness::swallows(sickness, &mut replica.rng.borrow_mut()) {
        return std::future::pending().await;
    }
    match sickness {
        Some(Sickness::Errors) => Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "InternalServerError", "Sick.")),
        Some(Sickness::Declines) => Err(ApiError::busy()),
        Some(Sickness::Nonsense) => Ok(Some(WEB_PAGE)),
        _ => Ok(None),
    }
}

/// What takes the place of an unstreamed answer, or of the rest of a stream that has had a token.
pub(super) fn instead_of_going_on(sickness: Option<Sickness>, content: &Content) -> Option<Content> {
    match (sickness?, content) {
        (_, Content::Chunks(_) | Content::Cut | Content::Silence) => None,
        (Sickness::Aborts, Content::Whole(_)) => Some(Content::Whole(ABORT_ANSWER.into())),
        (Sickness::Aborts, Content::Events(_)) => {
            Some(Content::Chunks(vec![ABORT_EVENT.into(), DONE.into()].into_iter()))
        }
        (Sickness::Aborts | Sickness::Breaks, _) => Some(Content::Cut),
        (Sickness::Stalls, _) => Some(Content::Silence),
        _ => None,
    }
}

/// Whether an event of any API carries a token.
pub(super) fn is_token(event: &Bytes) -> bool {
    let has = |text: &str| memmem::find(event, text.as_bytes()).is_some();
    if event.starts_with(b"event: ") { has("delta\n") } else { !has("\"role\"") }
}
