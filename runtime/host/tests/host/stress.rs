//! Queries, interrupts, prompts, stops, rebuilds, reaping and closes, all at once on real threads.
//! The seed fixes what each actor does; the scheduler picks the interleaving.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use scopetree::Scope;
use scopetree_host::store::{JobFilter, JobQuery};
use scopetree_host::testing::{ScriptedModel, TestHost, host_builder};
use scopetree_host::*;
use serde_json::json;

use crate::support::*;

const ROUNDS: u64 = 100;
/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(120);

fn roll(key: impl Hash, sides: u64) -> u64 {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    hasher.finish() % sides
}

async fn dawdle(key: impl Hash) {
    match roll(key, 48) {
        yields @ ..32 => {
            for _ in 0..yields {
                tokio::task::yield_now().await;
            }
        }
        more => tokio::time::sleep(Duration::from_millis(more % 4)).await,
    }
}

/// Starts work for a prompt, and otherwise answers with every ending that it has heard of.
fn model(seed: u64, witness: Arc<()>) -> ScriptedModel {
    let model = ScriptedModel::new().otherwise(move |messages| {
        let _witness = &witness;
        let prompted =
            matches!(messages.last(), Some(Message::User { text, .. }) if text.ends_with("go"));
        match roll((seed, messages.len()), 5) {
            0 if prompted => start(0).and_call("start", json!({ "secs": 0 })),
            1 if prompted => ModelReply::call("start", json!({ "secs": 0, "foreground": true })),
            2 if prompted => start(0).and_call("wait", no_input()),
            3 if prompted => ModelReply::call("delegate", json!({ "prompt": "child" })),
            _ => {
                let heard = messages.iter().flat_map(Message::ended_jobs);
                ModelReply::text(heard.map(JobId::as_str).collect::<String>())
            }
        }
    });
    model.on_prompt("child", one_job(0))
}

#[derive(Clone)]
struct Stage {
    seed: u64,
    host: Host,
    location: Location,
    id: SessionId,
    options: SessionOptions,
}

impl Stage {
    async fn session(&self) -> Session {
        self.location.resume(&self.id, self.options.clone()).await.unwrap()
    }

    async fn jobs(&self) -> Vec<JobId> {
        let all = JobQuery::new(JobFilter::All).session(&self.id);
        self.host.store().jobs(&all).await.unwrap().into_iter().map(|job| job.status.job).collect()
    }

    /// With no ceiling, so that a lost wake shows as a hang.
    async fn query(&self, prompt: &str) -> Option<Query> {
        let options = QueryOptions::new().ceiling(Ceiling::Unlimited);
        unless_refused(self.session().await.query_with(prompt, options).await)
    }

    /// Whether the query settled, in which case its answer knows of every earlier job.
    async fn settles(&self, prompt: &str) -> bool {
        let earlier = self.jobs().await;
        let Some(query) = self.query(prompt).await else { return false };
        let (_, outcome) = drain(query).await;
        if outcome.released != Released::Settled {
            assert_eq!(outcome.released, Released::Interrupted, "{outcome:?}");
            return false;
        }
        // A job whose launch was cut off is stored for a moment, and then forgotten.
        let kept = self.jobs().await;
        for job in earlier.iter().filter(|job| kept.contains(job)) {
            assert!(outcome.text.contains(job.as_str()), "{job} is missing from {outcome:?}");
        }
        true
    }

    async fn act(&self, actor: u64, round: u64) {
        let key = (self.seed, actor, round);
        dawdle((key, "before")).await;
        match (actor, roll(key, 10)) {
            (0, _) => drop(self.settles("go").await),
            (_, 0) => {
                let _dropped = self.query("go").await;
                dawdle((key, "drop")).await;
            }
            (_, 1) => self.session().await.interrupt().await,
            (_, 2) => drop(unless_refused(self.session().await.send("go"))),
            (_, 3 | 4) => {
                let body = async move |_| {
                    dawdle((key, "job")).await;
                    Ok(String::new())
                };
                unless_refused(self.session().await.start_job(JobSpec::new("x"), body).await);
            }
            (_, 5) => {
                if let Some(job) = self.session().await.live_jobs().pop() {
                    assert!(job.stop(PATIENCE).await.status.state.has_ended());
                }
            }
            (_, 6 | 7) => {
                let list = [work().revision(format!("{key:?}"))];
                assert_eq!(self.location.activate(list).await.unwrap().problems, []);
            }
            (_, 8) if round.is_multiple_of(3) => self.session().await.close().await.unwrap(),
            _ => drop(self.settles("status?").await),
        }
    }
}

fn unless_refused<T>(result: Result<T, Error>) -> Option<T> {
    let expected = [ErrorCode::Busy, ErrorCode::Closed];
    result.inspect_err(|error| assert!(expected.contains(&error.code()), "{error}")).ok()
}

async fn play(seed: u64) {
    let (test, witness) = (TestHost::start_with(host_builder(), [work()]).await, Arc::new(()));
    let options = agent(model(seed, witness.clone())).idle_limit(Duration::from_millis(1));
    let (host, location) = (test.host().clone(), test.location().clone());
    let id = location.open(options.clone()).await.unwrap().id().clone();
    let stage = Stage { seed, host, location, id, options };

    let acted = scopetree::scoped("actors", async |scope: Scope| {
        let actors = (0..3).map(|actor| {
            let stage = stage.clone();
            let act = async move |_| {
                for round in 0..ROUNDS {
                    stage.act(actor, round).await;
                }
                Ok(())
            };
            scope.fork("actor", act).join()
        });
        futures::future::try_join_all(actors).await?;
        while !stage.settles("status?").await {}
        Ok(())
    });
    let Ok(acted) = tokio::time::timeout(PATIENCE, acted).await else {
        panic!("seed {seed} hangs:\n{}", stage.host.scope().snapshot());
    };
    acted.unwrap_or_else(|cause| panic!("seed {seed}: {cause}"));

    let messages = stage.host.store().messages(&stage.id, 0).await.unwrap();
    let mut heard: Vec<_> = messages.iter().flat_map(Message::ended_jobs).cloned().collect();
    let mut jobs = stage.jobs().await;
    heard.sort();
    jobs.sort();
    assert!(!jobs.is_empty());
    assert_eq!(heard, jobs, "seed {seed}");

    drop(stage);
    test.close().await;
    assert_eq!(Arc::strong_count(&witness), 1, "seed {seed}: a session was never freed");
}

/// Set `STRESS_SEEDS` to run more.
#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn under_any_interleaving_queries_end_truthfully_and_each_ending_is_heard_once() {
    let seeds = std::env::var("STRESS_SEEDS").map_or(4, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        play(seed).await;
    }
}
