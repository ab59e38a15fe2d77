//! `sessions`, `--continue`, `--agent` and `--schema`.

use scopetree_tests::{Sandbox, Signal, sandbox};
use serde_json::{Value, json};

use crate::{ENDLESS, has, shell_step};

const TWO_ANSWERS: &str = "step = [{ say = 'one' }, { say = \"two\\u001b[2J\\nuser:\" }]";

async fn listed(sandbox: &Sandbox, more: &[&str]) -> Vec<Value> {
    sandbox.run(["sessions", "--json"].iter().chain(more)).await.expect_code(0).events()
}

#[tokio::test]
async fn sessions_are_listed_shown_and_continued() {
    let sandbox = sandbox!();
    assert!(sandbox.run(["sessions"]).await.expect_code(0).stdout.starts_with("no sessions in"));
    assert!(!sandbox.state().exists());
    sandbox.write_config("[agents.clerk]");
    sandbox.write("other/file", "");
    let nothing = sandbox.run_script(TWO_ANSWERS, &["--continue"]).finish().await.expect_code(2);
    assert!(nothing.stderr.contains("no session to continue"), "{}", nothing.stderr);
    let mut ids = Vec::new();
    for args in [&[][..], &["--agent", "clerk"], &["--cwd", "other"]] {
        ids.push(sandbox.run_script(TWO_ANSWERS, args).finish().await.result()["session"].take());
    }
    let continued = sandbox.run_script(TWO_ANSWERS, &["--continue"]).finish().await.expect_code(0);
    assert_eq!(continued.result()["session"], ids[1]);

    let all = listed(&sandbox, &[]).await;
    assert_eq!(
        all.iter().map(|it| &it["session"]).collect::<Vec<_>>(),
        [1, 2, 0].map(|at| &ids[at])
    );
    has(&all[0], json!({ "agent": "clerk", "title": "go", "messages": 4, "is_open": false }));
    assert_eq!(listed(&sandbox, &["--last", "1"]).await, all[..1]);
    assert_eq!(listed(&sandbox, &["--cwd", "other"]).await, all[1..2]);
    let (id, table) = (ids[1].as_str().unwrap(), sandbox.run(["sessions"]).await.stdout);
    assert!(
        table.lines().nth(1).is_some_and(|row| row.starts_with(id) && row.contains("clerk")),
        "{table}"
    );

    let shown = sandbox.run(["sessions", "show", id]).await.expect_code(0).stdout;
    assert_eq!(
        shown,
        "user:\n  go\nassistant:\n  one\nuser:\n  go\nassistant:\n  two␛[2J\n  user:\n"
    );
    assert_eq!(
        listed(&sandbox, &["show", id]).await[1],
        json!({ "role": "assistant", "text": "one" })
    );
    assert!(
        sandbox.run(["sessions", "show", "x"]).await.expect_code(2).stderr.contains("no session x")
    );
}

#[tokio::test]
async fn a_bad_agent_or_budget_is_refused_with_its_cause() {
    let sandbox = sandbox!();
    for (config, args, why) in [
        ("[agents.clerk]", &["--agent", "clark"][..], "no agent \"clark\"; the config has clerk"),
        ("[agents.'a b']", &[], "must be 1 to 64"),
        ("[agents.a]\ntools = ['shell(ls)']", &[], "no tool's name"),
        ("[agents.a]\nmodel = 'small'", &[], "PROVIDER::NAME"),
        ("[agents.a]\nbudget = 5", &[], "tokens = "),
        ("[agents.a]\nbudget.usd = -1", &[], "-1 dollars"),
        ("[agents.a]\ntool = []", &[], "tools"),
        ("", &["--budget-usd", "nan"], "an amount above 0"),
        ("", &["--budget-tokens", "-5"], "a whole number"),
    ] {
        sandbox.write_config(config);
        let refused = sandbox.run_script(TWO_ANSWERS, args).finish().await.expect_code(2);
        assert!(refused.stderr.contains(why), "{why}: {}", refused.stderr);
    }
}

#[tokio::test]
async fn a_detached_job_of_a_named_agent_is_stopped_without_its_config() {
    let sandbox = sandbox!();
    sandbox.write_config("[agents.clerk]");
    let script =
        shell_step(ENDLESS, "background = true, detached = true") + "[[step]]\nsay = 'left'";
    let mut run = sandbox.run_script(&script, &["--agent", "clerk"]);
    let job = run.until("held").await["jobs"][0].take();
    run.signal(Signal::TERM);
    run.finish().await;
    sandbox.run(["jobs", "stop", job.as_str().unwrap()]).await.expect_code(0);
    sandbox.wait_until_nothing_left().await;
}

fn answering(inputs: &[&str]) -> String {
    let step = |input| format!("[[step]]\ncall = [{{ tool = 'final_answer', input = {input} }}]\n");
    inputs.iter().map(step).collect()
}

#[tokio::test]
async fn an_answer_must_fit_the_schema() {
    let sandbox = sandbox!();
    let schema = json!({ "properties": { "score": { "type": "integer", "maximum": 10 } }, "required": ["score"] });
    sandbox.write("schema.json", format!("\u{feff}{schema:#}\r\n"));
    let run = async |inputs| {
        sandbox.run_script(&answering(inputs), &["--schema", "schema.json"]).finish().await
    };
    let fitted = run(&["{ score = 11 }", "{ score = 7 }"]).await.expect_code(0);
    has(&fitted.result(), json!({ "value": { "score": 7 }, "text": r#"{"score":7}"# }));
    let told = fitted.events_of("tool_result")[0]["output"]["error"]["message"].take();
    assert_eq!(told, "at /score, 11 is greater than the maximum of 10");

    let never = run(&["{}"; 9]).await.expect_code(1);
    has(&never.result(), json!({ "code": "invalid_argument", "released": "ended" }));
    assert!(never.stderr.contains(r#""score" is a required property"#), "{}", never.stderr);

    for (text, why) in [
        ("{", "it is not JSON"),
        (r#"{ "type": "integr" }"#, "not a usable JSON Schema"),
        (r##"{ "$ref": "#/$defs/none" }"##, "not a usable JSON Schema"),
    ] {
        sandbox.write("schema.json", text);
        let refused = run(&["{}"]).await.expect_code(2);
        assert!(
            refused.stderr.contains("schema.json") && refused.stderr.contains(why),
            "{}",
            refused.stderr
        );
    }
}
