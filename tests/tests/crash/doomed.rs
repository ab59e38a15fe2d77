//! The host process. It is this test binary, started again.

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;

use scopetree_tests::{PATIENCE, Sandbox, Signal};

use crate::fatal_store::{FatalStore, Moment};
use crate::workload;

const PLAN: &str = "CRASH_PLAN";

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "not a test: the host process that the tests start"]
async fn host() {
    let Ok(plan) = std::env::var(PLAN) else { return };
    let (state, death): (PathBuf, Moment) = serde_json::from_str(&plan).unwrap();
    workload::run(FatalStore::open(&state, death).await, &state, ".".as_ref()).await;
}

/// Runs the workload in a new process, and says whether `death` came before its end.
pub(crate) async fn run_until(sandbox: &Sandbox, death: Moment) -> bool {
    let mut host = sandbox.program(std::env::current_exe().unwrap());
    host.args(["--exact", "doomed::host", "--ignored"]);
    host.env(PLAN, serde_json::to_string(&(sandbox.state(), death)).unwrap());
    // The pipes close only when a child that was between fork and exec has let go of the host's
    // files too, so the next host never finds this one alive.
    let output =
        tokio::time::timeout(PATIENCE, host.output()).await.expect("the host hangs").unwrap();
    let killed = output.status.signal() == Some(Signal::KILL.as_raw());
    let (out, err) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(killed || output.status.success(), "{death:?}: {out}{err}");
    killed
}
