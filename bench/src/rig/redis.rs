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

    /// The gateway's `[quota]` table.
    pub fn table(&self) -> toml::Table {
        let url = format!("redis://127.0.0.1:{}", self.port);
        toml::toml! { quota = { redis = url } }
    }
}
