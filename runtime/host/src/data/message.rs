use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Image;
use super::usage::is_zero;
use crate::base::{JobId, random_id};

/// One entry of a stored conversation.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "role", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Message {
    /// Prompts, wakes and notices.
    #[non_exhaustive]
    User {
        /// What the model reads.
        text: String,
        /// The jobs whose end this message announces.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        ended: Vec<JobId>,
        /// The length in bytes of the start of `text` that the host wrote, such as notices. The
        /// rest is the user's [prompt](Message::prompt).
        #[serde(default, skip_serializing_if = "is_zero")]
        host_bytes: usize,
        /// The images that came with the prompts.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        images: Vec<Image>,
    },
    /// A model's reply.
    #[non_exhaustive]
    Assistant {
        /// What it said.
        text: String,
        /// The tools it asked for.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        calls: Vec<ToolUse>,
        /// Whatever the provider needs to see again, such as signed reasoning.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        provider_data: Option<Value>,
    },
    /// The result of one tool call.
    #[non_exhaustive]
    ToolResult {
        /// The [`ToolUse::id`] that this answers.
        call: String,
        /// The tool's name.
        tool: String,
        /// A JSON object.
        output: Value,
        /// Whether the call was refused or failed.
        is_error: bool,
        /// The jobs whose end this result was the first to carry.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        ended: Vec<JobId>,
    },
}

impl Message {
    /// A message from the user.
    pub fn user(text: impl Into<String>) -> Self {
        Self::User { text: text.into(), ended: Vec::new(), host_bytes: 0, images: Vec::new() }
    }

    /// A message in the user's role that the user did not write, such as a backend's instruction to
    /// its model.
    pub fn note(text: impl Into<String>) -> Self {
        let text = text.into();
        Self::User { host_bytes: text.len(), text, ended: Vec::new(), images: Vec::new() }
    }

    /// Replaces the images of a message in the user's role. Any other is left as it is.
    #[must_use]
    pub fn with_images(mut self, replacement: Vec<Image>) -> Self {
        if let Self::User { images, .. } = &mut self {
            *images = replacement;
        }
        self
    }

    /// A model's reply.
    pub fn assistant(text: impl Into<String>, calls: Vec<ToolUse>) -> Self {
        Self::Assistant { text: text.into(), calls, provider_data: None }
    }

    /// Sets what the provider needs to see again. It changes only a model's reply.
    #[must_use]
    pub fn with_provider_data(mut self, data: Option<Value>) -> Self {
        if let Self::Assistant { provider_data, .. } = &mut self {
            *provider_data = data;
        }
        self
    }

    /// The result of `call`.
    pub fn tool_result(call: &ToolUse, output: Value, is_error: bool) -> Self {
        let (call, tool) = (call.id.clone(), call.tool.clone());
        Self::ToolResult { call, tool, output, is_error, ended: Vec::new() }
    }

    /// The text of a user's or a model's message.
    pub fn text(&self) -> Option<&str> {
        match self {
            Self::User { text, .. } | Self::Assistant { text, .. } => Some(text),
            Self::ToolResult { .. } => None,
        }
    }

    /// What the user said in this message, without the notices and wakes that came with it.
    pub fn prompt(&self) -> Option<&str> {
        let Self::User { text, ended, host_bytes, images } = self else { return None };
        let prompt = match *host_bytes {
            // Store format 1 does not say where the notices end.
            0 if !ended.is_empty() => text.splitn(ended.len() + 1, "</job-notice>").last()?,
            start => text.get(start..)?,
        };
        Some(prompt.trim_start_matches('\n')).filter(|text| !text.is_empty() || !images.is_empty())
    }

    /// The images of a prompt, or those that a tool's result lists under `images`.
    pub fn images(&self) -> Vec<Image> {
        match self {
            Self::User { images, .. } => images.clone(),
            Self::ToolResult { output, .. } => {
                let listed = output["images"].as_array().into_iter().flatten();
                listed.filter_map(|image| Image::deserialize(image).ok()).collect()
            }
            Self::Assistant { .. } => Vec::new(),
        }
    }

    /// The jobs whose end this message announces. Each job is in at most one message.
    pub fn ended_jobs(&self) -> &[JobId] {
        match self {
            Self::User { ended, .. } | Self::ToolResult { ended, .. } => ended,
            Self::Assistant { .. } => &[],
        }
    }
}

/// A request to call a tool.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ToolUse {
    /// Pairs the call with its result.
    pub id: String,
    /// The tool's name.
    pub tool: String,
    /// The arguments, which should be a JSON object.
    pub input: Value,
}

impl ToolUse {
    /// A call with a fresh id.
    pub fn new(tool: impl Into<String>, input: Value) -> Self {
        Self { id: random_id("call"), tool: tool.into(), input }
    }

    /// Uses the id that a provider chose.
    #[must_use]
    pub fn with_id(mut self, id: impl Into<String>) -> Self {
        self.id = id.into();
        self
    }
}
