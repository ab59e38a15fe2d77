use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

/// The name of a scope or fiber, as shown in paths, snapshots and tracing spans.
///
/// Made from a `&'static str`, which costs nothing, or from a `String`. Names need not be unique.
#[derive(Clone)]
pub struct Name(Text);

// `Arc<String>` is a thin pointer, which keeps a name at two words in every node.
#[derive(Clone)]
enum Text {
    Static(&'static str),
    Owned(Arc<String>),
}

impl Name {
    /// The name as text.
    pub fn as_str(&self) -> &str {
        match &self.0 {
            Text::Static(text) => text,
            Text::Owned(text) => text,
        }
    }
}

impl From<&'static str> for Name {
    fn from(text: &'static str) -> Self {
        Self(Text::Static(text))
    }
}

impl From<String> for Name {
    fn from(text: String) -> Self {
        Self(Text::Owned(Arc::new(text)))
    }
}

impl From<&String> for Name {
    fn from(text: &String) -> Self {
        text.clone().into()
    }
}

impl From<Cow<'static, str>> for Name {
    fn from(text: Cow<'static, str>) -> Self {
        match text {
            Cow::Borrowed(text) => text.into(),
            Cow::Owned(text) => text.into(),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}
