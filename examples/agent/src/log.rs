//! Errors and warnings, on stderr. `SCOPETREE_LOG` takes a filter such as `debug` for more.
//!
//! A thread does the writing, so that a stalled stderr never blocks a cleanup.

use std::io::{IsTerminal, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use anstyle::AnsiColor;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::format::{DefaultFields, FormatFields, Writer};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use crate::console;
use crate::text::printable;

/// Libraries that log their failures also return them, so only ours speak by default, and the
/// exporter of traces, which has no caller.
const DEFAULT_FILTER: &str = "scopetree=warn,opentelemetry_sdk=warn";
const QUEUED_LINES: usize = 1024;
const FLUSH_DEADLINE: Duration = Duration::from_secs(2);

enum Request {
    Write(Level, String),
    Flush(mpsc::Sender<()>),
}

static QUEUE: OnceLock<mpsc::SyncSender<Request>> = OnceLock::new();
static DROPPED: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn install() {
    let (queue, requests) = mpsc::sync_channel(QUEUED_LINES);
    QUEUE.get_or_init(|| queue);
    std::thread::spawn(move || requests.into_iter().for_each(serve));
    let extra = std::env::var("SCOPETREE_LOG").unwrap_or_default();
    let filter = match extra.trim() {
        "" => DEFAULT_FILTER.to_owned(),
        extra => format!("scopetree_agent::exit=error,{extra}"),
    };
    let lines = Lines.with_filter(EnvFilter::new(filter));
    let subscriber = tracing_subscriber::registry().with(lines);
    #[cfg(feature = "otel")]
    let subscriber = subscriber.with(crate::otel::layer().unwrap_or_else(|error| {
        write(Level::WARN, &format!("traces are not exported: {error:#}"));
        None
    }));
    let _ = subscriber.try_init();
}

/// Waits briefly until what has been logged is written.
pub(crate) fn flush() {
    let (done, on_done) = mpsc::channel();
    if let Some(queue) = QUEUE.get().cloned() {
        // The queue may be full, and stay so.
        std::thread::spawn(move || queue.send(Request::Flush(done)));
        let _ = on_done.recv_timeout(FLUSH_DEADLINE);
    }
}

fn serve(request: Request) {
    match DROPPED.swap(0, Ordering::Relaxed) {
        0 => {}
        count => write(Level::WARN, &format!("{count} messages were dropped: stderr is too slow")),
    }
    match request {
        Request::Write(level, message) => write(level, &message),
        Request::Flush(done) => drop(done),
    }
}

fn write(level: Level, message: &str) {
    let (label, colour) = match level {
        Level::ERROR => ("error", AnsiColor::Red),
        Level::WARN => ("warning", AnsiColor::Yellow),
        Level::INFO => ("info", AnsiColor::Blue),
        _ => ("debug", AnsiColor::Blue),
    };
    let mut stderr = std::io::stderr();
    let style = console::style_for(&stderr, colour.on_default().bold());
    let room = if stderr.is_terminal() { console::make_room() } else { "" };
    let line = format!("{room}{style}{label}:{style:#} {}\n", printable(message));
    let _ = stderr.write_all(line.as_bytes());
}

struct Lines;

impl<S: Subscriber> Layer<S> for Lines {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (level, target) = (*event.metadata().level(), event.metadata().target());
        let export_failed = level <= Level::WARN && target.starts_with("opentelemetry");
        let mut message =
            String::from(if export_failed { "traces are not exported: " } else { "" });
        let _ = DefaultFields::new().format_fields(Writer::new(&mut message), event);
        let request = Request::Write(level, message);
        if QUEUE.get().is_some_and(|queue| queue.try_send(request).is_err()) {
            DROPPED.fetch_add(1, Ordering::Relaxed);
        }
    }
}
