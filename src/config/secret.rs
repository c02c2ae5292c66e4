//! Secrets, which the file only points to.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::files::{locate, read_text};

/// A secret has no printed form, so it cannot reach a log by accident.
#[derive(Clone, PartialEq)]
pub struct Secret(String);

impl std::fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("<secret>")
    }
}

impl Secret {
    /// Reads the secret that the keys `NAME_env` or `NAME_file` point to.
    pub fn read(name: &str, variable: Option<&str>, file: Option<&Path>, folder: &Path) -> Result<Option<Self>> {
        let text = match (variable, file) {
            (None, None) => return Ok(None),
            (Some(_), Some(_)) => bail!("set `{name}_env` or `{name}_file`, not both"),
            (Some(variable), None) => {
                std::env::var(variable).ok().with_context(|| format!("{name}_env: that variable is not set"))?
            }
            (None, Some(file)) => read_text(&locate(folder, file)).with_context(|| format!("{name}_file"))?,
        };
        let text = text.trim();
        // A secret may go into a header.
        let is_printable = text.bytes().all(|byte| matches!(byte, b' '..=b'~'));
        ensure!(!text.is_empty() && is_printable, "{name} must be one line of printable ASCII");
        Ok(Some(Self(text.to_owned())))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}
