//! A request's way through the gateway.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::account::Account;
use crate::api::call::{self, Call};
use crate::api::error::{ApiError, Code};
use crate::api::route::{self, Route, Target};
use crate::client::{Client, Left, Stop};
use crate::event_loop::Shard;
use crate::http::fields::write_field;
use crate::prompt::Fallback;
use crate::relay;
use crate::table::Table;

/// The worker pool's backlog is bounded, so only a stalled worker can reach this.
const MAX_WORKER_WAIT: Duration = Duration::from_secs(120);

/// Answers a connection's requests in order, until one side is done with it.
pub async fn serve_connection(shard: &Rc<Shard>, mut client: Client) -> Result<(), Left> {
    loop {
        client.await_request().await?;
        let started = Instant::now();
        let mut account = Account::open(shard, started);
        // Boxed, so that an idle connection does not carry a request's state.
        match Box::pin(serve(shard, &mut client, &mut account, started)).await {
            Ok(()) => drop(account),
            Err(Stop::Left) => {
                account.cancel();
                return Err(Left);
            }
            Err(Stop::Error(error)) => {
                account.fail(&error);
                drop(account);
                refuse(shard, &mut client, &error).await?;
            }
        }
        if !client.keeps_alive() {
            client.close().await;
            return Ok(());
        }
    }
}

async fn serve(
    shard: &Rc<Shard>,
    client: &mut Client,
    account: &mut Account<'_>,
    started: Instant,
) -> Result<(), Stop> {
    let table = shard.gateway.table.load_full();
    client.limits = table.limits;
    let mut head = client.read_head(started).await?;
    let request_id = head.request_id.take().unwrap_or_else(|| shard.new_id());
    write_field(&mut client.reply_headers, "x-request-id", &request_id);
    write_field(&mut head.forwarded, "x-request-id", &request_id);
    let route = match route::find(&head)? {
        Target::Relayed(route) => route,
        Target::Models => {
            account.complete();
            return Ok(client.reply(200, &[], table.list_models().to_string().as_bytes()).await?);
        }
    };
    let body = client.read_body(&head).await?;
    let received = Instant::now();
    let call = prepare(shard, client, table, route, body).await?;
    account.note_call(&call, received);
    let answer = relay::attempt_until_committed(shard, client, account, call, head.forwarded).await?;
    Ok(relay::deliver(shard, client, account, answer).await?)
}

/// Small bodies are read here, and large ones by a worker while this shard's other streams go on.
async fn prepare(
    shard: &Shard,
    client: &mut Client,
    table: Arc<Table>,
    route: &'static Route,
    body: Vec<u8>,
) -> Result<Call, Stop> {
    if body.len() <= shard.settings.max_inline_body {
        return Ok(call::prepare(&table, route, &body, None)?);
    }
    let workers = &shard.gateway.workers;
    let Some(place) = workers.reserve(body.len()) else {
        return Ok(call::prepare(&table, route, &body, Some(Fallback::WorkersBusy))?);
    };
    let job = workers.run(place, move || call::prepare(&table, route, &body, None));
    match client.attend(Instant::now() + MAX_WORKER_WAIT, job).await? {
        Some(Ok(prepared)) => Ok(prepared?),
        _ => Err(ApiError::new(Code::Internal, "The worker that was reading the body failed.").into()),
    }
}

pub async fn refuse(shard: &Shard, client: &mut Client, error: &ApiError) -> Result<(), Left> {
    if client.reply_headers.is_empty() {
        write_field(&mut client.reply_headers, "x-request-id", shard.new_id());
    }
    client.reply(error.status, &error.headers, error.to_json().as_bytes()).await
}
