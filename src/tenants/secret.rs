//! New API keys.

use anyhow::{Result, anyhow};
use ring::rand::{SecureRandom, SystemRandom};
use shard::wire::digest::hex;

pub fn new_key() -> Result<String> {
    let mut random = [0; 24];
    SystemRandom::new().fill(&mut random).map_err(|_| anyhow!("the system gives no random numbers"))?;
    // The prefix lets secret scanners and people recognise a key.
    Ok(format!("sk-exp-{}", hex(&random)))
}
