//! Anthropic, OpenAI and compatible servers as a [`Model`](scopetree_host::Model).
//!
//! ```
//! use scopetree_host::{Agent, SessionOptions};
//! use scopetree_llm::Llm;
//!
//! # fn main() -> anyhow::Result<()> {
//! let model = Llm::builder("openai::qwen3").base_url("http://127.0.0.1:8080/v1").key("-").build()?;
//! let options = SessionOptions::new().backend(Agent::new(model));
//! # Ok(()) }
//! ```
#![forbid(unsafe_code)]

mod builder;
mod catalogue;
mod codec;
mod endpoint;
mod failure;
mod format;
mod model;
mod price;
mod reply;
mod request;
mod retry;
mod stored;

pub use builder::{BuildError, LlmBuilder};
pub use format::KEY_VARIABLES;
pub use model::Llm;
pub use price::Price;
