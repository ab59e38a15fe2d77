//! A host that dies, and a host that comes later.

use std::{fs, io::ErrorKind};

use scopetree_process::{Command, Containment, ExitUnknown, Output, Process, SpawnError};

use crate::support::*;

fn detached(t: &Fixture, script: &str) -> Command {
    t.shell(script).detached(true).log_dir(t.dir.join("log"))
}

/// In the second host, runs `command` for ever. In the first, kills that host once the command
/// has written a line to `ready`, and returns the line.
async fn in_a_killed_host(t: &Fixture, command: Command) -> Result<String> {
    if t.is_second_host() {
        let _process = command.spawn(&t.scope).await?;
        std::future::pending::<()>().await;
    }
    let mut host = t.second_host(&[]).env("TMPDIR", &t.dir).spawn()?;
    let line = t.line_in("ready").await;
    host.kill().await?;
    Ok(line)
}

on! { [supervisor, namespace, watchdog]
    async fn a_killed_host_leaves_no_process_and_no_temporary_log(t) {
        let script = "trap '' TERM; sleep 300 & setsid sleep 300 & (sleep 300 &); echo >ready; wait";
        in_a_killed_host(&t, t.shell(script)).await?;
        eventually(|| t.workers().is_empty() && fs::read_dir(&t.dir).unwrap().count() == 1).await;
    }

    async fn a_detached_process_outlives_a_killed_host_and_is_found_again(t) {
        let script = format!("echo before; echo >ready; {GATE}; echo after; exit 7");
        in_a_killed_host(&t, detached(&t, &script)).await?;
        let process = Process::attach(&t.scope, t.dir.join("log")).await?;
        until_text(&process, "before").await;
        assert!(process.status().exit.is_none() && !process.members().is_empty());
        fs::write(t.dir.join("go"), "")?;
        assert_eq!(process.wait().await?.code(), Some(7));
        assert_eq!(text(&process), "before\nafter\n");
    }

    async fn a_detached_process_that_ended_unseen_keeps_its_exit(t) {
        let scope = t.scope.child("first");
        let first = detached(&t, &format!("{GATE}; exit 7")).spawn(&scope).await?;
        let supervisor = supervisor_of(first.pid(), t.containment);
        scope.close().await?;
        assert!(matches!(first.wait().await, Err(ExitUnknown::Released)));
        fs::write(t.dir.join("go"), "")?;
        eventually(|| !alive(supervisor)).await;
        let status = Process::attach(&t.scope, t.dir.join("log")).await?.status();
        assert!(status.tree_empty && !status.stopped && status.duration.is_some());
        assert_eq!(status.exit_code(), Some(7));
    }

    async fn another_process_can_stop_a_tree_and_its_owner_hears_of_it(t) {
        // Longer than a socket's path may be.
        let dir = t.dir.join("long".repeat(40));
        if t.is_second_host() {
            assert!(Process::attach(&t.scope, dir).await?.stop(NEVER).await?.stopped);
            return Ok(());
        }
        let process = t.shell("setsid sleep 300 & wait").log_dir(dir).spawn(&t.scope).await?;
        let pids = until_sleeping(&process, 1).await;
        assert!(t.second_host(&[]).status().await?.success());
        assert_gone(&pids);
        assert!(process.wait_empty().await.stopped);
    }
}

on! { [supervisor]
    async fn a_detached_process_whose_supervisor_died_unseen_is_lost(t) {
        let scope = t.scope.child("first");
        let script = format!("echo $PPID; {GATE}; kill -KILL $PPID");
        let first = detached(&t, &script).spawn(&scope).await?;
        let supervisor = pids_in(&until_text(&first, "\n").await)[0];
        scope.close().await?;
        fs::write(t.dir.join("go"), "")?;
        eventually(|| !alive(supervisor)).await;
        let process = Process::attach(&t.scope, t.dir.join("log")).await?;
        assert!(matches!(process.wait().await, Err(ExitUnknown::SupervisorLost)));
        assert_eq!(text(&process), format!("{supervisor}\n"));
    }

    #[ignore = "needs root, to choose pids in namespaces of its own"]
    async fn a_supervisor_lost_in_another_pid_namespace_costs_no_bystander(t) {
        const NEXT_AFTER: &str = "/proc/sys/kernel/ns_last_pid";
        if std::env::var_os("CONTAINED").is_some() {
            fs::write(NEXT_AFTER, "498")?;
            let script = format!("{GATE}; kill -KILL $PPID; exec sleep 300");
            let process = t.shell(&script).log_dir(t.dir.join("log")).spawn(&t.scope).await?;
            fs::write(t.dir.join("ready"), format!("{}\n", process.pid()))?;
            std::future::pending::<()>().await;
        }
        if !t.alone(&["unshare", "--pid", "--fork", "--mount-proc"]).await { return Ok(()) }
        let contained = ["CONTAINED=1", "unshare", "--pid", "--kill-child", "--mount-proc"];
        fs::write(NEXT_AFTER, "499")?;
        let mut bystander = tokio::process::Command::new("setsid");
        let mut bystander = bystander.arg("cat").stdin(std::process::Stdio::piped()).spawn()?;
        assert_eq!(bystander.id(), Some(500));
        eventually(|| stat(500).unwrap()[3] == "500").await;
        let _container = t.second_host(&contained).spawn()?;
        assert_eq!(t.line_in("ready").await, "500\n");
        let process = Process::attach(&t.scope, t.dir.join("log")).await?;
        fs::write(t.dir.join("go"), "")?;
        assert!(matches!(process.wait().await, Err(ExitUnknown::SupervisorLost)));
        assert!(bystander.wait().await?.success());
    }

    async fn a_close_during_a_detached_spawn_hides_no_process(t) {
        let (scope, command) = (t.scope.child("first"), detached(&t, "exit 7"));
        let (spawned, closed) = tokio::join!(biased; command.spawn(&scope), scope.close());
        closed?;
        assert_ne!(spawned?.pid(), 0);
        assert_eq!(Process::attach(&t.scope, t.dir.join("log")).await?.wait().await?.code(), Some(7));
    }

    async fn detaching_needs_a_directory_and_the_supervisor(t) {
        let error = t.shell("true").detached(true).spawn(&t.scope).await.unwrap_err();
        assert!(matches!(error, SpawnError::Invalid(_)), "{error}");
        let in_a_group = detached(&t, "true").containment(Containment::ProcessGroup);
        let error = in_a_group.spawn(&t.scope).await.unwrap_err();
        assert!(matches!(error, SpawnError::Unsupported(_)), "{error}");
        let error = Process::attach(&t.scope, &t.dir).await.unwrap_err();
        assert_eq!(error.error.kind(), ErrorKind::NotFound);
    }

    async fn an_installed_supervisor_can_be_named(t) {
        let path = t.dir.join("supervisor");
        if !t.alone(&[&format!("SCOPETREE_SUPERVISOR={}", path.display())]).await { return Ok(()) }
        let error = t.start("true").await.unwrap_err().to_string();
        assert!(error.contains("SCOPETREE_SUPERVISOR"), "{error}");
        fs::write(&path, scopetree_process::supervisor_image())?;
        fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
        assert_eq!(t.text_of("readlink /proc/$PPID/exe").await?.trim(), path.to_str().unwrap());
    }

    #[ignore = "needs root, to forbid running from memory in a namespace of its own"]
    async fn the_supervisor_runs_from_a_file_where_memory_is_refused(t) {
        if !t.alone(&["unshare", "--pid", "--fork", "--mount-proc"]).await { return Ok(()) }
        fs::write("/proc/sys/vm/memfd_noexec", "2")?;
        let program = t.text_of("readlink /proc/$PPID/exe").await?;
        assert!(program.contains("(deleted)") && !program.contains("memfd"), "{program}");
    }
}

on! { [supervisor, namespace, watchdog, process_group]
    async fn another_process_can_follow_a_log_to_its_end(t) {
        let dir = t.dir.join("log");
        if t.is_second_host() {
            let (output, mut written) = (Output::open(dir), 0);
            assert!(!output.has_ended());
            fs::write(t.dir.join("go"), "")?;
            loop {
                match output.wait_past(written).await? {
                    same if same == written => break,
                    more => written = more,
                }
            }
            assert_eq!(output.read(0, 100)?.data, "one\ntwo\n");
            return Ok(());
        }
        t.shell(&format!("echo one; {GATE}; echo two")).log_dir(dir).spawn(&t.scope).await?;
        assert!(t.second_host(&[]).status().await?.success());
    }

    async fn dropping_the_runtime_ends_the_tree(t) {
        let command = t.shell("sleep 300 & wait");
        let thread = std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            let (sender, pids) = tokio::sync::oneshot::channel();
            let owner = scopetree::scoped("owner", async |scope| {
                sender.send(until_sleeping(&command.spawn(&scope).await?, 1).await).unwrap();
                std::future::pending::<Result<()>>().await
            });
            runtime.block_on(async {
                tokio::select! { _ = owner => unreachable!(), pids = pids => pids.unwrap() }
            })
        });
        let pids = thread.join().unwrap();
        assert_eq!(pids.len(), 2);
        eventually(|| !pids.iter().any(|pid| alive(*pid))).await;
    }
}
