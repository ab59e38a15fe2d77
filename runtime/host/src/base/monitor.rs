use parking_lot::Mutex;
use tokio::sync::Notify;

/// State behind a lock, with a way to wait for a condition on it.
#[derive(Debug, Default)]
pub(crate) struct Monitor<T> {
    guarded: Mutex<Guarded<T>>,
    changed: Notify,
}

#[derive(Debug, Default)]
struct Guarded<T> {
    state: T,
    /// Whether a change is worth waking the waiters for. `None` if all have been woken.
    concerns_waiters: Option<Condition<T>>,
}

type Condition<T> = fn(&T) -> bool;

impl<T> Monitor<T> {
    pub(crate) fn new(state: T) -> Self {
        let guarded = Mutex::new(Guarded { state, concerns_waiters: None });
        Self { guarded, changed: Notify::new() }
    }

    pub(crate) fn read<R>(&self, read: impl FnOnce(&T) -> R) -> R {
        read(&self.guarded.lock().state)
    }

    pub(crate) fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let mut guarded = self.guarded.lock();
        let Guarded { state, concerns_waiters } = &mut *guarded;
        let result = change(state);
        if concerns_waiters.take_if(|concerns| concerns(state)).is_some() {
            drop(guarded);
            self.changed.notify_waiters();
        }
        result
    }

    /// Waits until `look` finds something. Cancel safe.
    pub(crate) async fn find<R>(&self, mut look: impl FnMut(&T) -> Option<R>) -> R {
        self.wait(|_| true, |state| look(state)).await
    }

    pub(crate) async fn until(&self, mut holds: impl FnMut(&T) -> bool) {
        self.find(|state| holds(state).then_some(())).await;
    }

    /// Like [`until`](Self::until), for a long wait on a busy state: each change tests `holds`
    /// itself, so a lone waiter sleeps through the others.
    pub(crate) async fn sleep_until(&self, holds: Condition<T>) {
        self.wait(holds, |state| holds(state).then_some(())).await;
    }

    /// Waits until `attempt` succeeds. It may change the state only when it does. Cancel safe.
    pub(crate) async fn update_when<R>(&self, attempt: impl FnMut(&mut T) -> Option<R>) -> R {
        let result = self.wait(|_| true, attempt).await;
        self.changed.notify_waiters();
        result
    }

    async fn wait<R>(
        &self,
        concerns: Condition<T>,
        mut attempt: impl FnMut(&mut T) -> Option<R>,
    ) -> R {
        // A caller whose condition always holds must still let timers and other tasks run.
        tokio::task::coop::consume_budget().await;
        loop {
            let changed = {
                let mut guarded = self.guarded.lock();
                if let Some(found) = attempt(&mut guarded.state) {
                    return found;
                }
                let is_alone = guarded.concerns_waiters.is_none();
                guarded.concerns_waiters = Some(if is_alone { concerns } else { |_| true });
                self.changed.notified()
            };
            changed.await;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::task::{Context, Wake};

    use futures::FutureExt;
    use futures::future::LocalBoxFuture;

    use super::{Condition, Monitor};

    struct Woken(AtomicBool);

    impl Wake for Woken {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    struct Waiter<'a>(LocalBoxFuture<'a, ()>, Arc<Woken>);

    impl<'a> Waiter<'a> {
        fn new(wait: LocalBoxFuture<'a, ()>) -> Self {
            Self(wait, Arc::new(Woken(true.into())))
        }

        fn is_woken(&self) -> bool {
            self.1.0.load(Ordering::Relaxed)
        }

        /// Polls only if it was woken, as a runtime would.
        fn finishes(&mut self) -> bool {
            let waker = self.1.clone().into();
            self.1.0.swap(false, Ordering::Relaxed)
                && self.0.poll_unpin(&mut Context::from_waker(&waker)).is_ready()
        }
    }

    #[test]
    fn a_lone_sleeper_is_woken_only_when_its_condition_holds() {
        let monitor = Monitor::new(0);
        let mut sleeper = Waiter::new(monitor.sleep_until(|state| *state == 2).boxed_local());
        assert!(!sleeper.finishes());
        monitor.update(|state| *state = 1);
        assert!(!sleeper.is_woken());
        monitor.update(|state| *state = 2);
        assert!(sleeper.finishes());
    }

    #[test]
    fn no_waiter_sleeps_on_while_its_condition_holds() {
        let conditions: [Condition<u8>; 3] = [|it| *it == 0, |it| *it == 1, |it| *it > 3];
        for seed in 0..500 {
            let (mut rng, monitor) = (fastrand::Rng::with_seed(seed), Monitor::new(2));
            let mut waiters = Vec::new();
            for _ in 0..50 {
                let (holds, value) = (conditions[rng.usize(..3)], rng.u8(..5));
                let set = |state: &mut u8| Some(std::mem::replace(state, value));
                match rng.u8(..9) {
                    0 | 1 => {
                        waiters.push((holds, Waiter::new(monitor.sleep_until(holds).boxed_local())))
                    }
                    2 => waiters.push((holds, Waiter::new(monitor.until(holds).boxed_local()))),
                    3 => waiters.retain(|_| rng.bool()),
                    4 => assert!(monitor.update_when(set).now_or_never().is_some()),
                    5 | 6 => assert!(monitor.update(set).is_some()),
                    _ => waiters.retain_mut(|(_, waiter)| rng.bool() || !waiter.finishes()),
                }
                for (holds, waiter) in &waiters {
                    assert!(waiter.is_woken() || !monitor.read(holds), "seed {seed}");
                }
            }
        }
    }
}
