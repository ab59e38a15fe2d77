//! However the server ends, its jobs do.

use rustix::process::Signal;
use scopetree_tests::mcp::McpClient;
use serde_json::json;

use crate::support::{Setup, is_gone};

/// Ends a server that has a background job and a call in flight, and returns its exit code.
fn end_with(end: impl FnOnce(&mut McpClient)) -> Option<i32> {
    let setup = Setup::new();
    let mut client = setup.start();
    let (call, background) = setup.begin_sleeper(&mut client, "shell", true);
    client.finish(call);
    let (_, foreground) = setup.begin_sleeper(&mut client, "shell", false);
    end(&mut client);
    let exit = client.wait();
    assert!(is_gone(background) && is_gone(foreground));
    setup.sandbox.assert_nothing_left();
    assert_eq!(setup.stderr(), "");
    let listed = setup.start().call("job_list", json!({}));
    assert_eq!([&listed["jobs"][0]["state"], &listed["jobs"][1]["state"]], ["stopped", "stopped"]);
    exit.code()
}

#[test]
fn stdin_closes() {
    assert_eq!(end_with(McpClient::close_stdin), Some(0));
}

#[test]
fn stdout_breaks() {
    assert_eq!(end_with(McpClient::close_stdout), Some(0));
}

#[test]
fn a_signal_comes() {
    assert_eq!(end_with(|client| client.signal(Signal::INT)), Some(130));
    assert_eq!(end_with(|client| client.signal(Signal::TERM)), Some(143));
}

#[test]
fn stdin_closes_and_the_client_does_not_read() {
    let flood = |client: &mut McpClient| {
        (0..100).for_each(|_| _ = client.send("tools/list", json!({})));
        client.wait_readable();
        client.close_stdin();
    };
    assert_eq!(end_with(flood), Some(0));
}

#[test]
fn a_call_in_flight_is_told_that_the_server_closes() {
    let setup = Setup::new();
    let mut client = setup.start();
    let (call, _) = setup.begin_sleeper(&mut client, "shell", false);
    client.close_stdin();
    assert_eq!(client.finish(call)["error"]["code"], "closed");
}

#[test]
fn the_client_leaves_before_the_handshake() {
    let setup = Setup::new();
    let mut client = McpClient::spawn(&mut setup.command());
    client.close_stdin();
    assert!(client.wait().success());
    let output = setup.command().stdin(std::process::Stdio::null()).output().unwrap();
    assert!(output.status.success() && output.stdout.is_empty(), "{output:?}");
}
