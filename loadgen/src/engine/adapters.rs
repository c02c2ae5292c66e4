//! The engine's LoRA slots. An adapter keeps its slot while a running sequence uses it, and stays
//! resident afterwards until another needs the room.

use super::AdapterId;

struct Slot {
    adapter: AdapterId,
    users: usize,
}

pub(super) struct AdapterSlots {
    /// Idle adapters are in the order of their last use.
    slots: Vec<Slot>,
    capacity: usize,
}

impl AdapterSlots {
    pub fn new(capacity: usize) -> Self {
        Self { slots: Vec::new(), capacity }
    }

    pub fn has_room_for(&self, adapter: AdapterId) -> bool {
        self.slots.len() < self.capacity || self.slots.iter().any(|slot| slot.adapter == adapter || slot.users == 0)
    }

    /// Adds a user of an adapter that there is room for. Returns whether it was already resident.
    pub fn acquire(&mut self, adapter: AdapterId) -> bool {
        if let Some(slot) = self.slots.iter_mut().find(|slot| slot.adapter == adapter) {
            slot.users += 1;
            return true;
        }
        if self.slots.len() == self.capacity {
            let idle = self.slots.iter().position(|slot| slot.users == 0);
            self.slots.remove(idle.expect("the caller checks for room"));
        }
        self.slots.push(Slot { adapter, users: 1 });
        false
    }

    pub fn release(&mut self, adapter: AdapterId) {
        let index = self.slots.iter().position(|slot| slot.adapter == adapter).expect("a used adapter has a slot");
        self.slots[index].users -= 1;
        self.slots[index..].rotate_left(1);
    }

    pub fn in_use(&self) -> impl Iterator<Item = AdapterId> {
        self.slots.iter().filter(|slot| slot.users > 0).map(|slot| slot.adapter)
    }
}
