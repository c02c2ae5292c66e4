//! Carries bytes from one process to another through a hash in Redis, which never holds more than a few pieces.
//!
//! The reader makes the hash, and counts in `taken` the pieces that it has had. The writer adds each piece under its
//! number. If Redis loses either, both sides give up, so no piece is ever skipped.

use std::io::{self, Cursor, Read, Write};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::link::Link;

/// Before compression. Redis copies this much in well under a millisecond, so it holds up no quota's call.
pub const PIECE_BYTES: usize = 512 << 10;
const MAX_WAITING_PIECES: u64 = 4;
const COMPRESSION_LEVEL: i32 = 1;
const POLL_INTERVAL: Duration = Duration::from_millis(10);
const MAX_SILENCE: Duration = Duration::from_secs(60);
const EXPIRY_SECONDS: u64 = 2 * MAX_SILENCE.as_secs();
const TAKEN: &str = "taken";
const WRITERS: &str = "writers";

fn key_of(link: &Link, name: &str) -> String {
    link.key(&format!("bills:answer:{name}"))
}

fn check_in_time(deadline: Option<Instant>) -> Result<()> {
    ensure!(deadline.is_none_or(|deadline| Instant::now() < deadline), "the time for answers has run out");
    Ok(())
}

pub struct MailboxReader<'a> {
    pub link: &'a mut Link,
    pub name: String,
    key: String,
    deadline: Option<Instant>,
    taken: u64,
    piece: Cursor<Vec<u8>>,
}

impl<'a> MailboxReader<'a> {
    pub fn create(link: &'a mut Link, deadline: Option<Instant>) -> Result<Self> {
        check_in_time(deadline)?;
        let name = format!("{:032x}", fastrand::u128(..));
        let key = key_of(link, &name);
        link.redis.query_all::<()>(redis::pipe().hset(&key, TAKEN, 0).expire(&key, EXPIRY_SECONDS as i64))?;
        Ok(Self { link, name, key, deadline, taken: 0, piece: Cursor::default() })
    }

    /// Says whether a writer has come within `patience`.
    pub fn await_writer(&mut self, patience: Duration) -> Result<bool> {
        Ok(self.await_field(WRITERS, patience)?.is_some())
    }

    fn take_piece(&mut self) -> Result<Vec<u8>> {
        let number = self.taken.to_string();
        let piece = self.await_field(&number, MAX_SILENCE)?.context("its answer has broken off")?;
        self.taken += 1;
        let mut commands = redis::pipe();
        commands.hdel(&self.key, number).hset(&self.key, TAKEN, self.taken).expire(&self.key, EXPIRY_SECONDS as i64);
        self.link.redis.query_all::<()>(&commands)?;
        Ok(zstd::bulk::decompress(&piece, PIECE_BYTES)?)
    }

    fn await_field(&mut self, field: &str, patience: Duration) -> Result<Option<Vec<u8>>> {
        let started = Instant::now();
        loop {
            check_in_time(self.deadline)?;
            let value: Option<Vec<u8>> = self.link.redis.query(redis::cmd("HGET").arg(&self.key).arg(field))?;
            if value.is_some() || started.elapsed() > patience {
                return Ok(value);
            }
            sleep(POLL_INTERVAL);
        }
    }
}

impl Read for MailboxReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.piece.position() == self.piece.get_ref().len() as u64 {
            self.piece = Cursor::new(self.take_piece().map_err(io::Error::other)?);
        }
        self.piece.read(buffer)
    }
}

/// Tells the writer to stop.
impl Drop for MailboxReader<'_> {
    fn drop(&mut self) {
        let _ = self.link.redis.query::<()>(redis::cmd("DEL").arg(&self.key));
    }
}

/// Each write is a piece, so it needs a buffer in front.
pub struct MailboxWriter {
    link: Link,
    key: String,
    sent: u64,
}

/// Says whether the mailbox is now the caller's to write. Its reader may have left, or another process have been first.
pub fn claim(link: &mut Link, name: &str) -> Result<bool> {
    let key = key_of(link, name);
    if link.redis.query::<Option<u64>>(redis::cmd("HGET").arg(&key).arg(TAKEN))?.is_none() {
        return Ok(false);
    }
    let mut commands = redis::pipe();
    commands.hincr(&key, WRITERS, 1).expire(&key, EXPIRY_SECONDS as i64).ignore();
    let (writers,): (u64,) = link.redis.query_all(&commands)?;
    Ok(writers == 1)
}

impl MailboxWriter {
    /// For a mailbox that this process has claimed.
    pub fn new(link: Link, name: &str) -> Self {
        Self { key: key_of(&link, name), link, sent: 0 }
    }

    fn put_piece(&mut self, bytes: &[u8]) -> Result<()> {
        let piece = zstd::bulk::compress(bytes, COMPRESSION_LEVEL)?;
        self.await_room()?;
        let mut commands = redis::pipe();
        commands.hset(&self.key, self.sent, piece).expire(&self.key, EXPIRY_SECONDS as i64);
        self.link.redis.query_all::<()>(&commands)?;
        self.sent += 1;
        Ok(())
    }

    fn await_room(&mut self) -> Result<()> {
        let started = Instant::now();
        loop {
            let taken: Option<u64> = self.link.redis.query(redis::cmd("HGET").arg(&self.key).arg(TAKEN))?;
            if self.sent.saturating_sub(taken.context("the asker has left")?) < MAX_WAITING_PIECES {
                return Ok(());
            }
            ensure!(started.elapsed() < MAX_SILENCE, "the asker has stopped reading");
            sleep(POLL_INTERVAL);
        }
    }
}

impl Write for MailboxWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(PIECE_BYTES)];
        if !piece.is_empty() {
            self.put_piece(piece).map_err(io::Error::other)?;
        }
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
