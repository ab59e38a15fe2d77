//! A model provider on loopback that speaks Anthropic's and OpenAI's wire formats.
//!
//! It refuses what the real services refuse, such as a tool call with no result, and a test
//! whose provider refused a request fails when the provider is dropped.

mod answer;
mod read;
mod request;
mod schema;
mod stream;

use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use axum::Router;
use axum::body::Bytes;
use axum::extract::DefaultBodyLimit;
use axum::http::HeaderMap;
use axum::response::Response;
use axum::routing::post;
use axum::serve::ListenerExt;
use tokio::sync::oneshot;

use self::stream::Turn;
pub use answer::{Answer, End, Habit};
pub use request::{Entry, Request};

/// The only key that the provider accepts.
pub const KEY: &str = "dummy-key-for-tests";

/// A wire format.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// `POST /v1/messages`.
    Anthropic,
    /// `POST /v1/chat/completions`.
    OpenAi,
    /// `POST /v1/responses`.
    Responses,
}

impl Format {
    /// All of them.
    pub const ALL: [Self; 3] = [Self::Anthropic, Self::OpenAi, Self::Responses];

    /// A value for `--model`.
    pub fn model(self) -> &'static str {
        match self {
            Self::Anthropic => "anthropic::mock",
            Self::OpenAi => "openai::mock",
            Self::Responses => "openai-responses::mock",
        }
    }

    /// The variable to set to [`KEY`].
    pub fn key_variable(self) -> &'static str {
        match self {
            Self::Anthropic => "ANTHROPIC_API_KEY",
            Self::OpenAi | Self::Responses => "OPENAI_API_KEY",
        }
    }
}

/// The server. It has a thread of its own, so blocking and async tests can both use it.
#[derive(Debug)]
pub struct Provider {
    address: SocketAddr,
    log: Arc<Mutex<Log>>,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

#[derive(Debug, Default)]
struct Log {
    requests: Vec<Request>,
    refusals: Vec<String>,
    context: Option<usize>,
    overflows: usize,
}

impl Provider {
    /// Answers each valid request with what `model` makes of it.
    pub fn start(model: impl Fn(&Request) -> Answer + Send + Sync + 'static) -> Self {
        let (log, model) = (Arc::new(Mutex::new(Log::default())), Arc::new(model));
        let route = |format| {
            let (log, model) = (log.clone(), model.clone());
            post(move |headers: HeaderMap, body: Bytes| async move {
                serve(format, &headers, &body, &log, model.as_ref())
            })
        };
        let router = Router::new()
            .route("/v1/messages", route(Format::Anthropic))
            .route("/v1/chat/completions", route(Format::OpenAi))
            .route("/v1/responses", route(Format::Responses))
            .layer(DefaultBodyLimit::max(32 << 20));

        let listener = TcpListener::bind("127.0.0.1:0").expect("a loopback port");
        listener.set_nonblocking(true).expect("a non-blocking listener");
        let address = listener.local_addr().expect("the listener's address");
        let (stop, stopped) = oneshot::channel();
        let thread = std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.expect("a runtime").block_on(async {
                let listener = tokio::net::TcpListener::from_std(listener).expect("a listener");
                let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
                tokio::select! {
                    _ = axum::serve(listener, router).into_future() => {}
                    _ = stopped => {}
                }
            });
        });
        Self { address, log, running: Some((stop, thread)) }
    }

    /// Gives `answers` in order, and then repeats the last.
    pub fn script(answers: impl IntoIterator<Item = Answer>) -> Self {
        let answers: Vec<_> = answers.into_iter().collect();
        Self::start(move |request| answers[request.number.min(answers.len() - 1)].clone())
    }

    /// Refuses a request of more than `tokens`, at four bytes each, and reports each one's size.
    #[must_use]
    pub fn with_context(self, tokens: usize) -> Self {
        self.log.lock().unwrap().context = Some(tokens);
        self
    }

    /// How many requests were too long for the context. They do not fail the test.
    pub fn overflows(&self) -> usize {
        self.log.lock().unwrap().overflows
    }

    /// A value for `--base-url`.
    pub fn url(&self) -> String {
        format!("http://{}/v1/", self.address)
    }

    /// The valid requests so far.
    pub fn requests(&self) -> Vec<Request> {
        self.log.lock().unwrap().requests.clone()
    }

    /// Why requests were refused. Taking them keeps the drop from failing the test.
    pub fn take_refusals(&self) -> Vec<String> {
        std::mem::take(&mut self.log.lock().unwrap().refusals)
    }
}

impl Drop for Provider {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
        if !std::thread::panicking() {
            assert_eq!(self.take_refusals(), [""; 0], "the provider refused requests");
        }
    }
}

fn serve(
    format: Format,
    headers: &HeaderMap,
    body: &[u8],
    log: &Mutex<Log>,
    model: &dyn Fn(&Request) -> Answer,
) -> Response {
    let (name, expected) = match format {
        Format::Anthropic => ("x-api-key", KEY.to_owned()),
        Format::OpenAi | Format::Responses => ("authorization", format!("Bearer {KEY}")),
    };
    let given = headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let mut log = log.lock().unwrap();
    let number = log.requests.len();
    let (status, reason) = match Request::parse(format, number, headers, body) {
        _ if given != expected => (401, format!("incorrect API key provided: {given}")),
        Err(reason) => (400, format!("{reason:#}")),
        Ok(request) => {
            let tokens = body.len() / 4;
            let turn = Turn { number, prefix: request.prefix, tokens: log.context.map(|_| tokens) };
            if let Some(limit) = log.context.filter(|limit| tokens > *limit) {
                log.overflows += 1;
                return Answer::overflow(format, tokens, limit).into_response(format, turn);
            }
            log.requests.push(request.clone());
            drop(log);
            return model(&request).into_response(format, turn);
        }
    };
    log.refusals.push(reason.clone());
    Answer::status(status, reason).into_response(format, Turn::default())
}
