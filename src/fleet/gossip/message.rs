//! One entry of the stream in Redis: who sent it, and a bulletin for each of its pools that had news.
//!
//! A reader ignores the fields that it does not know. So a later release can add some, and can send two versions of
//! the bulletins side by side.

use redis::{Cmd, Value};
use scheduler::gossip::{Bulletin, SenderId};

const PROCESS: &str = "process";
const NAME: &str = "name";
/// A release that changes [`Bulletin`] must change the number.
const BULLETINS: &str = "bulletins.1";
const MAX_NAME_CHARACTERS: usize = 128;
const POOL_BITS: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ProcessId(u64);

pub struct Message {
    pub process: ProcessId,
    pub name: String,
    /// In MessagePack, unless the sender has only another version.
    bulletins: Option<Vec<u8>>,
}

impl ProcessId {
    pub fn random() -> Self {
        Self(fastrand::u64(..) >> POOL_BITS)
    }

    pub fn sender(self, pool_number: u16) -> SenderId {
        SenderId(self.0 << POOL_BITS | u64::from(pool_number))
    }

    pub fn of(sender: SenderId) -> Self {
        Self(sender.0 >> POOL_BITS)
    }
}

impl Message {
    pub fn new(process: ProcessId, name: &str, bulletins: &[Bulletin]) -> Self {
        Self { process, name: name.to_owned(), bulletins: rmp_serde::to_vec(bulletins).ok() }
    }

    /// From an entry's names and values in turn. `None` if no gateway wrote it.
    pub fn from_fields(fields: Vec<Value>) -> Option<Self> {
        let mut process = None;
        let mut name = String::new();
        let mut bulletins = None;
        let mut fields = fields.into_iter();
        while let (Some(Value::BulkString(field)), Some(Value::BulkString(value))) = (fields.next(), fields.next()) {
            match str::from_utf8(&field) {
                Ok(PROCESS) => process = Some(ProcessId(str::from_utf8(&value).ok()?.parse().ok()?)),
                Ok(NAME) => name = String::from_utf8_lossy(&value).chars().take(MAX_NAME_CHARACTERS).collect(),
                Ok(BULLETINS) => bulletins = Some(value),
                _ => {}
            }
        }
        Some(Self { process: process?, name, bulletins })
    }

    pub fn add_fields_to(&self, command: &mut Cmd) {
        command.arg(PROCESS).arg(self.process.0).arg(NAME).arg(&self.name);
        if let Some(bulletins) = &self.bulletins {
            command.arg(BULLETINS).arg(bulletins.as_slice());
        }
    }

    /// `None` if this release cannot read them.
    pub fn bulletins(&self) -> Option<Vec<Bulletin>> {
        rmp_serde::from_slice(self.bulletins.as_ref()?).ok()
    }
}
