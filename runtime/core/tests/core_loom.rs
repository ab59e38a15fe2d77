//! Races in the tree, explored by loom. `.ci/steps/30-loom` runs them.
//!
//! This is the crate's real code: only its locks, atomics, thread-local and `spawn` are loom's.

#![cfg(scopetree_loom)]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::future::block_on;
use loom::sync::atomic::AtomicUsize;
use loom::thread::{Builder, JoinHandle};
use scopetree::{FiberMap, Replaceable, Scope, ScopeOptions, SharedMap};

/// How many preemptions a schedule may have. `LOOM_MAX_PREEMPTIONS` overrides these.
const TWO_THREADS: usize = 3;
const THREE_THREADS: usize = 2;
/// For long scenarios, whose schedules multiply.
const LONG: usize = 1;

fn model(preemptions: usize, scenario: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.check(scenario);
}

fn spawn<T: Send + 'static>(code: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    Builder::new().stack_size(1 << 16).spawn(code).unwrap()
}

/// Relaxed, so that a count is seen only if the tree itself orders it before the reader.
#[derive(Clone, Default)]
struct Count(Arc<AtomicUsize>);

impl Count {
    fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    fn bump(&self) -> anyhow::Result<()> {
        self.0.fetch_add(1, Relaxed);
        Ok(())
    }

    fn on_close(&self, scope: &Scope) -> bool {
        let count = self.clone();
        scope.defer(async move |_| count.bump()).is_ok()
    }
}

/// Counts when it is dropped.
struct Guard(Count);

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.bump().unwrap();
    }
}

fn fail() -> anyhow::Result<()> {
    Err(std::fmt::Error.into())
}

#[test]
fn fork_against_close() {
    model(THREE_THREADS, || {
        let (root, dropped) = (Scope::root("root"), Count::default());
        let scope = root.clone();
        let closer = spawn({
            let dropped = dropped.clone();
            move || {
                block_on(scope.close()).unwrap();
                dropped.get()
            }
        });
        let guard = Guard(dropped.clone());
        let fiber = root.fork("fiber", async move |_| {
            let _guard = guard;
            std::future::pending::<anyhow::Result<()>>().await
        });
        let dropped_by_close = closer.join().unwrap();
        assert!(fiber.is_finished());
        let cause = block_on(fiber.join()).unwrap_err();
        assert!(cause.is_closed() || (cause.is_interrupted() && dropped_by_close == 1));
        assert_eq!(dropped.get(), 1);
    });
}

#[test]
fn finalizer_against_close() {
    model(TWO_THREADS, || {
        let (root, runs) = (Scope::root("root"), Count::default());
        let child = root.child("child");
        let closer = spawn({
            let (child, runs) = (child.clone(), runs.clone());
            move || {
                block_on(child.close()).unwrap();
                runs.get()
            }
        });
        let was_in_time = runs.on_close(&child);
        let runs_by_close = closer.join().unwrap();
        assert!(!was_in_time || runs_by_close == 1);
        block_on(root.close()).unwrap();
        assert_eq!(runs.get(), 1);
    });
}

#[test]
fn two_closers() {
    model(TWO_THREADS, || {
        let (root, runs) = (Scope::root("root"), Count::default());
        runs.on_close(&root);
        root.defer(async |_| fail()).unwrap();
        let scope = root.clone();
        let close = move || {
            assert_eq!(block_on(scope.close()).unwrap_err().reasons().len(), 1);
            assert_eq!(runs.get(), 1);
        };
        let other = spawn(close.clone());
        close();
        other.join().unwrap();
    });
}

#[test]
fn interrupt_against_completion() {
    model(TWO_THREADS, || {
        let (root, ran, cleaned) = (Scope::root("root"), Count::default(), Count::default());
        let fiber = root.fork("fiber", {
            let (ran, cleaned) = (ran.clone(), cleaned.clone());
            async move |scope| {
                cleaned.on_close(&scope);
                ran.bump()
            }
        });
        let exit = block_on(fiber.interrupt());
        assert_eq!(ran.get(), usize::from(exit.is_success()), "a finished body keeps its result");
        assert_eq!(cleaned.get(), ran.get());
        assert_eq!(block_on(fiber.join()).is_ok(), exit.is_success());
    });
}

#[test]
fn child_close_against_parent_close() {
    model(TWO_THREADS, || {
        let (root, runs) = (Scope::root("root"), Count::default());
        let seen = runs.clone();
        root.defer(async move |_| if seen.get() == 1 { Ok(()) } else { panic!("out of order") })
            .unwrap();
        let child = root.child("child");
        runs.on_close(&child);
        child.defer(async |_| fail()).unwrap();
        let other = spawn(move || block_on(child.close()).unwrap_err());
        assert!(!block_on(root.close()).is_err_and(|cause| cause.is_panic()));
        assert_eq!(runs.get(), 1);
        other.join().unwrap();
    });
}

#[test]
fn dropped_handle_against_completion_and_close() {
    for (options, fails) in [(ScopeOptions::new(), false), (ScopeOptions::new().parallel(), true)] {
        model(LONG, move || {
            let (root, ran) = (Scope::root_with("root", options), Count::default());
            let count = ran.clone();
            let body =
                async move |_| count.bump().and_then(|()| if fails { fail() } else { Ok(()) });
            let fiber = root.fork("fiber", body);
            let dropper = spawn(move || drop(fiber));
            let result = block_on(root.close());
            assert_eq!(result.is_err(), fails && ran.get() == 1, "a failure reaches the closer");
            dropper.join().unwrap();
        });
    }
}

#[test]
fn dropped_body_against_parent_close() {
    model(TWO_THREADS, || {
        let (root, runs) = (Scope::root("root"), Count::default());
        let count = runs.clone();
        let mut inline = Box::pin(root.scoped("inline", async move |scope| {
            count.on_close(&scope);
            std::future::pending::<anyhow::Result<()>>().await
        }));
        assert!(futures::FutureExt::now_or_never(&mut inline).is_none());
        let dropper = spawn(move || drop(inline));
        block_on(root.close()).unwrap();
        assert_eq!(runs.get(), 1);
        dropper.join().unwrap();
    });
}

/// A combinator's node is outside the tree during its first poll, when another thread may use it.
#[test]
fn use_of_an_unlinked_node_against_its_end() {
    model(THREE_THREADS, || {
        let dropped = Count::default();
        let guard = Guard(dropped.clone());
        let block = scopetree::scoped("block", async |scope| {
            let body = async |inner: Scope| Ok(spawn(move || inner.provide(guard)));
            Ok(scope.timeout(std::time::Duration::MAX, body).await?)
        });
        block_on(block).unwrap().join().unwrap();
        assert_eq!(dropped.get(), 1);
    });
}

#[test]
fn a_combinator_that_is_moved_out_against_the_close_of_its_owner() {
    model(TWO_THREADS, || {
        let dropped = Count::default();
        let guard = Guard(dropped.clone());
        let block = scopetree::scoped("owner", async |scope| {
            let mut moved = Box::pin(scope.all([async |_| {
                let _guard = guard;
                std::future::pending::<anyhow::Result<()>>().await
            }]));
            assert!(futures::poll!(&mut moved).is_pending());
            Ok(spawn(move || block_on(moved).unwrap_err()))
        });
        let other = block_on(block).unwrap();
        assert_eq!(dropped.get(), 1);
        assert!(other.join().unwrap().is_interrupted());
    });
}

#[test]
fn wakes_of_branches_from_other_threads() {
    model(LONG, || {
        let (root, sources) = (Scope::root("root"), [Scope::root("a"), Scope::root("b")]);
        let bodies = sources.each_ref().map(|source| {
            async |_| {
                source.closed().await;
                Ok(())
            }
        });
        let closers = sources.each_ref().map(|source| {
            let source = Scope::clone(source);
            spawn(move || source.request_close())
        });
        assert_eq!(block_on(root.all(bodies)).unwrap().len(), 2);
        closers.into_iter().for_each(|closer| closer.join().unwrap());
    });
}

#[test]
fn a_failure_against_its_dropped_handle_and_the_finalizers_exit() {
    model(TWO_THREADS, || {
        let told = Count::default();
        let count = told.clone();
        let block = scopetree::scoped("block", async |scope| {
            scope.defer(async move |exit| if exit.is_success() { Ok(()) } else { count.bump() })?;
            scope.fork("fiber", async |_| fail());
            Ok(())
        });
        assert_eq!(block_on(block).is_err(), told.get() == 1);
    });
}

#[test]
fn ready_against_its_starter_and_a_later_failure() {
    model(LONG, || {
        let root = Scope::root_with("root", ScopeOptions::new().fail_fast());
        let started = root.start("fiber", async |_, ready| {
            ready.send(1);
            fail()
        });
        assert_eq!(block_on(started).unwrap().0, 1);
        block_on(root.closed());
        assert_eq!(block_on(root.close()).unwrap_err().reasons().len(), 1);
    });
}

#[test]
fn a_value_against_the_close() {
    model(TWO_THREADS, || {
        let (root, dropped) = (Scope::root("root"), Count::default());
        let scope = root.clone();
        let closer = spawn(move || block_on(scope.close()).unwrap());
        root.provide(Guard(dropped.clone()));
        closer.join().unwrap();
        assert_eq!(dropped.get(), 1);
    });
}

#[test]
fn two_fibers_of_one_key_never_overlap() {
    model(LONG, || {
        let (root, started, ended) = (Scope::root("root"), Count::default(), Count::default());
        let map = FiberMap::new(&root, "map");
        let body = async move |scope| {
            assert_eq!(started.get(), ended.get());
            ended.on_close(&scope);
            started.bump()
        };
        map.fork((), body.clone());
        block_on(map.fork((), body).join()).unwrap();
        assert!(map.keys().is_empty());
        block_on(root.close()).unwrap();
    });
}

#[test]
fn a_lease_against_an_invalidation() {
    // Threads switch only where one waits. With a preemption, the schedules are too many to run.
    model(0, || {
        let root = Scope::root("root");
        let map = SharedMap::new(&root, "map", async |scope, ()| Ok(scope));
        let first = block_on(map.lease(&root, ())).unwrap();
        let same = map.clone();
        let other = spawn(move || same.invalidate(&()));
        let second = block_on(map.lease(&root, ())).unwrap();
        other.join().unwrap();
        assert!(!first.is_closing() && !second.is_closing(), "a leased resource was released");
        // Its close would need more threads than loom has.
        std::mem::forget(root);
    });
}

#[test]
fn two_replacements_leave_one_version() {
    model(THREE_THREADS, || {
        let (root, released) = (Scope::root("root"), Count::default());
        let count = released.clone();
        let acquire = async move |scope| {
            count.on_close(&scope);
            Ok(scope)
        };
        let value = block_on(Replaceable::new(&root, "value", acquire.clone())).unwrap();
        let replacement = value.replace(acquire.clone());
        let other = spawn(move || block_on(replacement).unwrap());
        block_on(value.replace(acquire)).unwrap();
        other.join().unwrap();
        assert!(released.get() == 2 && !value.get().unwrap().is_closing());
        block_on(root.close()).unwrap();
    });
}
