//! A provider's model needs permission, which a script does not.

use scopetree_tests::provider::{Answer, Format, KEY, Provider};
use scopetree_tests::{Running, Sandbox, Signal, Terminal, sandbox};
use serde_json::json;
use tokio::process::Command;

use crate::plugins;

const QUESTION: &str = "Allow? [y]es";

/// A model that makes each of these files in turn.
fn touching(files: &[&str]) -> Provider {
    let touch = |file| Answer::call("shell", json!({ "command": format!("touch {file}") }));
    Provider::script(files.iter().map(touch).chain([Answer::text("done")]))
}

fn command(sandbox: &Sandbox, provider: &Provider, args: &[&str]) -> Command {
    let mut command = sandbox.command(["run", "go", "--model", Format::OpenAi.model()]);
    command.args(["--base-url", &provider.url()]).args(args).env("OPENAI_API_KEY", KEY);
    command
}

#[tokio::test]
async fn the_flag_or_the_config_allows_and_a_deny_outranks_both() {
    let cases = [
        ("", &[][..], false),
        ("", &["--allow", "job_input"], false),
        ("", &["--allow", "job_input, shell"], true),
        ("", &["--allow", "all"], true),
        ("allow = ['shell']", &[], true),
        ("allow = ['shell']\ndeny = ['sh*']", &["--allow", "all"], false),
    ];
    for (rules, args, runs) in cases {
        let (sandbox, provider) = (sandbox!(), touching(&["ran"]));
        sandbox.write_config(plugins(&["shell", "permissions"]) + rules);
        Running::start(&mut command(&sandbox, &provider, args)).finish().await.expect_code(0);
        assert_eq!(sandbox.cwd().join("ran").exists(), runs, "{rules} {args:?}");
    }
}

#[tokio::test]
async fn the_terminal_is_asked_until_the_answer_is_always() {
    let files = ["no", "blank", "yes", "always", "unasked"];
    let (sandbox, provider) = (sandbox!(), touching(&files));
    let mut terminal = Terminal::start(command(&sandbox, &provider, &[]), 80);
    for (asked, answer) in ["n\n", "\n", "Y\n", "a\n"].into_iter().enumerate() {
        terminal.until(QUESTION, asked + 1).await;
        terminal.press(answer);
    }
    let shown = terminal.finish(0).await;
    assert!(
        shown.matches(QUESTION).count() == 4 && shown.contains("command: touch yes"),
        "{shown}"
    );
    let made = files.map(|file| sandbox.cwd().join(file).exists());
    assert_eq!(made, [false, false, true, true, true]);
}

#[tokio::test]
async fn a_signal_ends_a_question_that_shows_its_call_harmlessly() {
    let (sandbox, provider) = (sandbox!(), touching(&["ran #\x1b[9A\rtrue"]));
    let terminal = Terminal::start(command(&sandbox, &provider, &[]), 80);
    terminal.until(QUESTION, 1).await;
    terminal.run.signal(Signal::INT);
    let shown = terminal.finish(130).await;
    assert!(shown.contains(r#"command: "touch ran #\u001b[9A\rtrue""#), "{shown}");
    assert!(shown.contains("! interrupted") && !sandbox.cwd().join("ran").exists(), "{shown}");
}

#[tokio::test]
async fn always_covers_one_command_and_a_refusal_carries_its_reason() {
    let commands = ["mkdir a,b", "touch one", "touch two && mkdir a,b/c", "rm one"];
    let calls = commands.map(|command| Answer::call("shell", json!({ "command": command })));
    let provider = Provider::script(calls.into_iter().chain([Answer::text("done")]));
    let sandbox = sandbox!();
    let allow = ["--allow", "job_input,shell(mkdir a,b*)"];
    let mut terminal = Terminal::start(command(&sandbox, &provider, &allow), 200);
    for (asked, answer) in ["a\n", "no, Keep it\n"].into_iter().enumerate() {
        terminal.until(QUESTION, asked + 1).await;
        terminal.press(answer);
    }
    let shown = terminal.finish(0).await;
    assert!(
        shown.matches(QUESTION).count() == 2 && shown.contains("for shell(touch *)"),
        "{shown}"
    );
    assert!(shown.contains("and said: Keep it"), "{shown}");
    assert!(["one", "two", "a,b/c"].iter().all(|file| sandbox.cwd().join(file).exists()));
}
