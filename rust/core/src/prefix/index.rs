//! One backend's prefixes: which are pinned by requests in flight, and which are merely cached.
//!
//! It is a radix tree over chained piece hashes. A hash names its whole prefix, so one map finds any
//! node by its first hash, and a binary search finds where a prompt leaves a node. Work therefore grows
//! with the branches along a prompt, not with its length.

use foldhash::HashMap;
use slab::Slab;

use crate::Time;

/// A prompt as the index sees it: `ends[i]` is the tokens up to the end of the piece `hashes[i]`.
#[derive(Clone, Copy)]
pub struct PieceChain<'a> {
    pub hashes: &'a [u64],
    pub ends: &'a [u32],
}

impl PieceChain<'_> {
    fn tokens_before(&self, piece: usize) -> u64 {
        piece.checked_sub(1).map_or(0, |last| u64::from(self.ends[last]))
    }
}

/// How much of a prompt a backend holds, in tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PrefixMatch {
    /// Pinned or cached: this much needs no prefill.
    pub tokens: u64,
    /// Pinned: this much needs no memory either.
    pub pinned: u64,
    /// The tokens that many requests hold at once, each weighted by how many.
    pub popular: f64,
    /// When the deepest cached piece was last in use.
    pub last_used: Option<Time>,
}

/// A hold on a prompt's pieces. Splitting a node keeps its id on the lower half, so this stays valid.
#[derive(Debug)]
#[must_use = "pieces stay pinned until this goes back to `unpin`"]
pub struct Pin(Option<usize>, PinOwner);

/// Whose request holds a pin. A piece counts against the lease of the most senior gateway that holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PinOwner {
    Own,
    Senior,
    Junior,
}

#[derive(Debug, Default)]
struct Node {
    /// Empty for a stand-in for generated tokens, which fill the engine's cache but match nothing.
    hashes: Vec<u64>,
    tokens: u64,
    parent: Option<usize>,
    pins: u32,
    /// Those of them by `PinOwner`.
    holders: [u32; 3],
    /// The engine is known to have computed it. Otherwise it goes with its last pin.
    computed: bool,
    last_used: Time,
    older: Option<usize>,
    newer: Option<usize>,
}

impl Node {
    fn charge(&self) -> u64 {
        let [own, senior, _] = self.holders;
        if own > 0 && senior == 0 { self.tokens } else { 0 }
    }
}

/// A prefix held by more requests than this counts as popular.
const CROWD: f64 = 4.0;
/// Short outputs are gathered into stand-ins of about this many tokens, so that they cost no memory.
const FILLER: u64 = 512;

#[derive(Debug, Default)]
pub struct PrefixIndex {
    nodes: Slab<Node>,
    by_first_hash: HashMap<u64, usize>,
    /// Unpinned nodes by last use. A child always comes before its parent, so the oldest is a leaf.
    oldest: Option<usize>,
    newest: Option<usize>,
    /// The latest stand-in for generated tokens.
    filler: Option<usize>,
    pinned: u64,
    cached: u64,
    charged: u64,
}

impl PrefixIndex {
    pub fn pinned(&self) -> u64 {
        self.pinned
    }

    pub fn cached(&self) -> u64 {
        self.cached
    }

    /// The pinned tokens that count against this gateway's lease.
    pub(crate) fn charged(&self) -> u64 {
        self.charged
    }

    pub fn nodes(&self) -> usize {
        self.nodes.len()
    }

    pub fn find(&self, chain: PieceChain) -> PrefixMatch {
        let (mut found, mut at) = (PrefixMatch::default(), 0);
        while let Some((id, shared)) = self.follow(&chain.hashes[at..]) {
            let node = &self.nodes[id];
            at += shared;
            let tokens = chain.tokens_before(at);
            if node.pins > 0 {
                found.pinned = tokens;

                let crowding = (1.0 - CROWD / f64::from(node.pins)).max(0.0);
                found.popular += (tokens - found.tokens) as f64 * crowding;
            } else {
                found.last_used = Some(node.last_used);
            }
            found.tokens = tokens;
            if shared < node.hashes.len() {
                break;
            }
        }
        found
    }

    pub fn pin(&mut self, chain: PieceChain) -> Pin {
        self.pin_for(PinOwner::Own, chain)
    }

    pub(crate) fn pin_for(&mut self, holder: PinOwner, chain: PieceChain) -> Pin {
        let (mut parent, mut at) = (None, 0);
        while at < chain.hashes.len() {
            let rest = &chain.hashes[at..];
            let (id, len) = match self.follow(rest) {
                Some((id, shared)) if shared < self.nodes[id].hashes.len() => {
                    let tokens = chain.tokens_before(at + shared) - chain.tokens_before(at);
                    (self.split(id, shared, tokens), shared)
                }
                Some((id, shared)) => {
                    if self.nodes[id].pins == 0 {
                        self.unlink(id);
                    }
                    (id, shared)
                }
                None => (self.insert(Node { hashes: rest.to_vec(), parent, ..Node::default() }), rest.len()),
            };
            // The newest estimate is the best calibrated, so it reprices what it holds.
            let node = &mut self.nodes[id];
            self.charged -= node.charge();
            if node.pins > 0 {
                self.pinned -= node.tokens;
            }
            // Another gateway's tokens are spread evenly over its pieces, which is rougher.
            if holder == PinOwner::Own || node.tokens == 0 {
                node.tokens = chain.tokens_before(at + len) - chain.tokens_before(at);
            }
            node.pins += 1;
            node.holders[holder as usize] += 1;
            self.pinned += node.tokens;
            self.charged += node.charge();
            (parent, at) = (Some(id), at + len);
        }
        Pin(parent, holder)
    }

    /// Lets go of a prompt. `computed` says that the engine got through it, and so has it cached.
    pub fn unpin(&mut self, pin: Pin, computed: bool, now: Time) {
        let mut next = pin.0;
        while let Some(id) = next {
            let node = &mut self.nodes[id];
            next = node.parent;
            self.charged -= node.charge();
            node.pins -= 1;
            node.holders[pin.1 as usize] -= 1;
            self.charged += node.charge();
            node.computed |= computed;
            if node.pins == 0 {
                self.pinned -= node.tokens;
                if node.computed { self.link(id, now) } else { self.remove(id) }
            }
        }
    }

    /// Notes generated tokens that stay in the engine's cache and push prompts out of it.
    pub fn add_output_tokens(&mut self, tokens: u64, now: Time) {
        match self.filler.map(|id| &mut self.nodes[id]).filter(|node| node.tokens < FILLER) {
            Some(node) => (node.tokens, self.cached) = (node.tokens + tokens, self.cached + tokens),
            None if tokens > 0 => {
                let id = self.nodes.insert(Node { tokens, ..Node::default() });
                self.filler = Some(id);
                self.link(id, now);
            }
            None => {}
        }
    }

    /// Evicts as the engines do, least recently used and tail before head, down to `tokens` cached.
    pub fn shrink(&mut self, tokens: u64) {
        // Prompts of a few tokens each would otherwise cost far more memory than their tokens suggest.
        let most_nodes = ((tokens + self.pinned) / 8) as usize + 1024;
        while let Some(id) = self.oldest.filter(|_| self.cached > tokens || self.nodes.len() > most_nodes) {
            let node = &mut self.nodes[id];
            let (excess, pieces) = (self.cached.saturating_sub(tokens), node.hashes.len() as u64);
            let kept = node.tokens.saturating_sub(excess);
            let kept_pieces = kept * pieces / node.tokens.max(1);
            if excess == 0 || kept == 0 || (pieces > 0 && kept_pieces == 0) {
                self.unlink(id);
                self.remove(id);
                continue;
            }
            let kept = (node.tokens * kept_pieces).checked_div(pieces).unwrap_or(kept);
            self.cached -= node.tokens - kept;
            node.tokens = kept;
            node.hashes.truncate(kept_pieces as usize);
            if node.hashes.capacity() > 2 * node.hashes.len() {
                node.hashes.shrink_to_fit();
            }
        }
    }

    /// Forgets what was last used at `time` or earlier.
    pub fn expire(&mut self, time: Time) {
        while let Some(id) = self.oldest.filter(|&id| self.nodes[id].last_used <= time) {
            self.unlink(id);
            self.remove(id);
        }
    }

    /// The engine has lost its cache. Pins stay, since their requests still have to end.
    pub fn forget(&mut self) {
        self.expire(Time::from_seconds(f64::INFINITY));
        for (_, node) in &mut self.nodes {
            node.computed = false;
        }
    }

    /// The node that `hashes` starts with, and how many pieces they share.
    fn follow(&self, hashes: &[u64]) -> Option<(usize, usize)> {
        let id = *self.by_first_hash.get(hashes.first()?)?;
        let held = &self.nodes[id].hashes;
        let (mut same, mut most) = (1, held.len().min(hashes.len()));
        let mut probe = most;
        while same < most {
            if held[probe - 1] == hashes[probe - 1] {
                same = probe
            } else {
                most = probe - 1
            }
            probe = (same + most).div_ceil(2);
        }
        Some((id, same))
    }

    /// Makes a new parent of the node's first `pieces`. It is about to be pinned, so it is left unlinked.
    fn split(&mut self, id: usize, pieces: usize, tokens: u64) -> usize {
        let node = &mut self.nodes[id];
        let lower = node.hashes.split_off(pieces);
        let mut hashes = std::mem::replace(&mut node.hashes, lower);
        hashes.shrink_to_fit();
        let tokens = tokens.min(node.tokens.saturating_sub(node.hashes.len() as u64));
        node.tokens -= tokens;
        if node.pins == 0 {
            self.cached -= tokens;
        }
        self.by_first_hash.insert(node.hashes[0], id);
        let upper = Node { hashes, tokens, older: None, newer: None, ..*node };
        let upper = self.insert(upper);
        self.nodes[id].parent = Some(upper);
        upper
    }

    fn insert(&mut self, node: Node) -> usize {
        self.by_first_hash.insert(node.hashes[0], self.nodes.vacant_key());
        self.nodes.insert(node)
    }

    fn remove(&mut self, id: usize) {
        self.filler.take_if(|filler| *filler == id);
        if let Some(first) = self.nodes.remove(id).hashes.first() {
            self.by_first_hash.remove(first);
        }
    }

    fn link(&mut self, id: usize, now: Time) {
        let node = &mut self.nodes[id];
        (node.older, node.newer, node.last_used) = (self.newest, None, now);
        self.cached += node.tokens;
        match self.newest.replace(id) {
            Some(older) => self.nodes[older].newer = Some(id),
            None => self.oldest = Some(id),
        }
    }

    fn unlink(&mut self, id: usize) {
        let Node { older, newer, tokens, .. } = self.nodes[id];
        self.cached -= tokens;
        match older {
            Some(older) => self.nodes[older].newer = newer,
            None => self.oldest = newer,
        }
        match newer {
            Some(newer) => self.nodes[newer].older = older,
            None => self.newest = older,
        }
    }
}
