use genai::adapter::AdapterKind;

/// The environment variables that keys are read from. Keep them out of the environment of jobs.
pub const KEY_VARIABLES: &[&str] =
    &[Provider::Anthropic.key_variable(), Provider::OpenAi.key_variable()];

/// A wire format, and the defaults of the service that defined it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Provider {
    Anthropic,
    OpenAi,
}

impl Provider {
    pub(crate) const ALL: [Self; 2] = [Self::Anthropic, Self::OpenAi];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Anthropic => "anthropic",
            Self::OpenAi => "openai",
        }
    }

    pub(crate) const fn key_variable(self) -> &'static str {
        match self {
            Self::Anthropic => "ANTHROPIC_API_KEY",
            Self::OpenAi => "OPENAI_API_KEY",
        }
    }

    pub(crate) fn base_url(self) -> &'static str {
        match self {
            Self::Anthropic => "https://api.anthropic.com/v1/",
            Self::OpenAi => "https://api.openai.com/v1/",
        }
    }

    pub(crate) fn adapter(self) -> AdapterKind {
        match self {
            Self::Anthropic => AdapterKind::Anthropic,
            Self::OpenAi => AdapterKind::OpenAI,
        }
    }

    /// What the model knows a tool by. genai would swap one named `web_search` for Anthropic's own.
    pub(crate) fn wire_name(self, tool: &str) -> &str {
        if self == Self::Anthropic && tool == SEARCH { SEARCH_ALIAS } else { tool }
    }

    /// Undoes [`Self::wire_name`].
    pub(crate) fn tool_name(self, wire: &str) -> &str {
        if self == Self::Anthropic && wire == SEARCH_ALIAS { SEARCH } else { wire }
    }
}

const SEARCH: &str = "web_search";
const SEARCH_ALIAS: &str = "web_search--local";
