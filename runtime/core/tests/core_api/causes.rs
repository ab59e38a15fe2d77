use anyhow::Context;
use scopetree::{Catch, Cause, scoped};

use crate::support::*;

#[tokio::test]
async fn a_cause_passed_up_is_flattened_and_keeps_its_path_and_context() {
    let outer = scoped("outer", async |scope| {
        let line = line!() + 1;
        let inner = scope.scoped("inner", async |scope| {
            scope.defer(async |_| die("d"))?;
            fail::<()>("e").context("reading")
        });
        let cause = inner.await.unwrap_err();
        assert_eq!(cause.reasons()[0].location().line(), line);
        assert_eq!(cause.reasons()[1].location().line(), line + 1);
        Err::<(), _>(cause).context("loading").context(std::fmt::Error)
    });
    let cause = outer.await.unwrap_err();
    let prefix = format!("{}: loading", std::fmt::Error);
    assert_eq!(cause.summary(), format!("{prefix}: reading: e; {prefix}: panicked: d"));
    assert!(cause.reasons().iter().all(|reason| reason.path() == "outer/inner"));
    assert_eq!(cause.find(), Some(&Oops("e")));
    assert!(cause.find::<std::fmt::Error>().is_some() && cause.is_panic());
}

#[tokio::test]
async fn the_report_gives_each_reason_with_its_place() {
    let line = line!() + 1;
    let job = scoped("job", async |scope| {
        scope.defer(async |_| fail("two\nlines"))?;
        fail::<()>("e")
    });
    let cause = job.await.unwrap_err();
    let (file, next) = (file!(), line + 1);
    let expected = format!(
        "2 things went wrong:\n  - e (in job, at {file}:{line})\n  - two\n    lines (in job, at {file}:{next})"
    );
    assert_eq!(cause.to_string(), expected);
    assert_eq!(cause.summary(), "e; two lines");
}

#[tokio::test]
async fn a_cause_inside_another_error_is_searched_and_summarised() {
    #[derive(Debug, thiserror::Error)]
    #[error("wrapped")]
    struct Wrapper(#[source] Cause);

    let inner = scoped("inner", async |_| fail::<()>("e")).await.unwrap_err();
    let cause = Cause::new(Wrapper(inner.clone()));
    assert_eq!(cause.summary(), "wrapped: e");
    assert_eq!(cause.find(), Some(&Oops("e")));

    let as_context = Cause::new(anyhow::anyhow!("root").context(inner));
    assert!(as_context.summary().ends_with(": root"));
    assert_eq!(as_context.reasons().len(), 1);
}

#[tokio::test]
async fn catching_one_type_leaves_another_beside_it() {
    let both = scoped("both", async |scope| {
        scope.defer(async |_| Err(std::fmt::Error.into()))?;
        fail::<()>("e")
    });
    assert_eq!(both.await.catch(|_: &Oops| ()).unwrap_err().reasons().len(), 2);
}

#[tokio::test]
async fn a_panic_is_caught_wherever_user_code_runs() {
    let (t, root) = setup();
    root.fork("closure", |_| std::future::ready(die::<()>("closure")));
    root.fork("value", async |_| Ok(PanicsOnDrop));
    root.fork("body", async |_| {
        let _guard = PanicsOnDrop;
        park().await
    });
    root.defer(|_| std::future::ready(die("finalizer"))).unwrap();
    root.fork("odd", async |_| -> anyhow::Result<()> { std::panic::resume_unwind(Box::new(7)) });
    settle().await;
    let shown = show(&root.close().await.unwrap_err());
    assert_eq!(
        shown,
        "[Die(closure),Die(drop),Die(a value that is not text),Die(finalizer),Die(drop)]"
    );
    t.expect("");
}

#[tokio::test(start_paused = true)]
async fn the_sources_of_a_cause_lead_to_its_error() {
    let (_, root) = setup();
    let inner = async |s: scopetree::Scope| Ok(s.timeout(ms(5), async |_| fail::<()>("e")).await?);
    let error = anyhow::Error::from(root.scoped("outer", inner).await.unwrap_err()).context("top");
    assert_eq!(error.chain().find_map(|link| link.downcast_ref()), Some(&Oops("e")));
    assert_eq!(Cause::new(error).summary(), "top: e");
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_a_destructor_hides_no_other_failure() {
    let (t, root) = setup();
    let holds_one = async |_| {
        let _held = PanicsOnDrop;
        park().await
    };
    t.result("timeout", root.timeout(ms(0), holds_one).await);
    t.expect("timeout=[Fail(timed out after 0ns),Die(drop)]");

    let value = async |scope: scopetree::Scope| {
        scope.defer(async |_| fail("e"))?;
        Ok(PanicsOnDrop)
    };
    t.result("block", root.scoped("block", value).await.map(drop));
    t.result(
        "both",
        root.both(async |_| Ok(PanicsOnDrop), async |_| fail::<()>("e")).await.map(drop),
    );
    t.result(
        "each",
        root.for_each([None, Some(PanicsOnDrop)], 1, async |_, _| fail::<()>("e")).await,
    );
    t.expect("block=[Fail(e),Die(drop)] → both=[Fail(e),Die(drop)] → each=[Fail(e),Die(drop)]");
}
