//! Reads a chat or completion request as vLLM does, and decides how long each answer will be.

use serde_json::Value;
use serde_json::value::RawValue;

use super::completion::{Api, Completion, Prompt, StreamUsage, ToolCall};
use super::error::ApiError;
use super::fields::{Fields, wrong};
use super::replica::Replica;
use super::words::{CALL_TOKENS, Vocabulary};
use crate::engine::Leg;

/// Prompts × `n`. vLLM allows more.
const MAX_CHOICES: usize = 1024;
const DEFAULT_COMPLETION_TOKENS: usize = 16;
const BYTES_PER_TOKEN: usize = 4;

/// A prompt as it was sent. The strings are JSON.
pub(super) enum Input<'a> {
    Chat { body: &'a str, messages: &'a str },
    Text(&'a str),
    Ids(Vec<u32>),
}

impl Completion {
    pub fn read(replica: &Replica, api: Api, body: &str) -> Result<Self, ApiError> {
        let fields = Fields::parse(body)?;
        let inputs = Input::read(api, body, &fields)?;
        let stream = read_stream(&fields)?;
        let adapter = replica.resolve(&fields)?;
        let n = read_n(&fields, inputs.len())?;
        let late_error = check_vocabulary(&fields, &inputs, replica.settings.vocab_size).err();
        let limit = read_limit(api, &fields, replica.settings.context_tokens())?;
        let may_stop = fields.boolean("ignore_eos")? != Some(true);
        let tool = if api == Api::Chat { read_tool_call(&fields)? } else { None };
        let own_length = tool.as_ref().map(|_| CALL_TOKENS).or_else(|| own_length(replica, limit).filter(|_| may_stop));
        let prompts = inputs.into_iter().map(|input| Prompt::new(replica, input, limit, own_length));
        let prompts = prompts.collect::<Result<_, _>>()?;
        let stream_interval = fields.integer("stream_interval")?.unwrap_or(1).max(1) as usize;
        Ok(Self {
            api,
            leg: Leg::Whole,
            adapter,
            salt: fields.typed("cache_salt")?,
            prompts,
            n,
            tool,
            stream,
            stream_interval,
            late_error,
        })
    }
}

impl Prompt {
    /// `own_length` is where the answer would end by itself.
    fn new(
        replica: &Replica,
        input: Input<'_>,
        limit: Option<usize>,
        own_length: Option<usize>,
    ) -> Result<Self, ApiError> {
        let (tokens, ids) = match input {
            Input::Chat { messages: json, .. } | Input::Text(json) if replica.settings.fixed_pace.is_some() => {
                (json.len().div_ceil(BYTES_PER_TOKEN), Vec::new())
            }
            _ => input.tokenize(&replica.vocabulary).map(|ids| (ids.len(), ids))?,
        };
        let context = replica.settings.context_tokens();
        if tokens == 0 {
            return Err(empty_prompt());
        }
        if tokens >= context {
            let message = format!(
                "This model's maximum context length is {context} tokens. However, your prompt contains {tokens} \
                 input tokens, which leaves no room for output. Please reduce the length of the input prompt."
            );
            return Err(ApiError::invalid(message).at("input_tokens"));
        }
        let limit = limit.unwrap_or(context).min(context - tokens);
        let own_length = own_length.filter(|&length| length < limit);
        Ok(Self { ids, tokens, output_tokens: own_length.unwrap_or(limit), stops: own_length.is_some() })
    }
}

impl<'a> Input<'a> {
    pub fn read(api: Api, body: &'a str, fields: &Fields<'a>) -> Result<Vec<Self>, ApiError> {
        match api {
            Api::Chat => Ok(vec![Self::read_chat(body, fields)?]),
            Api::Completions => Self::read_prompts(fields.raw("prompt").ok_or_else(empty_prompt)?),
        }
    }

    pub fn tokenize(self, vocabulary: &Vocabulary) -> Result<Vec<u32>, ApiError> {
        let ids = match self {
            Self::Chat { body, messages } => vocabulary.chat(body, messages),
            Self::Text(json) => serde_json::from_str::<String>(json).map(|text| vocabulary.text(&text)),
            Self::Ids(ids) => Ok(ids),
        };
        ids.map_err(|error| ApiError::invalid(format!("Cannot read the prompt: {error}")))
    }

    fn read_chat(body: &'a str, fields: &Fields<'a>) -> Result<Self, ApiError> {
        let messages = fields.raw("messages").ok_or_else(|| wrong("messages", "field required"))?;
        let items = messages.strip_prefix('[').ok_or_else(|| wrong("messages", "should be a list"))?;
        if items.trim_start() == "]" {
            let message = "Cannot apply chat template to an empty conversation. Provide at least one message.";
            return Err(ApiError::invalid(message));
        }
        if fields.raw("chat_template").is_some() {
            let message = "Chat template is passed with request, but --trust-request-chat-template is not set.";
            return Err(ApiError::invalid(message));
        }
        if fields.boolean("continue_final_message")? == Some(true)
            && fields.boolean("add_generation_prompt")? != Some(false)
        {
            return Err(ApiError::invalid("continue_final_message and add_generation_prompt are not compatible."));
        }
        let forwarded = fields.object("kv_transfer_params")?.map(|params| params.typed("prompt_token_ids"));
        Ok(forwarded.transpose()?.flatten().map_or(Self::Chat { body, messages }, Self::Ids))
    }

    /// A string, a list of token ids, or a list of either.
    fn read_prompts(json: &'a str) -> Result<Vec<Self>, ApiError> {
        let one = |json: &'a str| match json {
            r#""""# => Err(empty_prompt()),
            _ if json.starts_with('"') => Ok(Self::Text(json)),
            _ => serde_json::from_str(json).map(Self::Ids).map_err(|error| wrong("prompt", error)),
        };
        if !json.strip_prefix('[').is_some_and(|items| items.trim_start().starts_with(['"', '['])) {
            return Ok(vec![one(json)?]);
        }
        let items: Vec<&RawValue> = serde_json::from_str(json).map_err(|error| wrong("prompt", error))?;
        items.into_iter().map(|item| one(item.get())).collect()
    }
}

/// Where an answer would end by itself.
fn own_length(replica: &Replica, limit: Option<usize>) -> Option<usize> {
    let Some(limit) = limit else { return Some(replica.settings.answer_tokens) };
    let rng = &mut replica.rng.borrow_mut();
    (rng.f64() < replica.settings.early_stops).then(|| rng.usize(1..=limit))
}

fn empty_prompt() -> ApiError {
    ApiError::invalid("Either prompt or prompt_embeds must be provided and non-empty.").at("prompt")
}

fn read_stream(fields: &Fields<'_>) -> Result<Option<StreamUsage>, ApiError> {
    let stream = fields.boolean("stream")? == Some(true);
    let Some(options) = fields.object("stream_options")? else {
        return Ok(stream.then_some(StreamUsage::None));
    };
    if !stream {
        return Err(ApiError::invalid("Stream options can only be defined when `stream=True`.").at("stream_options"));
    }
    Ok(Some(match (options.boolean("include_usage")?, options.boolean("continuous_usage_stats")?) {
        (Some(true), Some(true)) => StreamUsage::Continuous,
        (Some(true), _) => StreamUsage::AtEnd,
        _ => StreamUsage::None,
    }))
}

fn read_tool_call(fields: &Fields<'_>) -> Result<Option<ToolCall>, ApiError> {
    let Some(choice) = fields.typed::<Value>("tool_choice")? else { return Ok(None) };
    let is_named = choice != "required";
    let tool = if is_named { choice } else { fields.typed::<Value>("tools")?.unwrap_or_default()[0].clone() };
    Ok(tool["function"]["name"].as_str().map(|name| ToolCall { name: name.to_owned(), is_named }))
}

fn read_n(fields: &Fields<'_>, prompts: usize) -> Result<usize, ApiError> {
    let n = fields.integer("n")?.unwrap_or(1);
    let temperature = fields.number("temperature")?.unwrap_or(1.0);
    if temperature < 0.0 {
        let message = format!("temperature must be non-negative, got {temperature}.");
        return Err(ApiError::invalid(message).at("temperature"));
    }
    if n > 1 && temperature == 0.0 {
        return Err(ApiError::invalid(format!("n must be 1 when using greedy sampling, got {n}.")));
    }
    usize::try_from(n).ok().filter(|n| (1..=MAX_CHOICES / prompts).contains(n)).ok_or_else(|| {
        ApiError::invalid(format!("n times the number of prompts must be 1 to {MAX_CHOICES}, got {n} times {prompts}."))
    })
}

fn read_limit(api: Api, fields: &Fields<'_>, context: usize) -> Result<Option<usize>, ApiError> {
    let newer = api == Api::Chat && fields.raw("max_completion_tokens").is_some();
    let name = if newer { "max_completion_tokens" } else { "max_tokens" };
    let message = match fields.integer(name)? {
        None => return Ok((api == Api::Completions).then_some(DEFAULT_COMPLETION_TOKENS)),
        Some(limit @ ..1) => format!("{name} must be at least 1, got {limit}."),
        Some(limit) if limit as usize <= context => return Ok(Some(limit as usize)),
        Some(limit) => format!("{name}={limit} cannot be greater than max_model_len={context}."),
    };
    Err(ApiError::invalid(message).at(name))
}

fn check_vocabulary(fields: &Fields<'_>, inputs: &[Input<'_>], vocab_size: u32) -> Result<(), ApiError> {
    for input in inputs {
        if let Input::Ids(ids) = input
            && let Some(id) = ids.iter().find(|&&id| id >= vocab_size)
        {
            return Err(ApiError::invalid(format!("Token id {id} is out of vocabulary")));
        }
    }
    let biases: Option<std::collections::BTreeMap<u32, f64>> = fields.typed("logit_bias")?;
    match biases.unwrap_or_default().last_key_value() {
        Some((&id, _)) if id >= vocab_size => {
            let message = format!("Token id {id} in logit_bias is out of vocabulary. Vocabulary size: {vocab_size}");
            Err(ApiError::invalid(message).at("logit_bias"))
        }
        _ => Ok(()),
    }
}
