use std::sync::Arc;

use scopetree::{Layer, Services, scoped};

use crate::support::*;

struct Service<const NAME: char>;
type A = Service<'A'>;
type B = Service<'B'>;

/// Takes `up` to start and `down` to stop, and fails after starting if `fails`.
fn timed<const NAME: char>(t: &Trace, up: u64, down: u64, fails: bool) -> Layer {
    let t = t.clone();
    Layer::new(move |scope, _| async move {
        sleep(up).await;
        t.log(format!("+{NAME}"));
        scope.defer(async move |exit| {
            sleep(down).await;
            let exit = exit.cause().map(|cause| format!("<{}>", show(cause)));
            t.log(format!("-{NAME}{}", exit.unwrap_or_default()));
            Ok(())
        })?;
        if fails { fail("e") } else { Ok(Arc::new(Service::<NAME>)) }
    })
}

fn layer<const NAME: char>(t: &Trace) -> Layer {
    timed::<NAME>(t, 0, 0, false)
}

async fn provide(t: &Trace, layer: Layer) {
    let program = scoped("program", async |scope| {
        layer.build(&scope).await?;
        t.after(0, "use").await
    });
    t.result("result", program.await);
}

#[tokio::test(start_paused = true)]
async fn l01_layers_start_in_dependency_order_and_stop_in_reverse() {
    let t = &Trace::new();
    let stack = layer::<'C'>(t).needs::<B>().merge(layer::<'A'>(t));
    provide(t, stack.merge(layer::<'B'>(t).needs::<A>())).await;
    t.expect("+A → +B → +C → use → -C → -B → -A → result=Ok()");
}

#[tokio::test(start_paused = true)]
async fn l02_one_layer_value_is_built_once() {
    let t = &Trace::new();
    let a = layer::<'A'>(t);
    let with = |for_c| layer::<'B'>(t).using(a.clone()).merge(layer::<'C'>(t).using(for_c));
    provide(t, with(a.clone())).await;
    t.expect("+A → +B → +C → use → -C → -B → -A → result=Ok()");
    for other in [a.fresh(), layer::<'A'>(t)] {
        provide(t, with(other)).await;
        t.expect("+A → +A → +B → +C → use → -C → -B → -A → -A → result=Ok()");
    }
}

#[tokio::test(start_paused = true)]
async fn l03_independent_layers_start_and_stop_concurrently() {
    let t = &Trace::new();
    provide(t, timed::<'A'>(t, 20, 10, false).merge(timed::<'B'>(t, 10, 20, false))).await;
    t.expect("+B@10 → +A@20 → use@20 → -A@30 → -B@40 → result=Ok()@40");
}

#[tokio::test(start_paused = true)]
async fn l04_a_failed_or_interrupted_build_is_rolled_back() {
    let (t, root) = setup();
    let t = &t;
    let failing = timed::<'B'>(t, 0, 0, true).using(layer::<'A'>(t));
    provide(t, failing.clone()).await;
    t.expect("+A → +B → -B<[Fail(e)]> → -A<[Fail(e)]> → result=[Fail(e)]");

    let late_failure = Layer::new(async |_, _| {
        sleep(10).await;
        fail::<Arc<B>>("e")
    });
    provide(t, layer::<'A'>(t).merge(late_failure).merge(timed::<'C'>(t, 50, 0, false))).await;
    t.expect("+A → -A<[Fail(e)]>@10 → result=[Fail(e)]@10");

    t.result("build", failing.build(&root).await);
    t.result("close", root.close().await);
    t.expect("+A → +B → -B<[Fail(e)]> → -A<[Fail(e)]> → build=[Fail(e)] → close=Ok()");

    let slow = timed::<'B'>(t, 20, 0, false).using(layer::<'A'>(t));
    t.interrupt_at(5, async move |_, scope| Ok(slow.build(&scope).await?)).await;
    t.expect("+A → -A<[Int]>@5 → fiber=[Int]@5");
}

#[tokio::test(start_paused = true)]
async fn l05_a_layer_is_shared_while_it_is_in_use() {
    let (t, root) = setup();
    let a = layer::<'A'>(&t);
    provide(&t, a.clone()).await;
    provide(&t, a.clone()).await;
    t.expect("+A → use → -A → result=Ok() → +A → use → -A → result=Ok()");

    let nested = scoped("outer", async |scope| {
        a.build_on(&scope, &a.build(&scope).await?).await?.require::<A>()?;
        t.after(0, "use").await
    });
    nested.await.unwrap();
    t.expect("+A → use → -A");

    let shared = a.share(&root, &Services::new());
    let (first, second) = (root.child("first"), root.child("second"));
    shared.lease(&first).await.unwrap();
    shared.lease(&second).await.unwrap();
    t.result("close1", first.close().await);
    t.result("close2", second.close().await);
    shared.lease(&root).await.unwrap();
    t.expect("+A → close1=Ok() → -A → close2=Ok() → +A");
}

#[tokio::test(start_paused = true)]
async fn l06_a_shared_build_survives_its_first_requester() {
    let t = Trace::new();
    for (interrupts, expected) in [
        (false, "+A@20 → first=Ok()@20 → -A@21 → second=Ok()@21"),
        (true, "first=[Int]@5 → +A@20 → -A@21 → second=Ok()@21"),
    ] {
        let root = scopetree::Scope::root("root");
        let shared = timed::<'A'>(&t, 20, 0, false).share(&root, &Services::new());
        let request = |holds_for| {
            let shared = shared.clone();
            root.fork("requester", async move |scope| {
                shared.lease(&scope).await?.require::<A>()?;
                sleep(holds_for).await;
                Ok(())
            })
        };
        let (first, second) = (request(0), request(1));
        sleep(5).await;
        if interrupts {
            first.request_interrupt();
        }
        t.result("first", first.join().await);
        t.result("second", second.join().await);
        t.expect(expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_service_waits_only_for_what_it_needs_and_for_what_needs_it() {
    let t = &Trace::new();
    let c = timed::<'C'>(t, 100, 100, false).needs::<B>();
    provide(t, timed::<'A'>(t, 100, 50, false).merge(timed::<'B'>(t, 1, 1, false)).merge(c)).await;
    t.expect("+B@1 → +A@100 → +C@101 → use@101 → -A@151 → -C@201 → -B@202 → result=Ok()@202");
}
