use serde::{Deserialize, Serialize};

/// The environment variables that keys are read from. Keep them out of the environment of jobs.
pub const KEY_VARIABLES: &[&str] = &[Format::Messages.key_variable(), Format::Chat.key_variable()];

/// A wire format, and the defaults of the service that defined it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Format {
    /// Anthropic's Messages API.
    Messages,
    /// OpenAI's Chat Completions API.
    Chat,
    /// OpenAI's Responses API.
    Responses,
}

impl Format {
    pub(crate) const ALL: [Self; 3] = [Self::Messages, Self::Chat, Self::Responses];

    /// The `PROVIDER` in `PROVIDER::NAME`.
    pub(crate) fn provider(self) -> &'static str {
        match self {
            Self::Messages => "anthropic",
            Self::Chat => "openai",
            Self::Responses => "openai-responses",
        }
    }

    pub(crate) const fn key_variable(self) -> &'static str {
        match self {
            Self::Messages => "ANTHROPIC_API_KEY",
            Self::Chat | Self::Responses => "OPENAI_API_KEY",
        }
    }

    pub(crate) fn url_variable(self) -> &'static str {
        match self {
            Self::Messages => "ANTHROPIC_BASE_URL",
            Self::Chat | Self::Responses => "OPENAI_BASE_URL",
        }
    }

    pub(crate) fn base_url(self) -> &'static str {
        match self {
            Self::Messages => "https://api.anthropic.com/v1/",
            Self::Chat | Self::Responses => "https://api.openai.com/v1/",
        }
    }

    pub(crate) fn path(self) -> &'static str {
        match self {
            Self::Messages => "messages",
            Self::Chat => "chat/completions",
            Self::Responses => "responses",
        }
    }
}
