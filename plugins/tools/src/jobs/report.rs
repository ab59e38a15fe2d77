//! A job's status and output, as the tools reply with them.

use std::{collections::HashMap, path::PathBuf};

use parking_lot::Mutex;
use scopetree_host::{
    Chunk, Error, Job, JobId, JobState, JobStatus, Output, Reply, Session, ToolCall, brief,
};
use serde::Serialize;

use super::search::{self, Found, Pattern};

/// How much text a reply holds unless the caller asks for another amount.
pub(super) const REPLY_BYTES: usize = 32 << 10;
/// A brief form may cut a longer text, since it shares its room with other jobs and with notices.
const SHORT_TEXT: usize = 4 << 10;

/// Which part of the output a reply shows.
#[derive(Debug)]
pub(super) enum Part {
    /// What the session has not read: its start while the job runs, and its end after that.
    /// If that is not all, the other end comes with it.
    Unread,
    /// The same without the other end.
    UnreadPiece,
    /// The end of what the session has not read.
    Latest,
    From(u64),
    Matching(u64, Pattern),
    Screen,
}

impl Part {
    pub(super) async fn screen_of(job: &Job) -> anyhow::Result<Self> {
        let message = format!("job {} has no screen; start one with stdin \"pty\"", job.id());
        Ok(job.output().screen().await?.map(|_| Self::Screen).ok_or(Error::invalid(message))?)
    }
}

/// How far each running job's `tail` has been shown, where that is past its read cursor.
#[derive(Default)]
struct ShownTails(Mutex<HashMap<JobId, u64>>);

impl ShownTails {
    fn note(session: &Session, job: &Job, cursor: u64) {
        let (live, tails) = (session.live_jobs(), session.extension::<Self>());
        let mut tails = tails.0.lock();
        tails.retain(|id, _| live.iter().any(|job| job.id() == id));
        tails.insert(job.id().clone(), cursor);
    }
}

/// Where the output begins that is newer than anything the session has seen of it.
pub(super) fn newest_seen(session: &Session, job: &Job) -> u64 {
    let tail = session.extension::<ShownTails>().0.lock().get(job.id()).copied();
    job.read_cursor().max(tail.unwrap_or(0))
}

/// A job's status and a piece of its output, which serialise as one flat object.
#[derive(Debug, Clone, Serialize)]
pub struct JobReport {
    #[serde(flatten)]
    status: JobStatus,
    #[serde(flatten)]
    pub(super) chunk: Chunk,
    log_path: Option<String>,
    /// Where the unread output that this reply passes over begins.
    #[serde(skip_serializing_if = "Option::is_none")]
    skipped_from: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output_error: Option<String>,
    #[serde(flatten)]
    extras: Extras,
}

/// Fields that few replies have. Most are there so that a brief form can be made of a long output.
#[derive(Debug, Clone, Default, Serialize)]
struct Extras {
    /// The start of the output that `skipped_from` points to.
    #[serde(skip_serializing_if = "Option::is_none")]
    head: Option<String>,
    /// The end of the output, when `text` is the start of a longer unread stretch.
    #[serde(skip_serializing_if = "Option::is_none")]
    tail: Option<String>,
    /// Where a long `text` starts.
    #[serde(skip_serializing_if = "Option::is_none")]
    cursor: Option<u64>,
    /// How much the call asked for, if that is more than a brief form usually has.
    #[serde(skip_serializing_if = "Option::is_none")]
    max_bytes: Option<usize>,
    /// Whether what `more` promises is the rest of a search.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    filtered: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    matched: Option<String>,
    /// The line of that match, unless a short `text` has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    matched_line: Option<String>,
    /// The directory that a `shell` call has moved the session to.
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
}

impl JobReport {
    /// The job's status when it started. Its notice is still sent, however soon it ends.
    pub fn started(job: &Job) -> Self {
        Self::as_started(job, job.status())
    }

    pub(crate) fn as_started(job: &Job, mut status: JobStatus) -> Self {
        if status.state.has_ended() {
            let JobStatus { job, kind, label, detached, containment, .. } = status;
            status = JobStatus::new(job, JobState::Running, label);
            (status.kind, status.detached, status.containment) = (kind, detached, containment);
        }
        Self::empty(status, job.output().log_path())
    }

    /// The job's status now, with up to 32 KiB of the output that the session has not read.
    ///
    /// If the job has ended this shows the end, and stands in for its notice.
    pub async fn unread(call: &ToolCall, job: &Job) -> Self {
        Self::read(call, job, Part::Unread, REPLY_BYTES).await
    }

    fn empty(status: JobStatus, log_path: Option<PathBuf>) -> Self {
        let log_path = log_path.map(|path| path.display().to_string());
        let (chunk, extras) = Default::default();
        Self { status, chunk, log_path, skipped_from: None, output_error: None, extras }
    }

    pub(super) fn with_asked_size(mut self, max_bytes: Option<usize>) -> Self {
        self.extras.max_bytes = max_bytes.filter(|bytes| *bytes > brief::PAGE_BYTES);
        self
    }

    pub(super) fn with_match(mut self, found: Option<Found>) -> Self {
        if let Some(Found { text, line }) = found {
            let is_shown = self.chunk.text.len() <= SHORT_TEXT && self.chunk.text.contains(&line);
            self.extras.matched = Some(text);
            self.extras.matched_line = (!is_shown).then_some(line);
        }
        self
    }

    pub(crate) fn with_directory(mut self, cwd: Option<PathBuf>) -> Self {
        self.extras.cwd = cwd.and_then(|cwd| cwd.into_os_string().into_string().ok());
        self
    }

    pub(super) async fn read(call: &ToolCall, job: &Job, part: Part, max_bytes: usize) -> Self {
        // The status comes first: if that shows an ending, the output is complete.
        let (status, output) = (job.status_async().await, job.output());
        let mut report = Self::empty(status, output.log_path());
        match report.fill(call.session(), job, &*output, part, max_bytes).await {
            Ok(()) if report.status.state.has_ended() => {
                report.status = call.report_async(job).await
            }
            Ok(()) => {}
            // What a command or a stop did must still be told.
            Err(error) => report.output_error = Some(format!("{error:#}")),
        }
        report
    }

    async fn fill(
        &mut self,
        session: &Session,
        job: &Job,
        output: &dyn Output,
        part: Part,
        max_bytes: usize,
    ) -> anyhow::Result<()> {
        // A brief form has said how to read what it left out, so that is not offered again.
        let is_brief = session.brief_wait().is_some();
        let unread = if is_brief { newest_seen(session, job) } else { job.read_cursor() };
        let both_ends = matches!(part, Part::Unread | Part::Latest);
        let (cursor, to_the_end) = match part {
            Part::Unread | Part::UnreadPiece => (unread, self.status.state.has_ended()),
            Part::Latest => (unread, true),
            Part::From(cursor) => (cursor, false),
            Part::Matching(cursor, pattern) => {
                self.chunk.next_cursor = cursor;
                self.chunk = search::grep(output, cursor, &pattern, max_bytes).await?;
                self.extras.filtered = self.chunk.more;
                return Ok(());
            }
            Part::Screen => {
                self.chunk = output.tail(0, 1).await?;
                self.chunk.text = output.screen().await?.unwrap_or_default();
                self.chunk.text.truncate(self.chunk.text.floor_char_boundary(max_bytes));
                job.mark_read(self.chunk.next_cursor);
                return Ok(());
            }
        };
        self.chunk.next_cursor = cursor;
        self.chunk = output.read(cursor, max_bytes).await?;
        if self.chunk.more && to_the_end {
            let start =
                std::mem::replace(&mut self.chunk, output.tail(cursor, max_bytes).await?).text;
            let head = &start[..start.floor_char_boundary(max_bytes / 8)];
            self.extras.head = both_ends.then(|| head.to_owned());
            self.skipped_from = Some(cursor);
        } else if self.chunk.more && both_ends {
            let tail = output.tail(cursor, max_bytes / 8 * 3).await?;
            ShownTails::note(session, job, tail.next_cursor);
            (self.extras.tail, self.extras.cursor) = (Some(tail.text), Some(cursor));
        } else if self.chunk.text.len() > SHORT_TEXT {
            self.extras.cursor = Some(cursor);
        }
        if cursor <= unread {
            job.mark_read(self.chunk.next_cursor);
        }
        Ok(())
    }
}

impl From<JobReport> for Reply {
    fn from(report: JobReport) -> Self {
        serde_json::json!(report).into()
    }
}
