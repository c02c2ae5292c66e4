//! The routes that clients may use. The engine's other routes are never reachable.

use super::error::{ApiError, Code};
use crate::http::request::{Method, RequestHead};
use crate::prompt::Form;

/// A route that is relayed to a replica, and what sets it apart from the others.
pub struct Route {
    pub path: &'static str,
    pub form: Form,
    /// The fields that limit the output, the strongest first.
    pub limit_fields: &'static [&'static str],
    /// The limit that the engine applies when the request has none.
    pub default_limit: Option<u32>,
}

pub static CHAT: Route = Route {
    path: "/v1/chat/completions",
    form: Form::Chat,
    limit_fields: &["max_completion_tokens", "max_tokens"],
    default_limit: None,
};

pub static COMPLETIONS: Route =
    Route { path: "/v1/completions", form: Form::Completion, limit_fields: &["max_tokens"], default_limit: Some(16) };

static RELAYED: [&Route; 2] = [&CHAT, &COMPLETIONS];

pub enum Target {
    Readiness,
    Models,
    Relayed(&'static Route),
}

pub fn find(head: &RequestHead) -> Result<Target, ApiError> {
    let target = match head.path.as_str() {
        "/readyz" => Target::Readiness,
        "/v1/models" => Target::Models,
        path => RELAYED.into_iter().find(|route| route.path == path).map(Target::Relayed).ok_or_else(|| {
            ApiError::new(Code::RouteNotFound, format!("There is no route {}.", super::error::quote(path)))
        })?,
    };
    let allowed = match (&target, head.method) {
        (Target::Relayed(_), Method::Post) | (Target::Readiness | Target::Models, Method::Get | Method::Head) => {
            return Ok(target);
        }
        (Target::Relayed(_), _) => "POST",
        (Target::Readiness | Target::Models, _) => "GET, HEAD",
    };
    Err(ApiError::new(Code::MethodNotAllowed, format!("This route takes {allowed}.")).with_header("allow", allowed))
}
