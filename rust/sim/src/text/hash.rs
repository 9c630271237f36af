//! A hash of integers that is the same on every platform, for repeatable pseudo-random choices.

/// SplitMix64's finalizer: neighbouring inputs give unrelated outputs.
pub fn scramble(mut value: u64) -> u64 {
    value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}
