//! The provider's signing keys, and the algorithms that each may be used with.

use jsonwebtoken::jwk::{AlgorithmParameters, EllipticCurve, Jwk, KeyOperations, PublicKeyUse};
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, DecodingKeyKind};
use serde::Deserialize;
use serde_json::Value;

use super::crypto::without_leading_zeros;

const MIN_MODULUS_BYTES: usize = 2048 / 8;

#[derive(Default)]
pub struct SigningKeys(Vec<SigningKey>);

pub struct SigningKey {
    jwk: Jwk,
    pub algorithms: Vec<Algorithm>,
    pub key: DecodingKey,
}

impl SigningKeys {
    /// Passes over keys that are not for signatures, or of a kind that we cannot use (RFC 7517 §5).
    pub fn new(jwks: &[Value]) -> Self {
        Self(jwks.iter().filter_map(SigningKey::new).collect())
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The keys that a token with this `kid` may mean. A token needs none if there is only one key.
    pub fn named(&self, kid: Option<&str>) -> impl Iterator<Item = &SigningKey> {
        let is_only_key = kid.is_none() && self.0.len() == 1;
        self.0.iter().filter(move |own| is_only_key || own.jwk.common.key_id.as_deref() == kid)
    }

    pub fn has_all_of(&self, other: &Self) -> bool {
        other.0.iter().all(|key| self.0.iter().any(|own| own.jwk == key.jwk))
    }
}

impl SigningKey {
    fn new(json: &Value) -> Option<Self> {
        let jwk = Jwk::deserialize(json).ok()?;
        let is_for_signatures = matches!(jwk.common.public_key_use, None | Some(PublicKeyUse::Signature));
        let may_verify = jwk.common.key_operations.as_ref().is_none_or(|own| own.contains(&KeyOperations::Verify));
        if !is_for_signatures || !may_verify {
            return None;
        }
        let key = DecodingKey::from_jwk(&jwk).ok()?;
        if let DecodingKeyKind::RsaModulusExponent { n, .. } = key.kind()
            && without_leading_zeros(n).len() < MIN_MODULUS_BYTES
        {
            return None;
        }
        let mut algorithms = algorithms_for(&jwk.algorithm).to_vec();
        if let Some(name) = json["alg"].as_str() {
            let only: Algorithm = name.parse().ok()?;
            algorithms.retain(|algorithm| *algorithm == only);
        }
        (!algorithms.is_empty()).then_some(Self { jwk, algorithms, key })
    }
}

fn algorithms_for(key: &AlgorithmParameters) -> &'static [Algorithm] {
    match key {
        AlgorithmParameters::RSA(_) => AlgorithmFamily::Rsa.algorithms(),
        AlgorithmParameters::EllipticCurve(key) if key.curve == EllipticCurve::P256 => &[Algorithm::ES256],
        AlgorithmParameters::EllipticCurve(key) if key.curve == EllipticCurve::P384 => &[Algorithm::ES384],
        AlgorithmParameters::OctetKeyPair(key) if key.curve == EllipticCurve::Ed25519 => &[Algorithm::EdDSA],
        _ => &[],
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_public_keys_that_are_strong_and_meant_for_signatures_are_used() {
        let rsa = |more: Value| {
            let mut key = json!({"kty": "RSA", "n": "_".repeat(344), "e": "AQAB"});
            key.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
            SigningKey::new(&key).map(|key| key.algorithms)
        };
        assert_eq!(rsa(json!({})).unwrap().len(), 6);
        assert_eq!(rsa(json!({"alg": "PS256", "use": "sig"})), Some(vec![Algorithm::PS256]));
        for unusable in [
            json!({"use": "enc"}),
            json!({"key_ops": ["wrapKey"]}),
            json!({"alg": "RSA-OAEP"}),
            json!({"alg": "HS256"}),
            json!({"n": "_".repeat(172)}),
            json!({"kty": "oct", "k": "c2VjcmV0"}),
            json!({"kty": "new"}),
        ] {
            assert_eq!(rsa(unusable.clone()), None, "{unusable}");
        }
    }
}
