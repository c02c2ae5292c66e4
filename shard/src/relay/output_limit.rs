//! The output limit that a replica is given: the client's or its alias's, under the pool's `max_output_tokens`.

use serde_json::json;

use crate::api::call::{Call, Change};
use crate::api::route::Form;
use crate::table::pool::Pool;

/// The Messages API takes no smaller `budget_tokens`.
const LEAST_THINKING_TOKENS: u64 = 1024;

#[derive(Default)]
pub struct OutputLimit {
    /// Without one, a request runs to the end of the context.
    pub tokens: Option<u32>,
    /// The same, unless it is only the pool's ceiling, which says nothing of how long the answer will be.
    pub asked: Option<u32>,
    /// The client gave no limit.
    pub is_added: bool,
    pub changes: Vec<Change>,
}

impl OutputLimit {
    /// `default` is the alias's, for a request that came through one.
    pub fn of(call: &Call, default: Option<u32>, pool: &Pool, longest_prompt: u32, is_exact: bool) -> Self {
        let fields = call.fields();
        let mut limit = Self { tokens: call.output_limit, asked: call.output_limit, ..Self::default() };
        let Some(usual_field) = call.route.limit_fields.last() else { return limit };
        let given = Vec::from_iter(call.route.limit_fields.iter().filter(|field| fields.has(field)));
        let rest_of_context = pool.max_model_len().unwrap_or(u32::MAX).saturating_sub(longest_prompt);
        let least = match fields.integer("min_tokens") {
            Ok(Some(tokens)) => tokens.clamp(0, u32::MAX.into()) as u32,
            Ok(None) | Err(_) => 0,
        };

        let takes_default = given.is_empty() && call.route.form != Some(Form::Audio);
        if takes_default && let Some(default) = default {
            // Only the engine can tell what an estimated prompt leaves, and the limit is withdrawn if it objects.
            let room = if is_exact { rest_of_context } else { u32::MAX };
            limit.asked = Some(default.max(least).min(room).max(1));
            limit.tokens = limit.asked;
        }
        if let Some(most) = pool.weights.max_output_tokens
            && limit.tokens.unwrap_or(rest_of_context) > most
        {
            if limit.asked.is_some() {
                limit.asked = Some(most);
            }
            limit.tokens = Some(most);
        }
        let Some(tokens) = limit.tokens else { return limit };
        let is_edited = limit.tokens != call.output_limit;
        if is_edited {
            limit.is_added = given.is_empty();
            let edited = if limit.is_added { vec![usual_field] } else { given };
            for field in edited {
                limit.changes.push(Change::set(field, tokens));
            }
        }
        if is_edited || call.has_defaults {
            if least > tokens {
                limit.changes.push(Change::set("min_tokens", tokens));
            }
            if let Some(change) = fit_thinking(call, tokens) {
                limit.changes.push(change);
            }
        }
        limit
    }

    /// Takes out an added limit that, by the engine's count, reaches past the context. The context then ends the
    /// answer sooner. False if the limit is the client's own.
    pub fn withdraw(&mut self) -> bool {
        if !self.is_added {
            return false;
        }
        self.is_added = false;
        self.changes.clear();
        true
    }
}

/// `budget_tokens` must be under the limit. Thinking keeps its share of that, so that an answer can still follow.
fn fit_thinking(call: &Call, limit: u32) -> Option<Change> {
    let thinking_tokens: u64 = call.fields().get("thinking").at("budget_tokens").0.parse().ok()?;
    let limit = u64::from(limit);
    if call.route.form != Some(Form::Messages) || thinking_tokens < limit {
        return None;
    }
    if limit <= LEAST_THINKING_TOKENS {
        return Some(Change::set("thinking", ""));
    }
    let share = match call.output_limit.map(u64::from) {
        Some(asked) if asked > thinking_tokens => limit * thinking_tokens / asked,
        _ => limit / 2,
    };
    Some(Change::set("thinking", json!({"type": "enabled", "budget_tokens": share.max(LEAST_THINKING_TOKENS)})))
}
