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
use crate::api::service_tier;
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
    /// Counts and hashes the prompts as the order's pool will see them, or the next pool if they are too long for
    /// that one. In a `hurry`, what is not known of them is only estimated.
    pub async fn bind(&mut self, table: &Table, hurry: Option<Fallback>, now: Time) -> Result<(), ApiError> {
        if let Some(file) = self.call.recording() {
            self.recording_seconds = Some(Box::pin(prompt::recording_seconds(file)).await);
        }
        loop {
            let measured = self.measure(table, hurry).await;
            let is_too_long = match &measured {
                Ok(()) => self.exceeds_context(),
                Err(error) => error.code == Code::PromptTooLarge,
            };
            if !is_too_long {
                return measured;
            }
            let has_moved = self.move_on(Lack::Context, now);
            if !has_moved {
                return measured;
            }
        }
    }

    pub(super) fn exceeds_context(&self) -> bool {
        // Only the engine can tell whether an estimated prompt fits.
        if self.fallback.is_some() {
            return false;
        }
        let Some(context) = self.model.pool.max_model_len() else { return false };
        let output_tokens = self.demand.output_limit.unwrap_or(1);
        self.demand.prompts.iter().any(|prompt| prompt.tokens.saturating_add(output_tokens) > context)
    }

    async fn measure(&mut self, table: &Table, hurry: Option<Fallback>) -> Result<(), ApiError> {
        let Isolation { cache_salt, mut changes, replacements } =
            Isolation::of(&self.call, &self.model.pool, &self.tenant)?;
        let Measured { prompts, fallback } = match self.call.route.form {
            Some(form) => self.measure_prompts(form, cache_salt.as_deref(), hurry).await?,
            None => Measured { prompts: vec![Prompt { tokens: 0, hashes: Vec::new() }], fallback: None },
        };
        let call = &self.call;
        let model = &self.model;
        let tenant = &self.tenant;
        // Counting tokens needs no adapter.
        let served = if call.route.form.is_some() { model } else { table.base_of(model) };
        if !call.fields().get("model").is(&served.served_name) {
            changes.push(Change::set("model", Value::from(served.served_name.as_str())));
        }

        let longest = prompts.iter().map(|prompt| prompt.tokens).max().unwrap_or(0);
        self.output_limit = OutputLimit::of(call, self.default_limit, &model.pool, longest, fallback.is_none());
        // An estimate may be twice the truth.
        let least_tokens = if fallback.is_some() { longest / 2 } else { longest };
        self.spares.retain(|spare| has_room(&spare.pool, call, tenant, least_tokens));

        let mut demand = Demand { prompts, choices: call.choices, output_limit: self.output_limit.asked };
        if call.bypasses_cache()? {
            self.prefills = call.choices;
            demand = without_cache(demand)?;
        }
        if let Some(change) = stream_interval(call, self.tier.as_ref().and_then(|tier| tier.tokens_per_event))? {
            changes.push(change);
        }
        changes.extend(service_tier::correction(call, self.is_flex()));
        self.demand = Arc::new(demand);
        self.fallback = fallback;
        self.changes = changes;
        self.replacements = replacements;
        Ok(())
    }

    async fn measure_prompts(
        &mut self,
        form: Form,
        cache_salt: Option<&str>,
        hurry: Option<Fallback>,
    ) -> Result<Measured, ApiError> {
        let pool = &self.model.pool;
        let fields = self.call.fields();
        let bound = PromptBound::of(&self.call, pool, &self.tenant);
        let settings = prompt::Settings {
            root: blocks::root(&self.model.cache_name, cache_salt),
            media_tokens: pool.media_tokens,
            max_tokens: bound.tokens(),
            hurry,
        };
        let tokenizer = pool.tokenizer.as_deref().ok_or(Fallback::NoTokenizer);
        let measured = prompt::measure(tokenizer, form, fields, settings, &mut self.share).await;
        let mut measured = measured.map_err(|TooLong| bound.refusal(&self.tenant))?;
        if let Some(context) = pool.max_model_len() {
            measured.fit_to_context(fields, context);
        }
        Ok(measured)
    }

    /// What the order reserves from a quota.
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

    /// The most that the order can use, which it reserves from a budget.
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

/// The tokens past which a prompt cannot be served, by what sets that number.
#[derive(Clone, Copy)]
enum PromptBound {
    Burst(usize),
    /// Twice the context, since near the context only the engine can tell.
    Context(usize),
}

impl PromptBound {
    fn of(call: &Call, pool: &Pool, tenant: &Tenant) -> Self {
        let context = context_for(call, pool) as usize;
        let burst_tokens = tenant.allowance.quota.contract().burst_tokens;
        match burst_tokens.map(|burst| (burst as f64 / pool.weights.token_weight) as usize) {
            Some(burst) if burst < context => Self::Burst(burst),
            _ => Self::Context(2 * context),
        }
    }

    fn tokens(self) -> usize {
        match self {
            Self::Burst(tokens) | Self::Context(tokens) => tokens,
        }
    }

    fn refusal(self, tenant: &Tenant) -> ApiError {
        let message = |bound| format!("The prompt has more than {} tokens, which is {bound}.", self.tokens());
        match self {
            Self::Burst(_) => {
                let message = message("all that the quota ever holds at this model's token_weight");
                tenant.allowance.refusal(Limit::Burst, Code::ExceedsQuota, message)
            }
            Self::Context(_) => {
                ApiError::new(Code::PromptTooLarge, message("twice the model's maximum context length"))
            }
        }
    }
}

/// The context bounds only a request that generates.
fn context_for(call: &Call, pool: &Pool) -> u32 {
    match pool.max_model_len() {
        Some(context) if call.route.generates() => context,
        _ => u32::MAX,
    }
}

/// Whether a pool's context and the quota at its weight leave room for a prompt of this size.
fn has_room(pool: &Pool, call: &Call, tenant: &Tenant, prompt_tokens: u32) -> bool {
    let output_tokens = call.output_limit.unwrap_or(1).min(pool.weights.max_output_tokens.unwrap_or(u32::MAX));
    let fits_context = prompt_tokens.saturating_add(output_tokens) <= context_for(call, pool);
    fits_context && prompt_tokens as usize <= PromptBound::of(call, pool, tenant).tokens()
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
fn stream_interval(call: &Call, of_tier: Option<u32>) -> Result<Option<Change>, ApiError> {
    if !call.is_streamed || !matches!(call.route.form, Some(Form::Chat | Form::Completion)) {
        return Ok(None);
    }
    let asked = call.fields().integer("stream_interval")?;
    let capped = asked.map(|tokens| tokens.min(MAX_ASKED_INTERVAL));
    let allowed = capped.max(of_tier.map(i64::from));
    if allowed == asked {
        return Ok(None);
    }
    Ok(allowed.map(|tokens| Change::set("stream_interval", tokens)))
}
