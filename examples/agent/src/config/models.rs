//! The config's `[models."PROVIDER::NAME"]` tables.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use scopetree_llm::{BuildError, Llm, LlmBuilder, Price};
use serde::Deserialize;
use serde_json::Value;

#[derive(Debug, Default, Deserialize)]
#[serde(transparent)]
pub(crate) struct Models(BTreeMap<Name, Checked>);

/// `PROVIDER::NAME` in one spelling. A table under any other key could never apply.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Name(pub(super) String);

/// Checked as it is read, so that an error names its line.
#[derive(Debug, Deserialize)]
#[serde(try_from = "ModelSettings")]
struct Checked(ModelSettings);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ModelSettings {
    context: Option<NonZeroU32>,
    price: Option<Prices>,
    base_url: Option<String>,
    #[serde(default)]
    headers: BTreeMap<String, String>,
    #[serde(default)]
    body: BTreeMap<String, Field>,
}

/// A TOML value that JSON has too.
#[derive(Deserialize)]
#[serde(try_from = "toml::Value")]
struct Field(Value);

/// In US dollars per million tokens.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Prices {
    input: f64,
    output: f64,
    cache_read: Option<f64>,
    cache_write: Option<f64>,
}

impl Models {
    /// A builder for `model` with its table applied. `base_url` holds unless the table has one.
    pub(crate) fn builder(&self, model: &str, base_url: Option<&str>) -> LlmBuilder {
        let settings = Name::try_from(model.to_owned()).ok().and_then(|name| self.0.get(&name));
        let mut llm = Llm::builder(model);
        if let Some(url) = base_url {
            llm = llm.base_url(url);
        }
        match settings {
            Some(Checked(settings)) => settings.apply(llm),
            None => llm,
        }
    }
}

impl ModelSettings {
    fn apply(&self, mut llm: LlmBuilder) -> LlmBuilder {
        let Self { context, price, base_url, headers, body } = self;
        if let Some(url) = base_url {
            llm = llm.base_url(url);
        }
        if let Some(tokens) = context {
            llm = llm.context_size(tokens.get().into());
        }
        if let Some(prices) = price {
            let price = Price::per_million(prices.input, prices.output)
                .cache_read(prices.cache_read.unwrap_or(prices.input))
                .cache_write(prices.cache_write.unwrap_or(prices.input));
            llm = llm.price(price);
        }
        let llm = headers.iter().fold(llm, |llm, (name, value)| llm.header(name, value));
        body.iter().fold(llm, |llm, (name, Field(value))| llm.body_field(name, value.clone()))
    }
}

impl TryFrom<ModelSettings> for Checked {
    type Error = BuildError;

    fn try_from(settings: ModelSettings) -> Result<Self, BuildError> {
        settings.apply(Llm::builder("openai::any")).check().map(|()| Self(settings))
    }
}

impl TryFrom<toml::Value> for Field {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        fn is_json(value: &toml::Value) -> bool {
            match value {
                toml::Value::Datetime(_) => false,
                toml::Value::Float(number) => number.is_finite(),
                toml::Value::Array(items) => items.iter().all(is_json),
                toml::Value::Table(fields) => fields.values().all(is_json),
                _ => true,
            }
        }
        let json = serde_json::to_value(&value).ok().filter(|_| is_json(&value));
        json.map(Self)
            .ok_or_else(|| "JSON has no dates, `inf` or `nan`; put it in quotes".to_owned())
    }
}

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (provider, name) = (text.split_once("::"))
            .ok_or_else(|| format!("{text:?} is not a model: write \"PROVIDER::NAME\""))?;
        Llm::builder(&text).check().map_err(|error| error.to_string())?;
        Ok(Self(format!("{}::{}", provider.trim().to_ascii_lowercase(), name.trim())))
    }
}

/// Leaves out the URL and the headers, which may hold secrets.
impl std::fmt::Debug for ModelSettings {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ModelSettings").field("context", &self.context).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_that_no_server_could_take_is_refused() {
        for (body, why) in [
            ("since = 2026-01-01", "no dates"),
            ("a = { b = [nan] }", "no dates"),
            ("tools = 'x'", "must be a list"),
        ] {
            let error = toml::from_str::<Checked>(&format!("body = {{ {body} }}")).unwrap_err();
            assert!(error.message().contains(why), "{error}");
        }
        let Checked(settings) = toml::from_str("body = { a = { b = [1, 'c'] } }").unwrap();
        assert_eq!(settings.body["a"].0, serde_json::json!({ "b": [1, "c"] }));
    }
}
