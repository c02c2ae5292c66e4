//! Turns a request's body into a call on a pool: what it will cost, and what to send.

use std::sync::Arc;

use scheduler::blocks;
use scheduler::demand::Demand;

use super::error::{ApiError, Code};
use super::route::Route;
use crate::json::{self, Object};
use crate::prompt::{self, Fallback};
use crate::table::{Model, Table};
use crate::tenant::Tenant;

/// Engine controls that clients may not set. The first can replace the prompt that we counted.
const WITHHELD_FIELDS: [&str; 4] = ["kv_transfer_params", "ec_transfer_params", "vllm_xargs", "priority"];

pub struct Call {
    pub route: &'static Route,
    pub model: Arc<Model>,
    pub is_streamed: bool,
    /// Whether the client itself asked for the usage event.
    pub shows_usage: bool,
    pub demand: Arc<Demand>,
    /// Why the prompt's size is only an estimate.
    pub fallback: Option<Fallback>,
    /// What the engine gets.
    pub body: Vec<u8>,
}

/// Reads the body, resolves its model, and counts and hashes its prompts.
/// With `skip_tokenizing`, the prompts are estimated for that reason.
pub fn prepare(
    table: &Table,
    tenant: &Tenant,
    route: &'static Route,
    body: &[u8],
    skip_tokenizing: Option<Fallback>,
) -> Result<Call, ApiError> {
    let fields = parse(body, table.limits.max_json_depth)?;
    super::fan_out::check(&fields)?;
    let requested_model = fields.string("model")?;
    let model = table.resolve(requested_model.as_deref(), tenant)?;
    let is_streamed = fields.boolean("stream")?.unwrap_or(false);
    let stream_options = if is_streamed { fields.object("stream_options")? } else { None };
    let shows_usage =
        stream_options.as_ref().map(|options| options.boolean("include_usage")).transpose()?.flatten() == Some(true);
    let choices = count(&fields, "n")?.unwrap_or(1).max(1);
    let mut limits = route.limit_fields.iter().filter_map(|field| count(&fields, field).transpose());
    let output_limit = limits.next().transpose()?.or(route.default_limit);

    let own_salt = fields.string("cache_salt")?;
    let tenant_salt = tenant.salt(own_salt.as_deref());
    let root = blocks::root(&model.cache_name, tenant_salt.as_deref().or(own_salt.as_deref()));
    let settings = prompt::Settings { root, media_tokens: model.pool.media_tokens };
    let measured = match skip_tokenizing {
        None => prompt::measure(model.pool.tokenizer.as_deref(), route.form, &fields, settings),
        Some(why) => prompt::estimate(route.form, &fields, settings, why),
    };

    let served_name = (requested_model.as_deref() != Some(&model.served_name)).then(|| json_string(&model.served_name));
    let usage_options = (is_streamed && !shows_usage).then(|| asking_for_usage(stream_options));
    let tenant_salt = tenant_salt.as_deref().map(json_string);
    let changes = [("model", &served_name), ("stream_options", &usage_options), ("cache_salt", &tenant_salt)];
    let changes: Vec<_> = changes.into_iter().filter_map(|(field, value)| Some((field, value.as_deref()?))).collect();
    let mut spliced = Vec::with_capacity(body.len() + 256);
    fields.splice(&WITHHELD_FIELDS, &changes, &mut spliced);

    let demand = Arc::new(Demand { prompts: measured.prompts, choices, output_limit });
    Ok(Call {
        route,
        model: Arc::clone(model),
        is_streamed,
        shows_usage,
        demand,
        fallback: measured.fallback,
        body: spliced,
    })
}

fn parse(body: &[u8], max_depth: usize) -> Result<Object<'_>, ApiError> {
    let invalid = |cause: &dyn std::fmt::Display| {
        // The parser's message can quote the body, so it is cut short.
        let cause = cause.to_string();
        ApiError::new(
            Code::InvalidJson,
            format!("The body is not a JSON object: {}.", &cause[..cause.floor_char_boundary(200)]),
        )
    };
    if json::is_deeper_than(body, max_depth) {
        return Err(ApiError::new(
            Code::JsonTooDeep,
            format!("The body nests deeper than max_json_depth, {max_depth}."),
        ));
    }
    let text = str::from_utf8(body).map_err(|error| invalid(&error))?;
    Object::parse(text.strip_prefix('\u{feff}').unwrap_or(text)).map_err(|error| invalid(&error))
}

/// Whether the value is in range is for the engine to judge.
fn count(fields: &Object, field: &'static str) -> Result<Option<u32>, ApiError> {
    Ok(fields.integer(field)?.map(|value| value.clamp(0, u32::MAX.into()) as u32))
}

/// The engine's counts are the bill, so we always ask for them.
fn asking_for_usage(options: Option<Object>) -> String {
    let Some(options) = options else { return r#"{"include_usage":true}"#.to_owned() };
    let mut spliced = Vec::new();
    // Running counts were off without `include_usage`, and must stay off with it.
    options.splice(&["continuous_usage_stats"], &[("include_usage", "true")], &mut spliced);
    String::from_utf8_lossy(&spliced).into_owned()
}

fn json_string(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}
