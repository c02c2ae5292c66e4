//! Lets pages on listed origins call the gateway (WHATWG Fetch §3.3). Keys travel in headers, so
//! cookies are never allowed.

use super::error::{ApiError, Code, quote};
use crate::wire::http::fields::write_field;
use crate::wire::http::request::{Method, RequestHead};

/// Browsers keep a preflight's answer for at most two hours, and a reload should take effect sooner.
const MAX_AGE_SECONDS: &str = "600";

/// Writes the CORS lines of the reply to `head`, and returns whether they are the whole answer: to a preflight.
pub fn write_headers(origins: &[String], head: &RequestHead, out: &mut Vec<u8>) -> Result<bool, ApiError> {
    if !origins.is_empty() {
        write_field(out, "vary", "origin");
    }
    let Some(origin) = &head.origin else { return Ok(false) };
    let is_preflight = head.method == Method::Options;
    let Some(allowed) = origins.iter().find(|listed| *listed == "*" || listed.as_bytes() == origin) else {
        if is_preflight {
            let message = format!("The origin {} is not in `cors_origins`.", quote(&String::from_utf8_lossy(origin)));
            return Err(ApiError::new(Code::OriginNotAllowed, message));
        }
        return Ok(false);
    };
    write_field(out, "access-control-allow-origin", allowed);
    if !is_preflight {
        write_field(out, "access-control-expose-headers", "*");
        return Ok(false);
    }
    write_field(out, "access-control-allow-methods", "GET, HEAD, POST, DELETE");
    // Not `*`, which would leave out `authorization`.
    write_field(out, "access-control-allow-headers", &head.requested_headers);
    write_field(out, "access-control-max-age", MAX_AGE_SECONDS);
    Ok(true)
}
