//! `{{name.field}}` in a script's strings. What is filled in is never looked at again.

use serde_json::Value;

pub(super) fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || c == '_' || c == '-')
}

/// The reference that `text` starts with, and what follows it.
fn reference(text: &str) -> Option<(&str, &str)> {
    let inner = text.strip_prefix("{{")?;
    let (reference, rest) = inner.split_at(inner.find(['{', '}'])?);
    let reference = reference.trim();
    reference.split('.').all(is_name).then_some((reference, rest.strip_prefix("}}")?))
}

/// Braces around anything but a dotted name stay, and so does a reference after a backslash.
pub(super) fn fill_text<E>(
    mut text: &str,
    lookup: &impl Fn(&str) -> Result<Value, E>,
) -> Result<String, E> {
    let mut filled = String::new();
    while let Some(start) = text.find("{{") {
        let (before, from) = text.split_at(start);
        match (reference(from), before.strip_suffix('\\')) {
            (Some((reference, rest)), None) => {
                filled += before;
                match lookup(reference)? {
                    Value::String(value) => filled += value.trim_end(),
                    value => filled += &value.to_string(),
                }
                text = rest;
            }
            (found, unescaped) => {
                filled += unescaped.filter(|_| found.is_some()).unwrap_or(before);
                filled.push('{');
                text = &from[1..];
            }
        }
    }
    Ok(filled + text)
}

/// Fills every string in `value`. One that is only a reference takes that value's type.
pub(super) fn fill_value<E>(
    value: &Value,
    lookup: &impl Fn(&str) -> Result<Value, E>,
) -> Result<Value, E> {
    match value {
        Value::String(text) => match reference(text) {
            Some((reference, "")) => lookup(reference),
            _ => fill_text(text, lookup).map(Value::String),
        },
        Value::Array(items) => items.iter().map(|item| fill_value(item, lookup)).collect(),
        Value::Object(fields) => {
            fields.iter().map(|(key, field)| Ok((key, fill_value(field, lookup)?))).collect()
        }
        other => Ok(other.clone()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn lookup(reference: &str) -> Result<Value, String> {
        match reference {
            "a.text" => Ok("{{a.code}}\n".into()),
            "a.code" => Ok(7.into()),
            other => Err(other.into()),
        }
    }

    #[test]
    fn only_references_are_filled_and_only_once() {
        let fill = |text| fill_text(text, &lookup);
        assert_eq!(fill("é {{ a.text }}, {{{a.code}}}").unwrap(), "é {{a.code}}, {7}");
        assert_eq!(fill(r"{{.Id}} \{{b}} \{{ {{").unwrap(), r"{{.Id}} {{b}} \{{ {{");
        assert_eq!(fill("{{b}}").unwrap_err(), "b");
    }

    #[test]
    fn a_lone_reference_keeps_its_type() {
        let filled = fill_value(&json!({ "x": ["{{a.code}}", "={{a.code}}", 1] }), &lookup);
        assert_eq!(filled.unwrap(), json!({ "x": [7, "=7", 1] }));
    }
}
