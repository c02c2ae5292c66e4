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
use crate::wire::http::multipart::{self, Part};
use crate::wire::json::{self, Edit, Json, Object, WrongType};

self_cell::self_cell!(
    struct Body {
        owner: Bytes,
        #[covariant]
        dependent: Object,
    }
);

/// What a request asks for, whichever pool serves it.
pub struct Call {
    pub route: &'static Route,
    /// Of a multipart body, only the text fields.
    body: Body,
    /// A multipart body's parts, and the boundary that we send them with.
    upload: Option<Box<(Vec<Part>, String)>>,
    pub is_streamed: bool,
    pub choices: u32,
    pub output_limit: Option<u32>,
    pub shown_usage: ShownUsage,
    /// Some of its fields are an alias's.
    pub has_defaults: bool,
    /// What asks for the engine's counts.
    usage_changes: Vec<Change>,
}

/// A new value for one of the body's fields.
pub struct Change {
    field: &'static str,
    json: String,
    is_appended: bool,
}

/// New JSON for these bytes of the body, deep inside a field.
pub type Replacement = (Range<usize>, String);

impl Change {
    /// With an empty text, the field is removed.
    pub fn set(field: &'static str, json: impl ToString) -> Self {
        Self { field, json: json.to_string(), is_appended: false }
    }

    /// Puts `json` just before the end of the field's list or string.
    pub fn append(field: &'static str, json: String) -> Self {
        Self { field, json, is_appended: true }
    }
}

impl Call {
    /// Reads only the fields that the engine heeds on this route. `multipart_type` is the body's, if it has one.
    pub fn read(route: &'static Route, multipart_type: &[u8], body: Bytes, max_depth: usize) -> Result<Self, ApiError> {
        let (upload, body) = match route.form {
            Some(Form::Audio) => audio::read(multipart_type, &body)
                .map(|(parts, fields)| (Some(Box::new((parts, multipart::new_boundary()))), fields))?,
            _ => (None, body),
        };
        let body = Body::try_new(body, |bytes| parse(bytes, max_depth))?;
        let fields = body.borrow_dependent();
        fan_out::check(route.form, fields)?;
        let (mut is_streamed, mut choices, mut output_limit) = (false, None, Some(0));
        let (mut shown_usage, mut usage_changes) = (ShownUsage::Running, Vec::new());
        if route.generates() {
            is_streamed = fields.boolean("stream")?.unwrap_or(false);
            let mut limits = route.limit_fields.iter().filter_map(|field| count(fields, field).transpose());
            let default_limit = (route.form == Some(Form::Completion)).then_some(vllm::DEFAULT_COMPLETION_TOKENS);
            output_limit = limits.next().transpose()?.or(default_limit);
            match route.dialect {
                Dialect::Chat => choices = count(fields, "n")?,
                Dialect::Responses => responses::check_stateless(fields)?,
                Dialect::Messages => {}
            }
        } else if fields.string("encoding_format")?.is_some_and(|format| format.starts_with("bytes")) {
            // The engine's raw formats are not JSON, and have no counts in them.
            return Err(WrongType { field: "encoding_format", expected: "`float` or `base64`" }.into());
        }
        if is_streamed && route.dialect == Dialect::Chat {
            (shown_usage, usage_changes) = ask_for_usage(fields, upload.is_some())?;
        }
        let choices = choices.unwrap_or(1).max(1);
        Ok(Self {
            route,
            body,
            upload,
            is_streamed,
            choices,
            output_limit,
            shown_usage,
            has_defaults: false,
            usage_changes,
        })
    }

    /// The same call with each of the `defaults` that it lacks. `share` counts the copy that this takes.
    pub fn with_defaults(self, defaults: &Defaults, share: &Share, limits: &Limits) -> Result<Self, ApiError> {
        let edits = defaults.fill(self.route.dialect, self.fields());
        if edits.is_empty() || !self.route.generates() || self.upload.is_some() {
            return Ok(self);
        }
        let mut body = Buffer::new(share.sibling(), None, limits.max_body);
        defaults::splice(self.fields(), &edits, |piece| body.push(piece.as_bytes()));
        body.spare().map_err(|why| ApiError::overflow(why, Code::BodyTooLarge, "body", limits.max_body))?;
        Ok(Self { has_defaults: true, ..Self::read(self.route, &[], body.freeze(), limits.max_json_depth)? })
    }

    pub fn fields(&self) -> &Object<'_> {
        self.body.borrow_dependent()
    }

    /// The file of a multipart body. Of two, the engine takes the last.
    pub fn recording(&self) -> Option<Bytes> {
        let (parts, _) = self.upload.as_deref()?;
        Some(parts.iter().rfind(|part| part.name == "file").map(|part| part.value.clone()).unwrap_or_default())
    }

    /// Whether it asks for the prompt's log probabilities, for which the engine reads nothing from its cache.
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
        ["response_format", "structured_outputs", "output_config", "text"].iter().any(|field| fields.has(field))
            || defaults::forces_tool(fields)
    }

    /// The person behind the request, as the client names them.
    pub fn user(&self) -> Option<std::borrow::Cow<'_, str>> {
        let fields = self.fields();
        let user = fields.get("user").or(fields.get("safety_identifier"));
        (if user.is_null() { fields.get("metadata").at("user_id") } else { user }).word()
    }

    /// Where a value of [`Self::fields`] lies in the body.
    pub fn place_of(&self, value: Json) -> Range<usize> {
        let start = value.0.as_ptr().addr().wrapping_sub(self.body.borrow_owner().as_ptr().addr());
        start..start.saturating_add(value.0.len())
    }

    /// The `content-type` of [`Self::pieces`].
    pub fn content_type(&self) -> [&str; 2] {
        self.upload.as_ref().map_or(["application/json", ""], |upload| ["multipart/form-data; boundary=", &upload.1])
    }

    /// The body that a replica gets: with the edits that every request needs, and with `changes`, of which
    /// the first for each field counts. `replacements` are in the order of the body.
    pub fn pieces<'a>(&'a self, changes: impl Iterator<Item = &'a Change>, replacements: &'a [Replacement]) -> Pieces {
        let mut values: Vec<(_, _, _)> = Vec::new();
        for change in changes.chain(&self.usage_changes) {
            let old = if change.is_appended { self.fields().get(change.field).0 } else { "" };
            let (start, end) = old.split_at(old.len().saturating_sub(1));
            let length = if old.is_empty() && change.json.is_empty() { 0 } else { 3 };
            if values.iter().all(|(field, ..)| *field != change.field) {
                values.push((change.field, [start, &change.json, end], length));
            }
        }
        let mut edits: Vec<Edit> = values.iter().map(|(field, value, length)| (*field, &value[..*length])).collect();
        edits.extend(vllm::WITHHELD_FIELDS.map(|field| (field, &[][..])));
        if self.route.dialect == Dialect::Responses {
            edits.push(responses::STORE_NOTHING);
        }
        match &self.upload {
            Some(upload) => edited_form(&upload.0, &upload.1, &edits),
            None => self.spliced(&edits, replacements),
        }
    }

    fn spliced(&self, edits: &[Edit], replacements: &[Replacement]) -> Pieces {
        let (body, mut pieces, mut small) = (self.body.borrow_owner(), Pieces::new(), Vec::new());
        let mut add = |piece: &str| {
            if piece.len() <= SMALL_WRITE_BYTES || !body.as_ptr_range().contains(&piece.as_ptr()) {
                return small.extend_from_slice(piece.as_bytes());
            }
            pieces.extend([std::mem::take(&mut small).into(), body.slice_ref(piece.as_bytes())]);
        };
        self.fields().splice(edits, |piece| {
            let (place, mut done) = (self.place_of(Json(piece)), 0);
            for (bytes, json) in replacements.iter().filter(|(bytes, _)| place.contains(&bytes.start)) {
                add(&piece[std::mem::replace(&mut done, bytes.end - place.start)..bytes.start - place.start]);
                add(json);
            }
            add(&piece[done..]);
        });
        pieces.push_back(small.into());
        pieces
    }
}

fn edited_form(parts: &[Part], boundary: &str, edits: &[Edit]) -> Pieces {
    let kept = parts.iter().filter(|part| edits.iter().all(|(field, _)| *field != part.name)).cloned();
    let added = edits.iter().filter(|(_, value)| !value.is_empty()).map(|(field, value)| {
        let json = value.concat();
        let text = Json(&json).string().map_or_else(|| json.clone(), Into::into);
        Part { name: (*field).to_owned(), file_name: None, value: text.into() }
    });
    multipart::write(boundary, kept.chain(added)).collect()
}

fn parse(body: &[u8], max_depth: usize) -> Result<Object<'_>, ApiError> {
    let invalid = |cause: &dyn std::fmt::Display| {
        ApiError::new(Code::InvalidJson, format!("The body is not a JSON object: {cause}."))
    };
    let text = simdutf8::compat::from_utf8(body).map_err(|error| invalid(&error))?;
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    match Object::within(text, max_depth) {
        Some(object) => Ok(object),
        None if json::is_deeper_than(body, max_depth) => {
            Err(ApiError::new(Code::JsonTooDeep, format!("The body nests deeper than max_json_depth, {max_depth}.")))
        }
        None => Object::parse(text).map_err(|error| invalid(&error)),
    }
}

/// Whether the value is in range is for the engine to judge.
fn count(fields: &Object, field: &'static str) -> Result<Option<u32>, ApiError> {
    Ok(fields.integer(field)?.map(|value| value.clamp(0, u32::MAX.into()) as u32))
}

/// The engine's counts are the bill, so we ask for all of them. Also says which the client asked for.
fn ask_for_usage(fields: &Object, is_form: bool) -> Result<(ShownUsage, Vec<Change>), WrongType> {
    let shown = |options: &Object, [at_end, running]: [&'static str; 2]| {
        Ok(match (options.boolean(at_end)?, options.boolean(running)?) {
            (Some(true), Some(true)) => ShownUsage::Running,
            (Some(true), _) => ShownUsage::Final,
            _ => ShownUsage::None,
        })
    };
    if is_form {
        let names = ["stream_include_usage", "stream_continuous_usage_stats"];
        return Ok((shown(fields, names)?, names.map(|name| Change::set(name, true)).into()));
    }
    let names = ["include_usage", "continuous_usage_stats"];
    let (options, mut spliced) = (fields.object("stream_options")?.unwrap_or(Object::EMPTY), String::with_capacity(64));
    options.splice(&names.map(|name| (name, &["true"][..])), |piece| spliced.push_str(piece));
    Ok((shown(&options, names)?, vec![Change { field: "stream_options", json: spliced, is_appended: false }]))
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
