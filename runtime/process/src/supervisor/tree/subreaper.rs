//! Linux: orphans become our children, so "no children" means that the tree is empty.

#![allow(unsafe_code, reason = "the supervisor is built without crates")]

use std::{
    ffi::{c_int, c_ulong},
    io,
};

use super::{Tree, signal_all};
use crate::{
    shared::{
        abi::{
            WNOHANG,
            linux::{__WALL, PR_SET_CHILD_SUBREAPER},
        },
        report::{Mode, Report},
        stopping::Signal,
        table::{self, Entry},
    },
    supervisor::sys::{check, prctl, waitpid},
};

pub(super) fn adopt_orphans() -> io::Result<()> {
    // SAFETY: the option takes an integer.
    check(unsafe { prctl(PR_SET_CHILD_SUBREAPER, 1 as c_ulong) }).map(drop)
}

pub(super) struct Subreaper {
    leader: i32,
    exit: Option<i32>,
    empty: bool,
}

impl Subreaper {
    pub(super) fn new(leader: i32) -> Self {
        Self { leader, exit: None, empty: false }
    }
}

impl Tree for Subreaper {
    fn introduce(&self, report: &mut Report) {
        (report.leader, report.mode) = (self.leader, Mode::Supervisor);
    }

    fn exit(&mut self) -> Option<i32> {
        let mut status: c_int = 0;
        while !self.empty {
            // `__WALL` includes children that were cloned with an unusual exit signal.
            match waitpid(-1, &mut status, WNOHANG | __WALL) {
                0 => break,
                ..0 => self.empty = true,
                pid if pid == self.leader => self.exit = self.exit.or(Some(status)),
                _ => {}
            }
        }
        self.exit
    }

    fn members(&mut self) -> Vec<Entry> {
        table::descendants(std::process::id().cast_signed())
    }

    fn is_empty(&self) -> bool {
        self.empty
    }

    fn signal(&mut self, signal: Signal) -> bool {
        // The group's number is ours only until the leader is reaped.
        signal_all(&self.members(), self.exit.is_none().then_some(self.leader), signal)
    }
}
