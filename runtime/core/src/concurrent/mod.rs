//! Combinators that run several bodies on the calling task.
//!
//! Each runs its branches inside one parallel scope, the group. To stop a branch it drops it, and
//! the group's close waits for that cleanup and keeps its failures.
//!
//! A branch can decide the whole as soon as its body has ended. The others are stopped then, and not
//! after its cleanup, which may take any time.

mod all;
mod branches;
mod nursery;
mod pair;
mod race;

use std::panic::Location;

pub use nursery::Nursery;

use crate::tree::{Kind, Origin, role};
use crate::{Cause, Name, Scope, Scoped};

/// Which ending of a branch makes the others pointless.
#[derive(Clone, Copy, PartialEq, Eq)]
enum DecidedBy {
    Success,
    Failure,
    Either,
    Nothing,
}

impl DecidedBy {
    fn is_met_by<F, Fut, T>(self, branch: &Scoped<F, Fut, T>) -> bool {
        branch.verdict().is_some_and(|is_success| match self {
            Self::Success => is_success,
            Self::Failure => !is_success,
            Self::Either => true,
            Self::Nothing => false,
        })
    }

    /// The errors of a branch that do not decide are tolerated.
    fn role(self) -> u16 {
        if matches!(self, Self::Success | Self::Nothing) { role::TOLERATED } else { 0 }
    }
}

impl Scope {
    fn group<F, Fut, T>(
        &self,
        name: impl Into<Name>,
        location: &'static Location<'static>,
        body: F,
    ) -> Scoped<F, Fut, T>
    where
        F: FnOnce(Scope) -> Fut,
        Fut: Future<Output = anyhow::Result<T>>,
    {
        self.scoped_from(Origin::at(name, Kind::Inline, location).with_role(role::PARALLEL), body)
    }

    #[expect(
        clippy::redundant_closure,
        reason = "around a bare async closure that borrows, the compiler cannot prove `Send`"
    )]
    fn branch<F, Fut, T>(
        &self,
        name: &'static str,
        decided_by: DecidedBy,
        body: F,
    ) -> Scoped<impl FnOnce(Scope) -> Fut + use<F, Fut, T>, Fut, T>
    where
        F: FnOnce(Scope) -> Fut,
        Fut: Future<Output = anyhow::Result<T>>,
    {
        let origin = Origin::at(name, Kind::Inline, self.node.location);
        self.scoped_from(origin.with_role(decided_by.role() | role::BRANCH), |scope| body(scope))
    }

    /// Gives `values` after a success. After a failure, their destructors cannot hide it.
    fn keep_if<T>(&self, outcome: Result<(), Cause>, values: T) -> Result<T, Cause> {
        match outcome {
            Ok(()) => Ok(values),
            Err(cause) => {
                self.node.dispose(values);
                Err(cause)
            }
        }
    }
}
