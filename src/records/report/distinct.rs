//! Lets each id through once, exactly, in bounded memory.
//!
//! But for the time at their start, a shard's ids are consecutive numbers, so they are remembered as bitmaps of 512, and a billion
//! take about 170 MB. Any other id is remembered whole. Once memory is full nothing more is added to
//! it, and a record that it cannot speak for goes to a file chosen by a hash. All copies of an id
//! then share a file, and each file is later treated as an input of its own.

use std::fs::File;
use std::hash::Hash;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::time::{Duration, UNIX_EPOCH};

use ahash::{AHashMap, AHashSet, RandomState};
use anyhow::{Context, Result};
use shard::reporting::record::{new_id, time_in};

use super::totals::Item;

const PARTITIONS: usize = 128;
const BLOCK_WORDS: usize = 8;
const BLOCK_IDS: u128 = 64 * BLOCK_WORDS as u128;
/// What an entry costs at worst: while a table doubles, it has 3.4 slots for each.
const BLOCK_BYTES: u64 = 280;
const TEXT_OVERHEAD_BYTES: u64 = 80;
/// Since 1970: the times that an id of ours can start with.
const EARLIEST_TIME: Duration = Duration::from_secs(1_700_000_000);
const LATEST_TIME: Duration = Duration::from_secs(4_100_000_000);

pub struct Distinct {
    memory_bytes: u64,
    used_bytes: u64,
    blocks: AHashMap<u128, [u64; BLOCK_WORDS]>,
    texts: AHashSet<Box<[u8]>>,
    /// Differs at each level, so that a file which is still too large splits again.
    hasher: RandomState,
    partitions: [Option<BufWriter<File>>; PARTITIONS],
}

impl Distinct {
    pub fn new(memory_bytes: u64) -> Self {
        Self {
            memory_bytes,
            used_bytes: 0,
            blocks: AHashMap::new(),
            texts: AHashSet::new(),
            hasher: RandomState::new(),
            partitions: [const { None }; PARTITIONS],
        }
    }

    /// Passes on the first item with each id, now or in [`Self::finish`].
    pub fn offer(&mut self, id: &[u8], item: Item, pass: &mut impl FnMut(Item)) -> Result<()> {
        // There is always room for one, so every level makes progress.
        let has_room = self.used_bytes <= self.memory_bytes;
        let is_new = if let Some(number) = as_number(id).map(without_time) {
            let key = number / BLOCK_IDS;
            let block = match self.blocks.get_mut(&key) {
                Some(block) => block,
                None if has_room => {
                    self.used_bytes += BLOCK_BYTES;
                    self.blocks.entry(key).or_default()
                }
                None => return self.spill(key, id, item).with_context(spill_failed),
            };
            set_bit(block, (number % BLOCK_IDS) as usize)
        } else if self.texts.contains(id) {
            false
        } else if has_room {
            self.used_bytes += TEXT_OVERHEAD_BYTES + id.len() as u64;
            self.texts.insert(id.into())
        } else {
            return self.spill(id, id, item).with_context(spill_failed);
        };
        if is_new {
            pass(item);
        }
        Ok(())
    }

    pub fn finish(self, pass: &mut impl FnMut(Item)) -> Result<()> {
        // The next level gets this one's memory.
        drop(self.blocks);
        drop(self.texts);
        let mut id = Vec::new();
        for partition in self.partitions.into_iter().flatten() {
            let mut reader = reopen(partition).with_context(spill_failed)?;
            let mut level = Self::new(self.memory_bytes);
            while let Some(item) = read_back(&mut reader, &mut id).with_context(spill_failed)? {
                level.offer(&id, item, pass)?;
            }
            drop(reader);
            level.finish(pass)?;
        }
        Ok(())
    }

    fn spill(&mut self, key: impl Hash, id: &[u8], item: Item) -> io::Result<()> {
        let partition = self.hasher.hash_one(key) as usize % PARTITIONS;
        let file = match &mut self.partitions[partition] {
            Some(file) => file,
            none => none.insert(BufWriter::with_capacity(32 << 10, tempfile::tempfile()?)),
        };
        file.write_all(&(id.len() as u32).to_le_bytes())?;
        file.write_all(id)?;
        item.write_to(file)
    }
}

/// Returns whether the bit was clear.
fn set_bit(block: &mut [u64; BLOCK_WORDS], bit: usize) -> bool {
    let word = &mut block[bit / 64];
    let mask = 1 << (bit % 64);
    let was_clear = *word & mask == 0;
    *word |= mask;
    was_clear
}

fn reopen(partition: BufWriter<File>) -> io::Result<BufReader<File>> {
    let mut file = partition.into_inner()?;
    file.rewind()?;
    Ok(BufReader::with_capacity(256 << 10, file))
}

fn read_back(reader: &mut BufReader<File>, id: &mut Vec<u8>) -> io::Result<Option<Item>> {
    if reader.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let mut length = [0; 4];
    reader.read_exact(&mut length)?;
    id.resize(u32::from_le_bytes(length) as usize, 0);
    reader.read_exact(id)?;
    Item::read_from(reader).map(Some)
}

fn spill_failed() -> String {
    let folder = std::env::temp_dir();
    format!("cannot keep ids in {}; raise --memory, or set TMPDIR to a folder with room", folder.display())
}

/// Below its time, an id of ours has 80 bits that count from a random start, and tell it apart by themselves.
fn without_time(id: u128) -> u128 {
    let earliest = UNIX_EPOCH + EARLIEST_TIME;
    let is_ours = (earliest..UNIX_EPOCH + LATEST_TIME).contains(&time_in(id));
    if is_ours { new_id(earliest, id) } else { id }
}

/// Only the one spelling that the gateway writes, so that two strings never become one number.
fn as_number(id: &[u8]) -> Option<u128> {
    let digits = <&[u8; 32]>::try_from(id).ok()?;
    let mut number = 0;
    for byte in digits {
        let digit = match byte {
            b'0'..=b'9' => byte - b'0',
            b'a'..=b'f' => byte - b'a' + 10,
            _ => return None,
        };
        number = number << 4 | u128::from(digit);
    }
    Some(number)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use shard::reporting::record::Outcome;

    use super::*;

    fn item(input_tokens: u64) -> Item {
        Item {
            group: 7,
            outcome: Outcome::Failed,
            requests: 5,
            estimated: true,
            input_tokens,
            cached_tokens: Some(0),
            output_tokens: u64::MAX,
            audio_seconds: 3,
        }
    }

    #[test]
    fn the_first_of_each_id_passes_however_little_memory_there_is() {
        let mut random = fastrand::Rng::with_seed(3);
        for memory_bytes in [0, 2_000, 1 << 20] {
            let mut id = |_| match (random.u8(..4), random.u128(..600)) {
                (0, number) => format!("{:032x}", u128::MAX - number),
                (1, number) => format!("{:032X}", u128::MAX - number),
                (2, number) => format!("{:032x}", number << 100),
                (_, number) => format!("{number:x}"),
            };
            let ids: Vec<_> = (0..3_000).map(&mut id).collect();
            let mut distinct = Distinct::new(memory_bytes);
            let mut seen = HashSet::new();
            let mut passed = Vec::new();
            let mut expected = Vec::new();
            for (position, id) in (0..).zip(&ids) {
                distinct.offer(id.as_bytes(), item(position), &mut |item| passed.push(item)).unwrap();
                if seen.insert(id) {
                    expected.push(item(position));
                }
            }
            assert!(distinct.used_bytes <= memory_bytes + BLOCK_BYTES);
            distinct.finish(&mut |item| passed.push(item)).unwrap();
            passed.sort_by_key(|item| item.input_tokens);
            assert_eq!(passed, expected);
        }
    }

    #[test]
    fn consecutive_ids_take_under_a_byte_each() {
        let mut distinct = Distinct::new(20_000);
        let mut passed = 0;
        for number in 0..10_000 {
            let time = UNIX_EPOCH + Duration::from_secs(1_800_000_000 + number as u64);
            for id in [number, new_id(time, number)] {
                distinct.offer(format!("{id:032x}").as_bytes(), item(0), &mut |_| passed += 1).unwrap();
            }
        }
        assert!(passed == 20_000 && distinct.partitions.iter().all(Option::is_none));
    }
}
