//! What very large or odd bodies cost the gateway in memory, and its other clients in time.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::rig::{self, Connection, GatewayProcess, MODEL, Rig, SimProcess, address, tenant_key, tenant_keys};

const MIB: usize = 1 << 20;
const CHAT: &str = "/v1/chat/completions";
const ROUNDS: usize = 3;

pub fn run(args: &rig::Args) -> Result<()> {
    let rig = args.rig()?;
    let replicas = rig.replicas(1, &["--fixed-pace", "0", "--max-model-len", "131072"])?;
    let start = |max_buffered| start(&rig, &replicas, max_buffered);
    println!("| Input | Figure | Each round |\n|---|---|---|");
    let report = |input: &str, figure: &str, measure: &dyn Fn() -> Result<f64>| {
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            match measure() {
                Ok(value) => rounds.push(format!("{value:.1}")),
                Err(error) => rounds.push(format!("failed: {error:#}")),
            }
        }
        println!("| {input} | {figure} | {} |", rounds.join(", "));
    };

    let image = request(1, CHAT, image(48 * MIB));
    report("A 48 MiB image", "Peak memory added, MiB", &|| peak(&start("2GiB")?, |url| send(url, &image)));
    report("The same", "Longest wait of another client, ms", &|| {
        longest_wait(&start("2GiB")?, "GET /readyz HTTP/1.1\r\nhost: localhost\r\n\r\n", &image)
    });
    for (shape, path, fields) in odd_bodies(4 * MIB) {
        let request = request(1, path, fields);
        let measure = || peak(&start("2GiB")?, |url| send(url, &request));
        report(&format!("4 MiB of {shape} on `{path}`"), "Peak memory added, MiB", &measure);
    }
    let prose = request(0, CHAT, saying(json!("The river rises in the hills. ".repeat(1000))));
    let word = request(1, CHAT, saying(json!("a".repeat(12 * MIB))));
    report("A 12 MiB word", "Longest wait of another tenant's 30 kB prompt, ms", &|| {
        longest_wait(&start("2GiB")?, &prose, &word)
    });

    let gateway = start("128MiB")?;
    let resident = || gateway.child.process().resident_bytes().map(|bytes| bytes as f64 / MIB as f64);
    let odd = odd_bodies(32 * MIB).into_iter().map(|(_, path, fields)| request(0, path, fields));
    let flood = Vec::from_iter(odd.chain([image.clone()]));
    let before = resident()?;
    let send_all = |url: &str| {
        // A request that is refused early may find its connection closed.
        thread::scope(|scope| {
            for request in flood.iter().cycle().take(40) {
                scope.spawn(|| send(url, request));
            }
        });
        send(url, &prose)
    };
    let input = "Forty such bodies of 32 to 48 MiB at once, with `max_buffered` at 128 MiB";
    report(input, "Peak memory added, MiB", &|| peak(&gateway, send_all));
    report("The same", "Memory still held 10, 20 and 30 s later, MiB", &|| {
        thread::sleep(Duration::from_secs(10));
        Ok(resident()? - before)
    });
    Ok(())
}

fn start(rig: &Rig, replicas: &SimProcess, max_buffered: &str) -> Result<GatewayProcess> {
    let mut config = rig.config(&replicas.urls, &tenant_keys(2));
    config.extend(toml::toml! { limits = { max_buffered = max_buffered } });
    let gateway = rig.gateway(&config)?;
    // The shard and the worker each make their caches once.
    for repeats in [10, 2_000] {
        let status =
            send(&gateway.url, &request(0, CHAT, saying(json!("Some words to begin with. ".repeat(repeats)))))?;
        ensure!(status == 200, "an ordinary request got {status}");
    }
    Ok(gateway)
}

fn saying(content: Value) -> Value {
    json!({"messages": [{"role": "user", "content": content}]})
}

fn image(bytes: usize) -> Value {
    saying(json!([{"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{}", "A".repeat(bytes))}}]))
}

/// Each costs the most in some part of reading or tokenizing.
fn odd_bodies(bytes: usize) -> Vec<(&'static str, &'static str, Value)> {
    let schema = json!({"enum": vec![0; bytes / 2]});
    let with = |mut body: Value, field: &str, value: Value| {
        body[field] = value;
        body
    };
    let hello = || saying(json!("Hello"));
    let turns = || json!(vec![json!({"role": "user", "content": "a"}); bytes / 30]);
    vec![
        ("spaces", CHAT, saying(json!(" ".repeat(bytes)))),
        ("`ACGT`", "/v1/completions", json!({"prompt": "ACGT".repeat(bytes / 4)})),
        ("token ids", "/v1/embeddings", json!({"input": vec![1; bytes / 2]})),
        ("tiny messages", CHAT, json!({"messages": turns()})),
        ("tiny messages", "/v1/messages", json!({"messages": turns()})),
        ("tiny messages", "/v1/responses", json!({"input": turns()})),
        (
            "a tool's schema",
            CHAT,
            with(hello(), "tools", json!([{"type": "function", "function": {"name": "f", "parameters": schema}}])),
        ),
        ("a tool's schema", "/v1/messages", with(hello(), "tools", json!([{"name": "f", "input_schema": schema}]))),
    ]
}

fn request(tenant: u32, path: &str, mut fields: Value) -> String {
    fields["model"] = MODEL.into();
    fields["max_tokens"] = 1.into();
    let key = tenant_key(tenant);
    let body = fields.to_string();
    format!(
        "POST {path} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {key}\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    )
}

fn send(url: &str, request: &str) -> Result<u16> {
    let mut connection = Connection::open(address(url), Duration::from_secs(120))?;
    connection.send(request.as_bytes())?;
    connection.read_head()
}

fn peak(gateway: &GatewayProcess, work: impl Fn(&str) -> Result<u16>) -> Result<f64> {
    let process = gateway.child.process();
    // Taking the peak starts a new one.
    process.take_peak_bytes()?;
    let before = process.resident_bytes()?;
    work(&gateway.url)?;
    Ok(process.take_peak_bytes()?.saturating_sub(before) as f64 / MIB as f64)
}

/// Repeats `probe` for as long as `large` is under way.
fn longest_wait(gateway: &GatewayProcess, probe: &str, large: &str) -> Result<f64> {
    let is_done = AtomicBool::new(false);
    let mut longest = Duration::ZERO;
    let url = gateway.url.as_str();
    let mut connection = Connection::open(address(url), Duration::from_secs(120))?;
    thread::scope(|scope| {
        scope.spawn(|| {
            // The probe shares its CPU with the sender, and must not wait for that.
            let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), 19);
            let _ = send(url, large);
            is_done.store(true, Relaxed);
        });
        while !is_done.load(Relaxed) {
            let started = Instant::now();
            connection.send(probe.as_bytes())?;
            ensure!(connection.read_head()? == 200, "the other client was refused");
            while connection.read_piece()?.is_some() {}
            longest = longest.max(started.elapsed());
            thread::sleep(Duration::from_micros(500));
        }
        Ok(longest.as_secs_f64() * 1e3)
    })
}
