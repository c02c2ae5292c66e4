//! Keeps the drained replicas in the state, so that a restart does not put them back.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;

use super::Running;

const NOTE: &str = "drains";
const INTERVAL: Duration = Duration::from_millis(250);

impl Running {
    /// Comes before the pools do, so that a drained replica never gets a request.
    pub(super) fn restore_drains(&self) {
        let Some(note) = self.tenants.notes.get(NOTE) else { return };
        match serde_json::from_str::<BTreeSet<String>>(note) {
            Ok(saved) => self.fleet.inherit_drained(&self.fleet.drained() | &saved),
            Err(error) => tracing::error!(%error, "the state's list of drained replicas is damaged"),
        }
    }

    pub async fn save_drains(&self) -> Result<()> {
        let Some(disk) = &self.tenants.disk else { return Ok(()) };
        let _turn = self.saving_drains.lock().await;
        let json = serde_json::to_string(&self.fleet.drained())?;
        disk.with(move |database| database.set_note(NOTE, &json)).await
    }

    /// A drain also ends when its replica is removed. Whoever saves the tenants reports a disk that fails.
    pub async fn keep_saving_drains(&self) {
        while self.tenants.disk.is_some() {
            tokio::time::sleep(INTERVAL).await;
            if !crate::process::is_handing_over() {
                let _ = self.save_drains().await;
            }
        }
    }
}
