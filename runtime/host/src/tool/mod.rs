//! Floor 8: tools, and the way of a call through hooks, approval and its handler.

mod call;
mod entry;
mod hooks;
mod pipeline;
mod reply;

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub use self::call::ToolCall;
pub(crate) use self::entry::{Answered, Cleanup, answer, check_foreign, report_foreign, run};
pub(crate) use self::pipeline::approve;
pub use self::reply::Reply;
use crate::base::{Error, shorten};
use crate::data::ToolSpec;

type Handler = dyn Fn(ToolCall, Value) -> BoxFuture<'static, anyhow::Result<Reply>> + Send + Sync;

/// Something that a model or an MCP client can call.
#[derive(Clone)]
pub struct Tool {
    spec: Arc<ToolSpec>,
    handler: Arc<Handler>,
}

impl Tool {
    /// A tool whose arguments are the struct `A`. Its doc comments describe them to the model.
    ///
    /// Arguments that do not fit go back to the caller as `invalid_argument`, naming the field.
    /// A handler's error or panic becomes a tool error; return an [`Error`] to choose its code.
    /// The handler is dropped if the call is cancelled, or outlasts the deadline of a rebuild that
    /// closes its plugin.
    pub fn new<A, R, F, Fut>(
        name: impl Into<String>,
        description: impl Into<String>,
        handler: F,
    ) -> Self
    where
        A: DeserializeOwned + JsonSchema + Send + 'static,
        R: Into<Reply>,
        F: FnOnce(ToolCall, A) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = anyhow::Result<R>> + Send + 'static,
    {
        let settings = SchemaSettings::draft2020_12().with(|settings| {
            (settings.inline_subschemas, settings.meta_schema) = (true, None);
        });
        let mut schema = settings.into_generator().into_root_schema_for::<A>();
        schema.remove("title");
        schema.remove("description");
        schema.ensure_object().entry("properties").or_insert_with(|| json!({}));
        let spec = ToolSpec::new(name, description, schema.to_value());
        Self::from_spec(spec, async move |call, input| handler(call, parse_arguments(input)?).await)
    }

    /// A tool with a ready-made schema, whose handler checks its own arguments.
    pub fn from_spec<R, F, Fut>(spec: ToolSpec, handler: F) -> Self
    where
        R: Into<Reply>,
        F: FnOnce(ToolCall, Value) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = anyhow::Result<R>> + Send + 'static,
    {
        let handler =
            move |call, input| handler.clone()(call, input).map(|r| r.map(R::into)).boxed();
        Self { spec: Arc::new(spec), handler: Arc::new(handler) }
    }

    /// Declares that the tool changes nothing, so that an MCP client need not ask its user.
    #[must_use]
    pub fn read_only(mut self) -> Self {
        Arc::make_mut(&mut self.spec).read_only = true;
        self
    }

    /// How the tool is presented.
    pub fn spec(&self) -> &ToolSpec {
        &self.spec
    }

    pub(crate) fn shared_spec(&self) -> Arc<ToolSpec> {
        self.spec.clone()
    }

    /// Runs the handler alone, without hooks: for a tool that wraps this one.
    pub async fn invoke(&self, call: ToolCall, input: Value) -> anyhow::Result<Reply> {
        (self.handler)(call, input).await
    }
}

impl std::fmt::Debug for Tool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Tool").field(&self.spec.name).finish()
    }
}

/// The arguments of a tool that takes none.
#[derive(Debug, Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct NoArguments {}

/// Reads a tool's input as typed tools do, with an error that a model can act on.
pub fn parse_arguments<A: DeserializeOwned>(input: Value) -> Result<A, Error> {
    let input = match input {
        Value::Null => json!({}),
        Value::Object(_) => input,
        other => {
            let other = other.to_string();
            return Err(Error::invalid(format!(
                "expected a JSON object, not {}",
                shorten(&other, 200)
            )));
        }
    };
    serde_path_to_error::deserialize(input)
        .map_err(|error| Error::invalid(shorten(&error.to_string(), 1000)))
}
