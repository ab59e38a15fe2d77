//! `scopetree run`: one held query.

mod activity;
mod approver;
mod attach;
mod output;
mod prompt;
mod schema;
mod view;

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use scopetree_host::store::SessionQuery;
use scopetree_host::{Error, ErrorCode, SessionId, SessionOptions};
use scopetree_host::{Event, Events, Outcome, Query, Released, Session};
use tokio::sync::Notify;

use self::approver::Approver;
use self::attach::Attachments;
use self::output::{Format, Output};
use self::prompt::Fallback;
use super::limits::LimitArgs;
use crate::app::{App, Setup};
use crate::backend::BackendArgs;
use crate::context::Context;
use crate::exit::{Exit, Failure};

/// How long a reader gets for the rest of the output, after a signal and the cleanup.
const LAST_WORDS: Duration = Duration::from_secs(2);

#[derive(Debug, Default, Args)]
pub(crate) struct RunArgs {
    /// The question. Without one, or with -, it is read from stdin
    prompt: Option<String>,
    /// Add an image or a text file to the prompt, or - for stdin. It can be repeated
    #[arg(long, value_name = "FILE")]
    attach: Vec<PathBuf>,
    /// Print one JSON object per line
    #[arg(long)]
    json: bool,
    /// Print only the answer
    #[arg(long, short, conflicts_with = "json")]
    quiet: bool,
    #[command(flatten)]
    limits: LimitArgs,
    /// Carry on a stored session. It needs no prompt
    #[arg(long, value_name = "SESSION")]
    resume: Option<String>,
    /// Carry on this directory's newest session
    #[arg(long = "continue", conflicts_with = "resume")]
    resume_newest: bool,
    /// A JSON Schema that the answer must fit
    #[arg(long, value_name = "FILE")]
    schema: Option<PathBuf>,
    #[command(flatten)]
    backend: BackendArgs,
}

#[derive(Debug, Args)]
pub(crate) struct DemoArgs {
    /// Print one JSON object per line
    #[arg(long)]
    json: bool,
}

impl From<DemoArgs> for RunArgs {
    fn from(DemoArgs { json }: DemoArgs) -> Self {
        Self { json, backend: BackendArgs::demo(), ..Self::default() }
    }
}

pub(crate) async fn run(args: RunArgs, context: &Context) -> Result<Exit, Failure> {
    let output = Output::new(match (args.json, args.quiet) {
        (true, _) => Format::Json,
        (_, true) => Format::Answer,
        _ => Format::View,
    });
    let has_prompt_argument = args.prompt.is_some();
    let Started { app, session, query, events } =
        context.signals.or_stop(start(args, context, &output)).await??;
    let (reader_gone, cleaned_up) = (Notify::new(), tokio::sync::SetOnce::new());

    // This follows the session and not the output, so a stalled reader keeps nothing alive.
    let clean_up = async {
        tokio::select! {
            () = until_result(events) => {}
            () = reader_gone.notified() => {}
            _ = context.signals.wait() => {}
        }
        let closed = app.close().await;
        let _ = cleaned_up.set(());
        closed
    };
    let show = async {
        let shown = output.show(query, &session, &app.first_activation, cleaned_up.wait()).await;
        reader_gone.notify_one();
        shown.map_err(|error| Failure::failed(format!("cannot write to stdout: {error}")))
    };
    let give_up = async {
        let signal = context.signals.wait().await;
        cleaned_up.wait().await;
        tokio::time::sleep(LAST_WORDS).await;
        signal
    };
    let (closed, outcome) = tokio::select! {
        both = async { tokio::join!(clean_up, show) } => both,
        signal = give_up => return Ok(Exit::Signal(signal)),
    };
    if has_prompt_argument {
        attach::warn_of_unread_stdin();
    }
    let exit = outcome.map_or_else(Failure::report, |outcome| exit_for(&outcome));
    closed.map(|()| exit)
}

struct Started {
    app: App,
    session: Session,
    query: Query,
    events: Events,
}

async fn start(args: RunArgs, context: &Context, output: &Output) -> Result<Started, Failure> {
    let resume = args.resume.map(|id| SessionId::from(id.trim()));
    let given = args.backend.prompt(args.prompt)?;
    let is_given = given.as_ref().is_some_and(|prompt| prompt != "-");
    if attach::reads_stdin(&args.attach) && !is_given {
        return Err(Failure::usage("with `--attach -`, pass the prompt as an argument"));
    }
    let allow = args.limits.allow(&args.backend);
    let mut loaded =
        Setup { allow, resume: resume.clone(), ..Setup::default() }.load(context).await?;
    let choice = args.backend.choose(&loaded.config).await?;
    choice.warm_up(&context.scope);
    loaded.agents = args.backend.agents(&loaded.config.settings)?;
    let mut hold = args.limits.for_query(&loaded.config.settings)?.close_session();
    if let Some(path) = &args.schema {
        hold = hold.answer_format(schema::read(path).await?);
    }
    let fallback = match choice.default_prompt() {
        _ if resume.is_some() || args.resume_newest => Fallback::CarryOn,
        Some(prompt) => Fallback::Script(prompt),
        None => Fallback::None,
    };
    let attachments = Attachments::read(&args.attach).await?;
    let prompt = prompt::read(given, fallback).await? + &attachments.text;

    let app = App::start(context, loaded).await?;
    let approver = Approver::new(app.plugins.clone(), output.floor());
    let options = SessionOptions::new()
        .backend(choice.into_backend(&app))
        .approver(async move |request| approver.decide(request).await)
        .paused();
    let options = args.limits.for_session(options, args.backend.agent.as_deref(), &app.settings);
    let resume = if args.resume_newest { Some(newest_session(&app).await?) } else { resume };
    let session = match &resume {
        Some(id) => app.location.resume(id, options).await,
        None => app.location.open(options).await,
    };
    let session = session.map_err(blame_flags)?;
    let hold = attachments.add_images(&session, hold).await?;
    let events = session.events(session.cursor());
    let query = session.query_with(prompt, hold).await.map_err(blame_flags)?;
    Ok(Started { app, session, query, events })
}

async fn newest_session(app: &App) -> Result<SessionId, Failure> {
    let cwd = app.location.cwd();
    let newest =
        app.host.sessions(&SessionQuery::new().cwd(cwd).with_conversation().newest(1)).await?;
    let none = || Failure::usage(format!("there is no session to continue in {}", cwd.display()));
    newest.into_iter().next().map(|info| info.session).ok_or_else(none)
}

/// What the backend cannot do, such as keep to a budget in dollars, was asked for by a flag.
fn blame_flags(error: Error) -> Failure {
    if error.code() == ErrorCode::Unsupported { Failure::usage(error) } else { error.into() }
}

async fn until_result(mut events: Events) {
    while events.next().await.is_some_and(|(_, event)| !matches!(event, Event::Result(_))) {}
}

/// Also says on stderr why the query failed.
fn exit_for(outcome: &Outcome) -> Exit {
    let interrupted = outcome.released == Released::Interrupted;
    let error = outcome.is_error.then_some(&outcome.text).filter(|_| !interrupted);
    for message in error.into_iter().chain(outcome.error.iter().filter(|&it| Some(it) != error)) {
        Failure::failed(message).report();
    }
    match outcome.released {
        Released::Ceiling | Released::DrainGrace => Exit::Unsettled,
        _ if outcome.is_success() => Exit::Success,
        _ => Exit::Failed,
    }
}
