//! A recorder of events on the paused clock, and the pieces that scenarios are made of.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use scopetree::{Cause, Exit, Fiber, ReasonKind, Scope};
use tokio::time::Instant;

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Oops(pub(crate) &'static str);

pub(crate) fn fail<T>(name: &'static str) -> anyhow::Result<T> {
    Err(Oops(name).into())
}

/// Panics without printing.
pub(crate) fn die<T>(name: &str) -> anyhow::Result<T> {
    std::panic::resume_unwind(Box::new(name.to_owned()))
}

pub(crate) struct PanicsOnDrop;

impl Drop for PanicsOnDrop {
    fn drop(&mut self) {
        die::<()>("drop").ok();
    }
}

pub(crate) fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub(crate) async fn sleep(millis: u64) {
    if millis > 0 {
        tokio::time::sleep(ms(millis)).await;
    }
}

pub(crate) async fn park() -> anyhow::Result<()> {
    std::future::pending().await
}

/// Returns once every other task is waiting, and takes no time on the paused clock.
pub(crate) async fn settle() {
    for _ in 0..20 {
        tokio::task::yield_now().await;
    }
}

pub(crate) fn show(cause: &Cause) -> String {
    let reasons = cause.reasons().iter().map(|reason| match reason.kind() {
        ReasonKind::Failure => format!("Fail({})", reason.message()),
        ReasonKind::Panic => format!("Die({})", reason.message().replace("panicked: ", "")),
        ReasonKind::Interruption => "Int".to_owned(),
        other => format!("{other:?}"),
    });
    format!("[{}]", reasons.collect::<Vec<_>>().join(","))
}

pub(crate) fn show_exit(exit: &Exit) -> String {
    exit.cause().map_or("Ok".to_owned(), show)
}

/// Events in order, each with `@` and its time in milliseconds unless that is zero.
#[derive(Clone)]
pub(crate) struct Trace {
    events: Arc<Mutex<Vec<String>>>,
    start: Arc<Mutex<Instant>>,
}

impl Trace {
    pub(crate) fn new() -> Self {
        Self { events: Arc::default(), start: Arc::new(Mutex::new(Instant::now())) }
    }

    pub(crate) fn log(&self, event: impl Into<String>) {
        let mut event = event.into();
        match self.start.lock().unwrap().elapsed().as_millis() {
            0 => {}
            millis => event += &format!("@{millis}"),
        }
        self.events.lock().unwrap().push(event);
    }

    pub(crate) fn result<T: std::fmt::Debug>(&self, name: &str, result: Result<T, Cause>) {
        match result {
            Ok(value) => self.log(format!("{name}=Ok({value:?})").replace("(())", "()")),
            Err(cause) => self.log(format!("{name}={}", show(&cause))),
        }
    }

    /// Checks the events so far, then starts afresh at time zero.
    #[track_caller]
    pub(crate) fn expect(&self, expected: &str) {
        let events = std::mem::take(&mut *self.events.lock().unwrap());
        assert_eq!(events.join(" → "), expected);
        *self.start.lock().unwrap() = Instant::now();
    }

    /// Logs `name.start`, takes `millis`, and logs `name.end`.
    pub(crate) fn work(
        &self,
        name: &'static str,
        millis: u64,
    ) -> impl Future<Output = anyhow::Result<()>> + use<> {
        let trace = self.clone();
        async move {
            trace.log(format!("{name}.start"));
            sleep(millis).await;
            trace.log(format!("{name}.end"));
            Ok(())
        }
    }

    /// Logs `name` after `millis`.
    pub(crate) fn after(
        &self,
        millis: u64,
        name: &'static str,
    ) -> impl Future<Output = anyhow::Result<()>> + use<> {
        let trace = self.clone();
        async move {
            sleep(millis).await;
            trace.log(name);
            Ok(())
        }
    }

    /// Adds a finalizer that does [`work`](Self::work).
    #[track_caller]
    pub(crate) fn slow(&self, scope: &Scope, name: &'static str, millis: u64) {
        let work = self.work(name, millis);
        scope.defer(|_| work).unwrap();
    }

    /// Adds a finalizer that logs `name<exit>`.
    pub(crate) fn try_watch(&self, scope: &Scope, name: &'static str) -> Result<(), Cause> {
        let trace = self.clone();
        scope.defer(async move |exit| {
            trace.log(format!("{name}<{}>", show_exit(&exit)));
            Ok(())
        })
    }

    pub(crate) fn watch(&self, scope: &Scope, name: &'static str) {
        self.try_watch(scope, name).unwrap();
    }

    /// A body that parks, and needs `millis` of cleanup.
    pub(crate) async fn linger(
        &self,
        scope: Scope,
        name: &'static str,
        millis: u64,
    ) -> anyhow::Result<i32> {
        self.slow(&scope, name, millis);
        std::future::pending().await
    }

    /// Forks a fiber that does [`linger`](Self::linger).
    pub(crate) fn fork(&self, scope: &Scope, name: &'static str, millis: u64) -> Fiber<i32> {
        let trace = self.clone();
        scope.fork(name, async move |scope| trace.linger(scope, name, millis).await)
    }

    /// Runs `body` as a fiber, interrupts it at `millis`, and logs how it ended.
    pub(crate) async fn interrupt_at<F, Fut, T>(&self, millis: u64, body: F)
    where
        F: FnOnce(Trace, Scope) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<T>> + Send + 'static,
        T: std::fmt::Debug + Send + 'static,
    {
        let (root, trace) = (Scope::root("root"), self.clone());
        let fiber = root.fork("fiber", move |scope| body(trace, scope));
        sleep(millis).await;
        fiber.request_interrupt();
        self.result("fiber", fiber.join().await);
    }
}

/// A trace and a root to run a scenario in.
pub(crate) fn setup() -> (Trace, scopetree::RootScope) {
    (Trace::new(), Scope::root("root"))
}
