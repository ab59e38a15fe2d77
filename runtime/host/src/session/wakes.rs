//! A session's scheduled wakes. One is advanced or removed in the transaction that records its
//! prompt, so it fires once, also across a crash.

use super::Session;
use crate::base::{Error, ErrorCode, WakeId, shorten};
use crate::data::{Wake, WakeSpec};
use crate::state::State;

const PROMPT_BYTES: usize = 32 << 10;

impl Session {
    /// Schedules a wake: a prompt that is sent to this session later. It is stored, and no query
    /// waits for it.
    ///
    /// It fires while the session is open, or was closed by its idle limit. After any other close
    /// or a restart, it fires once the session is resumed; see
    /// [`Location::resume_for_wakes`](crate::Location::resume_for_wakes).
    pub async fn schedule(&self, spec: WakeSpec) -> Result<Wake, Error> {
        let wake = self.resolve_wake(spec)?;
        let added = wake.clone();
        self.core()
            .edit_wakes(move |wakes| {
                wakes.push(added);
                Ok(())
            })
            .await?;
        Ok(wake)
    }

    /// The scheduled wakes, the earliest first.
    pub fn wakes(&self) -> Vec<Wake> {
        self.state().read(State::wakes)
    }

    /// Cancels a wake that has yet to fire.
    pub async fn cancel_wake(&self, id: &str) -> Result<Wake, Error> {
        let id = WakeId::from(id);
        self.core()
            .edit_wakes(move |wakes| {
                let unknown = || {
                    Error::invalid(format!(
                        "this session has no wake {:?}",
                        shorten(id.as_str(), 64)
                    ))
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
        self.core()
            .edit_wakes(move |wakes| {
                wakes.retain(|wake| {
                    wake.mirror_of.is_none()
                        || listed.iter().any(|new| new.mirror_of == wake.mirror_of)
                });
                listed.retain(|new| wakes.iter().all(|wake| wake.mirror_of != new.mirror_of));
                wakes.extend(listed);
                Ok(())
            })
            .await?;
        self.state().update(State::leave_wakes_to_backend);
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
        spec.resolve(self.id(), self.location().cwd().to_owned(), self.env().clock.now_ms())
    }
}
