//! A request's way through the gateway.

use std::net::TcpStream;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;

use super::connection::Connection;
use super::door::{Entry, Ticket};
use super::driver::drive;
use super::exchange::Exchange;
use super::history;
use super::inquiry;
use super::limits;
use super::received::Received;
use super::shard::Shard;
use super::sign_in::find_person;
use crate::api::cors;
use crate::api::dialect::Dialect;
use crate::api::error::{ApiError, Code};
use crate::api::route::{self, Route, Target};
use crate::api::service_tier;
use crate::buffers::Share;
use crate::clock;
use crate::limits::allowance;
use crate::prompt::{self, Fallback};
use crate::relay::{Account, Ending, Left, OpenRequest, Order, Relay, Stop};
use crate::reporting::trace;
use crate::table::Table;
use crate::table::tenant::Caller;
use crate::vllm;
use crate::wire::http::body::Framing;
use crate::wire::http::fields::write_field;
use crate::wire::http::request::{Method, RequestHead};

/// The buffer budget and Redis's timeout bound these waits, so only a stalled thread can reach this.
const MAX_HELPER_WAIT: Duration = Duration::from_secs(120);
/// A prompt that has waited this long for a worker is only estimated, so that the others catch up.
const MAX_TOKENIZING_WAIT: Duration = Duration::from_secs(2);
/// A new connection that stays silent for this long would make room for another.
const FIRST_BYTE_GRACE: Duration = Duration::from_secs(1);

/// Answers a connection's requests in order, until one side is done with it.
pub async fn serve_connection(shard: &Rc<Shard>, stream: TcpStream) -> Result<(), Left> {
    // Boxed, so that an idle connection carries neither a handshake's state nor a request's.
    let mut connection = Box::pin(Connection::open(shard, stream)).await?;
    let mut grace = FIRST_BYTE_GRACE;
    loop {
        connection.await_request(grace).await?;
        Box::pin(answer(shard, Exchange::new(&mut connection))).await?;
        grace = connection.limits.head_timeout;
    }
}

pub async fn turn_away(shard: &Shard, stream: TcpStream) -> Result<(), Left> {
    let mut connection = Connection::open(shard, stream).await?;
    let error = ApiError::new(Code::TooManyConnections, "Every shard is at its max_connections.")
        .with_retry_after(Duration::from_secs(1));
    let mut exchange = Exchange::new(&mut connection);
    refuse(&mut exchange, shard.new_id(), Dialect::default(), &error).await?;
    exchange.finish().await
}

pub async fn answer(shard: &Rc<Shard>, mut exchange: Exchange<'_, '_>) -> Result<(), Left> {
    let busy = shard.handle().count_request();
    let mut request = OpenRequest::new(Account::open(
        Rc::clone(&shard.stats),
        Rc::clone(&shard.latest),
        shard.new_id(),
        clock::now(),
    ));
    let mut served = serve(shard, &mut exchange, &mut request).await;
    if let Err(stop) = &mut served {
        if let Stop::Error(error) = stop {
            request.account.sender.asked = error.asked.take();
        }
        request.account.end(Ending::of(stop));
    }
    let id = request.account.id;
    let dialect = request.account.dialect();
    drop(request);
    match served {
        Ok(()) => {}
        Err(Stop::Left) => return Err(Left),
        Err(Stop::Error(error)) => Box::pin(refuse(&mut exchange, id, dialect, &error)).await?,
    }
    drop(busy);
    exchange.finish().await
}

async fn serve(shard: &Rc<Shard>, exchange: &mut Exchange<'_, '_>, request: &mut OpenRequest) -> Result<(), Stop> {
    // Boxed, so that a long stream does not carry what it took to get here.
    let order = match Box::pin(accept(shard, exchange, &mut request.account)).await? {
        Accepted::Order(order) => order,
        Accepted::Reply(status, body) => {
            request.account.end(Ending::Answered(status));
            return Ok(exchange.reply(status, &[], body).await?);
        }
        Accepted::Served => {
            request.account.end(Ending::Answered(200));
            return Ok(());
        }
    };
    if let Some(line) = &request.account.line {
        line.note_accepted();
    }
    let relay = Relay::new(request, order, exchange.connection.limits, clock::now());
    drive(shard, exchange, relay).await
}

enum Accepted {
    Order(Box<Order>),
    /// An answer that needs no replica.
    Reply(u16, Bytes),
    /// A call about keys, files or batches, which has had its reply.
    Served,
}

/// All that comes before a replica: the head, the key, the body, the prompt's tokens and the quota.
async fn accept(shard: &Shard, exchange: &mut Exchange<'_, '_>, account: &mut Account) -> Result<Accepted, Stop> {
    let table = shard.gateway.table.load_full();
    exchange.connection.limits = table.limits;
    let mut head = exchange.read_head(clock::instant_of(account.started)).await?;
    identify(exchange, account, &mut head, &table);
    if cors::write_headers(&table.cors_origins, &head, &mut exchange.reply_headers)? {
        return Ok(Accepted::Reply(200, Bytes::new()));
    }
    // For a balancer that can only probe the port that it sends clients to. This needs no key.
    if head.path == "/readyz" && matches!(head.method, Method::Get | Method::Head) {
        let is_ready = shard.gateway.unready().is_none();
        let status = if is_ready { 200 } else { 503 };
        return Ok(Accepted::Reply(status, format!(r#"{{"ready":{is_ready}}}"#).into()));
    }

    let person = match &table.sign_in {
        Some(checker) => find_person(exchange.connection, &**checker, &mut head, account.sender.address).await?,
        None => None,
    };
    let keys = shard.gateway.keys.load();
    let mut caller = match person {
        Some(person) => keys.admit(&person)?,
        None => match keys.authenticate(&head.keys) {
            Ok(caller) => caller.clone(),
            Err(error) => {
                account.refused_key = keys.recognize(&head.keys).map(Box::new);
                return Err(error.into());
            }
        },
    };
    if account.line.is_some() {
        caller.lower_to_flex();
    }
    let caller = &caller;
    let has_neighbours = keys.has_several_tenants;
    // A slow client must not keep old keys alive.
    drop(keys);
    if let Some(last_use) = &caller.last_use {
        last_use.note(SystemTime::now());
    }
    let deadline = clock::instant_of(account.started + MAX_HELPER_WAIT);
    // A tenant that only asks about itself uses nothing, and so gets no record.
    let route = match route::find(&head) {
        Ok(Target::Relayed(route)) => Ok(route),
        Ok(Target::Usage) if !head.query.is_empty() => {
            let report = Box::pin(history::ask(exchange.connection, caller, head.query)).await?;
            return Ok(Accepted::Reply(200, report));
        }
        Ok(Target::Usage) => {
            let report = exchange.connection.attend(deadline, Box::pin(report_usage(caller, &table))).await?;
            let report = report.ok_or_else(allowance::unavailable)?;
            return Ok(Accepted::Reply(200, report.to_string().into()));
        }
        Ok(Target::Models(name)) => match table.show_models(name.as_deref(), &caller.tenant) {
            Ok(models) => return Ok(Accepted::Reply(200, models.to_string().into())),
            Err(error) => Err(error),
        },
        Ok(Target::Keys(named_key)) => {
            Box::pin(super::keys::serve(exchange, &head, caller, account.sender.address, named_key)).await?;
            return Ok(Accepted::Served);
        }
        Ok(Target::Batches) => match shard.gateway.desk.get() {
            Some(desk) => {
                Box::pin(inquiry::serve(exchange, desk, &head, caller)).await?;
                return Ok(Accepted::Served);
            }
            None => Err(route::no_batches(&head.path)),
        },
        Err(error) => Err(error),
    };
    account.assign(caller, table.journal.as_ref())?;
    let route = route?;
    if let Framing::Length(declared) = head.framing {
        account.sender.body_bytes = declared as usize;
    }
    limits::note_first_pool(&caller.tenant, &table);
    let let_in = async {
        let checked = exchange.connection.attend(deadline, limits::check_head(caller, &table, route)).await?;
        let holdings = checked.ok_or_else(allowance::unavailable)??;
        // Last, so that what a tenant's own limits refuse takes no place from the others.
        Ok((pass_door(exchange.connection, caller, account).await?, holdings))
    };
    let (hurry, mut holdings) = match let_in.await {
        Ok(let_in) => let_in,
        Err(stop) => {
            exchange.pass_over_body(&head);
            return Err(stop);
        }
    };

    if let Some(session) = &head.session_id {
        write_field(&mut head.forwarded, vllm::SESSION_HEADER, caller.tenant.private_id(session));
    }
    let own_buffers = has_neighbours.then_some(&caller.tenant.state.buffered);
    let share = Share::new(&shard.gateway.buffered, own_buffers, table.limits.max_buffered);
    let body = exchange.read_body(&head, share.sibling()).await?;
    account.received = clock::now();
    account.sender.body_bytes = body.len();
    let body = Received { bytes: body, coding: head.coding, multipart_type: head.multipart_type };
    let Prepared { mut order, caller, refusal } =
        prepare(exchange.connection, table, caller.clone(), route, body, share, hurry).await?;
    order.headers = head.forwarded;
    order.session = head.session_name;
    if order.is_flex() {
        account.lower_to_flex();
    }
    if let Some(tier) = &caller.tier {
        exchange.reply_headers.extend_from_slice(&tier.header);
    }
    account.note_order(&mut order);
    if let Some(refusal) = refusal {
        return Err(refusal.into());
    }

    let deadline = clock::instant_of(account.received + MAX_HELPER_WAIT);
    let reserved = exchange.connection.attend(deadline, limits::reserve(&caller, &order, &mut holdings)).await?;
    reserved.ok_or_else(allowance::unavailable)??;
    holdings.write_standing(&mut exchange.reply_headers);
    account.hold(holdings, clock::now());
    Ok(Accepted::Order(order))
}

/// Waits while the shard is behind, and says whether the request must then be hurried.
async fn pass_door(
    connection: &mut Connection<'_>,
    caller: &Caller,
    account: &mut Account,
) -> Result<Option<Fallback>, Stop> {
    let tier = caller.tier_rules().unwrap_or_default();
    match connection.shard.door.knock(caller.tenant.id, tier.priority, tier.max_queue.is_some()) {
        Entry::Now => Ok(None),
        Entry::Later(ticket) => Box::pin(wait_at_door(connection, ticket, tier.max_queue, account)).await,
        Entry::Refused => Err(too_far_behind()),
    }
}

async fn wait_at_door(
    connection: &mut Connection<'_>,
    mut ticket: Ticket<'_>,
    max_queue: Option<Duration>,
    account: &mut Account,
) -> Result<Option<Fallback>, Stop> {
    let max_backlog = connection.shard.handle().settings.max_backlog;
    let since = Instant::now();
    let deadline = since + max_backlog.max(max_queue.unwrap_or_default());
    let called = connection.attend_unread(deadline, &mut ticket.call).await;
    account.backlog = since.elapsed();
    let Some(Ok(is_flooding)) = called? else {
        ticket.expire();
        return Err(too_far_behind());
    };
    let is_behind = is_flooding || account.backlog > max_backlog / 4;
    Ok(is_behind.then_some(Fallback::Behind))
}

fn too_far_behind() -> Stop {
    let error = ApiError::new(Code::GatewayBusy, "The gateway has more requests than its cores can take.");
    error.with_retry_after(Duration::from_secs(1)).into()
}

async fn report_usage(caller: &Caller, table: &Table) -> serde_json::Value {
    let mut report = caller.tenant.allowance.report(table.started()).await;
    report["object"] = "usage".into();
    report["tenant"] = (*caller.tenant.name).into();
    report["key_id"] = caller.key_id.as_deref().into();
    if let Some(own) = &caller.allowance {
        report["key"] = own.report(table.started()).await;
    }
    if let Some(parents) = &caller.parent_allowance {
        report["parent_key"] = parents.report(table.started()).await;
    }
    report
}

/// Notes who sent the request, and its route, which decides the form of its errors. Gives the request its id
/// and its trace.
fn identify(exchange: &mut Exchange, account: &mut Account, head: &mut RequestHead, table: &Table) {
    let sender = &mut account.sender;
    sender.address = Some(table.proxies.client(exchange.connection.peer, &head.forwarded_for));
    sender.agent = head.agent.take();
    sender.trace = trace::join(head.traceparent.as_deref(), table.tracer.as_deref());
    if let Some(sampled) = sender.trace.filter(|trace| trace.span.is_some()) {
        sender.head = Some(trace::note_head(head, sampled, exchange.connection.input.is_secure()));
        account.tracer.clone_from(&table.tracer);
    } else if let Some(traceparent) = &head.traceparent {
        write_field(&mut head.forwarded, "traceparent", traceparent);
    }
    if let Some(line) = &exchange.connection.line {
        head.keys = [line.key, None];
        account.sender.address = None;
        account.line = Some(Arc::clone(line));
    }
    account.route = Route::at(&head.path);
    // The replica never gets a client's id, since it aborts every request that has the same.
    let own_id = format!("{:032x}", account.id);
    write_field(&mut head.forwarded, "x-request-id", &own_id);
    account.request_id = head.request_id.take().unwrap_or(own_id);
    write_field(&mut exchange.reply_headers, "x-request-id", &account.request_id);
    if account.dialect() == Dialect::Messages {
        // Where Anthropic's SDKs look for it.
        write_field(&mut exchange.reply_headers, "request-id", &account.request_id);
    }
}

/// An order that its pool refuses comes back too, so that it counts there.
struct Prepared {
    order: Box<Order>,
    /// In the tier that the body asks for.
    caller: Caller,
    refusal: Option<ApiError>,
}

/// Small bodies are read here, and large ones by a worker while this shard's other streams go on.
async fn prepare(
    connection: &mut Connection<'_>,
    table: Arc<Table>,
    mut caller: Caller,
    route: &'static Route,
    body: Received,
    share: Share,
    hurry: Option<Fallback>,
) -> Result<Prepared, Stop> {
    let shard = connection.shard;
    let tenant = caller.tenant.id;
    let asked = Instant::now();
    let has_neighbours = shard.gateway.keys.load().has_several_tenants;
    let is_quick = body.is_quick_to_read(shard.handle().settings.max_inline_body);
    let has_time = || !has_neighbours || shard.reading_time.borrow_mut().is_left_for(tenant, asked);
    let is_read_here = is_quick && has_time();
    let work = async move {
        let is_late = !is_read_here && asked.elapsed() > MAX_TOKENIZING_WAIT;
        let hurry = hurry.or(is_late.then_some(Fallback::WorkersBusy));
        let call = body.read(route, &table.limits, &share).await?;
        if service_tier::asks_for_flex(&call) {
            caller.lower_to_flex();
        }
        let mut order = Order::new(call, &table, &caller, share, clock::now())?;
        let bound = match limits::check_model(&caller, &order.model, route) {
            Ok(()) => order.bind(&table, hurry, clock::now()).await,
            Err(refusal) => Err(refusal),
        };
        Ok::<_, ApiError>(Prepared { order, caller, refusal: bound.err() })
    };
    if is_read_here {
        let prepared = prompt::finish(work);
        if has_neighbours {
            shard.reading_time.borrow_mut().charge(tenant, asked.elapsed());
        }
        return Ok(prepared?);
    }
    match connection.attend(asked + MAX_HELPER_WAIT, shard.gateway.workers.run(tenant, work)).await? {
        Some(Ok(prepared)) => Ok(prepared?),
        _ => Err(ApiError::worker_failed().into()),
    }
}

/// `id` is for a request whose head could not be read.
async fn refuse(exchange: &mut Exchange<'_, '_>, id: u128, dialect: Dialect, error: &ApiError) -> Result<(), Left> {
    if exchange.reply_headers.is_empty() {
        write_field(&mut exchange.reply_headers, "x-request-id", format!("{id:032x}"));
    }
    exchange.reply(error.status, &error.headers, dialect.error_body(error).into()).await
}
