//! How soon after a client hangs up the gateway closes its connection to the replica, under load.
//!
//! The probes go to a pool of their own, whose one replica stands behind a tap that notes each close.
//! The tap's thread must wake on the load's busy CPU to do so, which makes the figure an upper bound.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use loadgen::workload::Arrivals;

use super::EXPEDITER;
use super::arena::{self, Arena, shared_prompts};
use super::contender::Proxy;
use super::finding::{Bound, Finding};
use crate::rig::{self, ANY_PORT, tenant_keys};

const MODEL: &str = "probe";
const BETWEEN_PROBES: Duration = Duration::from_millis(5);
const TIMEOUT: Duration = Duration::from_secs(10);

pub fn run(arena: &Arena) -> Result<Finding> {
    let rig = &arena.rig;
    let rate = arena.args.rate / 2.0;
    let replicas = arena.paced_replicas(Duration::ZERO, 0)?;
    // After its first token a stream is silent, so no failed write can tell the gateway that its client left.
    let silent = rig.replicas(1, &["--model", MODEL, "--fixed-pace", "1m", "--kv-tokens", "65536"])?;
    let (tap, closes) = start_tap(rig::address(&silent.urls[0]).to_owned())?;
    let mut config = rig.config(&replicas.urls, &tenant_keys(1));
    config["pools"].as_table_mut().context("no pools")?.insert(MODEL.to_owned(), rig.pool(MODEL, &[tap]).into());
    let gateway = Proxy::gateway(rig, EXPEDITER, &config)?;
    arena.warm_up(&gateway, shared_prompts(), rate)?;

    let rounds = arena.rounds(std::slice::from_ref(&gateway), |gateway| {
        let plan = arena.plan(gateway, shared_prompts(), Arrivals::Poisson(rate));
        let (_, mut delays) = arena::during(gateway, &plan, || {
            let end = Instant::now() + plan.duration;
            let mut delays = Vec::new();
            while delays.is_empty() || Instant::now() < end {
                thread::sleep(BETWEEN_PROBES);
                delays.push(probe(rig::address(&gateway.url), &closes)?);
            }
            Ok(delays)
        })?;
        delays.sort_unstable();
        Ok(delays)
    })?;
    let at = |percent: usize| move |delays: &Vec<Duration>| delays[delays.len() * percent / 100].as_secs_f64() * 1e3;
    let mut finding = Finding::new(format!("Hang-up to upstream close, at {rate} requests/s"), [EXPEDITER]);
    finding.figure("p50, ms", &rounds, at(50));
    let p99 = finding.figure("p99, ms", &rounds, at(99));
    finding.target("p99, ms", p99.of(EXPEDITER), Bound::Under(5.0));
    Ok(finding)
}

/// Starts a stream, and hangs up at its first event.
fn probe(gateway: &str, closes: &Receiver<Instant>) -> Result<Duration> {
    let body = format!(r#"{{"model":"{MODEL}","stream":true,"messages":[{{"role":"user","content":"Hello"}}]}}"#);
    let mut client = TcpStream::connect(gateway)?;
    client.set_read_timeout(Some(TIMEOUT))?;
    client.write_all(rig::chat_request(0, "", &body).as_bytes())?;
    let mut status = String::new();
    BufReader::new(&client).read_line(&mut status).context("a probe got no answer")?;
    ensure!(status.starts_with("HTTP/1.1 200"), "a probe got `{}`", status.trim());
    let hung_up = Instant::now();
    drop(client);
    let closed = closes.recv_timeout(TIMEOUT).context("the gateway kept a stream open after its client had left")?;
    closed.checked_duration_since(hung_up).context("the gateway closed a stream before its client had left")
}

/// Gives the tap's URL, and the times at which connections that carried a POST were closed.
fn start_tap(replica: String) -> Result<(String, Receiver<Instant>)> {
    let listener = TcpListener::bind(ANY_PORT)?;
    let (sender, closes) = mpsc::channel();
    let url = format!("http://{}", listener.local_addr()?);
    thread::spawn(move || {
        for gateway in listener.incoming().map_while(Result::ok) {
            let replica = replica.clone();
            let sender = sender.clone();
            thread::spawn(move || forward(gateway, TcpStream::connect(replica)?, &sender));
        }
    });
    Ok((url, closes))
}

fn forward(mut gateway: TcpStream, mut replica: TcpStream, closes: &Sender<Instant>) -> io::Result<()> {
    gateway.set_nodelay(true)?;
    replica.set_nodelay(true)?;
    let mut from = replica.try_clone()?;
    let mut to = gateway.try_clone()?;
    thread::spawn(move || io::copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Write)));
    let mut buffer = [0; 4_096];
    let mut is_probe = false;
    while let Ok(length @ 1..) = gateway.read(&mut buffer) {
        is_probe |= buffer[..length].starts_with(b"POST");
        replica.write_all(&buffer[..length])?;
    }
    if is_probe {
        let _ = closes.send(Instant::now());
    }
    replica.shutdown(Shutdown::Both)
}
