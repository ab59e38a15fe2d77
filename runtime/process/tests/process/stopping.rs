//! The three facts, and stops.

use std::{fs, time::Duration};

use scopetree_process::{Containment, Stdin};
use tokio::io::AsyncWriteExt;

use crate::support::*;

const TERM: i32 = 15;
const KILL: i32 = 9;

on! { [supervisor, namespace, watchdog, process_group]
    async fn an_exit_code_and_a_signal_are_told_apart(t) {
        let status = t.finish(t.shell("exit 143")).await?.status();
        assert_eq!((status.exit_code(), status.signal()), (Some(143), None));
        let process = t.finish(t.shell("kill -TERM $$")).await?;
        let status = process.status();
        assert_eq!((status.exit_code(), status.signal()), (None, Some(TERM)));
        assert!(status.is_finished() && !status.stopped && status.duration.is_some());
        assert_eq!(process.containment(), t.containment);
    }

    async fn a_stop_ends_the_children_too(t) {
        let process = t.start("sleep 300 & sleep 300 & wait").await?;
        let pids = until_sleeping(&process, 2).await;
        assert_eq!(pids.len(), 3, "the supervisor is no member");
        let status = process.stop(NEVER).await?;
        assert_gone(&pids);
        assert!(status.stopped && status.tree_empty && status.output_ended);
        assert_eq!(status.signal(), Some(TERM));
    }

    async fn a_handler_gets_its_grace_period_and_one_term(t) {
        let process = t.start("trap 'sleep 0.2 && echo tidy; exit 0' TERM; sleep 300 & wait").await?;
        until_sleeping(&process, 1).await;
        let status = process.stop(NEVER).await?;
        assert!(status.stopped);
        assert_eq!((status.exit_code(), &*text(&process)), (Some(0), "tidy\n"));
    }

    async fn a_child_that_ignores_term_is_killed(t) {
        let process = t.start("(trap '' TERM; exec sleep 300) & wait").await?;
        let pids = until_sleeping(&process, 1).await;
        process.stop(SHORT).await?;
        assert_gone(&pids);
    }

    async fn a_second_stop_shortens_the_grace_period(t) {
        let process = t.start("trap '' TERM; exec sleep 300").await?;
        until_sleeping(&process, 1).await;
        let (patient, hasty) = tokio::join!(process.stop(Duration::MAX), async {
            eventually(|| process.status().stopped).await;
            process.stop(Duration::ZERO).await
        });
        assert_eq!((patient?.signal(), hasty?.signal()), (Some(KILL), Some(KILL)));
    }

    async fn a_suspended_child_is_woken_to_run_its_handler(t) {
        let script = "(trap 'echo handled; exit' TERM; kill -STOP $BASHPID) & wait";
        let process = t.start(script).await?;
        eventually(|| t.workers().iter().any(|pid| stat(*pid).unwrap()[0] == "T")).await;
        let pids = t.workers();
        process.stop(NEVER).await?;
        assert!(text(&process).contains("handled"));
        assert_gone(&pids);
    }

    async fn a_server_left_in_the_background_is_captured_and_can_be_stopped(t) {
        let script = "exec 3<&0; echo a; (read -r <&3; echo b; exec sleep 300) & exit 0";
        let process = t.shell(script).stdin(Stdin::Pipe).spawn(&t.scope).await?;
        assert!(process.wait().await?.success());
        assert_eq!(text(&process), "a\n");
        let status = process.status();
        assert!(!status.output_ended && !status.tree_empty);
        process.take_stdin().unwrap().write_all(b"\n").await?;
        until_text(&process, "b\n").await;
        let pids = until_sleeping(&process, 1).await;
        let status = process.stop(NEVER).await?;
        assert!(status.stopped);
        assert_eq!(status.exit_code(), Some(0));
        assert_gone(&pids);
    }

    async fn a_daemon_does_not_delay_the_finish_and_ends_with_the_scope(t) {
        let scope = t.scope.child("session");
        let process = t.shell("sleep 300 >/dev/null 2>&1 &").spawn(&scope).await?;
        let status = process.wait_finished().await;
        assert!(status.is_finished() && !status.tree_empty);
        let pids = until_sleeping(&process, 1).await;
        scope.close().await?;
        assert_gone(&pids);
        assert!(!process.status().stopped, "it had finished by itself");
        assert_eq!(process.status().duration, status.duration);
    }

    async fn an_outsider_that_holds_the_pipe_does_not_delay_the_finish(t) {
        let process = t.shell("read -r; echo last").stdin(Stdin::Pipe).spawn(&t.scope).await?;
        let _held = fs::File::options().write(true).open(format!("/proc/{}/fd/1", process.pid()))?;
        drop(process.take_stdin());
        assert_eq!(process.wait_finished().await.exit_code(), Some(0));
        assert_eq!(text(&process), "last\n");
    }

    async fn closed_streams_are_not_an_exit(t) {
        let process = t.start("exec >&- 2>&-; exec sleep 300").await?;
        assert_eq!(process.output().wait_past(0).await?, 0);
        assert!(process.status().output_ended && process.status().exit.is_none());
    }

    async fn dropping_the_owner_kills_and_reaps(t) {
        let parent = t.scope.child("parent");
        let (started, pid) = tokio::sync::oneshot::channel();
        let command = t.shell("exec sleep 300");
        let owner = parent.timeout(NEVER, async |scope| {
            started.send(command.spawn(&scope).await?.pid()).unwrap();
            std::future::pending::<Result<()>>().await
        });
        let pid = tokio::select! { _ = owner => unreachable!(), pid = pid => pid? };
        parent.close().await?;
        assert_eq!(stat(pid), None, "not even a zombie");
    }

    async fn a_stop_that_races_the_exit_tells_one_story(t) {
        for round in 0..100 {
            let process = t.start("exit 1").await?;
            tokio::time::sleep(Duration::from_micros(round * 30)).await;
            let status = process.stop(NEVER).await?;
            assert_eq!(status, process.stop(NEVER).await?);
            assert!(status.exit_code() == Some(1) || status.stopped, "{status:?}");
        }
    }

    async fn a_stop_during_continuous_forking_leaves_nothing(t) {
        let is_tight = matches!(t.containment, Containment::Supervisor | Containment::Namespace);
        let escape = if is_tight { "setsid" } else { "" };
        let script = format!("trap '' TERM; while :; do ({escape} sleep 300 &); done");
        let process = t.start(&script).await?;
        until_sleeping(&process, 10).await;
        process.stop(SHORT).await?;
        assert_eq!(t.workers(), []);
    }

    async fn a_process_outlives_the_thread_that_started_it(t) {
        let (command, scope) = (t.shell("read -r; echo ok").stdin(Stdin::Pipe), t.scope.clone());
        let (runtime, (sender, started)) = (tokio::runtime::Handle::current(), tokio::sync::oneshot::channel());
        let thread = std::thread::spawn(move || sender.send(runtime.block_on(command.spawn(&scope))));
        let process = started.await??;
        thread.join().unwrap().unwrap();
        drop(process.take_stdin());
        assert!(process.wait().await?.success());
        assert_eq!(text(&process), "ok\n");
    }

    async fn an_exited_leader_is_no_obstacle_with_an_empty_path(t) {
        if !t.alone(&["PATH="]).await { return Ok(()) }
        // Nothing else is left.
        let process = t.start("exit 0").await?;
        process.wait().await?;
        assert_eq!(process.stop(NEVER).await?.exit_code(), Some(0));
        // A descendant is left.
        let process = t.start("/bin/sleep 300 &").await?;
        process.wait().await?;
        let pids = until_sleeping(&process, 1).await;
        process.stop(NEVER).await?;
        assert_gone(&pids);
        // The leader is alive.
        let process = t.start("/bin/sleep 300; :").await?;
        let pids = until_sleeping(&process, 1).await;
        assert_eq!(process.stop(NEVER).await?.signal(), Some(TERM));
        assert_gone(&pids);
    }

    #[ignore = "needs root, to choose the next pid in a namespace of its own"]
    async fn a_bystander_that_got_the_pid_is_not_signalled(t) {
        if !t.alone(&["unshare", "--pid", "--fork", "--mount-proc"]).await { return Ok(()) }
        let process = t.finish(t.shell("true")).await?;
        fs::write("/proc/sys/kernel/ns_last_pid", (process.pid() - 1).to_string())?;
        let mut bystander = tokio::process::Command::new("cat");
        let mut bystander = bystander.stdin(std::process::Stdio::piped()).process_group(0).spawn()?;
        assert_eq!(bystander.id(), Some(process.pid()));
        assert!(!process.stop(Duration::ZERO).await?.stopped);
        assert!(process.members().is_empty());
        assert!(bystander.wait().await?.success());
    }
}

on! { [supervisor, watchdog, process_group]
    #[ignore = "needs root, to start a process that the host may not signal"]
    async fn a_descendant_that_cannot_be_stopped_is_named(t) {
        if !t.alone(&["setpriv", "--bounding-set=-kill", "env", "PATH="]).await { return Ok(()) }
        for leader in ["exit 0", "wait"] {
            let script = format!("/usr/bin/setpriv --reuid=65534 /bin/cat <&0 & {leader}");
            let process = t.shell(&script).stdin(Stdin::Pipe).spawn(&t.scope).await?;
            eventually(|| process.members().iter().any(|member| member.name == "cat")).await;
            let error = process.stop(SHORT).await.unwrap_err();
            let [survivor] = &error.survivors[..] else { panic!("{error}") };
            assert!(alive(survivor.pid));
            assert_eq!(error.to_string(), format!("could not stop cat (pid {})", survivor.pid));
            assert!(process.status().exit.is_some() && !process.status().tree_empty);
            drop(process.take_stdin());
            assert!(process.wait_empty().await.tree_empty);
        }
    }
}

on! { [supervisor, namespace, watchdog]
    async fn a_child_in_another_session_or_group_gets_term(t) {
        let script = "setsid bash -c \"trap 'echo handled; exit' TERM; sleep 300 & wait\" &
                      set -m; sleep 300 & (sleep 300 &); wait";
        let process = t.start(script).await?;
        let pids = until_sleeping(&process, 3).await;
        process.stop(NEVER).await?;
        assert_gone(&pids);
        assert!(text(&process).contains("handled"));
    }

    async fn a_daemon_that_was_seen_is_followed_after_its_parent_has_gone(t) {
        let command = t.shell("setsid sleep 300 >&- 2>&- & read -r").log_dir(t.dir.join("log"));
        let process = command.stdin(Stdin::Pipe).spawn(&t.scope).await?;
        eventually(|| fs::read_to_string(t.dir.join("log/status")).unwrap().contains(":sleep")).await;
        drop(process.take_stdin());
        assert!(!process.wait_finished().await.tree_empty);
        let pids = until_sleeping(&process, 1).await;
        process.stop(NEVER).await?;
        assert_gone(&pids);
    }

    async fn a_killed_supervisor_is_reported_and_its_tree_ended(t) {
        let process = t.start("sleep 300 & setsid sleep 300 & (sleep 300 &); echo kept; wait").await?;
        let pids = until_sleeping(&process, 3).await;
        eventually(|| !text(&process).is_empty()).await;
        send(supervisor_of(process.pid(), t.containment), rustix::process::Signal::KILL);
        assert!(process.wait().await.is_err());
        let status = process.status();
        assert!(status.supervisor_lost && !status.tree_empty && status.exit.is_none());
        assert_gone(&pids);
        assert_eq!(text(&process), "kept\n");
        assert!(process.stop(NEVER).await.is_err(), "an empty tree cannot be confirmed");
    }
}

on! { [process_group]
    async fn what_leaves_the_group_is_not_stopped(t) {
        let script = format!("setsid sh -c '{GATE}' & (setsid sh -c '{GATE}' &); set -m; sh -c '{GATE}' & wait");
        let process = t.start(&script).await?;
        let is_sh = |pid: &u32| fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"sh\n");
        let leads_a_group = |pid: &u32| stat(*pid).is_some_and(|stat| stat[2] == pid.to_string());
        let escaped = || t.workers().into_iter().filter(is_sh).filter(leads_a_group).count();
        eventually(|| escaped() == 3).await;
        assert!(process.stop(NEVER).await?.tree_empty);
        assert_eq!(escaped(), 3);
        fs::write(t.dir.join("go"), "")?;
        eventually(|| escaped() == 0).await;
    }
}

on! { [namespace]
    async fn a_job_sees_only_itself_and_cannot_kill_what_holds_it(t) {
        let script = "kill -KILL $PPID; kill -STOP $PPID; echo /proc/[0-9]*; id -u";
        let user = rustix::process::geteuid().as_raw();
        assert_eq!(t.text_of(script).await?, format!("/proc/1 /proc/2\n{user}\n"));
    }
}

on! { [supervisor, namespace]
    async fn nothing_escapes_by_session_group_or_double_fork(t) {
        let script = "sleep 300 & setsid sleep 300 & (sleep 300 &); (setsid sleep 300 &)
                      set -m; sleep 300 & wait";
        let process = t.start(script).await?;
        let pids = until_sleeping(&process, 5).await;
        process.stop(NEVER).await?;
        assert_gone(&pids);
    }
}

on! { [supervisor, watchdog]
    async fn a_job_that_kills_its_supervisor_is_ended(t) {
        let command = t.shell("(sleep 300 &); read -r; kill -KILL $PPID").stdin(Stdin::Pipe);
        let process = command.spawn(&t.scope).await?;
        let pids = until_sleeping(&process, 1).await;
        drop(process.take_stdin());
        assert!(process.wait_empty().await.supervisor_lost);
        assert_gone(&pids);
    }

    #[ignore = "needs root, to choose pids in namespaces of its own"]
    async fn the_proc_of_another_pid_namespace_names_no_member(t) {
        const NEXT_AFTER: &str = "/proc/sys/kernel/ns_last_pid";
        let nested = ["unshare", "--pid", "--fork", "--mount-proc", "unshare", "--pid", "--fork"];
        if !t.alone(&nested).await { return Ok(()) }
        fs::write(NEXT_AFTER, "499")?;
        let bystander = t.start("sleep 300 & read -r outer _ </proc/self/stat; echo $outer; wait").await?;
        let outer = pids_in(&until_text(&bystander, "\n").await)[0];
        // This supervisor gets the number under which `/proc` shows the bystander.
        fs::write(NEXT_AFTER, (outer - 1).to_string())?;
        let process = t.start("echo $PPID; exec sleep 300").await?;
        assert_eq!(pids_in(&until_text(&process, "\n").await), [outer]);
        assert!(process.members().is_empty());
        assert!(process.stop(NEVER).await?.tree_empty);
    }

    async fn a_suspended_supervisor_is_woken_for_a_stop(t) {
        let script = "read -r; kill -STOP $PPID; exec sleep 300";
        let process = t.shell(script).stdin(Stdin::Pipe).spawn(&t.scope).await?;
        drop(process.take_stdin());
        let pids = until_sleeping(&process, 1).await;
        process.stop(NEVER).await?;
        assert_gone(&pids);
    }

    async fn signals_that_a_job_sends_around_spare_the_supervisor(t) {
        let process = t.finish(t.shell("kill -HUP $PPID; kill -USR1 $PPID; kill -KILL 0")).await?;
        assert_eq!(process.status().signal(), Some(KILL));
    }
}
