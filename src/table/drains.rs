//! Keeps the drained replicas in the state, so that a restart does not put them back.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;

use super::Running;
use crate::tenants::Tenants;

const NOTE: &str = "drains";
const INTERVAL: Duration = Duration::from_millis(250);

/// Those that an earlier process left in the state.
pub fn saved_in(tenants: &Tenants) -> BTreeSet<String> {
    let Some(note) = tenants.notes.get(NOTE) else { return BTreeSet::new() };
    match serde_json::from_str(note) {
        Ok(saved) => saved,
        Err(error) => {
            tracing::error!(%error, "the state's list of drained replicas is damaged");
            BTreeSet::new()
        }
    }
}

impl Running {
    pub async fn save_drains(&self) -> Result<()> {
        let Some(disk) = &self.tenants.disk else { return Ok(()) };
        let _turn = self.saving_drains.lock().await;
        let json = serde_json::to_string(&self.fleet.drained())?;
        disk.with(move |database| database.set_note(NOTE, &json)).await
    }

    /// A drain also ends when its replica is removed. Whoever saves the tenants reports a disk that fails.
    pub async fn keep_saving_drains(&self) {
        if self.tenants.disk.is_none() {
            return;
        }
        loop {
            tokio::time::sleep(INTERVAL).await;
            if !crate::process::is_handing_over() {
                let _ = self.save_drains().await;
            }
        }
    }
}
