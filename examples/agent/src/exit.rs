//! How the program ends.

use std::fmt::Display;
use std::process::ExitCode;

use scopetree::CloseError;
use scopetree_host::ErrorCode;

use crate::signals::Signal;

/// The documented exit codes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Exit {
    Success,
    Failed,
    Usage,
    Unsettled,
    Signal(Signal),
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(match exit {
            Exit::Success => 0,
            Exit::Failed => 1,
            Exit::Usage => 2,
            Exit::Unsettled => 3,
            Exit::Signal(signal) => signal.exit_code(),
        })
    }
}

/// Why a command gave up: a short message that names the cause, and an exit code.
#[derive(Debug)]
pub(crate) struct Failure {
    exit: Exit,
    message: String,
}

impl Failure {
    /// A bad flag, file or variable.
    pub(crate) fn usage(message: impl Display) -> Self {
        Self { exit: Exit::Usage, message: message.to_string() }
    }

    /// Anything that is not the caller's mistake.
    pub(crate) fn failed(message: impl Display) -> Self {
        Self { exit: Exit::Failed, message: message.to_string() }
    }

    pub(crate) fn report(self) -> Exit {
        tracing::error!("{}", self.message);
        self.exit
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}

impl From<Signal> for Failure {
    fn from(signal: Signal) -> Self {
        Self { exit: Exit::Signal(signal), message: "interrupted".into() }
    }
}

impl From<scopetree_host::Error> for Failure {
    fn from(error: scopetree_host::Error) -> Self {
        use ErrorCode::{CwdNotFound, InvalidArgument, UnknownJob, UnknownSession};
        match error.code() {
            CwdNotFound | InvalidArgument | UnknownJob | UnknownSession => Self::usage(error),
            _ => Self::failed(error),
        }
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::failed(scopetree_host::util::describe(&error))
    }
}

impl From<CloseError> for Failure {
    fn from(error: CloseError) -> Self {
        Self::failed(format!("the cleanup is incomplete: {error}"))
    }
}

impl From<crate::toml_file::FileError> for Failure {
    fn from(error: crate::toml_file::FileError) -> Self {
        Self::usage(error)
    }
}

#[cfg(test)]
mod tests {
    use anyhow::{Context, anyhow};

    use super::*;

    #[tokio::test]
    async fn the_text_of_a_cause_is_given_once() {
        let failed = scopetree::scoped("work", async |_| Err::<(), _>(anyhow!("out of paper")));
        let Failure { message, .. } = failed.await.context("cannot print").unwrap_err().into();
        assert!(message.starts_with("cannot print: "), "{message}");
        assert_eq!(message.matches("out of paper").count(), 1, "{message}");
    }
}
