//! A request's body: parsed once, and sent to any replica as its own pieces and a few edits.

use std::ops::Range;

use bytes::Bytes;

use super::defaults::{self, Defaults};
use super::dialect::Dialect;
use super::error::{ApiError, Code};
use super::route::{Form, Route};
use super::stream::ShownUsage;
use super::{audio, fan_out, responses};
use crate::buffers::{Buffer, Share};
use crate::io::socket::{Pieces, SMALL_WRITE_BYTES};
use crate::settings::Limits;
use crate::vllm;
use crate::wire::http::multipart::{self, FormPart};
use crate::wire::json::{self, Edit, Json, Object, WrongType};

self_cell::self_cell!(
    struct ParsedBody {
        owner: Bytes,
        #[covariant]
        dependent: Object,
    }
);

/// What a request asks for, whichever pool serves it.
pub struct Call {
    pub route: &'static Route,
    /// Of a multipart body, only the text fields.
    body: ParsedBody,
    upload: Option<Box<Upload>>,
    pub is_streamed: bool,
    pub choices: u32,
    pub output_limit: Option<u32>,
    pub shown_usage: ShownUsage,
    /// Some of the body's fields are an alias's defaults.
    pub has_defaults: bool,
    /// What asks for the engine's counts.
    usage_changes: Vec<Change>,
}

/// A multipart body.
struct Upload {
    parts: Vec<FormPart>,
    /// Our own, with which the parts are sent on.
    boundary: String,
}

/// A new value for one of the body's fields.
pub struct Change {
    field: &'static str,
    json: String,
    is_appended: bool,
}

/// New JSON for some bytes of the body, deep inside a field.
pub struct Replacement {
    pub place: Range<usize>,
    pub json: String,
}

impl Change {
    /// With an empty text, the field is removed.
    pub fn set(field: &'static str, json: impl ToString) -> Self {
        Self { field, json: json.to_string(), is_appended: false }
    }

    /// Puts `json` just before the end of the field's list or string.
    pub fn append(field: &'static str, json: String) -> Self {
        Self { field, json, is_appended: true }
    }

    fn new_value<'a>(&'a self, fields: &Object<'a>) -> NewValue<'a> {
        let old = if self.is_appended { fields.get(self.field).0 } else { "" };
        let (start, closing_mark) = old.split_at(old.len().saturating_sub(1));
        NewValue { field: self.field, pieces: [start, &self.json, closing_mark] }
    }
}

/// A field's JSON after a [`Change`], in pieces, so that an old value is not copied to be appended to.
struct NewValue<'a> {
    field: &'static str,
    pieces: [&'a str; 3],
}

impl NewValue<'_> {
    fn as_edit(&self) -> Edit<'_> {
        let is_removed = self.pieces.iter().all(|piece| piece.is_empty());
        if is_removed { (self.field, &[]) } else { (self.field, &self.pieces) }
    }
}

impl Call {
    /// Reads only the fields that the engine heeds on this route. `multipart_type` is the body's, if it has one.
    pub fn read(
        route: &'static Route,
        multipart_type: &[u8],
        mut body: Bytes,
        max_depth: usize,
    ) -> Result<Self, ApiError> {
        let mut upload = None;
        if route.form == Some(Form::Audio) {
            let (parts, text_fields) = audio::read(multipart_type, &body)?;
            upload = Some(Box::new(Upload { parts, boundary: multipart::new_boundary() }));
            body = text_fields;
        }
        let mut call = Self {
            route,
            body: ParsedBody::try_new(body, |bytes| parse(bytes, max_depth))?,
            upload,
            is_streamed: false,
            choices: 1,
            output_limit: Some(0),
            shown_usage: ShownUsage::Running,
            has_defaults: false,
            usage_changes: Vec::new(),
        };
        fan_out::check(route.form, call.fields())?;
        if route.generates() {
            call.read_generation_settings()?;
        } else {
            check_encoding_format(call.fields())?;
        }
        Ok(call)
    }

    fn read_generation_settings(&mut self) -> Result<(), ApiError> {
        let fields = self.body.borrow_dependent();
        self.is_streamed = fields.boolean("stream")?.unwrap_or(false);
        self.output_limit = output_limit(self.route, fields)?;
        match self.route.dialect {
            Dialect::Chat => {
                self.choices = count(fields, "n")?.unwrap_or(1).max(1);
                if self.is_streamed {
                    self.ask_for_usage()?;
                }
            }
            Dialect::Responses => responses::check_stateless(fields)?,
            Dialect::Messages => {}
        }
        Ok(())
    }

    /// The engine's counts are the bill, so we ask for all of them. Also notes which the client asked for.
    fn ask_for_usage(&mut self) -> Result<(), WrongType> {
        let fields = self.body.borrow_dependent();
        if self.upload.is_some() {
            let at_end = "stream_include_usage";
            let running = "stream_continuous_usage_stats";
            self.shown_usage = shown_usage(fields, at_end, running)?;
            self.usage_changes = vec![Change::set(at_end, true), Change::set(running, true)];
            return Ok(());
        }
        let at_end = "include_usage";
        let running = "continuous_usage_stats";
        let options = fields.object("stream_options")?.unwrap_or(Object::EMPTY);
        self.shown_usage = shown_usage(&options, at_end, running)?;
        let mut json = String::with_capacity(64);
        options.splice(&[(at_end, &["true"]), (running, &["true"])], |piece| json.push_str(piece));
        self.usage_changes = vec![Change { field: "stream_options", json, is_appended: false }];
        Ok(())
    }

    /// The same call with each of the `defaults` that it lacks. `share` counts the copy that this takes.
    pub fn with_defaults(self, defaults: &Defaults, share: &Share, limits: &Limits) -> Result<Self, ApiError> {
        let edits = defaults.fill(self.route.dialect, self.fields());
        if edits.is_empty() || !self.route.generates() || self.upload.is_some() {
            return Ok(self);
        }
        let mut body = Buffer::new(share.sibling(), None, limits.max_body);
        defaults::splice(self.fields(), &edits, |piece| body.push(piece.as_bytes()));
        if let Err(overflow) = body.spare() {
            return Err(ApiError::overflow(overflow, Code::BodyTooLarge, "body", limits.max_body));
        }
        let mut call = Self::read(self.route, &[], body.freeze(), limits.max_json_depth)?;
        call.has_defaults = true;
        Ok(call)
    }

    pub fn fields(&self) -> &Object<'_> {
        self.body.borrow_dependent()
    }

    /// The file of a multipart body. Of two, the engine takes the last.
    pub fn recording(&self) -> Option<Bytes> {
        let upload = self.upload.as_ref()?;
        match upload.parts.iter().rfind(|part| part.name == "file") {
            Some(file) => Some(file.value.clone()),
            None => Some(Bytes::new()),
        }
    }

    /// Whether the call asks for the prompt's log probabilities, for which the engine reads nothing from its cache.
    pub fn bypasses_cache(&self) -> Result<bool, WrongType> {
        let fields = self.fields();
        let echoes_them = match self.route.form {
            Some(Form::Chat) => fields.boolean("echo")? == Some(true),
            Some(Form::Completion) => fields.boolean("echo")? == Some(true) && fields.has("logprobs"),
            _ => return Ok(false),
        };
        Ok(echoes_them || fields.has("prompt_logprobs"))
    }

    /// Whether the engine compiles a grammar first, during which later requests overtake it.
    pub fn has_grammar(&self) -> bool {
        let fields = self.fields();
        let format_fields = ["response_format", "structured_outputs", "output_config", "text"];
        format_fields.iter().any(|field| fields.has(field)) || defaults::forces_tool(fields)
    }

    /// The person behind the request, as the client names them.
    pub fn user(&self) -> Option<std::borrow::Cow<'_, str>> {
        let fields = self.fields();
        let mut user = fields.get("user").or(fields.get("safety_identifier"));
        if user.is_null() {
            user = fields.get("metadata").at("user_id");
        }
        user.word()
    }

    /// Where a value of [`Self::fields`] lies in the body.
    pub fn place_of(&self, value: Json) -> Range<usize> {
        let start = value.0.as_ptr().addr().wrapping_sub(self.body.borrow_owner().as_ptr().addr());
        start..start.saturating_add(value.0.len())
    }

    /// The `content-type` of [`Self::pieces`], as two texts to be written one after the other.
    pub fn content_type(&self) -> [&str; 2] {
        match &self.upload {
            Some(upload) => ["multipart/form-data; boundary=", &upload.boundary],
            None => ["application/json", ""],
        }
    }

    /// The body that a replica gets: with the edits that every request needs, and with `changes`, of which
    /// the first for each field counts. `replacements` are in the order of the body.
    pub fn pieces<'a>(&'a self, changes: impl Iterator<Item = &'a Change>, replacements: &'a [Replacement]) -> Pieces {
        let mut values: Vec<NewValue> = Vec::new();
        for change in changes.chain(&self.usage_changes) {
            if values.iter().all(|value| value.field != change.field) {
                values.push(change.new_value(self.fields()));
            }
        }
        let mut edits: Vec<Edit> = values.iter().map(NewValue::as_edit).collect();
        edits.extend(vllm::WITHHELD_FIELDS.map(|field| (field, &[][..])));
        if self.route.dialect == Dialect::Responses {
            edits.push(responses::STORE_NOTHING);
        }
        match &self.upload {
            Some(upload) => upload.edited(&edits),
            None => self.spliced(&edits, replacements),
        }
    }

    fn spliced(&self, edits: &[Edit], replacements: &[Replacement]) -> Pieces {
        let body = self.body.borrow_owner();
        let mut pieces = Pieces::new();
        // Small pieces are copied together. Large ones are sent from where they lie in the body.
        let mut copied = Vec::new();
        let mut add = |piece: &str| {
            let is_in_body = body.as_ptr_range().contains(&piece.as_ptr());
            if is_in_body && piece.len() > SMALL_WRITE_BYTES {
                pieces.push_back(std::mem::take(&mut copied).into());
                pieces.push_back(body.slice_ref(piece.as_bytes()));
            } else {
                copied.extend_from_slice(piece.as_bytes());
            }
        };
        self.fields().splice(edits, |piece| {
            let place = self.place_of(Json(piece));
            let mut done = 0;
            for Replacement { place: replaced, json } in replacements {
                if place.contains(&replaced.start) {
                    add(&piece[done..replaced.start - place.start]);
                    add(json);
                    done = replaced.end - place.start;
                }
            }
            add(&piece[done..]);
        });
        pieces.push_back(copied.into());
        pieces
    }
}

impl Upload {
    fn edited(&self, edits: &[Edit]) -> Pieces {
        let is_edited = |part: &FormPart| edits.iter().any(|(field, _)| *field == part.name);
        let kept = self.parts.iter().filter(|part| !is_edited(part)).cloned();
        let not_removed = edits.iter().filter(|(_, pieces)| !pieces.is_empty());
        let added = not_removed.map(|(field, pieces)| text_part(field, pieces.concat()));
        multipart::write(&self.boundary, kept.chain(added)).collect()
    }
}

/// A form holds a string without its quotes, and any other value as its JSON.
fn text_part(field: &str, json: String) -> FormPart {
    let text = match Json(&json).string() {
        Some(string) => string.into_owned(),
        None => json,
    };
    FormPart { name: field.to_owned(), file_name: None, value: text.into() }
}

fn parse(body: &[u8], max_depth: usize) -> Result<Object<'_>, ApiError> {
    let invalid = |cause: &dyn std::fmt::Display| {
        ApiError::new(Code::InvalidJson, format!("The body is not a JSON object: {cause}."))
    };
    let text = simdutf8::compat::from_utf8(body).map_err(|error| invalid(&error))?;
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    if let Some(object) = Object::within(text, max_depth) {
        return Ok(object);
    }
    if json::is_deeper_than(body, max_depth) {
        let message = format!("The body nests deeper than max_json_depth, {max_depth}.");
        return Err(ApiError::new(Code::JsonTooDeep, message));
    }
    Object::parse(text).map_err(|error| invalid(&error))
}

/// The engine's raw formats are not JSON, and have no counts in them.
fn check_encoding_format(fields: &Object) -> Result<(), WrongType> {
    if fields.string("encoding_format")?.is_some_and(|format| format.starts_with("bytes")) {
        return Err(WrongType { field: "encoding_format", expected: "`float` or `base64`" });
    }
    Ok(())
}

fn output_limit(route: &Route, fields: &Object) -> Result<Option<u32>, ApiError> {
    for field in route.limit_fields {
        if let Some(limit) = count(fields, field)? {
            return Ok(Some(limit));
        }
    }
    match route.form {
        Some(Form::Completion) => Ok(Some(vllm::DEFAULT_COMPLETION_TOKENS)),
        _ => Ok(None),
    }
}

/// Whether the value is in range is for the engine to judge.
fn count(fields: &Object, field: &'static str) -> Result<Option<u32>, ApiError> {
    Ok(fields.integer(field)?.map(|value| value.clamp(0, u32::MAX.into()) as u32))
}

/// `at_end` and `running` name the two options by which a client asks for counts.
fn shown_usage(options: &Object, at_end: &'static str, running: &'static str) -> Result<ShownUsage, WrongType> {
    Ok(match (options.boolean(at_end)?, options.boolean(running)?) {
        (Some(true), Some(true)) => ShownUsage::Running,
        (Some(true), _) => ShownUsage::Final,
        _ => ShownUsage::None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_body_is_sent_from_where_it_lies() {
        let text = format!(r#"{{"model":"a","prompt":"{0}","priority":1,"x":"{0}"}}"#, "word ".repeat(9000));
        let body = Bytes::from(text.clone());
        let call = Call::read(Route::at("/v1/completions").unwrap(), &[], body.clone(), 8).unwrap();
        let pieces = Vec::from(call.pieces([Change::set("model", "\"b\"")].iter(), &[]));
        assert_eq!(pieces.concat(), text.replace("\"a\"", "\"b\"").replace(",\"priority\":1", "").as_bytes());
        let copies = pieces.iter().filter(|piece| !body.as_ptr_range().contains(&piece.as_ptr()));
        assert!(copies.map(Bytes::len).sum::<usize>() < 20);
    }
}
