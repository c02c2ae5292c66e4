//! The JSON API for keys, tenants and the audit. Every error names its field, and has changed nothing.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::rejection::{BytesRejection, PathRejection};
use axum::extract::{Path, State};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, put};
use axum::{Extension, Json, Router};
use serde_json::{Value, json};

use super::Admin;
use super::query::InQuery;
use crate::config::Mistake;
use crate::tenants::changes::Rejection;
use crate::tenants::secret::id_in;
use crate::tenants::{Actor, ItsKeys};

type ApiReply = Result<Json<Value>, Rejection>;
type NameInPath = Result<Path<String>, PathRejection>;
type Body = Result<Bytes, BytesRejection>;

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct KeysQuery {
    tenant: Option<String>,
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct RevocationQuery {
    #[serde(default)]
    keep_its_keys: bool,
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct AuditQuery {
    tenant: Option<String>,
    #[serde(default)]
    after: String,
}

pub fn routes() -> Router<Arc<Admin>> {
    Router::new()
        .route("/audit", get(list_audit))
        .route("/keys", get(list_keys).post(add_key))
        .route("/keys/{key_id}", delete(revoke_key).patch(set_key))
        .route("/tenants", get(list_tenants))
        .route("/tenants/{name}", put(set_tenant).patch(set_tenant).delete(remove_tenant))
}

async fn list_keys(State(admin): State<Arc<Admin>>, InQuery(query): InQuery<KeysQuery>) -> ApiReply {
    Ok(Json(admin.running.tenants.list_keys(query.tenant.as_deref())))
}

async fn list_audit(State(admin): State<Arc<Admin>>, InQuery(query): InQuery<AuditQuery>) -> ApiReply {
    admin.running.tenants.list_audit(query.tenant.as_deref(), &query.after).map(Json)
}

async fn add_key(State(admin): State<Arc<Admin>>, Extension(actor): Extension<Actor>, body: Body) -> ApiReply {
    let request = read(body)?;
    run_to_end(async move { admin.running.tenants.add_key(&actor, &request).await }).await
}

async fn set_key(
    State(admin): State<Arc<Admin>>,
    Extension(actor): Extension<Actor>,
    key: NameInPath,
    body: Body,
) -> ApiReply {
    let id = read_key_id(key)?;
    let patch = read(body)?;
    run_to_end(async move { admin.running.tenants.set_key(&actor, &id, &patch).await }).await
}

async fn revoke_key(
    State(admin): State<Arc<Admin>>,
    Extension(actor): Extension<Actor>,
    key: NameInPath,
    InQuery(query): InQuery<RevocationQuery>,
) -> ApiReply {
    let id = read_key_id(key)?;
    let its_keys = if query.keep_its_keys { ItsKeys::Keep } else { ItsKeys::Revoke };
    run_to_end(async move { admin.running.tenants.revoke_key(&actor, &id, its_keys).await }).await
}

fn read_key_id(key: NameInPath) -> Result<String, Rejection> {
    let Path(key) = key.map_err(|error| invalid("key_id", error))?;
    Ok(id_in(&key))
}

async fn list_tenants(State(admin): State<Arc<Admin>>) -> Json<Value> {
    Json(admin.running.tenants.list_tenants())
}

async fn set_tenant(
    State(admin): State<Arc<Admin>>,
    Extension(actor): Extension<Actor>,
    method: Method,
    name: NameInPath,
    body: Body,
) -> ApiReply {
    let Path(name) = name.map_err(|error| invalid("name", error))?;
    let table = read(body)?;
    let replaces_all = method == Method::PUT;
    run_to_end(async move { admin.running.tenants.set_tenant(&actor, &name, &table, replaces_all).await }).await
}

async fn remove_tenant(
    State(admin): State<Arc<Admin>>,
    Extension(actor): Extension<Actor>,
    name: NameInPath,
) -> ApiReply {
    let Path(name) = name.map_err(|error| invalid("name", error))?;
    run_to_end(async move { admin.running.tenants.remove_tenant(&actor, &name).await }).await
}

/// A caller that hangs up must not leave a change stored but not logged.
async fn run_to_end(change: impl Future<Output = Result<Value, Rejection>> + Send + 'static) -> ApiReply {
    match tokio::spawn(change).await {
        Ok(outcome) => outcome.map(Json),
        Err(error) => Err(Rejection::Failed(error.into())),
    }
}

/// Reads JSON whatever the `Content-Type`, since `curl -d` sends another.
fn read(body: Body) -> Result<Value, Rejection> {
    let body = body.map_err(|error| invalid("body", error))?;
    let json = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body);
    let table = serde_json::from_slice(json)
        .map_err(|error| invalid("body", format_args!("the body is not a JSON object: {error}")))?;
    Ok(Value::Object(table))
}

fn invalid(field: &str, cause: impl ToString) -> Rejection {
    Rejection::Invalid(Mistake::new(field, cause.to_string()))
}

impl IntoResponse for Rejection {
    fn into_response(self) -> Response {
        let (status, code, Mistake { key, message }) = match self {
            Self::Invalid(mistake) => (StatusCode::BAD_REQUEST, "invalid_field", mistake),
            Self::Unknown(mistake) => (StatusCode::NOT_FOUND, "not_found", mistake),
            Self::Conflict(mistake) => (StatusCode::CONFLICT, "conflict", mistake),
            Self::Failed(error) => {
                (StatusCode::SERVICE_UNAVAILABLE, "state_unavailable", Mistake::new("state", format!("{error:#}")))
            }
        };
        (status, Json(json!({"error": {"message": message, "param": key, "code": code}}))).into_response()
    }
}
