//! A request's way through the gateway.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::account::Account;
use crate::api::call::{self, Call};
use crate::api::dialect::Dialect;
use crate::api::error::{ApiError, Code};
use crate::api::route::{self, Route, Target};
use crate::api::{cors, cost};
use crate::budget::Share;
use crate::client::{Client, Left, Stop};
use crate::event_loop::Shard;
use crate::http::fields::write_field;
use crate::http::request::{Method, RequestHead};
use crate::prompt::Fallback;
use crate::relay::{self, Outbound};
use crate::table::Table;
use crate::tenant::Tenant;

/// The worker pool's backlog and Redis's timeout bound their waits, so only a stalled thread can reach this.
const MAX_HELPER_WAIT: Duration = Duration::from_secs(120);

/// Even an estimate takes up to 3 µs a kilobyte, so a larger body waits for a worker however busy they are.
const MAX_INLINE_ESTIMATE_BYTES: usize = 256 * 1024;

/// Answers a connection's requests in order, until one side is done with it.
pub async fn serve_connection(shard: &Rc<Shard>, mut client: Client) -> Result<(), Left> {
    Box::pin(client.shake_hands()).await?;
    loop {
        client.await_request().await?;
        // Boxed, so that an idle connection does not carry a request's state.
        Box::pin(answer(shard, &mut client)).await?;
        if !client.keeps_alive() {
            Box::pin(client.close()).await;
            return Ok(());
        }
    }
}

async fn answer(shard: &Rc<Shard>, client: &mut Client) -> Result<(), Left> {
    let _busy = shard.count_request();
    let mut account = Account::open(shard);
    match serve(shard, client, &mut account).await {
        Ok(()) => Ok(()),
        Err(Stop::Left) => {
            account.cancel();
            Err(Left)
        }
        Err(Stop::Error(error)) => {
            account.fail(&error);
            let (id, dialect) = (account.id, account.dialect());
            drop(account);
            refuse(client, id, dialect, &error).await
        }
    }
}

async fn serve(shard: &Rc<Shard>, client: &mut Client, account: &mut Account<'_>) -> Result<(), Stop> {
    let table = shard.gateway.table.load_full();
    client.limits = table.limits;
    let mut head = client.read_head(account.started).await?;
    identify(client, account, &mut head);
    if cors::write_headers(&table.cors_origins, &head, &mut client.reply_headers) {
        return reply(client, account, 200, "").await;
    }
    if head.path == "/readyz" && matches!(head.method, Method::Get | Method::Head) {
        return report_readiness(shard, client, account, &table).await;
    }

    let caller = table.keys.authenticate(head.key.as_ref())?;
    account.assign(caller, table.journal.as_ref())?;
    let tenant = Arc::clone(&caller.tenant);
    let route = match route::find(&head)? {
        Target::Relayed(route) => route,
        Target::Models(name) => {
            return reply(client, account, 200, &table.show_models(name.as_deref(), &tenant)?.to_string()).await;
        }
    };

    let own_buffers = tenant.has_neighbours.then_some(&tenant.state.buffered);
    let mut buffered = Share::new(&shard.gateway.buffered, own_buffers, table.limits.max_buffered);
    let body = client.read_body(&head, &mut buffered).await?;
    account.received = Instant::now();
    let call = prepare(shard, client, table, &tenant, route, body).await?;
    account.note_call(&call);
    reserve_quota(client, account, &tenant, &call).await?;

    let mut outbound = Outbound { call, tenant, headers: head.forwarded, buffered };
    let answer = Box::pin(relay::attempt_until_committed(shard, client, account, &mut outbound)).await?;
    Ok(relay::deliver(shard, client, account, answer, outbound).await?)
}

/// Notes the request's route, which decides the form of its errors, and gives it its id.
fn identify(client: &mut Client, account: &mut Account<'_>, head: &mut RequestHead) {
    account.route = Route::at(&head.path);
    account.request_id = head.request_id.take().unwrap_or_else(|| format!("{:032x}", account.id));
    write_field(&mut head.forwarded, "x-request-id", &account.request_id);
    write_field(&mut client.reply_headers, "x-request-id", &account.request_id);
    if account.dialect() == Dialect::Messages {
        // Where Anthropic's SDKs look for it.
        write_field(&mut client.reply_headers, "request-id", &account.request_id);
    }
}

/// Small bodies are read here, and large ones by a worker while this shard's other streams go on.
async fn prepare(
    shard: &Shard,
    client: &mut Client,
    table: Arc<Table>,
    tenant: &Arc<Tenant>,
    route: &'static Route,
    body: Vec<u8>,
) -> Result<Call, Stop> {
    if body.len() <= shard.settings.max_inline_body {
        return Ok(call::prepare(&table, tenant, route, &body, None)?);
    }
    let workers = &shard.gateway.workers;
    let place = workers.reserve(body.len(), tenant.has_neighbours.then_some(&tenant.state.worker_backlog));
    let skip_tokenizing = place.is_none().then_some(Fallback::WorkersBusy);
    if place.is_none() && body.len() <= MAX_INLINE_ESTIMATE_BYTES {
        return Ok(call::prepare(&table, tenant, route, &body, skip_tokenizing)?);
    }
    let tenant = Arc::clone(tenant);
    let job = workers.run(place, move || call::prepare(&table, &tenant, route, &body, skip_tokenizing));
    match client.attend(Instant::now() + MAX_HELPER_WAIT, job).await? {
        Some(Ok(prepared)) => Ok(prepared?),
        _ => Err(ApiError::new(Code::Internal, "The worker that was reading the body failed.").into()),
    }
}

async fn reserve_quota(
    client: &mut Client,
    account: &mut Account<'_>,
    tenant: &Tenant,
    call: &Call,
) -> Result<(), Stop> {
    let pool = &call.model.pool;
    let cost = pool.pricing.cost(&call.demand, call.fallback.is_some(), pool.max_model_len());
    let outcome = client.attend(account.received + MAX_HELPER_WAIT, tenant.quota.reserve(cost)).await?;
    let outcome = outcome.unwrap_or(Err(scheduler::quota::Denial::Unavailable));
    let reservation = outcome.map_err(|denial| cost::refusal(denial, cost))?;
    cost::write_standing(&mut client.reply_headers, reservation.standing());
    account.reservation = Some(reservation);
    Ok(())
}

/// For a balancer that can only probe the port that it sends clients to. It needs no key.
async fn report_readiness(
    shard: &Shard,
    client: &mut Client,
    account: &mut Account<'_>,
    table: &Table,
) -> Result<(), Stop> {
    let is_ready = table.unready.is_none() && shard.gateway.phase().is_ready();
    let (status, body) = if is_ready { (200, r#"{"ready":true}"#) } else { (503, r#"{"ready":false}"#) };
    reply(client, account, status, body).await
}

/// Answers without a replica.
async fn reply(client: &mut Client, account: &mut Account<'_>, status: u16, body: &str) -> Result<(), Stop> {
    account.complete(status);
    Ok(client.reply(status, &[], body.as_bytes()).await?)
}

/// `id` is for a request whose head could not be read.
pub async fn refuse(client: &mut Client, id: u128, dialect: Dialect, error: &ApiError) -> Result<(), Left> {
    if client.reply_headers.is_empty() {
        write_field(&mut client.reply_headers, "x-request-id", format!("{id:032x}"));
    }
    client.reply(error.status, &error.headers, dialect.error_body(error).as_bytes()).await
}
