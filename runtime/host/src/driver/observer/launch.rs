//! Storing a new job and starting its work.

use std::pin::pin;
use std::sync::Arc;

use scopetree::Scope;
use tokio::sync::oneshot;

use super::{Conclusion, Observer};
use crate::base::{Error, ErrorCode, within};
use crate::data::JobState;
use crate::job::{Ending, GuardedWork, Verdict, Work};
use crate::store::Write;

impl Observer {
    /// Stores the job, launches it and observes it, whether or not the caller still waits.
    pub(crate) async fn launch<F, Fut, W>(self, launch: F) -> Result<(), Error>
    where
        F: FnOnce() -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<W>> + Send + 'static,
        W: Work,
    {
        let (started, on_started) = oneshot::channel();
        self.fork(async move |this, scope| {
            let id = this.job.id().clone();
            let launch = async move |_| Ok(GuardedWork::new(&id, launch().await?));
            let stored = this.store().await;
            let launched = match &stored {
                // Its launch only forks, and so needs no watching.
                Ok(()) if GuardedWork::wraps_future::<W>() => launch(scope.clone())
                    .await
                    .map_err(|error| Error::new(ErrorCode::Failed, error)),
                Ok(()) => Box::pin(this.start(launch)).await,
                Err(refusal) => Err(refusal.clone()),
            };
            let error = match launched {
                Ok(work) => {
                    this.adopt(&work);
                    let _ = started.send(Ok(()));
                    return this.observe(&scope, work).await;
                }
                Err(error) => error,
            };
            this.close_scope().await;
            let conclusion = this.failed_launch(&error).await;
            let timed_out = conclusion.ending.state == JobState::TimedOut;
            if timed_out || started.is_closed() {
                let _ = started.send(Ok(()));
                return Box::pin(this.conclude(&scope, conclusion, true)).await;
            }
            // A caller who gets the error needs no notice.
            this.job.mark_not_launched(conclusion.ending);
            if stored.is_ok() {
                Box::pin(this.forget()).await;
            }
            drop(this);
            let _ = started.send(Err(error));
            Ok(())
        });
        on_started.await.unwrap_or_else(|_| Err(Error::closed("the host")))
    }

    async fn store(&self) -> Result<(), Error> {
        let front = self.env().front_of(self.job.lane()).await?;
        let put = vec![Write::PutJob(self.job.record().into())];
        let undo = vec![Write::RemoveJob(self.job.id().clone())];
        let stored = self.env().commit_or_refuse(front, put, undo).await;
        if stored.is_err() {
            let (lane, pending) = (self.job.lane().clone(), self.core.refused_jobs.token());
            self.env().writers.fork("refused job", async move |_| {
                // The undo is ahead of this in the lane.
                let _front = lane.front().await;
                drop(pending);
                Ok(())
            });
        }
        stored
    }

    async fn start<F, Fut>(&self, launch: F) -> Result<Arc<GuardedWork>, Error>
    where
        F: FnOnce(Scope) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<Arc<GuardedWork>>> + Send + 'static,
    {
        let deadlines = &self.env().deadlines;
        let mut launched = pin!(self.scope.fork("launch", launch).join());
        // A launch is left to finish, so that a stop meets real work; but not for ever.
        let stopped = async {
            self.verdict_or_timeout().await;
            tokio::time::sleep(deadlines.grace).await;
        };
        let why = tokio::select! {
            biased;
            work = within(deadlines.launch, &mut launched) => match work {
                Some(work) => return Ok(work?),
                None => format!("the job's launch did not finish within {:?}", deadlines.launch),
            },
            () = stopped => "the job was stopped during its launch".to_owned(),
        };
        self.scope.request_close();
        let late = within(deadlines.stop, launched).await.and_then(Result::ok);
        late.ok_or_else(|| Error::new(ErrorCode::Cancelled, why))
    }

    async fn failed_launch(&self, error: &Error) -> Conclusion {
        self.job.decide(Verdict::Natural);
        let mut ending = Ending::failed(error.to_string());
        let (state, starts_turn) = match self.job.verdict().await {
            Verdict::Stop(stop) if stop.state == JobState::TimedOut => (stop.state, true),
            Verdict::Stop(_) | Verdict::Leave => (JobState::Stopped, false),
            Verdict::Open | Verdict::Natural => (JobState::Failed, true),
        };
        ending.state = state;
        Conclusion::new(ending, starts_turn)
    }

    async fn forget(&self) {
        let (env, job) = (self.env().clone(), self.job.clone());
        let pending = self.core.refused_jobs.token();
        let remove = async move {
            let _pending = pending;
            let _front = job.lane().front().await;
            let (files, id) = (env.clone(), job.id().clone());
            env.blocking.run(move || files.files.remove(&id)).await;
            let _ = env.commit_until_stored(&[Write::RemoveJob(job.id().clone())]).await;
        };
        self.env().wait_or_hand_off(self.env().store_wait(), remove).await;
    }
}
