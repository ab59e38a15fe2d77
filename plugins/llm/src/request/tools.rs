//! The tools that a request can offer.

use rig_core::completion::ToolDefinition;
use rig_core::message::ToolName;
use scopetree_host::{ModelRequest, ToolSpec};

use super::{schema, warn_once};
use crate::format::Format;

/// OpenAI's limit in Chat Completions.
const CHAT_TOOLS: usize = 128;

/// A tool that the server would refuse is left out, since it would take all the others with it.
pub(super) async fn offer(format: Format, asked: &ModelRequest<'_>) -> Vec<ToolDefinition> {
    let mut offered = Vec::new();
    for tool in asked.tools() {
        let definition = if format == Format::Chat && offered.len() == CHAT_TOOLS {
            Err(format!("Chat Completions takes at most {CHAT_TOOLS} tools"))
        } else {
            define(format, tool)
        };
        match definition {
            Ok(definition) => offered.push(definition),
            Err(why) => {
                let message =
                    format!("the tool `{}` is not offered to the model: {why}", tool.name);
                warn_once(asked, message).await;
            }
        }
    }
    offered
}

fn define(format: Format, tool: &ToolSpec) -> Result<ToolDefinition, String> {
    let name = ToolName::new(&tool.name).map_err(|error| error.to_string())?;
    let schema = schema::portable(&tool.input_schema)?;
    let mut arguments = schema["properties"].as_object().into_iter().flat_map(|all| all.keys());
    if format == Format::Messages
        && let Some(argument) = arguments.find(|name| !is_anthropic_argument(name))
    {
        return Err(format!("Anthropic takes no argument named {argument:?}"));
    }
    Ok(ToolDefinition::new(name, &tool.description, schema))
}

fn is_anthropic_argument(name: &str) -> bool {
    (1..=64).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}
