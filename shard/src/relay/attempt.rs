//! Trying replicas in turn, until one has output or it is no use going on.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use scheduler::health::Vitals;
use scheduler::request::{MAX_WAIT, Request, Tier};
use scheduler::retry::{Failures, Fault};

use super::admit::{Admitted, admit, request_for};
use super::exchange::exchange;
use super::{Answer, Content, Outbound, fault_of, log_failure, silent_for};
use crate::account::Account;
use crate::api::call::Call;
use crate::api::error::ApiError;
use crate::client::{Client, Stop};
use crate::clock;
use crate::event_loop::Shard;

/// What the silence deadline allows for each token. A 70B model needs a thirtieth and a tenth of these.
const PATIENCE_PER_PROMPT_TOKEN: Duration = Duration::from_millis(10);
const PATIENCE_PER_OUTPUT_TOKEN: Duration = Duration::from_millis(500);
const MAX_PATIENCE: Duration = Duration::from_secs(6 * 3600);

pub async fn attempt_until_committed(
    shard: &Shard,
    client: &mut Client,
    account: &mut Account<'_>,
    outbound: &mut Outbound,
) -> Result<Answer, Stop> {
    let pool = &outbound.call.model.pool;
    pool.live.retry_budget.note_request(pool.retry_policy);
    let mut request = request_for(outbound);
    // The wait for a first token began when the request came, not when we had read it.
    request.since = request.since.saturating_sub(account.received.elapsed());
    attempt_each(shard, client, account, outbound, request).await
}

pub(super) async fn attempt_each(
    shard: &Shard,
    client: &mut Client,
    account: &mut Account<'_>,
    outbound: &mut Outbound,
    mut request: Request,
) -> Result<Answer, Stop> {
    let pool = Arc::clone(&outbound.call.model.pool);
    let (mut failures, mut last_error, mut suspect) = (Failures::default(), None, None::<Arc<Vitals>>);
    loop {
        let mut admitted = match (admit(shard, client, account, outbound, &mut request).await, last_error) {
            // With nowhere else to go, the replica's own error says more than our refusal would.
            (Err(Stop::Error(_)), Some(error)) => return Err(Stop::Error(error)),
            (outcome, _) => outcome?,
        };
        let outcome = attempt(shard, client, account, outbound, &mut admitted).await?;
        let seat = admitted.seat;
        let error = match outcome {
            Ok((headers, content)) => {
                seat.endpoint.vitals.note_success(clock::now());
                // Only now is it known that the request was sound, and the earlier replica at fault.
                suspect.inspect(|vitals| vitals.note_failure());
                return Ok(Answer { headers, content, seat });
            }
            Err(error) => error,
        };
        let fault = fault_of(&error);
        match fault {
            Fault::Request | Fault::Declined => {}
            Fault::Unreachable => seat.endpoint.vitals.note_failure(),
            Fault::Broke => suspect = Some(Arc::clone(&seat.endpoint.vitals)),
        }
        if fault != Fault::Request {
            log_failure(&seat, &error, "an attempt failed");
        }
        if !failures.may_retry(fault, || pool.live.retry_budget.spend(pool.retry_policy, clock::now())) {
            return Err(error.into());
        }
        *shard.stats.borrow_mut().pool(&pool.name).retries.entry(fault).or_default() += 1;
        request.tried.push(seat.charge.replica().id);
        request.since = clock::now();
        // A retry has missed its target already, and a late answer is better than none.
        request.tier.max_queue = Some(patient_wait(request.tier, client.limits.silence_timeout));
        last_error = Some(error);
    }
}

/// At least `floor`, and no less than the tier would have waited.
pub(super) fn patient_wait(tier: Tier, floor: Duration) -> Duration {
    tier.max_queue.or(tier.ttft).unwrap_or(MAX_WAIT).max(floor)
}

/// One attempt, for as long as the client stays and the replica could still be working on it.
async fn attempt(
    shard: &Shard,
    client: &mut Client,
    account: &mut Account<'_>,
    outbound: &mut Outbound,
    Admitted { seat, expected_prefill, must_load_adapter }: &mut Admitted,
) -> Result<Result<(Vec<u8>, Content), ApiError>, Stop> {
    let (started, limits, call) = (Instant::now(), client.limits, &outbound.call);
    let patience = limits.silence_timeout + extra_patience(call);
    let sent = Cell::new(None);
    let mut exchange = pin!(exchange(
        shard,
        call,
        &outbound.headers,
        &mut outbound.buffered,
        &seat.endpoint,
        *must_load_adapter,
        &sent
    ));
    let mut work = poll_fn(|context| match exchange.as_mut().poll(context) {
        Poll::Pending if seat.endpoint.vitals.is_lost() => Poll::Ready(Err(silent_for(started.elapsed()))),
        progress => progress,
    });
    let first_wait = if call.is_streamed { patience } else { patience.min(*expected_prefill) };
    let mut outcome = client.attend(started + first_wait, &mut work).await;
    if matches!(outcome, Ok(None)) {
        seat.charge.finish_prefill(clock::now());
        outcome = client.attend(started + patience, &mut work).await;
    }
    if let (Err(Stop::Left), Some(sent)) = (&outcome, sent.get()) {
        // The engine has worked for this client: on its prompt, and on an unstreamed answer since then.
        let replica = seat.charge.replica();
        let decoding = if call.is_streamed { Duration::ZERO } else { sent.elapsed().saturating_sub(*expected_prefill) };
        let steps = (decoding.as_secs_f64() / replica.speed().step(replica.ledger.load().weight())) as u32;
        account.bill_estimate(u64::from(steps.min(output_limit(call))).saturating_mul(call.demand.sequences()));
    }
    Ok(outcome?.unwrap_or_else(|| Err(silent_for(patience))))
}

/// How much longer than `silence_timeout` a healthy replica could be silent. An unstreamed answer is silent until it ends.
fn extra_patience(call: &Call) -> Duration {
    let prefill = PATIENCE_PER_PROMPT_TOKEN * call.demand.prompt_tokens().try_into().unwrap_or(u32::MAX);
    let decode = if call.is_streamed { Duration::ZERO } else { PATIENCE_PER_OUTPUT_TOKEN * output_limit(call) };
    (prefill + decode).min(MAX_PATIENCE)
}

fn output_limit(call: &Call) -> u32 {
    call.demand.output_limit.unwrap_or(u32::MAX).min(call.model.pool.max_model_len().unwrap_or(u32::MAX))
}
