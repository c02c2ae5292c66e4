//! Choosing a replica and trying it, up to the point where the client must be answered.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use scheduler::request::Request;
use scheduler::router::{self, Admission, Grant};

use super::{Answer, Content, read_events, silent_for};
use crate::account::Account;
use crate::api::call::Call;
use crate::api::error::{ApiError, Code};
use crate::api::stream::EventStream;
use crate::api::tally::Tally;
use crate::client::{Client, Stop};
use crate::clock;
use crate::event_loop::Shard;
use crate::http::fields::write_field;
use crate::settings::Limits;
use crate::table::Endpoint;
use crate::upstream::Upstream;

const MAX_ATTEMPTS: usize = 3;
/// What the silence deadline allows for each token. A 70B model needs a thirtieth and a tenth of these.
const PATIENCE_PER_PROMPT_TOKEN: Duration = Duration::from_millis(10);
const PATIENCE_PER_OUTPUT_TOKEN: Duration = Duration::from_millis(500);
const MAX_PATIENCE: Duration = Duration::from_secs(6 * 3600);

pub async fn attempt_until_committed(
    shard: &Shard,
    client: &mut Client,
    account: &mut Account<'_>,
    call: Call,
    headers: Vec<u8>,
) -> Result<Answer, Stop> {
    let (mut request, mut last_error) = (Request::new(Arc::clone(&call.demand), clock::now()), None);
    while request.tried.len() < MAX_ATTEMPTS {
        let Some((Grant { mut charge, expected_prefill, .. }, endpoint, patience)) = ({
            let replicas = call.model.pool.replicas.load();
            match router::admit(&call.model.pool.admission, &replicas.candidates, &request, clock::now()) {
                Admission::Granted(grant) => {
                    let endpoint = replicas.endpoints[&grant.charge.replica().id].clone();
                    Some((grant, endpoint, patience(&call, replicas.max_model_len, &client.limits)))
                }
                Admission::Wait | Admission::Refused(_) => None,
            }
        }) else {
            break;
        };
        account.note_attempt();
        let started = Instant::now();
        let mut attempt = pin!(attempt(shard, &call, &headers, &endpoint, client.limits));
        let first_wait = if call.is_streamed { patience } else { expected_prefill.min(patience) };
        let mut outcome = client.attend(started + first_wait, &mut attempt).await?;
        charge.finish_prefill(clock::now());
        if outcome.is_none() {
            outcome = client.attend(started + patience, attempt).await?;
        }
        let error = match outcome.unwrap_or_else(|| Err(silent_for(patience))) {
            Ok((headers, content)) => return Ok(Answer { headers, content, charge }),
            Err(error) => error,
        };
        // The engine's own message may quote the prompt.
        if error.code != Code::EngineError {
            tracing::warn!(replica = charge.replica().name, cause = error.message(), "an attempt failed");
        }
        if error.code != Code::ReplicaUnreachable {
            return Err(error.into());
        }
        request.tried.push(charge.replica().id);
        last_error = Some(error);
    }
    let none_healthy = || {
        ApiError::new(Code::NoHealthyReplica, format!("No replica of `{}` is healthy.", call.model.name))
            .with_retry_after(Duration::from_secs(1))
    };
    Err(last_error.unwrap_or_else(none_healthy).into())
}

/// How long a healthy replica could stay silent. An unstreamed answer is silent until it ends.
fn patience(call: &Call, max_model_len: Option<u32>, limits: &Limits) -> Duration {
    let output_tokens =
        if call.is_streamed { 0 } else { call.demand.output_limit.or(max_model_len).unwrap_or(u32::MAX) };
    let prefill = PATIENCE_PER_PROMPT_TOKEN.saturating_mul(call.demand.prompt_tokens().try_into().unwrap_or(u32::MAX));
    limits.silence_timeout + (prefill + PATIENCE_PER_OUTPUT_TOKEN * output_tokens).min(MAX_PATIENCE)
}

async fn attempt(
    shard: &Shard,
    call: &Call,
    headers: &[u8],
    endpoint: &Endpoint,
    limits: Limits,
) -> Result<(Vec<u8>, Content), ApiError> {
    let write = |out: &mut Vec<u8>| write_request(out, call, headers, endpoint);
    let (mut upstream, head) = shard.upstreams.send(endpoint.address, limits.connect_timeout, write).await?;
    if head.status == 200 && head.is_event_stream {
        let tally = Tally::new(call.model.pool.tokenizer.clone());
        let mut events = Box::new(EventStream::new(limits.max_event, call.shows_usage, tally));
        while !events.must_commit() {
            if let Some(Err(error)) = events.progress.ending.take() {
                return Err(error);
            }
            read_events(&mut upstream, &mut events).await;
        }
        return Ok((head.forwarded, Content::Stream { upstream, events }));
    }
    let body = read_whole(&mut upstream, limits.max_answer).await?;
    shard.upstreams.keep(upstream);
    let failed =
        |cause| Err(ApiError::new(Code::ReplicaFailed, format!("The replica answered {}: {cause}.", head.status)));
    match head.status {
        200..=299 => Ok((head.forwarded, Content::Whole { status: head.status, body })),
        300..=399 => failed("redirects are not followed"),
        // Passed on, this would tell the client that its own key is wrong.
        401 => failed("it refuses the gateway's key"),
        status => {
            let mut error = ApiError::from_engine(Some(status), &body);
            error.headers = head.forwarded;
            Err(error)
        }
    }
}

fn write_request(out: &mut Vec<u8>, call: &Call, headers: &[u8], endpoint: &Endpoint) {
    out.reserve(headers.len() + call.body.len() + 512);
    for part in ["POST ", &endpoint.base_path, call.route.path, " HTTP/1.1\r\n"] {
        out.extend_from_slice(part.as_bytes());
    }
    out.extend_from_slice(&endpoint.headers);
    out.extend_from_slice(headers);
    write_field(out, "via", "1.1 expediter");
    write_field(out, "content-type", "application/json");
    write_field(out, "content-length", itoa::Buffer::new().format(call.body.len()));
    out.extend_from_slice(b"\r\n");
    out.extend_from_slice(&call.body);
}

/// An unstreamed answer is held until it is whole, so that a truncated one can still be an error.
async fn read_whole(upstream: &mut Upstream, max_answer: usize) -> Result<Vec<u8>, ApiError> {
    let mut body = Vec::new();
    while !upstream.is_finished() {
        upstream.read_body(|bytes| body.extend_from_slice(bytes)).await?;
        if body.len() > max_answer {
            return Err(ApiError::new(
                Code::AnswerTooLarge,
                format!("The answer is over max_answer, {max_answer} bytes."),
            ));
        }
    }
    Ok(body)
}
