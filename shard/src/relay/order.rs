//! A call bound to the pool that is to serve it: what it will cost there, and what a replica is sent.

use std::sync::Arc;

use scheduler::adapters::Source;
use scheduler::demand::{Demand, Prompt};
use scheduler::quota::Cost;
use scheduler::request::Request;
use scheduler::{Time, blocks};
use serde_json::Value;

use super::isolation::Isolation;
use crate::api::call::{Call, Change, Replacement};
use crate::api::error::{ApiError, Code};
use crate::api::event::Usage;
use crate::api::opening;
use crate::api::route::Form;
use crate::budget::Share;
use crate::io::socket::Pieces;
use crate::prompt::{self, Fallback, Measured, TooLong};
use crate::state::alias::{Lack, Spares};
use crate::state::allowance::Limit;
use crate::state::pool::{Endpoint, Model, Pool};
use crate::state::table::Table;
use crate::state::tenant::Tenant;
use crate::vllm::{MAX_AUDIO_SECONDS, MAX_CHOICES};
use crate::wire::http::fields::write_field;

/// A stream that is stopped is billed by its last event, so a client may not keep more tokens than this out of sight.
const MAX_ASKED_INTERVAL: i64 = 16;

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
    /// The output limit that the engine is given, which may be the pool's.
    pub output_limit: Option<u32>,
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
    pub fn new(mut call: Call, table: &Table, tenant: Arc<Tenant>, share: Share) -> Result<Box<Self>, ApiError> {
        let mut model = Arc::clone(table.resolve(call.fields().string("model")?.as_deref(), &tenant)?);
        let mut spares = Spares::default();
        if let Some(alias) = table.aliases.get(&*model.name) {
            call = call.with_defaults(&alias.defaults, &share, &table.limits)?;
            let conversation = if alias.sides.len() > 1 { opening::hash(&call, tenant.id.0) } else { 0 };
            (model, spares) = alias.choose(conversation, &tenant).expect("the name was resolved");
        }
        let demand = Arc::new(Demand { prompts: Vec::new(), choices: 1, output_limit: None });
        let mut order = Box::new(Self {
            call,
            tenant,
            headers: Vec::new(),
            model,
            demand,
            fallback: None,
            prefills: 1,
            output_limit: None,
            recording_seconds: None,
            spares,
            moves: Vec::new(),
            changes: Vec::new(),
            replacements: Vec::new(),
            share,
        });
        if order.can_move(Lack::Down) && !order.model.pool.is_up() {
            order.move_on(Lack::Down);
        }
        Ok(order)
    }

    /// Counts and hashes the prompts as its pool will see them, or the next pool if they are too long for
    /// that one. In a `hurry`, it only estimates them.
    pub async fn bind(&mut self, table: &Table, hurry: Option<Fallback>) -> Result<(), ApiError> {
        if let Some(file) = self.call.recording() {
            self.recording_seconds = Some(Box::pin(prompt::recording_seconds(file)).await);
        }
        loop {
            let measured = self.measure(table, hurry).await;
            let is_too_long =
                measured.as_ref().map_or_else(|error| error.code == Code::PromptTooLarge, |()| self.exceeds_context());
            if !(is_too_long && self.move_on(Lack::Context)) {
                return measured;
            }
        }
    }

    pub(super) fn can_move(&self, lack: Lack) -> bool {
        self.spares.find(&self.model, lack).is_some()
    }

    /// Says whether there is another pool, to which it must then be bound.
    pub(super) fn move_on(&mut self, lack: Lack) -> bool {
        let Some(next) = self.spares.take(&self.model, lack) else { return false };
        let left = std::mem::replace(&mut self.model, next);
        self.moves.push((Arc::clone(&left.pool.name), lack));
        true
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
        let mut demand = Demand { prompts, choices: call.choices, output_limit: call.output_limit };
        self.output_limit = lower_limit(call, pool, &mut demand, &mut changes);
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
        let mut cost = pool.pricing.cost(&self.demand, self.fallback.is_some(), pool.max_model_len());
        if !self.call.route.generates() {
            // A batch that generates nothing is over in a few steps, however many inputs it has.
            cost.sequences = 1;
        }
        if self.recording_seconds.is_some() {
            cost.tokens = pool.pricing.charge(Usage { audio_seconds: self.recording_seconds, ..Usage::default() });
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
            (_, None) => pool.pricing.most(&self.demand, self.fallback, pool.max_model_len()),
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
            // An engine may embed a long input in chunks.
            is_estimated: self.fallback.is_some() || !self.call.route.generates(),
            ..Request::new(demand, since)
        }
    }

    /// The HTTP request for one replica, with `more` changes to its body, under our `span` of a trace.
    pub(super) fn message(&self, endpoint: &Endpoint, more: &[Change], span: Option<(u128, u64)>) -> Pieces {
        let mut pieces = self.call.pieces(more.iter().chain(&self.changes), &self.replacements);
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
        .map(|burst| (burst as f64 / pool.pricing.token_weight) as usize)
    {
        Some(burst) if burst < context => {
            (burst, Code::ExceedsQuota, "which is all that the quota ever holds at this model's token_weight")
        }
        _ => (2 * context, Code::PromptTooLarge, "which is twice the model's maximum context length"),
    }
}

/// Applies the pool's `max_output_tokens`, and gives the limit that the engine then has. Without a limit of its
/// own, a request runs to the end of the context.
fn lower_limit(call: &Call, pool: &Pool, demand: &mut Demand, changes: &mut Vec<Change>) -> Option<u32> {
    let (Some(most), [.., usual]) = (pool.pricing.max_output_tokens, call.route.limit_fields) else {
        return demand.output_limit;
    };
    let longest = demand.prompts.iter().map(|prompt| prompt.tokens).max().unwrap_or(0);
    let rest_of_context = pool.max_model_len().unwrap_or(u32::MAX).saturating_sub(longest);
    if demand.output_limit.unwrap_or(rest_of_context) <= most {
        return demand.output_limit;
    }
    let mut fields = Vec::from_iter(call.route.limit_fields.iter().filter(|field| call.fields().has(field)));
    if fields.is_empty() {
        fields.push(usual);
    }
    changes.extend(fields.into_iter().map(|field| Change::set(field, most)));
    demand.output_limit = demand.output_limit.and(Some(most));
    Some(most)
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
