//! Judges one token by the provider's keys and the settings.

use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, AlgorithmFamily, Validation};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use shard::api::error::{ApiError, quote};
use shard::table::sign_in::{expired, refusal};

use super::keys::SigningKeys;
use crate::config::SignInConfig;

/// With 200 groups, a token has about 11 KB.
pub const MAX_TOKEN_BYTES: usize = 16 << 10;
/// For a subject, as in OpenID Connect Core §2, and for a tenant.
const MAX_NAME_BYTES: usize = 255;
/// A new token must work although the provider's clock is a little ahead. Expiry gets no such leeway.
const CLOCK_LEEWAY_SECONDS: u64 = 60;

pub enum Rejection {
    /// The provider may have a new key.
    UnknownKey,
    Final(ApiError),
}

impl From<ApiError> for Rejection {
    fn from(error: ApiError) -> Self {
        Self::Final(error)
    }
}

/// What a good token says.
pub struct Claims {
    pub subject: String,
    pub expires: SystemTime,
    all: Value,
}

/// The library's header has no place for an algorithm that it does not know, which a refusal should name.
#[derive(Deserialize)]
struct Header {
    alg: String,
    kid: Option<String>,
}

pub fn verify(token: &[u8], config: &SignInConfig, keys: &SigningKeys) -> Result<Claims, Rejection> {
    if token.len() > MAX_TOKEN_BYTES {
        return Err(refusal("malformed_token", format!("The token is over {MAX_TOKEN_BYTES} bytes.")).into());
    }
    let Header { alg, kid } = read_part(token, 0)?;
    let Some(algorithm) = alg.parse().ok().filter(|own: &Algorithm| own.family() != AlgorithmFamily::Hmac) else {
        return Err(refusal("bad_algorithm", format!("The token's algorithm {} is not accepted.", quote(&alg))).into());
    };
    // These two come before the key, which a foreign or an old token would have us fetch in vain.
    let unverified: Value = read_part(token, 1)?;
    if unverified["iss"] != config.issuer {
        return Err(refusal("wrong_issuer", format!("The token's issuer is not `{}`.", config.issuer)).into());
    }
    let expires = check_expiry(&unverified)?;
    let named = || keys.named(kid.as_deref());
    let Some(signing) = named().find(|key| key.algorithms.contains(&algorithm)) else {
        if named().next().is_none() {
            return Err(Rejection::UnknownKey);
        }
        return Err(refusal("bad_algorithm", format!("The token's signing key is not for {alg}.")).into());
    };

    let mut validation = Validation::new(algorithm);
    validation.set_required_spec_claims(&["iss", "aud", "exp", "sub"]);
    validation.set_issuer(&[&config.issuer]);
    validation.set_audience(&[&config.audience]);
    validation.validate_nbf = true;
    validation.leeway = CLOCK_LEEWAY_SECONDS;
    match jsonwebtoken::decode(token, &signing.key, &validation) {
        Ok(decoded) => Ok(Claims::new(decoded.claims, expires)?),
        // With no `kid`, this is all that shows of a new key.
        Err(error) if kid.is_none() && matches!(error.kind(), ErrorKind::InvalidSignature) => {
            Err(Rejection::UnknownKey)
        }
        Err(error) => Err(explain(error.kind(), config).into()),
    }
}

fn read_part<T: DeserializeOwned>(token: &[u8], index: usize) -> Result<T, ApiError> {
    let part = token.split(|byte| *byte == b'.').nth(index).ok_or_else(malformed)?;
    let json = BASE64_URL_SAFE_NO_PAD.decode(part).map_err(|_| malformed())?;
    serde_json::from_slice(&json).map_err(|_| malformed())
}

fn check_expiry(claims: &Value) -> Result<SystemTime, ApiError> {
    let since_epoch = claims["exp"].as_f64().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    match since_epoch.and_then(|time| SystemTime::UNIX_EPOCH.checked_add(time)) {
        Some(expires) if SystemTime::now() < expires => Ok(expires),
        Some(_) => Err(expired()),
        None => Err(bad_claim("exp")),
    }
}

fn explain(error: &ErrorKind, config: &SignInConfig) -> ApiError {
    match error {
        ErrorKind::InvalidSignature => refusal("bad_signature", "The token's signature is not valid."),
        ErrorKind::ImmatureSignature => refusal("early_token", "The token is not valid yet."),
        ErrorKind::InvalidAudience => {
            refusal("wrong_audience", format!("The token's audience does not include `{}`.", config.audience))
        }
        ErrorKind::MissingRequiredClaim(name) | ErrorKind::InvalidClaimFormat(name) => bad_claim(name),
        _ => malformed(),
    }
}

fn malformed() -> ApiError {
    refusal("malformed_token", "The token is not a well-formed JWT.")
}

fn bad_claim(name: &str) -> ApiError {
    refusal("bad_claim", format!("The token's `{name}` is missing or not valid."))
}

impl Claims {
    fn new(all: Value, expires: SystemTime) -> Result<Self, ApiError> {
        let subject = as_name(&all["sub"]).ok_or_else(|| bad_claim("sub"))?.to_owned();
        Ok(Self { subject, expires, all })
    }

    /// A list is how many providers give even one value. Of several, no choice would be sure to bill the right tenant.
    pub fn tenant(&self, claim: &str) -> Result<&str, ApiError> {
        match self.values(claim) {
            [only] => as_name(only).ok_or_else(|| bad_claim(claim)),
            [] => Err(refusal("bad_claim", format!("The token has no `{claim}` to name its tenant."))),
            _ => Err(refusal("bad_claim", format!("The token's `{claim}` names more than one tenant."))),
        }
    }

    pub fn is_admin(&self, config: &SignInConfig) -> bool {
        self.values(&config.groups_claim).iter().any(|group| config.admin_groups.iter().any(|admins| group == admins))
    }

    /// A name with dots is a path into the claims, unless it is a claim itself, as a URL may be.
    fn values(&self, claim: &str) -> &[Value] {
        let nested = || claim.split('.').fold(&self.all, |value, part| &value[part]);
        match self.all.get(claim).unwrap_or_else(nested) {
            Value::Null => &[],
            Value::Array(values) => values,
            value => std::slice::from_ref(value),
        }
    }
}

fn as_name(value: &Value) -> Option<&str> {
    let is_plain = |name: &&str| (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control);
    value.as_str().filter(is_plain)
}
