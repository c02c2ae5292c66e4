//! The last keys that the provider gave, for a start while it is down. They are public.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

const VERSION: u32 = 1;

#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub struct KeptKeys {
    version: u32,
    pub(super) issuer: String,
    pub(super) keys: Vec<Value>,
}

pub fn file_in(state: &Path) -> PathBuf {
    state.join("sign-in-keys.json")
}

impl KeptKeys {
    pub(super) fn new(issuer: &str, keys: Vec<Value>) -> Self {
        Self { version: VERSION, issuer: issuer.to_owned(), keys }
    }

    pub(super) fn read(state: &Path) -> Result<Option<Self>> {
        let bytes = match std::fs::read(file_in(state)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => bytes?,
        };
        let kept: Self = serde_json::from_slice(&bytes)?;
        ensure!(kept.version == VERSION, "it has version {}, and this release reads {VERSION}", kept.version);
        Ok(Some(kept))
    }

    pub(super) fn write(&self, state: &Path) -> Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(state)?;
        file.write_all(&serde_json::to_vec(self)?)?;
        file.as_file().sync_all()?;
        file.persist(file_in(state))?;
        Ok(())
    }
}
