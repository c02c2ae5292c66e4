//! What the largest batch costs a gateway in memory, and its shard in stalls, from upload to results.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::net::TcpStream;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use expediter::cli::rig::forbid_shedding;
use serde_json::{Value, json};

use crate::rig::{self, Connection, GatewayProcess, MODEL, tenant_key, tenant_keys};

const CHAT: &str = "/v1/chat/completions";
const SYSTEM_PROMPTS: usize = 50;
const QUESTION_BYTES: usize = 400;
const SYSTEM_BYTES: usize = 3400;
const TIMEOUT: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(250);
const PROBE_INTERVAL: Duration = Duration::from_millis(2);
const STALL: Duration = Duration::from_millis(10);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    rig: rig::Args,
    /// Each has 4,000 bytes
    #[arg(long, default_value_t = 50_000)]
    lines: usize,
    /// The time between an answer's two tokens. It must be long for the lines in flight to reach their limit
    #[arg(long, value_name = "DURATION", default_value = "4s")]
    pace: String,
}

pub fn run(args: &Args) -> Result<()> {
    let rig = args.rig.rig()?;
    let form = write_form(args.lines)?;
    let replicas = rig.replicas(16, &["--fixed-pace", &args.pace])?;
    let mut config = rig.config(&replicas.urls, &tenant_keys(1));
    config.extend(toml::toml! { batches = { path = "batches" } });
    forbid_shedding(&mut config);
    let gateway = rig.gateway(&config)?;
    // The shard makes its caches once.
    call(&gateway, "POST", CHAT, &request(0).to_string())?;
    let before = gateway.child.process().resident_bytes()?;

    println!("| Step | Seconds | Peak memory added, MB | Probes | Waits over 10 ms | Longest wait, ms |");
    println!("|---|---|---|---|---|---|");
    let step = Step { gateway: &gateway, before };
    step.measure("Idle", || {
        thread::sleep(Duration::from_secs(3));
        Ok(())
    })?;
    let file = step.measure("Upload", || upload(&gateway, form))?;
    let order = json!({"input_file_id": file["id"], "endpoint": CHAT, "completion_window": "24h"});
    let created = call(&gateway, "POST", "/v1/batches", &order.to_string())?;
    let path = format!("/v1/batches/{}", created["id"].as_str().context("the batch has no id")?);
    step.measure("Check", || await_status(&gateway, &path, "in_progress"))?;
    let (batch, most_in_flight) = step.measure("Run", || await_status(&gateway, &path, "completed"))?;
    let output = batch["output_file_id"].as_str().context("the batch has no output")?;
    let download = || Ok(open(&gateway, "GET", &format!("/v1/files/{output}/content"), "")?.lines().count());
    let results = step.measure("Download", download)?;
    ensure!(results == args.lines, "there are {results} results: {batch}");

    let status = gateway.status()?;
    println!("\n{} lines of {} bytes in all, with up to {most_in_flight} in flight.", args.lines, file["bytes"]);
    println!("Remembered conversations took {} bytes.", status["remembered_bytes"]);
    println!("The shard used {} s of CPU.", status["shards"][0]["cpu_seconds"]);
    rig::check_all_work_was_done(&gateway)
}

struct Step<'a> {
    gateway: &'a GatewayProcess,
    /// The resident bytes before the first step.
    before: u64,
}

impl Step<'_> {
    /// Meanwhile a client keeps asking for what the shard answers by itself, and so feels each of its stalls.
    fn measure<T>(&self, name: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let process = self.gateway.child.process();
        process.take_peak_bytes()?;
        let started = Instant::now();
        let connection = Connection::open(rig::address(&self.gateway.url), TIMEOUT)?;
        let (working, finished) = mpsc::channel();
        let probing = thread::spawn(move || probe(connection, &finished));
        let output = work()?;
        drop(working);
        let waits = probing.join().expect("probing does not panic")?;
        let seconds = started.elapsed().as_secs_f64();
        let added = process.take_peak_bytes()?.saturating_sub(self.before) as f64 / 1e6;
        let stalls = waits.iter().filter(|wait| **wait > STALL).count();
        let longest = waits.iter().max().map_or(0.0, Duration::as_secs_f64) * 1e3;
        println!("| {name} | {seconds:.1} | {added:.0} | {} | {stalls} | {longest:.1} |", waits.len());
        Ok(output)
    }
}

fn probe(mut connection: Connection, finished: &Receiver<()>) -> Result<Vec<Duration>> {
    let mut waits = Vec::new();
    while finished.recv_timeout(PROBE_INTERVAL) == Err(RecvTimeoutError::Timeout) {
        let asked = Instant::now();
        connection.send(b"GET /readyz HTTP/1.1\r\nhost: localhost\r\n\r\n")?;
        connection.read_head()?;
        connection.read_piece()?;
        waits.push(asked.elapsed());
    }
    Ok(waits)
}

fn request(index: usize) -> Value {
    let text = |topic: String, bytes: usize| {
        let mut text = format!("{topic}: the river rises in the hills, and runs to the sea. ").repeat(bytes / 40);
        text.truncate(bytes);
        text
    };
    let system = text(format!("Task {}", index % SYSTEM_PROMPTS), SYSTEM_BYTES);
    let question = text(format!("Question {index}"), QUESTION_BYTES);
    let messages = json!([{"role": "system", "content": system}, {"role": "user", "content": question}]);
    json!({"model": MODEL, "messages": messages, "max_tokens": 2})
}

fn write_form(lines: usize) -> Result<File> {
    let mut form = tempfile::tempfile()?;
    let mut writer = io::BufWriter::new(&form);
    write!(writer, "--cut\r\ncontent-disposition: form-data; name=\"purpose\"\r\n\r\nbatch\r\n")?;
    write!(writer, "--cut\r\ncontent-disposition: form-data; name=\"file\"; filename=\"input.jsonl\"\r\n\r\n")?;
    for index in 0..lines {
        let line = json!({"custom_id": format!("{index:08}"), "method": "POST", "url": CHAT, "body": request(index)});
        writeln!(writer, "{:3999}", line.to_string())?;
    }
    write!(writer, "\r\n--cut--\r\n")?;
    writer.flush()?;
    drop(writer);
    form.rewind()?;
    Ok(form)
}

fn upload(gateway: &GatewayProcess, form: File) -> Result<Value> {
    let length = form.metadata()?.len();
    let reply = exchange(gateway, "POST /v1/files", "multipart/form-data; boundary=cut", length, form)?;
    Ok(serde_json::from_reader(reply)?)
}

/// Gives the batch, and the most lines that were seen in flight.
fn await_status(gateway: &GatewayProcess, path: &str, wanted: &str) -> Result<(Value, u64)> {
    let mut most_in_flight = 0;
    loop {
        let batch = call(gateway, "GET", path, "")?;
        match batch["status"].as_str() {
            Some(status) if status == wanted || status == "completed" => return Ok((batch, most_in_flight)),
            Some("validating" | "in_progress" | "finalizing") => thread::sleep(POLL_INTERVAL),
            _ => bail!("the batch has gone wrong: {batch}"),
        }
        let in_flight = gateway.status()?["batches"]["running"][0]["in_flight"].as_u64();
        most_in_flight = most_in_flight.max(in_flight.unwrap_or(0));
    }
}

fn call(gateway: &GatewayProcess, method: &str, path: &str, body: &str) -> Result<Value> {
    Ok(serde_json::from_reader(open(gateway, method, path, body)?)?)
}

fn open(gateway: &GatewayProcess, method: &str, path: &str, body: &str) -> Result<BufReader<TcpStream>> {
    exchange(gateway, &format!("{method} {path}"), "application/json", body.len() as u64, body.as_bytes())
}

/// Gives the body of a reply that succeeded, which ends with its connection.
fn exchange(
    gateway: &GatewayProcess,
    target: &str,
    content_type: &str,
    length: u64,
    mut body: impl Read,
) -> Result<BufReader<TcpStream>> {
    let mut stream = TcpStream::connect(rig::address(&gateway.url))?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    let key = tenant_key(0);
    let head = format!(
        "{target} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {key}\r\nconnection: close\r\n\
         content-type: {content_type}\r\ncontent-length: {length}\r\n\r\n"
    );
    stream.write_all(head.as_bytes())?;
    io::copy(&mut body, &mut stream)?;

    let mut reply = BufReader::new(stream);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        ensure!(reply.read_line(&mut head)? > 0, "{target} got no reply");
    }
    ensure!(head.starts_with("HTTP/1.1 200"), "{target} failed: {}", io::read_to_string(reply)?);
    Ok(reply)
}
