//! Gateways, their replicas and their Redis, and what can be done to them.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use host::process::Process;
use loadgen::engine::Sickness;
use rustix::process::Signal;
use serde_json::{Value, json};
use toml::{Table, toml};

use crate::rig::{self, ANY_PORT, Connection, GatewayProcess, Redis, Rig, SimProcess, tenant_keys};

pub const TENANTS: u32 = 4;
pub const REPLICAS: usize = 8;
const DOOMED_STREAMS: usize = 4;
/// Longer than a gateway waits for its successor, so that none is left running that we never heard of.
const ORDER_TIMEOUT: Duration = Duration::from_secs(310);

#[derive(Clone, Copy, Debug)]
pub enum Loss {
    /// And started again on its port.
    Killed,
    /// And thawed, sometimes before the gateway has given up on it and sometimes after.
    Frozen,
    /// And cured. It passes `/health` throughout.
    Sick(Sickness),
}

/// What else happens while a replica is lost.
#[derive(Clone, Copy, Debug)]
pub enum Trouble {
    /// Redis comes back empty.
    RedisGone,
    /// To a file in which one replica is missing, and the one that was missing is back.
    Reload,
    Upgrade,
    /// One more gateway joins, opens some streams and is killed.
    GatewayDies,
}

pub struct Cluster<'a> {
    rig: &'a Rig,
    resume: bool,
    /// So many of the first replicas.
    prefillers: usize,
    /// A process for each.
    replicas: Vec<SimProcess>,
    pub redis: Redis,
    /// The one that is reloaded, upgraded and weighed.
    pub gateway: GatewayProcess,
    pub neighbours: Vec<GatewayProcess>,
    /// The gateway's process. After an upgrade it is no child of ours.
    pub serving: Process,
    pub replaced: Vec<Process>,
}

impl<'a> Cluster<'a> {
    pub fn start(rig: &'a Rig, gateways: usize, resume: bool, prefillers: usize) -> Result<Self> {
        let replicas =
            (0..REPLICAS).map(|_| start_replica(rig, ANY_PORT, prefillers > 0)).collect::<Result<Vec<_>>>()?;
        let redis = Redis::start(rig, rig::free_port()?)?;
        let config = config(rig, &urls(&replicas), &urls(&replicas[..prefillers]), &redis, resume);
        let gateway = rig.gateway(&config)?;
        let neighbours = (1..gateways).map(|_| rig.gateway(&config)).collect::<Result<_>>()?;
        Ok(Self {
            rig,
            resume,
            prefillers,
            replicas,
            redis,
            serving: gateway.child.process(),
            gateway,
            neighbours,
            replaced: Vec::new(),
        })
    }

    /// Loses one replica, adds `trouble`, and mends both.
    pub fn suffer(&mut self, loss: Loss, trouble: Trouble, rng: &mut Rng) -> Result<()> {
        let longest = if matches!(loss, Loss::Sick(_)) { 2_500 } else { 6_000 };
        let victim = self.choose_victim(loss, rng)?;
        let outage = Duration::from_millis(rng.u64(500..longest));
        println!("  replica {victim} is {loss:?} for {outage:.1?}, with {trouble:?}");
        let process = self.replicas[victim].child.process();
        match loss {
            Loss::Killed => process.signal(Signal::KILL)?,
            Loss::Frozen => process.signal(Signal::STOP)?,
            Loss::Sick(sickness) => crate::rig::set_sickness(&self.replicas[victim].urls[0], Some(sickness))?,
        }
        match trouble {
            Trouble::RedisGone => self.redis.child.process().signal(Signal::KILL)?,
            Trouble::Reload => self.reload(rng.usize(..REPLICAS))?,
            Trouble::Upgrade => self.upgrade()?,
            Trouble::GatewayDies => self.lose_a_gateway()?,
        }
        thread::sleep(outage);
        if matches!(trouble, Trouble::RedisGone) {
            self.redis = Redis::start(self.rig, self.redis.port)?;
        }
        match loss {
            Loss::Killed => {
                self.replicas[victim] =
                    start_replica(self.rig, rig::address(&self.replicas[victim].urls[0]), self.prefillers > 0)?
            }
            Loss::Frozen => process.signal(Signal::CONT)?,
            Loss::Sick(_) => crate::rig::set_sickness(&self.replicas[victim].urls[0], None)?,
        }
        Ok(())
    }

    pub fn gateways(&self) -> impl Iterator<Item = &GatewayProcess> {
        [&self.gateway].into_iter().chain(&self.neighbours)
    }

    pub fn replica_urls(&self) -> Vec<String> {
        urls(&self.replicas)
    }

    fn choose_victim(&self, loss: Loss, rng: &mut Rng) -> Result<usize> {
        match loss {
            _ if self.prefillers == 0 => self.busiest_replica(),
            // A second leg is soon past its first token, so chance alone may never fail one before that.
            Loss::Sick(Sickness::Errors | Sickness::Nonsense | Sickness::Silent) => {
                Ok(rng.usize(self.prefillers..REPLICAS))
            }
            // A prefill replica has no stream to break.
            Loss::Sick(Sickness::Breaks | Sickness::Aborts | Sickness::Stalls) => self.busiest_replica(),
            _ if rng.bool() => Ok(rng.usize(..self.prefillers)),
            _ => self.busiest_replica(),
        }
    }

    /// Of those that answer, the one whose loss hurts most.
    fn busiest_replica(&self) -> Result<usize> {
        let status = self.gateway.status()?;
        let answering = replica_rows(&status).filter(|row| row["role"] != "prefill");
        let busiest = answering.max_by_key(|row| row["ledger"]["kv_tokens"].as_u64());
        let name = busiest.and_then(|row| row["name"].as_str()).context("the gateway lists no replica")?;
        let position = self.replica_urls().iter().position(|url| rig::address(url) == rig::address(name));
        position.with_context(|| format!("the gateway lists {name}, which is none of its replicas"))
    }

    fn reload(&self, missing: usize) -> Result<()> {
        let mut urls = self.replica_urls();
        urls.remove(missing);
        let prefillers = &self.replica_urls()[..self.prefillers];
        self.gateway.write_config(&config(self.rig, &urls, prefillers, &self.redis, self.resume))?;
        self.instruct("/reload")?;
        Ok(())
    }

    /// It serves no tenant, so what it never records or settles is nobody's loss.
    fn lose_a_gateway(&self) -> Result<()> {
        let urls = self.replica_urls();
        let mut config = config(self.rig, &urls, &urls[..self.prefillers], &self.redis, self.resume);
        config.remove("tenants");
        let mut doomed = self.rig.gateway(&config)?;
        let messages = json!([{"role": "user", "content": "Hello"}]);
        let body = json!({"model": rig::MODEL, "messages": messages, "max_tokens": 4_000, "stream": true});
        let mut clients = Vec::new();
        for _ in 0..DOOMED_STREAMS {
            let mut client = Connection::open(rig::address(&doomed.url), ORDER_TIMEOUT)?;
            client.send(rig::chat_request(0, "", &body.to_string()).as_bytes())?;
            clients.push(client);
        }
        doomed.child.wait_until(|| {
            let heard = self.gateway.status()?["other_gateways"].as_array().map_or(0, Vec::len);
            ensure!(heard > self.neighbours.len(), "the gateway that has joined is not heard from");
            Ok(())
        })?;
        doomed.child.process().signal(Signal::KILL)
    }

    fn upgrade(&mut self) -> Result<()> {
        let report = self.instruct("/upgrade")?;
        let successor = report.split(' ').find_map(|word| word.parse().ok());
        let successor = Process(successor.with_context(|| format!("{report} names no process"))?);
        self.replaced.push(self.serving);
        self.serving = successor;
        Ok(())
    }

    fn instruct(&self, path: &str) -> Result<String> {
        let mut admin = Connection::open(rig::address(&self.gateway.admin_url), ORDER_TIMEOUT)?;
        admin.send(format!("POST {path} HTTP/1.1\r\nhost: localhost\r\nx-expediter-order: 1\r\n\r\n").as_bytes())?;
        let status = admin.read_head().with_context(|| format!("{path} got no answer"))?;
        let reply = String::from_utf8(admin.read_piece()?.unwrap_or_default())?;
        ensure!(status == 200, self.gateway.child.failure(&format!("refused {path}: {reply}")));
        Ok(reply)
    }
}

impl Drop for Cluster<'_> {
    fn drop(&mut self) {
        for process in self.replaced.iter().chain([&self.serving]).filter(|process| process.is_running()) {
            let _ = process.signal(Signal::KILL);
        }
    }
}

pub fn replica_rows(status: &Value) -> impl Iterator<Item = &Value> {
    status["pools"]["main"]["replicas"].as_array().into_iter().flatten()
}

/// With a TTFT, there is time for a fault to hit each leg of a split.
fn start_replica(rig: &Rig, address: &str, has_ttft: bool) -> Result<SimProcess> {
    let flags = if has_ttft { &["--ttft", "300ms", "--kv-tokens", "1048576"][..] } else { &["--kv-tokens", "65536"] };
    rig.replicas(1, &[&["--listen", address, "--fixed-pace", "2ms"], flags].concat())
}

fn urls(replicas: &[SimProcess]) -> Vec<String> {
    replicas.iter().map(|replica| replica.urls[0].clone()).collect()
}

fn config(rig: &Rig, urls: &[String], prefillers: &[String], redis: &Redis, resume: bool) -> Table {
    let mut config = rig.config(urls, &tenant_keys(TENANTS));
    let mut pool = rig.pool(rig::MODEL, urls);
    pool.insert("resume".to_owned(), resume.into());
    let with_role = |url: &String| {
        let role = if prefillers.contains(url) { "prefill" } else { "decode" };
        let url = url.as_str();
        toml! {
            url = url
            role = role
        }
    };
    pool.insert("replicas".to_owned(), Vec::from_iter(urls.iter().map(with_role)).into());
    config.extend(redis.table());
    // Small sockets let a stall reach the replica. A frozen one is given up in 4 s. A cured one never
    // finishes what it had dropped, which only the silence timeout ends. A busy host is not among the faults.
    config.extend(toml! {
        pools = { main = pool }
        shards = { socket_send_buffer = "8KiB", max_backlog = "60s" }
        limits = { silence_timeout = "8s" }
        poller = { interval = "250ms", timeout = "1s" }
    });
    config
}
