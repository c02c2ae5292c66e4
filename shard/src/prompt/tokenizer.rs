//! A model's tokenizer and chat template, loaded from the files that Transformers reads.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use super::conversation::{Conversation, Part};
use super::encoder::Encoder;
use super::memory::MEMORY;
use super::render::{MEDIA_MARK, render};
use super::size::{Fallback, Halt, Settings, Truncation};
use super::template::Template;
use super::turns::{finish, give_way};
use super::{chat, excerpt, family};
use crate::wire::json::Object;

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
    pub(super) encoder: Encoder,
    /// The templates, or why there are none.
    templates: Result<Templates, String>,
}

struct Templates {
    default: Template,
    /// A few models have another template for requests with tools.
    tool_use: Option<Template>,
}

/// The sources of a model's own [`Templates`].
struct TemplateSources {
    default: Option<String>,
    tool_use: Option<String>,
}

impl TemplateSources {
    /// Files win over the configuration.
    fn read(folder: &Path, config: &Value) -> Result<Self, LoadError> {
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let configured = &config["chat_template"];
        let named = |name: &str| {
            let entry = configured.as_array()?.iter().find(|entry| entry["name"] == name)?;
            text(&entry["template"])
        };
        let default = read(folder, TEMPLATE)?
            .or(text(&read_json(folder, PROCESSOR_TEMPLATE)?["chat_template"]))
            .or_else(|| text(configured))
            .or_else(|| named("default"));
        let tool_use = read(folder, TOOL_TEMPLATE)?.or_else(|| named("tool_use"));
        Ok(Self { default, tool_use })
    }

    fn compile(&self, special_tokens: &[(String, String)]) -> Result<Templates, String> {
        let compile = |source: &str| {
            compile_and_probe(source, special_tokens)
                .map_err(|cause| format!("the model's chat template does not compile: {cause}"))
        };
        let Some(default) = &self.default else { return Err("the model has no chat template".to_owned()) };
        let default = compile(default)?;
        let tool_use = self.tool_use.as_deref().map(compile).transpose()?;
        Ok(Templates { default, tool_use })
    }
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
        let templates = match chat_template {
            Some(source) => match compile_and_probe(source, &special_tokens) {
                Ok(default) => Ok(Templates { default, tool_use: None }),
                Err(cause) => return Err(LoadError::Template(cause.to_string())),
            },
            None => TemplateSources::read(folder, &config)?.compile(&special_tokens),
        };
        let model_config = read_json(folder, MODEL_CONFIG)?;
        family::rebuild(&mut file, &config, model_config["model_type"].as_str().unwrap_or_default());
        let invalid = |cause| LoadError::Invalid { path: folder.join(TOKENIZER), cause };
        let encoder = Encoder::new(file).map_err(|error| invalid(error.to_string()))?;
        // Its index takes some milliseconds to lay out, which no request should wait for.
        LazyLock::force(&MEMORY);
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
        let conversation = chat::read(body).ok()?;
        if !conversation.parts().all(|part| matches!(part, Part::Text(_))) {
            return None;
        }
        let settings = Settings { root: 0, media_tokens: 0, max_tokens: usize::MAX, hurry: None };
        let template = self.template_for(&conversation).ok()?;
        let text = render(template, &conversation)?;
        let ids = finish(self.conversation_ids(&conversation, &text, settings)).ok()?;
        Some(ids[Truncation::of(body).kept(ids.len())].to_vec())
    }

    /// Why every chat request will be estimated, if it will.
    pub fn template_problem(&self) -> Option<&str> {
        self.templates.as_ref().err().map(String::as_str)
    }

    /// What becomes of a text of `bytes` that cannot be tokenized: its size alone may show that it is too long.
    pub(super) fn judge_unread(&self, bytes: usize, settings: Settings, why: Fallback) -> Halt {
        let least_tokens = bytes / self.encoder.longest_token_bytes;
        if least_tokens > settings.max_tokens { Halt::TooLong } else { why.into() }
    }

    pub(super) fn needs_system_first(&self) -> bool {
        let Ok(Templates { default, tool_use }) = &self.templates else { return false };
        default.needs_system_first || tool_use.as_ref().is_some_and(|template| template.needs_system_first)
    }

    pub(super) fn template_for(&self, conversation: &Conversation) -> Result<&Template, Fallback> {
        let templates = self.templates.as_ref().map_err(|_| Fallback::Unrenderable)?;
        match &templates.tool_use {
            Some(tool_use) if conversation.tools.is_some() => Ok(tool_use),
            _ => Ok(&templates.default),
        }
    }

    /// `text` is the rendered conversation. Each file becomes `media_tokens` ids made from its digest, so
    /// a conversation keeps the hashes of its earlier turns when an image joins it.
    pub(super) async fn conversation_ids(
        &self,
        conversation: &Conversation<'_>,
        text: &str,
        Settings { root, media_tokens, max_tokens, .. }: Settings,
    ) -> Result<Vec<u32>, Halt> {
        let digests =
            Vec::from_iter(conversation.parts().filter_map(Part::file).map(|file| xxh3_64(file.0.as_bytes())));
        let texts = if digests.is_empty() { vec![text] } else { text.splitn(digests.len() + 2, MEDIA_MARK).collect() };
        let media_ids = digests.len() * media_tokens as usize;
        if texts.len() != digests.len() + 1 || media_ids > MAX_MEDIA_TOKENS {
            return Err(Fallback::Media.into());
        }
        let mut ids = Vec::with_capacity(text.len() + media_ids + 2);
        let encoder = self.encoder.cached_under(root);
        encoder.encode(texts[0], conversation.adds_special_tokens, max_tokens, &mut ids).await?;
        for (digest, text) in digests.into_iter().zip(&texts[1..]) {
            ids.extend([digest as u32, (digest >> 32) as u32].into_iter().cycle().take(media_tokens as usize));
            give_way().await;
            encoder.encode(text, false, max_tokens, &mut ids).await?;
        }
        Ok(ids)
    }
}

fn compile_and_probe(source: &str, special_tokens: &[(String, String)]) -> Result<Template, minijinja::Error> {
    let mut template = Template::compile(source, special_tokens)?;
    template.takes_excerpts = excerpt::is_sound_for(&template);
    Ok(template)
}

/// The variables such as `bos_token` that every template can use.
fn special_tokens(config: &Value, older_map: &Value) -> Vec<(String, String)> {
    let mut tokens = Vec::new();
    for (name, token) in [older_map, config].into_iter().filter_map(Value::as_object).flatten() {
        if name.ends_with("_token")
            && let Some(text) = token.as_str().or(token["content"].as_str())
        {
            tokens.push((name.clone(), text.to_owned()));
        }
    }
    tokens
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
