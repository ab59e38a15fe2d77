//! The environment variables that hold the host's own keys, which jobs do not inherit.

/// Each has its key in `NAME_API_KEY`. Other keys may be the project's, which its commands need.
const SERVICES: &str = "AIHUBMIX ALIYUN ANTHROPIC API_ROUTE ATLASCLOUD BAIDU BEDROCK BIGMODEL \
    CLOUDGPU COHERE DEEPSEEK FIREWORKS GEMINI GROQ HEABSY KIMI MIMO MINIMAX \
    MISTRAL MOONSHOT NEBIUS OLLAMA OMLX OPENAI OPENCODE_GO OPENROUTER \
    OPEN_ROUTER QWEN_CLOUD REQUESTY RUNCRATE TEMPORAL TOGETHER VERTEX XAI \
    ZAI";

pub(super) fn is_host_key(name: &str) -> bool {
    match name.strip_suffix("_API_KEY") {
        Some(service) => SERVICES.split(' ').any(|known| known == service),
        None => matches!(name, "ANTHROPIC_AUTH_TOKEN" | "CLAUDE_CODE_OAUTH_TOKEN"),
    }
}
