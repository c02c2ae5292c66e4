//! Keeps the entries in step with the `state` folder, which another process also writes during an upgrade.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::Result;

use super::database::Disk;
use super::entries::{Origin, PAGE};
use super::{GATEWAYS_NOTE, PROCESS_NOTE, Sharing, Tenants, spend};
use crate::process;

/// How often spend that has a budget is saved, and what another process wrote is read.
const INTERVAL: Duration = Duration::from_millis(100);
/// In intervals: how often every other meter is saved, and old months are deleted.
const SAVE_ALL: u64 = 20;
const FORGET: u64 = 36_000;
/// After this many intervals, the other process of an upgrade has read what we saved.
const HEARD_AFTER: usize = 3;

impl Tenants {
    pub(super) async fn keep_saving(&self, disk: &Disk) {
        let mut ticks = tokio::time::interval(INTERVAL);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut recent_numbers = VecDeque::new();
        for tick in 0u64.. {
            ticks.tick().await;
            self.read_meters(tick.is_multiple_of(SAVE_ALL));
            if *self.sharing.borrow() == Sharing::Alone {
                let mut inner = self.lock();
                recent_numbers.push_back(inner.entries.last_number());
                if recent_numbers.len() > HEARD_AFTER {
                    inner.roster.spend.note_heard(recent_numbers.pop_front().expect("there are some"));
                }
            }
            let problem = self.handle_tick(disk, tick).await.err().map(|error| format!("{error:#}"));
            let mut inner = self.lock();
            if let (None, Some(problem)) = (&inner.disk_problem, &problem) {
                tracing::error!("{problem}");
            }
            inner.disk_problem = problem;
            inner.count_others(&self.quotas);
        }
    }

    async fn handle_tick(&self, disk: &Disk, tick: u64) -> Result<()> {
        self.read_disk(disk).await?;
        self.save(disk).await?;
        self.meet_other_process(disk).await?;
        if tick.is_multiple_of(SAVE_ALL) {
            let gateways = self.quotas.status().map_or(1, |redis| redis.gateways);
            disk.with(move |database| database.set_note(GATEWAYS_NOTE, &gateways.to_string())).await?;
            disk.with(|database| database.checkpoint()).await?;
        }
        if tick.is_multiple_of(FORGET) {
            let names = self.forget_old_months();
            disk.with(move |database| database.forget(&names)).await?;
        }
        Ok(())
    }

    /// Takes what another process has written. A file that is put in the place of ours is read and filled anew.
    pub(super) async fn read_disk(&self, disk: &Disk) -> Result<()> {
        let mut progress = self.disk_progress.lock().await;
        let identity = disk.with(|database| database.identity()).await?;
        if progress.identity.replace(identity).is_some_and(|known| known != identity) {
            progress.read = 0;
            progress.saved = self.lock().entries.start_over();
        }
        loop {
            let number = progress.read;
            let (page, number) = disk.with(move |database| database.since(number)).await?;
            let is_last = page.len() < PAGE;
            self.merge(page, Origin::Disk);
            progress.read = number;
            if is_last {
                return Ok(());
            }
        }
    }

    pub(super) async fn save(&self, disk: &Disk) -> Result<()> {
        let mut progress = self.disk_progress.lock().await;
        loop {
            let (page, saved) = self.lock().entries.page_for(Origin::Disk, progress.saved);
            let is_last = page.len() < PAGE;
            if !page.is_empty() {
                let is_durable = page.iter().any(|entry| !entry.name.starts_with(spend::PREFIX));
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
        let inner = &mut *self.lock();
        let names = inner.roster.spend.forget_old_months(spend::today());
        for name in &names {
            inner.entries.remove(name);
        }
        if *self.sharing.borrow() != Sharing::Alone {
            inner.forgotten.extend(names.iter().cloned());
        }
        names
    }
}
