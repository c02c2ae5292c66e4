//! What is known of a file, as it is stored and as its tenant sees it.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub const INPUT_PURPOSE: &str = "batch";
pub const OUTPUT_PURPOSE: &str = "batch_output";

#[derive(Deserialize, Serialize)]
pub struct StoredFile {
    pub id: String,
    pub filename: String,
    pub purpose: String,
    pub bytes: u64,
    pub created_at: u64,
    /// In seconds, if the tenant has asked for one.
    pub lifetime: Option<u64>,
}

impl StoredFile {
    /// This is not stored, so that a change of `keep` applies to every file.
    pub fn expires_at(&self, keep_seconds: u64) -> u64 {
        self.created_at.saturating_add(keep_seconds.min(self.lifetime.unwrap_or(u64::MAX)))
    }

    pub fn show(&self, keep_seconds: u64) -> Value {
        json!({
            "id": self.id,
            "object": "file",
            "bytes": self.bytes,
            "created_at": self.created_at,
            "expires_at": self.expires_at(keep_seconds),
            "filename": self.filename,
            "purpose": self.purpose,
            "status": "processed",
            "status_details": null,
        })
    }
}
