//! Rewrites a tool's JSON Schema in the subset that MCP clients and their models agree on.

use serde_json::{Map, Value, json};

type Object = Map<String, Value>;

/// The same schema without lists of types, `null` for an argument that can be left out, `oneOf`
/// over constants, or formats of numbers. All that fits the result also fits `schema`.
pub(super) fn portable(mut schema: Value) -> Object {
    simplify(&mut schema, false);
    let Value::Object(mut schema) = schema else { return Object::new() };
    schema.entry("properties").or_insert_with(|| json!({}));
    schema
}

fn simplify(schema: &mut Value, optional: bool) {
    let Value::Object(schema) = schema else { return };
    if optional {
        drop_null(schema);
    }
    join_constants(schema);
    if schema.get("format").and_then(Value::as_str).is_some_and(is_number_format) {
        schema.remove("format");
    }
    if let Some(Value::Array(types)) = schema.get("type").cloned() {
        if let [only] = &types[..] {
            schema["type"] = only.clone();
        } else if !schema.contains_key("anyOf") {
            schema.remove("type");
            schema
                .insert("anyOf".into(), types.iter().map(|name| json!({ "type": name })).collect());
        }
    }
    let required = schema.get("required").and_then(Value::as_array).cloned().unwrap_or_default();
    for (keyword, value) in schema {
        match (keyword.as_str(), value) {
            ("properties", Value::Object(properties)) => {
                for (name, property) in properties {
                    simplify(property, !required.iter().any(|required| required == name));
                }
            }
            ("anyOf" | "oneOf" | "allOf", Value::Array(choices)) => {
                choices.iter_mut().for_each(|choice| simplify(choice, false));
            }
            ("items" | "additionalProperties", inner) => simplify(inner, false),
            _ => {}
        }
    }
}

fn drop_null(schema: &mut Object) {
    let nulls =
        [("type", json!("null")), ("enum", Value::Null), ("anyOf", json!({"type": "null"}))];
    for (keyword, null) in nulls {
        if let Some(Value::Array(choices)) = schema.get_mut(keyword)
            && choices.len() > 1
        {
            choices.retain(|choice| *choice != null);
        }
    }
    if schema.get("default") == Some(&Value::Null) {
        schema.remove("default");
    }
    if let Some([Value::Object(only)]) =
        schema.get("anyOf").and_then(Value::as_array).cloned().as_deref()
        && only.keys().all(|keyword| keyword == "description" || !schema.contains_key(keyword))
    {
        schema.remove("anyOf");
        for (keyword, value) in only {
            schema.entry(keyword).or_insert_with(|| value.clone());
        }
    }
}

/// An enum whose variants have doc comments is derived as a `oneOf`.
fn join_constants(schema: &mut Object) {
    let Some(choices) = schema.get("oneOf").and_then(Value::as_array) else { return };
    let names: Option<Vec<_>> = choices.iter().map(|choice| choice["const"].as_str()).collect();
    let Some(names) = names else { return };
    let meanings = names.iter().zip(choices).filter_map(|(name, choice)| {
        choice["description"].as_str().map(|meaning| format!("{name}: {meaning}"))
    });
    let own = schema.get("description").and_then(Value::as_str).map(str::to_owned);
    let description = own.into_iter().chain(meanings).collect::<Vec<_>>().join("\n");
    let joined =
        [("type", json!("string")), ("enum", json!(names)), ("description", json!(description))];
    schema.remove("oneOf");
    schema.extend(joined.map(|(keyword, value)| (keyword.to_owned(), value)));
}

fn is_number_format(format: &str) -> bool {
    let name = format.trim_end_matches(|c: char| c.is_ascii_digit());
    matches!(name, "int" | "uint" | "float" | "double")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn property(schema: Value, required: bool) -> Value {
        let required = if required { json!(["format"]) } else { json!([]) };
        let schema =
            json!({ "type": "object", "properties": { "format": schema }, "required": required });
        portable(schema)["properties"]["format"].clone()
    }

    #[test]
    fn an_optional_argument_loses_null_and_its_number_format() {
        let schema = json!({ "type": ["integer", "null"], "format": "uint64", "default": null });
        assert_eq!(property(schema, false), json!({ "type": "integer" }));
    }

    #[test]
    fn a_required_argument_keeps_null() {
        let expected = json!({ "anyOf": [{ "type": "string" }, { "type": "null" }] });
        assert_eq!(property(json!({ "type": ["string", "null"] }), true), expected);
    }

    #[test]
    fn documented_variants_become_one_enum() {
        let variants = json!([{ "const": "a", "description": "First." }, { "const": "b" }]);
        let schema =
            json!({ "description": "Pick.", "anyOf": [{ "oneOf": variants }, { "type": "null" }] });
        let expected =
            json!({ "type": "string", "enum": ["a", "b"], "description": "Pick.\na: First." });
        assert_eq!(property(schema, false), expected);
    }

    #[test]
    fn other_schemas_are_left_alone() {
        let schema = json!({ "type": "string", "format": "uri", "examples": [{ "type": ["x"] }] });
        assert_eq!(property(schema.clone(), false), schema);
    }
}
