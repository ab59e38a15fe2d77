//! `scopetree sessions`. It only reads the store, so it starts no host.

use std::num::NonZeroU32;
use std::time::Duration;

use clap::{Args, Subcommand};
use scopetree_host::store::{MemoryStore, SessionQuery, Store};
use scopetree_host::{Message, SessionInfo};

use crate::cli::at_least_one;
use crate::config::StoreSettings;
use crate::console;
use crate::context::Context;
use crate::exit::{Exit, Failure};
use crate::listing::{json_line, print, table_lines};
use crate::text::{brief, one_line, printable};

/// For a file or a pipe.
const DEFAULT_COLUMNS: usize = 240;

#[derive(Debug, Args)]
pub(crate) struct SessionsArgs {
    /// Print one JSON object per line
    #[arg(long, global = true)]
    json: bool,
    /// List only the newest N. With --cwd, only that directory's are listed
    #[arg(long, value_name = "N", value_parser = at_least_one)]
    last: Option<NonZeroU32>,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Debug, Subcommand)]
enum Action {
    /// Print a session's conversation
    Show { id: String },
}

pub(crate) async fn run(args: SessionsArgs, context: &Context) -> Result<Exit, Failure> {
    let work = async {
        let store: Box<dyn Store> = match context.state_dir()?.join("store.db").try_exists() {
            // An empty store answers the same, and looking creates nothing.
            Ok(false) => Box::new(MemoryStore::new()),
            _ => Box::new(context.open_store(&StoreSettings::default()).await?),
        };
        let text = match &args.action {
            None => list(&*store, &args, context).await?,
            Some(Action::Show { id }) => show(&*store, id, args.json, context).await?,
        };
        print(text).await
    };
    context.signals.or_stop(work).await.unwrap_or_else(|signal| Ok(Exit::Signal(signal)))
}

async fn list(
    store: &dyn Store,
    args: &SessionsArgs,
    context: &Context,
) -> Result<String, Failure> {
    let mut query = SessionQuery::new();
    query.newest = args.last.map(|count| count.get() as usize);
    // A directory that is gone may still have sessions.
    query.cwd = context.common.cwd.as_ref().map(|dir| dir.canonicalize().unwrap_or(dir.clone()));
    let mut sessions = Vec::new();
    for record in store.sessions(&query).await? {
        sessions.push(SessionInfo::read(store, record).await?);
    }
    if args.json {
        return Ok(sessions.iter().map(json_line).collect::<Result<_, _>>()?);
    }
    if sessions.is_empty() {
        let state = context.state_dir()?;
        return Ok(one_line(&format!("no sessions in {}", state.display()), usize::MAX) + "\n");
    }
    let now_ms = jiff::Timestamp::now().as_millisecond().unsigned_abs();
    let header = ["SESSION", "USED", "AGENT", "TOKENS", "DIRECTORY", "TITLE"].map(String::from);
    let rows = sessions.iter().map(|session| cells(session, now_ms).to_vec());
    let rows: Vec<_> = [header.to_vec()].into_iter().chain(rows).collect();
    let lines = table_lines(&rows, console::columns().unwrap_or(DEFAULT_COLUMNS));
    Ok(lines.join("\n") + "\n")
}

fn cells(info: &SessionInfo, now_ms: u64) -> [String; 6] {
    let age = brief(Duration::from_millis(now_ms.saturating_sub(info.used_ms)));
    let tokens = info.usage.input_tokens.saturating_add(info.usage.output_tokens);
    let cost = info.usage.cost_usd.map(|usd| format!(" (${usd:.2})")).unwrap_or_default();
    let directory = info.cwd.file_name().unwrap_or(info.cwd.as_os_str());
    [
        info.session.to_string(),
        if info.is_open { "open".to_owned() } else { format!("{age} ago") },
        info.agent.clone().unwrap_or("-".to_owned()),
        format!("{tokens}{cost}"),
        one_line(&directory.to_string_lossy(), 24),
        info.title.clone().unwrap_or_default(),
    ]
}

async fn show(
    store: &dyn Store,
    id: &str,
    json: bool,
    context: &Context,
) -> Result<String, Failure> {
    let Some(record) = store.session(&id.trim().into()).await? else {
        let (id, state) = (one_line(id, 64), context.state_dir()?);
        return Err(Failure::usage(format!("there is no session {id} in {}", state.display())));
    };
    let messages = store.messages(&record.id, 0).await?;
    if json {
        return Ok(messages.iter().map(json_line).collect::<Result<_, _>>()?);
    }
    Ok(messages.iter().map(render).collect())
}

/// Each text is indented under its heading, so that none can pass for another message.
fn render(message: &Message) -> String {
    let part = |heading: &str, text: &str| match text.trim() {
        "" => String::new(),
        text => format!("{}\n  {}\n", one_line(heading, 80), printable(text).replace('\n', "\n  ")),
    };
    match message {
        Message::User { text, images, .. } => {
            let prompt = message.prompt().unwrap_or_default();
            let images: String =
                images.iter().map(|it| format!("\n[{}]", it.media_type())).collect();
            part("host:", &text[..text.len() - prompt.len()])
                + &part("user:", &(prompt.to_owned() + &images))
        }
        Message::Assistant { text, calls, .. } => {
            let calls =
                calls.iter().map(|it| part(&format!("→ {}", it.tool), &it.input.to_string()));
            part("assistant:", text) + &calls.collect::<String>()
        }
        Message::ToolResult { tool, output, is_error, .. } => {
            part(&format!("← {tool}"), &scopetree_host::brief::result(tool, output, *is_error))
        }
        _ => String::new(),
    }
}
