//! Reads one batch of vLLM's KV events: MessagePack `[time, [event, …], rank]`.
//!
//! An event is a map with a `type`. Token ids and salts travel in clear, so an error never holds any of the input.

use rmpv::Value;
use scheduler::blocks::BlockHash;
use scheduler::kv_events::{EngineHash, Event, Parent};

/// rmpv counts two for each level, and a real batch has six levels at most.
const MAX_DEPTH: usize = 32;
const MAX_BLOCK_SIZE: u64 = 1 << 16;
const MAX_MEDIUM_CHARACTERS: usize = 32;

/// The kinds of layer that keep every block of a prompt. The others keep a window, or one state.
const FULL_ATTENTION: [&str; 3] = ["full_attention", "mla_attention", "sink_full_attention"];

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("a batch has no valid `{0}`")]
pub struct MalformedBatch(&'static str);

/// Whose blocks a chain holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Owner<'a> {
    pub adapter: Option<&'a str>,
    pub salt: Option<&'a str>,
}

/// The events that bear on what the engine has cached. `root` gives the hash that an owner's chains start from.
/// `group` is the group of layers to follow, which this learns.
pub fn decode(
    mut payload: &[u8],
    group: &mut Option<u64>,
    root: impl Fn(Owner) -> BlockHash,
) -> Result<Vec<Event>, MalformedBatch> {
    let batch =
        rmpv::decode::read_value_with_max_depth(&mut payload, MAX_DEPTH).or(Err(MalformedBatch("MessagePack")))?;
    let mut events = Vec::new();
    for value in batch[1].as_array().ok_or(MalformedBatch("events"))? {
        let layer_kind = value["kv_cache_spec_kind"].as_str();
        if group.is_none() && layer_kind.is_some_and(|kind| FULL_ATTENTION.contains(&kind)) {
            *group = value["group_idx"].as_u64();
        }
        // An engine that names no kinds has its first group followed.
        let followed = if group.is_none() && layer_kind.is_none() { Some(0) } else { *group };
        match value["type"].as_str().ok_or(MalformedBatch("type"))? {
            "BlockStored" if is_followed(value, followed) && !is_on_gpu(value) => events.push(Event::Offloaded {
                medium: medium(value),
                hashes: list(value, "block_hashes", hash)?,
                block_size: value["block_size"].as_u64().unwrap_or(0).min(MAX_BLOCK_SIZE) as usize,
            }),
            "BlockRemoved" if is_followed(value, followed) && !is_on_gpu(value) => {
                events.push(Event::Dropped { medium: medium(value), hashes: list(value, "block_hashes", hash)? });
            }
            "BlockStored" if is_followed(value, followed) => {
                if let Some(event) = stored(value, &root)? {
                    events.push(event);
                }
            }
            "BlockRemoved" if is_followed(value, followed) => {
                events.push(Event::Removed(list(value, "block_hashes", hash)?));
            }
            // What came before no longer matters, so a batch sweeps the map once at most.
            "AllBlocksCleared" => events = vec![Event::Cleared],
            _ => {}
        }
    }
    Ok(events)
}

fn list<T>(event: &Value, name: &'static str, read: impl Fn(&Value) -> Option<T>) -> Result<Vec<T>, MalformedBatch> {
    let items = event[name].as_array().ok_or(MalformedBatch(name))?;
    items.iter().map(|item| read(item).ok_or(MalformedBatch(name))).collect()
}

fn is_on_gpu(event: &Value) -> bool {
    event["medium"].as_str().is_none_or(|medium| medium == "GPU")
}

fn medium(event: &Value) -> String {
    event["medium"].as_str().unwrap_or_default().chars().take(MAX_MEDIUM_CHARACTERS).collect()
}

/// A store that replicas share favours none of them. A hybrid model reports each block once for each group of layers.
fn is_followed(event: &Value, followed: Option<u64>) -> bool {
    let is_local = event["locality"].as_str() != Some("REMOTE");
    let is_in_group = event["group_idx"].as_u64().is_none_or(|group| Some(group) == followed);
    is_local && is_in_group
}

/// `None` for the start of a chain whose owner is unknown.
fn stored(event: &Value, root: impl Fn(Owner) -> BlockHash) -> Result<Option<Event>, MalformedBatch> {
    let hashes = list(event, "block_hashes", hash)?;
    let token_ids = list(event, "token_ids", |id| id.as_u64()?.try_into().ok())?;
    let parent = match &event["parent_block_hash"] {
        Value::Nil => {
            let Some(owner) = owner(event) else { return Ok(None) };
            Parent::Root(root(owner))
        }
        parent => Parent::Block(hash(parent).ok_or(MalformedBatch("parent_block_hash"))?),
    };
    Ok(Some(Event::Stored { hashes, parent, token_ids }))
}

/// `None` for an adapter that is given only by number.
fn owner(event: &Value) -> Option<Owner<'_>> {
    let adapter = event["lora_name"].as_str();
    if adapter.is_none() && !event["lora_id"].is_nil() {
        return None;
    }
    // The first block's keys are untagged: the adapter's name, pairs for media, the salt, then digests.
    let keys = event["extra_keys"][0].as_array().into_iter().flatten();
    let salt = keys.skip(usize::from(adapter.is_some())).find_map(Value::as_str);
    Some(Owner { adapter, salt })
}

/// An integer, which older engines sign, or a whole digest.
fn hash(value: &Value) -> Option<EngineHash> {
    match value {
        Value::Binary(digest) => digest.last_chunk().copied().map(u64::from_be_bytes),
        _ => value.as_u64().or(value.as_i64().map(i64::cast_unsigned)),
    }
}

#[cfg(test)]
mod tests {
    use scheduler::blocks;

    use super::*;

    fn root(Owner { adapter, salt }: Owner) -> BlockHash {
        blocks::root(adapter.unwrap_or("base"), salt)
    }

    fn captured(cause: &str) -> Vec<u8> {
        let lines = include_str!("../../../loadgen/tests/captures/kv-events.jsonl").lines();
        let mut batches = lines.map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
        let batch = batches.find(|batch| batch["cause"] == cause).unwrap();
        let hex = batch["frames_hex"][2].as_str().unwrap();
        (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
    }

    fn array<const N: usize>(items: [Value; N]) -> Value {
        Value::Array(items.into())
    }

    /// Of two fields with one name, the first counts.
    fn event(kind: &str, fields: &[(&str, Value)]) -> Value {
        let defaults = [("type", kind.into()), ("block_hashes", array([])), ("token_ids", array([]))];
        Value::Map(fields.iter().cloned().chain(defaults).map(|(name, value)| (name.into(), value)).collect())
    }

    fn decoded<const N: usize>(events: [Value; N]) -> Result<Vec<Event>, MalformedBatch> {
        let mut payload = Vec::new();
        rmpv::encode::write_value(&mut payload, &array([0.5.into(), array(events)])).unwrap();
        decode(&payload, &mut None, root)
    }

    #[test]
    fn real_batches_are_read() {
        let read = |cause| decode(&captured(cause), &mut None, root).unwrap();
        let hashes = vec![15055828968291616402, 5204843658281419474];
        let base = Parent::Root(blocks::root("base", None));
        assert_eq!(read("kv-first"), [Event::Stored { hashes, parent: base, token_ids: (1000..1064).collect() }]);
        for (cause, expected) in [
            ("kv-extend", Parent::Block(5204843658281419474)),
            ("kv-salt", Parent::Root(blocks::root("base", Some("tenant-a")))),
            ("lora-completion", Parent::Root(blocks::root("ad-a", None))),
        ] {
            assert!(matches!(read(cause)[..], [Event::Stored { parent, .. }] if parent == expected), "{cause}");
        }
        assert_eq!(read("eviction under memory pressure"), [Event::Removed(vec![12295834922523786440])]);
        assert_eq!(read("reset-prefix-cache"), [Event::Cleared]);
    }

    #[test]
    fn signed_hashes_and_digests_are_read() {
        let digest = Value::Binary([[9; 24].as_slice(), &7u64.to_be_bytes()].concat());
        let fields =
            [("block_hashes", array([(-1).into()])), ("parent_block_hash", digest), ("token_ids", array([5.into()]))];
        let stored = event("BlockStored", &fields);
        let expected = Event::Stored { hashes: vec![u64::MAX], parent: Parent::Block(7), token_ids: vec![5] };
        assert_eq!(decoded([stored]), Ok(vec![expected]));
    }

    #[test]
    fn a_salt_is_told_from_the_adapter_and_the_media_before_it() {
        let keys = array([array(["a".into(), array(["image".into(), 0.into()]), "salt".into()])]);
        let stored = event("BlockStored", &[("lora_id", 1.into()), ("lora_name", "a".into()), ("extra_keys", keys)]);
        let events = decoded([stored]).unwrap();
        let expected = Parent::Root(blocks::root("a", Some("salt")));
        assert!(matches!(events[..], [Event::Stored { parent, .. }] if parent == expected));
    }

    #[test]
    fn events_that_say_nothing_of_this_engines_prompts_are_left_out() {
        let removed =
            |medium: &str, group: u8| event("BlockRemoved", &[("medium", medium.into()), ("group_idx", group.into())]);
        let unnamed_adapter = event("BlockStored", &[("lora_id", 1.into())]);
        let shared = event("BlockRemoved", &[("medium", "STORAGE".into()), ("locality", "REMOTE".into())]);
        let events = [shared, removed("GPU", 1), unnamed_adapter, event("New", &[]), removed("GPU", 0)];
        assert_eq!(decoded(events), Ok(vec![Event::Removed(Vec::new())]));
    }

    #[test]
    fn any_other_medium_is_a_tier_beyond_the_gpu() {
        let events = ["BlockStored", "BlockRemoved"].map(|kind| event(kind, &[("medium", "cpu".into())]));
        let stored = Event::Offloaded { medium: "cpu".to_owned(), hashes: Vec::new(), block_size: 0 };
        let dropped = Event::Dropped { medium: "cpu".to_owned(), hashes: Vec::new() };
        assert_eq!(decoded(events), Ok(vec![stored, dropped]));
    }

    #[test]
    fn of_a_hybrid_model_the_full_attention_group_is_followed() {
        let stored = |group: u64, kind: &str| {
            let fields = [
                ("block_hashes", array([group.into()])),
                ("parent_block_hash", 9.into()),
                ("token_ids", array([5.into()])),
                ("group_idx", group.into()),
                ("kv_cache_spec_kind", kind.into()),
            ];
            event("BlockStored", &fields)
        };
        let removed =
            |group: u64| event("BlockRemoved", &[("block_hashes", array([group.into()])), ("group_idx", group.into())]);
        let events = decoded([stored(0, "mamba"), stored(3, "full_attention"), removed(0), removed(3)]);
        let kept = Event::Stored { hashes: vec![3], parent: Parent::Block(9), token_ids: vec![5] };
        assert_eq!(events, Ok(vec![kept, Event::Removed(vec![3])]));
    }

    #[test]
    fn damage_is_an_error_and_never_a_panic() {
        let removed = event("BlockRemoved", &[("block_hashes", array(["x".into()]))]);
        assert_eq!(decoded([removed]), Err(MalformedBatch("block_hashes")));
        assert_eq!(decode(&[0x91; 100_000], &mut None, root), Err(MalformedBatch("MessagePack")));
        let whole = captured("kv-salt");
        let mut random = fastrand::Rng::with_seed(1);
        for at in 0..whole.len() {
            assert!(decode(&whole[..at], &mut None, root).is_err());
            let mut damaged = whole.clone();
            damaged[at] = random.u8(..);
            assert!(decode(&damaged, &mut None, root).ok().is_none_or(|events| events.len() <= 1));
        }
    }
}
