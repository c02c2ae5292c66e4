//! Keeps a tenant's work apart from the others' inside the engine, which knows no tenants.

use serde_json::Value;

use crate::api::call::{Call, Change, Replacement};
use crate::api::error::{ApiError, Code};
use crate::api::route::Form;
use crate::api::uuids;
use crate::table::pool::Pool;
use crate::table::tenant::Tenant;
use crate::vllm::{OLDEST_VERSION, SESSION_FIELD};

/// Far more media than any model takes in one request.
const MAX_UUIDS: usize = 4096;

/// The edits that make a call private to its tenant.
#[derive(Default)]
pub struct Isolation {
    pub cache_salt: Option<String>,
    pub changes: Vec<Change>,
    pub replacements: Vec<Replacement>,
}

impl Isolation {
    pub fn of(call: &Call, pool: &Pool, tenant: &Tenant) -> Result<Self, ApiError> {
        let mut isolation = Self::default();
        if call.route.form == Some(Form::Audio) {
            return Ok(isolation);
        }
        let fields = call.fields();
        // Counting tokens uses no cached prefix, but it does use cached media.
        isolation.replacements = private_uuids(call, tenant)?;
        if call.route.form.is_some() {
            isolation.cache_salt = tenant.cache_salt(fields.string("cache_salt")?.as_deref());
        }
        if let Some(salt) = &isolation.cache_salt {
            let is_messages = call.route.form == Some(Form::Messages);
            if is_messages && pool.dispatch.replicas.load().ignores_messages_salt {
                return Err(too_old());
            }
            isolation.changes.push(Change::set("cache_salt", format_args!("\"{salt}\"")));
        }
        let session = fields.get(SESSION_FIELD);
        if session.is_string() {
            let session = session.word().unwrap_or(session.0.into());
            isolation.changes.push(Change::set(SESSION_FIELD, Value::from(tenant.private_id(session.as_bytes()))));
        }
        Ok(isolation)
    }
}

fn too_old() -> ApiError {
    let (major, minor) = OLDEST_VERSION;
    let message = format!(
        "This model's vLLM is older than {major}.{minor}, and cannot keep tenants' caches apart on the Messages API."
    );
    ApiError::new(Code::IsolationNotSupported, message)
}

/// vLLM keys its cache of media by the `uuid` alone, and answers about whatever it has under that key.
fn private_uuids(call: &Call, tenant: &Tenant) -> Result<Vec<Replacement>, ApiError> {
    let mut found = Vec::new();
    uuids::find(call.fields(), &mut |uuid| {
        if found.len() <= MAX_UUIDS {
            found.push(uuid);
        }
    });
    if found.len() > MAX_UUIDS {
        return Err(ApiError::new(Code::InvalidField, format!("At most {MAX_UUIDS} parts may have a `uuid`.")));
    }
    let mut replacements = Vec::new();
    for uuid in found {
        let chosen = uuid.word().unwrap_or(uuid.0.into());
        let private = tenant.private_id(chosen.as_bytes());
        replacements.push(Replacement { place: call.place_of(uuid), json: format!("\"{private}\"") });
    }
    replacements.sort_by_key(|replacement| replacement.place.start);
    Ok(replacements)
}
