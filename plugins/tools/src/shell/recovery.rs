//! What a dead host or a dead supervisor left of a job.

use std::{io::ErrorKind, path::Path, time::Duration};

use scopetree::Scope;
use scopetree_host::Ending;
use scopetree_process::Process;

use super::work::ending;

/// A supervisor whose host has died is already stopping its tree, with about this grace period.
const GRACE: Duration = Duration::from_millis(500);

/// Ends the job of a dead host. Returns its true ending if it finished by itself, or who survives.
pub(super) async fn clean_up(scope: &Scope, dir: &Path) -> anyhow::Result<Option<Ending>> {
    let process = match Process::attach(scope, std::path::absolute(dir)?).await {
        Err(error) if error.error.kind() == ErrorKind::NotFound => return Ok(None),
        attached => attached?,
    };
    let survivors = survivors(&process).await;
    let status = process.status();
    let has_result = status.is_finished() && status.duration.is_some() && !status.stopped;
    Ok(Some(if has_result { ending(&status) } else { Ending::host_died() }.survivors(survivors)))
}

/// The ending of a process of which no more news can come.
pub(super) async fn last_ending(process: &Process) -> Ending {
    let status = process.status();
    let survivors = if status.supervisor_lost { survivors(process).await } else { Vec::new() };
    ending(&status).survivors(survivors)
}

async fn survivors(process: &Process) -> Vec<String> {
    let survivors = process.stop(GRACE).await.err().into_iter().flat_map(|error| error.survivors);
    survivors.map(|survivor| survivor.to_string()).collect()
}
