//! Lists, reads and cancels a tenant's batches.

use serde_json::Value;
use shard::api::error::{ApiError, Code, quote};

use super::call::{Call, Failure};
use super::listing::Listing;
use crate::batches::batch::Batch;
use crate::batches::id;
use crate::batches::store::Shelf;

const DEFAULT_LIMIT: usize = 20;
const MAX_LIMIT: usize = 100;

fn find(shelf: &Shelf, id: &str) -> Result<Batch, Failure> {
    let not_found = || ApiError::new(Code::BatchNotFound, format!("There is no batch {}.", quote(id)));
    Ok(shelf.batch(id)?.ok_or_else(not_found)?)
}

pub async fn list(call: &Call) -> Result<Value, Failure> {
    let listing = Listing::parse(&call.inquiry.query, DEFAULT_LIMIT, MAX_LIMIT)?;
    let list = move |shelf: &Shelf| {
        let show = |id: &str| Ok(shelf.batch(id)?.as_ref().map(Batch::show));
        Ok(listing.page(shelf.batch_ids()?, show)?)
    };
    call.on_shelf(list).await
}

pub async fn read(call: &Call, id: &str) -> Result<Value, Failure> {
    let id = id.to_owned();
    call.on_shelf(move |shelf| Ok(find(shelf, &id)?.show())).await
}

/// Whichever gateway runs the batch finds the new status at its next review.
pub async fn cancel(call: &Call, id: &str) -> Result<Value, Failure> {
    let id = id.to_owned();
    let cancel = move |shelf: &Shelf| {
        let shelf = shelf.lock()?;
        let mut batch = find(&shelf, &id)?;
        if !batch.cancel(id::unix_now()) {
            return Err(ApiError::new(Code::BatchHasEnded, "The batch has ended, and cannot be cancelled.").into());
        }
        shelf.save_batch(&batch)?;
        Ok(batch.show())
    };
    let shown = call.on_shelf(cancel).await?;
    call.context.changed.notify_one();
    Ok(shown)
}
