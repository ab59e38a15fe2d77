use std::time::Duration;

use scopetree_host::schemars::JsonSchema;
use scopetree_host::testing::TestHost;
use scopetree_host::{Activation, Agent, Event, Outcome, PluginEntry};
use scopetree_host::{Session, SessionOptions, Tool};
use scopetree_llm::{KEY_VARIABLES, Llm, LlmBuilder};
use scopetree_tests::provider::{Answer, Format, KEY, Provider};
use scopetree_tests::{Running, Sandbox};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::process::Command;

pub(crate) fn llm(format: Format, provider: &Provider) -> LlmBuilder {
    llm_at(format, &provider.url())
}

pub(crate) fn llm_at(format: Format, url: &str) -> LlmBuilder {
    Llm::builder(format.model()).base_url(url).key(KEY).first_backoff(Duration::from_millis(1))
}

/// A loopback port that refuses connections, and that nobody else can take while this lives.
pub(crate) fn closed_port() -> (tokio::net::TcpSocket, String) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let url = format!("http://{}/v1/", socket.local_addr().unwrap());
    (socket, url)
}

#[derive(Deserialize, JsonSchema)]
#[schemars(crate = "scopetree_host::schemars")]
struct Echo {
    #[serde(default)]
    say: String,
}

pub(crate) fn echoes(names: &'static [&'static str]) -> PluginEntry {
    let activate = async move |plugin: Activation| {
        for name in names {
            plugin.tool(Tool::new(*name, "Echoes.", async |_, echo: Echo| Ok(echo.say)))?;
        }
        Ok(())
    };
    PluginEntry::from_fn("echo", activate).revision(names.join(" "))
}

/// `scopetree run --json` on the provider at `url`.
pub(crate) fn command(sandbox: &Sandbox, format: Format, url: &str, args: &[&str]) -> Command {
    with_keys(sandbox, &[&["--model", format.model(), "--base-url", url], args].concat())
}

pub(crate) fn run(sandbox: &Sandbox, format: Format, url: &str, args: &[&str]) -> Running {
    Running::start(&mut command(sandbox, format, url, args))
}

/// For a test that names the model and its URL in its own way.
pub(crate) fn start(sandbox: &Sandbox, args: &[&str], env: &[(&str, &str)]) -> Running {
    // Were the URL ignored, the request would end at this proxy, and not reach the vendor.
    let proxy = ("HTTPS_PROXY", "http://127.0.0.1:0");
    Running::start(with_keys(sandbox, args).envs(env.iter().copied().chain([proxy])))
}

fn with_keys(sandbox: &Sandbox, args: &[&str]) -> Command {
    let mut command = sandbox.command(["run", "--json"].iter().chain(args));
    command.envs(KEY_VARIABLES.iter().map(|variable| (variable, KEY)));
    command
}

pub(crate) fn shell(command: &str) -> Answer {
    Answer::call("shell", json!({ "command": command }))
}

/// A session whose tools, `echo` and `web_search`, return their `say` argument.
pub(crate) struct Chat {
    pub(crate) test: TestHost,
    pub(crate) session: Session,
}

pub(crate) struct Said {
    pub(crate) outcome: Outcome,
    /// Since the last retry.
    pub(crate) pieces: Vec<String>,
    pub(crate) warnings: Vec<String>,
    /// The events that are neither text nor warnings.
    pub(crate) events: Vec<Event>,
}

impl Chat {
    pub(crate) async fn open(llm: LlmBuilder) -> Self {
        Self::with_plugin(llm, echoes(&["echo", "web_search"])).await
    }

    pub(crate) async fn with_plugin(llm: LlmBuilder, plugin: PluginEntry) -> Self {
        let test = TestHost::start([plugin]).await;
        Self { session: test.agent(llm.build().unwrap()).await, test }
    }

    pub(crate) async fn switch_to(&mut self, llm: LlmBuilder) {
        self.session.close().await.unwrap();
        let options = SessionOptions::new().backend(Agent::new(llm.build().unwrap()));
        self.session = self.test.location().resume(self.session.id(), options).await.unwrap();
    }

    pub(crate) async fn ask(&self, prompt: &str) -> Said {
        let mut query = self.session.query(prompt).await.unwrap();
        let (mut pieces, mut warnings, mut events) = (Vec::new(), Vec::new(), Vec::new());
        loop {
            match query.next().await.expect("a result") {
                Event::Text { text, .. } => pieces.push(text),
                Event::Warning { message, .. } => warnings.push(message),
                Event::Result(outcome) => {
                    return Said { outcome: *outcome, pieces, warnings, events };
                }
                retry @ Event::Retry { .. } => {
                    pieces.clear();
                    events.push(retry);
                }
                other => events.push(other),
            }
        }
    }
}

impl Said {
    pub(crate) fn retries(&self) -> usize {
        self.events.iter().filter(|event| matches!(event, Event::Retry { .. })).count()
    }

    /// The arguments of the calls that ran.
    pub(crate) fn calls(&self) -> Vec<&Value> {
        let inputs = self.events.iter().filter_map(|event| match event {
            Event::ToolCall { input, .. } => Some(input),
            _ => None,
        });
        inputs.collect()
    }

    #[track_caller]
    pub(crate) fn answer(&self) -> &str {
        assert!(self.outcome.is_success(), "{:?}", self.outcome);
        &self.outcome.text
    }

    #[track_caller]
    pub(crate) fn expect_error(&self, part: &str) -> &str {
        let Outcome { is_error, text, .. } = &self.outcome;
        assert!(*is_error && text.contains(part), "wanted {part:?} in {:?}", self.outcome);
        text
    }
}

pub(crate) async fn ask_once(llm: LlmBuilder) -> Said {
    Chat::open(llm).await.ask("go").await
}
