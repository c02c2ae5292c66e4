//! What the gateway needs of the host.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::path::Path;

use anyhow::Result;
use host::cpus;
use rustix::fs::{Access, access};
use rustix::process::{Resource, getrlimit};
use shard::settings::{Driver, ShardSettings};

use super::Findings;
use crate::config::Config;

/// Two for each of 30,000 streams.
const AMPLE_DESCRIPTORS: u64 = 65_536;
/// Linux's default range has 28,232.
const AMPLE_PORTS: u64 = 20_000;
const AMPLE_BACKLOG: u64 = 4096;
/// A submission entry, two completion entries and an index.
const RING_ENTRY_BYTES: u64 = 100;

pub fn check(config: &Config) -> Result<Findings> {
    let mut findings = Findings::default();
    let allowed = cpus::allowed();
    let shards = config.shards.settings(&allowed)?;
    let shard_cpus: Vec<_> = shards.iter().map(|shard| shard.cpu).collect();
    match config.check_cpus(&allowed) {
        Ok(()) => findings.fine(format_args!("shards on CPUs {}", cpus::format(&shard_cpus))),
        Err(error) => findings.problem(error, "change `cpus`, or the process's affinity or cpuset"),
    }
    io_uring(&mut findings, &shards);
    limits(&mut findings);
    port(&mut findings, config.server.listen.0);
    port(&mut findings, config.server.admin.0);
    if let Some(path) = &config.usage.path {
        journal(&mut findings, path);
    }
    Ok(findings)
}

fn port(findings: &mut Findings, address: SocketAddr) {
    match TcpListener::bind(address) {
        Ok(_) => findings.fine(format_args!("{address} is free")),
        Err(error) if error.kind() == ErrorKind::AddrInUse => findings
            .warning(format_args!("{address} is in use"), "nothing, if by this gateway; otherwise choose another port"),
        Err(error) => findings.problem(
            format_args!("cannot listen on {address}: {error}"),
            "use an address of this host; a port below 1024 needs CAP_NET_BIND_SERVICE or socket activation",
        ),
    }
}

fn journal(findings: &mut Findings, path: &Path) {
    let nearest = path.ancestors().find(|folder| folder.exists()).unwrap_or(Path::new("/"));
    if nearest.is_dir() && access(nearest, Access::WRITE_OK).is_ok() {
        findings.fine(format_args!("the journal can be written at {}", path.display()));
    } else {
        let fix = "change its owner, or `path` in [usage]";
        findings.problem(format_args!("{} is not a writable folder", nearest.display()), fix);
    }
}

fn io_uring(findings: &mut Findings, shards: &[ShardSettings]) {
    let rings = || shards.iter().filter(|shard| shard.driver == Driver::IoUring).map(|shard| shard.ring_entries);
    let Some(largest) = rings().max() else {
        findings.fine("every shard is set to epoll");
        return;
    };
    match shard::try_io_uring(largest) {
        Ok(()) => findings.fine("io_uring works"),
        Err(error) => findings.warning(
            format_args!("io_uring is not available, so shards will run on epoll: {error}"),
            "use Linux 5.6 or later, set the sysctl kernel.io_uring_disabled to 0, and allow io_uring_* in any seccomp filter",
        ),
    }
    let needed: u64 = rings().map(|entries| u64::from(entries.next_power_of_two()) * RING_ENTRY_BYTES).sum();
    match getrlimit(Resource::Memlock).current {
        Some(limit) if limit < needed => findings.warning(
            format_args!(
                "the rings need {needed} bytes, which some kernels count against the memory-lock limit of {limit}"
            ),
            "set LimitMEMLOCK=64M in the unit, or lower ring_entries",
        ),
        _ => findings.fine("the memory-lock limit has room for the rings"),
    }
}

fn limits(findings: &mut Findings) {
    let mut at_least = |what: &str, value: Option<u64>, ample: u64, fix: &str| match value {
        Some(value) if value < ample => findings.warning(format_args!("{what}: {value}, where {ample} is ample"), fix),
        Some(value) => findings.fine(format_args!("{what}: {value}")),
        None => {}
    };
    let descriptors = getrlimit(Resource::Nofile).maximum;
    at_least(
        "descriptors, at two a stream",
        descriptors,
        AMPLE_DESCRIPTORS,
        "set LimitNOFILE=1048576 in the unit, or raise `ulimit -Hn`",
    );
    let ports = sysctl("net/ipv4/ip_local_port_range").and_then(|range| range.get(1)?.checked_sub(*range.first()?));
    at_least(
        "ports for the streams to each replica",
        ports,
        AMPLE_PORTS,
        "widen the sysctl net.ipv4.ip_local_port_range",
    );
    let backlog = sysctl("net/core/somaxconn").and_then(|values| values.first().copied());
    at_least("connections that may wait to be accepted", backlog, AMPLE_BACKLOG, "raise the sysctl net.core.somaxconn");
}

fn sysctl(name: &str) -> Option<Vec<u64>> {
    let text = std::fs::read_to_string(Path::new("/proc/sys").join(name)).ok()?;
    text.split_whitespace().map(|word| word.parse().ok()).collect()
}
