//! Moves records from the channel to the current segment, and keeps those that it could not write.

use std::io::{self, ErrorKind, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::{Result, bail};
use jiff::Timestamp;

use super::health::Duty;
use super::repeats::{Counted, RepeatFolder};
use super::{Shared, lock};
use crate::records::line;
use crate::records::segment::Segment;

const BATCH_BYTES: usize = 256 << 10;

pub struct Appender<'a> {
    shared: &'a Shared,
    gateway: &'a str,
    pub segment: Option<Segment>,
    repeats: RepeatFolder,
    /// No repeated record is held back any more.
    pub is_closing: bool,
    /// Whole lines.
    batch: Vec<u8>,
    /// How much of the batch the OS has taken.
    sent: usize,
}

impl<'a> Appender<'a> {
    pub(super) fn new(shared: &'a Shared, gateway: &'a str) -> Self {
        Self {
            shared,
            gateway,
            segment: None,
            repeats: RepeatFolder::default(),
            is_closing: false,
            batch: Vec::new(),
            sent: 0,
        }
    }

    /// Writes until the channel is empty, and tells the watchdog how that went.
    pub fn drain(&mut self) -> Result<()> {
        let Shared { folder, journal, health, written, batched, .. } = self.shared;
        loop {
            if self.batch.is_empty() {
                if self.segment.as_ref().is_some_and(|segment| segment.is_finished(Timestamp::now())) {
                    self.segment = None;
                }
                self.fill_batch();
                lock(&self.shared.in_hand).clone_from(&self.batch);
            }
            if !self.batch.is_empty()
                && let Err(error) = self.write_batch()
            {
                let problem = format!("cannot write the usage journal in {}: {error}", folder.display());
                health.report(Duty::Write, Some(problem.clone()));
                bail!(problem);
            }
            lock(&self.shared.in_hand).clear();
            let records = batched.swap(0, Relaxed);
            journal.release(records);
            written.fetch_add(records, Relaxed);
            health.report(Duty::Write, None);
            if journal.queued() == 0 {
                journal.note_round();
                return Ok(());
            }
        }
    }

    fn fill_batch(&mut self) {
        let now = Instant::now();
        while self.batch.len() < BATCH_BYTES
            && let Some(record) = self.shared.journal.pop()
        {
            self.shared.batched.fetch_add(1, Relaxed);
            if let Some(Counted { record, count }) = self.repeats.offer(record, now) {
                line::append_counted(&record, count, self.gateway, &mut self.batch);
            }
        }
        let due = if self.is_closing { self.repeats.take_all() } else { self.repeats.take_due(now) };
        for Counted { record, count } in due {
            line::append_counted(&record, count, self.gateway, &mut self.batch);
        }
    }

    /// After an error the next call carries on in mid-line, so a full disk tears nothing.
    fn write_batch(&mut self) -> io::Result<()> {
        if self.segment.as_ref().is_some_and(Segment::is_deleted) {
            self.segment = None;
        }
        let segment = match &mut self.segment {
            Some(segment) => segment,
            none => {
                // The whole batch again: a record that is written twice is still counted once.
                self.sent = 0;
                none.insert(Segment::create(&self.shared.folder, self.gateway, Timestamp::now())?)
            }
        };
        while self.sent < self.batch.len() {
            match (&*segment.file).write(&self.batch[self.sent..]) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(bytes) => {
                    self.sent += bytes;
                    segment.bytes += bytes as u64;
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => {
                    // Any error but a lack of room may be the file's own, so the next try takes a new one.
                    let lacks_room = [ErrorKind::StorageFull, ErrorKind::QuotaExceeded, ErrorKind::FileTooLarge];
                    if segment.bytes > 0 && !lacks_room.contains(&error.kind()) {
                        self.segment = None;
                    }
                    return Err(error);
                }
            }
            let mut unsynced = lock(&self.shared.unsynced);
            let is_listed = unsynced.last().is_some_and(|last| Arc::ptr_eq(last, &segment.file));
            if !is_listed {
                unsynced.push(Arc::clone(&segment.file));
            }
        }
        self.batch.clear();
        self.sent = 0;
        Ok(())
    }
}
