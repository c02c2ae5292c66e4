//! One request of a workload, in the two forms that a router and an engine need.

use std::sync::Arc;

use loadgen::{engine, workload};
use scheduler::Time;
use scheduler::blocks::{self, BLOCK_TOKENS};
use scheduler::demand::{Demand, Prompt};

/// A job's place in the order of arrival.
pub type JobId = usize;

/// What a router may know. Of the answer, it is told only the limit.
#[derive(Clone)]
pub struct Job {
    pub id: JobId,
    pub at: Time,
    pub demand: Arc<Demand>,
    pub tenant: u32,
    pub adapter: Option<u32>,
    /// What an agent sends in a header. Expediter is not told.
    pub session: Option<u64>,
}

/// The output limits that requests carry.
#[derive(Clone, Copy)]
pub enum Limits {
    /// A third have none, a third reach theirs, and a third end well before it.
    Mixed,
    /// Each answer reaches its limit, as with `expediter loadgen`.
    Reached,
}

impl Limits {
    fn of(self, output: workload::Segment) -> Option<u32> {
        match (self, output.content % 3) {
            (Self::Mixed, 0) => None,
            (Self::Mixed, 1) => Some(output.tokens.max(4_096)),
            _ => Some(output.tokens),
        }
    }
}

impl Job {
    pub fn new(id: JobId, request: &workload::Request, limits: Limits) -> (Self, engine::Request) {
        let tokens = request.prompt_tokens();
        let block_contents = block_contents(request);
        let prompt_blocks = &block_contents[..tokens as usize / BLOCK_TOKENS];
        let bytes: Vec<u8> = prompt_blocks.iter().flat_map(|content| content.to_le_bytes()).collect();
        let root = request.adapter.map_or(0, |adapter| blocks::root(&adapter.to_string(), None));
        let prompt = Prompt { tokens, hashes: blocks::hash_bytes(root, &bytes, size_of::<u64>()).collect() };
        let demand = Arc::new(Demand { prompts: vec![prompt], choices: 1, output_limit: limits.of(request.output) });
        let work = engine::Request {
            id: id as u64,
            prompt_tokens: tokens as usize,
            output_tokens: request.output.tokens as usize,
            block_contents,
            adapter: request.adapter.map(u64::from),
            salt: None,
            leg: engine::Leg::Whole,
        };
        (Self { id, at: request.at, demand, tenant: request.tenant, adapter: request.adapter, session: None }, work)
    }

    /// KV events name blocks by their token ids, so the prompt's hashes must follow from those too.
    pub fn hash_token_ids(&mut self, work: &engine::Request) {
        let ids = token_ids(&work.block_contents[..self.prompt().hashes.len()]);
        Arc::make_mut(&mut self.demand).prompts[0].hashes = blocks::hash_tokens(0, &ids).collect();
    }

    pub fn prompt(&self) -> &Prompt {
        &self.demand.prompts[0]
    }
}

/// Stand-ins for the ids in blocks of these contents.
pub fn token_ids(block_contents: &[u64]) -> Vec<u32> {
    let mut ids = vec![0; block_contents.len() * BLOCK_TOKENS];
    for (block, &content) in ids.chunks_exact_mut(BLOCK_TOKENS).zip(block_contents) {
        block[0] = content as u32;
        block[1] = (content >> 32) as u32;
    }
    ids
}

/// Names each full block of the prompt and the answer by the pieces of segments in it, which is as
/// good as hashing token ids, and sixteen times less work.
fn block_contents(request: &workload::Request) -> Vec<u64> {
    let mut blocks = Vec::new();
    let mut content = 0u64;
    let mut filled = 0;
    for segment in request.prompt.iter().chain([&request.output]) {
        let mut offset = 0;
        while offset < segment.tokens {
            let taken = (segment.tokens - offset).min(BLOCK_TOKENS as u32 - filled);
            offset += taken;
            filled += taken;
            content = (content ^ segment.content).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(offset.into());
            if filled == BLOCK_TOKENS as u32 {
                blocks.push(content);
                content = 0;
                filled = 0;
            }
        }
    }
    blocks
}

#[cfg(test)]
mod tests {
    use loadgen::workload::{Arrivals, Mix, Source, Workload};

    use super::*;

    #[test]
    fn jobs_share_exactly_the_blocks_that_their_token_ids_share() {
        let mix = Mix { system_prompts: 3, system_tokens: 100, ..Mix::chat() };
        let requests: Vec<_> = Workload::new(Source::Mix(mix), Arrivals::Even(0.5), 1).requests().take(30).collect();
        let hashes = |request| Job::new(0, request, Limits::Mixed).0.prompt().hashes.clone();
        for (a, b) in requests.iter().flat_map(|a| requests.iter().map(move |b| (a, b))) {
            let tokens = a.token_ids().zip(b.token_ids()).take_while(|(a, b)| a == b).count();
            let blocks = hashes(a).into_iter().zip(hashes(b)).filter(|(a, b)| a == b).count();
            assert_eq!(blocks, tokens / BLOCK_TOKENS);
        }
    }
}
