//! Scripts, arguments, environments, stdin and terminals.

use std::{fs, process::Stdio};

use scopetree_process::{Command, Stdin};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

on! { [supervisor, namespace, watchdog, process_group]
    async fn scripts_behave_as_in_bash(t) {
        for (script, expected) in [
            ("sleep 0.01 & cat", ""),
            ("echo out; echo err >&2; echo out", "out\nerr\nout\n"),
            ("{ echo err >&2; } 2>&1 | tr a-z A-Z", "ERR\n"),
            ("echo hidden &>file; echo 'a & b' \"c &\" \\&; cat file", "a & b c & &\nhidden\n"),
            ("cat <<'EOF'\n$HOME & `x`\nEOF", "$HOME & `x`\n"),
            ("[[ $# == 0 ]] && echo $0", "bash\n"),
            ("yes | head -1; echo ${PIPESTATUS[0]}", "y\n141\n"),
            ("-x", "bash: line 1: -x: command not found\n"),
            ("", ""),
        ] {
            assert_eq!(t.text_of(script).await?, expected, "{script}");
        }
    }

    async fn a_script_of_a_megabyte_runs_with_its_arguments(t) {
        let script = format!("a='{}'; cat; echo ${{#a}} \"$1\"", "x".repeat(1 << 20));
        assert_eq!(text(&t.finish(t.shell(&script).arg("a b")).await?), "1048576 a b\n");
    }

    async fn a_program_gets_exactly_its_arguments_and_environment(t) {
        let env = Command::new("env").containment(t.containment);
        let env = env.env_clear().env("A", "1 $B\n2").env("B", "x").env_remove("B").arg("C=;");
        assert_eq!(text(&t.finish(env).await?), "A=1 $B\n2\nC=;\n");
        assert_eq!(t.text_of("pwd -P").await?.trim(), t.dir.canonicalize()?.to_str().unwrap());
    }

    async fn the_hosts_stdin_is_never_read(t) {
        if t.is_second_host() {
            assert_eq!(t.text_of("cat; sleep 0.01 & cat").await?, "");
            assert_eq!(std::io::stdin().lines().next().unwrap()?, "for the host");
            return Ok(());
        }
        let mut host = t.second_host(&[]).stdin(Stdio::piped()).spawn()?;
        let mut stdin = host.stdin.take().unwrap();
        stdin.write_all(b"for the host\n").await?;
        assert!(host.wait().await?.success());
    }

    async fn the_hosts_terminal_is_out_of_reach(t) {
        if t.is_second_host() {
            let own = || stat(std::process::id()).unwrap();
            assert_ne!(own()[4], "0", "this host has a terminal");
            let said = t.text_of("bash --norc -ic true; read x </dev/tty || echo refused").await?;
            assert!(said.ends_with("refused\n"), "{said}");
            assert_eq!(own()[2], own()[5], "and is still in its foreground");
            return Ok(());
        }
        let host = t.second_host(&[]);
        let host = host.as_std();
        let on_a_terminal = Command::new(host.get_program()).args(host.get_args()).stdin(Stdin::Pty);
        let envs = host.get_envs().map(|(name, value)| (name, value.unwrap()));
        let process = t.finish(on_a_terminal.envs(envs)).await?;
        assert!(text(&process).contains("1 passed"), "{}", text(&process));
    }

    async fn a_prompt_on_a_terminal_can_be_answered(t) {
        let script = "[ -t 0 -a -t 1 ] && read -rp 'Proceed? ' a </dev/tty; echo \"got $a\"; stty size; cat >rest";
        let process = t.shell(script).stdin(Stdin::Pty).spawn(&t.scope).await?;
        let mut stdin = process.take_stdin().unwrap();
        until_text(&process, "Proceed? ").await;
        stdin.write_all(b"y\n").await?;
        assert_eq!(until_text(&process, "120\n").await, "Proceed? y\ngot y\n40 120\n");
        stdin.write_all(b"no newline").await?;
        stdin.shutdown().await?;
        assert_eq!(process.wait_finished().await.exit_code(), Some(0));
        assert_eq!(fs::read_to_string(t.dir.join("rest"))?, "no newline");
    }

    async fn lines_of_any_length_reach_a_terminal_whole(t) {
        let mut random = fastrand::Rng::with_seed(1);
        let lengths = [6001, 3999, 4000, 4001, 0, 4095, 4096, 8000, 100_000];
        let lines = lengths.map(|n| (0..n).map(|_| random.choice(['a', 'b', 'é', '\t']).unwrap()).collect());
        let sent = lines.map(|line: String| line + "\n").concat() + &"x".repeat(4000);
        for mode in ["icanon", "-icanon"] {
            let script = format!("stty {mode} -echo; echo ready; head -c {} >got", sent.len());
            let process = t.shell(&script).stdin(Stdin::Pty).spawn(&t.scope).await?;
            until_text(&process, "ready").await;
            let (mut stdin, mut rest) = (process.take_stdin().unwrap(), sent.as_bytes());
            while let Some(part) = rest.split_off(..random.usize(1..9000).min(rest.len())).filter(|p| !p.is_empty()) {
                stdin.write_all(part).await?;
            }
            if mode == "icanon" {
                stdin.shutdown().await?;
            }
            process.wait_finished().await;
            assert!(fs::read_to_string(t.dir.join("got"))? == sent, "{mode}");
        }
    }

    async fn control_c_on_a_terminal_interrupts(t) {
        let process = t.shell("exec sleep 300").stdin(Stdin::Pty).spawn(&t.scope).await?;
        until_sleeping(&process, 1).await;
        process.take_stdin().unwrap().write_all(b"\x03").await?;
        assert_eq!(process.wait_finished().await.signal(), Some(2));
    }

    async fn a_protocol_child_has_raw_pipes_and_a_captured_stderr(t) {
        let command = t.shell("echo note >&2; exec cat").stdin(Stdin::Pipe).pipe_stdout();
        let process = command.spawn(&t.scope).await?;
        let (mut stdin, mut stdout) = (process.take_stdin().unwrap(), process.take_stdout().unwrap());
        let (sent, mut received) = ((0..=255).cycle().take(1 << 20).collect::<Vec<u8>>(), Vec::new());
        let writing = async { stdin.write_all(&sent).await.and(stdin.shutdown().await) };
        tokio::try_join!(writing, stdout.read_to_end(&mut received))?;
        assert!(sent == received);
        assert!(process.wait().await?.success());
        assert_eq!(text(&process), "note\n");
    }

    async fn writing_to_an_ended_process_is_an_error(t) {
        let process = t.finish(t.shell("true").stdin(Stdin::Pipe)).await?;
        // More than a pipe holds, since another test's child may have the other end for a moment.
        let error = process.take_stdin().unwrap().write_all(&[0; 1 << 17]).await.unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::BrokenPipe);
    }
}
