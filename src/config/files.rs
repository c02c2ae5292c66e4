//! The files that a configuration is in, and those that it names.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use encoding_rs_io::DecodeReaderBytesBuilder;

/// Reads a file as people save it: UTF-8 with or without a BOM, or UTF-16 with one.
pub fn read_text(path: &Path) -> Result<String> {
    let text = decode(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

fn decode(path: &Path) -> std::io::Result<String> {
    let file = std::fs::File::open(path)?;
    let mut text = String::new();
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file).read_to_string(&mut text)?;
    Ok(text)
}

/// A relative path starts at `folder`, and `~` is the home folder, as in a shell.
pub fn locate(folder: &Path, path: impl AsRef<Path>) -> PathBuf {
    let path = path.as_ref();
    if let Ok(rest) = path.strip_prefix("~")
        && let Some(home) = std::env::home_dir()
    {
        return home.join(rest);
    }
    folder.join(path)
}
