//! Records as text.
//!
//! `serde_json` writes any depth but parses only 128 levels. A tool's arguments may come close to
//! that before a record wraps them, and one unreadable message would lose its whole session.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Result, Value, from_str};

/// Keeps a damaged record from overflowing the stack.
const EXTRA_LEVELS: usize = 128;

/// Starts with room for most records, since the writer's time is what limits the store.
pub(crate) fn print(record: &impl Serialize) -> anyhow::Result<String> {
    let mut text = Vec::with_capacity(1000);
    serde_json::to_writer(&mut text, record)?;
    Ok(String::from_utf8(text)?)
}

pub(crate) fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    from_str(text).or_else(|_| serde_json::from_value(peel(text, EXTRA_LEVELS)?))
}

/// Takes the outer levels apart one at a time, until what is inside can be parsed.
fn peel(text: &str, levels: usize) -> Result<Value> {
    let inner = |raw: &RawValue| peel(raw.get(), levels - 1);
    match from_str(text) {
        Err(_) if levels > 0 && text.starts_with('[') => {
            from_str::<Vec<&RawValue>>(text)?.into_iter().map(inner).collect()
        }
        Err(_) if levels > 0 && text.starts_with('{') => {
            let fields = from_str::<BTreeMap<String, &RawValue>>(text)?;
            fields.into_iter().map(|(name, raw)| Ok((name, inner(raw)?))).collect()
        }
        parsed => parsed,
    }
}
