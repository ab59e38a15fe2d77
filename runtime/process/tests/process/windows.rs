//! Job Objects. The children are this test program, in the role that `ROLE` names.

use std::{
    env, fs,
    io::{self, Write},
    net::{TcpListener, TcpStream},
    os::windows::process::CommandExt,
    path::Path,
    process::{self, Stdio},
    time::Duration,
};

use anyhow::Result;
use scopetree::Scope;
use scopetree_process::{Command, Containment, Process, SpawnError, Stdin};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use windows_sys::Win32::System::Threading::{CREATE_NEW_PROCESS_GROUP, DETACHED_PROCESS};

const AS_CHILD: [&str; 5] = ["--exact", "windows::child", "--ignored", "--nocapture", "--"];
/// What the test harness prints comes before this.
const START: &str = "<start>";
const PATIENCE: Duration = Duration::from_secs(120);
const NEVER: Duration = Duration::from_secs(3600);

#[test]
#[ignore = "not a test: the other tests start it"]
fn child() -> Result<()> {
    let Ok(role) = env::var("ROLE") else { return Ok(()) };
    let mut sleeper = process::Command::new(env::current_exe()?);
    sleeper.args(AS_CHILD).env("ROLE", "sleeper");
    print!("{START}");
    io::stdout().flush()?;
    match &*role {
        "arguments" => {
            let args: Vec<_> = env::args().skip(1 + AS_CHILD.len()).collect();
            print!("{args:?} {:?} {:?}", env::var("VALUE")?, env::current_dir()?.file_name());
        }
        "flood" => {
            io::copy(&mut io::Read::take(io::repeat(b'x'), 20_000_000), &mut io::stdout())?;
            eprint!("LAST");
        }
        "cat" => {
            eprint!("note");
            io::copy(&mut io::stdin(), &mut io::stdout())?;
        }
        "parent" => drop(sleeper.status()?),
        "server" => drop(sleeper.spawn()?),
        "daemon" => {
            drop(sleeper.creation_flags(DETACHED_PROCESS | CREATE_NEW_PROCESS_GROUP).spawn()?)
        }
        // The test sees it alive for as long as this connection lasts.
        "sleeper" => {
            let _connection = TcpStream::connect(env::var("WITNESS")?)?;
            std::thread::sleep(PATIENCE * 2);
        }
        "host" => run(async |scope, _| {
            let command = role_of("parent").log_dir(env::var("LOG")?);
            command.spawn(scope).await?.wait().await?;
            Ok(())
        }),
        "shell" => print!("{}", Command::shell_name()),
        _ => unreachable!(),
    }
    io::stdout().flush()?;
    process::exit(7)
}

fn run(body: impl AsyncFnOnce(&Scope, &Path) -> Result<()>) {
    let dir = tempfile::tempdir().unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let test = async |scope| tokio::time::timeout(PATIENCE, body(&scope, dir.path())).await?;
    runtime.block_on(scopetree::scoped("test", test)).unwrap();
}

fn role_of(role: &str) -> Command {
    Command::new(env::current_exe().unwrap()).args(AS_CHILD).env("ROLE", role)
}

async fn text_of(command: Command, scope: &Scope) -> Result<String> {
    let process = command.spawn(scope).await?;
    process.wait().await?;
    let text = process.output().read(0, 1 << 20)?.data;
    Ok(text.rsplit(START).next().unwrap().to_owned())
}

/// Tells whether a grandchild is alive, without asking the code under test.
struct Witness(tokio::net::TcpListener);

impl Witness {
    fn new() -> Result<(Self, String)> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?.to_string();
        Ok((Self(tokio::net::TcpListener::from_std(listener)?), address))
    }

    /// Waits for its start, and returns a wait for its end.
    async fn started(&self) -> Result<impl Future<Output = ()> + use<>> {
        let (mut connection, _) = self.0.accept().await?;
        Ok(async move { drop(connection.read(&mut [0]).await) })
    }
}

#[test]
fn a_stop_ends_a_grandchild() {
    run(async |scope, _| {
        let (witness, address) = Witness::new()?;
        let process = role_of("parent").env("WITNESS", address).spawn(scope).await?;
        let gone = witness.started().await?;
        assert_eq!((process.members().len(), process.containment()), (2, Containment::JobObject));
        let status = process.stop(NEVER).await?;
        assert!(status.stopped && status.tree_empty && status.output_ended);
        gone.await;
        Ok(())
    });
}

#[test]
fn a_timeout_ends_a_grandchild() {
    run(async |scope, _| {
        let (witness, address) = Witness::new()?;
        let mut gone = None;
        let timed = scope.timeout(PATIENCE / 2, async |scope| {
            role_of("parent").env("WITNESS", address).spawn(&scope).await?;
            gone = Some(witness.started().await?);
            tokio::time::pause();
            tokio::time::advance(PATIENCE / 2).await;
            tokio::time::resume();
            std::future::pending::<Result<()>>().await
        });
        assert!(timed.await.is_err());
        gone.unwrap().await;
        Ok(())
    });
}

#[test]
fn a_killed_host_leaves_no_grandchild() {
    run(async |scope, dir| {
        let ((witness, address), log) = (Witness::new()?, dir.join("log"));
        let mut host = process::Command::new(env::current_exe()?);
        host.args(AS_CHILD).env("ROLE", "host").env("WITNESS", address).env("LOG", &log);
        let mut host = host.stdout(Stdio::null()).spawn()?;
        let gone = witness.started().await?;
        assert!(Process::attach(scope, &log).await.is_err(), "its host is alive");
        host.kill()?;
        host.wait()?;
        gone.await;
        assert!(Process::attach(scope, &log).await?.status().supervisor_lost);
        Ok(())
    });
}

#[test]
fn a_server_outlives_its_leader_and_ends_with_the_scope() {
    run(async |scope, dir| {
        let ((witness, address), inner) = (Witness::new()?, scope.child("inner"));
        let command = role_of("server").env("WITNESS", address).log_dir(dir.join("log"));
        let process = command.spawn(&inner).await?;
        let gone = witness.started().await?;
        assert_eq!(process.wait().await?.code(), Some(7));
        assert!(!process.status().output_ended && !process.status().tree_empty);
        inner.close().await?;
        assert!(process.status().tree_empty);
        gone.await;
        assert_eq!(Process::attach(scope, dir.join("log")).await?.status().exit_code(), Some(7));
        Ok(())
    });
}

#[test]
fn a_daemon_without_a_console_or_a_parent_is_stopped() {
    run(async |scope, _| {
        let (witness, address) = Witness::new()?;
        let process = role_of("daemon").env("WITNESS", address).spawn(scope).await?;
        let gone = witness.started().await?;
        process.wait().await?;
        assert_eq!(process.members().len(), 1);
        process.stop(NEVER).await?;
        gone.await;
        Ok(())
    });
}

#[test]
fn arguments_arrive_as_they_were_given() {
    run(async |scope, dir| {
        let mut random = fastrand::Rng::with_seed(1);
        let pieces = [" ", "\"", "\\", "'", "é", "日本", "😀", "%PATH%", "&", "^", "*", "\t", "a"];
        let mut word = |length| (0..length % 7).map(|_| random.choice(pieces).unwrap()).collect();
        let args: Vec<String> = (0..200).map(&mut word).collect();
        let (value, name) = ("a \"b\" é", "a dir é");
        fs::create_dir(dir.join(name))?;
        let command = role_of("arguments").args(&args).current_dir(dir.join(name));
        let text = text_of(command.env("value", "replaced").env("VALUE", value), scope).await?;
        assert_eq!(text, format!("{args:?} {value:?} {:?}", Some(name)));
        Ok(())
    });
}

#[test]
fn a_flood_keeps_its_head_and_tail_within_the_cap() {
    run(async |scope, _| {
        let process = role_of("flood").output_limit(1 << 20).spawn(scope).await?;
        let (output, mut written) = (process.output(), 0);
        while !output.has_ended() {
            written = output.wait_past(written).await?;
            output.read_tail(0, 100)?;
        }
        let tail = output.read_tail(0, 100)?;
        assert!(output.read(0, 200)?.data.contains(START) && tail.data.ends_with("xLAST"));
        assert!(tail.dropped_bytes > 18_000_000 && fs::metadata(output.path())?.len() <= 1 << 20);
        Ok(())
    });
}

#[test]
fn a_protocol_child_has_raw_pipes_and_a_captured_stderr() {
    run(async |scope, _| {
        let process = role_of("cat").stdin(Stdin::Pipe).pipe_stdout().spawn(scope).await?;
        let (mut stdin, mut stdout) =
            (process.take_stdin().unwrap(), process.take_stdout().unwrap());
        let (sent, mut received): (Vec<u8>, _) =
            ((0..=255).cycle().take(1 << 20).collect(), Vec::new());
        let writing = async { stdin.write_all(&sent).await.and(stdin.shutdown().await) };
        tokio::try_join!(writing, stdout.read_to_end(&mut received))?;
        assert!(received.ends_with(&[START.as_bytes(), &sent].concat()));
        assert_eq!(process.wait_finished().await.exit_code(), Some(7));
        assert_eq!(process.output().read(0, 100)?.data, "note");
        Ok(())
    });
}

#[test]
fn the_shell_is_gits_bash_else_powershell_else_cmd() {
    run(async |scope, dir| {
        let path = env::join_paths([dir.join(r"Git\cmd"), dir.join("system")])?;
        let asking = role_of("shell")
            .env("PATH", path)
            .env_remove("ProgramFiles")
            .env_remove("LOCALAPPDATA");
        for (installed, expected) in [
            (&[r"system\bash.exe"][..], "cmd"),
            (&[r"system\powershell.exe"], "powershell"),
            (&[r"Git\cmd\git.exe", r"Git\bin\bash.exe"], "bash"),
        ] {
            for file in installed.iter().map(|file| dir.join(file)) {
                fs::create_dir_all(file.parent().unwrap())?;
                fs::write(file, "")?;
            }
            assert_eq!(text_of(asking.clone(), scope).await?, expected);
        }
        Ok(())
    });
}

#[test]
fn a_script_of_several_lines_runs_and_gives_its_exit_code() {
    run(async |scope, _| {
        let process = Command::shell("echo one\necho two\nexit 3").spawn(scope).await?;
        assert_eq!(process.wait_finished().await.exit_code(), Some(3));
        assert_eq!(process.output().read(0, 100)?.data, "one\ntwo\n");
        Ok(())
    });
}

#[test]
fn a_batch_file_is_found_without_its_extension() {
    run(async |scope, dir| {
        fs::write(dir.join("tool.cmd"), "@echo got %1\r\n")?;
        let command = Command::new("tool").arg("a b").env("Path", dir);
        assert_eq!(text_of(command, scope).await?, "got \"a b\"\n");
        Ok(())
    });
}

#[test]
fn what_windows_cannot_do_is_refused_by_name() {
    run(async |scope, dir| {
        let any = || role_of("shell");
        for (command, expected) in [
            (any().stdin(Stdin::Pty), "a terminal (pty) is not supported on Windows"),
            (any().detached(true).log_dir(dir), "a detached process is not supported on Windows"),
            (any().containment(Containment::Watchdog), "the watchdog containment is not available"),
        ] {
            let error = command.spawn(scope).await.unwrap_err();
            assert!(
                matches!(&error, SpawnError::Unsupported(why) if why.contains(expected)),
                "{error}"
            );
        }
        for (command, expected) in [
            (any().arg("\0"), "has a NUL byte"),
            (any().current_dir(dir.join("missing")), "cannot work in"),
            (Command::new("no-such-program"), "cannot start no-such-program"),
        ] {
            let error = command.spawn(scope).await.unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
        Ok(())
    });
}
