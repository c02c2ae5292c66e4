//! How far each of a map's epochs has sunk towards eviction.

use super::PrefixMap;

pub(crate) struct Ages {
    pub current_epoch: u32,
    /// The tokens of the newest epoch, of the newest two, and so on.
    newest_tokens: Vec<u64>,
}

impl Ages {
    /// What has been used since that epoch, as far as the map still holds it.
    pub fn tokens_after(&self, epoch: u32) -> u64 {
        let later_epochs = self.current_epoch.wrapping_sub(epoch).cast_signed().max(0) as usize;
        self.newest_tokens.iter().take(later_epochs).next_back().copied().unwrap_or(0)
    }
}

impl PrefixMap {
    pub(crate) fn ages(&self) -> Ages {
        let epochs = Vec::from_iter(self.epochs.alive());
        let mut newest_tokens = Vec::with_capacity(epochs.len());
        let mut tokens = 0;
        for &(_, blocks) in epochs.iter().rev() {
            tokens += u64::from(blocks) * self.block_tokens() as u64;
            newest_tokens.push(tokens);
        }
        Ages { current_epoch: epochs.last().map_or(0, |&(epoch, _)| epoch), newest_tokens }
    }
}
