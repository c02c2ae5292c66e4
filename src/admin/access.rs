//! Who may use the admin port.
//!
//! With admins, each as far as their role goes. Without any, the port is on loopback, and the danger is a web
//! page in an operator's browser: such a page cannot add a header to a request across origins, and if it
//! points its own name at this host, that name shows in `Host`.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, CONNECTION, HOST, ORIGIN, WWW_AUTHENTICATE};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use base64::prelude::{BASE64_STANDARD, Engine};
use shard::api::error::{ApiError, Code};

use super::Admin;
use super::listener::Peer;
use super::operator::Operator;
use crate::config::Role;
use crate::tenants::Actor;

/// Every request that changes something must carry this.
pub const ORDER_HEADER: &str = "x-expediter-order";
/// The page sends this with the requests that it repeats.
const PAGE_HEADER: &str = "x-expediter-no-prompt";

/// Gives the request its [`Actor`], for the audit.
pub async fn guard(
    State(admin): State<Arc<Admin>>,
    Extension(Peer(peer)): Extension<Peer>,
    mut request: Request,
    next: Next,
) -> Response {
    let operator = if admin.running.config().has_admins() {
        let token = offered_token(request.headers());
        match Operator::find(token.as_deref(), peer, &admin.running).await {
            Ok(operator) => operator,
            Err(error) => return refuse(&error, request.headers()),
        }
    } else if is_local_name(request.headers()) {
        Operator::anyone()
    } else {
        return forbidden("without an admin token, the host must be localhost or an IP address");
    };
    let is_change = !matches!(*request.method(), Method::GET | Method::HEAD);
    if is_change && operator.role != Role::Admin {
        return forbidden(&format!("{} is a viewer, and only an admin can change anything", operator.name));
    }
    let headers = request.headers();
    let may_be_from_a_page = headers.contains_key(ORIGIN) || !headers.contains_key(ORDER_HEADER);
    if is_change && may_be_from_a_page {
        return forbidden(&format!("a change needs the header {ORDER_HEADER}, and cannot come from a web page"));
    }
    request.extensions_mut().insert(Actor { name: operator.name, address: Some(peer) });
    if crate::process::is_handing_over() {
        // The client's next connection reaches the new process.
        return ([(CONNECTION, "close")], next.run(request).await).into_response();
    }
    next.run(request).await
}

fn refuse(error: &ApiError, headers: &HeaderMap) -> Response {
    let mut response = error_reply(error);
    // With a challenge, a browser would prompt again each time that the page asks.
    if error.code == Code::InvalidApiKey && !headers.contains_key(PAGE_HEADER) {
        response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"expediter\""));
    }
    response
}

fn forbidden(cause: &str) -> Response {
    error_reply(&ApiError::new(Code::PermissionDenied, cause))
}

fn error_reply(error: &ApiError) -> Response {
    let status = StatusCode::from_u16(error.status).unwrap_or(StatusCode::FORBIDDEN);
    (status, Json(error.body())).into_response()
}

/// A bearer token, or from a browser, the password of any user.
fn offered_token(headers: &HeaderMap) -> Option<Vec<u8>> {
    let (scheme, credentials) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") {
        return Some(credentials.trim().into());
    }
    let pair = BASE64_STANDARD.decode(credentials.trim()).ok()?;
    let colon = pair.iter().position(|byte| *byte == b':')?;
    Some(pair[colon + 1..].to_vec())
}

fn is_local_name(headers: &HeaderMap) -> bool {
    let Some(host) = headers.get(HOST) else { return true };
    let Ok(authority) = Authority::try_from(host.as_bytes()) else { return false };
    let name = authority.host();
    name.eq_ignore_ascii_case("localhost") || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
}
