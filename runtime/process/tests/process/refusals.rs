//! Bad input and shortages get a clear error, and harm nothing else.

use std::fs::{self, File};

use scopetree_process::{Command, SpawnError, Stdin};
use tokio::io::AsyncWriteExt;

use crate::support::*;

on! { [supervisor, namespace, watchdog, process_group]
    async fn bad_commands_are_refused_by_name(t) {
        fs::write(t.dir.join("plain"), "")?;
        t.finish(t.shell("true").log_dir(t.dir.join("used"))).await?;
        let program = |name| Command::new(name).containment(t.containment).current_dir(&t.dir);
        for (command, expected) in [
            (t.shell("true").current_dir("/no/such"), "cannot work in /no/such: No such file"),
            (t.shell("true").current_dir(t.dir.join("plain")), "plain: not a directory"),
            (t.shell("echo \0"), "the script has a NUL byte at offset 5"),
            (t.shell("true").env("A", "\0"), "variable \"A\" has a NUL byte"),
            (t.shell("true").env("A=B", ""), "\"A=B\" cannot name an environment variable"),
            (t.shell("true").arg("x".repeat(1 << 22)), "Argument list too long"),
            (t.shell("true").stdin(Stdin::Pty).pipe_stdout(), "stdout cannot be piped"),
            (t.shell("true").log_dir(t.dir.join("used")), "used: File exists"),
            (t.shell("true").log_dir(t.dir.join("plain/log")), "cannot create a log in"),
            (program("no-such-program"), "cannot start no-such-program: not found in PATH"),
            (program("./missing"), "cannot start ./missing: No such file"),
            (program("./plain"), "cannot start ./plain: Permission denied"),
        ] {
            let error = command.spawn(&t.scope).await.unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }

    async fn a_closed_scope_starts_nothing(t) {
        let scope = t.scope.child("closed");
        scope.close().await?;
        let error = t.shell("true").log_dir(t.dir.join("log")).spawn(&scope).await.unwrap_err();
        assert!(matches!(error, SpawnError::Closed));
        assert!(!t.dir.join("log").exists());
    }

    async fn with_no_free_descriptors_other_jobs_go_on(t) {
        if !t.alone(&["prlimit", "--nofile=64"]).await { return Ok(()) }
        let other = t.shell("read -r; echo fine").stdin(Stdin::Pipe).spawn(&t.scope).await?;
        let mut hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        // Each step of a start fails in its turn.
        let process = loop {
            match t.shell("echo started").stdin(Stdin::Pipe).spawn(&t.scope).await {
                Ok(process) => break process,
                Err(error) => assert!(error.to_string().contains("Too many open files"), "{error}"),
            }
            hoard.pop();
        };
        drop(hoard);
        drop(other.take_stdin());
        assert_eq!(until_text(&other, "\n").await, "fine\n");
        assert_eq!(until_text(&process, "\n").await, "started\n");
    }

    async fn with_no_free_descriptors_a_live_tree_does_not_pass_for_empty(t) {
        if !t.alone(&["prlimit", "--nofile=64"]).await { return Ok(()) }
        let process = t.shell("sleep 300 & read -r").stdin(Stdin::Pipe).spawn(&t.scope).await?;
        let (pids, mut stdin) = (until_sleeping(&process, 1).await, process.take_stdin().unwrap());
        let hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        stdin.write_all(b"\n").await?;
        process.wait().await?;
        assert!(!process.status().tree_empty);
        drop(hoard);
        process.stop(NEVER).await?;
        assert_gone(&pids);
    }
}
