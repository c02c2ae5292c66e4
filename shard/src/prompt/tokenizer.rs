//! A model's tokenizer and chat template, loaded from the files that Transformers reads.

use std::io;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::chat::{MEDIA_MARK, Rendered};
use super::encoder::Encoder;
use super::template::Template;
use super::{Fallback, Truncation, chat, family, flag};
use crate::json::Object;

const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const MODEL_CONFIG: &str = "config.json";
const TEMPLATE: &str = "chat_template.jinja";
const PROCESSOR_TEMPLATE: &str = "chat_template.json";
const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";

/// A few bytes of media stand for many ids, so the size of the body is no bound on them.
const MAX_MEDIA_TOKENS: usize = 1 << 18;

/// The files that [`Tokenizer::load`] reads. Only the first must exist.
pub const FILES: [&str; 7] =
    [TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, MODEL_CONFIG, TEMPLATE, PROCESSOR_TEMPLATE, TOOL_TEMPLATE];

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("{} has no {TOKENIZER}", .0.display())]
    Missing(PathBuf),
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("{} is not usable: {cause}", path.display())]
    Invalid { path: PathBuf, cause: String },
    #[error("the chat template does not compile: {0}")]
    Template(String),
}

pub struct Tokenizer {
    encoder: Encoder,
    /// Or why there are none.
    templates: Result<Templates, String>,
}

struct Templates {
    default: Template,
    /// A few models have another template for requests with tools.
    tool_use: Option<Template>,
}

impl Tokenizer {
    /// Loads the tokenizer in `folder`. `chat_template` is the source of a template to use in place
    /// of the model's. This reads files and takes up to a second, so it is not for a shard.
    pub fn load(folder: &Path, chat_template: Option<&str>) -> Result<Self, LoadError> {
        let mut file = read_json(folder, TOKENIZER)?;
        if file.is_null() {
            return Err(LoadError::Missing(folder.into()));
        }
        let config = read_json(folder, TOKENIZER_CONFIG)?;
        let special_tokens = special_tokens(&config, &read_json(folder, SPECIAL_TOKENS)?);
        let compile = |source: &str| Template::compile(source, &special_tokens).map_err(|error| error.to_string());
        let templates = match chat_template {
            Some(source) => Ok(Templates { default: compile(source).map_err(LoadError::Template)?, tool_use: None }),
            None => match template_sources(folder, &config)? {
                (None, _) => Err("the model has no chat template".to_owned()),
                (Some(default), tool_use) => compile(&default)
                    .and_then(|default| {
                        Ok(Templates { default, tool_use: tool_use.as_deref().map(compile).transpose()? })
                    })
                    .map_err(|cause| format!("the model's chat template does not compile: {cause}")),
            },
        };
        family::rebuild(
            &mut file,
            &config,
            read_json(folder, MODEL_CONFIG)?["model_type"].as_str().unwrap_or_default(),
        );
        let invalid = |cause| LoadError::Invalid { path: folder.join(TOKENIZER), cause };
        let encoder = Encoder::new(file).map_err(|error| invalid(error.to_string()))?;
        Ok(Self { encoder, templates })
    }

    /// The ids of a text, with no special tokens added and no use of the cache. Empty if the
    /// tokenizer refuses the text.
    pub fn encode(&self, text: &str) -> Vec<u32> {
        self.encoder.encode_whole(text).unwrap_or_default()
    }

    /// The ids that the engine makes of a chat request, after any truncation that it asks for.
    /// `None` if we cannot know them.
    pub fn encode_chat(&self, body: &Object) -> Option<Vec<u32>> {
        let (ids, _) = self.chat_ids(body, 0).ok().filter(|(_, has_media)| !has_media)?;
        Some(ids[Truncation::of(body).kept(ids.len())].to_vec())
    }

    /// Why every chat request will be estimated, if it will.
    pub fn template_problem(&self) -> Option<&str> {
        self.templates.as_ref().err().map(String::as_str)
    }

    pub(super) fn text_ids(&self, text: &str, add_special_tokens: bool) -> Option<Vec<u32>> {
        self.encoder.encode(text, add_special_tokens)
    }

    pub(super) fn needs_system_first(&self) -> bool {
        let needs = |template: &Template| template.needs_system_first;
        self.templates.as_ref().is_ok_and(|all| needs(&all.default) || all.tool_use.as_ref().is_some_and(needs))
    }

    /// The ids of a chat, and whether it has media. Each file becomes `media_tokens` ids made from its
    /// digest, so a conversation keeps the hashes of its earlier turns when an image joins it.
    pub(super) fn chat_ids(&self, body: &Object, media_tokens: u32) -> Result<(Vec<u32>, bool), Fallback> {
        let templates = self.templates.as_ref().map_err(|_| Fallback::Unrenderable)?;
        let tool_use = templates.tool_use.as_ref().filter(|_| body.get("tools").is_some());
        let Rendered { text, media } = chat::render(tool_use.unwrap_or(&templates.default), body)?;
        let add_special_tokens = flag(body, "add_special_tokens", false)?;
        let encode = |text, add_special_tokens| self.text_ids(text, add_special_tokens).ok_or(Fallback::Unrenderable);
        if media.is_empty() {
            return Ok((encode(&text, add_special_tokens)?, false));
        }
        if text.matches(MEDIA_MARK).count() != media.len() || media.len() * media_tokens as usize > MAX_MEDIA_TOKENS {
            return Err(Fallback::Media);
        }
        let mut texts = text.split(MEDIA_MARK);
        let mut ids = encode(texts.next().unwrap_or_default(), add_special_tokens)?;
        for (digest, text) in media.into_iter().zip(texts) {
            ids.extend([digest as u32, (digest >> 32) as u32].into_iter().cycle().take(media_tokens as usize));
            ids.extend(encode(text, false)?);
        }
        Ok((ids, true))
    }
}

/// The model's default template, and its template for tools. Files win over the configuration.
fn template_sources(folder: &Path, config: &Value) -> Result<(Option<String>, Option<String>), LoadError> {
    let text = |value: &Value| value.as_str().map(str::to_owned);
    let configured = &config["chat_template"];
    let named = |name: &str| text(&configured.as_array()?.iter().find(|entry| entry["name"] == name)?["template"]);
    let default = read(folder, TEMPLATE)?
        .or(text(&read_json(folder, PROCESSOR_TEMPLATE)?["chat_template"]))
        .or_else(|| text(configured))
        .or_else(|| named("default"));
    Ok((default, read(folder, TOOL_TEMPLATE)?.or_else(|| named("tool_use"))))
}

/// The variables such as `bos_token` that every template can use.
fn special_tokens(config: &Value, older_map: &Value) -> Vec<(String, String)> {
    let fields = [older_map, config].into_iter().filter_map(Value::as_object).flatten();
    fields
        .filter(|(name, _)| name.ends_with("_token"))
        .filter_map(|(name, token)| Some((name.clone(), token.as_str().or(token["content"].as_str())?.to_owned())))
        .collect()
}

fn read(folder: &Path, name: &str) -> Result<Option<String>, LoadError> {
    let path = folder.join(name);
    match std::fs::read_to_string(&path) {
        Ok(text) => Ok(Some(text)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(LoadError::Unreadable { path, cause }),
    }
}

/// The object in a file, or `null` if there is no such file.
fn read_json(folder: &Path, name: &str) -> Result<Value, LoadError> {
    let Some(text) = read(folder, name)? else { return Ok(Value::Null) };
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map(Value::Object)
        .map_err(|error| LoadError::Invalid { path: folder.join(name), cause: error.to_string() })
}
