//! Turns a request's body into a call on a pool: what it will cost, and what to send.

use std::borrow::Cow;
use std::sync::Arc;

use scheduler::adapters::Source;
use scheduler::blocks;
use scheduler::demand::{Demand, Prompt};

use super::dialect::Dialect;
use super::error::{ApiError, Code};
use super::responses;
use super::route::{Route, Work};
use crate::json::{self, Object, WrongType};
use crate::prompt::{self, Fallback, Measured};
use crate::table::{Model, Table};
use crate::tenant::Tenant;

/// Engine controls that clients may not set. The first can replace the prompt that we counted.
const WITHHELD_FIELDS: [&str; 4] = ["kv_transfer_params", "ec_transfer_params", "vllm_xargs", "priority"];

pub struct Call {
    pub route: &'static Route,
    pub model: Arc<Model>,
    pub is_streamed: bool,
    /// Whether the client expects the usage event.
    pub shows_usage: bool,
    pub demand: Arc<Demand>,
    /// Why the prompt's size is only an estimate.
    pub fallback: Option<Fallback>,
    /// What the engine gets.
    pub body: Vec<u8>,
}

impl Call {
    /// The adapter that the replica needs. Counting tokens needs none.
    pub fn adapter(&self) -> Option<&Source> {
        self.route.form().and(self.model.adapter.as_ref()).map(|adapter| &adapter.source)
    }
}

/// What a request asks to have generated.
struct Output {
    is_streamed: bool,
    choices: u32,
    limit: Option<u32>,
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
    let Output { is_streamed, choices, limit } = read_output(route, &fields)?;
    let (mut withheld, mut changes) = (Cow::from(&WITHHELD_FIELDS), Vec::new());

    let served_name = &route.form().map_or_else(|| table.base_of(model), |_| model).served_name;
    let served_name = (requested_model.as_deref() != Some(served_name)).then(|| json_string(served_name));
    changes.extend(served_name.as_deref().map(|name| ("model", name)));

    let usage_options = if is_streamed && route.dialect == Dialect::Chat { asking_for_usage(&fields)? } else { None };
    changes.extend(usage_options.as_deref().map(|options| ("stream_options", options)));

    if route.dialect == Dialect::Responses {
        responses::check_stateless(&fields)?;
        withheld.to_mut().push(responses::WITHHELD_FIELD);
        changes.push(responses::FORCED_FIELD);
    }

    let own_salt = fields.string("cache_salt")?;
    let tenant_salt = route.form().and_then(|_| tenant.salt(own_salt.as_deref()));
    let root = blocks::root(&model.cache_name, tenant_salt.as_deref().or(own_salt.as_deref()));
    let tenant_salt = tenant_salt.as_deref().map(json_string);
    changes.extend(tenant_salt.as_deref().map(|salt| ("cache_salt", salt)));

    let settings = prompt::Settings { root, media_tokens: model.pool.media_tokens };
    let Measured { prompts, fallback } = match (route.form(), skip_tokenizing) {
        (Some(form), None) => prompt::measure(model.pool.tokenizer.as_deref(), form, &fields, settings),
        (Some(form), Some(why)) => prompt::estimate(form, &fields, settings, why),
        (None, _) => Measured { prompts: vec![Prompt { tokens: 0, hashes: Vec::new() }], fallback: None },
    };

    let mut spliced = Vec::with_capacity(body.len() + 256);
    fields.splice(&withheld, &changes, &mut spliced);
    Ok(Call {
        route,
        model: Arc::clone(model),
        is_streamed,
        shows_usage: usage_options.is_none(),
        demand: Arc::new(Demand { prompts, choices, output_limit: limit }),
        fallback,
        body: spliced,
    })
}

/// Reads only the fields that the engine heeds on this route.
fn read_output(route: &Route, fields: &Object) -> Result<Output, ApiError> {
    let Work::Generate { limit_fields, default_limit, .. } = route.work else {
        // The engine's raw formats are not JSON, and have no counts in them.
        if fields.string("encoding_format")?.is_some_and(|format| format.starts_with("bytes")) {
            return Err(WrongType { field: "encoding_format", expected: "`float` or `base64`" }.into());
        }
        return Ok(Output { is_streamed: false, choices: 1, limit: Some(0) });
    };
    let choices = if route.dialect == Dialect::Chat { count(fields, "n")? } else { None };
    let mut limits = limit_fields.iter().filter_map(|field| count(fields, field).transpose());
    Ok(Output {
        is_streamed: fields.boolean("stream")?.unwrap_or(false),
        choices: choices.unwrap_or(1).max(1),
        limit: limits.next().transpose()?.or(default_limit),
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

/// The engine's counts are the bill, so we always ask for them. `None` if the client already has.
fn asking_for_usage(fields: &Object) -> Result<Option<String>, WrongType> {
    let Some(options) = fields.object("stream_options")? else {
        return Ok(Some(r#"{"include_usage":true}"#.to_owned()));
    };
    if options.boolean("include_usage")? == Some(true) {
        return Ok(None);
    }
    let mut spliced = Vec::new();
    // Running counts were off without `include_usage`, and must stay off with it.
    options.splice(&["continuous_usage_stats"], &[("include_usage", "true")], &mut spliced);
    Ok(Some(String::from_utf8_lossy(&spliced).into_owned()))
}

fn json_string(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}
