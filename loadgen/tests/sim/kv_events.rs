//! KV events over ZMQ, against those that vLLM published for the same requests.

use std::collections::HashMap;

use bytes::Bytes;
use expediter_loadgen::sim::{Fleet, Settings};
use rmpv::Value;
use serde_json::json;
use tokio::time::timeout;
use zeromq::{DealerSocket, Socket, SocketRecv, SocketSend, SubSocket, ZmqMessage};

use crate::captures::{capture, keyed_server, replay};
use crate::client::{Client, PATIENCE, settings, start};

fn endpoint(fleet: &Fleet, name: &str) -> String {
    Client::new(fleet).get("/kv_event_sources").json()["0"][name].as_str().unwrap().to_owned()
}

/// The payloads from sequence number `start` on.
async fn replayed(fleet: &Fleet, start: u64) -> Vec<Bytes> {
    let mut dealer = DealerSocket::new();
    dealer.connect(&endpoint(fleet, "replay_endpoint")).await.unwrap();
    let mut request = ZmqMessage::from(start.to_be_bytes().to_vec());
    request.push_front(Bytes::new());
    dealer.send(request).await.unwrap();
    let mut payloads = Vec::new();
    loop {
        let frames = timeout(PATIENCE, dealer.recv()).await.unwrap().unwrap().into_vec();
        if frames == [&b""[..], b"", &[0xff; 8], b""] {
            return payloads;
        }
        assert_eq!(frames[..3], [&b""[..], b"kv", &(start + payloads.len() as u64).to_be_bytes()]);
        payloads.push(frames[3].clone());
    }
}

fn events(mut payload: &[u8]) -> Vec<Value> {
    let batch = rmpv::decode::read_value(&mut payload).unwrap();
    assert!(batch[0].is_f64() && batch[2] == Value::from(0), "{batch}");
    batch[1].as_array().unwrap().clone()
}

/// The events that vLLM published for the first message with this cause.
fn real_events(cause: &str) -> Vec<Value> {
    let lines = String::from_utf8(capture("kv-events.jsonl")).unwrap();
    let mut messages = lines.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let message = messages.find(|message| message["cause"] == cause).unwrap();
    let hex = message["frames_hex"][2].as_str().unwrap();
    events(&(0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect::<Vec<_>>())
}

/// Numbers the hashes in order of appearance, which keeps their relations and drops their values.
fn with_numbered_hashes(mut events: Vec<Value>) -> Vec<Value> {
    let mut numbers = HashMap::new();
    let mut number = |hash: &mut Value| {
        let next = numbers.len();
        *hash = (*numbers.entry(hash.as_u64().unwrap()).or_insert(next)).into();
    };
    for event in &mut events {
        let Value::Map(fields) = event else { panic!("{event} is not a map") };
        for (name, value) in fields {
            match (name.as_str().unwrap(), value) {
                ("block_hashes", Value::Array(hashes)) => {
                    for hash in hashes {
                        number(hash);
                    }
                }
                ("parent_block_hash", hash @ Value::Integer(_)) => number(hash),
                _ => {}
            }
        }
    }
    events
}

#[tokio::test]
async fn stored_blocks_are_reported_as_vllm_reports_them() {
    let fleet = start(keyed_server());
    replay(&fleet, "kv-first kv-repeat kv-exact-two-blocks kv-extend kv-salt lora-load lora-completion");
    let payloads = replayed(&fleet, 0).await;
    let ours = payloads.iter().flat_map(|payload| events(payload)).collect();
    let real = ["kv-first", "kv-exact", "kv-extend", "kv-salt", "lora-completion"].map(real_events).concat();
    assert_eq!(with_numbered_hashes(ours), with_numbered_hashes(real));
    assert_eq!(replayed(&fleet, 2).await, payloads[2..]);
}

#[tokio::test]
async fn a_subscriber_hears_of_evictions_and_can_replay_the_same_batch() {
    let fleet = start(Settings { kv_tokens: Some(32), kv_events: Some(0), ..settings() });
    let mut subscriber = SubSocket::new();
    subscriber.connect(&endpoint(&fleet, "endpoint")).await.unwrap();
    subscriber.subscribe("kv").await.unwrap();

    // Every prompt evicts the one before. A subscription takes effect at some point, so go on until it has.
    let mut client = Client::new(&fleet);
    let traffic = async {
        for id in 0.. {
            client.post("/v1/completions", &json!({"prompt": vec![id; 20], "max_tokens": 1}));
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        }
    };
    let second_message = async { subscriber.recv().await.and(subscriber.recv().await) };
    let frames = tokio::select! {
        message = timeout(PATIENCE, second_message) => message.unwrap().unwrap().into_vec(),
        () = traffic => unreachable!("the traffic is endless"),
    };

    let sequence = u64::from_be_bytes(frames[1].as_ref().try_into().unwrap());
    let payloads = replayed(&fleet, sequence - 1).await;
    assert_eq!(payloads[1], frames[2]);
    let stored = events(&payloads[0]).pop().unwrap();
    let removed = events(&frames[2]).remove(0);
    assert_eq!(removed["block_hashes"], stored["block_hashes"]);
    assert_eq!(
        with_numbered_hashes(vec![removed]),
        with_numbered_hashes(real_events("eviction under memory pressure"))
    );
}
