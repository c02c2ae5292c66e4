//! The routes that clients may use. The engine's other routes are never reachable.

use percent_encoding::percent_decode_str;

use super::dialect::Dialect;
use super::error::{ApiError, Code, quote};
use super::event::{self, ABORTED, Usage};
use super::{audio, responses};
use crate::wire::http::request::{Method, RequestHead};
use crate::wire::json::Object;

/// A larger answer is only searched, since checking all of it would stall the shard.
const MAX_CHECKED_BYTES: usize = 64 << 10;

/// A route that is relayed to a replica, and what sets it apart from the others.
pub struct Route {
    pub path: &'static str,
    pub dialect: Dialect,
    /// Without a form, only the replica's tokenizer runs, so there is nothing to reserve or bill.
    pub form: Option<Form>,
    /// The fields that limit the output, the strongest first. A route with none generates nothing.
    pub limit_fields: &'static [&'static str],
    /// The field that makes a reply an answer.
    answer: &'static str,
}

/// Where a request keeps its prompt.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Form {
    Chat,
    Completion,
    Responses,
    Messages,
    Embedding,
    /// Queries and documents, which the model reads in pairs.
    Pairs,
    /// A recording, in a multipart body.
    Audio,
}

#[rustfmt::skip]
pub static RELAYED: [Route; 17] = {
    use {Dialect as D, Form as F};
    const fn row(path: &'static str, dialect: D, form: Option<F>, answer: &'static str, limit_fields: &'static [&'static str]) -> Route {
        Route { path, dialect, form, limit_fields, answer }
    }
    [
        row("/v1/chat/completions",      D::Chat,      Some(F::Chat),       "choices",      &["max_completion_tokens", "max_tokens"]),
        row("/v1/completions",           D::Chat,      Some(F::Completion), "choices",      &["max_tokens"]),
        row("/v1/responses",             D::Responses, Some(F::Responses),  "output",       &["max_output_tokens"]),
        row("/v1/messages",              D::Messages,  Some(F::Messages),   "content",      &["max_tokens"]),
        row("/v1/audio/transcriptions",  D::Chat,      Some(F::Audio),      "text",         &["max_completion_tokens"]),
        row("/v1/audio/translations",    D::Chat,      Some(F::Audio),      "text",         &["max_completion_tokens"]),
        row("/v1/embeddings",            D::Chat,      Some(F::Embedding),  "data",         &[]),
        row("/pooling",                  D::Chat,      Some(F::Embedding),  "data",         &[]),
        row("/classify",                 D::Chat,      Some(F::Embedding),  "data",         &[]),
        row("/score",                    D::Chat,      Some(F::Pairs),      "data",         &[]),
        row("/v1/score",                 D::Chat,      Some(F::Pairs),      "data",         &[]),
        row("/rerank",                   D::Chat,      Some(F::Pairs),      "results",      &[]),
        row("/v1/rerank",                D::Chat,      Some(F::Pairs),      "results",      &[]),
        row("/v2/rerank",                D::Chat,      Some(F::Pairs),      "results",      &[]),
        row("/v1/messages/count_tokens", D::Messages,  None,                "input_tokens", &[]),
        row("/tokenize",                 D::Chat,      None,                "tokens",       &[]),
        row("/detokenize",               D::Chat,      None,                "prompt",       &[]),
    ]
};

impl Route {
    pub fn at(path: &str) -> Option<&'static Self> {
        RELAYED.iter().find(|route| route.path == path)
    }

    pub fn generates(&self) -> bool {
        !self.limit_fields.is_empty()
    }

    /// The counts in an unstreamed answer, or what makes it no answer.
    pub fn read_answer(&self, body: &[u8]) -> Result<Option<Usage>, &'static str> {
        let json = body.trim_ascii();
        if !self.has_answer(json)? {
            return Err("it holds no answer");
        }
        let Some(form) = self.form else { return Ok(Some(Usage::default())) };
        match form {
            Form::Audio => Ok(audio::usage_in(json)),
            // The client's documents are repeated after the counts, and could pass for them.
            Form::Pairs => Ok(event::first_usage_in(json)),
            _ if self.generates() && self.dialect.is_aborted(json) => Err(ABORTED),
            _ => Ok(self.dialect.usage_in(json)),
        }
    }

    fn has_answer(&self, json: &[u8]) -> Result<bool, &'static str> {
        const NO_OBJECT: &str = "it is not a JSON object";
        if json.len() <= MAX_CHECKED_BYTES {
            let text = str::from_utf8(json).map_err(|_| NO_OBJECT)?;
            let object = Object::parse(text).map_err(|_| NO_OBJECT)?;
            return Ok(object.has(self.answer));
        }
        if !json.starts_with(b"{") || !json.ends_with(b"}") {
            return Err(NO_OBJECT);
        }
        let key = format!("\"{}\"", self.answer);
        Ok(memchr::memmem::find(json, key.as_bytes()).is_some())
    }
}

pub enum Target {
    /// The list, or the model of this name.
    Models(Option<String>),
    /// The caller's own figures.
    Usage,
    /// The tenant's keys, or the one that is named.
    Keys(Option<String>),
    /// Anything under `/v1/files` or `/v1/batches`. The thread that keeps those reads the rest.
    Batches,
    Relayed(&'static Route),
}

pub fn find(head: &RequestHead) -> Result<Target, ApiError> {
    let target = target_at(&head.path).map_err(|error| error.with_asked(&head.path))?;
    let allowed = match (&target, head.method) {
        (Target::Relayed(_), Method::Post) | (Target::Models(_) | Target::Usage, Method::Get | Method::Head) => {
            return Ok(target);
        }
        (Target::Batches, _) => return Ok(target),
        (Target::Keys(None), Method::Get | Method::Head | Method::Post) | (Target::Keys(Some(_)), Method::Delete) => {
            return Ok(target);
        }
        (Target::Keys(None), _) => "GET, HEAD, POST",
        (Target::Keys(Some(_)), _) => "DELETE",
        // On this status Codex goes on without one at once. On any other, it tries again five times.
        (Target::Relayed(_), Method::Get) if head.wants_websocket => {
            return Err(ApiError::new(Code::WebsocketNotSupported, "There are no WebSockets here. Use POST."));
        }
        (Target::Relayed(_), _) => "POST",
        (Target::Models(_) | Target::Usage, _) => "GET, HEAD",
    };
    Err(ApiError::new(Code::MethodNotAllowed, format!("This route takes {allowed}.")).with_header("allow", allowed))
}

fn target_at(path: &str) -> Result<Target, ApiError> {
    if let Some(route) = Route::at(path) {
        return Ok(Target::Relayed(route));
    }
    // A name may hold slashes, which the SDKs escape and people do not.
    if let Some(name) = path.strip_prefix("/v1/models/") {
        return Ok(Target::Models(Some(percent_decode_str(name).decode_utf8_lossy().into_owned())));
    }
    if let Some(key) = path.strip_prefix("/v1/keys/") {
        return Ok(Target::Keys(Some(percent_decode_str(key).decode_utf8_lossy().into_owned())));
    }
    match path {
        "/v1/keys" => Ok(Target::Keys(None)),
        "/v1/models" => Ok(Target::Models(None)),
        "/v1/usage" => Ok(Target::Usage),
        _ if is_under(path, "/v1/files") || is_under(path, "/v1/batches") => Ok(Target::Batches),
        _ => Err(unknown_route(path)),
    }
}

fn is_under(path: &str, root: &str) -> bool {
    path.strip_prefix(root).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

pub fn no_batches(path: &str) -> ApiError {
    let message = "This gateway keeps no files or batches, since its operator has not set a `path` in [batches].";
    ApiError::new(Code::RouteNotFound, message).with_asked(path)
}

pub fn unknown_route(path: &str) -> ApiError {
    let mut message = format!("There is no route {}.", quote(path));
    if path.starts_with("/v1/responses/") || path.starts_with("/v1/conversations") {
        message.push(' ');
        message.push_str(responses::NOTHING_IS_STORED);
    }
    ApiError::new(Code::RouteNotFound, message)
}
