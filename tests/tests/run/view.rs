//! The view for people.

use scopetree_tests::{Sandbox, Terminal, sandbox};
use tokio::process::Command;

use crate::{ENDLESS, GATE, background, shell_step};

const ERASE_LINE: &str = "\r\x1b[2K";

fn command(sandbox: &Sandbox, script: &str) -> Command {
    sandbox.write("script.toml", script);
    sandbox.command(["run", "go", "--script", "script.toml"])
}

#[tokio::test]
async fn a_pipe_gets_plain_lines_for_calls_holds_and_notices() {
    let sandbox = sandbox!();
    let script = background(&format!("{GATE}; echo built; exit 7"));
    let mut run = scopetree_tests::Running::start(&mut command(&sandbox, &script));
    while !run.line().await.unwrap().contains("waiting for") {}
    sandbox.write("go", "");
    let shown = run.finish().await.expect_code(0).stdout;
    let starts = [
        "session ses_",
        "→ shell until",
        "← shell job_",
        "early",
        "⋯ waiting for until",
        "✗ until",
        "exit 7: built",
    ];
    assert_eq!(shown.lines().count(), starts.len(), "{shown}");
    assert!(shown.lines().zip(starts).all(|(line, start)| line.starts_with(start)), "{shown}");
    assert!(
        shown.contains("failed with exit code 7") && !shown.contains(['\x1b', '\r']),
        "{shown}"
    );
}

#[tokio::test]
async fn a_stale_answer_says_so_and_names_what_it_lacks() {
    let sandbox = sandbox!();
    let mut command = command(&sandbox, &background(ENDLESS));
    let run = scopetree_tests::Running::start(command.args(["--ceiling", "0"]));
    let shown = run.finish().await.expect_code(3).stdout;
    assert!(
        shown.contains("! the ceiling ran out, so this answer may be stale\n  without job_"),
        "{shown}"
    );
    assert!(shown.trim_end().ends_with(ENDLESS), "{shown}");
}

#[tokio::test]
async fn the_live_line_counts_down_fits_a_narrow_terminal_and_is_erased() {
    let sandbox = sandbox!();
    let mut command = command(&sandbox, &background(&format!("{GATE}; echo {}", "é".repeat(20))));
    command.env("NO_COLOR", "1");
    let terminal = Terminal::start(command, 36);
    terminal.until(" left)", 2).await;
    sandbox.write("go", "");
    let shown = terminal.finish(0).await;
    let drawn: Vec<_> = shown.split("\r\n").flat_map(|row| row.split(ERASE_LINE)).collect();
    assert!(
        drawn.iter().all(|line| line.chars().count() <= 36 && !line.contains('\x1b')),
        "{drawn:?}"
    );
    let mut left_on_screen = shown.split("\r\n").filter_map(|row| row.rsplit(ERASE_LINE).next());
    assert!(!left_on_screen.any(|row| row.contains("waiting")), "{shown:?}");
}

#[tokio::test]
async fn no_control_character_of_a_model_or_a_job_reaches_the_terminal() {
    let sandbox = sandbox!();
    let nasty = "\x1b]0;title\x07\x1b[9A\u{9b}9B\x08\u{202e}";
    let script = background(&format!("printf %s '{nasty}'"))
        + "[[step.call]]\ntool = \"x\\u001b[9A\"\n"
        + &format!("[[step]]\nsay = {}\n", serde_json::Value::from(format!("{nasty} end")));
    for json in [None, Some("--json")] {
        let mut command = command(&sandbox, &script);
        command.args(json);
        let shown = Terminal::start(command, 200).finish(0).await.replace(ERASE_LINE, "");
        assert!(shown.contains(" end") && !shown.contains(['\x07', '\x08', '\u{9b}', '\u{202e}']));
        // What is left of the escapes are the view's own colours.
        let escapes: Vec<_> = shown.split('\x1b').skip(1).collect();
        let is_colour =
            |rest: &&str| rest[1..].trim_start_matches(char::is_numeric).starts_with('m');
        assert!(escapes.iter().all(is_colour) && escapes.is_empty() == json.is_some(), "{shown:?}");
    }
}

#[tokio::test]
async fn a_terminal_shows_that_the_model_thinks_and_what_a_command_last_printed() {
    let sandbox = sandbox!();
    let script = shell_step(&format!("seq 41 42; {GATE}"), "timeout = '1m'")
        + "[[step.call]]\ntool = 'subagent'\ninput = { prompt = 'idle', background = true }\n\
           [[step]]\nwait = '10m'\nsay = 'never'\n\
           [[subagent]]\nprompt = 'idle'\n\
           step = [{ call = [{ tool = 'shell', input.command = 'sleep 600' }] }]";
    let terminal = Terminal::start(command(&sandbox, &script), 80);
    terminal.until("s) 42", 1).await;
    sandbox.write("go", "");
    terminal.until("⋯ thinking (", 1).await;
    terminal.run.signal(scopetree_tests::Signal::INT);
    terminal.finish(130).await;
}
