//! Permission rules for commands.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Stdio};

use proptest::{
    collection::vec,
    prelude::*,
    sample::select,
    strategy::ValueTree,
    test_runner::{RngSeed, TestRunner},
};
use scopetree_host::{Approval, ApprovalRequest, SessionOptions, ToolUse, testing::TestHost};
use scopetree_tools::Permissions;
use serde_json::{Value, json};

use crate::echoes;

fn script(command: &str) -> ToolUse {
    ToolUse::new("shell", json!({ "command": command }))
}

/// Checks that each call is `run`, `asked` about or `denied`.
async fn check(permissions: Permissions, cases: &[(&str, &[Value])]) {
    let test = TestHost::start([permissions.into(), echoes(&["shell"])]).await;
    let ask = async |_: ApprovalRequest| Ok(Approval::Deny("asked".into()));
    let session = test.location().open(SessionOptions::new().approver(ask)).await.unwrap();
    for (expected, calls) in cases {
        for call in *calls {
            let input = if call.is_object() { call.clone() } else { json!({ "command": call }) };
            let (result, _) = session.call_tool("shell", input).await;
            let verdict = match result.output["error"]["message"].as_str() {
                None => "run",
                Some("asked") => "asked",
                Some(_) => "denied",
            };
            assert_eq!(verdict, *expected, "{call}");
        }
    }
    test.close().await;
}

fn all<const N: usize>(scripts: [&str; N]) -> [Value; N] {
    scripts.map(Value::from)
}

#[tokio::test]
async fn a_script_is_allowed_only_if_all_of_it_is() {
    let rules = ["shell(git status*)", "shell(ls *)", "shell(pwd)", "shell(echo \"a b\")"];
    let run = all([
        "git status",
        "git  'status' --short 2>&1 | ls >/dev/null # why",
        "ls; ls *.rs ~ && (pwd)\npwd",
        "echo 'a b'",
        "if ls x; then pwd; fi",
    ]);
    let asked = all([
        "git push",
        "lsof",
        "pwd -P",
        "echo a b",
        "'git status'",
        "git status; rm x",
        "git status $(pwd)",
        "git status `pwd`",
        "git status $HOME",
        "git status >file",
        "git >/dev/null push",
        "PATH=. git status",
        "export PATH=.; git status",
        "git status 'open",
        "ls <<EOF\n`rm x`\nEOF",
        "ls \\\n#; rm x",
        "git s*",
    ]);
    let others = [
        json!({ "command": "pwd", "env": { "BASH_ENV": "x" } }),
        json!("ls; ".repeat(100_000)),
        json!(format!("{}ls{}", "( ".repeat(5000), " )".repeat(5000))),
    ];
    let cases = [("run", &run[..]), ("asked", &asked), ("asked", &others)];
    check(Permissions::new().allow(rules), &cases).await;
}

#[tokio::test]
async fn a_denied_command_is_found_or_suspected() {
    let run = all([
        "git status >out",
        "echo rm $HOME $(date) \"${USER}\"",
        "for f in *.rs; do [ -f \"$f\" ] && wc $f; done",
        "find . -name '*.rs' | xargs wc",
        "rmdir x",
    ]);
    let denied = all([
        "true && rm -rf x",
        "/bin/rm x",
        r"\r'm' x",
        "X=1 rm x",
        "echo $(rm x)",
        "sudo -u nobody rm x",
        "git  push --force",
    ]);
    let asked = all(["git $X", "git pu{s,}h", "$X x", "bash -c 'rm x'", "eval x", "echo `x`"]);
    let rules = Permissions::new().allow(["all"]).deny(["shell(rm *)", "shell(git push*)"]);
    assert!(!rules.allows("shell") && rules.denied_names().next().is_none());
    check(rules, &[("run", &run), ("denied", &denied), ("asked", &asked)]).await;
}

#[test]
fn a_rule_that_could_never_match_is_refused() {
    for rule in ["shell()", "shell(a; b)", "shell(a * b)", "shell(a > b)", "shell(a $B)", "shell(a"]
    {
        let error = Permissions::new().deny([rule]).validate().unwrap_err();
        assert!(error.to_string().contains(rule), "{error}");
    }
}

#[test]
fn always_covers_the_command_and_no_more() {
    for (answered, covered, not_covered) in [
        ("git status", "git status -s", "git push"),
        ("npm run test", "npm run test -- -u", "npm run deploy"),
        ("touch a", "touch b", "touch a; rm a"),
        ("rm \"it's\" 'a b'", "rm it\\'s a\\ b", "rm \"it's\" a b"),
        ("python3 a.py", "python3 a.py", "python3 a.py --wipe"),
    ] {
        let rules = Permissions::new().allow(Permissions::rules_for(&script(answered)));
        assert!(rules.allows_call(&script(answered)) && rules.allows_call(&script(covered)));
        assert!(!rules.allows_call(&script(not_covered)), "{not_covered}");
    }
    assert!(Permissions::rules_for(&script("ls $(pwd)")).is_empty());
    assert!(Permissions::rules_for(&script("rm *.o")).is_empty());
}

/// The programs `ok` and `bad` only record their calls, and are all that is on the `PATH`.
fn calls_made_by_bash(root: &Path, source: &str) -> (Vec<String>, usize) {
    let work = tempfile::tempdir_in(root).unwrap();
    let mut bash = std::process::Command::new("/bin/bash");
    bash.args(["-c", "--", source]).env_clear().env("PATH", root.join("bin"));
    // The output's end shows that background commands have finished too.
    bash.env("CALLS", root.join("calls")).current_dir(&work).stdin(Stdio::null()).output().unwrap();
    let calls = fs::read_to_string(root.join("calls")).unwrap_or_default();
    let _ = fs::remove_file(root.join("calls"));
    (calls.lines().map(str::to_owned).collect(), fs::read_dir(&work).unwrap().count())
}

#[rustfmt::skip]
const PIECES: &[&str] = &[
    "ok", "ok", "ok yes", "ok yes", "ok no", "bad", "bad", "no", "yes", " ", " ", " ", "\t", "\n",
    ";", "; ", " && ", " || ", "|", "&", "(", ")", "{ ", "; }", "{", "}", ",", "'", "'", "\"", "\"",
    "\\", "\\ ", "\\\n", "#", " #", "$", "$(", "${x:-", "$x", "$'", "`", "<(", ">", ">f", "<", "2>&1",
    ">/dev/null", "<<<", "<<E\n", "\nE\n", "=", "x=", "!", "! ", "[ ", " ]", "*", "\r", "\u{a0}", "-",
    "if ok yes; then ", "; fi", "((", "))", "time ", "''",
];

#[test]
fn what_the_rules_allow_is_all_that_bash_runs() {
    let root = tempfile::tempdir().unwrap();
    fs::create_dir(root.path().join("bin")).unwrap();
    for name in ["ok", "bad"] {
        let path = root.path().join("bin").join(name);
        fs::write(
            &path,
            format!("#!/bin/sh\necho \"{name} ${{1%%[!a-z]*}}:${{#1}}\" >>\"$CALLS\"\n"),
        )
        .unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }
    let only_ok = Permissions::new().allow(["shell(ok yes *)"]);
    let never_bad = Permissions::new().allow(["shell"]).deny(["shell(bad *)", "shell(ok no *)"]);
    let cases = std::env::var("PROPTEST_CASES").map_or(4000, |cases| cases.parse().unwrap());
    let config = ProptestConfig { rng_seed: RngSeed::Fixed(14), ..ProptestConfig::default() };
    let (mut runner, mut allowed) = (TestRunner::new(config), [0, 0]);
    let noise = || vec(select(PIECES), 0..4).prop_map(|pieces| pieces.concat());
    let command = || select(&["ok yes", "ok yes ", "bad", "ok no", "ok"][..]);
    let scripts = (select(&["ok yes ", "ok ", ""][..]), noise(), command(), noise());
    for _ in 0..cases {
        let (start, between, second, end) = scripts.new_tree(&mut runner).unwrap().current();
        let source = [start, &between, second, &end].concat();
        let verdicts = [&only_ok, &never_bad].map(|rules| rules.allows_call(&script(&source)));
        if verdicts == [false, false] {
            continue;
        }
        let (calls, files) = calls_made_by_bash(root.path(), &source);
        if verdicts[0] {
            allowed[0] += 1;
            assert!(
                files == 0 && calls.iter().all(|call| call == "ok yes:3"),
                "{source:?}: {calls:?}"
            );
        }
        if verdicts[1] {
            allowed[1] += 1;
            let is_denied = |call: &String| call.starts_with("bad") || call == "ok no:2";
            assert!(!calls.iter().any(is_denied), "{source:?}: {calls:?}");
        }
    }
    assert!(allowed.iter().all(|count| *count > cases / 50), "too few were allowed: {allowed:?}");
}
