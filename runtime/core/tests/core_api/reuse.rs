//! A scope may take over the memory of a closed sibling, and nothing else of it.

use scopetree::{Scope, ScopeOptions};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_scope_has_its_own_name_age_location_and_options() {
    let root = Scope::root("app");
    root.child_with("old", ScopeOptions::new().fail_fast()).close().await.unwrap();
    sleep(1000).await;
    let (line, new) = (line!(), root.child("new"));
    new.fork("failing", async |_| fail::<()>("e"));
    sleep(20).await;

    assert_eq!(new.snapshot().to_string(), format!("new (scope, open, 20ms) {}:{line}", file!()));
    assert_eq!(show(&root.close().await.unwrap_err()), "[Fail(e)]");
    assert!(new.is_closed());
}

#[tokio::test]
async fn a_handle_on_a_closed_scope_never_comes_to_mean_another() {
    let root = Scope::root("app");
    let old = root.child("old");
    old.close().await.unwrap();
    let new = root.child("new");
    old.close().await.unwrap();
    assert_eq!((old.name(), old.is_closed()), ("old", true));
    assert_eq!((new.name(), new.is_closing()), ("new", false));
}

#[tokio::test]
async fn an_interruption_is_not_passed_on_to_the_next_scope() {
    let root = Scope::root("app");
    let stopped = root.scoped("stopped", async |scope| {
        scope.request_close();
        park().await
    });
    assert!(stopped.await.unwrap_err().is_interrupted());
    let next = root.scoped("next", async |scope| {
        Ok(scope.defer(async |exit| if exit.is_success() { Ok(()) } else { fail("stale") })?)
    });
    next.await.unwrap();
}

#[tokio::test]
async fn a_closing_scope_with_a_closed_child_still_refuses_work() {
    let root = Scope::root("app");
    root.defer(async |_| Ok(())).unwrap();
    root.child("old").close().await.unwrap();
    root.request_close();
    assert!(!root.is_closed());
    assert!(root.child("late").is_closed());
}
