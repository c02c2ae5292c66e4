//! Hands a call to `/v1/keys` to the poller, and sends its answer.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_channel::oneshot;

use super::exchange::Exchange;
use crate::api::error::{ApiError, Code};
use crate::api::keys::{KeysAction, KeysCall};
use crate::relay::Stop;
use crate::table::tenant::Caller;
use crate::wire::http::body::BodyDecoder;
use crate::wire::http::request::{Method, RequestHead};

/// A key's terms take a few hundred.
const MAX_BODY_BYTES: usize = 4096;
/// A turn, the disk and the other gateways each have a shorter limit, so only a stalled poller can reach this.
const MAX_WAIT: Duration = Duration::from_secs(60);

/// Sends the whole reply, unless that is an error. `named_key` is the rest of the path, if there is any.
pub async fn serve(
    exchange: &mut Exchange<'_, '_>,
    head: &RequestHead,
    caller: &Caller,
    address: Option<IpAddr>,
    named_key: Option<String>,
) -> Result<(), Stop> {
    caller.check_manages()?;
    let Some(key_id) = caller.key_id.clone() else { return Err(unanswered().into()) };
    if !head.query.is_empty() {
        return Err(ApiError::new(Code::InvalidField, "This route takes no query.").with_param("query").into());
    }
    let body = read_body(exchange, head).await?;
    let action = match named_key {
        Some(key) => KeysAction::Revoke(key),
        None if head.method == Method::Post => KeysAction::Make(body),
        None => KeysAction::List,
    };
    let (reply, answer) = oneshot::channel();
    let call = KeysCall { tenant: Arc::clone(&caller.tenant.name), key_id, address, action, reply };
    let desk = exchange.connection.shard.gateway.keys_desk.get().ok_or_else(unanswered)?;
    desk.unbounded_send(call).map_err(|_| unanswered())?;
    let Some(Ok(answer)) = exchange.connection.attend(Instant::now() + MAX_WAIT, answer).await? else {
        return Err(unanswered().into());
    };
    Ok(exchange.reply(200, b"cache-control: no-store\r\n", answer?).await?)
}

async fn read_body(exchange: &mut Exchange<'_, '_>, head: &RequestHead) -> Result<Vec<u8>, Stop> {
    if head.coding.is_some() {
        return Err(ApiError::new(Code::UnsupportedContentEncoding, "This route takes no Content-Encoding.").into());
    }
    exchange.invite_body(head).await?;
    let body_timeout = exchange.connection.limits.body_timeout;
    let deadline = Instant::now() + body_timeout;
    let mut decoder = BodyDecoder::new(head.framing);
    let mut body = Vec::new();
    while let Some(piece) = exchange.read_piece(&mut decoder).await? {
        if body.len() + piece.len() > MAX_BODY_BYTES {
            return Err(ApiError::new(Code::BodyTooLarge, format!("The body is over {MAX_BODY_BYTES} bytes.")).into());
        }
        if Instant::now() > deadline {
            return Err(ApiError::too_slow("body", body_timeout).into());
        }
        body.extend_from_slice(&piece);
    }
    Ok(body)
}

fn unanswered() -> ApiError {
    ApiError::new(Code::KeysUnavailable, "Keys cannot be managed right now.")
}
