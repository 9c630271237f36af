//! The paged KV pool and its prefix cache.

use std::collections::hash_map::Entry;

use foldhash::{HashMap, HashMapExt};

pub(super) type BlockId = u32;
/// Identifies a full block together with everything before it. Never [`UNHASHED`].
pub(super) type BlockHash = u64;

const UNHASHED: BlockHash = 0;
/// Not a block: the node that closes the free list into a ring.
const RING: BlockId = 0;

#[derive(Clone, Copy)]
struct Block {
    hash: BlockHash,
    ref_count: u32,
    previous: BlockId,
    next: BlockId,
}

/// The cached blocks at the start of a sequence.
pub(super) struct Hit {
    pub blocks: u32,
    /// Those that nobody holds: they count as free until the hit is claimed.
    pub unreferenced: u32,
}

/// Blocks that nobody holds form one list, in the order in which they will be reused.
pub(super) struct KvCache {
    blocks: Vec<Block>,
    cached: HashMap<BlockHash, BlockId>,
    free: u32,
    evictable: u32,
    last_hit: Vec<BlockId>,
}

impl KvCache {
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

    /// Blocks that nobody holds, cached or not.
    pub fn free(&self) -> u32 {
        self.free
    }

    /// Free blocks that still hold a cached prefix.
    pub fn evictable(&self) -> u32 {
        self.evictable
    }

    /// Finds the longest cached chain, without touching its recency.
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

    /// Makes a full block hittable. If its duplicate is cached already, the holder moves to the duplicate when that is
    /// idle or when `share` is set, and otherwise keeps a private copy.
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
        // A block that nothing can hit is worth nothing, so it is the first to be reused.
        let worth_keeping = block.hash != UNHASHED;
        let (previous, next) = if worth_keeping { (ring.previous, RING) } else { (RING, ring.next) };
        (block.previous, block.next) = (previous, next);
        self.blocks[previous as usize].next = id;
        self.blocks[next as usize].previous = id;
        self.free += 1;
        self.evictable += u32::from(worth_keeping);
    }
}
