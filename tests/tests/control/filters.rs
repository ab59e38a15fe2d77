//! Choosing jobs: the list's filters, and the start of an id.

use scopetree_tests::sandbox;

use crate::support::*;

#[tokio::test]
async fn the_list_is_filtered_by_state_session_and_directory() {
    let sandbox = sandbox!();
    sandbox.write("other/file", "");
    let script = "step = [{ call = [{ tool = 'shell', input.command = 'true' }] }, { say = 'ok' }]";
    sandbox.run_script(script, &["--cwd", "other"]).finish().await.expect_code(0);
    let held = Held::by_script(&sandbox, &subagent_script(), &[]).await;
    let states = async |filter: &[&str]| -> Vec<_> {
        let jobs = json(&sandbox, &[&["jobs"], filter].concat()).await;
        jobs.iter().map(|job| text(&job["state"])).collect()
    };
    assert_eq!(states(&["--dir", "."]).await, ["completed", "running", "running"]);
    assert_eq!(states(&["--dir", "other"]).await, ["completed"]);
    assert_eq!(states(&["--running"]).await, ["running"; 2]);
    // The second job is the subagent's.
    assert_eq!(
        states(&["--session", &held.session[..held.session.len() - 1]]).await,
        ["running"; 2]
    );
    let none = stdout(&sandbox, &["jobs", "--running", "--dir", "other"]).await;
    assert!(none.starts_with("no such jobs"), "{none}");
    sandbox.run(["jobs", "--running", "stop", &held.job]).await.expect_code(2);
}

#[tokio::test]
async fn the_start_of_an_id_is_enough_if_only_one_job_has_it() {
    let sandbox = sandbox!();
    let calls = "{ tool = 'shell', input.command = 'echo hi' },".repeat(2);
    let script = format!("step = [{{ call = [{calls}] }}, {{ say = 'ok' }}]");
    sandbox.run_script(&script, &[]).finish().await.expect_code(0);
    let mut ids: Vec<_> = json(&sandbox, &["jobs"]).await.iter().map(|j| text(&j["job"])).collect();
    ids.sort();
    let short = &ids[0][..ids[0].len() - 1];
    for given in [short, &short["job_".len()..], &ids[0][8..]] {
        assert_eq!(stdout(&sandbox, &["jobs", "logs", given]).await, "hi\n");
    }
    // Ids start with the time.
    let shared = &ids[0][.."job_x".len()];
    for (given, why) in [(shared, "could mean"), ("job_", "no job"), ("", "no job")] {
        let refused = sandbox.run(["jobs", "stop", given]).await.expect_code(2);
        assert!(refused.stderr.contains(why), "{refused:?}");
    }
}
