//! What a new user meets first: the demo, completions, `--quiet`, `extend` and AGENTS.md.

use scopetree_tests::provider::{Answer, Format, KEY, Provider};
use scopetree_tests::{Running, Sandbox, sandbox};
use serde_json::json;

use crate::{ENDLESS, background, plugins};

#[tokio::test]
async fn completions_name_the_commands_and_their_flags() {
    let sandbox = sandbox!();
    for shell in ["bash", "zsh", "fish"] {
        let script = sandbox.run(["completions", shell]).await.expect_code(0).stdout;
        assert!(script.contains("acp") && script.contains("drain-grace"), "{script}");
    }
    assert!(sandbox.run(["completions", "dos"]).await.expect_code(2).stderr.contains("bash"));
}

#[tokio::test]
async fn quiet_prints_the_answer_alone_and_the_rest_on_stderr() {
    let sandbox = sandbox!();
    let run = async |script: String, more: &[&str]| {
        sandbox.write("script.toml", script);
        sandbox.run(["run", "go", "--quiet", "--script", "script.toml"].iter().chain(more)).await
    };
    let settled = run(background("echo built"), &[]).await.expect_code(0);
    assert_eq!((&*settled.stdout, &*settled.stderr), ("exit 0: built\n", ""));
    let stale = run(background(ENDLESS), &["--ceiling", "0"]).await.expect_code(3);
    assert!(stale.stdout == "early\n" && stale.stderr.contains("may be stale"), "{stale:?}");
    let failed = run(background(ENDLESS), &["--max-turns", "1"]).await.expect_code(1);
    assert!(failed.stdout.is_empty() && failed.stderr.contains("limit"), "{failed:?}");
}

#[tokio::test]
async fn a_list_that_extends_the_defaults_replaces_them_in_place() {
    let (sandbox, script) = (sandbox!(), background("echo $WHO"));
    let shell = "[[plugin]]\nid = 'shell'\nenv = { WHO = 'mine' }\n";
    sandbox.write_config(format!("extend = true\n{}{shell}", plugins(&["wake"])));
    let done = sandbox.run_script(&script, &[]).finish().await.expect_code(0);
    let started = json!(["permissions", "shell", "jobs", "subagent", "project", "wake"]);
    assert_eq!(done.events_of("plugins")[0]["started"], started);
    assert_eq!(done.result()["text"], "exit 0: mine");

    sandbox.write_config(format!("extend = true\n{shell}{shell}"));
    let refused = sandbox.run_script(&script, &[]).finish().await.expect_code(2);
    assert!(refused.stderr.contains("line 6: plugin `shell` is listed twice"), "{refused:?}");
}

/// The system prompt of a run whose model is in the config, and its stderr.
async fn system_prompt(sandbox: &Sandbox) -> (String, String) {
    let (provider, format) = (Provider::script([Answer::text("hi")]), Format::OpenAi);
    let (model, url) = (format.model(), provider.url());
    sandbox.write_config(format!("model = '{model}'\nbase_url = '{url}'\nsystem = 'Be brief.'"));
    let run = Running::start(sandbox.command(["run", "go"]).env(format.key_variable(), KEY));
    let stderr = run.finish().await.expect_code(0).stderr;
    let system = &provider.requests()[0].body["messages"][0]["content"];
    (system.as_str().or(system[0]["text"].as_str()).unwrap().to_owned(), stderr)
}

#[tokio::test]
async fn the_model_learns_of_its_project_however_the_guide_was_saved() {
    let (sandbox, guide) = (sandbox!(), "# Règles\nRun 日本.");
    let (bare, _) = system_prompt(&sandbox).await;
    assert!(bare.starts_with("Be brief.") && !bare.contains("AGENTS.md"), "{bare}");
    assert!(bare.contains(sandbox.cwd().to_str().unwrap()) && bare.contains("The date is 20"));
    let windows = format!("\u{feff}{}\r\n", guide.replace('\n', "\r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [guide.into(), windows.into_bytes(), utf16] {
        sandbox.write("AGENTS.md", saved);
        let (system, stderr) = system_prompt(&sandbox).await;
        assert!(system.contains(&format!("\n\n{guide}")) && stderr.is_empty(), "{system} {stderr}");
    }
}

#[tokio::test]
async fn a_guide_that_cannot_be_used_whole_gets_a_warning() {
    let sandbox = sandbox!();
    let path = sandbox.write("AGENTS.md", "é".repeat(1 << 20));
    let (system, stderr) = system_prompt(&sandbox).await;
    assert!(system.len() < 70_000 && stderr.contains("limit of 64 KiB"), "{stderr}");

    sandbox.write("AGENTS.md", b"caf\xe9 rules");
    let (system, stderr) = system_prompt(&sandbox).await;
    assert!(system.contains(" rules") && stderr.contains("is not UTF-8"), "{stderr}");

    std::fs::remove_file(&path).unwrap();
    std::os::unix::fs::symlink(sandbox.write("key.pem", "secret"), &path).unwrap();
    let (system, stderr) = system_prompt(&sandbox).await;
    assert!(!system.contains("secret") && stderr.contains("AGENTS.md is left out"), "{stderr}");
}
