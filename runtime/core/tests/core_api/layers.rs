use std::any::type_name;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use scopetree::{DependencyCycle, Layer, MissingService, Services};

use crate::support::*;

#[derive(Default)]
struct Config;
#[derive(Default)]
struct Database;

fn of<T: Default + Send + Sync + 'static>() -> Layer {
    Layer::new(async |_, _| Ok(Arc::new(T::default())))
}

#[tokio::test(start_paused = true)]
async fn a_missing_service_is_named_before_anything_starts() {
    let (_, root) = setup();
    let never = Layer::new(async |_, _| die::<Arc<u8>>("started"));
    let cause = never.merge(of::<Database>().needs::<Config>()).build(&root).await.unwrap_err();
    assert!(cause.only::<MissingService>().is_some());
    let (config, database) = (type_name::<Config>(), type_name::<Database>());
    assert_eq!(cause.summary(), format!("no service of type `{config}`, which `{database}` needs"));
}

#[tokio::test(start_paused = true)]
async fn a_cycle_names_its_types() {
    let (_, root) = setup();
    let layers = of::<u8>().needs::<u16>().merge(of::<u16>().needs::<u32>());
    let cause = layers.merge(of::<u32>().needs::<u16>()).build(&root).await.unwrap_err();
    assert_eq!(cause.only::<DependencyCycle>().unwrap().type_names(), ["u16", "u32", "u16"]);
}

#[tokio::test(start_paused = true)]
async fn a_later_layer_replaces_an_earlier_one_and_may_wrap_the_base() {
    let (_, root) = setup();
    let real = Layer::new(async |_, _| die::<Arc<u8>>("started"));
    let base = real.merge(Layer::value(Arc::new(1u8))).build(&root).await.unwrap();
    let wrapper = Layer::new(async |_, base| Ok(Arc::new(*base.require::<u8>()? + 1)));
    let wrapped = wrapper.needs::<u8>().build_on(&root, &base).await.unwrap();
    assert_eq!((*base.require::<u8>().unwrap(), *wrapped.require::<u8>().unwrap()), (1, 2));
}

#[tokio::test(start_paused = true)]
async fn a_private_provider_stays_out_of_the_result() {
    let (_, root) = setup();
    let services = of::<Database>().using(of::<Config>()).build(&root).await.unwrap();
    assert!(services.get::<Database>().is_some() && services.get::<Config>().is_none());
}

#[tokio::test(start_paused = true)]
async fn a_closed_scope_builds_nothing() {
    let (_, root) = setup();
    root.close().await.unwrap();
    let never = Layer::new(async |_, _| die::<Arc<u8>>("started"));
    assert_eq!(show(&never.build(&root).await.unwrap_err()), "[Closed]");
}

#[tokio::test(start_paused = true)]
async fn a_failed_shared_build_is_tried_again_and_leaves_nothing_behind() {
    let (_, root) = setup();
    let tries = Arc::new(AtomicU32::new(0));
    let flaky = Layer::new(move |_, _| async move {
        if tries.fetch_add(1, SeqCst) == 0 { fail("e") } else { Ok(Arc::new(Database)) }
    });
    let shared = flaky.share(&root, &Services::new());
    let before = root.snapshot().iter().len();
    assert_eq!(show(&shared.lease(&root).await.unwrap_err()), "[Fail(e)]");
    assert_eq!(root.snapshot().iter().len(), before);
    shared.lease(&root).await.unwrap();
    root.close().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_shared_layer_is_rebuilt_only_after_its_release() {
    let (t, root) = setup();
    let trace = t.clone();
    let port = Layer::new(move |scope, _| async move {
        trace.log("bind");
        trace.slow(&scope, "unbind", 10);
        Ok(Arc::new(Database))
    });
    let shared = port.share(&root, &Services::new());
    let first = root.child("first");
    shared.lease(&first).await.unwrap();
    first.request_close();
    sleep(5).await;
    shared.lease(&root).await.unwrap();
    t.expect("bind → unbind.start → unbind.end@10 → bind@10");
}
