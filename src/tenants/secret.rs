//! New API keys, and the ids of those that are given.

use anyhow::{Result, anyhow};
use ring::rand::{SecureRandom, SystemRandom};
use shard::table::keys::key_id;
use shard::wire::digest::{hex, sha256};

pub fn new_key() -> Result<String> {
    let mut random = [0; 24];
    SystemRandom::new().fill(&mut random).map_err(|_| anyhow!("the system gives no random numbers"))?;
    // The prefix lets secret scanners and people recognise a key.
    Ok(format!("sk-exp-{}", hex(&random)))
}

/// Someone who has found a leaked key has the key itself, and not its id. Either will do.
pub fn id_in(id_or_key: &str) -> String {
    let text = id_or_key.trim();
    let id_of_text = key_id(&sha256(text.as_bytes()));
    let is_id = text.len() == id_of_text.len() && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    if is_id { text.to_lowercase() } else { id_of_text }
}
