use std::time::Duration;

use scopetree_host::schemars::JsonSchema;
use scopetree_host::testing::TestHost;
use scopetree_host::{Activation, Agent, Event, Outcome, PluginEntry};
use scopetree_host::{Session, SessionOptions, Tool};
use scopetree_llm::{Llm, LlmBuilder};
use scopetree_tests::provider::{Format, KEY, Provider};
use serde::Deserialize;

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

/// A session whose tools, `echo` and `web_search`, return their `say` argument.
pub(crate) struct Chat {
    test: TestHost,
    pub(crate) session: Session,
}

pub(crate) struct Said {
    pub(crate) outcome: Outcome,
    pub(crate) pieces: Vec<String>,
    pub(crate) warnings: Vec<String>,
}

impl Chat {
    pub(crate) async fn open(llm: LlmBuilder) -> Self {
        let echo = PluginEntry::from_fn("echo", async |plugin: Activation| {
            for name in ["echo", "web_search"] {
                plugin.tool(Tool::new(name, "Echoes.", async |_, echo: Echo| Ok(echo.say)))?;
            }
            Ok(())
        });
        let test = TestHost::start([echo]).await;
        Self { session: test.agent(llm.build().unwrap()).await, test }
    }

    pub(crate) async fn switch_to(&mut self, llm: LlmBuilder) {
        self.session.close().await.unwrap();
        let options = SessionOptions::new().backend(Agent::new(llm.build().unwrap()));
        self.session = self.test.location().resume(self.session.id(), options).await.unwrap();
    }

    pub(crate) async fn ask(&self, prompt: &str) -> Said {
        let mut query = self.session.query(prompt).await.unwrap();
        let (mut pieces, mut warnings) = (Vec::new(), Vec::new());
        loop {
            match query.next().await.expect("a result") {
                Event::Text { text, .. } => pieces.push(text),
                Event::Warning { message, .. } => warnings.push(message),
                Event::Result(outcome) => return Said { outcome: *outcome, pieces, warnings },
                _ => {}
            }
        }
    }
}

impl Said {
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
