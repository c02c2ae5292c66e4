//! A route's query. A bad one gets a JSON error, as a bad body does.

use axum::extract::{FromRequestParts, Query};
use axum::http::request::Parts;
use serde::de::DeserializeOwned;

use crate::config::Mistake;
use crate::tenants::changes::Rejection;

pub struct InQuery<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for InQuery<T> {
    type Rejection = Rejection;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Rejection> {
        match Query::try_from_uri(&parts.uri) {
            Ok(Query(query)) => Ok(Self(query)),
            Err(error) => Err(Rejection::Invalid(Mistake::new("query", error.to_string()))),
        }
    }
}
