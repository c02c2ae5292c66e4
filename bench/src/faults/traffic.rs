//! The clients: what each request is, and the threads that send them at a steady rate.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;
use loadgen::workload::{Role, Segment};
use serde_json::json;

use super::client::{self, Call, Ending, Manner, Purchase};
use super::cluster::TENANTS;
use crate::rig::{self, MODEL, Rig};

const CLIENTS: usize = 128;
/// A fixed set, so that the gateway's caches are full after the warm-up and any later growth is a leak.
const PROMPTS: u64 = 64;
const PROMPT_TOKENS: u32 = 100;
/// Enough to be worth splitting, if none of it is cached.
const SPLIT_PROMPT_TOKENS: u32 = 5_000;
const SHORT_ANSWER_TOKENS: u32 = 5;
/// More than the sockets between the gateway and a client that has stalled can hold.
const LONG_ANSWER_TOKENS: u32 = 400;
/// Whatever the rate, so that there is always a stream for a fault to hit.
const LONG_ANSWERS_PER_SECOND: f64 = 4.0;

pub struct Traffic {
    /// Of the gateways, which get the requests in turn.
    addresses: Vec<String>,
    rate: f64,
    seed: u64,
    prompts: Vec<String>,
    pub prompt_tokens: u32,
    /// Of every request so far. Its position here is its `x-request-id`.
    pub endings: Vec<(Purchase, Ending)>,
}

impl Traffic {
    pub fn new(rig: &Rig, urls: &[&str], rate: f64, seed: u64, split: bool) -> Self {
        let prompt_tokens = if split { SPLIT_PROMPT_TOKENS } else { PROMPT_TOKENS };
        let prompt = |content| {
            let mut text = String::new();
            rig.prose.write(&[Segment { role: Role::User, content, tokens: prompt_tokens }], &mut text);
            text
        };
        let prompts = (0..PROMPTS).map(prompt).collect();
        let addresses = urls.iter().map(|url| rig::address(url).to_owned()).collect();
        Self { addresses, rate, seed, prompts, prompt_tokens, endings: Vec::new() }
    }

    /// Sends until there have been `total` requests and `meanwhile` has returned. It is told whether
    /// the first is so. A gateway that falls behind slows the clients down.
    pub fn send_during(&mut self, total: usize, meanwhile: impl FnOnce(&dyn Fn() -> bool) -> Result<()>) -> Result<()> {
        let first = self.endings.len();
        let started = Instant::now();
        let next = AtomicUsize::new(first);
        let end = AtomicUsize::new(total);
        let is_over = AtomicBool::new(false);
        let client = || {
            let mut connections = Vec::from_iter(self.addresses.iter().map(|_| None));
            let mut endings = Vec::new();
            let take = |id: usize| (!is_over.load(Relaxed) || id < end.load(Relaxed)).then_some(id + 1);
            while let Ok(id) = next.fetch_update(Relaxed, Relaxed, take) {
                thread::sleep(
                    Duration::from_secs_f64((id - first) as f64 / self.rate).saturating_sub(started.elapsed()),
                );
                let call = self.call(id);
                let gateway = id % self.addresses.len();
                let ending = client::call(&self.addresses[gateway], &mut connections[gateway], &call);
                endings.push((id, (call.purchase, ending)));
            }
            endings
        };
        let (outcome, mut endings) = thread::scope(|scope| {
            let clients = Vec::from_iter((0..CLIENTS).map(|_| scope.spawn(client)));
            let outcome = meanwhile(&|| next.load(Relaxed) >= total);
            if outcome.is_err() {
                end.store(0, Relaxed);
            }
            is_over.store(true, Relaxed);
            let mut endings = Vec::new();
            for client in clients {
                match client.join() {
                    Ok(ended) => endings.extend(ended),
                    Err(panic) => std::panic::resume_unwind(panic),
                }
            }
            (outcome, endings)
        });
        endings.sort_by_key(|(id, _)| *id);
        self.endings.extend(endings.into_iter().map(|(_, ending)| ending));
        outcome
    }

    fn call(&self, id: usize) -> Call {
        let mut rng = Rng::with_seed(xxhash_rust::xxh3::xxh3_64_with_seed(&id.to_le_bytes(), self.seed));
        let is_long = rng.f64() * self.rate < LONG_ANSWERS_PER_SECOND;
        let manner = match (is_long, rng.u32(..100)) {
            (true, ..50) => Manner::StallsReading(Duration::from_millis(rng.u64(500..2_000))),
            (true, _) => Manner::Streams,
            (_, 0) => Manner::StallsSending(Duration::from_millis(rng.u64(1..500))),
            (_, 1) => Manner::HangsUpSending,
            (_, 2) => Manner::HangsUpWaiting,
            (_, 3) => Manner::HangsUpReading,
            (_, 4..14) => Manner::WaitsForTheWhole,
            _ => Manner::Streams,
        };
        let output_tokens = if is_long { LONG_ANSWER_TOKENS } else { SHORT_ANSWER_TOKENS };
        let prompt = rng.usize(..self.prompts.len());
        let tenant = rng.u32(..TENANTS);
        let body = json!({
            "model": MODEL,
            "cache_salt": (self.prompt_tokens == SPLIT_PROMPT_TOKENS).then(|| id.to_string()),
            "max_tokens": output_tokens,
            "stream": manner != Manner::WaitsForTheWhole,
            "messages": [{"role": "user", "content": self.prompts[prompt]}],
        });
        let request = rig::chat_request(tenant, &format!("x-request-id: {id}\r\n"), &body.to_string());
        Call { request, manner, purchase: Purchase { tenant, prompt, output_tokens } }
    }
}
