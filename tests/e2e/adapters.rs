//! Loading LoRA adapters on demand, and routing to where they are.

use serde_json::{Value, json};

use crate::support::*;

const LOAD: &str = "/v1/load_lora_adapter";
const UNLOAD: &str = "/v1/unload_lora_adapter";

/// The pool `p` with the adapter `a` at `path`.
fn config(urls: &[impl AsRef<str>], path: &str) -> String {
    format!("{}[pools.p.adapters.a]\npath = '{path}'\n", pool(urls))
}

fn request() -> Value {
    chat(json!({"model": "a"}))
}

/// Makes the replica list `a` at `path`.
fn list(mock: &Mock, path: &str) {
    mock.set_page(
        "/v1/models",
        200,
        &json!({"data": [{"id": "m"}, {"id": "a", "parent": "m", "root": path}]}).to_string(),
    );
}

#[track_caller]
fn expect(mock: &Mock, path: &str) -> Exchange {
    let exchange = mock.next();
    assert_eq!(exchange.request.start_line, format!("POST {path} HTTP/1.1"));
    exchange
}

#[track_caller]
fn expect_load(mock: &Mock, path: &str) -> Exchange {
    let load = expect(mock, LOAD);
    assert_eq!(load.request.json(), json!({"lora_name": "a", "lora_path": path}));
    load
}

#[track_caller]
fn load(mock: &Mock, path: &str) {
    let load = expect_load(mock, path);
    list(mock, path);
    load.respond(200, "", "Success");
}

#[track_caller]
fn serve(mock: &Mock, mut client: Connection) {
    expect(mock, CHAT).answer();
    assert_eq!(client.reply().status(), 200);
}

fn reload(gateway: &Gateway, config: &str) {
    gateway.rewrite(config);
    let (succeeded, output) = gateway.order(&["reload"]);
    assert!(succeeded, "{output}");
}

#[test]
fn many_requests_cause_one_load() {
    let mock = Mock::start();
    let gateway = Gateway::start(&config(&[&mock.url], "/1"));
    let clients: Vec<_> = (0..20).map(|_| gateway.send(CHAT, &request())).collect();
    gateway.await_status("/pools/p/replicas/0/ledger/sequences", 20);
    load(&mock, "/1");
    for _ in 0..20 {
        expect(&mock, CHAT).answer();
    }
    for mut client in clients {
        assert_eq!(client.reply().status(), 200);
    }
    serve(&mock, gateway.send(CHAT, &request()));
    gateway.await_status("/pools/p/replicas/0/adapters", json!(["a"]));
}

#[test]
fn a_404_means_load_and_retry_once() {
    let mock = Mock::start();
    list(&mock, "/1");
    let gateway = Gateway::start(&config(&[&mock.url], "/1"));
    let client = gateway.send(CHAT, &request());
    expect(&mock, CHAT).respond(404, "", "{}");
    load(&mock, "/1");
    serve(&mock, client);

    let mut client = gateway.send(CHAT, &request());
    expect(&mock, CHAT).respond(404, "", "{}");
    load(&mock, "/1");
    expect(&mock, CHAT).respond(404, "", "{}");
    client.reply().expect_error(503, "adapter_unavailable");
}

#[test]
fn a_duplicate_load_is_success_only_for_the_same_weights() {
    for other_gateways_path in ["/1", "/old"] {
        let mock = Mock::start();
        let gateway = Gateway::start(&config(&[&mock.url], "/1"));
        let client = gateway.send(CHAT, &request());
        let duplicate = expect_load(&mock, "/1");
        list(&mock, other_gateways_path);
        duplicate.respond(400, "", &json!({"error": {"message": "The lora adapter 'a' has already been loaded."}}));
        if other_gateways_path != "/1" {
            expect(&mock, UNLOAD).respond(200, "", "Success");
            load(&mock, "/1");
        }
        serve(&mock, client);
    }
}

#[test]
fn a_failed_load_moves_to_another_replica_and_blames_neither() {
    let mocks = Mock::serving(2);
    let gateway = Gateway::start(&config(&[&mocks[0].url, &mocks[1].url], "/1"));
    let mut client = gateway.send(CHAT, &request());
    let [first, second] = [(); 2].map(|()| {
        let load = expect_load(&mocks[0], "/1");
        let replica = load.replica();
        load.respond(404, "", &json!({"error": {"message": "No adapter found for /1"}}));
        replica
    });
    assert_ne!(first, second);
    client.reply().expect_error(503, "adapter_unavailable");
    gateway.await_log("No adapter found for /1");
    assert_eq!(gateway.metric("replica_up"), 2.0);
}

#[test]
fn a_changed_path_never_serves_the_old_weights() {
    let mock = Mock::start();
    list(&mock, "/1");
    let gateway = Gateway::start(&config(&[&mock.url], "/1"));
    serve(&mock, gateway.send(CHAT, &request()));
    reload(&gateway, &config(&[&mock.url], "/2"));

    let mut refused = gateway.send(CHAT, &request());
    expect(&mock, UNLOAD).respond(500, "", "");
    refused.reply().expect_error(503, "adapter_unavailable");

    let client = gateway.send(CHAT, &request());
    expect(&mock, UNLOAD).respond(200, "", "Success");
    load(&mock, "/2");
    serve(&mock, client);
}

#[test]
fn a_request_from_before_a_reload_does_not_bring_the_old_weights_back() {
    let mock = Mock::start();
    list(&mock, "/1");
    let gateway = Gateway::start(&config(&[&mock.url], "/1"));
    let (early_client, early) = (gateway.send(CHAT, &request()), expect(&mock, CHAT));
    reload(&gateway, &config(&[&mock.url], "/2"));
    early.respond(404, "", "{}");
    expect(&mock, UNLOAD).respond(200, "", "Success");
    load(&mock, "/2");
    serve(&mock, early_client);
}

#[test]
fn an_adapter_waits_for_a_slot() {
    let mock = Mock::start();
    list(&mock, "/1");
    mock.set_page("/metrics", 200, "vllm:num_requests_running 0\nvllm:lora_requests_info{max_lora=\"1\"} 1\n");
    let gateway = Gateway::start(&format!("{}[pools.p.adapters.b]\npath = '/b'", config(&[&mock.url], "/1")));
    let (_first, running) = (gateway.send(CHAT, &request()), expect(&mock, CHAT));
    let _second = gateway.send(CHAT, &chat(json!({"model": "b"})));
    gateway.await_status("/pools/p/waiting", 1);
    running.answer();
    assert_eq!(expect(&mock, LOAD).request.json()["lora_name"], "b");
}

#[test]
fn an_idle_adapter_keeps_its_replica_after_it_leaves_the_metrics() {
    let fleet = simulate(|settings| settings.replicas = 4);
    let gateway = Gateway::start(&config(&fleet.urls(), "/1"));
    for round in 0..4 {
        let request = completion(round * 100..round * 100 + 50, json!({"model": "a"}));
        assert_eq!(gateway.post(COMPLETIONS, &request).status(), 200);
        eventually("a poll finds the request done", || {
            let replicas = gateway.status()["pools"]["p"]["replicas"].take();
            let reports = || replicas.as_array().unwrap().iter().map(|replica| &replica["reported"]);
            let sum = |figure| reports().filter_map(|report| report[figure].as_u64()).sum::<u64>();
            (sum("prefix_queries") == u64::from(round + 1) * 50 && sum("running") == 0).then_some(())
        });
    }
    let replicas = gateway.status()["pools"]["p"]["replicas"].take();
    assert_eq!(replicas.as_array().unwrap().iter().filter(|replica| replica["adapters"] == json!(["a"])).count(), 1);
    gateway.await_log("an adapter has moved");
    assert_eq!(gateway.log().matches("an adapter has moved").count(), 1);
}
