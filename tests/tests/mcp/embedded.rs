//! Both halves as a library. Closing a `TestHost` fails if a task of rmcp's is left.

use std::time::Duration;

use futures::future::join;
use scopetree_host::testing::TestHost;
use scopetree_host::{Activation, ErrorCode, NoArguments, PluginEntry, Tool};
use scopetree_mcp::{McpPlugin, Server};
use scopetree_tools::Permissions;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, DuplexStream};

use crate::plugins::GREETING;

fn tools() -> PluginEntry {
    PluginEntry::from_fn("tools", async |plugin: Activation| {
        plugin.tool(Tool::new("hang", "é".repeat(2000), async |_, _: NoArguments| {
            std::future::pending::<anyhow::Result<()>>().await
        }))?;
        let own = async |_, _: NoArguments| Ok(json!({ "notices": ["mine"] }));
        Ok(plugin.tool(Tool::new("own", "Has notices.", own))?)
    })
}

struct Client(BufReader<DuplexStream>);

impl Client {
    async fn send(&mut self, id: u64, method: &str, params: Value) {
        let request = json!({ "jsonrpc": "2.0", "id": id, "method": method, "params": params });
        self.0.write_all(format!("{request}\n").as_bytes()).await.unwrap();
    }

    async fn result(&mut self) -> Value {
        let mut line = String::new();
        self.0.read_line(&mut line).await.unwrap();
        serde_json::from_str::<Value>(&line).unwrap()["result"].take()
    }

    async fn greet(&mut self) {
        let info = json!({ "name": "test", "version": "1" });
        let hello =
            json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": info });
        self.send(0, "initialize", hello).await;
        self.result().await;
    }
}

fn connect(test: &TestHost) -> (Client, impl Future<Output = ()> + use<>) {
    let (ours, theirs) = tokio::io::duplex(4096);
    let (input, output) = tokio::io::split(theirs);
    let serve = Server::new(test.session().clone()).serve(input, output);
    (Client(BufReader::new(ours)), async { serve.await.unwrap() })
}

#[tokio::test(start_paused = true)]
async fn a_long_description_is_cut_and_a_tools_own_notices_are_kept() {
    let test = TestHost::start([tools()]).await;
    let (mut client, serve) = connect(&test);
    join(serve, async move {
        client.greet().await;
        client.send(1, "tools/list", json!({})).await;
        assert_eq!(client.result().await["tools"][0]["description"], "é".repeat(1023) + "…");
        client.send(2, "tools/call", json!({ "name": "own" })).await;
        let expected = json!({ "notices": [], "tool_notices": ["mine"] });
        assert_eq!(client.result().await["structuredContent"], expected);
    })
    .await;
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn dropping_the_server_or_closing_its_session_ends_its_calls() {
    for drops in [true, false] {
        let test = TestHost::start([tools()]).await;
        let (mut client, serve) = connect(&test);
        let mut serve = Box::pin(serve);
        let call = async {
            client.greet().await;
            client.send(1, "tools/call", json!({ "name": "hang" })).await;
            tokio::time::sleep(Duration::from_secs(3600)).await;
        };
        tokio::select! {
            () = &mut serve => panic!("the server ended by itself"),
            () = call => {}
        }
        match drops {
            true => drop(serve),
            false => join(serve, test.session().close()).await.1.unwrap(),
        }
        let code = if drops { "closed" } else { "cancelled" };
        assert_eq!(client.result().await["structuredContent"]["error"]["code"], code);
        test.close().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_that_never_reads_is_not_read_from() {
    let test = TestHost::start([tools()]).await;
    let (mut client, serve) = connect(&test);
    join(serve, async move {
        client.greet().await;
        let mut sent = 0;
        let limit = Duration::from_secs(1);
        while tokio::time::timeout(limit, client.send(sent, "ping", json!({}))).await.is_ok() {
            sent += 1;
            assert!(sent < 3000, "the replies pile up");
        }
        assert!(sent > 1024);
    })
    .await;
    test.close().await;
}

#[tokio::test]
async fn a_servers_tools_need_permission() {
    let script =
        format!(r#"{GREETING} answer '{{"content":[{{"type":"text","text":"ouch"}}]}}'; cat"#);
    let server = PluginEntry::new(McpPlugin::new("sh", "sh").arg("-c").arg(script));
    let test = TestHost::start([Permissions::new().into(), server.clone()]).await;
    assert_eq!(test.call("sh__poke", json!({})).await.error_code(), Some(ErrorCode::Denied));
    test.rebuild([PluginEntry::new(Permissions::new().allow(["sh__*"])).revision("2"), server])
        .await;
    assert_eq!(test.call("sh__poke", json!({})).await.output, json!({ "text": "ouch" }));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn large_replies_do_not_pile_up_for_a_client_that_is_not_reading() {
    let large = PluginEntry::from_fn("large", async |plugin: Activation| {
        let text = async |_, _: NoArguments| Ok("x".repeat(4 << 20));
        Ok(plugin.tool(Tool::new("large", "Has 4 MiB.", text))?)
    });
    let test = TestHost::start([large]).await;
    let (ours, theirs) = tokio::io::duplex(4096);
    let (input, output) = tokio::io::split(theirs);
    let serve = Server::new(test.session().clone()).brief().serve(input, output);
    let mut client = Client(BufReader::new(ours));
    let (served, ()) = join(serve, async move {
        client.greet().await;
        for (ids, expected_refusals) in [(1..=20, 4), (21..=36, 0)] {
            for id in ids.clone() {
                client.send(id, "tools/call", json!({ "name": "large" })).await;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
            let mut refusals = 0;
            for _ in ids {
                refusals +=
                    usize::from(client.result().await.to_string().contains("limit_reached"));
            }
            assert_eq!(refusals, expected_refusals);
        }
    })
    .await;
    served.unwrap();
    test.close().await;
}
