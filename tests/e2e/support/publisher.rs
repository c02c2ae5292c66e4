//! An engine's ZeroMQ sockets, scripted: the test decides what is published, lost and replayed.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use rmpv::Value;

use super::{PATIENCE, eventually};

/// A PUB socket, or the ROUTER that serves replays.
pub struct ZmqPort(TcpListener);

pub struct ZmqPeer(pub TcpStream);

impl ZmqPort {
    pub fn bind() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        Self(listener)
    }

    pub fn number(&self) -> u16 {
        self.0.local_addr().unwrap().port()
    }

    pub fn next_subscriber(&self) -> ZmqPeer {
        let mut peer = self.accept("SUB");
        assert_eq!(peer.frame(), [1]);
        peer
    }

    /// Answers a request for the batches from `from` on.
    pub fn replay(&self, from: u64, batches: &[(u64, Value)]) {
        let mut peer = self.accept("DEALER");
        assert_eq!([peer.frame(), peer.frame()], [Vec::new(), from.to_be_bytes().into()]);
        for (sequence, event) in batches {
            peer.send(&[b"", b"kv", &sequence.to_be_bytes(), &batch(event)]);
        }
        peer.send(&[b"", b"", &[0xff; 8], b""]);
    }

    fn accept(&self, kind: &str) -> ZmqPeer {
        let mut peer = ZmqPeer(eventually(&format!("a {kind} connects"), || self.0.accept().ok()).0);
        peer.0.set_read_timeout(Some(PATIENCE)).unwrap();
        // The gateway's greeting and its READY are as good as ours.
        let mut greeting = [0; 64];
        peer.0.read_exact(&mut greeting).unwrap();
        peer.0.write_all(&[&greeting[..], b"\x04\x06\x05READY"].concat()).unwrap();
        assert!(peer.frame().ends_with(kind.as_bytes()));
        peer
    }
}

impl ZmqPeer {
    pub fn publish(&mut self, sequence: u64, event: &Value) {
        self.send(&[b"kv", &sequence.to_be_bytes(), &batch(event)]);
    }

    fn send(&mut self, frames: &[&[u8]]) {
        for (index, frame) in frames.iter().enumerate() {
            let flags = 2 | u8::from(index + 1 < frames.len());
            self.0.write_all(&[&[flags][..], &(frame.len() as u64).to_be_bytes(), frame].concat()).unwrap();
        }
    }

    fn frame(&mut self) -> Vec<u8> {
        let mut head = [0; 2];
        self.0.read_exact(&mut head).unwrap();
        let mut body = vec![0; head[1].into()];
        self.0.read_exact(&mut body).unwrap();
        body
    }
}

fn batch(event: &Value) -> Vec<u8> {
    let mut payload = Vec::new();
    rmpv::encode::write_value(&mut payload, &Value::Array(vec![0.5.into(), vec![event.clone()].into()])).unwrap();
    payload
}
