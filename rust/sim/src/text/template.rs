//! The chat template, in the manner of ChatML: five tokens around a message, six for the assistant's.

use super::tokenizer::{Token, tokenize_into};

const START: Token = 1;
const END: Token = 2;
const NEWLINE: Token = 3;

/// Appends what precedes a message's text. A prompt ends by opening an `assistant` message, so a reply that
/// comes back in the next turn's history continues the tokens that the engine cached while generating it.
pub fn open_message(role: &str, tokens: &mut Vec<Token>) {
    tokens.push(START);
    tokenize_into(role, tokens);
    tokens.push(NEWLINE);
}

/// Appends what follows a message's text.
pub fn close_message(tokens: &mut Vec<Token>) {
    tokens.extend([END, NEWLINE]);
}
