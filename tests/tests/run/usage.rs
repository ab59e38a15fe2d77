//! Flags and variables.

use scopetree_tests::{Running, sandbox};

use crate::background;

#[tokio::test]
async fn bad_usage_names_its_cause_and_exits_with_2() {
    let sandbox = sandbox!();
    sandbox.write("ok.toml", "[[step]]\nsay = 'hi'");
    let cases = [
        ("go --script ok.toml --celing 1s", "--ceiling"),
        ("go --script ok.toml --ceiling 30", "needs a unit, as in 30s"),
        ("go --script ok.toml --ceiling -1s", "negative"),
        ("go --script ok.toml --drain-grace soon", "\"soon\" is not a duration"),
        ("go --script ok.toml --max-turns 0", "'--max-turns <N>': write a whole number from 1"),
        ("go --script ok.toml --allow Bash(ls)", "\"Bash(ls)\" is not a rule"),
        ("go", "--script"),
        ("go --script ok.toml --model openai::x", "cannot be used with"),
        ("go --script ok.toml --base-url http://127.0.0.1:1/", "cannot be used with"),
        ("go --script ok.toml -- --verbose", "only the one prompt can follow --"),
        ("go --script none.toml", "none.toml: cannot read it"),
        ("go --script ok.toml --config none.toml", "none.toml: cannot read it"),
        ("go --script ok.toml --cwd nowhere", "cannot work in nowhere"),
        ("go --script ok.toml --state ok.toml", "the state directory"),
        ("go --script ok.toml --resume ses_none", "there is no session ses_none"),
        ("--script ok.toml", "there is no prompt"),
    ];
    for (args, cause) in cases {
        let done = sandbox.run(["run"].into_iter().chain(args.split(' '))).await.expect_code(2);
        let short = done.stderr.lines().count() <= 8 && done.stdout.is_empty();
        assert!(
            short && done.stderr.starts_with("error: ") && done.stderr.contains(cause),
            "{done:?}"
        );
    }
}

#[tokio::test]
async fn a_prompt_after_two_hyphens_may_start_with_one() {
    let sandbox = sandbox!();
    sandbox.write("ok.toml", "[[step]]\nsay = '<{{prompt}}>'");
    let done = sandbox.run(["run", "--json", "--script", "ok.toml", "--", "- one"]).await;
    assert_eq!(done.expect_code(0).result()["text"], "<- one>");
}

#[tokio::test]
async fn a_bad_variable_is_named() {
    let sandbox = sandbox!();
    sandbox.write("ok.toml", "[[step]]\nsay = 'hi'");
    let mut command = sandbox.command(["run", "go", "--script", "ok.toml"]);
    let done = Running::start(command.env("SCOPETREE_CEILING", "5")).finish().await.expect_code(2);
    assert!(done.stderr.starts_with("error: SCOPETREE_CEILING: \"5\""), "{}", done.stderr);
}

#[tokio::test]
async fn a_prompt_that_is_too_large_or_not_text_is_refused() {
    let sandbox = sandbox!();
    sandbox.write("ok.toml", "[[step]]\nsay = 'hi'");
    for (prompt, cause) in
        [(vec![b'x'; (8 << 20) + 1], "limit of 8 MiB"), (vec![0xff], "not UTF-8")]
    {
        let stdin = std::fs::File::open(sandbox.write("stdin", prompt)).unwrap();
        let mut command = sandbox.command(["run", "--script", "ok.toml"]);
        let done = Running::start(command.stdin(stdin)).finish().await.expect_code(2);
        assert!(done.stderr.contains(cause), "{}", done.stderr);
    }
}

#[tokio::test]
async fn common_flags_go_before_or_after_the_subcommand() {
    let (common, run) = (
        ["--state", "st", "--config", "c.toml", "--cwd", "in é"],
        ["run", "go", "--json", "--script", "s.toml"],
    );
    for args in [[&common[..], &run].concat(), [&run[..], &common].concat()] {
        let sandbox = sandbox!();
        sandbox.write("s.toml", background("cat here"));
        sandbox.write("in é/here", "found");
        sandbox.write("c.toml", crate::plugins(&["shell"]));
        let done = sandbox.run(args).await.expect_code(0);
        assert_eq!(done.result()["text"], "exit 0: found");
        assert_eq!(done.events()[1]["started"], serde_json::json!(["permissions", "shell"]));
        assert!(sandbox.cwd().join("st/jobs").is_dir() && !sandbox.state().exists());
    }
}

#[tokio::test]
async fn no_config_is_read_from_the_working_directory() {
    let sandbox = sandbox!();
    for path in
        ["config.toml", "scopetree.toml", "scopetree/config.toml", ".config/scopetree/config.toml"]
    {
        sandbox.write(path, "broken");
    }
    sandbox.write("ok.toml", "[[step]]\nsay = 'hi'");
    let mut command = sandbox.command(["run", "go", "--script", "ok.toml"]);
    Running::start(&mut command).finish().await.expect_code(0);
    Running::start(command.env("XDG_CONFIG_HOME", ".")).finish().await.expect_code(0);
}

#[cfg(not(feature = "temporal"))]
#[tokio::test]
async fn a_build_without_remote_jobs_says_how_to_get_them() {
    let sandbox = sandbox!();
    let worker = sandbox.run(["worker"]).await;
    sandbox.write_config("[[plugin]]\nid = 'temporal'");
    let run = sandbox.run_script("[[step]]\nsay = 'hello'", &[]).finish().await;
    for refused in [worker, run] {
        assert!(refused.expect_code(2).stderr.contains("--features temporal"));
    }
}
