//! Aliases that split over pools and fall back to others.

use serde_json::{Value, json};
use shard::wire::digest::{hex, sha256};

use crate::support::*;

fn named(name: &str, urls: &[String]) -> String {
    pool(urls).replace("pools.p", &format!("pools.{name}"))
}

fn talk(turns: &[&str]) -> Value {
    let messages = turns
        .iter()
        .zip(["user", "assistant"].iter().cycle())
        .map(|(text, role)| json!({"role": role, "content": text}));
    json!({"model": "chat", "max_tokens": 1, "messages": Vec::from_iter(messages)})
}

#[test]
fn a_canary_gets_its_share_of_conversations_and_each_keeps_its_cache() {
    let fleet = simulate(|settings| (settings.replicas, settings.profile) = (2, loadgen::engine::Profile::H200));
    let (urls, conversations) = (fleet.urls(), 500);
    let alias = "[aliases.chat]\npools = { stable = 90, canary = 10 }\n";
    let gateway =
        Gateway::start(&format!("{}{}{alias}{JOURNAL}", named("stable", &urls[..1]), named("canary", &urls[1..])));
    let question = |number: usize| format!("Question {number}. {}", "word ".repeat(40));
    for turns in [&[][..], &["Answer", "More"]] {
        for batch in Vec::from_iter(0..conversations).chunks(50) {
            let send = |&number| gateway.send(CHAT, &talk(&[&[&*question(number)], turns].concat()));
            let mut clients = Vec::from_iter(batch.iter().map(send));
            for client in &mut clients {
                assert_eq!(client.reply().status(), 200);
            }
        }
    }
    let records = gateway.records(2 * conversations);
    let on_canary = records.iter().filter(|record| record["pool"] == "canary").count();
    assert!((80..=120).contains(&on_canary) && records.iter().all(|record| record["model"] == "chat"), "{on_canary}");
    assert_eq!(records.iter().filter(|record| record["cached_tokens"].as_u64() >= Some(32)).count(), conversations);
}

/// Two scripted pools, of which the second has the longer context.
fn with_fallback(more: &str) -> (Mock, Mock, Gateway) {
    let (own, spare) = (Mock::start(), Mock::start());
    spare.set_page("/v1/models", 200, &json!({"data": [{"id": "big", "max_model_len": 100_000}]}).to_string());
    let alias =
        "[aliases.chat]\npools = { own = 1 }\nfallback = ['spare']\ndefaults = { temperature = 0.2, max_tokens = 9 }\n";
    let spare_pool = named("spare", std::slice::from_ref(&spare.url)).replace("'m'", "'big'") + "token_weight = 10\n";
    let config =
        format!("{}kv_tokens = 4096\n{spare_pool}{alias}{JOURNAL}{more}", named("own", std::slice::from_ref(&own.url)));
    (own, spare, Gateway::start(&config))
}

fn expect_move(gateway: &Gateway, spare: &Mock, mut client: Connection, cause: &str) {
    let exchange = spare.next();
    assert_eq!(exchange.request.json()["model"], "big");
    exchange.answer();
    assert_eq!(client.reply().status(), 200);
    eventually("the move is counted", || {
        (gateway.metric(&format!("fallbacks_total{{pool=\"own\",cause=\"{cause}\"")) > 0.0).then_some(())
    });
}

#[test]
fn a_request_moves_on_from_a_pool_that_fails_it_and_is_priced_where_it_was_served() {
    let (own, spare, gateway) = with_fallback(&tenant("a", "tokens_per_second = 0.001\nburst_tokens = 1000"));
    let client = gateway.send_as("a", CHAT, &talk(&["Hello"]));
    drop(own.next());
    expect_move(&gateway, &spare, client, "down");
    let record = gateway.records(1).remove(0);
    assert_eq!([&record["pool"], &record["moves"]], [&json!("spare"), &json!([{"pool": "own", "cause": "down"}])]);
    assert_eq!(gateway.get_as("a", "/v1/usage").json()["remaining"]["tokens"], 900);

    own.set_page("/health", 500, "");
    gateway.await_status("/pools/own/replicas/0/healthy", false);
    expect_move(&gateway, &spare, gateway.send_as("a", CHAT, &talk(&["Hello"])), "down");
    assert!(own.is_untouched());
}

#[test]
fn a_request_moves_on_from_a_pool_that_is_full_or_too_short() {
    let (own, spare, gateway) = with_fallback("");
    let request = |tokens| completion(tokens, json!({"model": "chat"}));
    expect_move(&gateway, &spare, gateway.send(COMPLETIONS, &request(0..5_000)), "context");
    let client = gateway.send(COMPLETIONS, &request(0..9));
    own.next().respond(400, "", &json!({"error": {"message": "This model's maximum context length is 8 tokens."}}));
    expect_move(&gateway, &spare, client, "context");

    let (_first, _held) = (gateway.send(COMPLETIONS, &request(0..3_000)), own.next());
    expect_move(&gateway, &spare, gateway.send(COMPLETIONS, &request(5_000..8_000)), "full");
}

#[test]
fn a_tenant_never_reaches_a_pool_that_it_may_not_use() {
    let (own, spare, gateway) = with_fallback(&(tenant("a", "pools = ['own']") + &tenant("b", "pools = ['spare']")));
    let mut client = gateway.send_as("a", CHAT, &talk(&["Hello"]));
    drop(own.next());
    client.reply().expect_error(502, "replica_failed");
    gateway.post_as("b", CHAT, &talk(&["Hello"])).expect_error(404, "model_not_found");
    assert!(spare.is_untouched() && gateway.get_as("a", "/v1/models").text().contains("\"chat\""));
}

#[test]
fn defaults_fill_only_what_the_client_left_out() {
    let (own, _spare, gateway) = with_fallback("");
    for (given, sent) in [
        (json!({"temperature": null}), json!([0.2, 9, null])),
        (json!({"temperature": 1, "max_completion_tokens": 50}), json!([1, null, 50])),
    ] {
        let mut request = chat(given);
        request["model"] = "chat".into();
        let (_client, body) = (gateway.send(CHAT, &request), own.next().request.json());
        assert_eq!(json!([body["temperature"], body["max_tokens"], body["max_completion_tokens"]]), sent);
    }
}

#[test]
fn killing_a_whole_pool_fails_no_request_that_had_not_started() {
    let (doomed, spare) =
        (simulate(|it| (it.replicas, it.fixed_pace, it.ttft) = (3, Some(PATIENCE), PATIENCE)), quick(1));
    let alias = "[aliases.chat]\npools = { own = 1 }\nfallback = ['spare']\n";
    let gateway = Gateway::start(&format!("{}{}{alias}", named("own", &doomed.urls()), named("spare", &spare.urls())));
    let send = |number: u32| {
        gateway.send(
            COMPLETIONS,
            &completion(number..number + 9, json!({"model": "chat", "stream": number.is_multiple_of(2)})),
        )
    };
    let mut clients = Vec::from_iter((0..30).map(send));
    eventually("all have been sent", || (gateway.metric("replica_sequences") == 30.0).then_some(()));
    drop(doomed);
    clients.extend((30..60).map(send));
    for client in &mut clients {
        assert_eq!(client.reply().status(), 200);
    }
}

#[test]
fn a_request_that_every_replica_fails_reaches_two_and_spends_credit_across_pools() {
    for (replicas, burst, attempts) in [(1, 9, 2), (2, 9, 2), (1, 0, 1)] {
        let fleet = quick(3 * replicas);
        let urls = fleet.urls();
        for url in &urls {
            set_sickness(url, Some(loadgen::engine::Sickness::Errors));
        }
        let pools = ["a", "b", "c"].iter().zip(urls.chunks(replicas));
        let pools =
            String::from_iter(pools.map(|(name, urls)| format!("{}retry_burst = {burst}\n", named(name, urls))));
        let gateway =
            Gateway::start(&format!("{pools}[aliases.chat]\npools = {{ a = 1 }}\nfallback = ['b', 'c']\n{JOURNAL}"));
        assert_eq!(gateway.post(CHAT, &talk(&["Hello"])).status(), 500);
        assert_eq!(gateway.records(1)[0]["attempts"], attempts);
    }
}

#[test]
fn an_empty_pool_that_an_alias_passes_over_wants_a_replica() {
    let empty = tempfile::NamedTempFile::new().unwrap();
    for (alias, prompt) in [
        ("pools = { p = 1 }\nfallback = ['own']", 0..9),
        ("pools = { p = 1e9, own = 1 }", 0..9),
        ("pools = { own = 1 }\nfallback = ['p']", 0..5_000),
    ] {
        let own = Mock::start();
        let pools = format!(
            "{}[pools.p]\nmodel = 'm'\nreplicas_file = {:?}\n",
            named("own", std::slice::from_ref(&own.url)),
            empty.path()
        );
        let gateway = Gateway::start(&format!("{pools}[aliases.chat]\n{alias}\n"));
        let mut clients = Vec::new();
        eventually("it is wanted", || {
            clients.push((
                gateway.send(COMPLETIONS, &completion(prompt.clone(), json!({"model": "chat"}))),
                own.next().answer(),
            ));
            (gateway.metric("replicas_wanted{pool=\"p\"") == 1.0).then_some(())
        });
    }
}

#[test]
fn a_request_passes_over_a_fallback_that_is_too_short_or_has_no_price() {
    let [own, short, unpriced, fit] = [(); 4].map(|()| Mock::start());
    short.set_page("/v1/models", 200, &json!({"data": [{"id": "m", "max_model_len": 100}]}).to_string());
    let pools = [("own", &own), ("short", &short), ("unpriced", &unpriced), ("fit", &fit)];
    let pools = String::from_iter(pools.map(|(name, mock)| named(name, std::slice::from_ref(&mock.url))));
    let alias = "[aliases.chat]\npools = { own = 1 }\nfallback = ['short', 'unpriced', 'fit']\n";
    let prices =
        String::from_iter(["own", "short", "fit"].map(|name| format!("pools.{name} = {{ input = 1, output = 1 }}\n")));
    let config = |pools: &str, alias: &str| format!("{STATE}{pools}{alias}{JOURNAL}[usage.prices]\n{prices}");
    let priced = config(&pools, alias) + "pools.unpriced = { input = 1, output = 1 }\n";
    let mut gateway = Gateway::start(&priced);
    gateway.must("tenant set a budget=5/month");
    gateway.must(&format!("key add --tenant a --sha256 {}", hex(&sha256(b"a"))));
    gateway.rewrite(&config(&pools, alias));
    gateway.restart(rustix::process::Signal::TERM);

    let mut client = gateway.send_as("a", COMPLETIONS, &completion(0..500, json!({"model": "chat"})));
    drop(own.next());
    fit.next().answer();
    assert_eq!(client.reply().status(), 200);
    assert!(short.is_untouched() && unpriced.is_untouched());
}

#[test]
fn a_pool_that_fails_everything_is_passed_over_before_its_credit_runs_out() {
    let fleet = quick(2);
    let urls = fleet.urls();
    set_sickness(&urls[0], Some(loadgen::engine::Sickness::Errors));
    let alias = "[aliases.chat]\npools = { own = 1 }\nfallback = ['spare']\n";
    let pools =
        format!("{}retry_burst = 20\nretry_ratio = 0.0\n{}", named("own", &urls[..1]), named("spare", &urls[1..]));
    let gateway = Gateway::start(&format!("{pools}{alias}"));
    assert!((0..200).all(|_| gateway.post(CHAT, &talk(&["Hello"])).status() == 200));
}
