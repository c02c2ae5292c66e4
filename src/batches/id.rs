//! The ids of files, batches and lines. Each starts with its time, so they sort by age.

use std::io;
use std::time::SystemTime;

use rustix::rand::{GetRandomFlags, getrandom};
use shard::reporting::record::{new_id, time_in};

pub const FILE: &str = "file-";
pub const BATCH: &str = "batch_";

pub fn new(prefix: &str) -> io::Result<String> {
    let mut random = [0; 16];
    getrandom(&mut random, GetRandomFlags::empty())?;
    Ok(format!("{prefix}{:032x}", new_id(SystemTime::now(), u128::from_le_bytes(random))))
}

/// Only text that passes here may become part of a path.
pub fn number(prefix: &str, id: &str) -> Option<u128> {
    let digits = id.strip_prefix(prefix)?;
    let is_ours = digits.len() == 32 && digits.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    if is_ours { u128::from_str_radix(digits, 16).ok() } else { None }
}

/// The id of a line's result and of its usage record, which is the same on every gateway.
pub fn of_line(batch: u128, line: u64) -> u128 {
    new_id(time_in(batch), batch.wrapping_add(line.into()))
}

pub fn unix_now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_spelling_is_an_id() {
        let id = new(FILE).unwrap();
        assert!(number(FILE, &id).is_some());
        for other in
            [&id[..id.len() - 1], "file-../../../../../../../../../../ab", "file-+0000000000000000000000000000001"]
        {
            assert_eq!(number(FILE, other), None, "{other}");
        }
        assert_eq!(number(BATCH, &id), None);
    }

    #[test]
    fn a_line_keeps_its_batchs_time() {
        let batch = new_id(SystemTime::now(), u128::MAX);
        assert_eq!(time_in(of_line(batch, 7)), time_in(batch));
        assert_ne!(of_line(batch, 7), of_line(batch, 8));
    }
}
