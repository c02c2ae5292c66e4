//! What this host would need for the reference load, extrapolated from the two phases.

use std::fmt;

use serde::Serialize;

const REQUESTS_PER_SECOND: f64 = 5000.0;
const OUTPUT_TOKENS: f64 = 300.0;
/// At the slowest pace that the reference tier allows, streams stay open longest.
const SECONDS_PER_TOKEN: f64 = 0.05;
/// The bound that the benchmarks hold a plain-TCP stream to. Kernel sockets come on top.
const STREAM_BYTES: f64 = 16e3;
const REPLICAS: f64 = 64.0;

#[derive(Debug, PartialEq, Serialize)]
pub struct HostSizing {
    busy_cores: f64,
    streams: f64,
    memory_gb: f64,
    descriptors: f64,
    ports_per_replica: f64,
}

impl HostSizing {
    pub fn new(cpu_us_per_request: f64, cpu_us_per_token: f64) -> Self {
        let streams = (REQUESTS_PER_SECOND * OUTPUT_TOKENS * SECONDS_PER_TOKEN).round();
        Self {
            busy_cores: REQUESTS_PER_SECOND * (cpu_us_per_request + OUTPUT_TOKENS * cpu_us_per_token) / 1e6,
            streams,
            memory_gb: streams * STREAM_BYTES / 1e9,
            descriptors: 2.0 * streams,
            ports_per_replica: (streams / REPLICAS).ceil(),
        }
    }
}

impl fmt::Display for HostSizing {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { busy_cores, streams, memory_gb, descriptors, ports_per_replica } = self;
        writeln!(
            f,
            "Extrapolated, not measured: {REQUESTS_PER_SECOND} requests a second of {OUTPUT_TOKENS} tokens would keep \
             {busy_cores:.0} such cores busy.\nAt 50 ms a token that is {streams} streams: up to {memory_gb:.1} GB, \
             {descriptors} descriptors, and {ports_per_replica} ports\ntoward each of {REPLICAS} replicas."
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_decide_the_cores() {
        let expected = HostSizing {
            busy_cores: 15.5,
            streams: 75e3,
            memory_gb: 1.2,
            descriptors: 150e3,
            ports_per_replica: 1172.0,
        };
        assert_eq!(HostSizing::new(100.0, 10.0), expected);
    }
}
