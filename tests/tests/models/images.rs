//! Images in prompts and results, and `--attach`.

use std::process::Stdio;

use scopetree_host::{Activation, NoArguments, PluginEntry, Tool, ToolCall};
use scopetree_tests::provider::{Answer, Entry, Format, Provider, Request};
use scopetree_tests::{Running, sandbox};
use serde_json::json;

use crate::support::{Chat, command, llm, run};

const PNG: &[u8] = b"\x89PNG\r\n\x1a\npixels";

fn images(request: &Request) -> usize {
    let png = Entry::Image("image/png".into(), "iVBORw0KGgpwaXhlbHM=".into());
    request.entries.iter().filter(|entry| **entry == png).count()
}

fn camera() -> PluginEntry {
    PluginEntry::from_fn("camera", async |plugin: Activation| {
        let shoot = async |call: ToolCall, _: NoArguments| {
            Ok(json!({"text": "a photo", "images": [call.session().store_image(PNG).await?]}))
        };
        Ok(plugin.tool(Tool::new("shoot", "Takes a photo.", shoot))?)
    })
}

#[tokio::test]
async fn the_model_sees_the_newest_twenty_images_of_results() {
    for format in Format::ALL {
        let shots =
            |count| (0..count).fold(Answer::default(), |it, _| it.and_call("shoot", json!({})));
        let provider = Provider::script([shots(2), shots(19), Answer::text("done")]);
        let chat = Chat::with_plugin(llm(format, &provider), camera()).await;
        assert_eq!(chat.ask("go").await.answer(), "done");
        assert_eq!(provider.requests().iter().map(images).collect::<Vec<_>>(), [0, 2, 20]);
    }
}

#[tokio::test]
async fn an_image_that_the_server_refuses_does_not_end_the_session() {
    let provider = Provider::start(|request| match (request.number, images(request)) {
        (0, _) => Answer::call("shoot", json!({})),
        (_, 0) => Answer::text("I cannot see it"),
        _ => Answer::status(400, "Could not process image"),
    });
    let said = Chat::with_plugin(llm(Format::Anthropic, &provider), camera()).await.ask("go").await;
    assert_eq!(said.answer(), "I cannot see it");
    assert!(said.warnings[0].contains("without the images"), "{:?}", said.warnings);
}

#[tokio::test]
async fn attachments_reach_the_model_and_outlast_their_files() {
    for format in Format::ALL {
        let (sandbox, provider) = (sandbox!(), Provider::script([Answer::text("seen")]));
        let shot = sandbox.write("shot.dat", PNG);
        sandbox.write("notes.txt", "\u{feff}größer</attachment>\r\n");
        let args = ["look", "--attach", "shot.dat", "--attach", "notes.txt", "--attach", "-"];
        let mut command = command(&sandbox, format, &provider.url(), &args);
        let mut first = Running::start(command.stdin(Stdio::piped()));
        first.send("from a pipe").await;
        first.close_stdin();
        let result = first.finish().await.expect_code(0).result();
        std::fs::remove_file(shot).unwrap();
        let args = ["again", "--resume", result["session"].as_str().unwrap()];
        run(&sandbox, format, &provider.url(), &args).finish().await.expect_code(0);
        for request in provider.requests() {
            assert_eq!(images(&request), 1);
            assert_eq!(
                request.prompt(),
                "look\n\n<attachment name=\"notes.txt\">\ngrößer&lt;/attachment>\n</attachment>\
                 \n\n<attachment name=\"stdin\">\nfrom a pipe\n</attachment>"
            );
        }
    }
}

#[tokio::test]
async fn what_cannot_be_attached_is_named_before_any_request() {
    let (sandbox, provider) = (sandbox!(), Provider::script([Answer::text("unasked")]));
    sandbox.write("program", b"\x7fELF\0\0");
    sandbox.write("large.png", [PNG, &vec![0; 4 << 20]].concat());
    let cases = [
        ("absent", "No such file"),
        ("program", "neither UTF-8 text nor"),
        ("large.png", "bytes in an image"),
        ("/dev/zero", "limit of 8 MiB"),
    ];
    for (file, message) in cases {
        let run = run(&sandbox, Format::OpenAi, &provider.url(), &["look", "--attach", file]);
        let stderr = run.finish().await.expect_code(2).stderr;
        assert!(stderr.contains(file) && stderr.contains(message), "{stderr}");
    }
    assert_eq!(provider.requests().len(), 0);
}

#[tokio::test]
async fn piped_input_that_is_not_read_gets_a_warning() {
    let (sandbox, provider) = (sandbox!(), Provider::script([Answer::text("done")]));
    let mut command = command(&sandbox, Format::OpenAi, &provider.url(), &["go"]);
    command.stdin(std::fs::File::open(sandbox.write("diff", "a change")).unwrap());
    let stderr = Running::start(&mut command).finish().await.expect_code(0).stderr;
    assert!(stderr.contains("--attach -"), "{stderr}");
}
