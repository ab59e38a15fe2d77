//! What the next host finds of a job that cannot be taken up again.

use rustix::process::{Pid, kill_process};
use scopetree_tests::{Running, Sandbox, Signal, eventually, sandbox};
use serde_json::Value;

const STUBBORN: &str = "trap \"\" TERM; sleep 300 & echo $PPID >supervisor; wait";

fn step(table: &str, tool: &str, input: &str) -> String {
    format!("[[{table}]]\ncall = [{{ tool = '{tool}', input = {{ {input} }} }}]\n")
}

fn in_background(command: &str) -> String {
    let input = format!("command = '{command}', background = true");
    step("step", "shell", &input) + "[[step]]\nsay = 'ok'\n"
}

/// Kills the host and the job's supervisor before either can act.
async fn kill_both(sandbox: &Sandbox, run: Running) {
    let supervisor = sandbox.wait_for_file("supervisor").await.trim().parse().unwrap();
    let supervisor = Pid::from_raw(supervisor).unwrap();
    eventually("the job's record", || records(sandbox).contains("left=").then_some(())).await;
    kill_process(supervisor, Signal::STOP).unwrap();
    run.signal(Signal::KILL);
    run.finish().await;
    kill_process(supervisor, Signal::KILL).unwrap();
    assert_ne!(sandbox.processes(), []);
}

fn records(sandbox: &Sandbox) -> String {
    let jobs = std::fs::read_dir(sandbox.state().join("jobs")).into_iter().flatten().flatten();
    jobs.filter_map(|job| std::fs::read_to_string(job.path().join("status")).ok()).collect()
}

async fn only_job(sandbox: &Sandbox) -> Value {
    let mut jobs = sandbox.run(["jobs", "--json"]).await.expect_code(0).events();
    assert_eq!(jobs.len(), 1, "{jobs:?}");
    jobs.remove(0)
}

#[tokio::test]
async fn a_job_whose_host_and_supervisor_were_killed_is_ended() {
    for containment in ["supervisor", "watchdog"] {
        let sandbox = sandbox!();
        sandbox.write_config(format!("[[plugin]]\nid = 'shell'\ncontainment = '{containment}'\n"));
        let mut run = sandbox.run_script(&in_background(STUBBORN), &[]);
        run.until("held").await;
        kill_both(&sandbox, run).await;
        assert!(records(&sandbox).contains(&format!("mode={containment}")));
        assert_eq!(only_job(&sandbox).await["state"], "lost");
        sandbox.assert_nothing_left();
    }
}

#[tokio::test]
async fn the_next_run_in_the_directory_ends_what_a_dead_host_left() {
    let sandbox = sandbox!();
    kill_both(&sandbox, sandbox.run_script(&in_background(STUBBORN), &[])).await;
    sandbox.run_script("[[step]]\nsay = 'ok'\n", &[]).finish().await.expect_code(0);
    sandbox.assert_nothing_left();
}

#[tokio::test]
async fn a_detached_jobs_daemon_is_listed_and_stopped_after_its_host_has_gone() {
    let sandbox = sandbox!();
    let daemon = step("step", "shell", "command = 'sleep 300 >&- 2>&- &', detached = true");
    sandbox.run_script(&(daemon + "[[step]]\nsay = 'ok'\n"), &[]).finish().await.expect_code(0);
    let job = only_job(&sandbox).await;
    assert_eq!((&job["state"], &job["live_processes"]), (&"completed".into(), &1.into()));
    sandbox.run(["jobs", "stop", job["job"].as_str().unwrap()]).await.expect_code(0);
    eventually("the supervisor's exit", || sandbox.processes().is_empty().then_some(())).await;
    assert_eq!(only_job(&sandbox).await["live_processes"], 0);
}

#[tokio::test]
async fn what_cannot_be_identified_is_named_and_left_alone() {
    let sandbox = sandbox!();
    kill_both(&sandbox, sandbox.run_script(&in_background(STUBBORN), &[])).await;
    let job = std::fs::read_dir(sandbox.state().join("jobs")).unwrap().next().unwrap().unwrap();
    // As if it had run in a container.
    std::fs::write(job.path().join("status"), records(&sandbox).replacen('/', "/1", 1)).unwrap();
    let job = only_job(&sandbox).await;
    assert!(job["survivors"][0].as_str().unwrap().starts_with("bash, last seen"), "{job}");
    assert_eq!(sandbox.processes().len(), 2);
}

#[tokio::test]
async fn a_job_under_a_subagent_that_is_never_resumed_is_ended() {
    let sandbox = sandbox!();
    let script = step("step", "subagent", "prompt = 'think', background = true")
        + "[[step]]\nsay = 'ok'\n[[subagent]]\nprompt = 'think'\n"
        + &step("subagent.step", "shell", &format!("command = '{STUBBORN}'"));
    let mut run = sandbox.run_script(&script, &[]);
    let session = run.until("started").await["session"].as_str().unwrap().to_owned();
    run.until("held").await;
    kill_both(&sandbox, run).await;
    let store = rusqlite::Connection::open(sandbox.state().join("store.db")).unwrap();
    let resumed_too_often = "UPDATE jobs SET record = json_set(record, '$.recoveries', 9)";
    assert_eq!(store.execute(resumed_too_often, []).unwrap(), 2);
    sandbox.run(["run", "--script", "script.toml", "--resume", &session]).await.expect_code(0);
    sandbox.assert_nothing_left();
}

#[tokio::test]
async fn an_exit_that_its_host_never_stored_is_found() {
    let sandbox = sandbox!();
    let command = "until [ -e go ]; do sleep 0.01; done; exit 7";
    let mut run = sandbox.run_script(&in_background(command), &[]);
    run.until("held").await;
    run.signal(Signal::STOP);
    sandbox.write("go", "");
    eventually("the job's end", || records(&sandbox).contains("tree_empty").then_some(())).await;
    run.signal(Signal::KILL);
    run.finish().await;
    let job = only_job(&sandbox).await;
    assert_eq!((&job["state"], &job["exit_code"]), (&"failed".into(), &7.into()));
}

#[tokio::test]
#[ignore = "needs root, to mount a small disk in a namespace of its own"]
async fn a_job_that_exits_on_a_full_disk_is_completed_once_there_is_room() {
    let sandbox = sandbox!();
    sandbox.write("script.toml", in_background("sleep 0.5; cat /dev/zero >disk/filler; exit 0"));
    let steps = r#"mkdir disk && mount -t tmpfs -o size=4m small disk || exit
        "$0" run go --script script.toml --state disk/state >&2 &
        until grep -qs tree_empty disk/state/jobs/*/status; do sleep 0.01; done
        kill -KILL $!; wait; rm disk/filler
        "$0" jobs --json --state disk/state"#;
    let mut command = sandbox.program("unshare");
    command.args(["--mount", "bash", "-c", steps]).arg(sandbox.binary());
    let jobs = Running::start(&mut command).finish().await.expect_code(0).events();
    assert_eq!((&jobs[0]["state"], &jobs[0]["exit_code"]), (&"completed".into(), &0.into()));
}
