//! Rewrites a tool's JSON Schema into what every provider accepts.
//!
//! The result may allow more than the original. The tool itself still checks its arguments.

use serde_json::{Map, Value, json};

type Object = Map<String, Value>;

const TYPES: [&str; 7] = ["object", "array", "string", "number", "integer", "boolean", "null"];
const COMBINATORS: [&str; 3] = ["allOf", "anyOf", "oneOf"];
/// How many schemas may be merged into the root. It also ends a cycle of references.
const MERGES: usize = 256;
const DEPTH: usize = 64;

/// An error says why there is no such schema.
pub(super) fn portable(schema: &Value) -> Result<Value, String> {
    let mut merges = MERGES;
    let mut root = flatten(schema, schema, &mut merges)?;
    root.retain(|keyword, _| !matches!(keyword.as_str(), "$schema" | "enum" | "const" | "not"));
    root.insert("type".into(), "object".into());
    root.entry("properties").or_insert_with(|| json!({}));
    let mut portable = Value::Object(root);
    let unrepaired = portable.clone();
    repair(&mut portable, &unrepaired, DEPTH)?;
    Ok(portable)
}

/// `schema` as one object, since providers take no reference or combinator at the top.
fn flatten(schema: &Value, root: &Value, merges: &mut usize) -> Result<Object, String> {
    *merges = merges.checked_sub(1).ok_or("its schema has too many alternatives at the top")?;
    let mut flat = schema.as_object().cloned().unwrap_or_default();
    if let Some(reference) = flat.shift_remove("$ref") {
        let target = flatten(resolve(&reference, root)?, root, merges)?;
        merge(&mut flat, vec![target], true);
    }
    for combinator in COMBINATORS {
        if let Some(Value::Array(branches)) = flat.shift_remove(combinator) {
            let branches = branches.iter().map(|branch| flatten(branch, root, merges));
            merge(&mut flat, branches.collect::<Result<_, _>>()?, combinator == "allOf");
        }
    }
    Ok(flat)
}

/// Adds the properties of `branches`, all of which hold, or else at least one.
fn merge(flat: &mut Object, branches: Vec<Object>, all_hold: bool) {
    let mut names = required(flat);
    for name in branches.iter().flat_map(required) {
        let is_needed = all_hold || branches.iter().all(|branch| required(branch).contains(&name));
        if is_needed && !names.contains(&name) {
            names.push(name);
        }
    }
    let mut variants: Vec<(String, Vec<Value>)> = Vec::new();
    for branch in std::iter::once(&*flat).chain(&branches) {
        for (name, schema) in
            branch.get("properties").and_then(Value::as_object).into_iter().flatten()
        {
            match variants.iter_mut().find(|(known, _)| known == name) {
                Some((_, schemas)) if schemas.contains(schema) => {}
                Some((_, schemas)) => schemas.push(schema.clone()),
                None => variants.push((name.clone(), vec![schema.clone()])),
            }
        }
    }
    let properties = variants.into_iter().map(|(name, mut schemas)| match schemas.len() {
        1 => (name, schemas.remove(0)),
        _ => (name, json!({ "anyOf": schemas })),
    });
    flat.insert("properties".into(), properties.collect());
    if !names.is_empty() {
        flat.insert("required".into(), names.into());
    }
}

fn required(schema: &Object) -> Vec<Value> {
    schema.get("required").and_then(Value::as_array).cloned().unwrap_or_default()
}

fn resolve<'a>(reference: &Value, root: &'a Value) -> Result<&'a Value, String> {
    let pointer = reference.as_str().and_then(|reference| reference.strip_prefix('#'));
    let target = pointer.and_then(|pointer| root.pointer(pointer));
    target.ok_or_else(|| format!("its schema refers to {reference}, which is not in it"))
}

/// Corrects what older drafts allowed, and what providers demand beyond the standard.
fn repair(schema: &mut Value, root: &Value, depth: usize) -> Result<(), String> {
    let depth = depth.checked_sub(1).ok_or("its schema is nested too deeply")?;
    let schema = match schema {
        Value::Object(schema) => schema,
        Value::Bool(_) => return Ok(()),
        other => return Err(format!("its schema has {other} in place of a schema")),
    };
    if let Some(reference) = schema.get("$ref") {
        resolve(reference, root)?;
    }
    schema.retain(|keyword, value| match keyword.as_str() {
        "type" => types(value).iter().all(|name| TYPES.iter().any(|known| name == known)),
        "required" | "enum" => value.is_array(),
        "exclusiveMinimum" | "exclusiveMaximum" => value.is_number(),
        "description" | "title" => value.is_string(),
        _ => true,
    });
    if let Some(tuple @ Value::Array(_)) = schema.get_mut("items") {
        *tuple = json!({ "anyOf": tuple.take() });
    }
    if schema.get("type").is_some_and(|value| types(value).contains(&"array".into())) {
        schema.entry("items").or_insert_with(|| json!({}));
    }
    for (keyword, value) in schema {
        match (keyword.as_str(), value) {
            ("properties" | "$defs" | "definitions" | "patternProperties", Value::Object(all)) => {
                all.values_mut().try_for_each(|schema| repair(schema, root, depth))?;
            }
            ("properties", other) => *other = json!({}),
            ("allOf" | "anyOf" | "oneOf" | "prefixItems", Value::Array(all)) => {
                all.iter_mut().try_for_each(|schema| repair(schema, root, depth))?;
            }
            ("items" | "additionalProperties" | "not", schema) => repair(schema, root, depth)?,
            _ => {}
        }
    }
    Ok(())
}

fn types(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn alternatives_become_one_object_that_requires_what_they_all_do() {
        let branch = |kind: &str, field: &str| {
            let properties = json!({ "kind": { "const": kind }, field: { "type": "string" } });
            json!({ "properties": properties, "required": ["kind", field] })
        };
        let schema = json!({
            "oneOf": [{ "$ref": "#/$defs/file" }, branch("web", "url")],
            "$defs": { "file": branch("file", "path") },
        });
        let portable = portable(&schema).unwrap();
        assert_eq!(portable["required"], json!(["kind"]));
        let properties = json!({
            "kind": { "anyOf": [{ "const": "file" }, { "const": "web" }] },
            "path": { "type": "string" },
            "url": { "type": "string" },
        });
        assert_eq!((&portable["properties"], portable.get("oneOf")), (&properties, None));
    }

    #[test]
    fn keywords_are_repaired_and_properties_of_the_same_name_are_not() {
        let schema = json!({ "properties": {
            "required": { "type": "any", "required": true },
            "type": { "type": ["array", "null"] },
        }});
        let properties =
            json!({ "required": {}, "type": { "type": ["array", "null"], "items": {} } });
        assert_eq!(portable(&schema).unwrap()["properties"], properties);
    }

    #[test]
    fn a_reference_that_leads_nowhere_or_in_a_circle_is_refused() {
        assert!(portable(&json!({ "$ref": "#" })).is_err());
        let dangling = json!({ "properties": { "a": { "$ref": "#/$defs/gone" } } });
        assert!(portable(&dangling).unwrap_err().contains("#/$defs/gone"));
    }
}
