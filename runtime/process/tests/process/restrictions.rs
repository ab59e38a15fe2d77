//! Systems that hide processes, or lack a system call.

#![allow(unsafe_code, reason = "a filter on this test's own calls stands in for an older kernel")]

use std::{fs, os::unix::fs::PermissionsExt};

use scopetree_process::{Command, Containment, SpawnError};

use crate::support::*;

const HANDLES_TERM: &str = "trap 'echo handled; exit' TERM; sleep 300 & wait";

/// Makes a system call fail for this thread and all that it starts.
fn without(call: libc::c_long, error: i32) {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, call as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | error as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    let (on, unused): (libc::c_ulong, libc::c_ulong) = (1, 0);
    // SAFETY: integers only.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_NO_NEW_PRIVS, on, unused, unused, unused) }, 0);
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the filter points at its steps, which the kernel copies.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const filter) }, 0);
}

async fn refusal(t: &Fixture) -> String {
    match t.shell("touch ran-anyway").spawn(&t.scope).await {
        Err(SpawnError::Unsupported(message)) if !t.dir.join("ran-anyway").exists() => message,
        other => panic!("{other:?}"),
    }
}

on! { [supervisor, namespace, watchdog]
    async fn without_pidfds_a_child_in_another_session_gets_term_first(t) {
        if !t.alone(&[]).await { return Ok(()) }
        for call in [libc::SYS_pidfd_send_signal, libc::SYS_pidfd_open, libc::SYS_close_range] {
            without(call, libc::ENOSYS);
            let process = t.start(&format!("setsid bash -c \"{HANDLES_TERM}\" & wait")).await?;
            let pids = until_sleeping(&process, 1).await;
            process.stop(NEVER).await?;
            assert_gone(&pids);
            assert!(text(&process).contains("handled"));
        }
    }
}

on! { [supervisor]
    async fn without_subreapers_the_watchdog_is_used_unless_the_supervisor_was_named(t) {
        if !t.alone(&[]).await { return Ok(()) }
        without(libc::SYS_prctl, libc::EINVAL);
        let process = t.finish(Command::shell("exit 7")).await?;
        assert_eq!((process.containment(), process.status().exit_code()), (Containment::Watchdog, Some(7)));
        assert!(refusal(&t).await.starts_with("the supervisor containment is not available here"));
    }

    async fn a_job_object_is_refused(t) {
        let error = t.shell("true").containment(Containment::JobObject).spawn(&t.scope).await;
        assert!(error.unwrap_err().to_string().contains("needs Windows"));
    }
}

on! { [namespace]
    async fn a_namespace_that_is_refused_at_any_step_is_never_weakened(t) {
        if !t.alone(&[]).await { return Ok(()) }
        for call in [libc::SYS_mount, libc::SYS_unshare] {
            without(call, libc::EPERM);
            let expected = "the namespace containment is not available here: Operation not permitted";
            assert!(refusal(&t).await.starts_with(expected));
        }
    }
}

on! { [supervisor]
    #[ignore = "needs root, to mount a /proc that hides processes"]
    async fn a_daemon_that_proc_hides_is_stopped(t) {
        if std::env::var_os("HIDING").is_none() {
            if !t.alone(OWN_PIDS).await { return Ok(()) }
            let mount = Command::new("mount").args(["-o", "remount,hidepid=2", "/proc"]);
            assert!(t.finish(mount).await?.wait().await?.success());
            // Like `ssh-agent`, a program that its user may not read hides from that user too.
            fs::copy("/bin/sleep", t.dir.join("agent"))?;
            fs::set_permissions(t.dir.join("agent"), fs::Permissions::from_mode(0o711))?;
            fs::set_permissions(&t.dir, fs::Permissions::from_mode(0o755))?;
            // The other user may not be able to reach the build directory.
            fs::copy(std::env::current_exe()?, t.dir.join("test"))?;
            let nobody = ["HIDING=1", "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"];
            assert!(t.host_from(&t.dir.join("test"), &nobody).status().await?.success());
            return Ok(());
        }
        for script in ["(setsid ./agent 300 &)", "trap : TERM; setsid ./agent 300 & wait; wait"] {
            let process = t.start(script).await?;
            let hidden = || process.members().into_iter().find(|member| member.name == "hidden");
            eventually(|| hidden().is_some()).await;
            let pid = rustix::process::Pid::from_raw(hidden().unwrap().pid.cast_signed());
            assert!(process.stop(NEVER).await?.tree_empty);
            assert!(rustix::process::getpgid(pid).is_err());
        }
    }
}
