//! A job's status and output, as the tools reply with them.

use std::path::PathBuf;

use regex::Regex;
use scopetree_host::{Chunk, Job, JobState, JobStatus, Output, Reply, ToolCall};
use serde::Serialize;

use super::search;

/// How much text a reply holds unless the caller asks for another amount.
pub(super) const REPLY_BYTES: usize = 32 << 10;

/// Which part of the output a reply shows.
#[derive(Debug)]
pub(super) enum Part {
    /// What the session has not read: its start while the job runs, and its end after that.
    Unread,
    /// The end of what the session has not read.
    Latest,
    From(u64),
    Matching(u64, Regex),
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
}

impl JobReport {
    /// The job as it stood when it started. However soon it ends, a notice tells of that.
    pub fn started(job: &Job) -> Self {
        let mut status = job.status();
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
        Self { status, chunk: Chunk::default(), log_path, skipped_from: None, output_error: None }
    }

    pub(super) async fn read(call: &ToolCall, job: &Job, part: Part, max_bytes: usize) -> Self {
        // The status comes first: if that shows an ending, the output is complete.
        let (status, output) = (job.status(), job.output());
        let mut report = Self::empty(status, output.log_path());
        match report.fill(job, &*output, part, max_bytes).await {
            Ok(()) if report.status.state.has_ended() => report.status = call.report(job),
            Ok(()) => {}
            // What a command or a stop did must still be told.
            Err(error) => report.output_error = Some(format!("{error:#}")),
        }
        report
    }

    async fn fill(
        &mut self,
        job: &Job,
        output: &dyn Output,
        part: Part,
        max_bytes: usize,
    ) -> anyhow::Result<()> {
        let unread = job.read_cursor();
        let (cursor, to_the_end) = match part {
            Part::Unread => (unread, self.status.state.has_ended()),
            Part::Latest => (unread, true),
            Part::From(cursor) => (cursor, false),
            Part::Matching(cursor, pattern) => {
                self.chunk.next_cursor = cursor;
                self.chunk = search::grep(output, cursor, &pattern, max_bytes).await?;
                return Ok(());
            }
        };
        self.chunk.next_cursor = cursor;
        self.chunk = output.read(cursor, max_bytes).await?;
        if to_the_end && self.chunk.more {
            self.chunk = output.tail(cursor, max_bytes).await?;
            self.skipped_from = Some(cursor);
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
