//! Text in and out: the tokenizer, the chat template and the generated replies.

mod reply;
mod template;
mod tokenizer;

pub use reply::Reply;
pub use template::{close_message, open_message};
pub use tokenizer::{Token, token_texts, tokenize, tokenize_into};

/// SplitMix64's finalizer: neighbouring inputs give unrelated outputs.
pub fn scramble(mut value: u64) -> u64 {
    value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}
