//! The thread that keeps this gateway in the roll and takes up the questions to it. Each answer has a thread of its own.

use std::io::BufWriter;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::Semaphore;

use super::books::Books;
use super::link::Link;
use super::mailbox::{self, MailboxWriter, PIECE_BYTES};
use super::parcel;
use super::presence::Presence;
use super::question::{self, Question, Wanted};
use super::roll::{GatewayState, Roll};
use crate::config::quota::QuotaConfig;
use crate::process;

const REPORT_INTERVAL: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A further question goes unanswered. Tenants have places of their own, so that they cannot keep out a bill.
const MAX_OPERATORS_ANSWERS: usize = 4;
const MAX_TENANTS_ANSWERS: usize = 32;

pub struct Attendant {
    quota: QuotaConfig,
    books: Arc<Books>,
    /// Held through a report, so that none follows the last.
    presence: Mutex<Presence>,
    is_dismissed: AtomicBool,
    operators_places: Arc<Semaphore>,
    tenants_places: Arc<Semaphore>,
}

impl Attendant {
    pub fn start(quota: &QuotaConfig, books: Arc<Books>, presence: Presence) -> Result<Arc<Self>> {
        let attendant = Arc::new(Self {
            quota: quota.clone(),
            books,
            presence: Mutex::new(presence),
            is_dismissed: AtomicBool::new(false),
            operators_places: Arc::new(Semaphore::new(MAX_OPERATORS_ANSWERS)),
            tenants_places: Arc::new(Semaphore::new(MAX_TENANTS_ANSWERS)),
        });
        let for_thread = Arc::clone(&attendant);
        process::spawn_modest("bills", move || for_thread.run())?;
        Ok(attendant)
    }

    /// Ends the thread, and says whether it was still at work.
    pub fn dismiss(&self) -> bool {
        !self.is_dismissed.swap(true, Relaxed)
    }

    /// Call it once the attendant is dismissed.
    pub fn report_stop(&self) -> Result<()> {
        let mut link = Link::open(&self.quota)?;
        let mut presence = self.presence.lock().unwrap_or_else(PoisonError::into_inner);
        presence.report(&mut link, GatewayState::Stopped)?;
        Ok(())
    }

    fn run(&self) {
        let mut is_failing = false;
        while let Err(error) = self.attend(&mut is_failing) {
            if self.is_dismissed.load(Relaxed) {
                return;
            }
            if !is_failing {
                tracing::warn!(error = format!("{error:#}"), "bills cannot reach this gateway's journal");
            }
            is_failing = true;
            std::thread::sleep(RETRY_PAUSE);
        }
    }

    /// Ends without an error only when dismissed.
    fn attend(&self, is_failing: &mut bool) -> Result<()> {
        let mut link = Link::open(&self.quota)?;
        // A question that has been answered or given up has no mailbox to claim.
        let mut last_question = question::BEGINNING.to_owned();
        while let Some(id) = self.report(&mut link)? {
            let next_report = Instant::now() + REPORT_INTERVAL;
            while Instant::now() < next_report {
                let questions = question::next_questions(&mut link, &mut last_question)?;
                if self.is_dismissed.load(Relaxed) {
                    return Ok(());
                }
                for question in questions.into_iter().filter(|question| question.to == id) {
                    self.take_up(&mut link, question)?;
                }
            }
            if std::mem::take(is_failing) {
                tracing::info!("bills can reach this gateway's journal again");
            }
        }
        Ok(())
    }

    /// Gives this gateway's id, or `None` if the attendant is dismissed.
    fn report(&self, link: &mut Link) -> Result<Option<String>> {
        let mut presence = self.presence.lock().unwrap_or_else(PoisonError::into_inner);
        if self.is_dismissed.load(Relaxed) {
            return Ok(None);
        }
        presence.report(link, GatewayState::Running).map(Some)
    }

    fn take_up(&self, link: &mut Link, question: Question) -> Result<()> {
        let places = match question.wanted {
            Wanted::Summaries { .. } => &self.tenants_places,
            Wanted::Records | Wanted::Nothing => &self.operators_places,
        };
        let Ok(place) = Arc::clone(places).try_acquire_owned() else { return Ok(()) };
        if !mailbox::claim(link, &question.mailbox)? {
            return Ok(());
        }
        let quota = self.quota.clone();
        let books = Arc::clone(&self.books);
        process::spawn_modest("bills-answer", move || {
            if let Err(error) = answer(&quota, &books, &question) {
                tracing::warn!(error = format!("{error:#}"), "an answer about usage was cut short");
            }
            drop(place);
        })?;
        Ok(())
    }
}

fn answer(quota: &QuotaConfig, books: &Books, question: &Question) -> Result<()> {
    let mut link = Link::open(quota)?;
    let roll = Roll::read(&mut link)?;
    let mut out = BufWriter::with_capacity(PIECE_BYTES, MailboxWriter::new(link, &question.mailbox));
    parcel::write(&mut out, |each| books.answer(question.period, &question.wanted, &roll, each))
}
