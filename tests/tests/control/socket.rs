//! The control socket of a host that the test has started.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use scopetree_tests::{Sandbox, sandbox};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use crate::support::*;

fn sockets(sandbox: &Sandbox) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(sandbox.state().join("control")).unwrap();
    entries.map(|entry| entry.unwrap().path()).collect()
}

async fn ask(socket: &Path, request: &[u8]) -> Value {
    let mut stream = BufReader::new(UnixStream::connect(socket).await.unwrap());
    stream.write_all(request).await.unwrap();
    let mut line = String::new();
    stream.read_line(&mut line).await.unwrap();
    serde_json::from_str(&line).unwrap()
}

#[tokio::test]
async fn it_is_private_and_goes_with_its_host() {
    let sandbox = sandbox!();
    let dir = sandbox.state().join("control");
    std::fs::create_dir_all(&dir).unwrap();
    std::fs::set_permissions(&dir, PermissionsExt::from_mode(0o777)).unwrap();
    let held = Held::by_shell(&sandbox, GATED, "", &[]).await;
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!((mode(&dir), mode(&sockets(&sandbox)[0])), (0o700, 0o600));
    sandbox.write("gate", "");
    held.run.finish().await.expect_code(0);
    assert_eq!(sockets(&sandbox).len(), 0);
}

#[tokio::test]
async fn a_dead_hosts_socket_is_cleared_by_a_look_or_by_the_next_host() {
    let sandbox = sandbox!();
    Held::by_shell(&sandbox, GATED, "", &[]).await.kill_host().await;
    let [stale] = &sockets(&sandbox)[..] else { panic!("one socket") };
    let mut next = Held::by_shell(&sandbox, GATED, "", &[]).await;
    scopetree_tests::eventually("the sweep", || (!stale.exists()).then_some(())).await;
    next.kill_host().await;
    sandbox.wait_until_nothing_left().await;
    assert_eq!(stdout(&sandbox, &["tree", "--json"]).await, "");
    assert_eq!(sockets(&sandbox).len(), 0);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn the_state_directory_may_have_a_long_path() {
    let (sandbox, state) = (sandbox!(), ["état profond"; 20].join("/"));
    let held = Held::by_shell(&sandbox, GATED, "", &["--state", &state]).await;
    until_shown(&sandbox, &["tree", "--state", &state], &held.job).await;
    stdout(&sandbox, &["--state", &state, "jobs", "stop", &held.job]).await;
    assert_eq!(held.run.finish().await.expect_code(0).stderr, "");
}

#[tokio::test]
async fn a_host_without_a_socket_warns_and_works() {
    let sandbox = sandbox!();
    sandbox.write(sandbox.state().join("control"), "in the way");
    let finished = sandbox.run_script("[[step]]\nsay = 'hi'", &[]).finish().await.expect_code(0);
    assert!(finished.stderr.contains("cannot reach this host"), "{}", finished.stderr);
    assert!(sandbox.run(["tree"]).await.expect_code(1).stderr.contains("control"));
}

#[tokio::test]
async fn bad_requests_get_an_error_and_silent_clients_keep_nobody_out() {
    let sandbox = sandbox!();
    let held = Held::by_shell(&sandbox, GATED, "", &[]).await;
    let socket = &sockets(&sandbox)[0];
    let mut silent = Vec::new();
    for _ in 0..50 {
        silent.push(UnixStream::connect(socket).await.unwrap());
    }
    let cases: [(&[u8], &str); 5] = [
        (b"\xff\n", "malformed"),
        (b"{\"version\":2}\n", "version 2"),
        (b"{\"version\":1,\"request\":\"dance\"}\n", "dance"),
        (b"{\"version\":1,\"request\":\"stop\",\"job\":\"nope\",\"grace_ms\":0}\n", "no job nope"),
        (&[b'['; 5000], "longer than 4096 bytes"),
    ];
    for (request, message) in cases {
        let reply = ask(socket, request).await;
        assert!(reply["version"] == 1 && text(&reply["error"]).contains(message), "{reply}");
    }
    let reply = ask(socket, b"{\"version\":1,\"request\":\"snapshot\",\"later\":true}\n").await;
    assert_eq!(reply["ok"]["locations"][0]["sessions"][0]["session"], held.session);

    sandbox.write("gate", "");
    held.run.finish().await.expect_code(0);
}

#[tokio::test]
async fn a_host_of_a_newer_version_is_named_as_such() {
    let sandbox = sandbox!();
    std::fs::create_dir_all(sandbox.state().join("control")).unwrap();
    let listener = UnixListener::bind(sandbox.state().join("control/host_new.sock")).unwrap();
    let serve = async {
        loop {
            let mut stream = BufReader::new(listener.accept().await.unwrap().0);
            let _ = stream.read_line(&mut String::new()).await;
            let _ = stream.write_all(b"{\"version\":2,\"other\":[]}\n").await;
        }
    };
    tokio::select! {
        shown = until_shown(&sandbox, &["tree"], "version 2") => assert!(shown.contains("host_new")),
        () = serve => {}
    }
}
