//! kvgate's model of one engine's prefix cache.

mod index;

pub(crate) use index::PinOwner;
pub use index::{PieceChain, Pin, PrefixIndex, PrefixMatch};
