//! A tokenizer with no vocabulary file. As with a real one, the bytes in a token depend on the kind of text:
//! most for English prose, fewer for Chinese, code and digits.

use super::hash::scramble;

pub type Token = u32;

/// Ids below this belong to the chat template.
const FIRST_TEXT_TOKEN: u32 = 16;
const VOCABULARY_SIZE: u64 = 1 << 17;
/// Gives English prose a little over four bytes a token.
const LETTERS_PER_TOKEN: usize = 6;
const BLANKS_PER_TOKEN: usize = 8;

/// The tokens of `text`.
pub fn tokenize(text: &str) -> Vec<Token> {
    let mut tokens = Vec::with_capacity(text.len() / 4);
    tokenize_into(text, &mut tokens);
    tokens
}

/// Appends the tokens of `text`.
pub fn tokenize_into(text: &str, tokens: &mut Vec<Token>) {
    tokens.extend(token_texts(text).map(|token| {
        let packed = token.bytes().fold(0, |packed, byte| packed << 8 | u64::from(byte));
        FIRST_TEXT_TOKEN + (scramble(packed) % VOCABULARY_SIZE) as u32
    }));
}

/// The text of each token.
///
/// A token is an optional space and then a short run of letters, one digit, one punctuation mark or one
/// non-ASCII character; or else a run of blanks. No token spans the point between a visible character and a
/// space, so text can be cut there and tokenized part by part.
pub fn token_texts(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        if text.is_empty() {
            return None;
        }
        let token;
        (token, text) = text.split_at(first_token_bytes(text.as_bytes()));
        Some(token)
    })
}

/// The length of the first token of `text`. It is at most eight bytes, so that a token packs into a `u64`.
fn first_token_bytes(text: &[u8]) -> usize {
    let space = usize::from(matches!(text, [b' ', next, ..] if !next.is_ascii_whitespace()));
    let body = &text[space..];
    let run = |limit, class: fn(&u8) -> bool| body.iter().take(limit).take_while(|byte| class(byte)).count();
    space
        + match body[0] {
            byte if byte.is_ascii_alphabetic() => run(LETTERS_PER_TOKEN, u8::is_ascii_alphabetic),
            byte if byte.is_ascii_whitespace() => run(BLANKS_PER_TOKEN, u8::is_ascii_whitespace),
            byte if byte.is_ascii() => 1,
            // The first byte of a UTF-8 sequence gives its length.
            byte => byte.leading_ones() as usize,
        }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_per_token_depend_on_the_kind_of_text() {
        let prose = "The committee met on Tuesday to discuss whether the harbour should be dredged \
                     before winter, and nobody could agree about who would pay for the equipment.";
        for (text, bytes_per_token) in [
            (prose, 3.8..4.8),
            ("for (i = 0; i < n; i++) { sum[i] += a[i] * 2; }", 1.2..2.5),
            ("3.14159265 2.71828182", 1.0..1.2),
            ("今天的天气很好，我们去公园散步吧。", 2.9..3.1),
        ] {
            let density = text.len() as f64 / tokenize(text).len() as f64;
            assert!(bytes_per_token.contains(&density), "{density} for {text}");
        }
    }

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]
        #[test]
        fn text_can_be_cut_before_a_space(head in "\\PC{0,40}[!-~]", tail in " \\PC{0,40}") {
            assert_eq!(tokenize(&format!("{head}{tail}")), [tokenize(&head), tokenize(&tail)].concat());
        }
    }
}
