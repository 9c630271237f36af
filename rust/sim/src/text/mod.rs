//! Text in and out: the tokenizer, the chat template and the generated replies.

mod hash;
mod reply;
mod template;
mod tokenizer;

pub use hash::scramble;
pub use reply::Reply;
pub use template::{close_message, open_message};
pub use tokenizer::{Token, token_texts, tokenize, tokenize_into};
