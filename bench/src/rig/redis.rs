//! A Redis server that keeps nothing on disk.

use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;

use anyhow::{Context, Result};
use host::child::Child;

use super::Rig;

pub struct Redis {
    pub port: u16,
    pub child: Child,
}

impl Redis {
    pub fn start(rig: &Rig, port: u16) -> Result<Self> {
        let mut server = Command::new("redis-server");
        server.args(["--bind", "127.0.0.1", "--save", "", "--port", &port.to_string()]);
        let mut child = Child::start("redis-server", &mut server, &rig.cpus.load).context("this needs Redis")?;
        child.wait_until(|| Ok(TcpStream::connect((Ipv4Addr::LOCALHOST, port))?))?;
        Ok(Self { port, child })
    }

    /// The bytes that it has read and written so far.
    pub fn traffic(&self) -> Result<[u64; 2]> {
        let mut connection = redis::Client::open(("127.0.0.1", self.port))?.get_connection()?;
        let stats: redis::InfoDict = redis::cmd("INFO").arg("stats").query(&mut connection)?;
        let count = |name| stats.get(name).with_context(|| format!("Redis does not tell its {name}"));
        Ok([count("total_net_input_bytes")?, count("total_net_output_bytes")?])
    }

    /// The gateway's `[quota]` table.
    pub fn table(&self) -> toml::Table {
        let url = format!("redis://127.0.0.1:{}", self.port);
        toml::toml! { quota = { redis = url } }
    }
}
