//! Chooses a replica by the product rule (LMetric, arXiv 2603.15202): the least
//! (prefill pending + the request's uncached tokens + 128) × (sequences + 1).

use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::demand::Demand;
use crate::ledger::{Charge, Load};
use crate::replica::{Candidate, ReplicaId};

/// Keeps a fully cached prompt from making every batch size look alike.
const PREFILL_FLOOR_TOKENS: u64 = 128;
/// An 8B model on one A100.
const PREFILL_PER_TOKEN: Duration = Duration::from_micros(80);
/// The mean answer of the reference workload.
const USUAL_OUTPUT_TOKENS: u32 = 300;

pub struct Grant {
    pub charge: Charge,
    /// The prompt tokens that we expect the replica to have cached.
    pub cached_tokens: u64,
    /// An unstreamed answer shows no first token, so its prefill is taken to end after this long.
    pub expected_prefill: Duration,
}

/// Charges the best healthy replica that is not in `tried`, and notes the prompts as cached there.
pub fn dispatch(candidates: &[Candidate], demand: &Demand, tried: &[ReplicaId]) -> Option<Grant> {
    let prompt_tokens = demand.prompt_tokens();
    let assumed_foreign = mean_foreign_sequences(candidates);
    let first_block = demand.prompts.first().and_then(|prompt| prompt.hashes.first()).copied().unwrap_or(0);
    let (candidate, cached_tokens, load) = candidates
        .iter()
        .filter(|candidate| candidate.healthy && !tried.contains(&candidate.replica.id))
        .map(|candidate| {
            let cached = demand.prompts.iter().map(|prompt| u64::from(candidate.prefixes.cached_tokens(prompt)));
            (candidate, cached.sum::<u64>(), candidate.replica.ledger.load())
        })
        .min_by_key(|(candidate, cached_tokens, load)| {
            let prefill = load.prefill_tokens + (prompt_tokens - cached_tokens) + PREFILL_FLOOR_TOKENS;
            let batch = load.sequences.saturating_add(candidate.foreign_sequences.unwrap_or(assumed_foreign));
            // A rendezvous hash breaks ties, so that separate gateways agree.
            let tie = xxh3_64_with_seed(&first_block.to_le_bytes(), candidate.replica.name_hash);
            (prefill.saturating_mul(batch.saturating_add(1)), tie)
        })?;

    let prefill_tokens = prompt_tokens - cached_tokens;
    let output_tokens = demand.output_limit.map_or(USUAL_OUTPUT_TOKENS, |limit| limit.min(USUAL_OUTPUT_TOKENS));
    let sequences = demand.sequences();
    let kv_tokens = prompt_tokens + sequences * u64::from(output_tokens);
    let charge = Charge::new(&candidate.replica, Load { prefill_tokens, sequences, kv_tokens });
    demand.prompts.iter().for_each(|prompt| candidate.prefixes.insert(prompt));
    let expected_prefill = PREFILL_PER_TOKEN.mul_f64((load.prefill_tokens + prefill_tokens) as f64);
    Some(Grant { charge, cached_tokens, expected_prefill })
}

/// A replica whose metrics cannot be read is taken to be as busy as its neighbours, not idle.
fn mean_foreign_sequences(candidates: &[Candidate]) -> u64 {
    let known = candidates.iter().filter(|candidate| candidate.healthy).filter_map(|c| c.foreign_sequences);
    let (sum, count) = known.fold((0u64, 0), |(sum, count), sequences| (sum.saturating_add(sequences), count + 1));
    sum.checked_div(count).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::prefix::PrefixMap;
    use crate::prefix::tests::prompt;
    use crate::replica::{Capacity, Replica};

    fn fleet(size: usize) -> Vec<Candidate> {
        let candidate = |index| Candidate {
            replica: Replica::new(format!("replica-{index}")),
            prefixes: Arc::new(PrefixMap::new(Capacity { kv_tokens: 100_000, block_size: 16 })),
            healthy: true,
            foreign_sequences: Some(0),
        };
        (0..size).map(candidate).collect()
    }

    fn send(fleet: &[Candidate], tokens: std::ops::Range<u32>) -> Grant {
        dispatch(fleet, &Demand { prompts: vec![prompt(tokens)], choices: 1, output_limit: None }, &[]).unwrap()
    }

    #[test]
    fn a_follow_up_goes_to_its_prefix_although_that_replica_is_busier() {
        let fleet = fleet(70);
        let mut first = send(&fleet, 0..2000);
        first.charge.finish_prefill();
        let second = send(&fleet, 0..2100);
        assert_eq!(second.charge.replica().id, first.charge.replica().id);
        assert_eq!(second.cached_tokens, 2000);
    }

    #[test]
    fn a_long_prefill_outweighs_a_cached_prefix() {
        let fleet = fleet(2);
        let long = send(&fleet, 0..20_000);
        assert_ne!(send(&fleet, 0..1000).charge.replica().id, long.charge.replica().id);
    }

    #[test]
    fn unknown_load_is_not_read_as_none() {
        let mut fleet = fleet(3);
        (fleet[0].foreign_sequences, fleet[1].foreign_sequences, fleet[2].foreign_sequences) = (None, Some(9), Some(3));
        assert_eq!(send(&fleet, 0..100).charge.replica().id, fleet[2].replica.id);
    }

    #[test]
    fn unhealthy_and_tried_replicas_get_nothing() {
        let mut fleet = fleet(2);
        fleet[0].healthy = false;
        let demand = Demand { prompts: vec![prompt(0..10)], choices: 1, output_limit: None };
        assert!(dispatch(&fleet, &demand, &[fleet[1].replica.id]).is_none());
    }
}
