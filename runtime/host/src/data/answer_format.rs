use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::base::{contain, shorten};

type Check = dyn Fn(&Value) -> Result<(), String> + Send + Sync;

/// The shape that a query's answer must have: a JSON Schema for the model, and a check.
#[derive(Clone)]
pub struct AnswerFormat {
    schema: Arc<Value>,
    check: Arc<AssertUnwindSafe<Box<Check>>>,
}

impl AnswerFormat {
    /// Any answer that deserialises as a `T`. Its doc comments describe it to the model.
    pub fn of<T: DeserializeOwned + JsonSchema>() -> Self {
        let settings = SchemaSettings::draft2020_12().with(|it| it.inline_subschemas = true);
        let schema = settings.into_generator().into_root_schema_for::<T>().to_value();
        Self::new(schema, |value| {
            serde_path_to_error::deserialize::<_, T>(value).map(drop).map_err(|it| it.to_string())
        })
    }

    /// Any answer that `check` accepts. Its error tells the model what does not fit.
    ///
    /// The host only shows `schema` to the model, so `check` should validate against it.
    pub fn new(
        schema: Value,
        check: impl Fn(&Value) -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        Self { schema: schema.into(), check: Arc::new(AssertUnwindSafe(Box::new(check))) }
    }

    /// The JSON Schema of the answer.
    pub fn schema(&self) -> &Value {
        &self.schema
    }

    /// Says what does not fit, if anything.
    pub fn check(&self, answer: &Value) -> Result<(), String> {
        let checked = contain("the check of an answer", || (self.check.0)(answer));
        let checked = checked.unwrap_or_else(|| Err("its check panicked".to_owned()));
        checked.map_err(|why| shorten(&why, 4000).into_owned())
    }

    /// The value in `text`, if that is JSON and fits.
    pub fn parse(&self, text: &str) -> Option<Value> {
        serde_json::from_str(text).ok().filter(|value| self.check(value).is_ok())
    }
}

impl std::fmt::Debug for AnswerFormat {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("AnswerFormat").field(&self.schema).finish()
    }
}
