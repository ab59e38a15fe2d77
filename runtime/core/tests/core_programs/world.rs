//! The record of what one program did, from which the rules are checked.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard};

use scopetree::Cause;

/// Past this many steps a program only winds down.
const MAX_STEPS: usize = 150;

/// Where code runs, as the calls of combinators and bodies that lead to it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Trail {
    pub(crate) calls: Vec<usize>,
    /// The calls among them that tolerate errors.
    pub(crate) tolerant: Vec<usize>,
    /// A scope further out was used on the way, and it may be given the errors.
    pub(crate) has_detour: bool,
}

struct Fault {
    trail: Trail,
    /// A panic or a failed finalizer.
    always_counts: bool,
    is_heard: bool,
}

#[derive(Default)]
struct Record {
    calls: usize,
    steps: usize,
    faults: Vec<Fault>,
    runs_of_each_finalizer: Vec<u32>,
    broken: BTreeSet<&'static str>,
}

#[derive(Default)]
pub(crate) struct World(Mutex<Record>);

fn faults_in(text: &str) -> impl Iterator<Item = usize> {
    text.split("<fault ").skip(1).map(|rest| rest.split('>').next().unwrap().parse().unwrap())
}

impl World {
    fn record(&self) -> MutexGuard<'_, Record> {
        self.0.lock().unwrap()
    }

    pub(crate) fn check(&self, holds: bool, rule: &'static str) {
        if !holds {
            self.record().broken.insert(rule);
        }
    }

    pub(crate) fn broken(&self) -> BTreeSet<&'static str> {
        self.record().broken.clone()
    }

    pub(crate) fn steps(&self) -> usize {
        self.record().steps
    }

    pub(crate) fn may_step(&self) -> bool {
        self.record().steps += 1;
        self.steps() < MAX_STEPS
    }

    pub(crate) fn new_call(&self) -> usize {
        self.record().calls += 1;
        self.record().calls
    }

    pub(crate) fn new_finalizer(&self) -> usize {
        self.record().runs_of_each_finalizer.push(0);
        self.record().runs_of_each_finalizer.len() - 1
    }

    pub(crate) fn end_finalizer(&self, id: usize) {
        self.record().runs_of_each_finalizer[id] += 1;
    }

    /// Gives the text by which the fault is recognised later.
    pub(crate) fn raise(&self, trail: &Trail, always_counts: bool) -> String {
        let faults = &mut self.record().faults;
        faults.push(Fault { trail: trail.clone(), always_counts, is_heard: false });
        format!("<fault {}>", faults.len() - 1)
    }

    /// Whether something went wrong under `call`; with `that_counts`, something that nothing tolerates.
    pub(crate) fn has_fault_under(&self, call: usize, that_counts: bool) -> bool {
        let matches = |fault: &Fault| {
            fault.trail.calls.contains(&call) && (fault.always_counts || !that_counts)
        };
        self.record().faults.iter().any(matches)
    }

    /// The code at `trail` has been given `cause`, by `call` if that tolerates errors.
    pub(crate) fn hear(&self, trail: &Trail, cause: &Cause, call: Option<usize>) {
        let messages: String = cause.reasons().iter().map(|reason| reason.message()).collect();
        for id in faults_in(&messages) {
            let mut record = self.record();
            let fault = &mut record.faults[id];
            fault.is_heard = true;
            fault.trail.tolerant.pop_if(|innermost| Some(*innermost) == call);
            let is_confined = !fault.always_counts && !fault.trail.has_detour;
            let tolerant = fault.trail.tolerant.last().copied().filter(|_| is_confined);
            drop(record);
            // A combinator that fails as a whole reports the errors that it had tolerated.
            let has_escaped = tolerant
                .is_some_and(|by| !trail.calls.contains(&by) && !self.has_fault_under(by, true));
            if has_escaped {
                eprintln!("fault {id}, tolerated by {tolerant:?}, reached {trail:?}: {cause}");
            }
            self.check(!has_escaped, "rule 2: a tolerated error changes no result");
        }
    }

    pub(crate) fn check_at_end(&self, log: &str) {
        faults_in(log).for_each(|id| self.record().faults[id].is_heard = true);
        let is_lost = |fault: &Fault| {
            !fault.is_heard && (fault.always_counts || fault.trail.tolerant.is_empty())
        };
        let lost = self.record().faults.iter().position(is_lost);
        lost.inspect(|&id| {
            eprintln!("fault {id} from {:?} is lost", self.record().faults[id].trail)
        });
        self.check(lost.is_none(), "rules 4 and 6: every failure is returned or logged");
        let all_ran_once = self.record().runs_of_each_finalizer.iter().all(|&runs| runs == 1);
        self.check(all_ran_once, "invariant 2 and rule 7: each finalizer runs once, to its end");
    }
}
