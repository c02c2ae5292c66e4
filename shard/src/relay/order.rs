//! A call bound to the pool that is to serve it: what it will cost there, and what a replica is sent.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use scheduler::adapters::Source;
use scheduler::demand::{Demand, Prompt};
use scheduler::quota::Cost;
use scheduler::request::Request;
use scheduler::retry::Failures;
use scheduler::{Time, blocks};
use serde_json::Value;

use super::isolation::Isolation;
use super::output_limit::OutputLimit;
use crate::api::call::{Call, Change, Replacement};
use crate::api::error::{ApiError, Code};
use crate::api::event::Usage;
use crate::api::opening;
use crate::api::route::Form;
use crate::buffers::Share;
use crate::io::socket::Pieces;
use crate::limits::allowance::Limit;
use crate::prompt::{self, Fallback, Measured, TooLong};
use crate::reporting::record::Lack;
use crate::table::Table;
use crate::table::alias::Spares;
use crate::table::pool::{Endpoint, Model, Pool};
use crate::table::tenant::{Caller, Tenant};
use crate::vllm::{MAX_AUDIO_SECONDS, MAX_CHOICES};
use crate::wire::http::fields::write_field;

/// A stream that is stopped is billed by its last event, so a client may not keep more tokens than this out of sight.
const MAX_ASKED_INTERVAL: i64 = 16;
/// vLLM's longest default timeout for fetching media, which it does before its engine has the request.
const MEDIA_FETCH: Duration = Duration::from_secs(30);

pub struct Order {
    pub call: Call,
    pub tenant: Arc<Tenant>,
    /// The client's header lines for the replica.
    pub headers: Vec<u8>,
    pub model: Arc<Model>,
    pub demand: Arc<Demand>,
    /// Why the prompt's size is only an estimate.
    pub fallback: Option<Fallback>,
    /// How many times the engine prefills each prompt. It counts each only once.
    pub prefills: u32,
    pub(super) output_limit: OutputLimit,
    /// Its alias's.
    default_limit: Option<u32>,
    /// Each pool that it would have gone to, if that had been up, until the pool has been told.
    passed_over: Vec<Arc<Pool>>,
    pub(super) failures: Failures,
    pub recording_seconds: Option<u32>,
    spares: Spares,
    /// The pools that it has left since it was last noted, and why.
    pub(super) moves: Vec<(Arc<str>, Lack)>,
    changes: Vec<Change>,
    replacements: Vec<Replacement>,
    /// Counts the prompt's hashes.
    pub(super) share: Share,
}

impl Order {
    /// Finds the call's pool. It has no size until it is [bound](Self::bind).
    pub fn new(mut call: Call, table: &Table, caller: &Caller, share: Share, now: Time) -> Result<Box<Self>, ApiError> {
        let tenant = Arc::clone(&caller.tenant);
        let mut model = Arc::clone(table.resolve(call.fields().string("model")?.as_deref(), &tenant)?);
        let mut spares = Spares::default();
        let alias = table.aliases.get(&*model.name);
        if let Some(alias) = alias {
            call = call.with_defaults(&alias.defaults, &share, &table.limits)?;
            let conversation = if alias.sides.len() > 1 { opening::hash(&call, tenant.id.0) } else { 0 };
            (model, spares) = alias.choose(conversation, &tenant).expect("the name was resolved");
            spares.retain(|spare| suits(spare, &call, caller));
        }
        let is_unsuited = alias.is_some() && !suits(&model, &call, caller);
        let demand = Arc::new(Demand { prompts: Vec::new(), choices: 1, output_limit: None });
        let mut order = Box::new(Self {
            call,
            tenant,
            headers: Vec::new(),
            model,
            demand,
            fallback: None,
            prefills: 1,
            output_limit: OutputLimit::default(),
            default_limit: alias.and_then(|alias| alias.defaults.output_limit),
            passed_over: Vec::new(),
            failures: Failures::default(),
            recording_seconds: None,
            spares,
            moves: Vec::new(),
            changes: Vec::new(),
            replacements: Vec::new(),
            share,
        });
        if is_unsuited {
            order.move_on(Lack::Down, now);
        } else if alias.is_some() && !order.model.pool.is_up(now) {
            let own = Arc::clone(&order.model.pool);
            if order.move_on(Lack::Down, now) {
                order.passed_over.push(own);
            }
        }
        Ok(order)
    }

    /// Counts and hashes the prompts as its pool will see them, or the next pool if they are too long for
    /// that one. In a `hurry`, it only estimates them.
    pub async fn bind(&mut self, table: &Table, hurry: Option<Fallback>, now: Time) -> Result<(), ApiError> {
        if let Some(file) = self.call.recording() {
            self.recording_seconds = Some(Box::pin(prompt::recording_seconds(file)).await);
        }
        loop {
            let measured = self.measure(table, hurry).await;
            let is_too_long =
                measured.as_ref().map_or_else(|error| error.code == Code::PromptTooLarge, |()| self.exceeds_context());
            if !(is_too_long && self.move_on(Lack::Context, now)) {
                return measured;
            }
        }
    }

    pub(super) fn can_move(&self, lack: Lack, now: Time) -> bool {
        self.spares.find(&self.model, lack, now).is_some()
    }

    /// Says whether there is another pool, to which it must then be bound.
    pub(super) fn move_on(&mut self, lack: Lack, now: Time) -> bool {
        self.pass_over_spares(lack, now);
        let Some(next) = self.spares.find(&self.model, lack, now).cloned() else { return false };
        self.spares.remove(&next);
        let left = std::mem::replace(&mut self.model, next);
        self.moves.push((Arc::clone(&left.pool.name), lack));
        true
    }

    /// Notes the first pool that it would move to, if that is down.
    pub(super) fn pass_over_spares(&mut self, lack: Lack, now: Time) {
        let first = self.spares.for_lack(&self.model, lack).next();
        if let Some(first) = first.filter(|first| !first.pool.is_up(now)) {
            self.passed_over.push(Arc::clone(&first.pool));
        }
    }

    /// Counts it in the demand of each pool that it passed over, so that one with no replica asks for some.
    pub(super) fn wake_passed_over(&mut self, request: &Request) {
        for pool in self.passed_over.drain(..) {
            pool.dispatch.scheduler.note_diversion(request);
        }
    }

    /// Whether a limit that we added was all that made the request too long, and has now been taken out.
    pub(super) fn withdraw_limit(&mut self) -> bool {
        self.call.route.form != Some(Form::Messages) && self.output_limit.withdraw()
    }

    /// Of an estimate, the engine is the judge.
    pub(super) fn exceeds_context(&self) -> bool {
        let needs = |prompt: &Prompt| prompt.tokens.saturating_add(self.demand.output_limit.unwrap_or(1));
        let context = self.model.pool.max_model_len().filter(|_| self.fallback.is_none()).unwrap_or(u32::MAX);
        self.demand.prompts.iter().any(|prompt| needs(prompt) > context)
    }

    async fn measure(&mut self, table: &Table, hurry: Option<Fallback>) -> Result<(), ApiError> {
        let Self { call, model, tenant, share, .. } = self;
        let (fields, form, pool) = (call.fields(), call.route.form, &model.pool);
        let Isolation { cache_salt, mut changes, replacements } = Isolation::of(call, pool, tenant)?;
        let mut measured = Measured { prompts: vec![Prompt { tokens: 0, hashes: Vec::new() }], fallback: None };
        if let Some(form) = form {
            let root = blocks::root(&model.cache_name, cache_salt.as_deref());
            let (max_tokens, code, bound) = longest_prompt(call, pool, tenant);
            let settings = prompt::Settings { root, media_tokens: pool.media_tokens, max_tokens };
            let tokenizer =
                pool.tokenizer.as_deref().ok_or(Fallback::NoTokenizer).and_then(|it| hurry.map_or(Ok(it), Err));
            let too_long = |TooLong| {
                let message = format!("The prompt has more than {max_tokens} tokens, {bound}.");
                if code == Code::ExceedsQuota {
                    tenant.allowance.refusal(Limit::Burst, code, message)
                } else {
                    ApiError::new(code, message)
                }
            };
            measured = prompt::measure(tokenizer, form, fields, settings, share).await.map_err(too_long)?;
            pool.max_model_len().inspect(|&context| measured.fit_to_context(fields, context));
        }
        // Counting tokens needs no adapter.
        let name = &form.map_or_else(|| table.base_of(model), |_| &*model).served_name;
        if !fields.get("model").is(name) {
            changes.push(Change::set("model", Value::from(name.as_str())));
        }
        let Measured { prompts, fallback } = measured;
        let longest = prompts.iter().map(|prompt| prompt.tokens).max().unwrap_or(0);
        self.output_limit = OutputLimit::of(call, self.default_limit, pool, longest, fallback.is_none());
        let mut demand = Demand { prompts, choices: call.choices, output_limit: self.output_limit.asked };
        // An estimate may be twice the truth.
        let least_tokens = if fallback.is_some() { longest / 2 } else { longest };
        self.spares.retain(|spare| has_room(&spare.pool, call, tenant, least_tokens));
        if call.bypasses_cache()? {
            self.prefills = call.choices;
            demand = without_cache(demand)?;
        }
        changes.extend(stream_interval(call, tenant)?);
        self.demand = Arc::new(demand);
        self.fallback = fallback;
        self.changes = changes;
        self.replacements = replacements;
        Ok(())
    }

    /// What it reserves from a quota.
    pub fn cost(&self) -> Cost {
        let pool = &self.model.pool;
        let mut cost = pool.weights.cost(&self.demand, self.fallback.is_some(), pool.max_model_len());
        if !self.call.route.generates() {
            // A batch that generates nothing is over in a few steps, however many inputs it has.
            cost.sequences = 1;
        }
        if self.recording_seconds.is_some() {
            cost.tokens = pool.weights.charge(Usage { audio_seconds: self.recording_seconds, ..Usage::default() });
            cost.certain_tokens = 0;
        }
        cost
    }

    /// The most that it can use, which it reserves from a budget.
    pub fn most(&self) -> Usage {
        let pool = &self.model.pool;
        match (self.call.route.form, self.recording_seconds) {
            (None, _) => Usage::default(),
            // A file may hide its length from us.
            (_, Some(seconds)) => Usage { audio_seconds: Some(seconds.max(MAX_AUDIO_SECONDS)), ..Usage::default() },
            (_, None) => pool.weights.most(&self.demand, self.fallback, pool.max_model_len()),
        }
    }

    pub(super) fn adapter(&self) -> Option<&Source> {
        self.call.route.form.and(self.model.adapter.as_ref()).map(|adapter| &adapter.source)
    }

    /// What admission is asked.
    pub(super) fn request(&self, demand: Arc<Demand>, since: Time) -> Request {
        Request {
            tier: self.tenant.tier.unwrap_or_default(),
            tenant: self.tenant.id,
            adapter: self.adapter().map(Source::id),
            is_streamed: self.call.is_streamed,
            hides_start: matches!(self.call.route.form, Some(Form::Responses | Form::Audio)) || self.call.has_grammar(),
            preparation: if self.fallback == Some(Fallback::Media) { MEDIA_FETCH } else { Duration::ZERO },
            // An engine may embed a long input in chunks.
            is_estimated: self.fallback.is_some() || !self.call.route.generates(),
            ..Request::new(demand, since)
        }
    }

    /// The HTTP request for one replica, with `more` changes to its body, under our `span` of a trace.
    pub(super) fn message(&self, endpoint: &Endpoint, more: &[Change], span: Option<(u128, u64)>) -> Pieces {
        let mut pieces =
            self.call.pieces(more.iter().chain(&self.output_limit.changes).chain(&self.changes), &self.replacements);
        let mut head = Vec::with_capacity(endpoint.headers.len() + self.headers.len() + 256);
        for part in ["POST ", &endpoint.base_path, self.call.route.path, " HTTP/1.1\r\n"] {
            head.extend_from_slice(part.as_bytes());
        }
        head.extend_from_slice(&endpoint.headers);
        head.extend_from_slice(&self.headers);
        span.inspect(|(trace, span)| write_field(&mut head, "traceparent", format!("00-{trace:032x}-{span:016x}-01")));
        let [media_type, boundary] = self.call.content_type();
        for part in ["via: 1.1 expediter\r\ncontent-type: ", media_type, boundary, "\r\n"] {
            head.extend_from_slice(part.as_bytes());
        }
        let length: usize = pieces.iter().map(|piece| piece.len()).sum();
        write_field(&mut head, "content-length", itoa::Buffer::new().format(length));
        head.extend_from_slice(b"\r\n");
        pieces.push_front(head.into());
        pieces
    }
}

/// The tokens past which a prompt cannot be served, and why. Near the context, the engine is the judge.
fn longest_prompt(call: &Call, pool: &Pool, tenant: &Tenant) -> (usize, Code, &'static str) {
    let context = pool.max_model_len().filter(|_| call.route.generates()).unwrap_or(u32::MAX) as usize;
    match tenant
        .allowance
        .quota
        .contract()
        .burst_tokens
        .map(|burst| (burst as f64 / pool.weights.token_weight) as usize)
    {
        Some(burst) if burst < context => {
            (burst, Code::ExceedsQuota, "which is all that the quota ever holds at this model's token_weight")
        }
        _ => (2 * context, Code::PromptTooLarge, "which is twice the model's maximum context length"),
    }
}

/// Whether one of an alias's pools can serve such a call for this caller, whatever its size.
fn suits(model: &Model, call: &Call, caller: &Caller) -> bool {
    let Some(form) = call.route.form else { return true };
    let replicas = model.pool.dispatch.replicas.load();
    let is_of_kind = match (replicas.kind, form) {
        (None, _) | (Some("generate" | "transcribe"), Form::Audio) => true,
        (Some("transcribe"), _) | (_, Form::Audio) => false,
        (Some(kind), _) => (kind == "generate") == call.route.generates(),
    };
    let is_budgeted = caller.allowances().any(|allowance| allowance.budget.is_some());
    let lacks_price = is_budgeted && model.price(&caller.tenant, Usage::default(), SystemTime::now()).is_none();
    let lacks_isolation = form == Form::Messages && replicas.ignores_messages_salt && !caller.tenant.shares_cache;
    is_of_kind && !lacks_price && !lacks_isolation
}

/// Whether a pool's context and the quota at its weight leave room for a prompt of this size.
fn has_room(pool: &Pool, call: &Call, tenant: &Tenant, prompt_tokens: u32) -> bool {
    let output = call.output_limit.unwrap_or(1).min(pool.weights.max_output_tokens.unwrap_or(u32::MAX));
    let context = pool.max_model_len().filter(|_| call.route.generates()).unwrap_or(u32::MAX);
    let (max_tokens, ..) = longest_prompt(call, pool, tenant);
    prompt_tokens.saturating_add(output) <= context && prompt_tokens as usize <= max_tokens
}

/// With nothing read from the cache, each choice is a prompt of its own.
fn without_cache(demand: Demand) -> Result<Demand, ApiError> {
    if demand.sequences() > MAX_CHOICES as u64 {
        let message =
            format!("With the prompt's log probabilities, a request may have at most {MAX_CHOICES} sequences.");
        return Err(ApiError::new(Code::InvalidField, message).with_param("n"));
    }
    let copies = |prompt: &Prompt| vec![Prompt { tokens: prompt.tokens, hashes: Vec::new() }; demand.choices as usize];
    Ok(Demand { prompts: demand.prompts.iter().flat_map(copies).collect(), choices: 1, ..demand })
}

/// How many tokens the engine is to send in one event, where that is not what the client asked for.
fn stream_interval(call: &Call, tenant: &Tenant) -> Result<Option<Change>, ApiError> {
    if !call.is_streamed || !matches!(call.route.form, Some(Form::Chat | Form::Completion)) {
        return Ok(None);
    }
    let asked = call.fields().integer("stream_interval")?;
    let allowed = asked.map(|tokens| tokens.min(MAX_ASKED_INTERVAL)).max(tenant.tokens_per_event.map(i64::from));
    Ok(allowed.filter(|_| allowed != asked).map(|tokens| Change::set("stream_interval", tokens)))
}
