use std::borrow::Cow;
use std::time::Duration;

use jiff::{Span, SpanRelativeTo};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, de};
use serde_json::Value;

use super::{Error, shorten};

const EXAMPLES: &str = "write it like 500ms, 30s, 10m, 1h30m or 2 days";

/// Reads a duration such as `500ms`, `1h30m` or `2 days`, in any letter case.
///
/// A bare number other than `0` is refused, since its unit would be a guess.
///
/// ```
/// use scopetree_host::parse_duration;
/// assert_eq!(parse_duration("1H30M")?.as_secs(), 5400);
/// assert!(parse_duration("30").unwrap_err().to_string().contains("30s"));
/// # Ok::<_, scopetree_host::Error>(())
/// ```
pub fn parse_duration(text: &str) -> Result<Duration, Error> {
    let text = text.trim();
    let refuse =
        |why: &str| Error::invalid(format!("{:?} is not a duration: {why}", shorten(text, 64)));
    if text.starts_with('-') {
        return Err(refuse("it is negative"));
    }
    match text.parse::<f64>() {
        Ok(0.0) => return Ok(Duration::ZERO),
        Ok(number) if number.is_finite() => {
            return Err(refuse(&format!("it needs a unit, as in {number}s or {number}m")));
        }
        _ => {}
    }
    let span: Span = text.to_lowercase().parse().map_err(|_| refuse(EXAMPLES))?;
    let signed = span
        .to_duration(SpanRelativeTo::days_are_24_hours())
        .map_err(|_| refuse("months and years have no fixed length; use days"))?;
    signed.try_into().map_err(|_| refuse("it is negative"))
}

/// A duration among a tool's arguments: text for [`parse_duration`], or a number of seconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DurationArg(Duration);

impl From<DurationArg> for Duration {
    fn from(argument: DurationArg) -> Self {
        argument.0
    }
}

impl From<Duration> for DurationArg {
    fn from(duration: Duration) -> Self {
        Self(duration)
    }
}

impl<'de> Deserialize<'de> for DurationArg {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        if let Some(text) = value.as_str() {
            return parse_duration(text).map(Self).map_err(de::Error::custom);
        }
        let seconds = value.as_f64().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        seconds.map(Self).ok_or_else(|| {
            let value = value.to_string();
            de::Error::custom(format!("{} is not a duration: {EXAMPLES}", shorten(&value, 64)))
        })
    }
}

impl JsonSchema for DurationArg {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Duration".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": ["string", "number"] })
    }
}
