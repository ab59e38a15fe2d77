//! What a later host does about a tree whose host and supervisor were killed together.

use std::{fs, process::Stdio};

use rustix::process::Signal;
use scopetree_process::{Containment, Member, Process};

use crate::support::*;

const NEXT_PID_AFTER: &str = "/proc/sys/kernel/ns_last_pid";

/// Runs the script in a host of its own until the record lists `sleeps` of its processes. Then
/// kills the host and the supervisor, before either can act, and returns the leader.
async fn abandon(t: &Fixture, script: &str, sleeps: usize) -> Result<u32> {
    if std::env::var_os("DOOMED").is_some() {
        let process = t.shell(script).log_dir(t.dir.join("log")).spawn(&t.scope).await?;
        fs::write(t.dir.join("leader"), format!("{}\n", process.pid()))?;
        std::future::pending::<()>().await;
    }
    let mut host = t.second_host(&["DOOMED=1"]).spawn()?;
    let leader = pids_in(&t.line_in("leader").await)[0];
    let supervisor =
        (t.containment != Containment::ProcessGroup).then(|| supervisor_of(leader, t.containment));
    if let Some(supervisor) = supervisor {
        eventually(|| record(t).matches(":sleep").count() >= sleeps).await;
        send(supervisor, Signal::STOP);
    }
    let is_sleep =
        |pid: &&u32| fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"sleep\n");
    eventually(|| t.workers().iter().filter(is_sleep).count() >= sleeps).await;
    host.kill().await?;
    if let Some(supervisor) = supervisor {
        send(supervisor, Signal::KILL);
        eventually(|| !alive(supervisor)).await;
    }
    Ok(leader)
}

fn record(t: &Fixture) -> String {
    fs::read_to_string(t.dir.join("log/status")).unwrap()
}

/// Attaches, and returns whom a stop names.
async fn recover(t: &Fixture) -> Result<Vec<Member>> {
    let process = Process::attach(&t.scope, t.dir.join("log")).await?;
    assert!(process.status().supervisor_lost && process.status().exit.is_none());
    assert_eq!(process.containment(), t.containment);
    Ok(process.stop(NEVER).await.unwrap_err().survivors)
}

/// Waits until a killed orphan's pid is free. This process is the init of its namespace.
async fn reap(pid: u32) {
    let pid = rustix::process::Pid::from_raw(pid.cast_signed());
    let reaped = || rustix::process::waitpid(pid, rustix::process::WaitOptions::NOHANG);
    eventually(|| reaped().unwrap().is_some()).await;
    // Start times count in steps of 10 ms, and only a test can reuse a pid faster.
    tokio::time::sleep(SHORT).await;
}

on! { [supervisor, namespace, watchdog, process_group]
    async fn the_next_host_ends_what_was_left(t) {
        abandon(&t, "trap '' TERM; sleep 300 & setsid sleep 300 & (sleep 300 &); wait", 3).await?;
        fs::remove_file(t.dir.join("log/output.log"))?;
        assert_eq!(recover(&t).await?, []);
        assert_eq!(t.workers(), []);
    }

    async fn an_exit_is_found_again(t) {
        t.finish(t.shell("exit 7").log_dir(t.dir.join("log"))).await?;
        let status = Process::attach(&t.scope, t.dir.join("log")).await?.wait_empty().await;
        assert_eq!((status.exit_code(), status.tree_empty, status.stopped), (Some(7), true, false));
    }
}

on! { [supervisor, namespace]
    async fn the_next_host_ends_a_daemon(t) {
        abandon(&t, "(setsid sleep 300 &); exec sleep 300", 2).await?;
        assert_eq!(recover(&t).await?, []);
        assert_eq!(t.workers(), []);
    }
}

on! { [namespace]
    async fn the_tree_ends_with_no_next_host(t) {
        abandon(&t, "trap '' TERM; (setsid sleep 300 &); exec sleep 300", 2).await?;
        eventually(|| t.workers().is_empty()).await;
    }
}

on! { [process_group]
    async fn a_group_whose_host_is_alive_is_left_alone(t) {
        let process = t.shell("exec sleep 300").log_dir(t.dir.join("log")).spawn(&t.scope).await?;
        assert_eq!(recover(&t).await?[0].pid, process.pid());
        assert_eq!(process.stop(NEVER).await?.signal(), Some(Signal::TERM.as_raw()));
    }
}

on! { [supervisor, watchdog, process_group]
    async fn numbers_from_another_boot_or_namespace_are_not_signalled(t) {
        let leader = abandon(&t, "exec sleep 300", 1).await?;
        let (saved, path) = (record(&t), t.dir.join("log/status"));
        let space = saved.split(' ').find(|word| word.starts_with("pid_space=")).unwrap();
        fs::write(&path, saved.replace(space, "pid_space=earlier-boot/1"))?;
        assert_eq!(recover(&t).await?, []);
        for unreachable in [&format!("{space}0"), ""] {
            fs::write(&path, saved.replace(space, unreachable))?;
            let [named] = &recover(&t).await?[..] else { panic!("one survivor") };
            assert!(named.pid == leader && named.name.contains("out of this host's reach"));
        }
        assert!(alive(leader));
        fs::write(&path, saved)?;
        assert_eq!(recover(&t).await?, []);
        assert!(!alive(leader));
    }

    #[ignore = "needs root, to choose the next pid in a namespace of its own"]
    async fn a_stranger_with_the_leaders_pid_or_session_is_not_signalled(t) {
        if !t.alone(OWN_PIDS).await { return Ok(()) }
        let leader = abandon(&t, "exec sleep 300", 1).await?;
        send(leader, Signal::KILL);
        reap(leader).await;
        fs::write(NEXT_PID_AFTER, (leader - 1).to_string())?;
        let mut stranger = tokio::process::Command::new("setsid");
        stranger.args(["sh", "-c", "sleep 300 & echo $! >child; read line"]).current_dir(&t.dir);
        let mut stranger = stranger.stdin(Stdio::piped()).spawn()?;
        assert_eq!(stranger.id(), Some(leader));
        let child = pids_in(&t.line_in("child").await)[0];
        assert_eq!(recover(&t).await?, []);
        assert!(alive(leader) && alive(child));

        // Now nothing tells its child from one that the job started unseen.
        stranger.wait().await?;
        let [named] = &recover(&t).await?[..] else { panic!("one survivor") };
        assert!(named.pid == child && named.name.contains("perhaps a stranger"));
        assert!(alive(child));
    }
}
