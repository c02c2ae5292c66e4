//! Keeps the entries in step with the `state` folder, which another process also writes during an upgrade.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::Result;

use super::database::Disk;
use super::entries::{EntryOrigin, PAGE};
use super::roster::Roster;
use super::spend::{self, WhichMeters};
use super::{GATEWAYS_NOTE, PROCESS_NOTE, Sharing, Tenants, last_use};
use crate::process;

/// How often spend that has a budget is saved, and what another process wrote is read.
const INTERVAL: Duration = Duration::from_millis(100);
/// How often the meters that have no budget are saved.
const TICKS_TO_SAVE_ALL: u64 = 20;
/// How often old months are deleted.
const TICKS_TO_FORGET: u64 = 36_000;
/// After this many intervals, the other process of an upgrade has read what we saved.
const HEARD_AFTER: usize = 3;

impl Tenants {
    pub(super) async fn keep_saving(&self) {
        let Some(disk) = &self.disk else { return };
        let mut ticks = tokio::time::interval(INTERVAL);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut recent_numbers = VecDeque::new();
        for tick in 0u64.. {
            ticks.tick().await;
            let which = if tick.is_multiple_of(TICKS_TO_SAVE_ALL) { WhichMeters::All } else { WhichMeters::WithBudget };
            self.read_meters(which);
            if *self.sharing.borrow() == Sharing::Alone {
                self.presume_heard(&mut recent_numbers);
            }
            let outcome = self.handle_tick(disk, tick).await;
            self.note_disk_outcome(outcome);
            self.lock().count_others(&self.quotas);
        }
    }

    /// Without Redis nobody acknowledges our entries, so those of a few ticks ago count as heard.
    fn presume_heard(&self, recent_numbers: &mut VecDeque<u64>) {
        let roster = &mut self.lock().roster;
        recent_numbers.push_back(roster.entries.last_number());
        if recent_numbers.len() > HEARD_AFTER
            && let Some(number) = recent_numbers.pop_front()
        {
            roster.spend.note_heard(number);
        }
    }

    /// Without Redis, the other process of an upgrade learns of a change from the disk.
    pub(super) async fn await_other_process(&self) {
        let is_in_upgrade = process::has_predecessor() || process::is_handing_over();
        if is_in_upgrade && *self.sharing.borrow() == Sharing::Alone {
            tokio::time::sleep(INTERVAL * HEARD_AFTER as u32).await;
        }
    }

    /// A disk that keeps failing is logged once.
    fn note_disk_outcome(&self, outcome: Result<()>) {
        let mut inner = self.lock();
        let Err(error) = outcome else {
            inner.disk_problem = None;
            return;
        };
        if inner.disk_problem.is_none() {
            tracing::error!("{error:#}");
        }
        inner.disk_problem = Some(format!("{error:#}"));
    }

    async fn handle_tick(&self, disk: &Disk, tick: u64) -> Result<()> {
        // First, so that the audit stays bounded in memory even if the disk fails.
        let old_records = self.forget_oldest_records();
        if !old_records.is_empty() {
            disk.with(move |database| database.forget(&old_records)).await?;
        }
        self.read_disk(disk).await?;
        self.save(disk).await?;
        self.meet_other_process(disk).await?;
        if tick.is_multiple_of(TICKS_TO_SAVE_ALL) {
            let gateways = self.quotas.status().map_or(1, |redis| redis.gateways);
            disk.with(move |database| database.set_note(GATEWAYS_NOTE, &gateways.to_string())).await?;
            disk.with(|database| database.checkpoint()).await?;
        }
        if tick.is_multiple_of(TICKS_TO_FORGET) {
            let names = self.forget_old_months();
            disk.with(move |database| database.forget(&names)).await?;
        }
        Ok(())
    }

    /// Takes what another process has written. A file that is put in the place of ours is read and filled anew.
    pub(super) async fn read_disk(&self, disk: &Disk) -> Result<()> {
        let mut progress = self.disk_progress.lock().await;
        let identity = disk.with(|database| database.identity()).await?;
        let is_another_file = progress.identity.is_some_and(|known| known != identity);
        progress.identity = Some(identity);
        if is_another_file {
            progress.read = 0;
            progress.saved = self.lock().roster.entries.start_over();
        }
        loop {
            let read = progress.read;
            let page = disk.with(move |database| database.since(read)).await?;
            let is_last = page.entries.len() < PAGE;
            self.merge(page.entries, EntryOrigin::Disk);
            progress.read = page.last_number;
            if is_last {
                return Ok(());
            }
        }
    }

    pub(super) async fn save(&self, disk: &Disk) -> Result<()> {
        let mut progress = self.disk_progress.lock().await;
        loop {
            let (page, saved) = self.lock().roster.entries.page_for(EntryOrigin::Disk, progress.saved);
            let is_last = page.len() < PAGE;
            if !page.is_empty() {
                let is_durable = page.iter().any(|entry| !is_routine(&entry.name));
                disk.with(move |database| database.merge(&page, is_durable)).await?;
            }
            progress.saved = saved;
            if is_last {
                return Ok(());
            }
        }
    }

    /// The newest process puts its name in the file, where the one that it replaces finds it.
    async fn meet_other_process(&self, disk: &Disk) -> Result<()> {
        if process::is_handing_over() {
            let named = disk.with(|database| database.note(PROCESS_NOTE)).await?;
            self.lock().successor = named.filter(|name| *name != self.process);
            return Ok(());
        }
        self.lock().successor = None;
        let name = self.process.clone();
        disk.with(move |database| database.set_note(PROCESS_NOTE, &name)).await
    }

    fn forget_old_months(&self) -> Vec<String> {
        self.forget(|roster| roster.spend.forget_old_months(spend::today(), &mut roster.entries))
    }

    fn forget_oldest_records(&self) -> Vec<String> {
        self.forget(|roster| roster.audit.forget_oldest(&mut roster.entries))
    }

    /// `remove` gives the names of the entries that it has removed, and Redis is told to delete them too.
    fn forget(&self, remove: impl FnOnce(&mut Roster) -> Vec<String>) -> Vec<String> {
        let inner = &mut *self.lock();
        let names = remove(&mut inner.roster);
        if *self.sharing.borrow() != Sharing::Alone {
            inner.forgotten.extend(names.iter().cloned());
        }
        names
    }
}

/// Requests make these all the time, and the loss of the last few matters little.
fn is_routine(entry_name: &str) -> bool {
    entry_name.starts_with(spend::PREFIX) || entry_name.starts_with(last_use::PREFIX)
}
