//! What all the lines of one running batch need.

use std::sync::Arc;

use shard::Gateway;
use shard::api::error::{ApiError, Code};
use shard::table::tenant::Caller;

use crate::batches::batch::Batch;
use crate::batches::context::Context;
use crate::batches::id;
use crate::batches::input::{Input, Position};
use crate::batches::results::{Results, Subject};
use crate::batches::store::Claim;

pub struct Work {
    pub context: Arc<Context>,
    /// The files below are written only while this is held.
    pub claim: Arc<Claim>,
    /// As it was when the run began.
    pub batch: Batch,
    pub input: Input,
    pub results: Results,
}

impl Work {
    pub fn subject(&self, position: Position, custom_id: String) -> Subject {
        let batch = id::number(id::BATCH, &self.claim.id).expect("only a valid id is claimed");
        Subject { record_id: id::of_line(batch, position.number), number: position.number, custom_id }
    }
}

/// The caller that the batch's key or person stands for now.
pub fn authenticate(gateway: &Gateway, batch: &Batch) -> Result<Caller, ApiError> {
    if let Some(person) = batch.person() {
        if gateway.table.load().sign_in.is_none() {
            return Err(ApiError::new(Code::InvalidApiKey, "The gateway no longer takes tokens."));
        }
        return gateway.keys.load().admit(&person);
    }
    let caller = gateway.keys.load().authenticate(&[batch.key])?.clone();
    if *caller.tenant.name != batch.tenant {
        return Err(ApiError::new(Code::InvalidApiKey, "The API key is no longer this tenant's."));
    }
    Ok(caller)
}
