//! What is known of a batch, as it is stored and as its tenant sees it. Times are in Unix seconds.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shard::table::sign_in::Person;
use shard::wire::digest::KeyDigest;

#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
pub struct Batch {
    pub id: String,
    pub tenant: String,
    /// The digest of the key that made the batch, until the batch ends.
    pub key: Option<KeyDigest>,
    /// Or else who had signed in to make it. A token lasts minutes and a batch a day, so the token is not kept.
    pub user: Option<String>,
    pub endpoint: String,
    pub input_file_id: String,
    pub completion_window: String,
    pub metadata: Option<BTreeMap<String, String>>,
    /// In seconds, for the output and error files.
    pub output_lifetime: Option<u64>,
    pub model: Option<String>,
    pub status: Status,
    /// Set while the lines that are left are being given their errors.
    pub halt: Option<Halt>,
    /// Set once every line has its result. The status becomes this when the files are in their place.
    pub ending: Option<Status>,
    pub errors: Vec<Flaw>,
    pub tally: Tally,
    pub output_file_id: Option<String>,
    pub error_file_id: Option<String>,
    pub created_at: u64,
    pub expires_at: u64,
    pub in_progress_at: Option<u64>,
    pub cancelling_at: Option<u64>,
    pub finalizing_at: Option<u64>,
    pub ended_at: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    #[default]
    Validating,
    InProgress,
    Finalizing,
    Cancelling,
    Completed,
    Failed,
    Expired,
    Cancelled,
}

/// Why a batch ends before all of its lines have been answered.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub struct Halt {
    pub ending: Status,
    /// The error of each line that is left.
    pub why: Flaw,
}

/// Why a batch or one of its lines failed.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Flaw {
    pub code: String,
    pub message: String,
    pub param: Option<String>,
    pub line: Option<u64>,
}

impl Flaw {
    pub fn new(code: &str, message: impl Into<String>) -> Self {
        Self { code: code.to_owned(), message: message.into(), param: None, line: None }
    }

    pub fn with_param(self, param: &str) -> Self {
        Self { param: Some(param.to_owned()), ..self }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Tally {
    pub counts: Counts,
    pub tokens: Tokens,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Counts {
    pub total: u64,
    pub completed: u64,
    pub failed: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Tokens {
    pub input: u64,
    pub cached: u64,
    pub output: u64,
    pub reasoning: u64,
}

impl Tally {
    /// A line that failed has no tokens.
    pub fn add(&mut self, tokens: Option<Tokens>) {
        let Some(tokens) = tokens else {
            self.counts.failed += 1;
            return;
        };
        self.counts.completed += 1;
        self.tokens.input = self.tokens.input.saturating_add(tokens.input);
        self.tokens.cached = self.tokens.cached.saturating_add(tokens.cached);
        self.tokens.output = self.tokens.output.saturating_add(tokens.output);
        self.tokens.reasoning = self.tokens.reasoning.saturating_add(tokens.reasoning);
    }
}

impl Batch {
    pub fn person(&self) -> Option<Person> {
        Some(Person::new(self.user.as_deref()?, &self.tenant))
    }

    /// False if it is too late for that.
    pub fn cancel(&mut self, now: u64) -> bool {
        if matches!(self.status, Status::Validating | Status::InProgress) {
            self.status = Status::Cancelling;
            self.cancelling_at = Some(now);
        }
        matches!(self.status, Status::Cancelling | Status::Cancelled)
    }

    /// A tenant that was told that its batch is being cancelled sees it end so, whatever else has happened.
    pub fn seal(&mut self, ending: Status, now: u64) {
        self.finalizing_at = Some(now);
        if self.status == Status::Cancelling {
            self.ending = Some(Status::Cancelled);
        } else {
            self.ending = Some(ending);
            self.status = Status::Finalizing;
        }
    }

    pub fn end(&mut self, now: u64) {
        self.status = self.ending.unwrap_or(self.status);
        self.ended_at.get_or_insert(now);
        self.key = None;
    }

    pub fn show(&self) -> Value {
        let ended_as = |status| self.ended_at.filter(|_| self.status == status);
        let published = |id: &Option<String>| id.clone().filter(|_| self.ended_at.is_some());
        let errors = if self.errors.is_empty() { Value::Null } else { json!({"object": "list", "data": self.errors}) };
        let tokens = self.tally.tokens;
        json!({
            "id": self.id,
            "object": "batch",
            "endpoint": self.endpoint,
            "model": self.model,
            "errors": errors,
            "input_file_id": self.input_file_id,
            "completion_window": self.completion_window,
            "status": self.status,
            "output_file_id": published(&self.output_file_id),
            "error_file_id": published(&self.error_file_id),
            "created_at": self.created_at,
            "in_progress_at": self.in_progress_at,
            "expires_at": self.expires_at,
            "finalizing_at": self.finalizing_at,
            "completed_at": ended_as(Status::Completed),
            "failed_at": ended_as(Status::Failed),
            "expired_at": ended_as(Status::Expired),
            "cancelling_at": self.cancelling_at,
            "cancelled_at": ended_as(Status::Cancelled),
            "request_counts": self.tally.counts,
            "usage": {
                "input_tokens": tokens.input,
                "input_tokens_details": {"cached_tokens": tokens.cached},
                "output_tokens": tokens.output,
                "output_tokens_details": {"reasoning_tokens": tokens.reasoning},
                "total_tokens": tokens.input.saturating_add(tokens.output),
            },
            "metadata": self.metadata,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cancel_that_was_accepted_outranks_a_completion() {
        let mut batch = Batch::default();
        assert!(batch.cancel(1));
        batch.seal(Status::Completed, 2);
        batch.end(3);
        let shown = batch.show();
        assert_eq!((&shown["status"], &shown["cancelled_at"]), (&json!("cancelled"), &json!(3)));
        assert!(shown["completed_at"].is_null());
    }

    #[test]
    fn a_sealed_batch_cannot_be_cancelled_and_names_no_file_yet() {
        let mut batch = Batch { output_file_id: Some("file-1".into()), ..Batch::default() };
        batch.seal(Status::Completed, 2);
        assert!(!batch.cancel(3));
        assert!(batch.show()["output_file_id"].is_null());
    }
}
