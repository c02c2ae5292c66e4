//! What must hold of a gateway at rest: it has let go of all that requests took, and has recovered.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{fmt, fs, thread};

use anyhow::{Context, Result};
use host::process::Process;
use redis::Commands;

use super::cluster::{Cluster, REPLICAS, replica_rows};
use crate::rig::{self, GatewayProcess};

/// Longer than the gateway keeps an idle connection to a replica.
const REST: Duration = Duration::from_secs(6);
/// Longer than a lease in Redis, and than the longest ejection.
const SETTLING_TIMEOUT: Duration = Duration::from_secs(50);
const FIRST_COUNTS: usize = 3;
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// One for each of its probes. How many it keeps depends on which of them have overlapped lately.
const POLLER_CONNECTIONS: usize = 3;
/// They are counted apart, since on a busy host one may have timed out when the first count is taken.
const REDIS_CONNECTIONS: usize = 4;

#[derive(Clone, Copy)]
pub struct Footprint {
    process: Process,
    replica_connections: usize,
    redis_connections: usize,
    other_descriptors: usize,
    resident_bytes: u64,
    /// Only a debug build counts them.
    allocated_bytes: Option<u64>,
}

impl Footprint {
    pub fn at_rest(cluster: &Cluster) -> Result<Self> {
        thread::sleep(REST);
        let mut footprint = Self::now(cluster)?;
        // Counts race with connections that open and close.
        for _ in 0..FIRST_COUNTS {
            thread::sleep(Duration::from_secs(1));
            footprint.other_descriptors = footprint.other_descriptors.max(Self::now(cluster)?.other_descriptors);
        }
        println!("  at first: {footprint}");
        Ok(footprint)
    }

    fn now(cluster: &Cluster) -> Result<Self> {
        let process = cluster.serving;
        // The poller may open or close a connection between the two counts, but not at every try.
        let mut counts = Vec::new();
        for _ in 0..3 {
            let to_replicas = connections(process, &cluster.replica_urls())?;
            let to_redis = connections(process, &[format!("http://127.0.0.1:{}", cluster.redis.port)])?;
            counts.push((process.descriptors()?.saturating_sub(to_replicas + to_redis), to_replicas, to_redis));
        }
        counts.sort_unstable();
        let (other_descriptors, replica_connections, redis_connections) = counts[1];
        Ok(Self {
            process,
            replica_connections,
            redis_connections,
            other_descriptors,
            resident_bytes: process.resident_bytes()?,
            allocated_bytes: cluster.gateway.status()?["allocated_bytes"].as_u64(),
        })
    }

    fn has_outgrown(self, first: Self, allowed_bytes: u64) -> bool {
        let has_more_connections =
            self.replica_connections > POLLER_CONNECTIONS * REPLICAS || self.redis_connections > REDIS_CONNECTIONS;
        // Two sound starts can differ by one. Each trouble but a gateway's death comes twice or more, and so would its leak.
        let has_more_descriptors = self.other_descriptors > first.other_descriptors + 1;
        // A successor's memory tells nothing: two starts differ by more than the allowance.
        let has_more_memory = self.process == first.process && self.memory() > first.memory() + allowed_bytes;
        has_more_connections || has_more_descriptors || has_more_memory
    }

    /// Resident bytes are the second best, since they include what the allocator keeps for reuse.
    fn memory(self) -> u64 {
        self.allocated_bytes.unwrap_or(self.resident_bytes)
    }
}

impl fmt::Display for Footprint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { replica_connections, redis_connections, other_descriptors, .. } = self;
        write!(f, "{replica_connections} connections to replicas, {redis_connections} to Redis, ")?;
        write!(f, "{other_descriptors} other descriptors, ")?;
        write!(f, "{:.1} MB resident", self.resident_bytes as f64 / 1e6)?;
        if let Some(bytes) = self.allocated_bytes {
            write!(f, ", {:.2} MB allocated", bytes as f64 / 1e6)?;
        }
        Ok(())
    }
}

/// Those that are established from the process to any of `urls`.
fn connections(process: Process, urls: &[String]) -> Result<usize> {
    const ESTABLISHED: &str = "01";
    let ports = urls.iter().map(|url| Ok(format!(":{:04X}", rig::address(url).parse::<SocketAddr>()?.port())));
    let ports = ports.collect::<Result<Vec<_>>>()?;
    let sockets = process.sockets()?;
    let is_one = |line: &&str| {
        let [_, _, remote, state, _, _, _, _, _, inode, ..] = Vec::from_iter(line.split_whitespace())[..] else {
            return false;
        };
        let is_to_replica = ports.iter().any(|port| remote.ends_with(port));
        is_to_replica && state == ESTABLISHED && sockets.iter().any(|socket| socket == inode)
    };
    Ok(fs::read_to_string("/proc/net/tcp")?.lines().filter(is_one).count())
}

/// Waits for the gateway to let go of everything, and returns what it never does.
pub fn leftovers(cluster: &Cluster, at_first: Footprint, max_growth_mb: u32) -> Result<Vec<String>> {
    let started = Instant::now();
    loop {
        let footprint = Footprint::now(cluster)?;
        let mut held = still_held(cluster)?;
        for gateway in cluster.gateways() {
            held.extend(held_by(gateway, cluster.neighbours.len())?);
        }
        let has_grown = footprint.has_outgrown(at_first, u64::from(max_growth_mb) * 1_000_000);
        if has_grown {
            held.push(format!("the gateway began with {at_first}, and ends with {footprint}"));
        }
        if held.is_empty() || started.elapsed() > SETTLING_TIMEOUT {
            println!("  at rest: {footprint}");
            return Ok(held);
        }
        thread::sleep(POLL_INTERVAL);
    }
}

fn still_held(cluster: &Cluster) -> Result<Vec<String>> {
    let mut held = slots_in_redis(cluster.redis.port)?;
    for row in replica_rows(&cluster.gateway.status()?) {
        if row["role"] == "prefill" && has_leases(row["name"].as_str().unwrap_or_default()) {
            held.push(format!("{} still holds a lease", row["name"]));
        }
    }
    let lingering = cluster.replaced.iter().filter(|process| process.is_running());
    held.extend(lingering.map(|process| format!("process {} was replaced, and has not ended", process.0)));
    Ok(held)
}

/// A figure that is missing from the status is not zero, and so is reported.
fn held_by(gateway: &GatewayProcess, other_gateways: usize) -> Result<Vec<String>> {
    let status = gateway.status()?;
    let mut figures = vec![
        ("bytes buffered".to_owned(), &status["buffered_bytes"]),
        ("requests queued".to_owned(), &status["pools"]["main"]["waiting"]),
        ("records unwritten".to_owned(), &status["journal"]["waiting"]),
    ];
    for row in replica_rows(&status) {
        for part in ["ledger", "other_gateways"] {
            for (name, figure) in row[part].as_object().context("a replica has no ledger")? {
                figures.push((format!("{name} in `{part}` of {}", row["name"]), figure));
            }
        }
    }
    let tenants = status["tenants"].as_object().context("the status has no tenants")?;
    figures.extend(tenants.iter().map(|(name, tenant)| (format!("slots of {name}"), &tenant["in_flight"])));
    let mut held = Vec::new();
    for (name, figure) in figures {
        if *figure != 0 {
            held.push(format!("at rest there are {figure} {name}"));
        }
    }

    let heard = status["other_gateways"].as_array().map_or(0, Vec::len);
    if heard != other_gateways {
        held.push(format!("a gateway hears from {heard} others, and not from {other_gateways}"));
    }
    let is_back = status["redis"]["is_degraded"] == false;
    if !is_back {
        held.push("the gateway has not gone back to Redis".to_owned());
    }
    let down = replica_rows(&status).filter(|row| row["healthy"] != true);
    held.extend(down.map(|row| format!("{} has not been readmitted: {}", row["name"], row["problems"])));
    Ok(held)
}

fn has_leases(replica: &str) -> bool {
    let page = || {
        let mut connection = rig::Connection::open(rig::address(replica), SETTLING_TIMEOUT)?;
        connection.send(b"GET /metrics HTTP/1.1\r\nhost: localhost\r\n\r\n")?;
        connection.read_head()?;
        anyhow::Ok(String::from_utf8(connection.read_piece()?.unwrap_or_default())?)
    };
    !page().is_ok_and(|page| page.lines().any(|line| line.starts_with("sim:leases{") && line.ends_with(" 0.0")))
}

/// `docs/redis.md` gives the layout.
fn slots_in_redis(port: u16) -> Result<Vec<String>> {
    let mut redis = redis::Client::open(("127.0.0.1", port))?.get_connection_with_timeout(SETTLING_TIMEOUT)?;
    redis.set_read_timeout(Some(SETTLING_TIMEOUT))?;
    let keys: Vec<String> = redis.keys("*:tenant:*")?;
    if keys.is_empty() {
        return Ok(vec!["Redis knows no tenant".to_owned()]);
    }
    let mut held = Vec::new();
    for key in keys {
        let fields: BTreeMap<String, String> = redis.hgetall(&key)?;
        let reports = fields.iter().filter(|(field, _)| field.starts_with("gateway:"));
        let holding = reports.filter(|(_, report)| report.split(' ').nth(2) != Some("0"));
        held.extend(holding.map(|(field, report)| format!("Redis has slots for {field} in {key}: {report}")));
    }
    Ok(held)
}
