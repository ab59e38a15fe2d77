//! Events on their way to a query's consumer.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::base::Monitor;
use crate::data::{Event, Outcome};

const QUEUE_BYTES: usize = 1 << 20;

/// A query's queue, which also serves as its identity.
pub(crate) type SharedQueue = Arc<Monitor<Queue>>;

/// It outlives the query's place in the session.
#[derive(Debug, Default)]
pub(crate) struct Queue {
    events: VecDeque<Event>,
    bytes: usize,
    /// Nobody reads any more.
    abandoned: bool,
    /// The result is in, so senders need not wait.
    finished: bool,
    /// A copy for the query's span, since the consumer may take the event first.
    outcome: Option<Box<Outcome>>,
}

impl Queue {
    pub(crate) fn has_capacity(&self) -> bool {
        self.bytes < QUEUE_BYTES || self.abandoned || self.finished
    }

    pub(crate) fn pop(&mut self) -> Option<Event> {
        self.events.pop_front().inspect(|event| self.bytes -= event.weight())
    }

    pub(crate) fn take_outcome(&mut self) -> Option<Box<Outcome>> {
        self.outcome.take()
    }

    pub(crate) fn abandon(&mut self) {
        self.abandoned = true;
    }

    pub(super) fn push(&mut self, event: Event) {
        if let Event::Result(outcome) = &event {
            self.outcome = Some(outcome.clone());
            self.finished = true;
        }
        if !self.abandoned {
            self.bytes += event.weight();
            self.events.push_back(event);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Three events, of which two fill it.
    fn overfull() -> Queue {
        let mut queue = Queue::default();
        (0..3).for_each(|_| queue.push(Event::text(&"s".into(), "x".repeat(QUEUE_BYTES / 2))));
        queue
    }

    #[test]
    fn it_has_room_once_enough_is_read_or_nobody_reads() {
        let mut queue = overfull();
        assert!(queue.pop().is_some() && !queue.has_capacity());
        assert!(queue.pop().is_some() && queue.has_capacity());
        let mut queue = overfull();
        queue.abandon();
        assert!(queue.has_capacity());
    }
}
