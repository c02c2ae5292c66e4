//! Sends the spans of sampled requests to an OpenTelemetry collector, on a thread of its own.
//!
//! A collector that is slow or down fills the tracer's queue, and costs nothing but spans.

mod convert;

use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use anyhow::Result;
use opentelemetry::KeyValue;
use opentelemetry_otlp::{SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::SpanExporter as _;
use shard::reporting::trace::Tracer;

use self::convert::spans_of;
use crate::config::TracingConfig;

const INTERVAL: Duration = Duration::from_millis(500);
const BATCH_RECORDS: usize = 256;
const EXPORT_TIMEOUT: Duration = Duration::from_secs(5);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Exporter {
    pub tracer: Arc<Tracer>,
    thread: Mutex<Option<ExportThread>>,
}

struct ExportThread {
    /// Dropping this stops the thread.
    running: mpsc::Sender<Infallible>,
    /// The thread says here whether it has started, and drops the other end when it ends.
    reports: mpsc::Receiver<Result<()>>,
}

impl Exporter {
    pub fn start(config: &TracingConfig, gateway: &str) -> Result<Self> {
        let base = config.otlp.to_string();
        let url = if base.ends_with("/v1/traces") { base } else { base + "/v1/traces" };
        let mut resource = Resource::builder().with_attribute(KeyValue::new("service.instance.id", gateway.to_owned()));
        if std::env::var_os("OTEL_SERVICE_NAME").is_none() {
            resource = resource.with_service_name("expediter");
        }
        let tracer = Tracer::new(config.sample.unwrap_or(1.0));
        let own = Arc::clone(&tracer);
        let (running, stop) = mpsc::channel();
        let (report, reports) = mpsc::channel();
        crate::process::tls::choose_provider();
        // The HTTP client blocks, so it cannot be made or dropped on the poller's runtime.
        crate::process::spawn_vital("spans".to_owned(), move || match connect(url) {
            Ok(mut exporter) => {
                exporter.set_resource(&resource.build());
                let _ = report.send(Ok(()));
                export(&exporter, &own, &stop);
            }
            Err(error) => {
                let _ = report.send(Err(error));
            }
        })?;
        reports.recv()??;
        Ok(Self { tracer, thread: Mutex::new(Some(ExportThread { running, reports })) })
    }

    /// Gives the last spans a moment to leave.
    pub fn close(&self) {
        let Ok(mut thread) = self.thread.lock() else { return };
        if let Some(ExportThread { running, reports }) = thread.take() {
            drop(running);
            let _ = reports.recv_timeout(CLOSE_TIMEOUT);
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
    let mut is_running = true;
    let mut is_failing = false;
    while is_running || !tracer.records.is_empty() {
        if is_failing || tracer.records.len() < BATCH_RECORDS {
            is_running = stop.recv_timeout(INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout);
        }
        let records = Vec::from_iter(std::iter::from_fn(|| tracer.records.pop()).take(BATCH_RECORDS));
        if records.is_empty() {
            continue;
        }
        let spans = records.iter().filter_map(|record| spans_of(record)).flatten().collect();
        let outcome = futures_executor::block_on(exporter.export(spans));
        if let Err(error) = &outcome {
            tracer.dropped.fetch_add(records.len() as u64, Relaxed);
            if !is_failing {
                tracing::warn!(%error, "spans are not reaching the collector");
            }
        }
        is_failing = outcome.is_err();
    }
}
