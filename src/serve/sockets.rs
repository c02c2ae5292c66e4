//! The two listening sockets: bound here, or inherited from systemd or from the process before an upgrade.

use std::net::{SocketAddr, TcpListener};

use anyhow::{Context, Result, ensure};
use listenfd::ListenFd;
use socket2::{Domain, Socket, Type};

use crate::config::ServerConfig;

pub struct Sockets {
    pub clients: TcpListener,
    pub admin: TcpListener,
}

impl Sockets {
    /// The first inherited socket is for clients, and the second, if there is one, for the admin port.
    pub fn open(config: &ServerConfig, inherited: &mut ListenFd) -> Result<Self> {
        let clients = take_or_bind(inherited, 0, config.listen.0)?;
        let admin = take_or_bind(inherited, 1, config.admin.0)?;
        Ok(Self { clients, admin })
    }
}

fn take_or_bind(inherited: &mut ListenFd, index: usize, address: SocketAddr) -> Result<TcpListener> {
    let Some(listener) = inherited.take_tcp_listener(index).context("an inherited socket is unusable")? else {
        return bind(address).with_context(|| format!("cannot listen on {address}"));
    };
    let actual = listener.local_addr()?;
    let is_safe = actual.ip().is_loopback() || !address.ip().is_loopback();
    ensure!(is_safe, "an inherited socket listens on {actual}, but the configuration says {address}; make them agree");
    Ok(listener)
}

fn bind(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    // The kernel lowers this to net.core.somaxconn.
    socket.listen(65_535)?;
    Ok(socket.into())
}
