//! Background work: the `flex` tier, keys with tiers of their own, and giving way.

use serde_json::{Value, json};

use crate::support::*;

const TIERS: &str = "[tiers]\ngold = { priority = 9, ttft = '5s' }\nsilver = { priority = 5, ttft = '9s' }\n";
const TIER_HEADER: &str = "x-expediter-tier";
const GAVE_WAY: &str = "gave_way_total{pool=\"p\"}";

/// Its replica holds 10,000 tokens.
fn start(mock: &Mock, pool_keys: &str, more: &str) -> Gateway {
    let tenants = [tenant("gold", "tier = 'gold'"), tenant("silver", "tier = 'silver'")].concat();
    let pool = pool(&[&mock.url]);
    Gateway::start(&format!("{STATE}{pool}kv_tokens = 10_000\n{pool_keys}\n{TIERS}{tenants}{JOURNAL}{more}"))
}

/// It fills the replica past its headroom, beside [`flex_work`].
fn urgent(number: u32) -> Value {
    completion(number * 10_000..number * 10_000 + 6_400, json!({"max_tokens": 1}))
}

/// About 3,000 tokens.
fn flex_work(is_streamed: bool) -> Value {
    json!({"model": "m", "prompt": "word".repeat(3_000), "max_tokens": 9, "stream": is_streamed, "service_tier": "flex"})
}

fn ends(record: &Value) -> Vec<&str> {
    record["tries"].as_array().unwrap().iter().map(|attempt| attempt["end"].as_str().unwrap()).collect()
}

fn flex_record(gateway: &Gateway, records: usize) -> Value {
    gateway.records(records).into_iter().find(|record| record["tier"] == "flex").unwrap()
}

fn piece(text: &str) -> Value {
    json!({"id": "a", "choices": [{"index": 0, "text": text}]})
}

#[test]
fn unstreamed_work_gives_way_unseen_at_most_twice_and_is_billed_once() {
    let mock = Mock::start();
    let gateway = start(&mock, "", "");
    let mut patient = gateway.send_as("silver", COMPLETIONS, &flex_work(false));
    let mut background = mock.next();
    for number in 1..=2 {
        let mut client = gateway.send_as("gold", COMPLETIONS, &urgent(number));
        let foreground = mock.next();
        background.connection.expect_close();
        gateway.await_status("/pools/p/waiting", 1);
        foreground.answer();
        assert_eq!(client.reply().status(), 200);
        background = mock.next();
    }
    let mut client = gateway.send_as("gold", COMPLETIONS, &urgent(3));
    let foreground = mock.next();
    assert_keeps_running(&gateway, 2.0);
    background.answer();
    foreground.answer();
    assert_eq!([client.reply().status(), patient.reply().status()], [200, 200]);

    let record = flex_record(&gateway, 4);
    assert_eq!(ends(&record), ["gave_way_memory", "gave_way_memory", "completed"]);
    assert_eq!(bill(&record), json!([7, null, 3, false]));
    let story = gateway.must(&format!("explain {}", record["id"].as_str().unwrap()));
    assert!(story.contains("gave way to higher tiers' need for KV memory"), "{story}");
}

/// No event shows that work has been left alone, so this waits for several of its checks.
fn assert_keeps_running(gateway: &Gateway, stops: f64) {
    std::thread::sleep(std::time::Duration::from_millis(1_200));
    assert_eq!(gateway.metric(GAVE_WAY), stops);
}

#[test]
fn a_stream_that_can_be_continued_gives_way_and_its_client_sees_one_answer() {
    let mock = Mock::start();
    // The pause may outlast `max_queue`.
    let gateway = start(&mock, "resume = true", "[tiers.flex]\nmax_queue = '0s'");
    let mut patient = gateway.send_as("silver", COMPLETIONS, &flex_work(true));
    let mut background = mock.next().begin_stream();
    background.event(piece("One"));
    let head = patient.head();

    let _client = gateway.send_as("gold", COMPLETIONS, &urgent(1));
    let foreground = mock.next();
    background.connection.expect_close();
    gateway.await_status("/pools/p/waiting", 1);
    foreground.answer();
    let mut rest = mock.next().begin_stream();
    assert!(rest.request.json()["prompt"].as_str().unwrap().ends_with("wordOne"));
    assert_eq!(rest.request.json()["max_tokens"], 8);
    rest.event(piece("Two"));
    rest.end_stream(3_001, 1);

    let reply = patient.finish(head);
    let events: Vec<Value> = reply.events().iter().filter_map(|data| serde_json::from_str(data).ok()).collect();
    assert_eq!(String::from_iter(events.iter().filter_map(|event| event["choices"][0]["text"].as_str())), "OneTwo");
    assert_eq!(events[0]["service_tier"], "flex");
    assert_eq!(reply.events().last(), Some(&"[DONE]"));
    let record = flex_record(&gateway, 2);
    assert_eq!([&record["input_tokens"], &record["output_tokens"]], [3_000, 2]);
    assert_eq!(gateway.metric("resumes_total{pool=\"p\"}"), 0.0);
}

#[test]
fn a_request_that_cannot_start_takes_room_from_background_work_on_another_gateway() {
    let (mock, redis) = (Mock::start(), Redis::start());
    let quota = format!("[quota]\nredis = '{}'", redis.url());
    let [night, day] = [(); 2].map(|()| start(&mock, "", &quota));
    let _patient = night.send_as("silver", COMPLETIONS, &flex_work(false));
    let mut background = mock.next();
    day.await_status("/pools/p/replicas/0/other_gateways/sequences", 1);

    let mut client = day.send_as("gold", COMPLETIONS, &completion(0..8_000, json!({"max_tokens": 1})));
    background.connection.expect_close();
    let mut next = mock.next();
    // The other gateway may start its work again before it hears that the room is taken.
    while next.request.json()["service_tier"] == "flex" {
        next = mock.next();
    }
    next.answer();
    assert_eq!(client.reply().status(), 200);
}

#[test]
fn background_work_leaves_places_free_in_an_engine_that_runs_few_sequences() {
    let fleet = simulate(|settings| settings.max_running = Some(8));
    let gateway = Gateway::start(&format!("{}{TIERS}{}", pool(&fleet.urls()), tenant("gold", "tier = 'gold'")));
    let long = json!({"max_tokens": 20_000, "ignore_eos": true, "service_tier": "flex"});
    let _flood = [(); 12].map(|()| gateway.send_as("gold", COMPLETIONS, &completion(0..10, long.clone())));
    eventually("a place is free", || (gateway.status()["pools"]["p"]["waiting"].as_u64() > Some(4)).then_some(()));
    assert_eq!(gateway.post_as("gold", COMPLETIONS, &completion(0..10, json!({"max_tokens": 1}))).status(), 200);
}

#[test]
fn background_work_gives_up_an_adapters_slot() {
    let fleet = simulate(|settings| settings.max_loras = 1);
    let adapters = "adapter_slots = 1
        adapters.x = { path = '/x', tenants = ['gold'] }
        adapters.y = { path = '/y', tenants = ['gold'] }\n";
    let gold = tenant("gold", "tier = 'gold'");
    let gateway = Gateway::start(&format!("{}{adapters}{TIERS}{gold}", pool(&fleet.urls())));
    let long = json!({"model": "x", "max_tokens": 20_000, "ignore_eos": true, "service_tier": "flex"});
    let _patient = gateway.send_as("gold", COMPLETIONS, &completion(0..10, long));
    gateway.await_status("/pools/p/replicas/0/ledger/sequences", 1);
    let other = completion(0..10, json!({"model": "y", "max_tokens": 1}));
    assert_eq!(gateway.post_as("gold", COMPLETIONS, &other).status(), 200);
    assert_eq!(gateway.metric(GAVE_WAY), 1.0);
}

#[test]
fn background_work_waits_for_its_own_pool_and_wakes_one_that_has_no_replica() {
    let gateway = Gateway::start(&pool(&[""; 0]));
    let _patient = gateway.send(COMPLETIONS, &flex_work(false));
    gateway.await_status("/pools/p/replicas_wanted", 1);

    let (mock, spare) = (Mock::start(), Mock::start());
    let alias = "[aliases.both]\npools = { p = 1 }\nfallback = ['spare']";
    let gateway = start(&mock, "", &format!("[pools.spare]\nmodel = 'spare'\nreplicas = ['{}']\n{alias}", spare.url));
    let _client = gateway.send_as("gold", COMPLETIONS, &urgent(1));
    let _foreground = mock.next();
    let mut work = flex_work(false);
    work["model"] = "both".into();
    let _patient = gateway.send_as("silver", COMPLETIONS, &work);
    gateway.await_status("/pools/p/waiting", 1);
    assert_keeps_running(&gateway, 0.0);
    assert!(spare.is_untouched());
}

#[test]
fn a_stream_that_cannot_be_continued_is_not_stopped() {
    let mock = Mock::start();
    let gateway = start(&mock, "", "");
    let mut patient = gateway.send_as("silver", COMPLETIONS, &flex_work(true));
    let mut background = mock.next().begin_stream();
    background.event(piece("One"));
    let head = patient.head();
    let _client = gateway.send_as("gold", COMPLETIONS, &urgent(1));
    let _foreground = mock.next();
    assert_keeps_running(&gateway, 0.0);
    background.end_stream(3_000, 1);
    assert_eq!(patient.finish(head).events().last(), Some(&"[DONE]"));
}

#[test]
fn a_request_or_a_key_may_lower_its_tier_and_pays_that_tiers_price() {
    let mock = Mock::start();
    let prices = "[usage.prices]
        pools.p = { input = 1e6, output = 0 }
        tiers.flex.pools.p = { input = 1e5, output = 0 }
        tenants.silver.pools.p = { input = 9e5, output = 0 }
        tenants.silver.tiers.flex.pools.p = { input = 1e4, output = 0 }";
    let gateway = start(&mock, "", prices);
    let added: Value = serde_json::from_str(&gateway.must("key add --tenant gold --tier silver --json")).unwrap();
    let lower_key = added["key"].as_str().unwrap();
    let cases = [
        ("gold", json!(null), "gold"),
        ("gold", json!("flex"), "flex"),
        ("silver", json!("priority"), "silver"),
        ("silver", json!("gold"), "silver"),
        ("silver", json!("flex"), "flex"),
        (lower_key, json!("auto"), "silver"),
        (lower_key, json!("flex"), "flex"),
    ];
    for (number, (key, asked, served)) in cases.iter().enumerate() {
        let mut client = gateway.send_as(key, CHAT, &chat(json!({"service_tier": asked})));
        mock.next().answer();
        let reply = client.reply();
        assert_eq!(reply.header(TIER_HEADER), Some(*served));
        assert_eq!(reply.json()["service_tier"] == "flex", *served == "flex");
        assert_eq!(gateway.records(number + 1)[number]["tier"], *served);
    }

    // Two requests of seven tokens at each price.
    assert_eq!(gateway.get_as("gold", "/v1/usage").json()["spend"], "15.40");
    let mut usage = expediter();
    usage.args(["usage", "--format", "json", "--by", "tier", "--config"]);
    let report: Value = serde_json::from_str(&run(usage.arg(gateway.folder.path().join("expediter.toml"))).1).unwrap();
    assert_eq!([&report["totals"][0]["tier"], &report["totals"][0]["amount"]], ["flex", "1.47"]);
    assert_eq!(report["bills"][0]["amount"], "15.40");
    assert_eq!(report["bills"][1]["amount"], "12.67");
    assert_eq!(gateway.metric("tier_tokens_total{pool=\"p\",tier=\"flex\"}"), 30.0);
    let tiers = &gateway.status()["pools"]["p"]["tiers"];
    assert_eq!([&tiers[0]["name"], &tiers[0]["share"]], [&json!("flex"), &json!(3.0 / 7.0)]);
}

#[test]
fn a_key_never_gets_a_higher_tier_than_its_tenant() {
    let mock = Mock::start();
    let gateway = start(&mock, "", "");
    for (tier, cause) in [("gold", "must be below its tenant's"), ("sliver", "silver")] {
        let (is_done, output) = gateway.order(&["key", "add", "--tenant", "silver", "--tier", tier]);
        assert!(!is_done && output.contains(cause), "{output}");
    }
    let added: Value = serde_json::from_str(&gateway.must("key add --tenant gold --tier silver --json")).unwrap();
    let tier_with = |tiers: &str| {
        gateway.reload(&format!("{STATE}{}{tiers}\n{}", pool(&[&mock.url]), tenant("gold", "tier = 'gold'")));
        let mut client = gateway.send_as(added["key"].as_str().unwrap(), CHAT, &chat(json!({})));
        mock.next().answer();
        client.reply().header(TIER_HEADER).unwrap().to_owned()
    };
    assert_eq!(tier_with("[tiers]\ngold = { priority = 1 }\nsilver = { priority = 2 }"), "gold");
    assert_eq!(tier_with("[tiers.gold]"), "flex");
}

#[test]
fn a_response_is_asked_for_in_the_tier_that_serves_it() {
    let mock = Mock::start();
    let gateway = start(&mock, "", &tenant("cheap", "tier = 'flex'"));
    for (key, asked, sent) in [("gold", "priority", "default"), ("gold", "auto", "auto"), ("cheap", "auto", "flex")] {
        let _client = gateway.send_as(key, "/v1/responses", &json!({"input": "a", "service_tier": asked}));
        assert_eq!(mock.next().request.json()["service_tier"], sent);
    }
}
