//! Pools, polling and routing.

use serde_json::{Value, json};

use crate::support::*;

/// Nothing listens on this port of the loopback range.
pub const DEAD: &str = "http://127.0.0.1:1";

#[test]
fn a_name_leads_to_the_pool_that_owns_it() {
    let (owner, other) = (Mock::start(), Mock::start());
    let second_pool = format!("[pools.q]\nmodel = 'm'\naliases = ['gpt-fast']\nreplicas = ['{}/v1/']", other.url);
    let gateway = Gateway::start(&format!("{}owns_model = true\n{second_pool}", pool(&[&owner.url])));
    for (model, mock) in [("m", &owner), ("gpt-fast", &other)] {
        let _client = gateway.send(CHAT, &chat(json!({"model": model})));
        assert_eq!(mock.next().request.json()["model"], "m");
    }
    gateway.post(CHAT, &json!({"messages": []})).expect_error(400, "invalid_field");
}

#[test]
fn models_and_requests_are_served_while_the_first_replica_is_down() {
    let mock = Mock::start();
    let gateway = Gateway::start(&pool(&[DEAD, &mock.url]));
    assert_eq!(gateway.get("/v1/models").json()["data"][0]["id"], "m");
    let mut client = gateway.send(CHAT, &chat(json!({})));
    mock.next().answer();
    assert_eq!(client.reply().status(), 200);
    assert!(gateway.status()["pools"]["p"]["replicas"][0]["problems"][0].as_str().unwrap().contains("refused"));
}

#[test]
fn a_pool_without_a_healthy_replica_says_so_until_one_is_back() {
    let mock = Mock::start();
    mock.set_page("/health", 503, "");
    let gateway = Gateway::start(&pool(&[&mock.url]));
    let reply = gateway.post(CHAT, &chat(json!({})));
    reply.expect_error(503, "no_healthy_replica");
    assert!(reply.header("retry-after").is_some());
    mock.set_page("/health", 200, "");
    gateway.await_status("/pools/p/replicas/0/healthy", true);
}

#[test]
fn a_replica_that_serves_another_model_gets_nothing() {
    let mock = Mock::start();
    mock.set_page("/v1/models", 200, r#"{"data":[{"id":"other"}]}"#);
    let gateway = Gateway::start(&pool(&[&mock.url]));
    gateway.post(CHAT, &chat(json!({}))).expect_error(503, "no_healthy_replica");
    gateway.await_log("it does not serve `m`");
}

#[test]
fn a_frozen_replica_delays_no_other_poll() {
    let (frozen, live) = (Mock::start(), Mock::start());
    let config = Gateway::full_config(&pool(&[&frozen.url, &live.url])).replace("timeout = '10s'", "timeout = '1h'");
    let gateway = Gateway::start_exactly(&config, &mut expediter());
    for path in ["/health", "/metrics", "/v1/models"] {
        frozen.freeze_page(path);
    }
    for running in 1..4 {
        live.set_page("/metrics", 200, &format!("vllm:num_requests_running {running}\n"));
        gateway.await_status("/pools/p/replicas/1/reported/running", running);
    }
}

#[test]
fn a_replica_without_metrics_serves_with_the_configured_capacity() {
    let mock = Mock::start();
    mock.set_page("/metrics", 500, "");
    let gateway = Gateway::start(&format!("{}kv_tokens = 5000\nblock_size = 32", pool(&[&mock.url])));
    let mut client = gateway.send(CHAT, &chat(json!({})));
    mock.next().answer();
    assert_eq!(client.reply().status(), 200);
    let replica = &gateway.status()["pools"]["p"]["replicas"][0];
    assert_eq!(
        (&replica["capacity"], &replica["reported"]),
        (&json!({"kv_tokens": 5000, "block_size": 32}), &Value::Null)
    );
}

#[test]
fn follow_up_turns_find_their_prefix_from_either_shard() {
    for tokenizer in [String::new(), format!("tokenizer = '{}'", tokenizer_folder())] {
        let fleet = simulate(|settings| settings.replicas = 4);
        let gateway = Gateway::start(&format!("{}{tokenizer}", pool(&fleet.urls())));
        let mut held = Vec::new();
        for topic in 0..4 {
            // The last is large enough for the worker pool.
            let opening = format!(
                "Topic {topic}. {}",
                "Shelves hold jars of plum jam. ".repeat(if topic == 3 { 600 } else { 60 })
            );
            let mut messages = vec![json!({"role": "user", "content": opening})];
            for turn in 0..3 {
                let mut client = gateway.send(CHAT, &chat(json!({"messages": messages, "max_tokens": 2})));
                let answer = client.reply().json();
                let cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
                assert_eq!(cached > 400, turn > 0, "{answer}");
                messages
                    .extend([answer["choices"][0]["message"].clone(), json!({"role": "user", "content": "Go on."})]);
                // Holding it open sends the next connection to the other shard.
                held.push(client);
            }
        }
        assert_eq!(gateway.metric("tokenizer_fallbacks_total"), if tokenizer.is_empty() { 12.0 } else { 0.0 });
    }
}

#[test]
fn the_tokenizer_is_found_by_the_replicas_root_or_its_absence_shows() {
    let mock = Mock::start();
    let gateway = Gateway::start(&pool(&[&mock.url]));
    assert_eq!(gateway.status()["pools"]["p"]["tokenizer"]["state"], "estimating");

    mock.set_page("/v1/models", 200, &json!({"data": [{"id": "m", "root": tokenizer_folder()}]}).to_string());
    let gateway = Gateway::start(&pool(&[&mock.url]));
    assert_eq!(gateway.status()["pools"]["p"]["tokenizer"]["source"], tokenizer_folder());
}

#[test]
fn a_tokenizer_stays_when_a_new_root_leads_to_none() {
    let mock = Mock::start();
    let set_root = |root| mock.set_page("/v1/models", 200, &json!({"data": [{"id": "m", "root": root}]}).to_string());
    set_root(tokenizer_folder());
    let gateway = Gateway::start(&pool(&[&mock.url]));
    set_root("/only/on/the/replica");
    gateway.await_log("the old one stays");
    assert_eq!(gateway.status()["pools"]["p"]["tokenizer"]["source"], tokenizer_folder());
}

#[test]
fn a_data_parallel_server_of_embeddings_is_one_engine() {
    let mock = Mock::start();
    mock.set_page("/v1/embeddings", 405, "");
    mock.set_page(
        "/metrics",
        200,
        "vllm:num_requests_running{engine=\"0\"} 2\nvllm:num_requests_running{engine=\"1\"} 3\n",
    );
    let gateway = Gateway::start(&pool(&[&mock.url]));
    gateway.await_status("/pools/p/replicas/0/reported/running", 5);
    assert_eq!(gateway.status()["pools"]["p"]["replicas"].as_array().unwrap().len(), 1);
}
