//! `scopetree run`: one held query.

mod approver;
mod attach;
mod ceiling;
mod output;
mod prompt;
mod view;

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use scopetree_host::{Ceiling, Event, Events, Outcome, Query, QueryOptions, Released, Session};
use scopetree_host::{SessionId, SessionOptions, parse_duration};
use tokio::sync::Notify;

use self::approver::Approver;
use self::attach::Attachments;
use self::output::Output;
use self::prompt::Fallback;
use crate::app::{App, Setup};
use crate::backend::BackendArgs;
use crate::cli::at_least_one;
use crate::context::Context;
use crate::exit::{Exit, Failure};

/// How long a reader gets for the rest of the output, after a signal and the cleanup.
const LAST_WORDS: Duration = Duration::from_secs(2);

#[derive(Debug, Args)]
pub(crate) struct RunArgs {
    /// The question. Without one, or with -, it is read from stdin
    prompt: Option<String>,
    /// Add an image or a text file to the prompt, or - for stdin. It can be repeated
    #[arg(long, value_name = "FILE")]
    attach: Vec<PathBuf>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// How long background work may hold the answer: 30s, 1h30m, 0 or none [default: 10m]
    #[arg(long, value_name = "D", allow_hyphen_values = true)]
    ceiling: Option<Ceiling>,
    /// End the hold when the tasks have drained and no turn starts for this long
    #[arg(long, value_name = "D", value_parser = parse_duration, allow_hyphen_values = true)]
    drain_grace: Option<Duration>,
    /// What runs without asking: tools, commands such as 'shell(git status*)', or all
    #[arg(long, value_name = "RULE,...", value_parser = rules)]
    allow: Vec<Rules>,
    /// The most model calls that the prompt may lead to, subagents' included [default: 500 each]
    #[arg(long, value_name = "N", value_parser = at_least_one)]
    max_turns: Option<NonZeroU32>,
    /// Carry on a stored session. It needs no prompt
    #[arg(long, value_name = "SESSION")]
    resume: Option<String>,
    #[command(flatten)]
    backend: BackendArgs,
}

/// The rules of one `--allow`.
type Rules = Vec<String>;

/// Splits at the commas outside parentheses.
fn rules(text: &str) -> Result<Rules, scopetree_host::Error> {
    let mut depth = 0;
    let rules = text.split(|character| {
        depth += i32::from(character == '(') - i32::from(character == ')');
        character == ',' && depth == 0
    });
    let rules: Vec<_> = rules.map(str::to_owned).collect();
    scopetree_tools::Permissions::new().allow(&rules).validate().map(|()| rules)
}

pub(crate) async fn run(args: RunArgs, context: &Context) -> Result<Exit, Failure> {
    let output = Output::new(args.json);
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
    let allow =
        if args.backend.is_trusted() { Setup::allow_all().allow } else { args.allow.concat() };
    let loaded = Setup { allow, resume: resume.clone() }.load(context).await?;
    let choice = args.backend.choose(&loaded.config).await?;
    let ceiling = args.ceiling.map_or_else(ceiling::from_our_variable, |flag| Ok(Some(flag)))?;
    let fallback = match (&resume, choice.default_prompt()) {
        (Some(_), _) => Fallback::CarryOn,
        (None, Some(prompt)) => Fallback::Script(prompt),
        (None, None) => Fallback::None,
    };
    let attachments = Attachments::read(&args.attach).await?;
    let prompt = prompt::read(given, fallback).await? + &attachments.text;

    let app = App::start(context, loaded).await?;
    let settings = &app.settings;
    let ceiling = ceiling.or(settings.ceiling.map(|ceiling| ceiling.0));
    let mut hold =
        QueryOptions::new().ceiling(ceiling.unwrap_or_else(ceiling::from_claude_variable));
    if let Some(grace) = args.drain_grace.or(settings.drain_grace.map(|grace| grace.0)) {
        hold = hold.drain_grace(grace);
    }

    let approver = Approver::new(app.plugins.clone(), output.floor());
    let mut options = SessionOptions::new()
        .backend(choice.into_backend(&app))
        .approver(async move |request| approver.decide(request).await)
        .paused();
    if let Some(limit) = args.max_turns.or(settings.max_turns) {
        options = options.max_turns(limit.get());
    }
    let session = match &resume {
        Some(id) => app.location.resume(id, options).await?,
        None => app.location.open(options).await?,
    };
    let hold = attachments.add_images(&session, hold).await?;
    let events = session.events(session.cursor());
    let hold = hold.close_session().end_on_store_failure();
    let query = session.query_with(prompt, hold).await?;
    Ok(Started { app, session, query, events })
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
