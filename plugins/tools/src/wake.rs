//! The tools with which an agent schedules its own wakes. The host keeps and fires them.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use jiff::Timestamp;
use schemars::JsonSchema;
use scopetree_host::{
    Activation, DurationArg, Error, Needs, NoArguments, Plugin, Tool, ToolCall, Wake, WakeSpec,
    async_trait,
};
use serde::Deserialize;
use serde_json::{Value, json};

/// The `wake` plugin: the tools `wake_schedule`, `wake_list` and `wake_cancel`.
///
/// Wakes belong to their session, so they outlast this plugin. See
/// [`Session::schedule`](scopetree_host::Session::schedule) for when they fire.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Wakes {}

impl Wakes {
    /// The plugin. It has no settings.
    pub fn new() -> Self {
        Self::default()
    }
}

#[async_trait]
impl Plugin for Wakes {
    fn id(&self) -> &str {
        "wake"
    }

    fn needs(&self) -> Option<Needs> {
        Some(Needs::nothing())
    }

    async fn activate(&self, plugin: Activation) -> anyhow::Result<()> {
        plugin.tool(Tool::new("wake_schedule", SCHEDULE, schedule))?;
        plugin.tool(Tool::new("wake_list", LIST, list))?;
        plugin.tool(Tool::new("wake_cancel", CANCEL, cancel))?;
        Ok(())
    }
}

const SCHEDULE: &str = "Has `prompt` sent to you later, as a new message: once (`after` or `at`) \
    or repeatedly (`cron`). Give exactly one of the three. Your answer does not wait for a wake. \
    If this session is closed when one is due, it arrives once the session is resumed. You need \
    no wake to hear of a background job's end.";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ScheduleArguments {
    /// What you will be told.
    prompt: String,
    /// A delay, such as "20m".
    after: Option<DurationArg>,
    /// A time with its offset, such as "2031-05-04T09:00:00+02:00". A past one fires at once.
    at: Option<String>,
    /// Minute, hour, day of month, month and day of week, such as "0 9 * * MON-FRI".
    cron: Option<String>,
    /// The IANA time zone of `cron`, such as "Europe/Oslo". Default: the system's.
    time_zone: Option<String>,
}

impl ScheduleArguments {
    fn into_spec(self) -> Result<WakeSpec, Error> {
        let Self { prompt, after, at, cron, time_zone } = self;
        if time_zone.is_some() && cron.is_none() {
            return Err(Error::invalid("`time_zone` goes only with `cron`"));
        }
        let spec = match (after, at, cron) {
            (Some(delay), None, None) => WakeSpec::after(delay.into(), prompt),
            (None, Some(time), None) => WakeSpec::at(parse_time(&time)?, prompt),
            // A sixth field would be read as seconds, and call the model sixty times too often.
            (None, None, Some(cron)) if cron.split_whitespace().count() > 5 => {
                return Err(Error::invalid(format!(
                    "`cron` takes five fields, not \"{cron:.64}\""
                )));
            }
            (None, None, Some(cron)) => WakeSpec::cron(cron, prompt),
            _ => return Err(Error::invalid("give exactly one of `after`, `at` and `cron`")),
        };
        Ok(match time_zone {
            Some(zone) => spec.time_zone(zone),
            None => spec,
        })
    }
}

fn parse_time(text: &str) -> Result<SystemTime, Error> {
    let time: Timestamp = text.trim().parse().map_err(|_| {
        Error::invalid(format!(
            "`at` needs a time with an offset, such as 2031-05-04T09:00:00Z, not \"{text:.64}\""
        ))
    })?;
    Ok(UNIX_EPOCH + Duration::from_millis(time.as_millisecond().try_into().unwrap_or(0)))
}

async fn schedule(call: ToolCall, arguments: ScheduleArguments) -> anyhow::Result<Value> {
    describe(&call.session().schedule(arguments.into_spec()?).await?)
}

const LIST: &str = "Lists your scheduled wakes, the next to fire first.";

async fn list(call: ToolCall, _: NoArguments) -> anyhow::Result<Value> {
    let wakes = call.session().wakes().iter().map(describe).collect::<Result<Vec<_>, _>>()?;
    Ok(json!({ "wakes": wakes }))
}

const CANCEL: &str = "Cancels a scheduled wake, and returns it.";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct CancelArguments {
    /// The wake's id.
    wake: String,
}

async fn cancel(call: ToolCall, arguments: CancelArguments) -> anyhow::Result<Value> {
    describe(&call.session().cancel_wake(arguments.wake.trim()).await?)
}

fn describe(wake: &Wake) -> anyhow::Result<Value> {
    let due = Timestamp::from_millisecond(wake.due_ms.try_into()?)?;
    Ok(json!({
        "wake": wake.id,
        "prompt": wake.prompt,
        "due": due.to_string(),
        "cron": wake.cron,
        "time_zone": wake.time_zone,
    }))
}
