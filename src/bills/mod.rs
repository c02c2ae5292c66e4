//! One bill for all gateways, and each tenant's view of its own part. `docs/billing.md` is its manual.
//!
//! The gateways that share a Redis list themselves in its [`roll`]. Whoever wants a bill puts a [`question`] to each of
//! them there, and the answer comes back through a [`mailbox`]. The journals stay the only record: an operator gets
//! their very files, and a tenant their [`summary`]. No shard takes part in any of it.

mod attendant;
mod books;
mod copies;
mod extent;
mod gather;
mod history;
mod index;
mod inventory;
mod link;
mod mailbox;
mod parcel;
mod presence;
mod question;
mod roll;
mod summary;
mod turns;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use arc_swap::ArcSwap;
use bytes::Bytes;
use futures_channel::mpsc;
use futures_util::StreamExt;
use shard::Gateway;
use shard::api::error::{ApiError, Code};
use shard::api::history::HistoryCall;
use shard::reporting::journal::Journal;

use self::attendant::Attendant;
use self::books::Books;
pub use self::gather::{Part, Source, gather, retire};
use self::history::HistoryQuery;
pub use self::inventory::Inventory;
use self::presence::Presence;
pub use self::question::{Asking, Wanted};
use self::turns::Turns;
use crate::config::Config;
use crate::process;

/// How long stopping waits for Redis to hear of it.
const LEAVING_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Bills {
    /// With a journal.
    books: Option<Arc<Books>>,
    /// With a journal and Redis.
    attendant: Option<Arc<Attendant>>,
    turns: Turns,
    config: ArcSwap<Config>,
}

impl Bills {
    /// `lease` is the name under which this process holds its quotas in Redis.
    pub fn start(config: &Config, name: &str, journal: Option<Arc<Journal>>, lease: Option<&str>) -> Result<Self> {
        let mut bills = Self {
            books: None,
            attendant: None,
            turns: Turns::default(),
            config: ArcSwap::from_pointee(config.clone()),
        };
        let (Some(folder), Some(journal)) = (&config.usage.path, journal) else { return Ok(bills) };
        let books = Arc::new(Books::new(folder, name, journal));
        if let Some(lease) = lease {
            let presence = Presence::new(folder, name, lease);
            bills.attendant = Some(Attendant::start(&config.quota, Arc::clone(&books), presence)?);
        }
        bills.books = Some(books);
        Ok(bills)
    }

    /// For its prices.
    pub fn set_config(&self, config: Arc<Config>) {
        self.config.store(config);
    }

    /// Takes the shards' calls from now on, and answers them for as long as the future is polled.
    pub fn answer_tenants(self: Arc<Self>, gateway: &Gateway) -> Result<impl Future<Output = ()> + use<>> {
        let (desk, calls) = mpsc::unbounded();
        ensure!(gateway.history_desk.set(desk).is_ok(), "tenants are being answered already");
        Ok(async move { calls.for_each_concurrent(None, |call| self.answer(call)).await })
    }

    async fn answer(&self, HistoryCall { tenant, query, mut reply }: HistoryCall) {
        let answer = tokio::select! {
            biased;
            () = reply.cancellation() => return,
            answer = self.history(&tenant, &query) => answer,
        };
        let _ = reply.send(answer);
    }

    async fn history(&self, tenant: &Arc<str>, query: &str) -> Result<Bytes, ApiError> {
        let config = self.config.load_full();
        if self.books.is_none() && config.quota.redis.is_none() {
            let message = "This gateway keeps no past usage, since its operator has not set a `path` in [usage].";
            return Err(ApiError::new(Code::RouteNotFound, message));
        }
        let query = HistoryQuery::parse(query)?;
        let books = self.books.clone();
        let name = Arc::clone(tenant);
        let work = move || Ok(query.answer(&name, &config, books.as_deref())?.to_string().into());
        self.turns.run(tenant, work).await?
    }

    /// Leaves the listing and the questions to the process that has replaced this one.
    pub fn hand_over(&self) {
        if let Some(attendant) = &self.attendant {
            attendant.dismiss();
        }
    }

    /// Tells later bills not to wait for this gateway. Its journal must have been closed.
    pub fn close(&self) {
        let Some(attendant) = self.attendant.clone().filter(|attendant| attendant.dismiss()) else { return };
        let (sender, receiver) = std::sync::mpsc::channel();
        let _ = std::thread::Builder::new().spawn(move || sender.send(attendant.report_stop()));
        if !matches!(receiver.recv_timeout(LEAVING_TIMEOUT), Ok(Ok(()))) {
            tracing::warn!("Redis has not heard of this stop, so bills will miss this gateway until it is back");
        }
    }
}

/// For a gateway that fails to start.
impl Drop for Bills {
    fn drop(&mut self) {
        if process::has_predecessor() {
            self.hand_over();
        }
        self.close();
    }
}
