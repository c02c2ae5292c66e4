//! A tenant's `key_sha256`.

use std::str::FromStr;

use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use shard::wire::digest::{KeyDigest, hex};

/// A key's SHA-256 in hexadecimal, in either case.
#[derive(Clone, Debug, PartialEq)]
pub struct Digest(pub KeyDigest);

impl FromStr for Digest {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // `sha256sum` puts a file's name after the digest.
        let mut words = text.split_whitespace();
        let digits: Option<Vec<u32>> =
            words.next().unwrap_or_default().chars().map(|digit| digit.to_digit(16)).collect();
        if words.any(|word| word.chars().filter(char::is_ascii_hexdigit).count() >= 64) {
            return Err("each digest needs its own quotes, as in [\"…\", \"…\"]");
        }
        // The text is not repeated, since the usual mistake is to paste the key itself.
        let digits = digits
            .filter(|digits| digits.len() == 64)
            .ok_or("a digest is 64 hexadecimal digits; `expediter key` makes a key and its digest")?;
        Ok(Self(std::array::from_fn(|index| (digits[2 * index] * 16 + digits[2 * index + 1]) as u8)))
    }
}

/// Takes one digest as well as a list. An error is raised inside its item, so that it has that item's line.
pub(super) fn digests<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Digest>, D::Error> {
    struct OneOrMany;

    impl<'de> Visitor<'de> for OneOrMany {
        type Value = Vec<Digest>;

        fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
            formatter.write_str("a list of digests")
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
            Ok(vec![text.parse().map_err(E::custom)?])
        }

        fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
            Vec::deserialize(SeqAccessDeserializer::new(items))
        }
    }

    deserializer.deserialize_any(OneOrMany)
}

impl<'de> Deserialize<'de> for Digest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        super::values::from_text(deserializer, "a digest in quotes")
    }
}

impl serde::Serialize for Digest {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&hex(&self.0))
    }
}
