//! The activity, as the SDK knows it.

use std::sync::Arc;

use anyhow::Context;
use futures::FutureExt;
use futures::future::BoxFuture;
use serde_json::Value;
use temporalio_common::ActivityDefinition;
use temporalio_sdk::activities::{
    ActivityContext, ActivityDefinitions, ActivityError, ActivityImplementer, ExecutableActivity,
};

use super::run::{Executor, Task};
use crate::wire;

/// The SDK polls the queue and counts the slots. Heartbeats and the result are sent by [`Executor`]:
/// the SDK would drop a result after 10 s without a server, and it hides failed heartbeats, so a
/// job that Temporal has given up on would run on.
pub(super) struct Shell;

impl ActivityDefinition for Shell {
    type Input = Value;
    type Output = Value;

    fn name(&self) -> &str {
        wire::ACTIVITY
    }
}

impl ExecutableActivity for Shell {
    type Implementer = Executor;
    const REQUIRES_INSTANCE: bool = true;

    fn definition() -> Self {
        Self
    }

    fn execute(
        executor: Option<Arc<Executor>>,
        context: ActivityContext,
        input: Value,
    ) -> BoxFuture<'static, Result<Value, ActivityError>> {
        async move {
            let executor = executor.context("the activity was registered without its worker")?;
            let info = context.info();
            let (id, token) = (&info.activity_id, &info.task_token);
            let earlier = context.heartbeat_details().raw().first();
            let task =
                Task::new(id, token, info.heartbeat_timeout, earlier.map(|last| &*last.data));
            executor.execute(&task, input).await;
            Err(ActivityError::WillCompleteAsync)
        }
        .boxed()
    }
}

impl ActivityImplementer for Executor {
    fn register_all(self: Arc<Self>, definitions: &mut ActivityDefinitions) {
        definitions.register_activity::<Shell>(self);
    }
}
