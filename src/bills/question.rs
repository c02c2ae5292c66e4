//! What one process asks of a gateway, and the stream in Redis that every gateway follows for questions.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use jiff::{SignedDuration, Timestamp};
use redis::Value;
use serde::{Deserialize, Serialize};

use super::link::Link;
use super::mailbox::MailboxReader;
use super::parcel::{self, AnswerFailure, EachFile, Receipt};
use super::roll::Listing;
use crate::records::report::period::TimeRange;

const STREAM_KEY: &str = "bills:questions";
const KEPT_ENTRIES: usize = 256;
const EXPIRY_SECONDS: u64 = 60;
const BLOCK: Duration = Duration::from_secs(1);
/// For a gateway to take up a question.
const PATIENCE: Duration = Duration::from_secs(5);
/// The same for one that has not reported for `LONG_SILENCE`, and so is almost surely dead.
const BRIEF_PATIENCE: Duration = Duration::from_secs(1);
const LONG_SILENCE: SignedDuration = SignedDuration::from_mins(1);
/// Stands for the stream's start.
pub const BEGINNING: &str = "0";

#[derive(Deserialize, Serialize)]
pub struct Question {
    /// The gateway's id.
    pub to: String,
    pub mailbox: String,
    pub period: TimeRange,
    pub wanted: Wanted,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Wanted {
    /// Only whether it answers.
    Nothing,
    /// The journal's files, as they are.
    Records,
    /// One tenant's summaries of them. The period is a month.
    Summaries { tenant: String, by_user: bool },
}

pub struct Asking<'a> {
    pub period: TimeRange,
    pub wanted: &'a Wanted,
    pub deadline: Option<Instant>,
}

impl Asking<'_> {
    pub fn ask(&self, link: &mut Link, id: &str, listing: &Listing, each: EachFile) -> Result<Receipt, AnswerFailure> {
        let mut mailbox = self.send(link, id, listing).map_err(AnswerFailure::Missing)?;
        parcel::read(&mut mailbox, each)
    }

    fn send<'a>(&self, link: &'a mut Link, id: &str, listing: &Listing) -> Result<MailboxReader<'a>> {
        let key = link.key(STREAM_KEY);
        let mut mailbox = MailboxReader::create(link, self.deadline)?;
        let question = Question {
            to: id.to_owned(),
            mailbox: mailbox.name.clone(),
            period: self.period,
            wanted: self.wanted.clone(),
        };
        let mut commands = redis::pipe();
        commands.cmd("XADD").arg(&key).arg("MAXLEN").arg("~").arg(KEPT_ENTRIES).arg("*");
        commands.arg("question").arg(serde_json::to_string(&question)?);
        commands.cmd("EXPIRE").arg(&key).arg(EXPIRY_SECONDS);
        mailbox.link.redis.query_all::<()>(&commands)?;

        let is_long_silent = Timestamp::now().duration_since(listing.seen) > LONG_SILENCE;
        if mailbox.await_writer(if is_long_silent { BRIEF_PATIENCE } else { PATIENCE })? {
            return Ok(mailbox);
        }
        Err(anyhow!("it does not answer, and was last heard at {:.0}", listing.seen))
    }
}

/// A stream's name and its entries, each an id with its fields.
type Page = (Value, Vec<(String, Vec<Vec<u8>>)>);

/// Waits a moment for the questions after `last_id`, and moves that on. Those of a later release are passed over.
pub fn next_questions(link: &mut Link, last_id: &mut String) -> Result<Vec<Question>> {
    let mut command = redis::cmd("XREAD");
    command.arg("BLOCK").arg(BLOCK.as_millis() as u64).arg("STREAMS").arg(link.key(STREAM_KEY)).arg(&*last_id);
    let pages: Option<Vec<Page>> = link.redis.query(&command)?;
    let mut questions = Vec::new();
    for (id, fields) in pages.into_iter().flatten().flat_map(|(_, entries)| entries) {
        *last_id = id;
        if let Some(text) = fields.get(1)
            && let Ok(question) = serde_json::from_slice(text)
        {
            questions.push(question);
        }
    }
    Ok(questions)
}
