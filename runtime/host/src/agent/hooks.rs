//! Sending a request as the plugins' `before_model` hooks have changed it.

use super::chat::chat;
use super::turn::Turn;
use crate::{ModelCall, ModelReply, ModelRequest};

impl Turn<'_> {
    pub(super) async fn respond(
        &self,
        request: &ModelRequest<'_>,
        is_summary: bool,
    ) -> anyhow::Result<ModelReply> {
        let unchanged = || {
            let (messages, tools) = (request.messages().to_vec(), request.tools().to_vec());
            let mut call = ModelCall::new(request.system(), messages, tools);
            call.is_summary = is_summary;
            call
        };
        let Some(call) = self.link.before_model(request.scope(), unchanged).await? else {
            return chat(self.link, &*self.agent.model, request).await;
        };
        let model = match &call.model {
            Some(name) => Box::pin(self.link.session().location().model(name)).await?,
            None => self.agent.model.clone(),
        };
        let request = request.clone().with_system(call.system).with_messages(call.messages);
        chat(self.link, &*model, &request.with_tools(call.tools)).await
    }
}
