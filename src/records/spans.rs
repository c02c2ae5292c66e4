//! Makes OpenTelemetry spans of sampled requests' records, on a thread of its own.
//!
//! A collector that is slow or down fills the tracer's queue, and costs nothing but spans.

use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use anyhow::Result;
use opentelemetry::trace::{SpanContext, SpanId, SpanKind, Status, TraceFlags, TraceState};
use opentelemetry::{InstrumentationScope, KeyValue};
use opentelemetry_otlp::{SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{SpanData, SpanExporter as _};
use shard::reporting::record::{AttemptRecord, Outcome, Record};
use shard::reporting::trace::Tracer;

use crate::config::TracingConfig;

const INTERVAL: Duration = Duration::from_millis(500);
const BATCH_RECORDS: usize = 256;
const EXPORT_TIMEOUT: Duration = Duration::from_secs(5);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Exporter {
    pub tracer: Arc<Tracer>,
    running: Mutex<Option<Thread>>,
}

/// Dropping the first stops the thread, which drops the other end of the second.
type Thread = (mpsc::Sender<Infallible>, mpsc::Receiver<Result<()>>);

impl Exporter {
    pub fn start(config: &TracingConfig, gateway: &str) -> Result<Self> {
        let base = config.otlp.to_string();
        let url = if base.ends_with("/v1/traces") { base } else { base + "/v1/traces" };
        let mut resource = Resource::builder().with_attribute(KeyValue::new("service.instance.id", gateway.to_owned()));
        if std::env::var_os("OTEL_SERVICE_NAME").is_none() {
            resource = resource.with_service_name("expediter");
        }
        let (tracer, (running, stop), (report, reports)) =
            (Tracer::new(config.sample.unwrap_or(1.0)), mpsc::channel(), mpsc::channel());
        let own = Arc::clone(&tracer);
        crate::process::tls::choose_provider();
        // Its HTTP client blocks, so it cannot be made or dropped on the poller's runtime.
        crate::process::spawn_vital("spans".to_owned(), move || match connect(url) {
            Ok(mut exporter) => {
                exporter.set_resource(&resource.build());
                let _ = report.send(Ok(()));
                export(&exporter, &own, &stop);
            }
            Err(error) => drop(report.send(Err(error))),
        })?;
        reports.recv()??;
        Ok(Self { tracer, running: Mutex::new(Some((running, reports))) })
    }

    /// Gives the last spans a moment to leave.
    pub fn close(&self) {
        if let Ok(Some((running, ended))) = self.running.lock().map(|mut running| running.take()) {
            drop(running);
            let _ = ended.recv_timeout(CLOSE_TIMEOUT);
        }
    }
}

/// A proxy in the environment is there for the hub, and must not see tenants' names and addresses.
fn connect(url: String) -> Result<SpanExporter> {
    let client = reqwest::blocking::Client::builder().no_proxy().timeout(EXPORT_TIMEOUT).build()?;
    let builder = SpanExporter::builder().with_http().with_http_client(client);
    Ok(builder.with_endpoint(url).with_timeout(EXPORT_TIMEOUT).build()?)
}

fn export(exporter: &SpanExporter, tracer: &Tracer, stop: &mpsc::Receiver<Infallible>) {
    let (mut is_running, mut is_failing) = (true, false);
    while is_running || !tracer.records.is_empty() {
        if is_failing || tracer.records.len() < BATCH_RECORDS {
            is_running = stop.recv_timeout(INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout);
        }
        let records = Vec::from_iter(std::iter::from_fn(|| tracer.records.pop()).take(BATCH_RECORDS));
        if records.is_empty() {
            continue;
        }
        let spans = records.iter().filter_map(|record| spans_of(record)).flatten().collect();
        let failure = futures_executor::block_on(exporter.export(spans)).err();
        tracer.dropped.fetch_add(failure.as_ref().map_or(0, |_| records.len() as u64), Relaxed);
        if !std::mem::replace(&mut is_failing, failure.is_some()) {
            failure.inspect(|error| tracing::warn!(%error, "spans are not reaching the collector"));
        }
    }
}

/// One for the request, and under it one for each wait and each attempt. vLLM's own goes under its attempt's.
fn spans_of(record: &Record) -> Option<Vec<SpanData>> {
    let (trace, start) = (record.sender.trace?, record.time.checked_sub(record.duration)?);
    let (own, operation) = (trace.span?, operation(record.route));
    let span = |id: u64, name: String, span_kind, from: Duration, length: Duration| SpanData {
        span_context: SpanContext::new(trace.id.into(), id.into(), TraceFlags::SAMPLED, false, TraceState::NONE),
        parent_span_id: own.into(),
        parent_span_is_remote: false,
        span_kind,
        name: name.into(),
        start_time: start + from,
        end_time: start + from + length,
        attributes: Vec::new(),
        dropped_attributes_count: 0,
        events: Default::default(),
        links: Default::default(),
        status: Status::Unset,
        instrumentation_scope: InstrumentationScope::builder("expediter")
            .with_version(env!("CARGO_PKG_VERSION"))
            .build(),
    };
    let name = format!("POST {}", record.route.unwrap_or_default());
    let has_failed = record.outcome == Outcome::Failed || record.status >= Some(500);
    let mut spans = vec![SpanData {
        parent_span_id: trace.parent.map_or(SpanId::INVALID, Into::into),
        parent_span_is_remote: trace.parent.is_some(),
        attributes: request_attributes(record),
        status: record.error_code.filter(|_| has_failed).map_or(Status::Unset, Status::error),
        ..span(
            own,
            if record.route.is_some() { name } else { "HTTP".to_owned() },
            SpanKind::Server,
            Duration::ZERO,
            record.duration,
        )
    }];
    let queue = |attempt, end: Duration, length| {
        Some(span(
            trace.span_of(attempt)? - 1,
            "queue".to_owned(),
            SpanKind::Internal,
            end.saturating_sub(length),
            length,
        ))
    };
    for leg in &record.attempt_log {
        spans.extend(queue(leg.number, leg.began, leg.queue).filter(|_| leg.number == 1 || !leg.queue.is_zero()));
        let name = format!("{operation} {}", record.model.as_deref().unwrap_or_default());
        spans.push(SpanData {
            attributes: attempt_attributes(record, leg),
            status: leg.end.error().map_or(Status::Unset, Status::error),
            ..span(trace.span_of(leg.number)?, name, SpanKind::Client, leg.began, leg.duration)
        });
    }
    let last_wait = record.queue.saturating_sub(record.attempt_log.iter().map(|leg| leg.queue).sum());
    spans.extend(queue(record.attempts + 1, record.duration, last_wait).filter(|_| !last_wait.is_zero()));
    Some(spans)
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

fn texts<const N: usize>(pairs: [(&'static str, Option<&str>); N]) -> impl Iterator<Item = KeyValue> {
    pairs.into_iter().filter_map(|(key, text)| Some(KeyValue::new(key, text?.to_owned())))
}

fn counts<const N: usize>(pairs: [(&'static str, Option<u64>); N]) -> impl Iterator<Item = KeyValue> {
    pairs.into_iter().filter_map(|(key, count)| Some(KeyValue::new(key, i64::try_from(count?).ok()?)))
}

fn model_attributes(record: &Record) -> impl Iterator<Item = KeyValue> {
    let model = record.model.as_deref();
    let [operation, provider] = [operation(record.route), "vllm"].map(|name| model.map(|_| name));
    texts([("gen_ai.operation.name", operation), ("gen_ai.provider.name", provider), ("gen_ai.request.model", model)])
}

fn usage_attributes(Record { usage, .. }: &Record) -> impl Iterator<Item = KeyValue> {
    counts([
        ("gen_ai.usage.input_tokens", Some(usage.input_tokens)),
        ("gen_ai.usage.output_tokens", Some(usage.output_tokens)),
        ("gen_ai.usage.cache_read.input_tokens", usage.cached_tokens),
    ])
}

fn request_attributes(record: &Record) -> Vec<KeyValue> {
    let (sender, address) = (&record.sender, record.sender.address.map(|address| address.to_string()));
    let texts = texts([
        ("http.route", record.route),
        ("client.address", address.as_deref()),
        ("user_agent.original", sender.agent.as_deref()),
        ("user.id", sender.user.as_deref()),
        ("error.type", record.error_code),
        ("expediter.request_id", Some(&record.request_id)),
        ("expediter.tenant", record.tenant.as_deref()),
        ("expediter.pool", record.pool.as_deref()),
        ("expediter.outcome", Some(record.outcome.name())),
        ("expediter.refused_by", record.refused_by),
    ]);
    let status = counts([("http.response.status_code", record.status.map(Into::into))]);
    texts.chain(status).chain(model_attributes(record)).chain(usage_attributes(record)).collect()
}

fn attempt_attributes(record: &Record, leg: &AttemptRecord) -> Vec<KeyValue> {
    let [reason, part] = [serde_json::json!(leg.grounds.reason), serde_json::json!(leg.part)];
    let url = url::Url::parse(&leg.replica.name).ok();
    let texts = texts([
        ("server.address", url.as_ref().and_then(|url| url.host_str())),
        ("error.type", leg.end.error()),
        ("expediter.replica", Some(&leg.replica.name)),
        ("expediter.reason", reason.as_str()),
        ("expediter.part", part.as_str()),
    ]);
    let port = url.as_ref().and_then(|url| url.port_or_known_default());
    let counts =
        counts([("server.port", port.map(Into::into)), ("http.response.status_code", leg.status.map(Into::into))]);
    let forecast = KeyValue::new("expediter.forecast_ttft", f64::from(leg.grounds.ttft));
    let first = leg.first_token.map(|time| KeyValue::new("gen_ai.response.time_to_first_chunk", time.as_secs_f64()));
    let usage = usage_attributes(record).filter(|_| leg.number == record.attempts);
    texts.chain(counts).chain(model_attributes(record)).chain(usage).chain(first).chain([forecast]).collect()
}
