//! What an embedder does to a host. Most actions run beside the ones that follow.

use std::time::Duration;

use tokio::time::Instant;

use super::{EVENTUALLY, PROMPTLY, Stage};
use crate::base::SessionId;
use crate::data::{Event, Outcome, QueryOptions, UpdateReason, WakeSpec};
use crate::driver::Query;
use crate::session::{Session, SessionOptions};
use crate::testing::simulation::checks::{self, bounded};
use crate::testing::simulation::store::{Outage, OutageKind};
use crate::testing::simulation::{hooks, work};

impl Stage {
    pub(super) async fn act(&self, roots: &[SessionId]) {
        let life = &self.life;
        match life.below(16) {
            0 | 1 if life.faults.store => return self.start_outage(),
            2 => {
                life.note("the host is suspended for 3 s");
                return tokio::time::advance(Duration::from_secs(3)).await;
            }
            3 => return tokio::time::sleep(life.pick_time(&[5000, 20_000, 60_000])).await,
            _ => {}
        }
        let (stage, Some(id)) = (self.clone(), life.pick(roots)) else { return };
        let action = self.actors.fork("action", async move |_| {
            if let Some(session) = stage.resume(&id).await {
                stage.act_on(&session).await;
            }
            Ok(())
        });
        let life = life.clone();
        self.actors.fork("witness", async move |_| {
            if let Some(cause) = action.join().await.err().filter(|cause| cause.is_panic()) {
                life.violate(format_args!(
                    "rule 6: a panic reached the embedder: {}",
                    cause.summary()
                ));
            }
            Ok(())
        });
    }

    fn start_outage(&self) {
        use OutageKind::{Down, Full, Hangs, LosesReplies, Panics, Stalls};
        let life = &self.life;
        let kind = life.pick(&[Full, Down, LosesReplies, Stalls, Hangs, Panics]).unwrap_or(Full);
        let length = life.pick_time(&[100, 3000, 3000, 15_000, 15_000, 300_000]);
        life.note(format_args!("the store's outage: {kind:?} for {length:?}"));
        life.ledger().outage = Some(Outage { kind, until: Instant::now() + length });
    }

    async fn act_on(&self, session: &Session) {
        let life = &self.life;
        match life.below(32) {
            0..8 => {
                let mut options =
                    QueryOptions::new().ceiling(life.pick_time(&[0, 1000, 30_000, 120_000]));
                if life.one_in(6) {
                    options = options.drain_grace(life.pick_time(&[0, 1000]));
                }
                self.query(session, options).await;
            }
            8..11 => self.send(session),
            11 | 12 => self.nag_a_subagent().await,
            13 | 14 => {
                let (spec, launch) = work::plan(life);
                bounded(life, "start_work", PROMPTLY, session.start_work(spec, launch)).await;
            }
            15 | 16 => self.stop_a_job(session).await,
            17 | 26 => self.rebuild().await,
            18 => self.schedule(session).await,
            19 => {
                life.note(format_args!("{}: interrupt", session.id()));
                bounded(life, "interrupt", PROMPTLY, session.interrupt()).await;
            }
            20 => self.close(session).await,
            21 => self.look(session).await,
            22 => self.visit_a_finished_subagent().await,
            23 | 24 => self.follow_a_job(session),
            25 => self.attach_a_fiber(session),
            27 | 28 => self.enqueue(session).await,
            29.. => self.answer_an_approval(session).await,
        }
    }

    pub(super) async fn query(&self, session: &Session, options: QueryOptions) -> Option<Outcome> {
        let (life, id) = (&self.life, session.id());
        let mut query =
            bounded(life, "query", PROMPTLY, session.query_with("go", options)).await?.ok()?;
        life.note(format_args!("{id}: a query begins"));
        life.ledger().model_calls.entry(id.clone()).or_default().push(0);
        let number = life.ledger().model_calls[id].len() - 1;
        // A call that was allowed before the query may reach the model only now.
        let in_flight = self.location.sessions().iter().filter(|it| it.is_in_turn()).count();
        let outage = life.ledger().outage.filter(|it| it.until > Instant::now() + PROMPTLY);
        let cannot_be_stored = outage.is_some() && in_flight == 0;

        let patience = life.pick_time(&[0, 100, 1000, 5000]);
        let patience = if !life.is_calm() && life.one_in(5) { patience } else { EVENTUALLY };
        let began = Instant::now();
        let mut results = 0;
        let mut read = async |query: &mut Query| {
            while let Some(event) = query.next().await {
                results += usize::from(matches!(event, Event::Result(_)));
            }
        };
        if tokio::time::timeout(patience, read(&mut query)).await.is_err() {
            if patience == EVENTUALLY {
                life.violate(format_args!("rule 2: the query of {id} never ended"));
            }
            life.note(format_args!("{id}: the query is cancelled"));
            if life.one_in(2) {
                return None;
            }
            query.request_cancel();
            bounded(life, "a cancelled query", PROMPTLY, read(&mut query)).await?;
        }
        if life.has_crashed() {
            return None;
        }
        if results != 1 {
            life.violate(format_args!("invariant 9: the query of {id} had {results} results"));
        }
        let outcome = query.outcome().await;
        life.note(format_args!("{id}: {}", serde_json::json!(outcome)));
        checks::outcome(life, &outcome);
        let same_outage = life.ledger().outage.map(|it| it.until) == outage.map(|it| it.until);
        if cannot_be_stored && same_outage && began.elapsed() > PROMPTLY {
            life.violate(format_args!("rule 2: the query of {id} waited out a failing store"));
        }
        let calls = life.ledger().model_calls[id][number].saturating_sub(in_flight as u32);
        if let Some(limit) = self.max_turns.filter(|limit| calls > *limit) {
            life.violate(format_args!("rule 4: {calls} model calls under a limit of {limit}"));
        }
        Some(outcome)
    }

    fn send(&self, session: &Session) {
        let prompt = format!("<prompt {}>", self.life.below(u32::MAX));
        let sent = session.send(&prompt);
        self.life.note(format_args!("{}: send {prompt}: {sent:?}", session.id()));
        if sent.is_ok() && !self.life.has_crashed() {
            self.life.ledger().prompts.push((session.id().clone(), prompt));
        }
    }

    /// Sends a subagent a prompt just as its turn ends.
    async fn nag_a_subagent(&self) {
        let mut subagents = self.location.sessions();
        subagents.retain(|session| session.parent().is_some());
        let Some(subagent) = self.life.pick(&subagents) else { return };
        let mut events = subagent.events(subagent.cursor());
        while let Some((_, event)) = events.next().await {
            if matches!(event, Event::TurnEnded { .. }) {
                return self.send(&subagent);
            }
        }
    }

    async fn stop_a_job(&self, session: &Session) {
        let life = &self.life;
        let Some(job) = life.pick(&session.live_jobs()) else { return };
        let (stops, demotes) = (!life.one_in(4), life.one_in(2));
        life.note(format_args!("{}: stop: {stops}, make a service: {demotes}", job.id()));
        let stop = async {
            if stops {
                bounded(life, "Job::stop", PROMPTLY, job.stop(life.pick_time(&[0, 3000]))).await;
            }
        };
        let demote = async {
            life.dawdle().await;
            // A subagent would take its own tasks along, which the checks do not follow.
            if demotes && life.ledger().processes.contains_key(job.id()) {
                life.ledger().services.insert(job.id().clone());
                bounded(life, "make_service", PROMPTLY, session.make_service(&job)).await;
            }
        };
        tokio::join!(stop, demote);
    }

    /// Sends updates before a job's end and after it, and may then never let go of its notice.
    fn follow_a_job(&self, session: &Session) {
        let Some(job) = self.life.pick(&session.live_jobs()) else { return };
        let (life, sender, followed) = (self.life.clone(), session.clone(), job.clone());
        life.note(format_args!("{}: it is followed", job.id()));
        session.follow_job(&job, async move {
            for _ in 0..life.below(4) {
                life.dawdle().await;
                sender.send_update(&followed, UpdateReason::Matched, hooks::SECRET);
            }
            followed.ended().await;
            sender.send_update(&followed, UpdateReason::Matched, "the last line");
            if life.one_in(2) {
                std::future::pending().await
            }
        });
    }

    async fn schedule(&self, session: &Session) {
        let life = &self.life;
        let spec = WakeSpec::after(life.pick_time(&[0, 1000, 20_000]), "wake up");
        let Some(Ok(wake)) = bounded(life, "schedule", PROMPTLY, session.schedule(spec)).await
        else {
            return;
        };
        life.note(format_args!("{}: {} is scheduled", session.id(), wake.id));
        if life.one_in(3) {
            life.dawdle().await;
            bounded(life, "cancel_wake", PROMPTLY, session.cancel_wake(&wake.id)).await;
        }
    }

    async fn close(&self, session: &Session) {
        let life = &self.life;
        life.note(format_args!("{}: close", session.id()));
        life.ledger().prompts.retain(|(owed, _)| owed != session.id());
        let began_ms = life.clock.now_ms();
        if let Some(Ok(())) = bounded(life, "Session::close", PROMPTLY, session.close()).await {
            checks::closed(life, Some((session.id(), began_ms)));
        }
    }

    /// Reading never waits long, and never passes on a panic.
    async fn look(&self, session: &Session) {
        self.host.snapshot();
        bounded(&self.life, "messages", PROMPTLY, session.messages()).await;
        bounded(&self.life, "jobs", PROMPTLY, session.jobs()).await;
    }

    async fn visit_a_finished_subagent(&self) {
        let life = &self.life;
        let finished: Vec<_> = (life.ledger().jobs.values())
            .filter(|job| job.acknowledged)
            .filter_map(|job| Some((job.subagent_session()?, job.session.clone())))
            .collect();
        let Some((id, parent)) = life.pick(&finished) else { return };
        let resumed = self.location.resume(&id, SessionOptions::new());
        let Some(Ok(session)) = bounded(life, "resume", EVENTUALLY, resumed).await else { return };
        if session.parent() != Some(&parent) {
            life.violate(format_args!("invariant 11: {id} was resumed without its parent"));
        }
        let _ = session.close().await;
    }

    /// A fiber that passes a refusal up with `?`, as plain code does.
    fn attach_a_fiber(&self, session: &Session) {
        let watched = session.clone();
        session.scope().fork("attached", async move |_| {
            let mut events = watched.events(watched.cursor());
            while events.next().await.is_some() {
                if watched.is_closing() {
                    watched.send("too late")?;
                }
            }
            Ok(())
        });
    }
}
