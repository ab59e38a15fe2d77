//! Where the CLI is in a turn, and the controls that depend on that.

use scopetree_host::{Control, JobId, async_trait};
use serde_json::json;
use tokio::sync::watch;

use crate::input::Input;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) enum Phase {
    #[default]
    Between,
    /// A prompt is on its way, and the CLI has yet to begin the turn.
    Prompted,
    Running,
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Turns {
    pub(crate) phase: Phase,
    pub(crate) ended: u64,
}

pub(crate) struct Controls {
    pub(crate) input: Input,
    pub(crate) turns: watch::Receiver<Turns>,
}

#[async_trait]
impl Control for Controls {
    async fn interrupt(&self) -> anyhow::Result<()> {
        let mut turns = self.turns.clone();
        let earlier = turns.borrow().ended;
        // The CLI would let a prompt that it has not begun go ahead.
        let now =
            *turns.wait_for(|now| now.phase != Phase::Prompted || now.ended > earlier).await?;
        if now.phase == Phase::Running && now.ended == earlier {
            self.input.request(json!({ "subtype": "interrupt" })).await?;
            turns.wait_for(|now| now.ended > earlier).await?;
        }
        Ok(())
    }

    async fn stop_task(&self, task: &JobId) -> anyhow::Result<()> {
        self.input.request(json!({ "subtype": "stop_task", "task_id": task })).await.map(drop)
    }
}
