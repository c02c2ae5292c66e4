//! Spans, as a collector gets them.

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message as _;
use serde_json::json;
use shard::wire::digest::hex;

use crate::support::*;

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const CALLER: &str = "00f067aa0ba902b7";

fn send(gateway: &Gateway, flags: &str) -> Connection {
    let mut client = gateway.connect();
    client.send(post_bytes(
        CHAT,
        &format!("traceparent: 00-{TRACE}-{CALLER}-{flags}\r\nTraceState: a=b\r\n"),
        &chat(json!({})),
    ));
    client
}

fn next_spans(collector: &Mock) -> Vec<Span> {
    let exchange = collector.next();
    assert!(exchange.request.start_line.starts_with("POST /v1/traces "));
    let mut export = ExportTraceServiceRequest::decode(&exchange.request.body[..]).unwrap();
    exchange.respond(200, "", "");
    export.resource_spans.remove(0).scope_spans.remove(0).spans
}

fn attribute(span: &Span, key: &str) -> String {
    format!("{:?}", span.attributes.iter().find(|it| it.key == key).map(|it| &it.value))
}

#[test]
fn a_sampled_request_has_spans_under_its_callers_and_above_its_replicas() {
    let (mocks, collector) = (Mock::serving(2), Mock::start());
    let gateway = Gateway::start(&format!(
        "{}[tracing]\notlp = '{}'\nsample = 0\n",
        pool(&[&mocks[0].url, &mocks[1].url]),
        collector.url
    ));
    let (mut client, unsampled) = (send(&gateway, "00"), mocks[0].next());
    assert_eq!(unsampled.request.header("traceparent").unwrap(), format!("00-{TRACE}-{CALLER}-00"));
    unsampled.answer();
    client.reply();

    let mut client = send(&gateway, "01");
    let parents = [500, 200].map(|status| {
        let exchange = mocks[0].next();
        let parent = exchange.request.header("traceparent").unwrap().strip_prefix(&format!("00-{TRACE}-")).unwrap()
            [..16]
            .to_owned();
        assert_eq!(exchange.request.header("tracestate"), Some("a=b"));
        exchange.respond(status, "", &Exchange::usage(7, 3));
        parent
    });
    assert_eq!(client.reply().status(), 200);

    let spans = next_spans(&collector);
    assert_eq!(
        Vec::from_iter(spans.iter().map(|span| &span.name)),
        ["POST /v1/chat/completions", "queue", "chat m", "chat m"]
    );
    assert!(spans.iter().all(|span| hex(&span.trace_id) == TRACE) && hex(&spans[0].parent_span_id) == CALLER);
    assert!(
        spans[1..]
            .iter()
            .all(|span| span.parent_span_id == spans[0].span_id
                && span.end_time_unix_nano <= spans[0].end_time_unix_nano)
    );
    assert_eq!([hex(&spans[2].span_id), hex(&spans[3].span_id)], parents);
    assert!(spans.iter().all(|span| span.trace_state == "a=b"));
    assert!(attribute(&spans[2], "error.type").contains("engine_error"));
    let tokens = Vec::from_iter(spans.iter().map(|span| attribute(span, "gen_ai.usage.output_tokens")));
    assert!(tokens[..3] == ["None"; 3] && tokens[3].contains("IntValue(3)"), "{tokens:?}");
    for (key, value) in [("http.request.method", "POST"), ("url.path", CHAT), ("url.scheme", "http")] {
        assert!(attribute(&spans[0], key).contains(&format!("{value:?}")), "{key}");
    }
}

#[test]
fn a_new_trace_drops_the_state_of_another_and_a_refusal_is_no_error_of_the_server() {
    let (mock, collector) = (Mock::start(), Mock::start());
    let gateway = Gateway::start(&format!("{}[tracing]\notlp = '{}'\n", pool(&[&mock.url]), collector.url));
    let mut client = gateway.connect();
    client.send(post_bytes(CHAT, "traceparent: broken\r\ntracestate: a=b\r\nX-Other: kept\r\n", &chat(json!({}))));
    let exchange = mock.next();
    assert_eq!((exchange.request.header("tracestate"), exchange.request.header("x-other")), (None, Some("kept")));
    exchange.answer();
    client.reply();
    assert!(next_spans(&collector).iter().all(|span| span.trace_state.is_empty()));

    assert_eq!(gateway.get(&format!("{CHAT}?key=secret")).status(), 405);
    let span = next_spans(&collector).remove(0);
    assert_eq!((&*span.name, &*attribute(&span, "error.type")), ("GET /v1/chat/completions", "None"));
    assert!(!format!("{span:?}").contains("secret"));
}

#[test]
fn a_collector_that_hangs_or_is_down_costs_only_spans() {
    let (fleet, hanging) = (quick(1), Mock::start());
    for collector in [&hanging.url, "http://127.0.0.1:1"] {
        let gateway = Gateway::start(&format!("{}[tracing]\notlp = '{collector}'\n", pool(&fleet.urls())));
        eventually("spans are dropped", || {
            assert_eq!(gateway.post(CHAT, &chat(json!({"max_tokens": 1}))).status(), 200);
            (gateway.metric("traces_dropped_total") > 0.0).then_some(())
        });
    }
}
