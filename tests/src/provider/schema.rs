//! The services' rules for tools.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::Format;
use super::read::{is_name, list, string};

/// The names of the tools, if all are valid.
pub(super) fn tools(format: Format, body: &Value) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for tool in if body.get("tools").is_some() { list(body, "tools")? } else { &[] } {
        let (tool, schema) = match format {
            Format::Anthropic => (tool, &tool["input_schema"]),
            Format::OpenAi => (&tool["function"], &tool["function"]["parameters"]),
            Format::Responses => (tool, &tool["parameters"]),
        };
        let name = string(tool, "name")?.to_owned();
        ensure!(is_name(&name) && !names.contains(&name), "invalid or repeated tool name {name:?}");
        // Strict mode is this API's default, and takes no optional argument.
        ensure!(format != Format::Responses || tool["strict"] == false, "{name} is strict");
        check(format, schema).with_context(|| format!("the schema of {name}"))?;
        names.push(name);
    }
    ensure!(format != Format::OpenAi || names.len() <= 128, "tools: array too long");
    Ok(names)
}

fn check(format: Format, schema: &Value) -> Result<()> {
    ensure!(schema["type"] == "object", "it must be an object");
    for keyword in ["oneOf", "anyOf", "allOf", "enum", "not"] {
        ensure!(schema.get(keyword).is_none(), "it has a top-level {keyword}");
    }
    for (name, property) in schema["properties"].as_object().context("it has no properties")? {
        let is_allowed = format != Format::Anthropic || is_name(&name.replace('.', "_"));
        ensure!(is_allowed, "property keys should match ^[a-zA-Z0-9_.-]{{1,64}}$");
        ensure!(property["type"] != "array" || !property["items"].is_null(), "{name} has no items");
        ensure!(!property["required"].is_boolean(), "{name} does not match draft 2020-12");
    }
    Ok(())
}
