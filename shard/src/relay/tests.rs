//! Drives the relay through random orders of events, as replicas, clients and a shutdown could cause them.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use scheduler::adapters::{AdapterId, Source};
use scheduler::candidate::Candidate;
use scheduler::engine::{Engine, Role, Rotation};
use scheduler::quota::{BucketKind, Contract};
use scheduler::request::{Request, Tier};
use scheduler::review::Review;
use scheduler::router::{Admission, Refusal, admit};
use scheduler::{Scheduler, Time};
use serde_json::{Value, json};

use super::*;
use crate::api::call::Call;
use crate::api::defaults::Defaults;
use crate::api::error::{ApiError, Code};
use crate::api::route::Route;
use crate::buffers::{BufferedBytes, Share};
use crate::limits::allowance::{Allowance, Holdings};
use crate::limits::quota::Quota;
use crate::limits::weights::Weights;
use crate::prompt::finish;
use crate::reporting::journal::{Journal, OnFailure};
use crate::reporting::record::{AttemptEnd, Outcome, Part, Record};
use crate::settings::Limits;
use crate::table::Table;
use crate::table::alias::{Alias, AliasSide};
use crate::table::pool::{Adapter, Dispatch, Endpoint, Model, Peer, Pool, Replicas};
use crate::table::tenant::{Caller, Tenant};
use crate::table::tier::NamedTier;
use crate::table::waiting::WaitingRoom;
use crate::vllm::TRANSFER_FIELD;
use crate::wire::http::response;

const BURST: u64 = 100_000;
const PROMPT_TOKENS: u64 = 7;
const ALIAS_TEMPERATURE: f64 = 0.5;

fn model(random: &mut Rng, pool: &str) -> Arc<Model> {
    let mut replicas = Replicas::default();
    for index in 0..random.usize(..5) {
        let candidate = Candidate::new(Engine::new(format!("replica-{index}")), None);
        let peer = Peer { address: ([127, 0, 0, 1], 1).into(), tls: None };
        let adapter_needs = futures_channel::mpsc::unbounded().0;
        let endpoint = Endpoint { peer, base_path: String::new(), headers: Vec::new(), adapter_needs };
        // One without an endpoint has been removed since the snapshot.
        if random.u8(..10) > 0 {
            replicas.endpoints.insert(candidate.engine.id, Arc::new(endpoint));
        }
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
    // Each pool serves the model under its own name.
    let served_name = pool.name.to_string();
    Arc::new(Model { name: "m".into(), served_name, cache_name: "m".into(), adapter, pool: Arc::new(pool) })
}

fn tenant() -> Arc<Tenant> {
    let contract = Contract {
        tokens_per_second: Some(0.0),
        burst_tokens: Some(BURST),
        max_in_flight: Some(1),
        ..Contract::default()
    };
    Arc::new(Tenant {
        name: "tenant".into(),
        id: Default::default(),
        tier: Some(Arc::new(NamedTier::new("tier", Tier::default(), None))),
        flex: Arc::new(NamedTier::new("flex", Tier::default(), None)),
        pools: None,
        salt: String::new(),
        shares_cache: true,
        is_paused: false,
        is_anonymous: false,
        tariff: None,
        allowance: Allowance {
            is_of_key: false,
            quota: Arc::new(Quota::in_process(contract)),
            budget: None,
            meter: Arc::default(),
        },
        state: Default::default(),
    })
}

/// The routes that generate. Chat and completions share a dialect, but not the form of its events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Api {
    Chat,
    Completions,
    Responses,
    Messages,
}

impl Api {
    const ALL: [Self; 4] = [Self::Chat, Self::Completions, Self::Responses, Self::Messages];

    fn route(self) -> &'static Route {
        let path = match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completions => "/v1/completions",
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages",
        };
        Route::at(path).unwrap()
    }

    fn request(self) -> Value {
        match self {
            Self::Chat | Self::Messages => json!({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 9}),
            Self::Completions => json!({"prompt": "Hello", "max_tokens": 9}),
            Self::Responses => json!({"input": "Hello", "max_output_tokens": 9}),
        }
    }

    fn usage(self, tokens: usize) -> Value {
        match self {
            Self::Chat | Self::Completions => json!({"prompt_tokens": PROMPT_TOKENS, "completion_tokens": tokens}),
            Self::Responses | Self::Messages => json!({"input_tokens": PROMPT_TOKENS, "output_tokens": tokens}),
        }
    }

    /// Serves as a first leg's reply too.
    fn whole_answer(self, tokens: usize) -> Value {
        let mut answer = match self {
            Self::Chat => json!({"choices": [{"message": {"content": "word"}}]}),
            Self::Completions => json!({"choices": [{"text": "word"}]}),
            Self::Responses => json!({"output": [], "status": "completed"}),
            Self::Messages => json!({"content": [], "stop_reason": "end_turn"}),
        };
        answer["usage"] = self.usage(tokens);
        answer[TRANSFER_FIELD] = json!({"remote_block_ids": []});
        answer
    }

    fn events(self, tokens: usize, has_running_usage: bool) -> Vec<String> {
        let chunk = |sent: usize, choice: Value| {
            let usage = has_running_usage.then(|| self.usage(sent));
            unnamed_event(json!({"id": "a", "created": 1, "choices": [choice], "usage": usage}))
        };
        let mut events = match self {
            Self::Chat => vec![chunk(0, json!({"delta": {"role": "assistant"}}))],
            Self::Completions => Vec::new(),
            Self::Responses => vec![named_event("response.created", json!({"response": {"id": "a"}}))],
            Self::Messages => vec![named_event("message_start", json!({"message": {"usage": self.usage(0)}}))],
        };
        for sent in 1..=tokens {
            let reason = (sent == tokens).then_some("stop");
            events.push(match self {
                Self::Chat => chunk(sent, json!({"delta": {"content": "word"}, "finish_reason": reason})),
                Self::Completions => chunk(sent, json!({"text": "word", "finish_reason": reason})),
                Self::Responses => named_event("response.output_text.delta", json!({"delta": "word"})),
                Self::Messages => named_event("content_block_delta", json!({"delta": {"text": "word"}})),
            });
        }
        let usage = self.usage(tokens);
        match self {
            Self::Chat | Self::Completions => {
                events.push(unnamed_event(json!({"choices": [], "usage": usage})));
                events.push(unnamed_event("[DONE]"));
            }
            Self::Responses => events.push(named_event("response.completed", json!({"response": {"usage": usage}}))),
            Self::Messages => {
                events
                    .push(named_event("message_delta", json!({"delta": {"stop_reason": "end_turn"}, "usage": usage})));
                events.push(named_event("message_stop", json!({})));
            }
        }
        events
    }

    fn error_event(self) -> String {
        let error = json!({"error": {"code": 500}});
        match self {
            Self::Chat | Self::Completions => unnamed_event(error),
            Self::Responses | Self::Messages => named_event("error", error),
        }
    }

    /// An event by which the engine fails without calling it an error.
    fn fault_event(self, tokens: usize) -> String {
        let usage = self.usage(tokens);
        match self {
            Self::Chat => unnamed_event("nonsense"),
            Self::Completions => unnamed_event(json!({"choices": [{"text": "", "finish_reason": "abort"}]})),
            Self::Responses => {
                named_event("response.completed", json!({"response": {"status": "cancelled", "usage": usage}}))
            }
            Self::Messages => named_event("message_delta", json!({"delta": {"stop_reason": null}, "usage": usage})),
        }
    }

    /// What the engine sends once an answer is complete.
    fn completion_mark(self) -> &'static str {
        match self {
            Self::Chat | Self::Completions => "\"stop\"",
            Self::Responses | Self::Messages => self.last_event(),
        }
    }

    /// How the event starts that tells a client of a success.
    fn last_event(self) -> &'static str {
        match self {
            Self::Chat | Self::Completions => "data: [DONE]",
            Self::Responses => "event: response.completed",
            Self::Messages => "event: message_stop",
        }
    }
}

fn unnamed_event(data: impl Display) -> String {
    format!("data: {data}\n\n")
}

fn named_event(name: &str, data: Value) -> String {
    format!("event: {name}\ndata: {data}\n\n")
}

/// What a replica would send for one request: a head and a body, with what may be wrong in either.
struct Script {
    head: String,
    body: String,
    /// The bytes after which the engine has said that the answer is complete, if it does.
    complete_at: Option<usize>,
    sent: usize,
}

impl Script {
    fn new(random: &mut Rng, api: Api, is_streamed: bool) -> Self {
        let status = *random.choice(&[200, 200, 200, 200, 200, 200, 302, 400, 404, 500, 503]).unwrap();
        let tokens = random.usize(1..6);
        let has_wrong_form = random.u8(..20) == 0;
        if status == 200 && is_streamed != has_wrong_form {
            Self::stream(random, api, tokens)
        } else {
            Self::whole(random, api, tokens, status)
        }
    }

    fn whole(random: &mut Rng, api: Api, tokens: usize, status: u16) -> Self {
        let is_answer = random.u8(..8) > 0;
        let body = if is_answer { api.whole_answer(tokens).to_string() } else { "<html>".to_owned() };
        let complete_at = (is_answer && status == 200).then_some(body.len());
        Self { head: format!("HTTP/1.1 {status} X\r\n\r\n"), body, complete_at, sent: 0 }
    }

    fn stream(random: &mut Rng, api: Api, tokens: usize) -> Self {
        let mut events = api.events(tokens, random.bool());
        let breaks = random.bool();
        if breaks {
            events.truncate(random.usize(..events.len()));
        }
        let mut body = events.concat();
        let complete_at = body.find(api.completion_mark());
        match random.u8(..3) {
            0 if breaks => body += &api.error_event(),
            1 if breaks => body += &api.fault_event(tokens),
            _ => {}
        }
        Self { head: "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n".into(), body, complete_at, sent: 0 }
    }
}

/// What the two ends saw.
#[derive(Default)]
struct Seen {
    stream: String,
    heads: u32,
    /// The bodies that replicas were sent.
    requests: Vec<Value>,
    was_completed: bool,
}

/// Plays the driver, the client and the replicas.
struct World {
    random: Rng,
    now: Time,
    api: Api,
    script: Option<Script>,
    seen: Seen,
}

impl World {
    fn drive(&mut self, mut relay: Relay) -> Last {
        let mut action = None;
        for _ in 0..10_000 {
            if let Some(latest) = relay.action.take() {
                action = Some(latest);
            }
            self.now += Duration::from_millis(self.random.u64(..80));
            let has_output = !relay.outbox.is_empty();
            if has_output {
                self.seen.heads += u32::from(relay.stream_headers.take().is_some());
                self.seen.stream += str::from_utf8(&std::mem::take(&mut relay.outbox)).unwrap();
            }
            if let Some(RelayAction::End(last)) = action {
                return last;
            }
            let event = match self.random.u8(..100) {
                0 => RelayEvent::Stop(Stop::Left),
                _ if has_output => RelayEvent::Written,
                1 => failure(Code::ShuttingDown),
                2..10 => {
                    let pause = Duration::from_secs(*self.random.choice(&[0, 0, 0, 1000]).unwrap());
                    self.now = relay.deadline().max(self.now + pause);
                    RelayEvent::Timeout
                }
                _ => self.carry_out(action.take().expect("each outcome leads to an action"), &mut relay),
            };
            relay.handle(event, self.now);
        }
        panic!("the relay never ended");
    }

    fn carry_out(&mut self, action: RelayAction, relay: &mut Relay) -> RelayEvent {
        let luck = self.random.u8(..100);
        match action {
            RelayAction::Queue(..) => {
                RelayEvent::Admitted(Err(Refusal::Overloaded { retry_after: Duration::ZERO, obstacle: None }))
            }
            RelayAction::Bind(mut moving) => {
                let Moving { order, caller, holdings } = &mut *moving;
                finish(order.bind(&Table::default(), None, Time::ZERO)).unwrap();
                finish(caller.tenant.allowance.reserve(order.cost(), 1.0, holdings)).unwrap();
                RelayEvent::Bound(moving)
            }
            RelayAction::LoadAdapter(..) => RelayEvent::Loaded(luck >= 12),
            RelayAction::Send(..) if luck < 11 => failure(Code::ReplicaUnreachable),
            RelayAction::Send(_, pieces) => {
                let message = String::from_utf8(Vec::from(pieces).concat()).unwrap();
                let body: Value = serde_json::from_str(message.split_once("\r\n\r\n").unwrap().1).unwrap();
                assert_eq!(body["model"], *relay.pool.name, "a replica was asked for another pool's model");
                check_leg(&body, self.api, relay.part());
                relay.handle(RelayEvent::Sent, self.now);
                let script = self.script.insert(Script::new(&mut self.random, self.api, body["stream"] == true));
                self.seen.requests.push(body);
                RelayEvent::Head(response::parse(script.head.as_bytes()).unwrap().unwrap().0)
            }
            RelayAction::Read(_) if luck < 3 => RelayEvent::Read(Err(ApiError::replica_failed("it closed"))),
            RelayAction::Read(_) => {
                let script = self.script.as_mut().unwrap();
                let end = script.body.len().min(script.sent + self.random.usize(..200));
                relay.handle_bytes(&script.body.as_bytes()[script.sent..end]);
                script.sent = end;
                self.seen.was_completed |= script.complete_at.is_some_and(|complete_at| end >= complete_at);
                RelayEvent::Read(Ok(end == script.body.len()))
            }
            RelayAction::CatchUp => RelayEvent::CaughtUp,
            RelayAction::End(_) => unreachable!(),
        }
    }
}

fn failure(code: Code) -> RelayEvent {
    RelayEvent::Stop(ApiError::new(code, "").into())
}

/// Only a leg speaks of a transfer, and only the first is cut to one token.
fn check_leg(body: &Value, api: Api, part: Part) {
    let transfer = &body[TRANSFER_FIELD];
    let limit = &body[api.route().limit_fields.last().unwrap()];
    match part {
        Part::Whole => assert!(transfer.is_null(), "{body}"),
        Part::Prefill => {
            assert!(transfer["do_remote_decode"] == true && *limit == 1 && body["stream"] == false, "{body}")
        }
        Part::Decode => assert!(transfer["remote_block_ids"].is_array() && *limit == 9, "{body}"),
    }
}

/// How the client's `model` leads to a pool.
#[derive(Clone, Copy, PartialEq)]
enum Naming {
    Direct,
    /// An alias whose other pools are its fallback.
    Fallback,
    /// An alias that spreads requests over all of its pools.
    Spread,
}

/// The client asks for `m`.
fn table(naming: Naming, models: &[Arc<Model>]) -> Table {
    let mut table = Table::default();
    let (sides, fallback) = match naming {
        Naming::Direct => {
            table.models.insert("m".to_owned(), Arc::clone(&models[0]));
            return table;
        }
        Naming::Fallback => models.split_at(1),
        Naming::Spread => (models, &[][..]),
    };
    let alias = Alias {
        sides: sides.iter().map(|model| AliasSide { model: Arc::clone(model), weight: 1.0 }).collect(),
        fallback: fallback.to_vec(),
        defaults: Defaults::new(json!({"temperature": ALIAS_TEMPERATURE}).as_object().unwrap()),
    };
    table.aliases.insert("m".to_owned(), alias);
    table
}

fn order(call: Call, table: &Table, tenant: &Arc<Tenant>, buffered: &BufferedBytes) -> Box<Order> {
    let share = Share::new(buffered, None, usize::MAX);
    let mut order = Order::new(call, table, &Caller::new(tenant, None), share, Time::ZERO).unwrap();
    finish(order.bind(table, None, Time::ZERO)).unwrap();
    order
}

/// As `serve` leaves a request once it has its quota.
fn accept(order: &mut Order, journal: &Arc<Journal>, now: Time) -> OpenRequest {
    let mut account = Account::open(Rc::default(), Rc::default(), 1, now);
    account.assign(&Caller::new(&order.tenant, None), Some(journal)).unwrap();
    account.note_order(order);
    account.route = Some(order.call.route);
    let mut holdings = Holdings::default();
    finish(order.tenant.allowance.reserve(order.cost(), 1.0, &mut holdings)).unwrap();
    account.hold(holdings, now);
    OpenRequest::new(account)
}

/// Takes a replica's only slot, so that a request for another adapter may have to wait.
fn admit_rival(order: &Order, now: Time) -> Admission {
    let dispatch = &order.model.pool.dispatch;
    let rival = Request { adapter: Some(AdapterId::new("rival", "/")), ..Request::new(Arc::clone(&order.demand), now) };
    admit(&dispatch.scheduler, &dispatch.replicas.load().candidates, &rival, now)
}

/// One request that has been played to its end.
struct Run {
    api: Api,
    naming: Naming,
    last: Last,
    seen: Seen,
    record: Arc<Record>,
}

impl Run {
    /// Also checks that the request holds nothing afterwards.
    fn play(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let start = Time::from_secs(10);
        let api = random.choice(Api::ALL).unwrap();
        let naming = random.choice([Naming::Direct, Naming::Fallback, Naming::Spread]).unwrap();
        let models = ["own", "spare"].map(|pool| model(&mut random, pool));
        let tenant = tenant();
        let buffered = BufferedBytes::default();
        let journal = Journal::new(8, OnFailure::Refuse);

        let mut body = api.request();
        body["model"] = "m".into();
        body["stream"] = (random.u8(..4) > 0).into();
        // This decides an alias's side.
        body["prompt_cache_key"] = seed.to_string().into();
        let call = Call::read(api.route(), &[], body.to_string().into(), 8).unwrap();
        let mut order = order(call, &table(naming, &models), &tenant, &buffered);
        let cost = order.cost();
        let mut request = accept(&mut order, &journal, start);
        let rival = random.bool().then(|| admit_rival(&order, start));

        let begin_stream_after = random.bool().then_some(Duration::from_millis(100));
        let limits = Limits { begin_stream_after, ..Limits::default() };
        let mut world = World { random, now: start, api, script: None, seen: Seen::default() };
        let mut last = world.drive(Relay::new(&mut request, order, limits, start));
        if let Last::Answer(_, body) = &mut last {
            // The body counts as buffered for as long as it lives.
            *body = Default::default();
        }
        drop(request);
        drop(rival);

        let record = journal.pop().expect("there is a record");
        assert!(journal.pop().is_none());
        assert_eq!(journal.held(), 1);
        assert_eq!(buffered.used(), 0);
        for model in &models {
            check_ledgers(&model.pool.dispatch, world.now);
        }
        let quota = &tenant.allowance.quota;
        assert_eq!(quota.in_flight(), 0);
        let left = quota
            .reserve(BucketKind::Tokens, cost)
            .now_or_never()
            .unwrap()
            .unwrap()
            .standing()
            .tokens
            .unwrap()
            .remaining_tokens;
        let billed_tokens = record.usage.input_tokens + record.usage.output_tokens;
        assert_eq!(BURST - left - cost.tokens, billed_tokens, "the quota follows the bill");
        Self { api, naming, last, seen: world.seen, record }
    }

    fn check(&self) {
        let Self { api, naming, last, seen, record } = self;
        let stream = &seen.stream;
        let last_event = stream.trim_end().rsplit("\n\n").next().unwrap();
        let is_success = matches!(last, Last::Answer(..)) || last_event.starts_with(api.last_event());
        assert!(seen.heads <= 1);
        match last {
            Last::Stop(Stop::Error(_)) => assert_eq!(seen.heads, 0, "an error's status follows a stream's"),
            Last::Events { .. } => assert_ne!(is_success, stream.contains("\"error\""), "{stream}"),
            Last::Stop(Stop::Left) | Last::Answer(..) => {}
        }
        assert!(is_success || !stream.contains(api.last_event()), "a failure follows a success: {stream}");
        assert_eq!(record.outcome == Outcome::Completed, is_success);
        assert!(!is_success || seen.was_completed, "a success was invented");

        let usage = record.usage;
        assert!(!seen.requests.is_empty() || usage.input_tokens + usage.output_tokens == 0, "nothing was done");
        assert!(usage.output_tokens >= stream.matches("\"word\"").count() as u64, "output was had for free");
        assert!(!stream.contains("prompt_tokens\":"), "counts that were not asked for: {stream}");

        assert!(record.attempt_log.iter().all(|attempt| attempt.end != AttemptEnd::Open));
        assert!(seen.requests.is_empty() || record.attempts > 0);
        let has_alias = *naming != Naming::Direct;
        assert!(has_alias || record.moves.is_empty(), "only an alias has another pool");
        for request in &seen.requests {
            assert_eq!(request["temperature"] == ALIAS_TEMPERATURE, has_alias, "an alias's default: {request}");
        }
    }

    /// Names the ways through the relay that this request took.
    fn ways(&self) -> Vec<String> {
        let Self { naming, last, seen, record, .. } = self;
        let mut ways = Vec::new();
        let mut note = |is_taken: bool, way: &str| {
            if is_taken {
                ways.push(way.to_owned());
            }
        };
        let parts = Vec::from_iter(record.attempt_log.iter().map(|attempt| attempt.part));
        let has_moved = !record.moves.is_empty();
        note(seen.stream.contains(": keep-alive"), "kept alive");
        match record.outcome {
            Outcome::Completed => {
                let outputs = record.attempt_log.iter().filter(|attempt| attempt.first_token.is_some()).count();
                note(true, if matches!(last, Last::Answer(..)) { "answered whole" } else { "streamed" });
                note(outputs > 1, "resumed");
                note(*naming == Naming::Direct, "named directly");
                note(*naming == Naming::Fallback && has_moved, "moved to the fallback");
                note(*naming == Naming::Spread && has_moved, "moved to another side");
                note(!has_moved && record.pool.as_deref() == Some("spare"), "spread to the second side");
                note(parts == [Part::Prefill, Part::Decode], "split");
                note(parts == [Part::Prefill, Part::Whole], "unsplit after the first leg");
                note(parts == [Part::Prefill, Part::Decode, Part::Whole], "unsplit after the second leg");
                note(has_moved && parts.ends_with(&[Part::Prefill, Part::Decode]), "split after a move");
            }
            Outcome::Cancelled => {
                note(true, "cancelled");
                note(parts.last() == Some(&Part::Prefill), "left in the first leg");
                note(parts.last() == Some(&Part::Decode) && record.ttft.is_none(), "left in the second leg");
            }
            Outcome::Failed | Outcome::Rejected => {
                note(true, &format!("{} {}", record.outcome.name(), record.error_code.unwrap()));
                note(record.ttft.is_some(), "broke after output");
            }
        }
        ways
    }
}

fn check_ledgers(dispatch: &Dispatch, now: Time) {
    // A lease that nobody read has lapsed by then.
    Review::default().run(&dispatch.scheduler, &mut [], now + Duration::from_secs(30));
    for candidate in &dispatch.replicas.load().candidates {
        assert!(candidate.engine.ledger.load() == Default::default());
    }
}

fn expected_ways() -> BTreeSet<(Api, String)> {
    let on_every_api = [
        "answered whole",
        "streamed",
        "kept alive",
        "broke after output",
        "cancelled",
        "named directly",
        "spread to the second side",
        "moved to the fallback",
        "moved to another side",
        "split",
        "split after a move",
        "unsplit after the first leg",
        "unsplit after the second leg",
        "left in the first leg",
        "left in the second leg",
        "rejected no_healthy_replica",
        "rejected overloaded",
        "failed adapter_unavailable",
        "failed engine_error",
        "failed replica_failed",
        "failed replica_timeout",
        "failed replica_unreachable",
        "failed shutting_down",
    ];
    let mut expected = BTreeSet::new();
    for api in Api::ALL {
        for way in on_every_api {
            expected.insert((api, way.to_owned()));
        }
    }
    for api in [Api::Chat, Api::Completions] {
        expected.insert((api, "resumed".to_owned()));
    }
    expected
}

#[test]
fn any_order_of_events_leaves_one_true_record_and_holds_nothing() {
    let mut unreached = expected_ways();
    for seed in 0..16_000 {
        // The later seeds serve only to reach the rarest ways.
        if seed >= 6_000 && unreached.is_empty() {
            break;
        }
        let checked = std::panic::catch_unwind(|| {
            let run = Run::play(seed);
            run.check();
            run
        });
        let Ok(run) = checked else { panic!("seed {seed}") };
        for way in run.ways() {
            unreached.remove(&(run.api, way));
        }
    }
    assert!(unreached.is_empty(), "never reached: {unreached:?}");
}

#[test]
fn a_prompt_has_other_hashes_under_another_adapter_or_salt() {
    let hashes = |cache_name: &str, salt: Option<&str>| {
        let mut model = model(&mut Rng::with_seed(1), "pool");
        Arc::get_mut(&mut model).unwrap().cache_name = cache_name.to_owned();
        let body = json!({"model": "m", "prompt": Vec::from_iter(0..40), "cache_salt": salt}).to_string();
        let call = Call::read(Route::at("/v1/completions").unwrap(), &[], body.into(), 8).unwrap();
        let order = order(call, &table(Naming::Direct, &[model]), &tenant(), &BufferedBytes::default());
        order.demand.prompts[0].hashes.clone()
    };
    let all = [hashes("a", None), hashes("a", None), hashes("b", None), hashes("a", Some("salt"))];
    assert_eq!(BTreeSet::from_iter(all.concat()).len(), 3 * 2);
}
