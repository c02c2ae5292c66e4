//! KV events in vLLM's wire format: MessagePack batches on a ZMQ PUB socket, and a ROUTER socket
//! that replays recent ones.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::net::TcpListener;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use rmpv::Value;
use serde_json::json;
use zeromq::{PubSocket, RouterSocket, Socket, SocketRecv, SocketSend, ZmqMessage, ZmqResult};

use super::completion::Completion;
use super::unix_time;
use crate::engine::BlockHash;

const TOPIC: Bytes = Bytes::from_static(b"kv");
const REPLAY_BATCHES: usize = 10_000;
const END_OF_REPLAY: u64 = u64::MAX;

/// Replays are served one at a time, so one to a peer that has stopped reading is given up.
const REPLAY_TIMEOUT: Duration = Duration::from_secs(10);

/// The latest batches, with their sequence numbers.
type Log = Rc<RefCell<VecDeque<(u64, Bytes)>>>;

pub(super) struct Sockets {
    pub publish: TcpListener,
    pub replay: TcpListener,
}

pub(super) struct Publisher {
    socket: PubSocket,
    log: Log,
    endpoint: String,
    replay_endpoint: String,
}

impl Publisher {
    pub async fn start(sockets: Sockets) -> ZmqResult<Self> {
        let mut socket = PubSocket::new();
        let mut router = RouterSocket::new();
        let log = Log::default();
        let endpoint = socket.bind_listener(sockets.publish).await?.to_string();
        let replay_endpoint = router.bind_listener(sockets.replay).await?.to_string();
        tokio::task::spawn_local(serve_replays(router, log.clone()));
        Ok(Self { socket, log, endpoint, replay_endpoint })
    }

    /// This publisher's entry in `/kv_event_sources`. The last two limits are vLLM's defaults.
    pub fn source(&self) -> serde_json::Value {
        json!({
            "enable_kv_cache_events": true,
            "publisher": "zmq",
            "endpoint": self.endpoint,
            "replay_endpoint": self.replay_endpoint,
            "buffer_steps": REPLAY_BATCHES,
            "topic": String::from_utf8_lossy(&TOPIC),
            "hwm": 100_000,
            "max_queue_size": 100_000,
        })
    }

    pub async fn publish(&mut self, events: Vec<Value>) {
        let rank = 0;
        let batch = Value::Array(vec![unix_time().into(), Value::Array(events), rank.into()]);
        let mut payload = Vec::new();
        rmpv::encode::write_value(&mut payload, &batch).expect("writing to memory cannot fail");
        let payload = Bytes::from(payload);
        let sequence = self.record(payload.clone());
        // PUB is lossy by design: a subscriber that misses a batch sees the gap and asks for a replay.
        self.socket.send(message([TOPIC, sequence_frame(sequence), payload])).await.ok();
    }

    fn record(&self, payload: Bytes) -> u64 {
        let mut log = self.log.borrow_mut();
        let sequence = log.back().map_or(0, |(last, _)| last + 1);
        if log.len() == REPLAY_BATCHES {
            log.pop_front();
        }
        log.push_back((sequence, payload));
        sequence
    }
}

async fn serve_replays(mut router: RouterSocket, log: Log) {
    while let Ok(request) = router.recv().await {
        // As in vLLM, a malformed request gets no answer.
        if let [peer, _, start] = request.into_vec().as_slice()
            && let Ok(start) = start.as_ref().try_into().map(u64::from_be_bytes)
        {
            let batches = log.borrow().iter().filter(|(sequence, _)| *sequence >= start).cloned().collect();
            tokio::time::timeout(REPLAY_TIMEOUT, replay(&mut router, peer, batches)).await.ok();
        }
    }
}

async fn replay(router: &mut RouterSocket, peer: &Bytes, batches: Vec<(u64, Bytes)>) -> ZmqResult<()> {
    let reply =
        |topic, sequence, payload| message([peer.clone(), Bytes::new(), topic, sequence_frame(sequence), payload]);
    for (sequence, payload) in batches {
        router.send(reply(TOPIC, sequence, payload)).await?;
    }
    router.send(reply(Bytes::new(), END_OF_REPLAY, Bytes::new())).await
}

fn message<const N: usize>(frames: [Bytes; N]) -> ZmqMessage {
    Vec::from(frames).try_into().expect("every message has frames")
}

fn sequence_frame(sequence: u64) -> Bytes {
    Bytes::copy_from_slice(&sequence.to_be_bytes())
}

pub(super) fn stored(
    completion: &Completion,
    parent: Option<BlockHash>,
    hashes: &[BlockHash],
    tokens: &[u32],
) -> Value {
    let adapter = completion.adapter.as_deref();
    // The adapter joins every block's hash, and the salt only a sequence's first.
    let extra_keys = (0..hashes.len()).map(|block| {
        let salt = completion.salt.as_deref().filter(|_| block == 0 && parent.is_none());
        let keys: Vec<_> =
            adapter.map(|adapter| adapter.name.as_str()).into_iter().chain(salt).map(Value::from).collect();
        if keys.is_empty() { Value::Nil } else { Value::Array(keys) }
    });
    map([
        ("type", "BlockStored".into()),
        ("block_hashes", hashes.iter().map(|hash| hash.get()).collect()),
        ("parent_block_hash", parent.map_or(Value::Nil, |hash| hash.get().into())),
        ("token_ids", tokens.iter().copied().collect()),
        ("block_size", (tokens.len() / hashes.len()).into()),
        ("lora_id", adapter.map_or(Value::Nil, |adapter| adapter.number.into())),
        ("medium", "GPU".into()),
        ("lora_name", adapter.map_or(Value::Nil, |adapter| adapter.name.as_str().into())),
        ("extra_keys", extra_keys.collect()),
        ("group_idx", 0.into()),
        ("kv_cache_spec_kind", "full_attention".into()),
    ])
}

pub(super) fn removed(hash: BlockHash) -> Value {
    map([
        ("type", "BlockRemoved".into()),
        ("block_hashes", Value::Array(vec![hash.get().into()])),
        ("medium", "GPU".into()),
        ("group_idx", 0.into()),
    ])
}

/// As by default in vLLM, it has no tokens, no parent and no block size.
pub(super) fn of_host(kind: &str, hashes: &[BlockHash]) -> Value {
    map([
        ("type", kind.into()),
        ("block_hashes", hashes.iter().map(|hash| hash.get()).collect()),
        ("parent_block_hash", Value::Nil),
        ("token_ids", Value::Array(Vec::new())),
        ("block_size", 0.into()),
        ("medium", "CPU".into()),
    ])
}

fn map<const N: usize>(entries: [(&str, Value); N]) -> Value {
    Value::Map(entries.map(|(key, value)| (key.into(), value)).into())
}
