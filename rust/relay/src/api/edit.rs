//! The two edits of a request that an operator can turn on. Every other byte stays as the client sent it.

use std::collections::BTreeMap;

use bytes::Bytes;
use kvgate_core::{TenantId, stable_hash};
use serde_json::value::RawValue;

use super::openai::CACHE_SALT_FIELD;
use super::registry;
use crate::error::Error;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// A body's top-level fields, each value a slice of the body. If a key is repeated the last one counts, as
/// it does in the engines.
type Fields<'a> = BTreeMap<String, &'a RawValue>;

/// For `--isolate-tenants`: gives a tenant a prefix cache that no other can probe. A client's own salt
/// becomes part of the new one, so it still divides the tenant's cache further.
pub(crate) fn salted(body: &[u8], tenant: TenantId) -> Result<Bytes, Error> {
    let fields = parse_fields(body).ok_or_else(Error::cannot_salt)?;
    let own_salt = non_null(&fields, CACHE_SALT_FIELD).map_or(0, |salt| stable_hash(salt.as_bytes()));
    Ok(with_field(body, &fields, CACHE_SALT_FIELD, &format!("\"{tenant:016x}{own_salt:016x}\"")))
}

/// For `--fit-max-tokens`: sets every output limit that the body has. Returns `None` if it has none.
pub(crate) fn with_output_limit(body: &[u8], tokens: u64) -> Option<Bytes> {
    let mut edited: Option<Bytes> = None;
    for name in registry::output_limit_fields() {
        let body = edited.as_deref().unwrap_or(body);
        let fields = parse_fields(body)?;
        if non_null(&fields, name).is_some() {
            edited = Some(with_field(body, &fields, name, &tokens.to_string()));
        }
    }
    edited
}

fn parse_fields(body: &[u8]) -> Option<Fields<'_>> {
    serde_json::from_slice(body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body)).ok()
}

/// A field's value as JSON text, unless it is absent or null.
fn non_null<'a>(fields: &Fields<'a>, name: &str) -> Option<&'a str> {
    fields.get(name).map(|value| value.get()).filter(|&value| value != "null")
}

/// Replaces a field's value in place, or adds the field at the end. `value` is JSON text.
fn with_field(body: &[u8], fields: &Fields, name: &str, value: &str) -> Bytes {
    let (start, end, text) = match fields.get(name) {
        Some(old) => {
            let start = old.get().as_ptr().addr() - body.as_ptr().addr();
            (start, start + old.get().len(), value.to_owned())
        }
        None => {
            let closing_brace = body.trim_ascii_end().len() - 1;
            let comma = if fields.is_empty() { "" } else { "," };
            (closing_brace, closing_brace, format!("{comma}\"{name}\":{value}"))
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
