//! A gateway process, scripted replicas, and a client that can send any bytes.

mod gateway;
mod mock;
mod publisher;
mod redis;
mod wire;

use std::time::{Duration, Instant};

pub use self::redis::{Redis, Security};
pub use gateway::{Gateway, command, expediter, on_both_drivers, run};
pub use mock::{Exchange, Mock};
pub use publisher::ZmqPort;
use serde_json::{Value, json};
pub use wire::{Connection, Message, post_bytes};

/// How long any wait may take before the test fails. Nothing is meant to come near it.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const TOKENIZER: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Waits until `check` gives a value, for state that announces no event.
#[track_caller]
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Waits for a call that has no timeout of its own.
#[track_caller]
fn patiently<T: Send + 'static>(what: &str, call: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, receiver) = std::sync::mpsc::channel();
    std::thread::spawn(move || drop(sender.send(call())));
    receiver.recv_timeout(PATIENCE).unwrap_or_else(|_| panic!("gave up waiting until {what}"))
}

/// A chat request for the model `m`, with `fields` added.
pub fn chat(fields: Value) -> Value {
    let mut request = json!({"model": "m", "messages": [{"role": "user", "content": "Hello"}]});
    request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    request
}

/// A short completion of these token ids by the model `m`, with `fields` added.
pub fn completion(tokens: std::ops::Range<u32>, fields: Value) -> Value {
    let mut request = json!({"model": "m", "prompt": Vec::from_iter(tokens), "max_tokens": 2});
    request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    request
}

/// The pool `p`, which serves the model `m`.
pub fn pool(urls: &[impl AsRef<str>]) -> String {
    format!("[pools.p]\nmodel = 'm'\nreplicas = {:?}\n", urls.iter().map(AsRef::as_ref).collect::<Vec<_>>())
}

/// A tenant whose key is its name, with `settings`.
pub fn tenant(name: &str, settings: &str) -> String {
    let digest = shard::wire::digest::hex(&shard::wire::digest::sha256(name.as_bytes()));
    format!("[tenants.{name}]\nkey_sha256 = ['{digest}']\n{settings}\n")
}

/// An admin whose key is its name.
pub fn admin(name: &str, role: &str) -> String {
    tenant(name, &format!("role = '{role}'")).replacen("tenants", "admins", 1)
}

/// A journal that [`Gateway::records`] can read.
pub const JOURNAL: &str = "[usage]\npath = 'usage'\n";

/// Goes on with `[server]`, so it comes first.
pub const STATE: &str = "state = 'state'\n";

/// A record's input, cached and output tokens, and whether they are estimated.
pub fn bill(record: &Value) -> Value {
    ["input_tokens", "cached_tokens", "output_tokens", "estimated"].map(|field| record[field].clone()).into()
}

pub fn bearer(key: &str) -> String {
    format!("Authorization: Bearer {key}\r\n")
}

/// Simulated replicas of the model `m`, in this process.
pub fn simulate(change: impl FnOnce(&mut loadgen::sim::Settings)) -> loadgen::sim::Fleet {
    let mut settings =
        loadgen::sim::Settings { model: "m".into(), listen: "127.0.0.1:0".parse().unwrap(), ..Default::default() };
    change(&mut settings);
    loadgen::sim::Fleet::start(settings, None).unwrap()
}

/// Replicas that answer at once.
pub fn quick(replicas: usize) -> loadgen::sim::Fleet {
    simulate(|settings| (settings.replicas, settings.fixed_pace) = (replicas, Some(Duration::ZERO)))
}

/// Makes a simulated replica sick, or with `None` well.
pub fn set_sickness(url: &str, sickness: Option<loadgen::engine::Sickness>) {
    let order = post_bytes("/sim/sickness", "Content-Type: application/json\r\n", &json!({"sickness": sickness}));
    assert_eq!(Connection::open(&url["http://".len()..]).send(order).reply().status(), 200);
}

/// The real tokenizer's folder, downloaded on first use.
pub fn tokenizer_folder() -> &'static str {
    static FOLDER: std::sync::LazyLock<String> = std::sync::LazyLock::new(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(expediter::fleet::hub::tokenizer_folder(TOKENIZER)).unwrap().display().to_string()
    });
    &FOLDER
}
