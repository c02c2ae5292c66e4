//! Keeps the provider's keys up to date: at each `refresh`, and when a token names a key that we do not have.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use crossbeam::channel::Sender;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::checker::Check;
use super::kept::{self, KeptKeys};
use super::provider::Provider;
use super::trust::Trust;
use crate::config::SignInConfig;

/// However many tokens ask for a fetch. They wait for it, so that forged ones cannot use up a good one's chance.
const MIN_PAUSE: Duration = Duration::from_secs(3);
const SAVE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Follower {
    pub config: Arc<SignInConfig>,
    pub provider: Provider,
    pub trust: Arc<ArcSwap<Trust>>,
    pub parked: mpsc::Receiver<Check>,
    pub inbox: Sender<Check>,
    pub state: Option<PathBuf>,
    /// What the `state` folder is known to hold.
    pub saved: Option<KeptKeys>,
}

impl Follower {
    pub async fn run(mut self) {
        let refresh = self.config.refresh.0;
        let pause = MIN_PAUSE.min(refresh);
        let mut first = None;
        loop {
            self.fetch().await;
            let others = Vec::from_iter((0..self.parked.len()).filter_map(|_| self.parked.try_recv().ok()));
            for check in first.into_iter().chain(others) {
                let _ = self.inbox.try_send(check);
            }
            self.save().await;
            sleep(pause).await;
            first = timeout(refresh - pause, self.parked.recv()).await.ok().flatten();
        }
    }

    async fn fetch(&self) {
        let began = Instant::now();
        let fetched = self.provider.fetch_keys().await;
        let old = self.trust.load_full();
        let new = Arc::new(old.after_fetch(began, fetched));
        self.trust.store(Arc::clone(&new));

        let has_changed = new.epoch != old.epoch || new.keys.count() != old.keys.count();
        match new.problem() {
            Some(problem) if old.problem().as_ref() != Some(&problem) => tracing::warn!("sign-in: {problem}"),
            None if has_changed || old.problem().is_some() => {
                tracing::info!(keys = new.keys.count(), "sign-in has the provider's keys");
            }
            _ => {}
        }
    }

    /// A failure is tried again after the next fetch.
    async fn save(&mut self) {
        let Some(state) = self.state.clone() else { return };
        let trust = self.trust.load_full();
        let keys = KeptKeys::new(&self.config.issuer, trust.jwks.clone());
        if trust.failure.is_some() || self.saved.as_ref() == Some(&keys) {
            return;
        }
        let path = kept::file_in(&state);
        let writing = tokio::task::spawn_blocking(move || keys.write(&state).map(|()| keys));
        let write = async { timeout(SAVE_TIMEOUT, writing).await?? };
        match write.await {
            Ok(keys) => self.saved = Some(keys),
            Err(error) => {
                self.saved = None;
                tracing::error!("sign-in cannot keep the provider's keys in {}: {error:#}", path.display());
            }
        }
    }
}
