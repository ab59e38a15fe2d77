//! A model that calls tools at random, until the run's share of calls is used up.

use async_trait::async_trait;
use serde_json::json;

use super::world::Life;
use super::{checks, team};
use crate::agent::{Model, ModelError, ModelErrorKind, ModelReply, ModelRequest};

const TOOL_CALLS: u32 = 24;

pub(super) struct RandomModel(pub(super) Life);

#[async_trait]
impl Model for RandomModel {
    async fn respond(&self, request: &ModelRequest<'_>) -> anyhow::Result<ModelReply> {
        let (life, session) = (&self.0, request.session().id());
        if life.has_crashed() {
            return std::future::pending().await;
        }
        let top = request.session().core().top();
        if top.state.read(|state| state.queue().is_some())
            && let Some([.., calls]) =
                life.ledger().model_calls.get_mut(&top.id).map(|it| &mut it[..])
        {
            *calls += 1;
        }
        checks::conversation(life, request.messages());
        life.misbehave_for_a_while("the model").await?;
        if request.messages()[0].text().is_some_and(|text| text.starts_with("<summary-request>")) {
            return Ok(ModelReply::text("a summary"));
        }
        team::check_request(life, request);
        let kinds = [ModelErrorKind::ContextOverflow, ModelErrorKind::TruncatedToolCall];
        if let Some(kind) = life.pick(&kinds).filter(|_| !life.is_calm() && life.one_in(10)) {
            life.note(format_args!("{session}: the model fails with {kind:?}"));
            return Err(ModelError::new(kind, "the reply did not fit").into());
        }

        let mut reply = ModelReply::text(format!("answer to {}", request.messages().len()));
        reply.usage.input_tokens = team::REPLY_TOKENS;
        while !life.is_calm() && life.ledger().tool_calls < TOOL_CALLS && life.below(9) < 4 {
            life.ledger().tool_calls += 1;
            let own = [
                "start", "start", "start", "delegate", "delegate", "wait", "stop", "risky",
                "steady", "steer", "risky",
            ];
            let own = (life.pick(&own).unwrap_or_default().to_owned(), json!({}));
            let (tool, input) =
                life.pick(&life.guest_calls).filter(|_| life.one_in(2)).unwrap_or(own);
            reply = reply.and_call(tool, input);
        }
        let tools: Vec<_> = reply.calls.iter().map(|call| &call.tool).collect();
        life.note(format_args!("{session}: the model calls {tools:?}"));
        Ok(reply)
    }
}
