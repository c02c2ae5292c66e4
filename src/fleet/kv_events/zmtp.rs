//! The connecting side of ZeroMQ's wire protocol, ZMTP 3.0 (RFC 23), with no security mechanism.
//!
//! Written by hand because the zeromq crate allocates whatever length a peer announces, and hides a
//! lost connection, which is our first sign that events have been missed.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

/// Some 200,000 token ids, where an engine step stores a few thousand.
const MAX_MESSAGE_BYTES: usize = 1 << 20;
const MAX_FRAMES: usize = 8;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

const MORE: u8 = 1;
const LONG: u8 = 2;
const COMMAND: u8 = 4;

pub struct ZmtpSocket(BufReader<TcpStream>);

impl ZmtpSocket {
    /// A SUB socket that takes every topic.
    pub async fn subscribe(address: SocketAddr) -> Result<Self> {
        let mut socket = Self::connect(address, "SUB").await?;
        // A subscription is a 1, and then the start of the topics that it takes.
        socket.0.write_all(&frame(0, &[1])).await?;
        Ok(socket)
    }

    /// A DEALER socket that has sent `request` after an empty frame, as a ROUTER expects.
    pub async fn request(address: SocketAddr, request: [u8; 8]) -> Result<Self> {
        let mut socket = Self::connect(address, "DEALER").await?;
        socket.0.write_all(&[frame(MORE, &[]), frame(0, &request)].concat()).await?;
        Ok(socket)
    }

    /// The frames of the next message. After an error the socket is of no more use.
    pub async fn receive(&mut self) -> Result<Vec<Vec<u8>>> {
        let mut frames = Vec::new();
        let mut room = MAX_MESSAGE_BYTES;
        for _ in 0..MAX_FRAMES {
            let (flags, body) = self.read_frame(room).await?;
            ensure!(flags & COMMAND == 0, "the peer sent a command after the handshake");
            room -= body.len();
            frames.push(body);
            if flags & MORE == 0 {
                return Ok(frames);
            }
        }
        bail!("a message has more than {MAX_FRAMES} frames")
    }

    async fn connect(address: SocketAddr, kind: &str) -> Result<Self> {
        let connect = async {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            Self(BufReader::new(stream)).shake_hands(kind).await
        };
        let socket = tokio::time::timeout(HANDSHAKE_TIMEOUT, connect).await;
        socket.context("no ZeroMQ handshake").flatten().with_context(|| format!("cannot connect to {address}"))
    }

    async fn shake_hands(mut self, kind: &str) -> Result<Self> {
        // The signature, version 3.0, and the mechanism.
        let mut greeting = [0; 64];
        greeting[..16].copy_from_slice(b"\xff\0\0\0\0\0\0\0\0\x7f\x03\0NULL");
        self.0.write_all(&greeting).await?;
        self.0.read_exact(&mut greeting).await.context("the peer sent no ZeroMQ greeting")?;
        ensure!(greeting[0] == 0xff && greeting[10] >= 3, "the peer does not speak ZMTP 3");
        ensure!(greeting[12..].starts_with(b"NULL\0"), "the peer asks for ZeroMQ authentication");

        let ready = [b"\x05READY\x0bSocket-Type\0\0\0".as_slice(), &[kind.len() as u8], kind.as_bytes()].concat();
        self.0.write_all(&frame(COMMAND, &ready)).await?;
        let (flags, body) = self.read_frame(MAX_MESSAGE_BYTES).await?;
        ensure!(flags & COMMAND != 0 && body.starts_with(b"\x05READY"), "the peer refuses a {kind} socket");
        Ok(self)
    }

    async fn read_frame(&mut self, max_bytes: usize) -> Result<(u8, Vec<u8>)> {
        let flags = self.0.read_u8().await.context("the connection has ended")?;
        let length = if flags & LONG == 0 { self.0.read_u8().await?.into() } else { self.0.read_u64().await? };
        ensure!(length <= max_bytes as u64, "a message is larger than {MAX_MESSAGE_BYTES} bytes");
        let mut body = vec![0; length as usize];
        self.0.read_exact(&mut body).await?;
        Ok((flags, body))
    }
}

/// All that we send fits the short form.
fn frame(flags: u8, body: &[u8]) -> Vec<u8> {
    [&[flags, body.len() as u8], body].concat()
}
