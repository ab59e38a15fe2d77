use crate::Cause;

/// How a scope ended, as its finalizers see it.
///
/// A scope with a body ends as its body did: in success, or with a [`Cause`] if the body failed,
/// panicked or was interrupted. A scope without one ends in success when it is closed directly, and
/// otherwise as its parent did.
///
/// A success becomes a failure as soon as the scope's result is sure to be one, because a fiber
/// that nobody joined has failed. A finalizer that fails during the close does not change what the
/// remaining ones see.
#[derive(Clone, Debug)]
pub struct Exit(pub(crate) Option<Cause>);

impl Exit {
    /// Whether the scope ended without a failure, a panic or an interruption.
    pub fn is_success(&self) -> bool {
        self.0.is_none()
    }

    /// Whether the scope was interrupted and nothing else went wrong.
    pub fn is_interrupted(&self) -> bool {
        self.0.as_ref().is_some_and(Cause::is_interrupted)
    }

    /// What went wrong, unless the exit is a success.
    pub fn cause(&self) -> Option<&Cause> {
        self.0.as_ref()
    }
}
