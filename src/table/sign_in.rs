//! Keeps sign-in in step with the configuration.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::Running;
use crate::config::Config;
use crate::sign_in::{Provider, SignIn};

impl Running {
    pub fn sign_in(&self) -> Option<Arc<SignIn>> {
        self.lock().sign_in.clone()
    }

    /// The sign-in that `config` asks for, which is not in force yet. Changed settings void every pass.
    pub(super) async fn sign_in_for(&self, config: &Config) -> Result<Option<Arc<SignIn>>> {
        let handed_over = self.lock().sign_in_keys.take();
        let Some(settings) = &config.sign_in else { return Ok(None) };
        let present = self.sign_in();
        // A `ca_file` may hold another certificate by now.
        if settings.ca_file.is_none() && present.as_ref().is_some_and(|present| *present.config == *settings) {
            return Ok(present);
        }
        if present.as_ref().is_some_and(|present| present.config.issuer != settings.issuer) {
            let fetched = Provider::new(settings)?.fetch_keys().await;
            fetched.context("the new `issuer` would shut out everyone who signs in")?;
        }
        let inherited = present.map(|present| present.kept_keys()).or(handed_over);
        let started = SignIn::start(settings, config.server.state.as_deref(), inherited)?;
        Ok(Some(Arc::new(started)))
    }
}
