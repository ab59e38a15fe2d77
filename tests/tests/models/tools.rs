//! Tools and results that a provider would refuse as they are.

use scopetree_host::{Activation, Message, NoArguments, PluginEntry, Tool, ToolSpec};
use scopetree_tests::provider::{Answer, Format, Provider};
use serde_json::{Value, json};

use crate::support::{Chat, llm};

fn with_schemas(schemas: Vec<(String, Value)>) -> PluginEntry {
    PluginEntry::from_fn("schemas", async move |plugin: Activation| {
        for (name, schema) in schemas {
            let spec = ToolSpec::new(name, "Has a schema.", schema);
            plugin.tool(Tool::from_spec(spec, async |_, _| Ok("ran")))?;
        }
        Ok(())
    })
}

#[tokio::test]
async fn a_schema_is_rewritten_or_left_out_and_takes_no_other_tool_with_it() {
    let by = |field: &str| json!({"properties": {field: {"type": "string"}}, "required": [field]});
    let schemas = [
        ("either", json!({"type": "object", "anyOf": [by("id"), by("url")]})),
        ("bare", json!({"type": "object"})),
        (
            "old",
            json!({"type": "object", "properties": {"a": {"type": "array", "required": true}}}),
        ),
        ("dangling", json!({"type": "object", "properties": {"a": {"$ref": "#/$defs/gone"}}})),
        ("odd", json!({"type": "object", "properties": {"$filter": {"type": "string"}}})),
    ];
    for format in Format::ALL {
        let provider = Provider::script([Answer::call("either", json!({})), Answer::text("done")]);
        let plugin = with_schemas(schemas.clone().map(|(name, it)| (name.into(), it)).into());
        let said = Chat::with_plugin(llm(format, &provider), plugin).await.ask("go").await;
        assert_eq!(said.answer(), "done");
        let left_out =
            if format == Format::Anthropic { &["dangling", "odd"][..] } else { &["dangling"] };
        let offered = &provider.requests()[1].tools;
        for (name, _) in &schemas {
            let warnings = said.warnings.iter().filter(|it| it.contains(&format!("`{name}`")));
            let is_left_out = left_out.contains(name);
            assert_eq!(warnings.count(), usize::from(is_left_out), "{:?}", said.warnings);
            assert_eq!(offered.iter().all(|tool| tool != name), is_left_out, "{offered:?}");
        }
    }
}

#[tokio::test]
async fn tools_past_the_limit_of_chat_completions_are_left_out() {
    let provider = Provider::script([Answer::text("done")]);
    let schemas = (0..130).map(|n| (format!("tool{n}"), json!({"type": "object"}))).collect();
    let chat = Chat::with_plugin(llm(Format::OpenAi, &provider), with_schemas(schemas)).await;
    let said = chat.ask("go").await;
    assert_eq!((said.answer(), said.warnings.len()), ("done", 2));
}

#[tokio::test]
async fn the_model_gets_the_ends_of_a_huge_result_and_the_store_all_of_it() {
    const BYTES: usize = 5_000_000;
    let plugin = PluginEntry::from_fn("huge", async |plugin: Activation| {
        let dump = async |_, _: NoArguments| Ok(format!("START{}END", "x".repeat(BYTES)));
        Ok(plugin.tool(Tool::new("dump", "Says a lot.", dump))?)
    });
    for format in Format::ALL {
        let answers = [Answer::call("dump", json!({})), Answer::text("done")];
        let provider = Provider::script(answers).with_context(30_000);
        let chat = Chat::with_plugin(llm(format, &provider), plugin.clone()).await;
        assert_eq!((chat.ask("go").await.answer(), provider.overflows()), ("done", 0));
        let seen = provider.requests()[1].results()[0].as_str().unwrap().to_owned();
        assert!(seen.starts_with("START") && seen.ends_with("END"));
        let stored = chat.session.messages().await.unwrap();
        let Message::ToolResult { output, .. } = &stored[2] else { panic!("no result") };
        assert_eq!(output["text"].as_str().unwrap().len(), BYTES + 8);
    }
}
