//! Tells systemd how the service is doing, as `sd_notify(3)` describes.
//!
//! The `sd-notify` crate cannot reach an abstract socket, which is what a container usually has.

use std::ffi::OsStr;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

/// Does nothing unless systemd is listening.
pub fn notify(state: &str) {
    let Some(name) = std::env::var_os("NOTIFY_SOCKET") else { return };
    if let Err(error) = send(&name, state) {
        tracing::warn!(%error, "cannot notify systemd");
    }
}

fn send(socket_name: &OsStr, state: &str) -> io::Result<()> {
    let address = match socket_name.as_bytes().strip_prefix(b"@") {
        Some(abstract_name) => SocketAddr::from_abstract_name(abstract_name)?,
        None => SocketAddr::from_pathname(socket_name)?,
    };
    UnixDatagram::unbound()?.send_to_addr(format!("{state}\n").as_bytes(), &address)?;
    Ok(())
}
