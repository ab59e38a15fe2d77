//! How long a remote job takes to be announced, and to be stopped, beside a local one.
//!
//! `docs/benchmarks/remote.md` has the command and the method.

#[allow(dead_code)]
#[path = "../tests/remote/fleet.rs"]
mod fleet;

use std::time::{Duration, Instant};

use scopetree_host::testing::{ScriptedModel, TestHost};
use scopetree_host::{Ceiling, JobState, QueryOptions, Released};
use serde_json::{Value, json};

use crate::fleet::{Fleet, QUEUE, call, close, host, notice};

const TREE: &str = "setsid sleep 600 & (sleep 600 &); echo up; sleep 600";

fn background(command: &str, queue: Option<&str>) -> Value {
    json!({ "command": command, "queue": queue, "background": true })
}

/// A stop waits for the next heartbeat, so it must not always come just after one.
fn any_moment() -> Duration {
    Duration::from_millis(fastrand::u64(0..250))
}

async fn start_to_notice(host: &TestHost, queue: Option<&str>) -> Duration {
    let began = Instant::now();
    call(host, "shell", background("true", queue)).await;
    assert_eq!(notice(host).await.status.state, JobState::Completed);
    began.elapsed()
}

async fn stop(host: &TestHost, queue: Option<&str>) -> Duration {
    let job = call(host, "shell", background(TREE, queue)).await["job"].clone();
    call(host, "job_wait", json!({ "jobs": [job], "until": "up" })).await;
    tokio::time::sleep(any_moment()).await;
    let began = Instant::now();
    assert_eq!(call(host, "job_stop", json!({ "job": job })).await["outcome"], "stopped");
    began.elapsed()
}

/// From the moment that the ceiling is due to the query's result.
async fn ceiling(host: &TestHost, queue: Option<&str>) -> Duration {
    let model = ScriptedModel::new().call("shell", background(TREE, queue)).say("started");
    let (session, limit) = (host.agent(model).await, Duration::from_millis(500) + any_moment());
    let options = QueryOptions::new().ceiling(Ceiling::After(limit));
    let mut query = session.query_with("go", options).await.unwrap();
    while let Some(event) = futures::StreamExt::next(&mut query).await {
        if matches!(event, scopetree_host::Event::Held { .. }) {
            break;
        }
    }
    let (due, job) = (Instant::now() + limit, session.live_jobs().remove(0));
    assert_eq!(query.outcome().await.released, Released::Ceiling);
    let took = due.elapsed();
    assert_eq!((job.state(), job.text().as_deref()), (JobState::Stopped, Some("up\n")));
    session.close().await.unwrap();
    took
}

async fn compare(name: &str, rounds: usize, measure: impl AsyncFn(Option<&str>) -> Duration) {
    let mut sides = [("local", None, Vec::new()), ("remote", Some(QUEUE), Vec::new())];
    for _ in 0..rounds {
        for (_, queue, times) in &mut sides {
            times.push(measure(*queue).await.as_secs_f64() * 1e3);
        }
    }
    for (side, _, mut times) in sides {
        times.sort_by(f64::total_cmp);
        let [median, p90, max] = [rounds / 2, rounds * 9 / 10, rounds - 1].map(|at| times[at]);
        println!(
            "{name:16} {side:6} n={rounds:<3} median {median:6.1}  p90 {p90:6.1}  max {max:6.1} ms"
        );
    }
}

#[tokio::main]
async fn main() {
    fastrand::seed(1);
    let fleet = Fleet::start().await;
    let host = host(fleet.plugin()).await;
    for queue in [None, Some(QUEUE)].repeat(5) {
        start_to_notice(&host, queue).await;
    }
    compare("start to notice", 100, async |queue| start_to_notice(&host, queue).await).await;
    compare("stop", 20, async |queue| stop(&host, queue).await).await;
    compare("ceiling", 10, async |queue| ceiling(&host, queue).await).await;
    assert_eq!(fleet.job_processes(), []);
    close(host).await;
}
