//! Both sides of vLLM's `NixlConnector`. No KV moves: the reader only tells the other replica, over HTTP.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};

use super::error::ApiError;
use super::fields::Fields;
use crate::engine::{Leg, RequestId};

pub(super) const READ_PATH: &str = "/sim/kv/read";
const FIELD: &str = "kv_transfer_params";
const READ_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
struct Place {
    remote_host: String,
    remote_port: u16,
    remote_request_id: String,
    remote_block_ids: Value,
}

/// The prefills that wait to be read.
#[derive(Default)]
pub(super) struct Leases {
    /// By their names, each with its sequence and its end.
    open: RefCell<BTreeMap<String, (RequestId, Instant)>>,
    pub lapsed: Cell<u64>,
    pub failed_reads: Cell<u64>,
}

impl Leases {
    /// Which part of the request this replica is to do. For a decode, it first reads the prefill.
    pub async fn begin(&self, body: &str) -> Result<Leg, ApiError> {
        let fields =
            memchr::memmem::find(body.as_bytes(), FIELD.as_bytes()).map(|_| Fields::parse(body)).transpose()?;
        let Some(wishes) = fields.as_ref().map(|fields| fields.object(FIELD)).transpose()?.flatten() else {
            return Ok(Leg::Whole);
        };
        if wishes.boolean("do_remote_prefill")? != Some(true) {
            return Ok(if wishes.boolean("do_remote_decode")? == Some(true) { Leg::Prefill } else { Leg::Whole });
        }
        let place = fields
            .and_then(|fields| fields.typed::<Place>(FIELD).ok()?)
            .filter(|place| place.remote_block_ids.is_array());
        // A task of its own, since a replica whose client leaves still lets the other's blocks go.
        if tokio::task::spawn_local(async { timeout(READ_TIMEOUT, read(place?)).await.ok()? })
            .await
            .is_ok_and(|read| read.is_some())
        {
            return Ok(Leg::Decode);
        }
        self.failed_reads.update(|count| count + 1);
        Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "InternalServerError", "Internal server error"))
    }

    /// Adds to a prefill's `reply` where it can be read. `host` is this replica's, with its port.
    pub fn grant(&self, reply: &str, sequence: RequestId, host: &str, length: Duration) -> String {
        let name = format!("{:016x}", fastrand::u64(..));
        let (host, port) = host.rsplit_once(':').unwrap_or((host, "80"));
        let mut reply: Value = serde_json::from_str(reply).expect("we wrote it");
        reply[FIELD] = json!({
            "do_remote_prefill": true, "do_remote_decode": false, "remote_block_ids": [[sequence]],
            "remote_engine_id": "simulated", "remote_request_id": name, "remote_host": host.trim_matches(['[', ']']),
            "remote_port": port.parse::<u16>().unwrap_or(80), "tp_size": 1,
        });
        self.count();
        self.open.borrow_mut().insert(name, (sequence, Instant::now() + length));
        reply.to_string()
    }

    pub fn take(&self, name: &str) -> Option<RequestId> {
        self.count();
        self.open.borrow_mut().remove(name).map(|(sequence, _)| sequence)
    }

    /// Of those that have not lapsed.
    pub fn count(&self) -> usize {
        let mut open = self.open.borrow_mut();
        let lapsed = open.extract_if(.., |_, (_, end)| *end <= Instant::now()).count();
        self.lapsed.update(|count| count + lapsed as u64);
        open.len()
    }
}

async fn read(Place { remote_host, remote_port, remote_request_id: name, .. }: Place) -> Option<()> {
    let mut stream = TcpStream::connect((remote_host, remote_port)).await.ok()?;
    let mut status = [0; 12];
    let request = format!("POST {READ_PATH} HTTP/1.1\r\nhost: peer\r\ncontent-length: {}\r\n\r\n{name}", name.len());
    stream.write_all(request.as_bytes()).await.ok()?;
    stream.read_exact(&mut status).await.ok()?;
    status.ends_with(b"200").then_some(())
}
