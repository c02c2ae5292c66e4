//! Makes OpenTelemetry spans of a request's record.

use std::time::{Duration, SystemTime};

use opentelemetry::trace::{SpanContext, SpanId, SpanKind, Status, TraceFlags, TraceState};
use opentelemetry::{InstrumentationScope, KeyValue};
use opentelemetry_sdk::trace::SpanData;
use shard::reporting::record::{AttemptRecord, Outcome, Record, Trace, TracedHead};
use shard::wire::http::request::Method;

use crate::records::line::name_of;

/// One for the request, and under it one for each wait and each attempt. vLLM's own goes under its attempt's.
pub fn spans_of(record: &Record) -> Option<Vec<SpanData>> {
    let trace = record.sender.trace?;
    let head = record.sender.head.as_deref()?;
    let start = record.time.checked_sub(record.duration)?;
    let request = TracedRequest { record, head, trace, span_id: trace.span?, start };
    let mut spans = vec![request.own_span()];
    for attempt in &record.attempt_log {
        if attempt.number == 1 || !attempt.queue.is_zero() {
            spans.push(request.queue_span(attempt.number, attempt.began, attempt.queue)?);
        }
        spans.push(request.attempt_span(attempt)?);
    }
    let last_wait = record.queue.saturating_sub(record.attempt_log.iter().map(|attempt| attempt.queue).sum());
    if !last_wait.is_zero() {
        spans.push(request.queue_span(record.attempts + 1, record.duration, last_wait)?);
    }
    Some(spans)
}

struct TracedRequest<'a> {
    record: &'a Record,
    head: &'a TracedHead,
    trace: Trace,
    span_id: u64,
    start: SystemTime,
}

impl TracedRequest<'_> {
    fn own_span(&self) -> SpanData {
        let record = self.record;
        let method = method_name(self.head.method).unwrap_or("HTTP");
        let name = match record.route {
            Some(route) => format!("{method} {route}"),
            None => method.to_owned(),
        };
        SpanData {
            parent_span_id: self.trace.parent.map_or(SpanId::INVALID, Into::into),
            parent_span_is_remote: self.trace.parent.is_some(),
            attributes: request_attributes(record, self.head),
            status: server_error(record).map_or(Status::Unset, Status::error),
            ..self.span(self.span_id, name, SpanKind::Server, Duration::ZERO, record.duration)
        }
    }

    /// The wait that came before an attempt.
    fn queue_span(&self, attempt: u32, end: Duration, length: Duration) -> Option<SpanData> {
        let id = self.trace.span_of(attempt)? - 1;
        Some(self.span(id, "queue".to_owned(), SpanKind::Internal, end.saturating_sub(length), length))
    }

    fn attempt_span(&self, attempt: &AttemptRecord) -> Option<SpanData> {
        let id = self.trace.span_of(attempt.number)?;
        let name = format!("{} {}", operation(self.record.route), self.record.model.as_deref().unwrap_or_default());
        Some(SpanData {
            attributes: attempt_attributes(self.record, attempt),
            status: attempt.end.error().map_or(Status::Unset, Status::error),
            ..self.span(id, name, SpanKind::Client, attempt.began, attempt.duration)
        })
    }

    /// A child of the request's span. `from` counts from the request's start.
    fn span(&self, id: u64, name: String, span_kind: SpanKind, from: Duration, length: Duration) -> SpanData {
        let scope = InstrumentationScope::builder("expediter").with_version(env!("CARGO_PKG_VERSION"));
        let state = self.head.tracestate.as_deref().and_then(|list| list.parse().ok()).unwrap_or(TraceState::NONE);
        SpanData {
            span_context: SpanContext::new(self.trace.id.into(), id.into(), TraceFlags::SAMPLED, false, state),
            parent_span_id: self.span_id.into(),
            parent_span_is_remote: false,
            span_kind,
            name: name.into(),
            start_time: self.start + from,
            end_time: self.start + from + length,
            attributes: Vec::new(),
            dropped_attributes_count: 0,
            events: Default::default(),
            links: Default::default(),
            status: Status::Unset,
            instrumentation_scope: scope.build(),
        }
    }
}

fn method_name(method: Method) -> Option<&'static str> {
    match method {
        Method::Get => Some("GET"),
        Method::Head => Some("HEAD"),
        Method::Post => Some("POST"),
        Method::Delete => Some("DELETE"),
        Method::Options => Some("OPTIONS"),
        _ => None,
    }
}

/// By the HTTP conventions, a 4xx is no error of a server's span.
fn server_error(record: &Record) -> Option<&'static str> {
    let has_failed = match record.status {
        Some(400..500) => false,
        Some(500..) => true,
        _ => record.outcome == Outcome::Failed,
    };
    record.error_code.filter(|_| has_failed)
}

/// As the GenAI conventions name it.
fn operation(route: Option<&str>) -> &'static str {
    match route.unwrap_or_default() {
        "/v1/chat/completions" | "/v1/responses" | "/v1/messages" => "chat",
        "/v1/completions" => "text_completion",
        "/v1/embeddings" => "embeddings",
        _ => "inference",
    }
}

/// An attribute with no value is left out.
#[derive(Default)]
struct Attributes(Vec<KeyValue>);

impl Attributes {
    fn add_text(&mut self, key: &'static str, text: Option<&str>) {
        if let Some(text) = text {
            self.0.push(KeyValue::new(key, text.to_owned()));
        }
    }

    fn add_count(&mut self, key: &'static str, count: Option<impl TryInto<i64>>) {
        if let Some(Ok(count)) = count.map(TryInto::<i64>::try_into) {
            self.0.push(KeyValue::new(key, count));
        }
    }

    fn add_seconds(&mut self, key: &'static str, seconds: Option<f64>) {
        if let Some(seconds) = seconds {
            self.0.push(KeyValue::new(key, seconds));
        }
    }

    fn add_model(&mut self, record: &Record) {
        let Some(model) = record.model.as_deref() else { return };
        self.add_text("gen_ai.operation.name", Some(operation(record.route)));
        self.add_text("gen_ai.provider.name", Some("vllm"));
        self.add_text("gen_ai.request.model", Some(model));
    }

    fn add_usage(&mut self, record: &Record) {
        self.add_count("gen_ai.usage.input_tokens", Some(record.usage.input_tokens));
        self.add_count("gen_ai.usage.output_tokens", Some(record.usage.output_tokens));
        self.add_count("gen_ai.usage.cache_read.input_tokens", record.usage.cached_tokens);
    }
}

/// None is of the GenAI conventions, or a backend would count each call and its tokens twice.
fn request_attributes(record: &Record, head: &TracedHead) -> Vec<KeyValue> {
    let sender = &record.sender;
    let address = sender.address.map(|address| address.to_string());
    let mut attributes = Attributes::default();
    attributes.add_text("http.request.method", Some(method_name(head.method).unwrap_or("_OTHER")));
    attributes.add_text("url.path", Some(&head.path));
    attributes.add_text("url.scheme", Some(if head.is_secure { "https" } else { "http" }));
    attributes.add_text("http.route", record.route);
    attributes.add_text("client.address", address.as_deref());
    attributes.add_text("user_agent.original", sender.agent.as_deref());
    attributes.add_text("user.id", sender.user.as_deref());
    attributes.add_text("error.type", server_error(record));
    attributes.add_text("expediter.request_id", Some(&record.request_id));
    attributes.add_text("expediter.tenant", record.tenant.as_deref());
    attributes.add_text("expediter.pool", record.pool.as_deref());
    attributes.add_text("expediter.model", record.model.as_deref());
    attributes.add_text("expediter.outcome", Some(record.outcome.name()));
    attributes.add_text("expediter.refused_by", record.refused_by);
    attributes.add_count("http.response.status_code", record.status);
    attributes.0
}

fn attempt_attributes(record: &Record, attempt: &AttemptRecord) -> Vec<KeyValue> {
    let url = url::Url::parse(&attempt.replica.name).ok();
    let mut attributes = Attributes::default();
    attributes.add_text("server.address", url.as_ref().and_then(|url| url.host_str()));
    attributes.add_text("error.type", attempt.end.error());
    attributes.add_text("expediter.replica", Some(&attempt.replica.name));
    attributes.add_text("expediter.reason", Some(&name_of(attempt.grounds.reason)));
    attributes.add_text("expediter.part", Some(&name_of(attempt.part)));
    attributes.add_count("server.port", url.as_ref().and_then(|url| url.port_or_known_default()));
    attributes.add_count("http.response.status_code", attempt.status);
    attributes.add_model(record);
    if attempt.number == record.attempts {
        attributes.add_usage(record);
    }
    attributes.add_seconds("gen_ai.response.time_to_first_chunk", attempt.first_token.map(|time| time.as_secs_f64()));
    attributes.add_seconds("expediter.forecast_ttft", Some(attempt.grounds.ttft.into()));
    attributes.0
}
