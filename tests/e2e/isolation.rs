//! Nothing of one tenant's reaches or names another's, with default settings.

use std::collections::BTreeSet;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

/// `a` and `b` have the default settings. `open` shares by its own setting, and `partner` by its tier's.
fn tenants() -> String {
    let sharing = [tenant("open", "isolate_cache = false"), tenant("partner", "tier = 'partners'")];
    format!("[tiers.partners]\nisolate_cache = false\n{}{}{}", tenant("a", ""), tenant("b", ""), sharing.concat())
}

fn start(mock: &Mock) -> Gateway {
    Gateway::start(&format!("{}{}", pool(&[&mock.url]), tenants()))
}

fn cached_tokens(gateway: &Gateway, key: &str, fields: Value) -> u64 {
    let answer = gateway.post_as(key, COMPLETIONS, &completion(0..100, fields)).json();
    answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

#[test]
fn a_tenant_shares_its_cache_only_with_itself_on_any_gateway_and_after_a_restart() {
    let fleet = simulate(|_| {});
    let mut gateways = [(); 2].map(|()| Gateway::start(&format!("{}{}", pool(&fleet.urls()), tenants())));
    let hits = ["a", "b", "open", "partner"].map(|key| cached_tokens(&gateways[0], key, json!({})));
    assert_eq!(hits, [0, 0, 0, 96]);
    gateways[0].restart(Signal::KILL);
    assert_eq!(gateways.each_ref().map(|gateway| cached_tokens(gateway, "a", json!({}))), [96, 96]);
}

#[test]
fn nobody_can_name_another_tenants_salt() {
    let mock = Mock::start();
    let gateway = start(&mock);
    let anonymous = Gateway::start(&pool(&[&mock.url]));
    let sent_salt = |gateway: &Gateway, key: &str, chosen: Value| {
        let _client = gateway.send_as(key, CHAT, &chat(json!({"cache_salt": chosen})));
        mock.next().request.json()["cache_salt"].as_str().map(str::to_owned)
    };
    let victims = [Value::Null, json!("user-7")].map(|chosen| sent_salt(&gateway, "a", chosen).unwrap());
    let guesses = [victims[0].clone(), victims[1].clone(), format!("{}user-7", victims[0]), "user-7".to_owned()];
    for guess in guesses {
        for (gateway, key) in [(&gateway, "b"), (&gateway, "open"), (&anonymous, "")] {
            assert!(!victims.contains(&sent_salt(gateway, key, json!(guess)).unwrap()), "{key}");
        }
    }
    assert_eq!(sent_salt(&gateway, "open", Value::Null), None);
    assert_eq!(sent_salt(&gateway, "open", json!("team")), sent_salt(&gateway, "partner", json!("team")));
}

#[test]
fn a_secret_changes_every_salt() {
    let fleet = simulate(|_| {});
    let config = format!("{}{}", pool(&fleet.urls()), tenants());
    let with_secret = format!("cache_secret_env = 'SECRET'\n{config}");
    let guarded = Gateway::start_with(&with_secret, expediter().env("SECRET", "sixteen or more characters"));
    let plain = Gateway::start(&config);
    assert_eq!([&guarded, &plain, &guarded].map(|gateway| cached_tokens(gateway, "a", json!({}))), [0, 0, 96]);
}

#[test]
fn each_tenants_media_is_known_by_a_uuid_of_its_own_even_where_prefixes_are_shared() {
    let mock = Mock::start();
    let gateway = start(&mock);
    let image = |uuid: Value| json!({"type": "image_url", "image_url": {"url": "x".repeat(9_000)}, "uuid": uuid});
    let call = json!({"function": {"name": "f", "arguments": {"uuid": "photo"}}});
    let messages = json!([{"role": "user", "content": [image(json!("photo")), image(json!(7))], "tool_calls": [call]}]);
    let sent_uuids = |key: &str, path: &str, spelling: &str| {
        let body = chat(json!({"messages": messages})).to_string().replace(r#""uuid""#, spelling);
        let _client = gateway.send_as(key, path, &body);
        let mut sent = mock.next().request.json()["messages"].take();
        let uuids = [0, 1].map(|at| {
            std::mem::replace(&mut sent[0]["content"][at]["uuid"], messages[0]["content"][at]["uuid"].clone())
        });
        assert_eq!(sent, messages, "nothing else changes");
        uuids.map(|uuid| uuid.to_string())
    };
    let uuids = ["a", "b", "open", "partner"].map(|key| sent_uuids(key, CHAT, r#""uuid""#));
    assert_eq!(BTreeSet::from_iter(uuids.as_flattened()).len(), 8);
    assert_eq!(sent_uuids("a", "/tokenize", r#""uuid""#), uuids[0]);
    assert_eq!(sent_uuids("a", CHAT, r#""uui\u0064""#), uuids[0]);
}

#[test]
fn no_id_that_a_client_chose_reaches_the_engine() {
    let mock = Mock::start();
    let gateway = start(&mock);
    let sent_ids = |key: &str| {
        let headers = bearer(key) + "X-Request-Id: 1\r\nX-Session-Id: 1\r\n";
        let mut client = gateway.connect();
        client.send(post_bytes(CHAT, &headers, &chat(json!({"request_id": "1", "session_id": "1"}))));
        let exchange = mock.next();
        let body = exchange.request.json();
        assert_eq!(body["request_id"], Value::Null);
        assert_eq!(body["session_id"].as_str(), exchange.request.header("x-session-id"));
        let ids = ["x-request-id", "x-session-id"].map(|name| exchange.request.header(name).unwrap().to_owned());
        exchange.answer();
        assert_eq!(client.reply().header("x-request-id"), Some("1"));
        ids
    };
    let [first, again, other] = ["a", "a", "open"].map(sent_ids);
    assert_eq!(BTreeSet::from([&first[0], &again[0], &other[0]]).len(), 3);
    assert_eq!(first[1], again[1]);
    assert_ne!(first[1], other[1]);
}

#[test]
fn isolation_is_refused_where_the_engine_would_ignore_it_and_check_says_so() {
    let mock = Mock::start();
    mock.set_page("/version", 200, r#"{"version":"0.26.1"}"#);
    let body = json!({"content": {"application/json": {"schema": {"properties": {"prompt": {}, "preface": {}}}}}});
    mock.set_page("/openapi.json", 200, &json!({"paths": {COMPLETIONS: {"post": {"requestBody": body}}}}).to_string());
    let gateway = start(&mock);
    let message = chat(json!({"max_tokens": 1}));
    gateway.post_as("a", "/v1/messages", &message).expect_error(501, "isolation_not_supported");
    assert!(mock.is_untouched());
    for (key, path) in [("a", CHAT), ("open", "/v1/messages")] {
        let _client = gateway.send_as(key, path, &message);
        assert!(mock.next().request.start_line.contains(path));
    }

    let mut check = expediter();
    check.args(["check", "--no-inference", "--config"]);
    let (_, output) = run(check.arg(gateway.folder.path().join("expediter.toml")));
    for finding in
        ["vLLM 0.26.1, and the oldest that we support is 0.27", "ignores `cache_salt`", r#"know: ["preface"]"#]
    {
        assert!(output.contains(finding), "{output}");
    }
}

#[test]
fn spans_go_to_the_collector_and_not_to_the_hubs_proxy() {
    let [replica, collector, proxy] = [(); 3].map(|()| Mock::start());
    let config = format!("{}{}[tracing]\notlp = '{}'\n", pool(&[&replica.url]), tenants(), collector.url);
    let mut command = expediter();
    command.env("http_proxy", &proxy.url).env_remove("no_proxy").env_remove("NO_PROXY");
    let gateway = Gateway::start_with(&config, &mut command);
    let _client = gateway.send_as("a", CHAT, &chat(json!({})));
    replica.next().answer();
    assert!(collector.next().request.start_line.starts_with("POST /v1/traces "));
    assert!(proxy.is_untouched());
}
