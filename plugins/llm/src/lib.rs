//! Anthropic, OpenAI and compatible models for scopetree.
