//! The two edits that an operator can turn on. Every other byte of the body stays as the client sent it.

use std::collections::BTreeMap;

use bytes::Bytes;
use kvgate_core::{TenantId, stable_hash};
use serde_json::value::RawValue;

use crate::error::Error;

/// Of repeated keys the last one counts, here as in the engines.
type Fields<'a> = BTreeMap<String, &'a RawValue>;

/// Gives a tenant a prefix cache that no other can probe. A client's own salt still divides that further.
pub(crate) fn salted(body: &[u8], tenant: TenantId) -> Result<Bytes, Error> {
    let fields = fields(body).ok_or_else(Error::cannot_salt)?;
    let own = fields.get("cache_salt").map(|salt| salt.get()).filter(|&salt| salt != "null");
    let salt = format!("\"{tenant:016x}{:016x}\"", own.map_or(0, |salt| stable_hash(salt.as_bytes())));
    Ok(set(body, &fields, "cache_salt", &salt))
}

pub(crate) fn with_output_limit(body: &[u8], tokens: u64) -> Option<Bytes> {
    let mut edited: Option<Bytes> = None;
    for name in ["max_completion_tokens", "max_output_tokens", "max_tokens"] {
        let body = edited.as_deref().unwrap_or(body);
        let fields = fields(body)?;
        if fields.get(name).is_some_and(|value| value.get() != "null") {
            edited = Some(set(body, &fields, name, &tokens.to_string()));
        }
    }
    edited
}

fn fields(body: &[u8]) -> Option<Fields<'_>> {
    serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body)).ok()
}

fn set(body: &[u8], fields: &Fields, name: &str, value: &str) -> Bytes {
    let (start, end, text) = match fields.get(name) {
        Some(old) => {
            let start = old.get().as_ptr().addr() - body.as_ptr().addr();
            (start, start + old.get().len(), value.to_owned())
        }
        None => {
            let brace = body.trim_ascii_end().len() - 1;
            (brace, brace, format!("{}\"{name}\":{value}", if fields.is_empty() { "" } else { "," }))
        }
    };
    [&body[..start], text.as_bytes(), &body[end..]].concat().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_limit_at_the_top_is_changed() {
        let body = br#" {"z": {"max_tokens": 9}, "max_tokens" : 1e3, "max_completion_tokens":null}"#;
        let expected = br#" {"z": {"max_tokens": 9}, "max_tokens" : 7, "max_completion_tokens":null}"#;
        assert_eq!(with_output_limit(body, 7).unwrap(), &expected[..]);
        assert_eq!(with_output_limit(b"{}", 7), None);
    }

    #[test]
    fn no_spelling_of_a_salt_reaches_another_tenants_cache() {
        let salt = |body: &str, tenant| {
            let edited: serde_json::Value =
                serde_json::from_slice(&salted(body.as_bytes(), tenant).unwrap()).unwrap();
            edited["cache_salt"].as_str().unwrap().to_owned()
        };
        let [one, two] = [b"one", b"two"].map(|name| TenantId::named(name));
        let theirs = salt("{}\n", one);
        assert_eq!(salt(r#"{"a": 1, "cache_salt": null}"#, one), theirs);
        for body in [r#"{"cache_salt": "S"}"#, r#"{"cache_salt": "", "cache\u005fsalt": "S"}"#] {
            assert!(salt(&body.replace('S', &theirs), two).starts_with(&format!("{two:016x}")));
        }
    }
}
