//! A map from keys' digests whose copies share their nodes.
//!
//! A change copies only the few nodes on its path, so it costs about the same however many keys there are.

use std::sync::Arc;

use crate::wire::digest::KeyDigest;

/// One for each value of a hexadecimal digit. Digests are uniform, so the trie stays balanced.
const BRANCHES: usize = 16;
/// No more digests than this can agree in all but their last digit, so a leaf that is too full can always be split.
const MAX_LEAF_LENGTH: usize = BRANCHES;

#[derive(Clone)]
pub(super) enum KeyTrie<T> {
    Leaf(Arc<[(KeyDigest, T)]>),
    Branch(Arc<[KeyTrie<T>; BRANCHES]>),
}

impl<T> Default for KeyTrie<T> {
    fn default() -> Self {
        Self::Leaf(Arc::default())
    }
}

fn digit(digest: &KeyDigest, depth: usize) -> usize {
    let byte = usize::from(digest[depth / 2]);
    if depth.is_multiple_of(2) { byte / BRANCHES } else { byte % BRANCHES }
}

impl<T: Clone> KeyTrie<T> {
    pub fn get(&self, digest: &KeyDigest) -> Option<&T> {
        let mut node = self;
        let mut depth = 0;
        loop {
            match node {
                Self::Leaf(items) => return items.iter().find(|(own, _)| own == digest).map(|(_, value)| value),
                Self::Branch(children) => node = &children[digit(digest, depth)],
            }
            depth += 1;
        }
    }

    /// With no `value`, the digest is removed.
    pub fn set(&mut self, digest: KeyDigest, value: Option<T>) {
        if value.is_some() || self.get(&digest).is_some() {
            self.set_below(0, digest, value);
        }
    }

    fn set_below(&mut self, depth: usize, digest: KeyDigest, value: Option<T>) {
        match self {
            Self::Leaf(items) => {
                let mut items = Vec::from_iter(items.iter().filter(|(own, _)| *own != digest).cloned());
                if let Some(value) = value {
                    items.push((digest, value));
                }
                *self = Self::holding(items, depth);
            }
            Self::Branch(children) => {
                let children = Arc::make_mut(children);
                children[digit(&digest, depth)].set_below(depth + 1, digest, value);
                if children.iter().all(Self::is_empty) {
                    *self = Self::default();
                }
            }
        }
    }

    fn holding(items: Vec<(KeyDigest, T)>, depth: usize) -> Self {
        if items.len() <= MAX_LEAF_LENGTH {
            return Self::Leaf(items.into());
        }
        let mut groups: [Vec<_>; BRANCHES] = Default::default();
        for (digest, value) in items {
            groups[digit(&digest, depth)].push((digest, value));
        }
        Self::Branch(Arc::new(groups.map(|group| Self::holding(group, depth + 1))))
    }

    fn is_empty(&self) -> bool {
        matches!(self, Self::Leaf(items) if items.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::wire::digest::sha256;

    fn digest_of(number: u32) -> KeyDigest {
        sha256(&number.to_le_bytes())
    }

    #[test]
    fn it_agrees_with_a_plain_map_even_where_digests_differ_only_at_their_ends() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut digests = Vec::from_iter((0..300).map(digest_of));
        for last_byte in 0..=u8::MAX {
            let mut digest = KeyDigest::default();
            digest[31] = last_byte;
            digests.push(digest);
        }
        let mut trie = KeyTrie::default();
        let mut map = BTreeMap::new();
        for step in 0..5_000 {
            let digest = *random.choice(&digests).unwrap();
            let value = (random.u8(..4) > 0).then_some(step);
            trie.set(digest, value);
            map.insert(digest, value);
        }
        for (digest, value) in map {
            assert_eq!(trie.get(&digest), value.as_ref());
            trie.set(digest, None);
        }
        assert!(trie.is_empty());
    }

    #[test]
    fn a_change_among_many_copies_one_leaf_and_leaves_the_published_trie_as_it_was() {
        let value = Arc::new(());
        let mut trie = KeyTrie::default();
        for number in 0..50_000 {
            trie.set(digest_of(number), Some(Arc::clone(&value)));
        }
        let published = trie.clone();
        let before = Arc::strong_count(&value);
        trie.set(digest_of(7), None);
        assert!(Arc::strong_count(&value) - before < MAX_LEAF_LENGTH);
        assert!(trie.get(&digest_of(7)).is_none());
        assert!(published.get(&digest_of(7)).is_some());
    }
}
