//! The paged KV cache, with automatic prefix caching as in vLLM.

use std::collections::hash_map::Entry;

use foldhash::{HashMap, HashMapExt};

pub(super) type BlockId = u32;
/// Identifies a full block together with everything before it. Never [`UNHASHED`].
pub(super) type BlockHash = u64;

const UNHASHED: BlockHash = 0;
/// The sentinel node of the free list, which is a doubly linked ring. It is not a real block.
const RING: BlockId = 0;

#[derive(Clone, Copy)]
struct Block {
    hash: BlockHash,
    /// The sequences that use the block. At zero it is in the free list, between `previous` and `next`.
    ref_count: u32,
    previous: BlockId,
    next: BlockId,
}

/// The cached blocks at the start of a sequence.
pub(super) struct Hit {
    pub blocks: u32,
    /// Those of `blocks` that no sequence uses. They count as free until the hit is claimed.
    pub unreferenced: u32,
}

/// All the blocks of one rank. Those that no sequence uses form the free list, in the order in which they
/// will be reused. A free block keeps its hash, and so can still be hit, until it is reused.
pub(super) struct KvCache {
    blocks: Vec<Block>,
    cached: HashMap<BlockHash, BlockId>,
    free: u32,
    evictable: u32,
    last_hit: Vec<BlockId>,
}

impl KvCache {
    /// `size` is in blocks.
    pub fn new(size: u32) -> Self {
        let nodes = size + 1;
        let link = |id| Block {
            hash: UNHASHED,
            ref_count: 0,
            previous: (id + size) % nodes,
            next: (id + 1) % nodes,
        };
        Self {
            blocks: (0..nodes).map(link).collect(),
            cached: HashMap::new(),
            free: size,
            evictable: 0,
            last_hit: Vec::new(),
        }
    }

    /// Blocks that no sequence uses, cached or not.
    pub fn free(&self) -> u32 {
        self.free
    }

    /// Free blocks that still hold a cached prefix.
    pub fn evictable(&self) -> u32 {
        self.evictable
    }

    /// Finds how many leading `hashes` are cached. It does not change the order of eviction.
    pub fn look_up(&mut self, hashes: &[BlockHash]) -> Hit {
        self.last_hit.clear();
        self.last_hit.extend(hashes.iter().map_while(|hash| self.cached.get(hash)));
        let unreferenced =
            self.last_hit.iter().filter(|&&id| self.blocks[id as usize].ref_count == 0).count();
        Hit { blocks: self.last_hit.len() as u32, unreferenced: unreferenced as u32 }
    }

    /// Starts an empty `block_table` with the blocks that the latest [`KvCache::look_up`] found.
    pub fn claim_hit(&mut self, block_table: &mut Vec<BlockId>) {
        block_table.extend_from_slice(&self.last_hit);
        block_table.iter().for_each(|&id| self.add_reference(id));
    }

    /// Extends `block_table` to `size` blocks, or returns false and leaves it alone.
    #[must_use]
    pub fn grow(&mut self, block_table: &mut Vec<BlockId>, size: u32) -> bool {
        let lacking = size.saturating_sub(block_table.len() as u32);
        if lacking > self.free {
            return false;
        }
        for _ in 0..lacking {
            let id = self.blocks[RING as usize].next;
            self.add_reference(id);
            let hash = std::mem::replace(&mut self.blocks[id as usize].hash, UNHASHED);
            if hash != UNHASHED {
                self.cached.remove(&hash);
            }
            block_table.push(id);
        }
        true
    }

    /// Enters a full block in the prefix cache. If a block with the same hash is there already, the sequence
    /// switches to that one when no other sequence uses it, or when `deduplicate` is set. Otherwise the
    /// sequence keeps its own copy, uncached.
    pub fn publish(&mut self, id: &mut BlockId, hash: BlockHash, deduplicate: bool) {
        match self.cached.entry(hash) {
            Entry::Vacant(entry) => {
                entry.insert(*id);
                self.blocks[*id as usize].hash = hash;
            }
            Entry::Occupied(entry) => {
                let duplicate = *entry.get();
                if deduplicate || self.blocks[duplicate as usize].ref_count == 0 {
                    self.add_reference(duplicate);
                    self.drop_reference(std::mem::replace(id, duplicate));
                }
            }
        }
    }

    /// Empties `block_table`, last block first, so that a sequence's tail is evicted before its head.
    pub fn release(&mut self, block_table: &mut Vec<BlockId>) {
        block_table.drain(..).rev().for_each(|id| self.drop_reference(id));
    }

    fn add_reference(&mut self, id: BlockId) {
        let Block { hash, ref_count, previous, next } = self.blocks[id as usize];
        self.blocks[id as usize].ref_count += 1;
        if ref_count == 0 {
            self.blocks[previous as usize].next = next;
            self.blocks[next as usize].previous = previous;
            self.free -= 1;
            self.evictable -= u32::from(hash != UNHASHED);
        }
    }

    fn drop_reference(&mut self, id: BlockId) {
        let ring = self.blocks[RING as usize];
        let block = &mut self.blocks[id as usize];
        block.ref_count -= 1;
        if block.ref_count > 0 {
            return;
        }
        // A block with no hash can never be hit, so it goes to the front of the free list. A cached one goes
        // to the back, which makes eviction least recently used.
        let worth_keeping = block.hash != UNHASHED;
        let (previous, next) = if worth_keeping { (ring.previous, RING) } else { (RING, ring.next) };
        (block.previous, block.next) = (previous, next);
        self.blocks[previous as usize].next = id;
        self.blocks[next as usize].previous = id;
        self.free += 1;
        self.evictable += u32::from(worth_keeping);
    }
}
