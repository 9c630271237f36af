//! The GPU slots that LoRA adapters are loaded into.

/// A loaded adapter, and how many running sequences use it.
struct Slot {
    adapter: usize,
    sequences: u32,
}

/// An adapter stays loaded after its last sequence ends, until another adapter needs its slot.
pub(super) struct AdapterSlots {
    capacity: usize,
    /// Least recently admitted first.
    slots: Vec<Slot>,
    loads: u32,
}

impl AdapterSlots {
    pub fn new(capacity: u32) -> Self {
        Self { capacity: capacity as usize, slots: Vec::new(), loads: 0 }
    }

    /// Whether a sequence with this adapter could join the batch. The base model needs no slot.
    pub fn has_room_for(&self, adapter: Option<usize>) -> bool {
        adapter.is_none_or(|adapter| {
            self.slots.len() < self.capacity
                || self.slots.iter().any(|slot| slot.adapter == adapter || slot.sequences == 0)
        })
    }

    /// Counts a sequence as using `adapter`, and loads that if need be. [`Self::has_room_for`] must be true.
    pub fn acquire(&mut self, adapter: Option<usize>) {
        let Some(adapter) = adapter else { return };
        let mut slot = match self.slots.iter().position(|slot| slot.adapter == adapter) {
            Some(index) => self.slots.remove(index),
            None => {
                if self.slots.len() == self.capacity
                    && let Some(idle) = self.slots.iter().position(|slot| slot.sequences == 0)
                {
                    self.slots.remove(idle);
                }
                self.loads += 1;
                Slot { adapter, sequences: 0 }
            }
        };
        slot.sequences += 1;
        self.slots.push(slot);
    }

    pub fn release(&mut self, adapter: Option<usize>) {
        if let Some(slot) = self.slots.iter_mut().find(|slot| Some(slot.adapter) == adapter) {
            slot.sequences -= 1;
        }
    }

    /// How many adapters were loaded since the last call.
    pub fn take_loads(&mut self) -> u32 {
        std::mem::take(&mut self.loads)
    }
}
