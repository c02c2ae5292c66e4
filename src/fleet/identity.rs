//! Which release of vLLM a replica runs, and what kind of model.

use shard::vllm::{KINDS, path};

use super::probe::{ProbeError, Prober};

#[derive(Clone, Default)]
pub struct Identity {
    /// As it is written, such as `0.33.0+cpu`.
    pub version: Option<String>,
    pub kind: Option<&'static str>,
}

impl Identity {
    /// Fails only if the replica does not answer. What it does not say stays unknown.
    pub async fn ask(prober: &Prober) -> Result<Self, ProbeError> {
        let version = match prober.get(path::VERSION).await {
            Ok((_, page)) => serde_json::from_slice(&page).unwrap_or_default(),
            Err(ProbeError::Status(..)) => serde_json::Value::Null,
            Err(error) => return Err(error),
        };
        let version = version["version"].as_str().map(|text| text.chars().take(64).collect());
        for (route, kind) in KINDS {
            // A GET changes nothing, and is refused differently where the route exists.
            match prober.get(route).await {
                Err(ProbeError::Status(405, _)) => return Ok(Self { version, kind: Some(kind) }),
                Ok(_) | Err(ProbeError::Status(..)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(Self { version, kind: None })
    }

    /// vLLM lets a request choose its engine only on the routes that generate.
    pub fn heeds_rank(&self) -> bool {
        matches!(self.kind, None | Some("generate" | "transcribe"))
    }

    pub fn is_older_than(&self, release: (u32, u32)) -> bool {
        // A build from a checkout without tags calls itself `0.1.dev…`, which says nothing of its age.
        self.release().is_some_and(|own| own > (0, 1) && own < release)
    }

    /// The major and the minor number.
    fn release(&self) -> Option<(u32, u32)> {
        let mut numbers = self.version.as_ref()?.trim_start_matches('v').split('.');
        let major = numbers.next()?.parse().ok()?;
        let minor = numbers.next()?.parse().ok()?;
        Some((major, minor))
    }
}
