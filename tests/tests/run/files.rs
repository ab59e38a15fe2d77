//! Config and script files, as people save them and get them wrong.

use scopetree_tests::{Sandbox, sandbox};

const GOOD_SCRIPT: &str = "[[step]]\nsay = 'hi'\n";

/// The one line that refuses these files.
async fn refusal(sandbox: &Sandbox, config: impl AsRef<[u8]>, script: &str) -> String {
    sandbox.write_config(config);
    let done = sandbox.run_script(script, &[]).finish().await.expect_code(2);
    assert!(done.stdout.is_empty() && done.stderr.lines().count() == 1, "{done:?}");
    done.stderr
}

#[tokio::test]
async fn every_way_of_saving_gives_the_same_result() {
    let config = "ceiling = '10m'\n\n[[plugin]]\nid = 'audit'\npath = 'журнал/監査 é.jsonl'\n\n[[plugin]]\nid = 'shell'\n";
    let script = "[[step]]\n[[step.call]]\nname = 'größe'\ntool = 'shell'\n\
                  input.command = '''\necho 日本\necho 🦀'''\n[[step]]\nsay = '→ {{größe.text}}'\n";
    let ways: [fn(&str) -> Vec<u8>; 7] = [
        |text| text.into(),
        |text| text.replace('\n', "\r\n").into(),
        |text| text.replace('\n', "\r").into(),
        |text| format!("\u{feff}{}", text.trim_end()).into(),
        |text| {
            text.replace("]]\n", "]] \t\n  ")
                .replace(" = ", "\t=  ")
                .replace("'shell'", "' shell '")
                .replace("10m", " 10M ")
                .into()
        },
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ];
    for save in ways {
        let sandbox = sandbox!();
        sandbox.write("mes réglages/設定.toml", save(config));
        sandbox.write("脚本 1.toml", save(script));
        let args = [
            "run",
            "go",
            "--json",
            "--config",
            "mes réglages/設定.toml",
            "--script",
            "脚本 1.toml",
        ];
        assert_eq!(sandbox.run(args).await.expect_code(0).result()["text"], "→ 日本\n🦀");
        assert!(sandbox.wait_for_file("mes réglages/журнал/監査 é.jsonl").await.contains("🦀"));
    }
}

#[tokio::test]
async fn a_mistake_in_the_config_is_reported_with_its_line() {
    let sandbox = sandbox!();
    let cases = [
        ("# é\nceilling = '1s'", "line 2: unknown key `ceilling`; did you mean `ceiling`?"),
        (
            "\u{feff}\r\n\r\n[[plugins]]\r\nid = 'shell'",
            "line 3: unknown key `plugins`; did you mean `plugin`?",
        ),
        ("[[plugin]]\n\nid = 'shel'", "line 3: unknown plugin `shel`; did you mean `shell`?"),
        ("[[plugin]]\nid = 'zzz'", "line 2: unknown plugin `zzz`; expected one of permissions, "),
        ("[[plugin]]\nid = 'audit'\npth = 'a'", "line 3: unknown key `pth`; did you mean `path`?"),
        (
            "[[plugin]]\nid = 'permissions'\nalow = []",
            "line 3: unknown key `alow`; did you mean `allow`?",
        ),
        ("[[plugin]]\nid = 'permissions'\ndeny = ['a b']", "line 3: \"a b\" is not a rule"),
        ("[[plugin]]\nid = 'subagent'\nceiling = '1s'", "line 3: unknown key `ceiling`"),
        (
            "[[plugin]]\nid = 'jobs'\nextend = true",
            "line 3: unknown key `extend` in this table; move",
        ),
        ("\n[[plugin]]\nid = 'audit'", "line 2: missing key `path`"),
        ("\n[[plugin]]\npath = 'a'", "line 2: this plugin has no `id`"),
        ("[[plugin]]\nid = 5", "line 2: `id` must be a string"),
        ("[plugin]\nid = 'shell'", "line 1: write each plugin as a [[plugin]] table"),
        (
            "[[plugin]]\nid = 'jobs'\n[[plugin]]\nid = 'jobs'",
            "line 4: plugin `jobs` is listed twice",
        ),
        (
            "[[plugin]]\nid = 'permissions'\n[[plugin]]\nid = 'permissions'",
            "line 4: plugin `permissions` is listed twice",
        ),
        ("\nceiling = 30", "line 2: \"30\" is not a duration: it needs a unit"),
        ("\n\nceiling = '1s", "line 3: "),
    ];
    for (config, expected) in cases {
        let message = refusal(&sandbox, config, GOOD_SCRIPT).await;
        assert!(message.contains(&format!("config.toml: {expected}")), "{message}");
    }
    assert!(refusal(&sandbox, "ceiling\u{a0}= '1s'", GOOD_SCRIPT).await.contains("has a U+00A0"));
    assert!(refusal(&sandbox, b"\n# caf\xe9\n", GOOD_SCRIPT).await.contains("line 2 is not UTF-8"));
}

#[tokio::test]
async fn a_mistake_in_a_script_is_reported_with_its_line_before_anything_runs() {
    let sandbox = sandbox!();
    let call =
        "[[step]]\ncall = [{ name = 'build', tool = 'shell', input.command = 'touch ran' }]\n";
    let cases = [
        ("[[step]]\nsya = 'x'", "line 4: unknown key `sya`; did you mean `say`?"),
        (
            "[[step]]\nsay = 'x'\nrebuild = 'shel'",
            "line 5: unknown plugin `shel`; did you mean `shell`?",
        ),
        ("[[steps]]\nsay = 'x'", "line 3: unknown key `steps`; did you mean `step`?"),
        ("[[step]]\nsay = '{{biuld.text}}'", "line 4: unknown name `biuld`; did you mean `build`?"),
        (
            "[[step]]\nsay = 'x'\nafter = ['buil']",
            "line 5: unknown call name `buil`; did you mean `build`?",
        ),
        (
            "[[step]]\n[[step.call]]\ntool = 'x'\ninput.job = '{{zzz.job}}'",
            "line 6: unknown name `zzz`",
        ),
        ("[[step]]\nsay = 'x'\nwait = 5", "line 5: \"5\" is not a duration"),
        ("[[step]]\nwait = '1s'", "line 3: a step needs a `say` or a `call`"),
        ("[[step]]\n[[step.call]]\nname = 'x'", "line 4: missing key `tool`"),
        (call, "line 4: the name `build` is taken"),
        ("[[subagent]]\nprompt = 'x'", "line 4: this subagent has no [[subagent.step]]"),
    ];
    for (rest, expected) in cases {
        let message = refusal(&sandbox, "", &format!("{call}{rest}")).await;
        assert!(message.contains(&format!("script.toml: {expected}")), "{message}");
    }
    assert!(refusal(&sandbox, "", "").await.contains("the script has no [[step]]"));
    assert!(!sandbox.cwd().join("ran").exists());
}

#[tokio::test]
async fn oversized_and_deeply_nested_files_are_refused_at_the_stated_limits() {
    let sandbox = sandbox!();
    let nested = |depth| format!("a = {}{}", "[".repeat(depth), "]".repeat(depth));
    let cases = [
        ("#".repeat((1 << 20) + 1), "limit of 1 MiB"),
        (nested(33), "limit of 32 levels"),
        (nested(20_000), "limit of 32 levels"),
        (format!("a = {}1{}", "{a=".repeat(20_000), "}".repeat(20_000)), "limit of 32 levels"),
        (format!("{}a = 1", "a.".repeat(20_000)), "limit of 32 levels"),
        // Each part is within the parser's own limits, which multiply.
        (
            format!("a = {}1{}", format!("{{{}a=", "a.".repeat(70)).repeat(70), "}".repeat(70)),
            "limit of 32 levels",
        ),
    ];
    for (text, limit) in cases {
        assert!(refusal(&sandbox, &text, GOOD_SCRIPT).await.contains(limit));
        assert!(refusal(&sandbox, "", &text).await.contains(limit));
    }
    let endless = sandbox.run(["run", "go", "--script", "/dev/zero"]).await.expect_code(2);
    assert!(endless.stderr.contains("limit of 1 MiB"));
}

#[tokio::test]
async fn a_slip_in_an_id_key_a_value_or_a_denial_gets_the_nearest_match() {
    let (sandbox, script) = (sandbox!(), "[[step]]\nsay = 'x'");
    for (config, expected) in [
        ("[[plugin]]\nidd = 'shell'", "line 2: unknown key `idd`; did you mean `id`?"),
        ("[store]\ndurability = 'powr'", "line 2: unknown value `powr`; did you mean `power`?"),
    ] {
        let message = refusal(&sandbox, config, script).await;
        assert!(message.contains(expected), "{message}");
    }
    sandbox.write_config(
        "plugin = [{ id = 'permissions', deny = ['shel', 'Bash'] }, { id = 'shell' }]",
    );
    let stderr = sandbox.run_script(script, &[]).finish().await.expect_code(0).stderr;
    assert!(stderr.contains("did you mean `shell`?") && !stderr.contains("Bash"), "{stderr}");
}
