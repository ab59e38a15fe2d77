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
mod conversation;
mod failure;
mod model;
mod provider;
mod reasoning;
mod reply;
mod retry;

pub use builder::{BuildError, LlmBuilder};
pub use model::Llm;
pub use provider::KEY_VARIABLES;
