//! A session's scheduled wakes. One is advanced or removed in the transaction that records its
//! prompt, so it fires once, also across a crash.

use super::inbox::Scheduled;
use super::{Session, State};
use crate::base::{Error, ErrorCode, WakeId, shorten};
use crate::data::{Wake, WakeSpec};
use crate::store::Write;

const PROMPT_BYTES: usize = 32 << 10;

impl Scheduled {
    pub(super) fn new(wake: Wake) -> Self {
        Self { wake, due: false, loud: true, with_backend: false }
    }
}

impl Session {
    /// Schedules a wake. It is stored, and holds no query.
    ///
    /// It fires while the session is open or reaped. After a close or a restart it fires once the
    /// session is resumed; see [`Location::resume_for_wakes`](crate::Location::resume_for_wakes).
    pub async fn schedule(&self, spec: WakeSpec) -> Result<Wake, Error> {
        let wake = self.resolve_wake(spec)?;
        let added = wake.clone();
        self.edit_wakes(move |wakes| {
            wakes.push(added);
            Ok(())
        })
        .await?;
        Ok(wake)
    }

    /// The scheduled wakes, the earliest first.
    pub fn wakes(&self) -> Vec<Wake> {
        let mut wakes: Vec<_> =
            self.state().read(|s| s.inbox.wakes.iter().map(|w| w.wake.clone()).collect());
        wakes.sort_by_key(|wake| wake.due_ms);
        wakes
    }

    /// Cancels a wake that has yet to fire.
    pub async fn cancel_wake(&self, id: &str) -> Result<Wake, Error> {
        let id = WakeId::from(id);
        self.edit_wakes(move |wakes| {
            let unknown = || {
                Error::invalid(format!("this session has no wake {:?}", shorten(id.as_str(), 64)))
            };
            Ok(wakes.remove(wakes.iter().position(|wake| wake.id == id).ok_or_else(unknown)?))
        })
        .await
    }

    /// Makes the mirrored wakes those of `snapshot`. A known one keeps its time.
    pub(crate) async fn mirror_wakes(
        &self,
        snapshot: Vec<(String, WakeSpec)>,
    ) -> Result<(), Error> {
        let resolve = |(id, spec)| Ok(Wake { mirror_of: Some(id), ..self.resolve_wake(spec)? });
        let mut listed = snapshot.into_iter().map(resolve).collect::<Result<Vec<_>, Error>>()?;
        self.edit_wakes(move |wakes| {
            wakes.retain(|wake| {
                wake.mirror_of.is_none() || listed.iter().any(|new| new.mirror_of == wake.mirror_of)
            });
            listed.retain(|new| wakes.iter().all(|wake| wake.mirror_of != new.mirror_of));
            wakes.extend(listed);
            Ok(())
        })
        .await?;
        self.state().update(|state| {
            for scheduled in state.inbox.wakes.iter_mut().filter(|s| s.wake.mirror_of.is_some()) {
                (scheduled.with_backend, scheduled.due) = (true, false);
            }
        });
        Ok(())
    }

    fn resolve_wake(&self, spec: WakeSpec) -> Result<Wake, Error> {
        if self.parent().is_some() {
            let message = "a subagent cannot schedule a wake, since it ends with its answer";
            return Err(Error::new(ErrorCode::Unsupported, message));
        }
        if self.options().backend.is_none() {
            let message = "this session has no backend, so a wake would never fire";
            return Err(Error::new(ErrorCode::Unsupported, message));
        }
        if spec.prompt.trim().is_empty() || spec.prompt.len() > PROMPT_BYTES {
            return Err(Error::invalid(format!(
                "a wake needs a prompt of 1 to {PROMPT_BYTES} bytes"
            )));
        }
        spec.resolve(self.id(), self.cwd().to_owned(), self.host().clock.now_ms())
    }

    /// Stores the difference that `edit` makes. The conversation's lock keeps a firing out.
    async fn edit_wakes<T: Send + 'static>(
        &self,
        edit: impl FnOnce(&mut Vec<Wake>) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let session = self.clone();
        let edited = async move {
            let _firing = session.0.length.lock().await;
            let (host, old) = (session.host(), session.wakes());
            let mut new = old.clone();
            let result = edit(&mut new)?;
            if new.len() > host.limits.wakes {
                return Err(Error::limit("wakes", host.limits.wakes, "cancel one first"));
            }
            let added: Vec<_> = new.iter().filter(|wake| !old.contains(wake)).cloned().collect();
            let removed = old
                .iter()
                .filter(|wake| !new.contains(wake))
                .map(|wake| Write::RemoveWake(wake.id.clone()));
            let writes: Vec<_> = removed.chain(added.iter().cloned().map(Write::PutWake)).collect();
            if !writes.is_empty() {
                host.commit_or_refuse(&writes).await?;
            }
            session.state().update(|state| {
                state.inbox.wakes.retain(|scheduled| new.contains(&scheduled.wake));
                state.inbox.wakes.extend(added.into_iter().map(Scheduled::new));
            });
            Ok(result)
        };
        // A refusal that nobody waits for is no failure of the session.
        self.work_scope().uninterruptible(async move { Ok(edited.await) }).await?
    }

    /// Marks each wake as due when its time comes.
    pub(super) async fn keep_time(&self) -> anyhow::Result<()> {
        let waits = |scheduled: &Scheduled| !scheduled.due && !scheduled.with_backend;
        let next = |state: &State| {
            state.inbox.wakes.iter().filter(|s| waits(s)).map(|s| s.wake.due_ms).min()
        };
        loop {
            let due_ms = self.state().find(next).await;
            tokio::select! {
                () = self.state().until(|state| next(state) != Some(due_ms)) => {}
                () = self.host().clock.sleep_until(due_ms) => self.state().update(|state| {
                    for scheduled in state.inbox.wakes.iter_mut().filter(|s| waits(s)) {
                        scheduled.due = scheduled.wake.due_ms <= due_ms;
                    }
                }),
            }
        }
    }
}
