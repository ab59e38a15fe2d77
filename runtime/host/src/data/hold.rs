//! What holds a query's answer, and for how long.

use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{AnswerFormat, Image};
use crate::base::{Error, JobId, parse_duration};

/// Background work that a query waits for before its answer is final.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Task {
    /// A job's id, or the backend's own id for the task.
    pub id: JobId,
    /// What it is.
    pub label: String,
}

impl Task {
    /// A task with this id.
    pub fn new(id: impl Into<JobId>, label: impl Into<String>) -> Self {
        Self { id: id.into(), label: label.into() }
    }
}

/// How long a query may hold back its answer while it waits for background work.
///
/// The time counts from the first held answer, and never restarts. It parses from a
/// [duration](parse_duration) or `none`. The default is 10 minutes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ceiling {
    /// This long. Zero does not wait.
    After(Duration),
    /// For as long as it takes.
    Unlimited,
}

impl Default for Ceiling {
    fn default() -> Self {
        Self::After(Duration::from_secs(600))
    }
}

impl From<Duration> for Ceiling {
    fn from(limit: Duration) -> Self {
        Self::After(limit)
    }
}

impl FromStr for Ceiling {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if text.trim().eq_ignore_ascii_case("none") {
            return Ok(Self::Unlimited);
        }
        parse_duration(text).map(Self::After)
    }
}

/// The options of one [query](crate::Session::query_with), such as how long it waits for background
/// work.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct QueryOptions {
    pub(crate) ceiling: Ceiling,
    pub(crate) drain_grace: Option<Duration>,
    pub(crate) closes_session: bool,
    pub(crate) ends_on_store_failure: bool,
    pub(crate) images: Vec<Image>,
    pub(crate) format: Option<AnswerFormat>,
}

impl QueryOptions {
    /// A ceiling of 10 minutes, and no drain grace.
    pub fn new() -> Self {
        Self::default()
    }

    /// When this runs out, the turn and the tasks are stopped and the held answer is released.
    pub fn ceiling(mut self, ceiling: impl Into<Ceiling>) -> Self {
        self.ceiling = ceiling.into();
        self
    }

    /// Releases the held answer once all tasks have ended and no turn has begun for this long.
    pub fn drain_grace(mut self, grace: Duration) -> Self {
        self.drain_grace = Some(grace);
        self
    }

    /// Closes the session when this query ends. The outcome [lists](crate::Outcome::stopped) the
    /// services that the close stops.
    pub fn close_session(mut self) -> Self {
        self.closes_session = true;
        self
    }

    /// Ends the hold if a job's ending cannot be stored within the store deadline. Without this,
    /// the answer is held until the store recovers or the ceiling runs out.
    pub fn end_on_store_failure(mut self) -> Self {
        self.ends_on_store_failure = true;
        self
    }

    /// Asks for an answer in this format, which becomes the outcome's [`value`](crate::Outcome::value).
    ///
    /// A query whose answer never fits ends with [`InvalidArgument`](crate::ErrorCode::InvalidArgument).
    pub fn answer_format(mut self, format: AnswerFormat) -> Self {
        self.format = Some(format);
        self
    }

    /// Adds an image to the prompt. It comes from this session's
    /// [`store_image`](crate::Session::store_image).
    pub fn image(mut self, image: Image) -> Self {
        self.images.push(image);
        self
    }
}

/// What keeps a query open although it has an answer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HoldInfo {
    /// The live tasks. If there are none, it waits for a turn.
    pub tasks: Vec<Task>,
    /// How long the ceiling has left, if there is one.
    pub ceiling_left_ms: Option<u64>,
}
