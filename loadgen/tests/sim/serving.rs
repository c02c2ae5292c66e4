//! What a replica does over time: caching, aborting, closing, starting and stopping.

use std::net::Shutdown;
use std::sync::Arc;
use std::time::Duration;

use expediter_loadgen::sim::{Fleet, Settings, Tokenize};
use serde_json::{Value, json};

use crate::client::{Client, Response, chunk, settings, start};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";

fn back_to_back() -> Settings {
    Settings { fixed_pace: Some(Duration::ZERO), ..settings() }
}

fn user(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

fn cached_tokens(reply: &Value) -> &Value {
    &reply["usage"]["prompt_tokens_details"]["cached_tokens"]
}

#[test]
fn a_follow_up_turn_finds_the_answer_cached_on_its_own_replica_only() {
    let fleet = start(Settings { replicas: 2, block_size: 4, ..settings() });
    let question = user("Name three colours.");
    let first = Client::new(&fleet).post(CHAT, &json!({"messages": [question], "max_tokens": 12})).json();
    assert_eq!(first["usage"]["total_tokens"], 21);
    let follow_up = json!({"messages": [question, first["choices"][0]["message"], user("More.")], "max_tokens": 1});
    for (url, expected) in fleet.urls().iter().zip([20, 0]) {
        assert_eq!(*cached_tokens(&Client::connect(url).post(CHAT, &follow_up).json()), expected);
    }
}

#[test]
fn a_stream_and_a_whole_reply_say_the_same() {
    let fleet = start(settings());
    let mut client = Client::new(&fleet);
    let whole = client.post(COMPLETIONS, &json!({"prompt": "Hi", "max_tokens": 3})).json();
    let events = client.post(COMPLETIONS, &json!({"prompt": "Hi", "max_tokens": 3, "stream": true})).events();
    let words: Vec<_> = events.iter().map(|event| event["choices"][0]["text"].as_str().unwrap()).collect();
    assert_eq!(words, [" the", " river", " runs"]);
    assert_eq!(whole["choices"][0]["text"], words.concat());
    assert_eq!(client.metric("vllm:generation_tokens_total"), 6.0);
    assert_eq!(client.metric("vllm:prompt_tokens_total"), 2.0);
}

#[test]
fn answers_end_at_their_limit_at_the_context_or_by_themselves() {
    let fleet = start(Settings { max_model_len: Some(50), answer_tokens: 7, ..back_to_back() });
    for (mut request, tokens, reason) in [
        (json!({"max_tokens": 20}), 20, "length"),
        (json!({"max_tokens": 45}), 40, "length"),
        (json!({"ignore_eos": true}), 40, "length"),
        (json!({}), 7, "stop"),
    ] {
        request["messages"] = json!([user("replaced by the ids")]);
        request["kv_transfer_params"] = json!({"prompt_token_ids": vec![5; 10]});
        let reply = Client::new(&fleet).post(CHAT, &request).json();
        assert_eq!(reply["usage"]["completion_tokens"], tokens, "{request}");
        assert_eq!(reply["choices"][0]["finish_reason"], reason, "{request}");
    }
}

#[test]
fn a_client_that_closes_or_half_closes_frees_its_memory() {
    let fleet = start(settings());
    let mut observer = Client::new(&fleet);
    for (stream, how) in [(true, Shutdown::Both), (false, Shutdown::Both), (true, Shutdown::Write)] {
        let mut client = Client::new(&fleet);
        client.send_json(COMPLETIONS, &json!({"prompt": "Hi", "max_tokens": 30_000, "n": 2, "stream": stream}));
        observer.await_metric("vllm:num_requests_running", 2.0);
        assert!(observer.metric("vllm:kv_cache_usage_perc") > 0.0);
        client.0.get_ref().shutdown(how).unwrap();
        observer.await_metric("vllm:num_requests_running", 0.0);
        assert_eq!(observer.metric("vllm:kv_cache_usage_perc"), 0.0);
    }
    assert_eq!(observer.metric("sim:aborts_total"), 6.0);
}

#[test]
fn at_a_fixed_pace_only_unfinished_sequences_count_as_aborted() {
    let fleet = start(Settings { fixed_pace: Some(Duration::from_secs(3_600)), ..settings() });
    let mut client = Client::new(&fleet);
    let mut observer = Client::new(&fleet);
    assert_eq!(client.post(COMPLETIONS, &json!({"prompt": "Hi", "max_tokens": 1, "n": 3})).status, 200);
    client.send_json(COMPLETIONS, &json!({"prompt": "Hi", "max_tokens": 2, "n": 2, "stream": true}));
    observer.await_metric("vllm:num_requests_running", 2.0);
    drop(client);
    observer.await_metric("vllm:num_requests_running", 0.0);
    assert_eq!(observer.metric("sim:aborts_total"), 2.0);
}

#[test]
fn an_adapter_holds_its_slot_and_streams_on_after_an_unload() {
    let loras = ["a", "b"].map(|name| (name.to_owned(), format!("/adapters/{name}"))).into();
    let fleet = start(Settings { loras, max_loras: 1, ..settings() });
    let [mut first, mut second, mut observer] = [(); 3].map(|()| Client::new(&fleet));
    first.send_json(COMPLETIONS, &json!({"model": "a", "prompt": "Hi", "max_tokens": 30_000}));
    observer.await_metric("vllm:num_requests_running", 1.0);
    second.send_json(COMPLETIONS, &json!({"model": "b", "prompt": "Hi", "max_tokens": 1}));
    observer.await_metric("vllm:num_requests_waiting", 1.0);

    assert_eq!(observer.post("/v1/unload_lora_adapter", &json!({"lora_name": "a"})).status, 200);
    let mut since = |list: &str| {
        observer.metric(&format!(r#"vllm:lora_requests_info{{max_lora="1",running_lora_adapters="{list}""#))
    };
    assert!(since("a") > since(""));
    assert_eq!(observer.metric("vllm:num_requests_running"), 1.0);
    drop(first);
    assert_eq!(Response::read(&mut second.0).json()["model"], "b");
}

#[test]
fn an_adapter_keeps_its_cached_blocks_unless_its_path_changes() {
    let fleet = start(settings());
    let mut client = Client::new(&fleet);
    for (path, expected) in [("v1", 0), ("v1", 16), ("v2", 0)] {
        client.post("/v1/load_lora_adapter", &json!({"lora_name": "a", "lora_path": path, "load_inplace": true}));
        let reply = client.post(COMPLETIONS, &json!({"model": "a", "prompt": vec![7; 20], "max_tokens": 1})).json();
        assert_eq!(*cached_tokens(&reply), expected);
    }
}

#[test]
fn keep_alive_closes_idle_connections_but_not_busy_or_unused_ones() {
    let keep_alive = Duration::from_millis(10);
    let fixed_pace = Some(Duration::from_millis(30));
    let fleet = start(Settings { keep_alive, fixed_pace, ..settings() });
    let mut unused = Client::new(&fleet);
    let mut used = Client::new(&fleet);
    assert_eq!(used.post(COMPLETIONS, &json!({"prompt": "Hi", "max_tokens": 3, "stream": true})).events().len(), 3);
    assert!(used.is_closed());
    assert_eq!(unused.get("/health").status, 200);
}

#[test]
fn a_dropped_fleet_cuts_its_streams_and_frees_its_port() {
    let fleet = start(settings());
    let listen = fleet.urls()[0].strip_prefix("http://").unwrap().parse().unwrap();
    let error = Fleet::start(Settings { listen, ..settings() }, None).err().unwrap();
    assert_eq!(error.to_string(), format!("cannot listen on {listen}"));

    let mut client = Client::new(&fleet);
    client.send_json(COMPLETIONS, &json!({"prompt": "Hi", "max_tokens": 30_000, "stream": true}));
    Response::read_head(&mut client.0);
    chunk(&mut client.0).unwrap();
    drop(fleet);
    assert!(client.is_closed());
    assert_eq!(Client::new(&start(Settings { listen, ..settings() })).get("/health").status, 200);
}

#[test]
fn an_injected_tokenizer_counts_the_prompts_that_it_can() {
    struct ByteTokens;
    impl Tokenize for ByteTokens {
        fn text(&self, text: &str) -> Vec<u32> {
            text.bytes().map(u32::from).collect()
        }
        fn chat(&self, request_body: &str) -> Option<Vec<u32>> {
            request_body.contains("plain").then(|| vec![1, 2])
        }
    }
    let fleet = Fleet::start(settings(), Some(Arc::new(ByteTokens))).unwrap();
    let mut client = Client::new(&fleet);
    assert_eq!(client.post("/tokenize", &json!({"prompt": "a\n"})).json()["tokens"], json!([97, 10]));
    for (text, tokens) in [("plain", 2), ("odd", 6)] {
        let reply = client.post(CHAT, &json!({"messages": [user(text)], "max_tokens": 1})).json();
        assert_eq!(reply["usage"]["prompt_tokens"], tokens);
    }
}

#[test]
fn odd_names_stay_text_in_replies_and_metrics() {
    let model = "a \"b\"\\\n";
    let fleet = start(Settings { model: model.into(), pad_metrics: true, ..back_to_back() });
    let mut client = Client::new(&fleet);
    assert_eq!(client.post(COMPLETIONS, &json!({"prompt": "Hi"})).json()["model"], model);
    let page = client.get("/metrics").text();
    assert!(page.contains(r#"vllm:generation_tokens_total{engine="0",model_name="a \"b\"\\\n"} 16.0"#));
    assert!((62_000..63_000).contains(&page.len()));
}

#[test]
fn any_value_in_any_field_gets_an_answer_or_a_refusal() {
    let fields = "model messages prompt n max_tokens max_completion_tokens temperature stream stream_options \
                  ignore_eos cache_salt logit_bias kv_transfer_params";
    let values =
        json!([null, true, -1, 0, 2, 1.5, 1e30, u64::MAX, "", " ", "2", [], [[]], [""], [1, "a"], {}, {"a": 1}]);
    for fixed_pace in [None, Some(Duration::ZERO)] {
        let fleet = start(Settings { fixed_pace, max_model_len: Some(10), ..settings() });
        let mut client = Client::new(&fleet);
        for (field, value) in
            fields.split_whitespace().flat_map(|f| values.as_array().unwrap().iter().map(move |v| (f, v)))
        {
            let mut request = json!({"prompt": "Hi", "messages": [user("Hi")], "max_tokens": 1});
            request[field] = value.clone();
            let path = if field.starts_with(['p', 'n', 's']) { COMPLETIONS } else { CHAT };
            assert!([200, 400, 404].contains(&client.post(path, &request).status), "{request}");
        }
    }
}

#[test]
fn impossible_settings_name_their_flag() {
    for (settings, flag) in [
        (Settings { replicas: 0, ..settings() }, "--replicas"),
        (Settings { block_size: 0, ..settings() }, "--block-size"),
        (Settings { kv_tokens: Some(15), ..settings() }, "--kv-tokens"),
        (Settings { kv_tokens: Some(1000), max_model_len: Some(1000), ..settings() }, "--max-model-len"),
        (Settings { kv_events: Some(0), ..back_to_back() }, "--kv-events"),
        (Settings { loras: vec![("smol".into(), "path".into())], ..settings() }, "--lora"),
    ] {
        let error = Fleet::start(settings, None).err().unwrap().to_string();
        assert!(error.starts_with(flag), "{error}");
    }
}
