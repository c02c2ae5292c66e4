//! Drives the relay through random orders of events, as replicas, clients and a shutdown could cause them.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use scheduler::adapters::{AdapterId, Source};
use scheduler::candidate::Candidate;
use scheduler::engine::{Engine, Role, Rotation};
use scheduler::quota::Contract;
use scheduler::request::{Request, Tier};
use scheduler::review::Review;
use scheduler::router::{Refusal, admit};
use scheduler::{Scheduler, Time};
use serde_json::{Value, json};

use super::*;
use crate::api::call::Call;
use crate::api::error::{ApiError, Code};
use crate::api::route::Route;
use crate::buffers::{BufferedBytes, Share};
use crate::limits::allowance::{Allowance, Holdings};
use crate::limits::quota::Quota;
use crate::limits::weights::Weights;
use crate::prompt::finish;
use crate::reporting::journal::{Journal, OnFailure};
use crate::reporting::record::{AttemptEnd, Outcome, Record};
use crate::settings::Limits;
use crate::table::Table;
use crate::table::alias::Alias;
use crate::table::pool::{Adapter, Dispatch, Endpoint, Model, Peer, Pool, Replicas};
use crate::table::tenant::{Caller, Tenant};
use crate::table::waiting::WaitingRoom;
use crate::wire::http::response;

const BURST: u64 = 100_000;
const PROMPT_TOKENS: u64 = 7;

fn model(random: &mut Rng, pool: &str) -> Arc<Model> {
    let mut replicas = Replicas::default();
    for index in 0..random.usize(..5) {
        let candidate = Candidate::new(Engine::new(format!("replica-{index}")), None);
        let (peer, adapter_needs) =
            (Peer { address: ([127, 0, 0, 1], 1).into(), tls: None }, futures_channel::mpsc::unbounded().0);
        let endpoint = Endpoint { peer, base_path: String::new(), headers: Vec::new(), adapter_needs };
        // One without an endpoint has been removed since the snapshot.
        replicas.endpoints.extend((random.u8(..10) > 0).then(|| (candidate.engine.id, Arc::new(endpoint))));
        let role = if random.u8(..3) == 0 { Role::Prefill } else { Role::Decode };
        replicas.has_prefillers |= role == Role::Prefill;
        // One on trial is due a test, so it is chosen however small the prompt is.
        let rotation = if role == Role::Prefill { Rotation::Trial } else { Rotation::In };
        replicas.candidates.push(Candidate { adapter_slots: Some(1), role, rotation, ..candidate });
    }
    let dispatch = Dispatch {
        replicas: Arc::new(Arc::new(replicas).into()),
        scheduler: Scheduler::new(|| {}),
        waiting_room: WaitingRoom::new(crossbeam::channel::unbounded().0),
        retry_credit: Default::default(),
    };
    let pool = Pool {
        name: pool.into(),
        tokenizer: None,
        media_tokens: 0,
        weights: Weights {
            token_weight: 1.0,
            cached_token_weight: 1.0,
            default_output_tokens: 100,
            max_output_tokens: None,
        },
        retry_policy: Default::default(),
        resumes: random.bool(),
        dispatch: Arc::new(dispatch),
    };
    let source = Source { name: "m".into(), path: "/m".into() };
    let adapter = (random.u8(..4) == 0).then(|| Adapter { source, tenants: ["tenant".to_owned()].into() });
    Arc::new(Model { name: "m".into(), served_name: "m".into(), cache_name: "m".into(), adapter, pool: Arc::new(pool) })
}

fn tenant() -> Arc<Tenant> {
    let contract = Contract { tokens_per_second: Some(0.0), burst_tokens: Some(BURST), max_in_flight: Some(1) };
    Arc::new(Tenant {
        name: "tenant".into(),
        id: Default::default(),
        tier: Some(Tier::default()),
        tokens_per_event: None,
        pools: None,
        salt: String::new(),
        shares_cache: true,
        is_anonymous: false,
        tier_name: None,
        tariff: None,
        allowance: Allowance {
            is_of_key: false,
            quota: Arc::new(Quota::in_process(contract)),
            requests: None,
            budget: None,
            meter: Arc::default(),
        },
        state: Default::default(),
    })
}

/// What a replica would send for one request: a head and a body, with what may be wrong in either.
struct Script {
    head: String,
    body: Vec<u8>,
    /// The bytes after which the engine has said that the answer is complete.
    complete_at: usize,
    sent: usize,
}

fn script(random: &mut Rng, is_streamed: bool) -> Script {
    let status = *random.choice(&[200, 200, 200, 200, 200, 200, 302, 400, 404, 500, 503]).unwrap();
    let tokens = random.usize(1..6);
    let usage = json!({"prompt_tokens": PROMPT_TOKENS, "completion_tokens": tokens});
    if status != 200 || is_streamed == (random.u8(..20) == 0) {
        let answer = json!({"choices": [{"message": {"content": "word"}}], "usage": usage, "kv_transfer_params": {"remote_block_ids": []}}).to_string();
        let is_answer = random.u8(..8) > 0;
        let body = if is_answer { answer.into_bytes() } else { b"<html>".to_vec() };
        let complete_at = if is_answer && status == 200 { body.len() } else { usize::MAX };
        return Script { head: format!("HTTP/1.1 {status} X\r\n\r\n"), body, complete_at, sent: 0 };
    }
    let has_running_usage = random.bool();
    let choice = |tokens: usize, choice| {
        let usage = has_running_usage.then(|| json!({"prompt_tokens": PROMPT_TOKENS, "completion_tokens": tokens}));
        json!({"id": "a", "created": 1, "choices": [choice], "usage": usage}).to_string()
    };
    let mut events = vec![choice(0, json!({"delta": {"role": "assistant"}}))];
    events.extend((1..tokens).map(|sent| choice(sent, json!({"delta": {"content": "word"}}))));
    events.push(choice(tokens, json!({"delta": {"content": "last"}, "finish_reason": "stop"})));
    events.extend([json!({"choices": [], "usage": usage}).to_string(), "[DONE]".to_owned()]);
    let fault_at = random.usize(..2 * events.len());
    if fault_at < events.len() {
        events.truncate(fault_at);
        events.extend(
            random.choice([Some(r#"{"error":{"code":500}}"#), Some("nonsense"), None]).flatten().map(str::to_owned),
        );
    }
    let body: String = events.iter().map(|event| format!("data: {event}\n\n")).collect();
    let complete_at = body.find("stop").unwrap_or(usize::MAX);
    Script {
        head: "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n".into(),
        body: body.into(),
        complete_at,
        sent: 0,
    }
}

/// What the two ends saw.
#[derive(Default)]
struct Seen {
    stream: String,
    heads: u32,
    requests_sent: u32,
    was_completed: bool,
}

fn drive(mut relay: Relay, random: &mut Rng, now: &mut Time) -> (Last, Seen) {
    let (mut seen, mut action, mut answer) = (Seen::default(), None, None);
    for _ in 0..10_000 {
        action = relay.action.take().or(action);
        *now += Duration::from_millis(random.u64(..80));
        let has_output = !relay.outbox.is_empty();
        if has_output {
            seen.heads += u32::from(relay.stream_headers.take().is_some());
            seen.stream += str::from_utf8(&std::mem::take(&mut relay.outbox)).unwrap();
        }
        let event = match (action.take_if(|action| matches!(action, Action::End(_))), random.u8(..100)) {
            (Some(Action::End(last)), _) => return (last, seen),
            (_, 0) => Event::Stop(Stop::Left),
            _ if has_output => Event::Written,
            (_, 1) => Event::Stop(ApiError::new(Code::ShuttingDown, "").into()),
            (_, 2..10) => {
                *now = relay.deadline().max(*now + Duration::from_secs(*random.choice(&[0, 0, 0, 1000]).unwrap()));
                Event::Timeout
            }
            (_, luck) => match action.take().expect("each outcome leads to an action") {
                Action::Queue(..) => {
                    Event::Admitted(Err(Refusal::Overloaded { retry_after: Duration::ZERO, obstacle: None }))
                }
                Action::Bind(mut moving) => {
                    let Moving { order, caller, holdings } = &mut *moving;
                    finish(order.bind(&Table::default(), None, Time::ZERO)).unwrap();
                    finish(caller.tenant.allowance.reserve(order.cost(), 1.0, holdings)).unwrap();
                    Event::Bound(moving)
                }
                Action::LoadAdapter(..) => Event::Loaded(luck > 20),
                Action::Send(..) if luck < 20 => Event::Stop(ApiError::new(Code::ReplicaUnreachable, "").into()),
                Action::Send(_, pieces) => {
                    let message = String::from_utf8(Vec::from(pieces).concat()).unwrap();
                    let body = serde_json::from_str::<Value>(message.split_once("\r\n\r\n").unwrap().1).unwrap();
                    relay.handle(Event::Sent, *now);
                    seen.requests_sent += 1;
                    let head = &answer.insert(script(random, body["stream"] == true)).head;
                    Event::Head(response::parse(head.as_bytes()).unwrap().unwrap().0)
                }
                Action::Read(_) if luck < 13 => Event::Read(Err(ApiError::replica_failed("it closed"))),
                Action::Read(_) => {
                    let Script { body, complete_at, sent, .. } = answer.as_mut().unwrap();
                    let end = body.len().min(*sent + random.usize(..200));
                    relay.handle_bytes(&body[std::mem::replace(sent, end)..end]);
                    seen.was_completed |= end >= *complete_at;
                    Event::Read(Ok(end == body.len()))
                }
                Action::CatchUp => Event::CaughtUp,
                Action::End(_) => unreachable!(),
            },
        };
        relay.handle(event, *now);
    }
    panic!("the relay never ended");
}

fn order(call: Call, models: &[Arc<Model>], tenant: Arc<Tenant>, budget: &BufferedBytes) -> Box<Order> {
    let alias = Alias {
        sides: vec![(Arc::clone(&models[0]), 1.0)],
        fallback: models[1..].to_vec(),
        defaults: Default::default(),
    };
    let table = Table { aliases: [("m".to_owned(), alias)].into(), ..Table::default() };
    let mut order =
        Order::new(call, &table, &Caller::new(&tenant, None), Share::new(budget, None, usize::MAX), Time::ZERO)
            .unwrap();
    finish(order.bind(&table, None, Time::ZERO)).map(|()| order).unwrap()
}

fn run(seed: u64) -> (Arc<Record>, Seen) {
    let (random, mut now) = (&mut Rng::with_seed(seed), Time::from_secs(10));
    let models = Vec::from_iter(["own", "spare"][..random.usize(1..=2)].iter().map(|pool| model(random, pool)));
    let (tenant, budget, journal) = (tenant(), BufferedBytes::default(), Journal::new(8, OnFailure::Refuse));
    let (route, is_streamed) = (Route::at("/v1/chat/completions").unwrap(), random.u8(..4) > 0);
    let body = json!({"model": "m", "messages": [{"role": "user", "content": "Hello"}], "stream": is_streamed, "max_tokens": 9});
    let mut order =
        order(Call::read(route, &[], body.to_string().into(), 8).unwrap(), &models, Arc::clone(&tenant), &budget);
    let (mut account, mut holdings) =
        (Account::open(Rc::new(RefCell::default()), Rc::default(), 1, now), Holdings::default());
    account.assign(&Caller::new(&tenant, None), Some(&journal)).unwrap();
    account.note_order(&mut order);
    account.route = Some(route);
    tenant.allowance.reserve(order.cost(), 1.0, &mut holdings).now_or_never().unwrap().unwrap();
    account.hold(holdings, now);
    let (cost, dispatch, quota) = (order.cost(), &models[0].pool.dispatch, &tenant.allowance.quota);
    // It takes a replica's only slot, so that a request for another adapter may have to wait.
    let rival = Request { adapter: Some(AdapterId::new("rival", "/")), ..Request::new(Arc::clone(&order.demand), now) };
    let rival = random.bool().then(|| admit(&dispatch.scheduler, &dispatch.replicas.load().candidates, &rival, now));

    let limits =
        Limits { begin_stream_after: random.bool().then_some(Duration::from_millis(100)), ..Limits::default() };
    let (last, seen) = drive(Relay::new(&mut account, order, limits, now), random, &mut now);
    let is_success = matches!(last, Last::Answer(..)) || seen.stream.ends_with("data: [DONE]\n\n");
    assert!(!matches!(last, Last::Stop(Stop::Error(_))) || seen.heads == 0, "an error's status follows a stream's");
    assert!(!matches!(last, Last::Events { .. }) || is_success != seen.stream.contains("\"error\""), "{}", seen.stream);
    drop((last, account, rival));

    let record = journal.pop().expect("there is a record");
    assert!(journal.pop().is_none() && journal.held() == 1 && seen.heads <= 1);
    assert_eq!(record.outcome == Outcome::Completed, is_success);
    assert!(!is_success || seen.was_completed, "a success was invented");
    assert!(seen.requests_sent > 0 || record.usage.input_tokens + record.usage.output_tokens == 0, "nothing was done");
    assert!(record.usage.output_tokens >= seen.stream.matches("\"word\"").count() as u64, "output was had for free");
    assert!(!seen.stream.contains("prompt_tokens\":"), "counts that were not asked for: {}", seen.stream);

    assert!(
        record.attempt_log.iter().all(|leg| leg.end != AttemptEnd::Open)
            && record.attempts >= seen.requests_sent.min(1)
    );

    assert_eq!((budget.used(), quota.in_flight()), (0, 0));
    for dispatch in models.iter().map(|model| &model.pool.dispatch) {
        // A lease that nobody read has lapsed by then.
        Review::default().run(&dispatch.scheduler, &mut [], now + Duration::from_secs(30));
        assert!(dispatch.replicas.load().candidates.iter().all(|it| it.engine.ledger.load() == Default::default()));
    }
    let left = quota.reserve(cost).now_or_never().unwrap().unwrap().standing().tokens.unwrap().remaining_tokens;
    assert_eq!(
        BURST - left - cost.tokens,
        record.usage.input_tokens + record.usage.output_tokens,
        "the quota follows the bill"
    );
    (record, seen)
}

#[test]
fn any_order_of_events_leaves_one_true_record_and_holds_nothing() {
    let mut endings = BTreeSet::new();
    for seed in 0..6_000 {
        let (record, seen) = std::panic::catch_unwind(|| run(seed)).unwrap_or_else(|_| panic!("seed {seed}"));
        endings.insert(format!("{} {}", record.outcome.name(), record.error_code.unwrap_or("")));
        endings.extend(
            (record.outcome == Outcome::Completed && record.estimated && seen.requests_sent > 1)
                .then(|| "resumed".into()),
        );
        let parts = Vec::from_iter(record.attempt_log.iter().map(|leg| leg.part));
        endings.extend(
            (record.outcome == Outcome::Completed).then(|| format!("{parts:?} after {} moves", record.moves.len())),
        );
        endings.extend(seen.stream.contains(": keep-alive").then(|| "kept alive".into()));
    }
    let expected = [
        "completed ",
        "cancelled ",
        "resumed",
        "kept alive",
        "[Whole] after 1 moves",
        "[Prefill, Decode] after 0 moves",
        "[Prefill, Whole] after 0 moves",
        "[Prefill, Decode, Whole] after 0 moves",
        "rejected no_healthy_replica",
        "rejected overloaded",
        "failed adapter_unavailable",
        "failed engine_error",
        "failed replica_failed",
        "failed replica_timeout",
        "failed replica_unreachable",
        "failed shutting_down",
    ];
    assert!(expected.iter().all(|ending| endings.contains(*ending)), "{endings:?}");
}

#[test]
fn a_prompt_has_other_hashes_under_another_adapter_or_salt() {
    let hashes = |cache_name: &str, salt: Option<&str>| {
        let mut model = model(&mut Rng::with_seed(1), "pool");
        Arc::get_mut(&mut model).unwrap().cache_name = cache_name.to_owned();
        let body = json!({"model": "m", "prompt": Vec::from_iter(0..40), "cache_salt": salt}).to_string();
        let call = Call::read(Route::at("/v1/completions").unwrap(), &[], body.into(), 8).unwrap();
        order(call, &[model], tenant(), &BufferedBytes::default()).demand.prompts[0].hashes.clone()
    };
    let all = [hashes("a", None), hashes("a", None), hashes("b", None), hashes("a", Some("salt"))];
    assert_eq!(BTreeSet::from_iter(all.concat()).len(), 3 * 2);
}
