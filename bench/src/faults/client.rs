//! One request, as a client with given manners makes it, and how it ends.

use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use loadgen::load::Stream;
use serde_json::Value;

use crate::rig::Connection;

/// Far longer than a replica is ever frozen.
const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Manner {
    Streams,
    WaitsForTheWhole,
    /// Pauses before the last bytes of its request.
    StallsSending(Duration),
    /// Pauses at its first token.
    StallsReading(Duration),
    HangsUpSending,
    HangsUpWaiting,
    HangsUpReading,
}

pub struct Call {
    /// As it goes over the wire.
    pub request: String,
    pub manner: Manner,
    pub purchase: Purchase,
}

/// Who asks for what, which decides the bill.
#[derive(Clone, Copy, Debug)]
pub struct Purchase {
    pub tenant: u32,
    /// Which of the run's prompts.
    pub prompt: usize,
    pub output_tokens: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    /// With exactly the tokens that it asked for.
    Answered,
    HungUp,
    /// After some tokens, the stream ended with an error event, as a stream that breaks should.
    Broke(String),
    Failed(String),
}

/// Reuses `kept` if it can, and leaves its connection there. Nothing is ever tried twice.
pub fn call(address: &str, kept: &mut Option<Connection>, call: &Call) -> Ending {
    let mut attempt = || {
        let mut connection = match kept.take() {
            Some(connection) if connection.is_reusable() => connection,
            _ => Connection::open(address, TIMEOUT)?,
        };
        let ending = exchange(&mut connection, call)?;
        if ending != Ending::HungUp {
            *kept = Some(connection);
        }
        anyhow::Ok(ending)
    };
    attempt().unwrap_or_else(|error| Ending::Failed(format!("{:?}: {error:#}", call.manner)))
}

fn exchange(connection: &mut Connection, call: &Call) -> Result<Ending> {
    let whole = call.request.as_bytes();
    let (most, rest) = whole.split_at(whole.len() - 1);
    match call.manner {
        Manner::HangsUpSending => {
            connection.send(most)?;
            return Ok(Ending::HungUp);
        }
        Manner::HangsUpWaiting => {
            connection.send(whole)?;
            return Ok(Ending::HungUp);
        }
        Manner::StallsSending(pause) => {
            connection.send(most)?;
            thread::sleep(pause);
            connection.send(rest)?;
        }
        _ => connection.send(whole)?,
    }
    let status = connection.read_head()?;
    if status == 200 && call.manner != Manner::WaitsForTheWhole {
        return read_stream(connection, call);
    }
    let body = connection.read_piece()?.unwrap_or_default();
    ensure!(status == 200, "HTTP {status}: {}", String::from_utf8_lossy(&body));
    answered(call, serde_json::from_slice::<Value>(&body)?["usage"]["completion_tokens"].as_u64().unwrap_or(0))
}

fn read_stream(connection: &mut Connection, call: &Call) -> Result<Ending> {
    let mut stream = Stream::default();
    while let Some(piece) = connection.read_piece()? {
        let had_output = stream.output_events > 0;
        match stream.handle_bytes(&piece) {
            Err(failure) if failure.is_error_event() && stream.output_events > 0 => {
                return Ok(Ending::Broke(failure.detail));
            }
            Err(failure) => bail!("{}: {}", failure.cause, failure.detail),
            Ok(()) => {}
        }
        match call.manner {
            Manner::HangsUpReading => return Ok(Ending::HungUp),
            Manner::StallsReading(pause) if !had_output => thread::sleep(pause),
            _ => {}
        }
    }
    stream.handle_end().map_err(|failure| anyhow!("{}: {}", failure.cause, failure.detail))?;
    answered(call, stream.output_events.into())
}

/// A resumed stream that repeats or skips a token has the wrong count.
fn answered(call: &Call, tokens: u64) -> Result<Ending> {
    let output_tokens = call.purchase.output_tokens;
    ensure!(tokens == u64::from(output_tokens), "the answer has {tokens} tokens instead of {output_tokens}");
    Ok(Ending::Answered)
}
