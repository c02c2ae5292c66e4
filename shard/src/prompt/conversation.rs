//! The chat that vLLM makes of a request in any dialect. A conversation only points into the body.
//!
//! A conversation leaves out what changes from turn to turn without changing the prompt, such as item ids and
//! `cache_control` marks, so even hashes of its bytes hold from one turn to the next.

use std::borrow::Cow;

use crate::wire::json::{Json, Object};

/// Stands for the words that a template puts round each message and tool.
const FRAME: Part = Part::Text(Json(r#"{"role":,"content":}"#));

#[derive(Default)]
pub struct Conversation<'a> {
    pub messages: Vec<ChatMessage<'a>>,
    pub tools: Option<Vec<Tool<'a>>>,
    pub documents: Json<'a>,
    pub template_options: Json<'a>,
    pub reasoning_effort: Json<'a>,
    /// The model goes on with the last message.
    pub continues: bool,
    pub adds_generation_prompt: bool,
    pub adds_special_tokens: bool,
}

#[derive(Clone, Default, Hash)]
pub struct ChatMessage<'a> {
    pub role: Cow<'a, str>,
    pub parts: Vec<Part<'a>>,
    /// With this, the parts are joined into one text before the template sees them.
    pub joint: Option<&'static str>,
    pub calls: Vec<ToolCall<'a>>,
    pub reasoning: Option<Vec<Json<'a>>>,
    /// Other fields, which reach the template as they are.
    pub fields: Vec<(&'static str, Json<'a>)>,
}

#[derive(Clone, Copy, Hash)]
pub enum Part<'a> {
    Text(Json<'a>),
    /// Something that we cannot reproduce. It stands as its JSON, so the turns before it keep their hashes.
    Unknown(Json<'a>),
    /// An image, sound or video, or its address.
    File(Json<'a>),
}

#[derive(Default, Hash)]
pub struct Tool<'a> {
    pub name: ToolName<'a>,
    pub description: Json<'a>,
    pub parameters: Json<'a>,
    /// Parameters with no `type` get the type `object`.
    pub takes_object: bool,
    pub strict: Json<'a>,
    /// `defer_loading` on the function.
    pub function_deferred: Json<'a>,
    /// `defer_loading` on the tool round the function.
    pub tool_deferred: Json<'a>,
}

#[derive(Clone, Default, Hash)]
pub struct ToolCall<'a> {
    pub id: Json<'a>,
    pub name: ToolName<'a>,
    /// An object, or a string that holds one.
    pub arguments: Json<'a>,
    /// `arguments` is instead the value of the one argument, `input`.
    pub is_freeform: bool,
}

#[derive(Clone, Copy, Default, Hash)]
pub struct ToolName<'a> {
    pub namespace: Json<'a>,
    pub own: Json<'a>,
}

impl<'a> From<Json<'a>> for ToolName<'a> {
    fn from(own: Json<'a>) -> Self {
        Self { namespace: Json::NULL, own }
    }
}

impl<'a> Part<'a> {
    pub fn text(self) -> Option<Json<'a>> {
        match self {
            Self::Text(text) => Some(text),
            Self::Unknown(_) | Self::File(_) => None,
        }
    }

    fn text_bytes(self) -> usize {
        match self {
            Self::Text(Json::NULL) | Self::File(_) => 0,
            Self::Text(Json(text)) | Self::Unknown(Json(text)) => text.len(),
        }
    }

    pub fn file(self) -> Option<Json<'a>> {
        match self {
            Self::File(file) => Some(file),
            Self::Text(_) | Self::Unknown(_) => None,
        }
    }
}

impl<'a> Tool<'a> {
    /// With the fields that every dialect keeps beside a function's name.
    pub fn read(body: &Object<'a>, function: Json<'a>, parameters: &str) -> Self {
        let [name, description, parameters, strict, deferred] =
            body.pick(function, ["name", "description", parameters, "strict", "defer_loading"]);
        Self {
            name: name.into(),
            description,
            parameters,
            takes_object: false,
            strict,
            function_deferred: deferred,
            tool_deferred: Json::NULL,
        }
    }

    fn contents(&self) -> impl Iterator<Item = Part<'_>> {
        let texts = [self.name.namespace, self.name.own, self.description, self.parameters];
        [FRAME].into_iter().chain(texts.map(Part::Text))
    }
}

impl<'a> ChatMessage<'a> {
    pub fn new(role: impl Into<Cow<'a, str>>, parts: impl Into<Vec<Part<'a>>>) -> Self {
        Self { role: role.into(), parts: parts.into(), ..Self::default() }
    }

    pub fn tool_result(call_id: Json<'a>, parts: Vec<Part<'a>>) -> Self {
        Self { fields: vec![("tool_call_id", call_id)], ..Self::new("tool", parts) }
    }

    pub fn is_system(&self) -> bool {
        matches!(&*self.role, "system" | "developer")
    }

    pub fn text_bytes(&self) -> usize {
        self.contents().map(Part::text_bytes).sum()
    }

    fn contents(&self) -> impl Iterator<Item = Part<'_>> {
        let opening = [FRAME, Part::Text(Json(&self.role))];
        let reasoning = self.reasoning.iter().flatten().copied();
        let calls = self.calls.iter().flat_map(|call| [call.id, call.name.namespace, call.name.own, call.arguments]);
        let fields = self.fields.iter().map(|(_, value)| *value);
        let others = reasoning.chain(calls).chain(fields).map(Part::Text);
        opening.into_iter().chain(self.parts.iter().copied()).chain(others)
    }
}

impl<'a> Conversation<'a> {
    pub fn parts(&self) -> impl Iterator<Item = Part<'a>> {
        self.messages.iter().flat_map(|message| &message.parts).copied()
    }

    /// All that can reach the prompt, in about the order that templates give it.
    pub fn contents(&self) -> impl Iterator<Item = Part<'_>> {
        let messages = self.messages.iter().flat_map(ChatMessage::contents);
        self.contents_before_messages().chain(messages).filter(|part| !matches!(part, Part::Text(Json::NULL)))
    }

    fn contents_before_messages(&self) -> impl Iterator<Item = Part<'_>> {
        let options = [self.template_options, self.reasoning_effort, self.documents].map(Part::Text);
        options.into_iter().chain(self.tools.iter().flatten().flat_map(Tool::contents))
    }

    pub fn bytes_before_messages(&self) -> usize {
        self.contents_before_messages().map(Part::text_bytes).sum()
    }

    pub fn text_bytes(&self) -> usize {
        self.bytes_before_messages() + self.messages.iter().map(ChatMessage::text_bytes).sum::<usize>()
    }

    /// About how many JSON values are written inside the strings of past calls.
    pub fn values_in_arguments(&self) -> usize {
        let mut values = 0;
        for call in self.messages.iter().flat_map(|message| &message.calls) {
            if let Some(text) = call.arguments.escaped() {
                values += text.bytes().filter(|byte| b"[{,".contains(byte)).count();
            }
        }
        values
    }
}
