//! Storing a job's ending, which is its notice too, and only then letting anyone see it
//! (invariant 6).

use std::pin::pin;

use scopetree::Scope;
use tokio::time::Instant;

use super::{Conclusion, Observer};
use crate::base::{Error, shorten, within};
use crate::job::Ending;
use crate::store::{JobRecord, Write};

const TAIL_BYTES: usize = 4 << 10;
const ANSWER_BYTES: usize = 1 << 20;

impl Observer {
    pub(super) async fn conclude(
        &self,
        scope: &Scope,
        conclusion: Conclusion,
        may_have_files: bool,
    ) -> anyhow::Result<()> {
        let Conclusion { ending, starts_turn } = conclusion;
        let mut record = self.last_record(scope, ending).await;
        if may_have_files {
            record.file_bytes = self.env().size_of_files(self.job.id()).await;
        }
        if let Some((session, heir)) = record.subagent_session().zip(self.heir.as_ref()) {
            // The subagent stays live until its heirs are, so no query can settle in between.
            Box::pin(self.settle_orphans(&**heir, scope, &session)).await?;
        }
        let store = async {
            let _front = self.job.lane().front().await;
            self.env().commit_until_stored(&[Write::PutJob(record.clone().into())]).await
        };
        self.reporting_delay(pin!(store)).await?;
        let _evicted =
            self.core.state.update(|state| state.job_ended(&self.job, record, starts_turn));
        Ok(())
    }

    async fn last_record(&self, scope: &Scope, ending: Ending) -> JobRecord {
        let mut status = self.job.status_async().await;
        ending.apply_to(&mut status);
        let text = match ending.text {
            Some(text) => shorten(&text, ANSWER_BYTES).into_owned(),
            None => Box::pin(self.tail(scope)).await,
        };
        JobRecord { status, text, ..self.job.record() }
    }

    async fn tail(&self, scope: &Scope) -> String {
        let Some(output) = self.job.kept_output() else { return String::new() };
        let tail = async |_| output.tail(0, TAIL_BYTES).await;
        match scope.timeout(self.env().deadlines.stop, tail).await {
            Ok(chunk) => shorten(&chunk.text, ANSWER_BYTES).into_owned(),
            Err(cause) => format!("[the output cannot be read: {}]", cause.summary()),
        }
    }

    /// Waits for the store for as long as it takes, and frees those who must not (rule 2).
    pub(super) async fn reporting_delay<T>(
        &self,
        mut storing: impl Future<Output = T> + Unpin,
    ) -> T {
        let began = Instant::now();
        loop {
            if let Some(stored) = within(self.env().store_wait(), &mut storing).await {
                return stored;
            }
            self.report_delay(self.env().store_overdue(began));
        }
    }

    pub(super) fn report_delay(&self, error: Error) {
        let (job, top) = (&self.job, self.core.top());
        if job.mark_unstored(error.clone()) {
            let warning = format!("{error}; the ending of job {} waits for it", job.id());
            top.state.update(|state| state.warn(warning));
        }
        self.core.state.update(|state| state.ending_overdue(job, &error));
        top.state.update(|state| state.ending_overdue(job, &error));
    }
}
