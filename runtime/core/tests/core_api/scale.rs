use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures::FutureExt;
use futures::future::BoxFuture;
use scopetree::{Scope, ScopeOptions};

use crate::support::*;

const DEPTH: usize = 100_000;

fn on_small_stack(test: impl Future<Output = ()> + Send + 'static) {
    let run = || tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(test);
    std::thread::Builder::new().stack_size(2 << 20).spawn(run).unwrap().join().unwrap();
}

fn chain(root: &Scope, options: ScopeOptions) -> Scope {
    (0..DEPTH).fold(root.clone(), |scope, _| scope.child_with("level", options))
}

#[test]
fn a_deep_chain_of_scopes_closes_in_order_and_drops() {
    on_small_stack(async {
        let (root, next) = (Scope::root("root"), Arc::new(AtomicUsize::new(DEPTH)));
        let leaf = (1..=DEPTH).fold(root.clone(), |scope, level| {
            let (child, next) = (scope.child("level"), next.clone());
            let in_turn = async move |_| {
                assert_eq!(next.fetch_sub(1, Relaxed), level);
                Ok(())
            };
            child.defer(in_turn).unwrap();
            child
        });
        leaf.fork("failing", async |_| fail::<()>("e")).scope().closed().await;
        assert_eq!(leaf.path().len(), "root".len() + DEPTH * "/level".len());

        let snapshot = root.snapshot();
        assert_eq!(snapshot.iter().len(), DEPTH + 1);
        assert!(snapshot.to_string().len() < 250 * DEPTH);

        assert_eq!(show(&root.close().await.unwrap_err()), "[Fail(e)]");
        assert_eq!(next.load(Relaxed), 0);
        // The leaf now holds the last reference to every ancestor.
        drop(root);
        drop(leaf);
    });
}

#[test]
fn a_deep_chain_of_fibers_closes() {
    fn nest(scope: Scope, left: usize, bottom: Scope) -> BoxFuture<'static, anyhow::Result<()>> {
        match left {
            0 => bottom.request_close(),
            _ => drop(scope.fork("level", move |scope| nest(scope, left - 1, bottom))),
        }
        park().boxed()
    }
    on_small_stack(async {
        let (root, reached) = (Scope::root("root"), Scope::root("reached"));
        drop(nest(root.clone(), DEPTH, reached.clone()));
        reached.closed().await;
        root.close().await.unwrap();
    });
}

#[test]
fn a_failure_climbs_a_deep_chain_of_fail_fast_parallel_scopes() {
    on_small_stack(async {
        let options = ScopeOptions::new().fail_fast().parallel();
        let root = Scope::root_with("root", options);
        chain(&root, options).fork("failing", async |_| fail::<()>("e"));
        root.closed().await;
        assert_eq!(show(&root.close().await.unwrap_err()), "[Fail(e)]");
    });
}

#[test]
fn a_deep_tree_is_freed_when_its_runtime_goes_first() {
    let resource = Arc::new(());
    let held = resource.clone();
    on_small_stack(async {
        let root = Scope::root("root");
        let release = async move |_| {
            drop(held);
            Ok(())
        };
        chain(&root, ScopeOptions::new()).defer(release).unwrap();
    });
    assert_eq!(Arc::strong_count(&resource), 1);
}
