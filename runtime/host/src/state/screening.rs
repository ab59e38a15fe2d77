//! Input that hooks must see before anyone takes it. It waits in the inbox, where it is owed its
//! turn as usual.

use super::State;
use crate::base::JobId;
use crate::job::Job;

/// The texts that the hooks are shown at one time.
const BATCH: usize = 128;

/// Which kinds of input have hooks.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Screening {
    pub(crate) prompts: bool,
    pub(crate) notices: bool,
}

/// An entry of the inbox that waits for the hooks.
pub(crate) enum Unscreened {
    Prompt { number: u64, text: String },
    Update { number: u64, job: JobId, text: String },
    Notice(Job),
}

impl State {
    pub(crate) fn set_screening(&mut self, screening: Screening) {
        self.inbox.screening = screening;
    }

    pub(crate) fn has_unscreened(&self) -> bool {
        let Screening { prompts, notices } = self.inbox.screening;
        prompts && self.inbox.prompts().iter().any(|prompt| !prompt.is_screened)
            || notices
                && (self.inbox.updates.has_unscreened() || self.unscreened_jobs().count() > 0)
    }

    /// The next entries for the hooks, if there are any.
    pub(crate) fn reserve_unscreened(&mut self) -> Option<Vec<Unscreened>> {
        let mut batch = Vec::new();
        if self.inbox.screening.prompts {
            let prompts = self.inbox.prompts().iter().filter(|prompt| !prompt.is_screened);
            batch.extend(
                prompts.map(|it| Unscreened::Prompt { number: it.number, text: it.text.clone() }),
            );
        }
        if self.inbox.screening.notices {
            batch.extend(self.inbox.updates.reserve_unscreened(BATCH));
            batch.extend(self.unscreened_jobs().take(BATCH).cloned().map(Unscreened::Notice));
        }
        (!batch.is_empty()).then_some(batch)
    }

    /// The hooks have made `text` of `entry`. A refused prompt is left empty, so that the turn
    /// which it was owed still ends.
    pub(crate) fn screened(&mut self, entry: &Unscreened, text: Option<String>) {
        match entry {
            Unscreened::Prompt { number, .. } => self.inbox.prompt_screened(*number, text),
            Unscreened::Update { number, .. } => {
                self.inbox.updates.screened(*number, &text.unwrap_or_default());
            }
            Unscreened::Notice(job) => job.set_notice_text(text.unwrap_or_default()),
        }
    }

    /// A call that watches a job may yet carry its ending, and then there is no notice.
    fn unscreened_jobs(&self) -> impl Iterator<Item = &Job> {
        self.inbox.jobs().filter(|job| !job.is_watched() && !job.has_notice_text())
    }
}
