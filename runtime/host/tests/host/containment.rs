//! Rule 6: outside code cannot wedge the host.

use std::sync::Arc;
use std::time::Duration;

use scopetree_host::testing::{ScriptedModel, TestHost};
use scopetree_host::*;

use crate::support::*;

struct Treacherous;

#[async_trait]
impl Work for Treacherous {
    async fn wait(&self) -> Ending {
        pass(5).await;
        Ending::completed("done all the same")
    }

    async fn stop(&self, _: Duration) -> Vec<String> {
        panic!("in stop")
    }

    async fn write(&self, _: &str, _: bool) -> anyhow::Result<()> {
        panic!("in write")
    }

    fn progress(&self) -> Progress {
        panic!("in progress")
    }

    fn processes(&self) -> Vec<ProcessInfo> {
        panic!("in processes")
    }

    fn output(&self) -> Option<Arc<dyn Output>> {
        panic!("in output")
    }
}

impl Drop for Treacherous {
    fn drop(&mut self) {
        panic!("in drop");
    }
}

#[tokio::test(start_paused = true)]
async fn work_that_panics_everywhere_still_has_its_ending() {
    let test = TestHost::start([]).await;
    let start = || test.session().start_work(JobSpec::new("job"), async |_| Ok(Treacherous));
    let (left_alone, stopped) = (start().await.unwrap(), start().await.unwrap());
    assert_eq!(test.host().snapshot().jobs().count(), 2);
    assert!(left_alone.write("text", false).await.unwrap_err().to_string().contains("in write"));
    assert!(stopped.stop(secs(1)).await.survivors[0].contains("in stop"));
    assert_eq!(left_alone.ended().await.state, JobState::Completed);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_call_whose_cleanup_hangs_is_named_and_the_session_goes_on() {
    let sticky = PluginEntry::from_fn("sticky", async |plugin: Activation| {
        Ok(plugin.tool(Tool::new("stick", "", async |call, _: NoArguments| {
            Ok(call.scope().defer(async |_| slept(9999).await.map(drop))?)
        }))?)
    });
    let test = TestHost::start([sticky]).await;
    let session = test.agent(echoing(ScriptedModel::new().call("stick", no_input()))).await;
    let outcome = ask(&session).await.1;
    assert_eq!((outcome.released, outcome.code), (Released::Ended, Some(ErrorCode::Cancelled)));
    assert!(outcome.text.contains("call stick"), "{outcome:?}");
    let began = tokio::time::Instant::now();
    assert!(ask(&session).await.1.is_success() && began.elapsed() < secs(60));
    pass(9999).await;
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_refusal_that_a_fiber_passes_up_during_the_close_does_not_fail_it() {
    let test = TestHost::start([]).await;
    let session = test.session().clone();
    session.start_job(JobSpec::new("slow"), |scope| slow_to_stop(scope, 2)).await.unwrap();
    test.session().scope().fork("starter", async move |_| -> anyhow::Result<()> {
        loop {
            session.start_job(JobSpec::new("job"), |_| slept(0)).await?;
            pass(1).await;
        }
    });
    pass(1).await;
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn closing_the_host_from_a_tool_only_requests_it() {
    let test = TestHost::start([]).await;
    let host = test.host().clone();
    let closer = PluginEntry::from_fn("closer", async move |plugin: Activation| {
        Ok(plugin.tool(Tool::new("close", "", async move |_, _: NoArguments| {
            host.close().await?;
            Ok(format!("closed: {}", host.scope().is_closed()))
        }))?)
    });
    test.rebuild([closer]).await;
    assert_eq!(test.call("close", no_input()).await.output["text"], "closed: false");
    test.host().scope().closed().await;
    test.close().await;
}

/// It has something outside its job's scope, and its output is broken.
#[derive(Clone)]
struct Untidy {
    stops: Log,
    panics: bool,
}

#[async_trait]
impl Work for Untidy {
    async fn wait(&self) -> Ending {
        assert!(!self.panics, "in wait");
        Ending::completed("done")
    }

    async fn stop(&self, _: Duration) -> Vec<String> {
        self.stops.push("stop");
        Vec::new()
    }

    async fn drained(&self) {
        pass(if self.panics { 0 } else { 9999 }).await;
    }

    fn output(&self) -> Option<Arc<dyn Output>> {
        Some(Arc::new(self.clone()))
    }
}

#[async_trait]
impl Output for Untidy {
    async fn read(&self, _: u64, _: usize) -> anyhow::Result<Chunk> {
        std::future::pending().await
    }

    async fn tail(&self, _: u64, _: usize) -> anyhow::Result<Chunk> {
        panic!("in tail")
    }

    async fn grown(&self, _: u64) {
        panic!("in grown")
    }
}

#[tokio::test(start_paused = true)]
async fn work_that_may_have_left_something_is_stopped_by_the_close() {
    for panics in [false, true] {
        let (test, stops) = (TestHost::start([]).await, Log::default());
        let work = Untidy { stops: stops.clone(), panics };
        let job = test.session().start_work(JobSpec::new("job"), async |_| Ok(work)).await.unwrap();
        job.ended().await;
        test.close().await;
        assert_eq!(stops.take(), ["stop"], "panics: {panics}");
    }
}

#[tokio::test(start_paused = true)]
async fn detached_work_is_stopped_only_if_its_wait_has_panicked() {
    for panics in [false, true] {
        let builder = testing::host_builder().state_dir("never-created");
        let (test, stops) = (TestHost::start_in(".", builder, []).await, Log::default());
        let work = Untidy { stops: stops.clone(), panics };
        let spec = JobSpec::new("job").runner("any").detached();
        test.session().start_work(spec, async |_| Ok(work)).await.unwrap().ended().await;
        test.close().await;
        assert_eq!(stops.take().len(), usize::from(panics));
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_that_hangs_is_an_error_and_a_long_one_gets_more_time() {
    struct Slow;
    #[async_trait]
    impl Work for Slow {
        async fn wait(&self) -> Ending {
            pass(200).await;
            Ending::completed("done")
        }

        async fn stop(&self, _: Duration) -> Vec<String> {
            Vec::new()
        }

        async fn write(&self, _: &str, _: bool) -> anyhow::Result<()> {
            slept(100).await.map(drop)
        }
    }
    let test = TestHost::start([]).await;
    let job = test.session().start_work(JobSpec::new("job"), async |_| Ok(Slow)).await.unwrap();
    assert!(job.write("x", false).await.unwrap_err().to_string().contains("did not answer"));
    job.write(&"x".repeat(8192), false).await.unwrap();
    job.ended().await;
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn output_that_hangs_or_panics_is_an_error() {
    let test = TestHost::start([]).await;
    let work = Untidy { stops: Log::default(), panics: false };
    let job = test.session().start_work(JobSpec::new("job"), async |_| Ok(work)).await.unwrap();
    assert!(job.output().read(0, 9).await.unwrap_err().to_string().contains("did not answer"));
    assert!(job.output().tail(0, 9).await.unwrap_err().to_string().contains("in tail"));
    assert!(tokio::time::timeout(secs(999), job.output().grown(0)).await.is_err());
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_cannot_start_is_run_again_only_for_a_newer_prompt() {
    struct Broken(Log);
    #[async_trait]
    impl Backend for Broken {
        async fn run(&self, _: Link) -> anyhow::Result<()> {
            self.0.push("run");
            pass(2).await;
            anyhow::bail!("no licence")
        }
    }
    let (test, runs) = (TestHost::start([]).await, Log::default());
    let options = SessionOptions::new().backend(Broken(runs.clone()));
    let session = test.location().open(options).await.unwrap();
    session.send("first").unwrap();
    pass(1).await;
    session.send("second").unwrap();
    pass(60).await;
    assert_eq!(runs.take().len(), 2);
    test.close().await;
}
