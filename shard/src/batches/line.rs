//! One attempt at a line of a batch, as its shard and its batch both see it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use crossbeam::atomic::AtomicCell;
use futures_channel::oneshot;

use crate::table::sign_in::Person;
use crate::wire::digest::KeyDigest;

pub struct Line {
    /// The key that made the batch. It is checked anew for each line.
    pub key: Option<KeyDigest>,
    /// Or else who had signed in to make it.
    pub person: Option<Arc<Person>>,
    /// Every billed attempt at this line has this id in the journal, which counts an id once.
    pub record_id: u128,
    is_waived: AtomicBool,
    accepted: AtomicCell<Option<oneshot::Sender<()>>>,
}

impl Line {
    /// The receiver hears when the line has been counted and has its quota.
    pub fn new(key: Option<KeyDigest>, person: Option<Person>, record_id: u128) -> (Self, oneshot::Receiver<()>) {
        let (accepted, receiver) = oneshot::channel();
        let person = person.map(Arc::new);
        let line = Self {
            key,
            person,
            record_id,
            is_waived: AtomicBool::new(false),
            accepted: AtomicCell::new(Some(accepted)),
        };
        (line, receiver)
    }

    /// Whether a line that gets this status waits and is sent again, for as long as its batch lasts.
    pub fn waits_after(status: u16) -> bool {
        matches!(status, 429 | 503)
    }

    /// Makes the hang-up that follows free of charge, since the line will be run again.
    pub fn waive(&self) {
        self.is_waived.store(true, Release);
    }

    pub(crate) fn is_waived(&self) -> bool {
        self.is_waived.load(Acquire)
    }

    pub(crate) fn note_accepted(&self) {
        if let Some(accepted) = self.accepted.take() {
            let _ = accepted.send(());
        }
    }
}
