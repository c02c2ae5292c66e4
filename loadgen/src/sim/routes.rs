//! The routes of a vLLM server that a gateway or its clients use.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::header::{ALLOW, AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use hyper::{Request, Response, StatusCode};
use serde_json::{Value, json};

use super::completion::{Api, Completion};
use super::content::Content;
use super::error::ApiError;
use super::fields::{Fields, wrong};
use super::messages::Messages;
use super::named::{Teller, Telling};
use super::replica::Replica;
use super::reply::{DONE, Reply};
use super::request::Input;
use super::responses::Responses;
use super::words::fingerprint;
use super::{as_chat, embeddings, metrics, sickness, transfer, vllm_version};
use crate::engine::{Leg, RequestId};

const MAX_BODY_BYTES: usize = 32 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

const JSON: &str = "application/json";
const EVENTS: &str = "text/event-stream; charset=utf-8";
const PROMETHEUS: &str = "text/plain; version=1.0.0; charset=utf-8";

type Outcome = Result<Response<Content>, ApiError>;

pub(super) async fn handle(replica: &Rc<Replica>, request: Request<Incoming>) -> Response<Content> {
    let to_json =
        if request.uri().path().starts_with("/v1/messages") { ApiError::to_messages_json } else { ApiError::to_json };
    route(replica, request).await.unwrap_or_else(|error| refusal(error.status, to_json(&error)))
}

async fn route(replica: &Rc<Replica>, request: Request<Incoming>) -> Outcome {
    let (head, body) = request.into_parts();
    // Read even for a refusal, which keeps the connection usable.
    let body = read_body(body).await?;
    let path = head.uri.path();
    let headers = &head.headers;
    if let Some(key) = &replica.settings.api_key
        && path.starts_with("/v1")
        && bearer_token(headers) != Some(key)
    {
        return Ok(refusal(StatusCode::UNAUTHORIZED, r#"{"error":"Unauthorized"}"#));
    }
    let json = || json_text(headers, &body);
    let allowed = match (path, head.method.as_str()) {
        ("/v1/chat/completions" | "/v1/completions" | "/v1/responses" | "/v1/messages" | "/v1/embeddings", "POST") => {
            return infer(replica, path, headers, json()?).await;
        }
        // Whatever the `Content-Type`, since `curl -d` sends another.
        ("/sim/sickness", "POST") => return set_sickness(replica, &String::from_utf8_lossy(&body)),
        (transfer::READ_PATH, "POST") if replica.end_lease(&String::from_utf8_lossy(&body)) => return Ok(untyped("")),
        ("/v1/messages/count_tokens", "POST") => return count_tokens(replica, json()?),
        ("/v1/load_lora_adapter", "POST") => return load_adapter(replica, json()?).await,
        ("/v1/unload_lora_adapter", "POST") => return unload_adapter(replica, json()?),
        ("/tokenize", "POST") => return tokenize(replica, json()?),
        ("/v1/models", "GET") => return Ok(whole(JSON, models(replica).to_string())),
        ("/health", "GET") => return Ok(untyped("")),
        ("/metrics", "GET") => return Ok(whole(PROMETHEUS, metrics::render(replica))),
        ("/version", "GET") => return Ok(whole(JSON, json!({"version": vllm_version!()}).to_string())),
        ("/kv_event_sources", "GET") => {
            let ranks: Value = replica.kv_source.iter().map(|source| ("0", source.clone())).collect();
            return Ok(whole(JSON, ranks.to_string()));
        }
        ("/v1/chat/completions" | "/v1/completions" | "/tokenize", _) => "POST",
        ("/v1/responses" | "/v1/messages" | "/v1/messages/count_tokens" | "/v1/embeddings", _) => "POST",
        ("/v1/load_lora_adapter" | "/v1/unload_lora_adapter" | "/sim/sickness", _) => "POST",
        ("/v1/models" | "/health" | "/metrics" | "/version" | "/kv_event_sources", _) => "GET",
        _ => return Ok(refusal(StatusCode::NOT_FOUND, r#"{"detail":"Not Found"}"#)),
    };
    let mut response = refusal(StatusCode::METHOD_NOT_ALLOWED, r#"{"detail":"Method Not Allowed"}"#);
    response.headers_mut().insert(ALLOW, HeaderValue::from_static(allowed));
    Ok(response)
}

async fn infer(replica: &Rc<Replica>, path: &str, headers: &HeaderMap, body: &str) -> Outcome {
    if let Some(page) = sickness::instead_of_serving(replica).await? {
        return Ok(whole("text/html", page));
    }
    let leg = replica.leases.begin(body).await?;
    let response = match path {
        "/v1/chat/completions" => complete(replica, Api::Chat, leg, headers, body).await?,
        "/v1/completions" => complete(replica, Api::Completions, leg, headers, body).await?,
        "/v1/responses" => {
            let fields = Fields::parse(body)?;
            tell(replica, leg, headers, &as_chat::of_response(&fields)?, Responses::new(&fields)?).await?
        }
        "/v1/messages" => {
            let fields = Fields::parse(body)?;
            fields.raw("max_tokens").ok_or_else(|| wrong("max_tokens", "field required"))?;
            tell(replica, leg, headers, &as_chat::of_message(&fields)?, Messages).await?
        }
        _ => whole(JSON, embeddings::embed(replica, body).await?),
    };
    Ok(response.map(|content| match content {
        Content::Whole(_) => sickness::instead_of_going_on(replica.sickness(), &content).unwrap_or(content),
        stream => stream,
    }))
}

fn set_sickness(replica: &Replica, body: &str) -> Outcome {
    let sickness = Fields::parse(body)?.typed("sickness")?;
    if !replica.settings.can_have(sickness) {
        return Err(wrong("sickness", "needs an engine, and --fixed-pace runs none"));
    }
    replica.set_sickness(sickness);
    Ok(untyped(""))
}

async fn complete(replica: &Rc<Replica>, api: Api, leg: Leg, headers: &HeaderMap, body: &str) -> Outcome {
    let mut completion = Completion { leg, ..Completion::read(replica, api, body)? };
    let stream = completion.stream;
    let other_rank =
        header(headers, "x-data-parallel-rank").filter(|rank| rank.parse().is_ok_and(|rank: i64| rank != 0));
    let rank_error =
        other_rank.map(|rank| ApiError::invalid(format!("data_parallel_rank {rank} is out of range [0, 1).")));
    match (completion.late_error.take().or(rank_error), stream) {
        (Some(error), Some(_)) => {
            let events = vec![format!("data: {}\n\n", error.to_json()).into(), DONE.into()];
            return Ok(respond(EVENTS, Content::Chunks(events.into_iter())));
        }
        (Some(error), None) => return Err(error),
        (None, _) => {}
    }
    let generation = replica.generate(completion)?;
    let id = generation.first_id();
    let reply = Reply::new(generation, &replica.settings, header(headers, "x-request-id"));
    Ok(match stream {
        Some(usage) => respond(EVENTS, Content::Events(Box::new(reply.into_events(usage)))),
        None => answer(replica, leg, id, headers, reply.into_whole().await),
    })
}

async fn tell(
    replica: &Rc<Replica>,
    leg: Leg,
    headers: &HeaderMap,
    chat: &str,
    telling: impl Telling + 'static,
) -> Outcome {
    let mut completion = Completion { leg, ..Completion::read(replica, Api::Chat, chat)? };
    if let Some(error) = completion.late_error.take() {
        return Err(error);
    }
    let is_streamed = completion.stream.is_some();
    let generation = replica.generate(completion)?;
    let id = generation.first_id();
    let reply = Reply::new(generation, &replica.settings, None);
    let teller = Teller::new(reply, telling, &replica.settings.model);
    Ok(if is_streamed {
        respond(EVENTS, Content::Named(Box::new(teller.into_events())))
    } else {
        answer(replica, leg, id, headers, teller.into_whole().await)
    })
}

fn answer(replica: &Replica, leg: Leg, id: RequestId, headers: &HeaderMap, json: String) -> Response<Content> {
    let grant = |json: &str| {
        replica.leases.grant(json, id, header(headers, "host").unwrap_or_default(), replica.settings.lease)
    };
    whole(JSON, if leg == Leg::Prefill { grant(&json) } else { json })
}

fn count_tokens(replica: &Replica, body: &str) -> Outcome {
    let chat = as_chat::of_message(&Fields::parse(body)?)?;
    let tokens = Completion::read(replica, Api::Chat, &chat)?.prompts[0].tokens;
    Ok(whole(
        JSON,
        json!({"input_tokens": tokens, "context_management": {"original_input_tokens": tokens}}).to_string(),
    ))
}

fn tokenize(replica: &Replica, body: &str) -> Outcome {
    let fields = Fields::parse(body)?;
    replica.resolve(&fields)?;
    let api = if fields.raw("messages").is_some() { Api::Chat } else { Api::Completions };
    let Ok([input]) = <[_; 1]>::try_from(Input::read(api, body, &fields)?) else {
        return Err(wrong("prompt", "should be a single prompt"));
    };
    let ids = input.tokenize(&replica.vocabulary)?;
    let context = replica.settings.context_tokens();
    Ok(whole(
        JSON,
        json!({"count": ids.len(), "max_model_len": context, "tokens": ids, "token_strs": null}).to_string(),
    ))
}

async fn load_adapter(replica: &Replica, body: &str) -> Outcome {
    let fields = Fields::parse(body)?;
    let name = required(&fields, "lora_name")?;
    let path = required(&fields, "lora_path")?;
    let in_place = fields.boolean("load_inplace")? == Some(true);
    if in_place || replica.adapters.borrow().find(&name).is_none() {
        tokio::time::sleep(replica.settings.lora_load_time).await;
    }
    replica.adapters.borrow_mut().load(&replica.settings, &name, &path, in_place)?;
    Ok(untyped(format!("Success: LoRA adapter '{name}' added successfully.")))
}

fn unload_adapter(replica: &Replica, body: &str) -> Outcome {
    let name = required(&Fields::parse(body)?, "lora_name")?;
    replica.adapters.borrow_mut().unload(&name)?;
    Ok(untyped(format!("Success: LoRA adapter '{name}' removed successfully.")))
}

fn models(replica: &Replica) -> Value {
    let base = replica.settings.model.as_str();
    let created = replica.start_time as u64;
    let card = |id: &str, root: &str, parent: Option<&str>, context: Option<usize>| {
        json!({
            "id": id, "object": "model", "created": created, "owned_by": "vllm",
            "root": root, "parent": parent, "max_model_len": context,
            "permission": [{
                "id": format!("modelperm-{:016x}", fingerprint(id)), "object": "model_permission", "created": created,
                "allow_create_engine": false, "allow_sampling": true, "allow_logprobs": true,
                "allow_search_indices": false, "allow_view": true, "allow_fine_tuning": false,
                "organization": "*", "group": null, "is_blocking": false,
            }],
        })
    };
    let mut cards = vec![card(base, base, None, Some(replica.settings.context_tokens()))];
    let adapters = replica.adapters.borrow();
    cards.extend(adapters.all().iter().map(|adapter| card(&adapter.name, &adapter.path, Some(base), None)));
    json!({"object": "list", "data": cards})
}

async fn read_body(body: Incoming) -> Result<Bytes, ApiError> {
    match tokio::time::timeout(BODY_TIMEOUT, Limited::new(body, MAX_BODY_BYTES).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) => Err(ApiError::malformed(format!("Cannot read a body of up to 32 MiB: {error}"))),
        Err(_) => Err(ApiError::malformed(format!("The body did not arrive within {BODY_TIMEOUT:?}"))),
    }
}

fn json_text<'a>(headers: &HeaderMap, body: &'a [u8]) -> Result<&'a str, ApiError> {
    let media_type = header(headers, CONTENT_TYPE.as_str()).and_then(|value| value.split(';').next());
    if !media_type.is_some_and(|media_type| media_type.trim().eq_ignore_ascii_case(JSON)) {
        return Err(ApiError::malformed("Unsupported Media Type: Only 'application/json' is allowed"));
    }
    let text = str::from_utf8(body).map_err(|error| ApiError::malformed(format!("The body is not UTF-8: {error}")))?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(text))
}

fn required(fields: &Fields<'_>, name: &str) -> Result<String, ApiError> {
    fields.typed(name)?.ok_or_else(|| wrong(name, "field required"))
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = header(headers, AUTHORIZATION.as_str())?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token)
}

fn respond(content_type: &'static str, content: Content) -> Response<Content> {
    let mut response = Response::new(content);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

fn whole(content_type: &'static str, body: impl Into<Bytes>) -> Response<Content> {
    respond(content_type, Content::Whole(body.into()))
}

/// vLLM gives its plain-text replies no content type.
fn untyped(body: impl Into<Bytes>) -> Response<Content> {
    Response::new(Content::Whole(body.into()))
}

fn refusal(status: StatusCode, json: impl Into<Bytes>) -> Response<Content> {
    let mut response = whole(JSON, json);
    *response.status_mut() = status;
    response
}
