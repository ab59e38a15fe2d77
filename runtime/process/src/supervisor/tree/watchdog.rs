//! Any Unix: the tree is whoever can be traced to the leader's session, or to an earlier census.
//!
//! The leader stays unreaped until the end, which keeps the number of its session and group ours.
//! A process escapes if it leaves the session and loses its parent between two censuses.

use std::time::Duration;

use super::{Tree, signal_all};
use crate::{
    shared::{
        report::{Identity, Mode, Report},
        stopping::Signal,
        table::{Census, Entry},
    },
    supervisor::sys,
};

pub(super) struct Watchdog {
    leader: i32,
    known: Vec<Identity>,
    census: Census,
    exit: Option<i32>,
    empty: bool,
}

impl Watchdog {
    pub(super) fn new(leader: i32) -> Self {
        Self { leader, known: Vec::new(), census: Census::default(), exit: None, empty: false }
    }

    fn finish(&mut self) {
        // For a process that the system hides from us.
        let _ = Signal::Kill.send_to(-self.leader);
        sys::waitpid(self.leader, &mut 0, 0);
        self.empty = true;
    }
}

impl Tree for Watchdog {
    fn introduce(&self, report: &mut Report) {
        (report.leader, report.mode) = (self.leader, Mode::Watchdog);
    }

    fn exit(&mut self) -> Option<i32> {
        self.exit = self.exit.or_else(|| sys::peek_exit(self.leader));
        self.exit
    }

    fn members(&mut self) -> Vec<Entry> {
        if self.empty {
            return Vec::new();
        }
        let mut census = || self.census.relatives(&self.known, &[self.leader]);
        // Twice, since a listing can miss a process that forks and exits during it.
        let members =
            census().and_then(|first| if first.is_empty() { census() } else { Ok(first) });
        let Ok(members) = members else { return Vec::new() };
        self.known = members.iter().map(|member| member.id.clone()).collect();
        if members.is_empty() && self.exit.is_some() {
            self.finish();
        }
        members
    }

    fn is_empty(&self) -> bool {
        self.empty
    }

    fn signal(&mut self, signal: Signal) -> bool {
        let members = self.members();
        self.empty || signal_all(&members, Some(self.leader), signal)
    }

    fn census_pauses(&self) -> (Duration, Duration) {
        (Duration::from_millis(4), Duration::from_millis(500))
    }
}
