use scopetree_tests::{Running, Signal, Terminal, sandbox};
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn it_shows_plugins_sessions_jobs_processes_and_what_holds_the_query() {
    let sandbox = sandbox!();
    let Held { run, session, job } = Held::by_script(&sandbox, &subagent_script(), &[]).await;

    // The command can write its file before the host has taken note of its launch.
    let hosts = until_json(&sandbox, &["tree"], "containment").await;
    let [host] = &hosts[..] else { panic!("one host") };
    let (location, nodes) = (&host["locations"][0], host["tree"]["nodes"].as_array().unwrap());
    assert_eq!((&host["pid"], &location["cwd"]), (&json!(run.pid()), &json!(sandbox.cwd())));
    assert_eq!(location["plugins"][1], json!({"id": "shell", "active": true, "error": null}));
    let [parent, subagent] = &location["sessions"].as_array().unwrap()[..] else {
        panic!("{host}")
    };
    assert_eq!(parent["hold"]["tasks"][0]["id"], job);
    assert!(parent["hold"]["ceiling_left_ms"].as_u64().unwrap() <= 600_000);
    assert_eq!((&subagent["parent"], &subagent["in_turn"]), (&json!(session), &json!(true)));
    assert!(subagent["jobs"][0]["live_processes"].as_u64() > Some(0));
    let processes = &subagent["processes"][subagent["jobs"][0]["job"].as_str().unwrap()];
    let is_listed = |pid: i32| processes.as_array().unwrap().iter().any(|one| one["pid"] == pid);
    assert!(sandbox.processes().iter().any(|(pid, _)| is_listed(*pid)), "{subagent}");
    assert!(nodes.iter().all(|node| node["age_ms"].is_u64()));

    let shown = until_shown(&sandbox, &["tree"], &format!("{session} is held")).await;
    for part in [&job, " bash", "shell@", "subagent, in a turn", "─ process ", "echo first"] {
        assert!(shown.contains(part), "no {part:?} in:\n{shown}");
    }
    assert!(!shown.contains('\x1b') && !shown.contains(".rs:"), "{shown}");
    until_shown(&sandbox, &["tree", "--all"], "observer/mod.rs:").await;

    sandbox.write("gate", "");
    run.finish().await.expect_code(0);
    assert!(stdout(&sandbox, &["tree"]).await.starts_with("no host is running"));
    assert_eq!(stdout(&sandbox, &["tree", "--json"]).await, "");
}

#[tokio::test]
async fn a_closing_host_shows_what_it_waits_for() {
    let sandbox = sandbox!();
    let stubborn = format!("trap 'echo > asked' TERM; {GATED}");
    let Held { run, session, job } = Held::by_shell(&sandbox, &stubborn, "", &[]).await;
    // The long grace period keeps the job alive until the gate opens.
    let stop = sandbox.start(["jobs", "stop", &job, "--grace", "1m"]);
    sandbox.wait_for_file("asked").await;
    run.signal(Signal::TERM);

    let shown =
        until_shown(&sandbox, &["tree"], &format!("{session} is stopping\n│   {job}")).await;
    assert!(shown.contains("a close waits for"), "{shown}");
    sandbox.write("gate", "");
    run.finish().await.expect_code(143);
    assert!(stop.finish().await.expect_code(0).stdout.starts_with(&format!("{job} stopped")));
    sandbox.assert_nothing_left();
}

#[tokio::test]
async fn a_stuck_host_is_named_and_hides_no_other() {
    let sandbox = sandbox!();
    let stuck = Held::by_shell(&sandbox, GATED, "", &[]).await;
    let healthy = Held::by_shell(&sandbox, GATED, "", &[]).await;
    stuck.run.signal(Signal::STOP);
    let hosts = until_json(&sandbox, &["tree"], &healthy.job).await;
    let seen = hosts.iter().find(|host| host["pid"] == stuck.run.pid()).unwrap();
    assert!(text(&seen["error"]).starts_with("no answer"), "{seen}");
    stuck.run.signal(Signal::CONT);
    until_shown(&sandbox, &["tree"], &stuck.job).await;
}

#[tokio::test]
async fn a_watch_sees_hosts_that_start_later_and_ends_on_ctrl_c() {
    let sandbox = sandbox!();
    let mut watch = sandbox.start(["tree", "--watch"]);
    assert!(watch.line().await.unwrap().starts_with("no host is running"));
    assert!(!sandbox.state().exists(), "looking creates nothing");
    let held = Held::by_shell(&sandbox, GATED, "", &[]).await;
    while !watch.line().await.unwrap().contains(&held.job) {}
    watch.signal(Signal::INT);
    assert_eq!(watch.finish().await.expect_code(130).stderr, "");
}

#[tokio::test]
async fn a_watch_ends_with_its_reader() {
    let sandbox = sandbox!();
    let mut watch = sandbox.start(["tree", "--watch", "--json"]);
    watch.close_stdout();
    assert_eq!(watch.exit_code().await, Some(0));
}

#[tokio::test]
async fn a_command_cannot_steer_the_terminal() {
    let sandbox = sandbox!();
    let script = "[[step]]\n[[step.call]]\ntool = 'shell'\ninput.background = true\n\
        input.command = \": \\u001b[2J \\u009b2J \\u202e; echo > started; sleep 600\"\n\
        [[step]]\nsay = 'early'";
    let _held = Held::by_script(&sandbox, script, &[]).await;
    for args in [&["tree"][..], &["tree", "--json"], &["jobs"], &["jobs", "--json"]] {
        let shown = until_shown(&sandbox, args, "sleep 600").await;
        assert!(!shown.contains(['\x1b', '\u{9b}', '\u{202e}']), "{shown:?}");
    }
}

#[tokio::test]
async fn an_mcp_server_is_a_host_too() {
    let sandbox = sandbox!();
    let server = Running::start(sandbox.command(["mcp"]).stdin(std::process::Stdio::piped()));
    let hosts = until_json(&sandbox, &["tree"], "ses_").await;
    assert_eq!(hosts[0]["pid"], server.pid());
}

#[tokio::test]
async fn a_watch_fits_a_narrow_terminal_heeds_no_color_and_restores_the_screen() {
    let sandbox = sandbox!();
    let _held = Held::by_script(&sandbox, &subagent_script(), &[]).await;
    let mut command = sandbox.command(["tree", "--watch"]);
    command.env("NO_COLOR", "1");
    let terminal = Terminal::start(command, 32);
    terminal.until("is held", 1).await;
    terminal.run.signal(Signal::INT);
    let shown = terminal.finish(130).await;

    let frames = shown.strip_prefix("\x1b[?1049h\x1b[?25l").unwrap();
    let frames = frames.strip_suffix("\x1b[?25h\x1b[?1049l").unwrap();
    let text = frames.replace("\x1b[H", "\n").replace("\x1b[2K", "").replace("\x1b[J", "");
    assert!(!text.contains('\x1b'), "{text:?}");
    assert!(text.lines().all(|line| line.chars().count() < 32), "{text}");
}

#[tokio::test]
async fn a_small_pane_gets_the_sessions_and_their_jobs() {
    let sandbox = sandbox!();
    let held = Held::by_script(&sandbox, &subagent_script(), &[]).await;
    let mut command = sandbox.command(["tree"]);
    command.env("NO_COLOR", "1");
    let shown = Terminal::start(command, 50).finish(0).await;
    let starts = ["host_", &held.session, &format!("  {}", held.job), "  ses_", "    job_"];
    assert_eq!(shown.lines().count(), starts.len(), "{shown}");
    assert!(shown.lines().zip(starts).all(|(line, start)| line.starts_with(start)), "{shown}");
    assert!(shown.contains("held, ") && shown.contains("echo first"), "{shown}");
}

#[tokio::test]
async fn an_embedded_host_shows_until_it_closes() {
    let sandbox = sandbox!();
    let host = scopetree_host::Host::builder().build().await.unwrap();
    scopetree_control::serve(host.scope(), host.clone(), &sandbox.state()).unwrap();
    let session = host.location(".").unwrap().open(Default::default()).await.unwrap();
    until_shown(&sandbox, &["tree"], session.id().as_str()).await;
    host.close().await.unwrap();
    assert_eq!(stdout(&sandbox, &["tree", "--json"]).await, "");
}
