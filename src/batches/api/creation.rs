//! Makes a batch. Its file is checked later, by the gateway that claims it.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use serde_json::Value;
use shard::api::error::{ApiError, Code};

use super::call::{Call, Failure, invalid};
use super::{files, limits};
use crate::batches::batch::Batch;
use crate::batches::file::INPUT_PURPOSE;
use crate::batches::id;
use crate::batches::store::{LockedShelf, Shelf};

const ENDPOINTS: [&str; 4] = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings"];
const WINDOWS: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(7 * 86_400);
const MAX_WINDOW_BYTES: usize = 32;
const MAX_BODY_BYTES: usize = 128 << 10;
const MAX_OPEN_BATCHES: usize = 100;
/// Beyond this, a tenant's oldest batch is forgotten before `keep` is up. Its files stay.
const MAX_BATCHES: usize = 10_000;
/// OpenAI's.
const MAX_METADATA_PAIRS: usize = 16;
const MAX_METADATA_KEY_CHARS: usize = 64;
const MAX_METADATA_VALUE_CHARS: usize = 512;

pub async fn create(call: &mut Call) -> Result<Value, Failure> {
    let asked = parse(&read_body(call).await?)?;
    let user = call.inquiry.user.as_deref().map(str::to_owned);
    let batch = Batch { tenant: call.inquiry.tenant.name.to_string(), key: call.inquiry.key, user, ..asked };
    let max_per_tenant = call.context.max_per_tenant();
    let add = move |shelf: &Shelf| {
        let shelf = shelf.lock()?;
        if files::find(&shelf, &batch.input_file_id)?.purpose != INPUT_PURPOSE {
            return Err(invalid("input_file_id", "a file that was uploaded with the purpose `batch`"));
        }
        limits::free_bytes(&shelf, max_per_tenant)?;
        make_room(&shelf)?;
        shelf.add_batch(&batch)?;
        Ok(batch.show())
    };
    let shown = call.on_shelf(add).await?;
    call.context.changed.notify_one();
    Ok(shown)
}

async fn read_body(call: &mut Call) -> Result<Value, Failure> {
    let mut body = call.body();
    let mut bytes = Vec::new();
    while let Some(piece) = body.read().await? {
        if bytes.len() + piece.len() > MAX_BODY_BYTES {
            let message = format!("The body is over {MAX_BODY_BYTES} bytes. The requests belong in the file.");
            return Err(ApiError::new(Code::BodyTooLarge, message).into());
        }
        bytes.extend_from_slice(&piece);
    }
    match serde_json::from_slice(&bytes) {
        Ok(object @ Value::Object(_)) => Ok(object),
        _ => Err(ApiError::new(Code::InvalidJson, "The body is not a JSON object.").into()),
    }
}

fn parse(body: &Value) -> Result<Batch, Failure> {
    let input_file_id = body["input_file_id"].as_str().ok_or_else(|| invalid("input_file_id", "a file's id"))?;
    let Some(endpoint) = ENDPOINTS.into_iter().find(|endpoint| body["endpoint"] == *endpoint) else {
        return Err(invalid("endpoint", &format!("one of {}", ENDPOINTS.join(", "))));
    };
    let window_text =
        body["completion_window"].as_str().filter(|text| text.len() <= MAX_WINDOW_BYTES).unwrap_or_default();
    let Some(window) = humantime::parse_duration(window_text).ok().filter(|window| WINDOWS.contains(window)) else {
        return Err(invalid("completion_window", "`24h`, or another duration from `1s` to `7d`"));
    };
    let mut output_lifetime = None;
    let expiry = &body["output_expires_after"];
    if !expiry.is_null() {
        let seconds = limits::lifetime("output_expires_after", expiry["anchor"].as_str(), expiry["seconds"].as_u64())?;
        output_lifetime = Some(seconds);
    }
    let created_at = id::unix_now();
    Ok(Batch {
        id: id::new(id::BATCH)?,
        endpoint: endpoint.to_owned(),
        input_file_id: input_file_id.to_owned(),
        completion_window: window_text.to_owned(),
        metadata: parse_metadata(&body["metadata"])?,
        output_lifetime,
        created_at,
        expires_at: created_at + window.as_secs(),
        ..Batch::default()
    })
}

fn parse_metadata(metadata: &Value) -> Result<Option<BTreeMap<String, String>>, Failure> {
    let fits = |(key, value): (&String, &String)| {
        key.chars().count() <= MAX_METADATA_KEY_CHARS && value.chars().count() <= MAX_METADATA_VALUE_CHARS
    };
    match serde_json::from_value::<Option<BTreeMap<String, String>>>(metadata.clone()) {
        Ok(None) => Ok(None),
        Ok(Some(pairs)) if pairs.len() <= MAX_METADATA_PAIRS && pairs.iter().all(fits) => Ok(Some(pairs)),
        _ => {
            let expected = format!(
                "up to {MAX_METADATA_PAIRS} strings of up to {MAX_METADATA_VALUE_CHARS} characters, \
                 under keys of up to {MAX_METADATA_KEY_CHARS}"
            );
            Err(invalid("metadata", &expected))
        }
    }
}

fn make_room(shelf: &LockedShelf) -> Result<(), Failure> {
    if shelf.open_batches()? >= MAX_OPEN_BATCHES {
        let message = format!("This tenant has {MAX_OPEN_BATCHES} batches that have not ended, which is the most.");
        return Err(ApiError::new(Code::TooManyBatches, message).into());
    }
    let ids = shelf.batch_ids()?;
    if ids.len() < MAX_BATCHES {
        return Ok(());
    }
    let has_ended = |id: &&String| matches!(shelf.batch(id), Ok(Some(Batch { ended_at: Some(_), .. })));
    if let Some(oldest) = ids.iter().find(has_ended) {
        shelf.delete_batch(oldest)?;
    }
    Ok(())
}
