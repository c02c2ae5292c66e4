//! The LoRA adapters that a replica knows by name. The engine decides which of them are in a slot.

use std::path::Path;
use std::sync::Arc;

use hyper::StatusCode;

use super::Settings;
use super::error::ApiError;
use super::words::fingerprint;
use crate::engine::AdapterId;

const MAX_ADAPTERS: usize = 4096;

pub(super) struct Adapter {
    pub name: String,
    pub path: String,
    /// vLLM's `lora_id`.
    pub number: u64,
    /// Depends on name and path alone, so a reload from the same path finds its old blocks, as in vLLM.
    pub id: AdapterId,
}

#[derive(Default)]
pub(super) struct Adapters {
    /// A request keeps its adapter, and so runs on after an unload.
    loaded: Vec<Arc<Adapter>>,
    loads: u64,
}

impl Adapters {
    pub fn all(&self) -> &[Arc<Adapter>] {
        &self.loaded
    }

    pub fn find(&self, name: &str) -> Option<Arc<Adapter>> {
        self.loaded.iter().find(|adapter| adapter.name == name).cloned()
    }

    pub fn load(&mut self, settings: &Settings, name: &str, path: &str, in_place: bool) -> Result<(), ApiError> {
        let refuse = |message: String| Err(ApiError::new(StatusCode::BAD_REQUEST, "InvalidUserInput", message));
        let previous = self.find(name);
        if name.is_empty() || path.is_empty() {
            return refuse("Both 'lora_name' and 'lora_path' must be provided.".into());
        }
        if name == settings.model {
            return refuse(format!("The lora adapter '{name}' conflicts with a served base model."));
        }
        if previous.is_some() && !in_place {
            return refuse(format!(
                "The lora adapter '{name}' has already been loaded. \
                 If you want to load the adapter in place, set 'load_inplace' to True."
            ));
        }
        if previous.is_none() && self.loaded.len() == MAX_ADAPTERS {
            return refuse(format!("The simulator holds at most {MAX_ADAPTERS} adapters."));
        }
        if settings.check_lora_paths && !Path::new(path).exists() {
            return Err(ApiError::not_found(format!("Loading lora {name} failed: No adapter found for {path}")));
        }
        self.loads += 1;
        let number = previous.map_or(self.loads, |adapter| adapter.number);
        let id = fingerprint(&format!("{name}\0{path}"));
        self.loaded.retain(|adapter| adapter.name != name);
        self.loaded.push(Arc::new(Adapter { name: name.to_owned(), path: path.to_owned(), number, id }));
        Ok(())
    }

    pub fn unload(&mut self, name: &str) -> Result<(), ApiError> {
        let index = self.loaded.iter().position(|adapter| adapter.name == name);
        let index = index.ok_or_else(|| ApiError::not_found(format!("The lora adapter '{name}' cannot be found.")))?;
        self.loaded.remove(index);
        Ok(())
    }
}
