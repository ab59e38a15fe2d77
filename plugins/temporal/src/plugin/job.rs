//! One activity as the host's kind of job.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use scopetree::Scope;
use scopetree_host::{Ending, Error, ErrorCode, JobContext, Output, Progress, Work, async_trait};
use scopetree_process::Command;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::Timeouts;
use super::output::Mirror;
use super::runner::Ticket;
use crate::client::{Client, Description, Fault, FaultKind, Offer, Submission};
use crate::outcome::Outcome;
use crate::wire::{End, Report};

const RETRY_AFTER: Duration = Duration::from_millis(500);
/// How often the status of a job that nobody reads is brought up to date.
const REFRESH_EVERY: Duration = Duration::from_secs(5);
/// For a stop to be confirmed, after its grace. The host's default is longer, and says less.
const STOP_PATIENCE: Duration = Duration::from_secs(9);
/// For a call that is worth a try, but not a long wait.
const BRIEFLY: Duration = Duration::from_secs(3);

pub(super) struct RemoteJob {
    client: Arc<Client>,
    id: String,
    dir: PathBuf,
    ticket: Ticket,
    timeouts: Timeouts,
    mirror: Arc<Mirror>,
    fate: watch::Sender<Fate>,
    /// When the first stop was asked for, and its grace.
    first_stop: OnceLock<(Instant, Duration)>,
}

#[derive(Debug, Clone, PartialEq)]
enum Fate {
    /// As far as this host knows, Temporal may still run it.
    Open,
    /// Temporal is done with it. These may still be alive.
    Closed(Vec<String>),
}

impl RemoteJob {
    pub(super) async fn new(
        client: Arc<Client>,
        context: &JobContext,
        ticket: Ticket,
        timeouts: Timeouts,
    ) -> std::io::Result<Self> {
        let (id, dir) = (context.id().to_string(), context.dir_async().await?);
        let mirror = Arc::new(Mirror::open(client.clone(), &id, &dir).await);
        let (fate, first_stop) = (watch::Sender::new(Fate::Open), OnceLock::new());
        Ok(Self { client, id, dir, ticket, timeouts, mirror, fate, first_stop })
    }

    /// An error means that nothing will run.
    pub(super) async fn submit(&self, scope: &Scope, job: &Submission) -> Result<(), Error> {
        let (client, id) = (self.client.clone(), self.id.clone());
        let submit = scope.scoped("submit", async |scope| {
            // The server may have taken a request whose reply nobody waits for any more.
            scope.defer(async move |exit| {
                if exit.is_interrupted() {
                    let _ = timeout(BRIEFLY, client.cancel(&id, Duration::ZERO)).await;
                }
                Ok(())
            })?;
            Ok(self.start(job).await?)
        });
        Ok(submit.await?)
    }

    async fn start(&self, job: &Submission) -> Result<(), Error> {
        let (since, mut in_doubt) = (Instant::now(), false);
        let fault = loop {
            let Err(fault) = self.client.start(&self.id, job).await else { return Ok(()) };
            in_doubt |= fault.kind == FaultKind::Unanswered;
            if matches!(fault.kind, FaultKind::Refused | FaultKind::NotFound)
                || since.elapsed() >= self.timeouts.submit
            {
                break fault;
            }
            sleep(RETRY_AFTER).await;
        };
        let (place, cause) = (&self.client.place, fault.message);
        let message = match fault.kind {
            // It may run, so it must be followed. That finds out, or ends it as lost.
            _ if in_doubt => return Ok(()),
            FaultKind::Unsent => format!("cannot reach {place}: {cause}; nothing was started"),
            _ => format!("{place} refused the job: {cause}"),
        };
        Err(Error::new(ErrorCode::Failed, message))
    }

    /// The ending of a job that ended while no host was watching.
    pub(super) async fn ended_already(&self) -> Option<Ending> {
        // The host died between saving the result and storing it. Temporal may have forgotten.
        if let Some(report) = self.mirror.look(|report| report.end.map(|_| report.clone())) {
            return Some(self.close(Outcome::Reported(report.into())));
        }
        let described = timeout(BRIEFLY, self.mirror.refresh()).await.ok()?;
        let outcome = self.news(described.map(|description| description.outcome)).ok()??;
        let ending = self.close(outcome);
        Some(match self.mirror.look(|report| report.duration_ms) {
            0 => ending,
            ran => ending.duration(Duration::from_millis(ran)),
        })
    }

    /// That the server does not know the job is an outcome too.
    fn news(&self, reply: Result<Option<Outcome>, Fault>) -> Result<Option<Outcome>, Fault> {
        match reply {
            Err(Fault { kind: FaultKind::NotFound, .. }) => {
                let (now, then) = (&self.client.place, &self.ticket.place);
                Ok(Some(Outcome::Lost(match now == then {
                    true => format!("{now} never got it, or has forgotten it"),
                    false => format!("it was sent to {then}, and {now} does not know it"),
                })))
            }
            reply => reply,
        }
    }

    async fn poll_outcome(&self) -> Outcome {
        loop {
            match self.news(self.client.poll(&self.id).await) {
                Ok(Some(outcome)) => return outcome,
                _ => sleep(RETRY_AFTER).await,
            }
        }
    }

    /// Keeps the status current, and gives up if the server stays out of reach.
    async fn keep_in_touch(&self) -> Result<Outcome, Fault> {
        let (mut heard, mut offer) = (Instant::now(), None);
        loop {
            sleep(REFRESH_EVERY).await;
            match self.news(self.check_on(&mut offer).await) {
                Ok(Some(outcome)) => return Ok(outcome),
                Ok(None) => heard = Instant::now(),
                Err(fault) if heard.elapsed() >= self.timeouts.outage => return Err(fault),
                Err(_) => {}
            }
        }
    }

    /// Takes back an offer that was unclaimed at the last check too: it has not reached a worker.
    async fn check_on(&self, last_offer: &mut Option<Offer>) -> Result<Option<Outcome>, Fault> {
        // Taken first, so that a worker gets its full time again after an outage.
        let earlier = last_offer.take();
        let Description { outcome, offer, .. } = self.mirror.refresh().await?;
        last_offer.clone_from(&offer);
        if let Some(offer) = offer.filter(|offer| earlier.as_ref() == Some(offer))
            && let Err(fault) = self.client.take_back(&self.id, offer).await
        {
            tracing::warn!("cannot take job {} back: {}", self.id, fault.message);
        }
        Ok(outcome)
    }

    fn close(&self, outcome: Outcome) -> Ending {
        let queue = &self.ticket.queue;
        let (ending, survivors) = match outcome {
            Outcome::Reported(report) => {
                let closed = (ending(&report), report.survivors.clone());
                self.mirror.update(*report);
                closed
            }
            Outcome::Withdrawn => (Ending::stopped(), Vec::new()),
            Outcome::Unbegun(why) => (Ending::failed(format!("{why}; it never ran")), Vec::new()),
            Outcome::Unclaimed => {
                let why = format!("no worker on queue {queue:?} took it in time, so it never ran");
                (Ending::failed(why), Vec::new())
            }
            Outcome::Rejected(why) => (
                Ending::failed(format!("Temporal failed it on queue {queue:?}: {why}")),
                Vec::new(),
            ),
            Outcome::Lost(why) => {
                let ending = Ending::lost(format!("{why}; it was not run again"));
                (ending, vec![self.unconfirmed(&why)])
            }
        };
        self.mirror.seal(&self.dir);
        self.fate.send_replace(Fate::Closed(survivors));
        ending
    }

    fn unconfirmed(&self, why: &str) -> String {
        format!("whatever it still runs on queue {:?} ({why})", self.ticket.queue)
    }

    async fn cancel(&self, grace: Duration, problem: &mut Option<String>) {
        while let Err(fault) = self.client.cancel(&self.id, grace).await {
            *problem = Some(format!("cannot reach {}: {}", self.client.place, fault.message));
            sleep(RETRY_AFTER).await;
        }
        *problem = None;
    }

    /// Whether an earlier stop's grace runs on for longer than a stop with this one can wait.
    fn hurries(&self, grace: Duration) -> bool {
        let (asked, first) = *self.first_stop.get_or_init(|| (Instant::now(), grace));
        first.saturating_sub(asked.elapsed()) > grace.saturating_add(2 * BRIEFLY)
    }

    /// Temporal passes on only the first cancellation, so a shorter grace cannot reach the worker.
    /// A termination does, at the price of the result.
    async fn terminate_after(&self, grace: Duration) -> Outcome {
        let mut patience = grace.saturating_add(BRIEFLY);
        loop {
            if let Ok(outcome) = timeout(patience, self.poll_outcome()).await {
                return outcome;
            }
            let _ = self.client.terminate(&self.id, "a later stop had a shorter grace").await;
            patience = BRIEFLY;
        }
    }
}

fn ending(report: &Report) -> Ending {
    let reason = report.reason.clone();
    let ending = match (report.end, report.exit_code, report.signal) {
        (Some(End::Exited), Some(code), _) => Ending::exited(code),
        (Some(End::Exited), _, Some(signal)) => Ending::signalled(signal),
        (Some(End::Stopped), ..) => Ending::stopped(),
        (Some(End::TimedOut), ..) => Ending::timed_out(),
        (Some(End::Failed), ..) => Ending::failed("its worker gave no reason"),
        _ => Ending::lost("its worker does not know how it ended"),
    };
    match reason {
        Some(reason) => ending.reason(reason),
        None => ending,
    }
}

#[async_trait]
impl Work for RemoteJob {
    async fn wait(&self) -> Ending {
        let outcome = tokio::select! {
            outcome = self.poll_outcome() => Ok(outcome),
            outcome = self.keep_in_touch() => outcome,
        };
        match outcome {
            Ok(outcome) => {
                if matches!(outcome, Outcome::Lost(_)) {
                    // Its last heartbeat is all that will be known of its output.
                    let _ = timeout(BRIEFLY, self.mirror.refresh()).await;
                }
                self.close(outcome)
            }
            Err(Fault { message, .. }) => {
                self.mirror.seal(&self.dir);
                let (place, outage) = (&self.client.place, self.timeouts.outage);
                Ending::lost(format!(
                    "{place} was out of reach for {outage:?} ({message}); it was not run again"
                ))
            }
        }
    }

    async fn stop(&self, grace: Duration) -> Vec<String> {
        let (mut fate, mut problem) = (self.fate.subscribe(), None);
        let hurries = self.hurries(grace);
        let ask = async {
            self.cancel(grace, &mut problem).await;
            let outcome = match hurries {
                true => self.terminate_after(grace).await,
                false => self.poll_outcome().await,
            };
            // This ends the wait too if `wait` has given up.
            self.close(outcome)
        };
        tokio::select! {
            biased;
            _ = fate.wait_for(|fate| *fate != Fate::Open) => {}
            _ = timeout(grace.saturating_add(STOP_PATIENCE), ask) => {}
        }
        match &*self.fate.borrow() {
            Fate::Closed(survivors) => survivors.clone(),
            Fate::Open => {
                vec![self.unconfirmed(problem.as_deref().unwrap_or("its worker has not answered"))]
            }
        }
    }

    /// A job that was given up on must not start, or run on, when the server comes back.
    async fn drained(&self) {
        if *self.fate.borrow() == Fate::Open {
            let longest = self.timeouts.queue.saturating_add(self.timeouts.outage);
            let _ = timeout(longest, self.cancel(Command::DEFAULT_GRACE, &mut None)).await;
        }
    }

    fn progress(&self) -> Progress {
        let (mut progress, queue) = (Progress::default(), &self.ticket.queue);
        let open = *self.fate.borrow() == Fate::Open;
        self.mirror.look(|report| {
            (progress.exit_code, progress.signal) = (report.exit_code, report.signal);
            progress.live_processes = if open { report.live_processes } else { 0 };
            progress.containment = Some(match &report.containment {
                Some(how) => format!("{how} on worker {} of queue {queue}", report.worker),
                None => format!("queue {queue}"),
            });
        });
        progress
    }

    fn output(&self) -> Option<Arc<dyn Output>> {
        Some(self.mirror.clone())
    }

    async fn write(&self, _text: &str, _eof: bool) -> anyhow::Result<()> {
        Err(Error::new(ErrorCode::Unsupported, "a remote job takes no input").into())
    }
}
