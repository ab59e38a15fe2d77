//! The variables that set a ceiling. Ours ranks above the config, and Claude Code's below it.

use std::time::Duration;

use scopetree_host::Ceiling;

use crate::exit::Failure;

const OURS: &str = "SCOPETREE_CEILING";
const CLAUDE: &str = "CLAUDE_CODE_PRINT_BG_WAIT_CEILING_MS";

fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

pub(super) fn from_our_variable() -> Result<Option<Ceiling>, Failure> {
    let ceiling = variable(OURS).map(|value| value.parse()).transpose();
    ceiling.map_err(|error| Failure::usage(format!("{OURS}: {error}")))
}

/// It was not set for us, so a bad value is no error.
pub(super) fn from_claude_variable() -> Ceiling {
    let Some(value) = variable(CLAUDE) else { return Ceiling::default() };
    match value.parse() {
        Ok(0) => {
            tracing::warn!(
                "{CLAUDE}=0 does not wait here, although Claude Code itself reads 0 as no limit; \
                 pass --ceiling none for that"
            );
            Duration::ZERO.into()
        }
        Ok(milliseconds) => Duration::from_millis(milliseconds).into(),
        Err(_) => {
            tracing::warn!("{CLAUDE}={value} is ignored: it is not a number of milliseconds");
            Ceiling::default()
        }
    }
}
