//! Counts an [`Order`] as its pool will see it, and says what it reserves.

use std::sync::Arc;

use scheduler::demand::{Demand, Prompt};
use scheduler::quota::Cost;
use scheduler::{Time, blocks};
use serde_json::Value;

use super::isolation::Isolation;
use super::order::Order;
use super::output_limit::OutputLimit;
use crate::api::call::{Call, Change};
use crate::api::error::{ApiError, Code};
use crate::api::event::Usage;
use crate::api::route::Form;
use crate::limits::allowance::Limit;
use crate::prompt::{self, Fallback, Measured, TooLong};
use crate::reporting::record::Lack;
use crate::table::Table;
use crate::table::pool::Pool;
use crate::table::tenant::Tenant;
use crate::vllm::{MAX_AUDIO_SECONDS, MAX_CHOICES};

/// A stream that is stopped is billed by its last event, so a client may not keep more tokens than this out of sight.
const MAX_ASKED_INTERVAL: i64 = 16;

impl Order {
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

    /// Of an estimate, the engine is the judge.
    pub(super) fn exceeds_context(&self) -> bool {
        let needs = |prompt: &Prompt| prompt.tokens.saturating_add(self.demand.output_limit.unwrap_or(1));
        let context = self.model.pool.max_model_len().filter(|_| self.fallback.is_none()).unwrap_or(u32::MAX);
        self.demand.prompts.iter().any(|prompt| needs(prompt) > context)
    }

    pub(super) async fn measure(&mut self, table: &Table, hurry: Option<Fallback>) -> Result<(), ApiError> {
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
