//! Finds remote jobs again, by their ids.

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use scopetree_host::store::JobRecord;
use scopetree_host::{JobContext, Output, Recovered, Runner, async_trait};
use serde::{Deserialize, Serialize};

use super::Timeouts;
use super::job::RemoteJob;
use super::output::Mirror;
use crate::client::Client;
use crate::wire;

/// What the store keeps about where a job went.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Ticket {
    pub(super) place: String,
    pub(super) queue: String,
}

pub(super) struct RemoteRunner {
    pub(super) client: Arc<Client>,
    pub(super) timeouts: Timeouts,
}

#[async_trait]
impl Runner for RemoteRunner {
    async fn output(
        &self,
        record: &JobRecord,
        dir: &Path,
    ) -> anyhow::Result<Option<Arc<dyn Output>>> {
        let mirror = Mirror::open(self.client.clone(), record.status.job.as_str(), dir).await;
        let known = mirror.look(|report| report.output.end() > 0);
        Ok((known || !record.status.state.has_ended()).then(|| Arc::new(mirror) as _))
    }

    async fn recover(&self, record: &JobRecord, context: JobContext) -> anyhow::Result<Recovered> {
        let ticket =
            wire::decode(record.runner_state.clone()).context("its record cannot be read")?;
        let job = RemoteJob::new(self.client.clone(), &context, ticket, self.timeouts).await?;
        Ok(match job.ended_already().await {
            Some(ending) => Recovered::Ended(ending),
            None => Recovered::Running(Arc::new(job)),
        })
    }
}
