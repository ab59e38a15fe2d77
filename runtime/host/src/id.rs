use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// 60 bits, keyed by the system's entropy, so that hosts which share a store do not collide.
pub(crate) fn random(prefix: &str) -> String {
    const ALPHABET: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";
    let bits = RandomState::new().hash_one(prefix);
    let digits = (0..12).map(|place| char::from(ALPHABET[(bits >> (5 * place)) as usize % 32]));
    prefix.chars().chain(['_']).chain(digits).collect()
}

macro_rules! id {
    ($(#[$doc:meta])* $name:ident, $prefix:literal) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(Arc<str>);

        impl $name {
            pub(crate) fn random() -> Self {
                random($prefix).into()
            }

            /// The id as text.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl From<&str> for $name {
            fn from(id: &str) -> Self {
                Self(id.into())
            }
        }

        impl From<String> for $name {
            fn from(id: String) -> Self {
                Self(id.into())
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

id!(
    /// Names one run of a host.
    HostId, "host"
);
id!(
    /// Names a session, also across restarts.
    SessionId, "ses"
);
id!(
    /// Names a job. It is opaque, never a bare number and never reused.
    JobId, "job"
);
id!(
    /// Names a scheduled wake.
    WakeId, "wake"
);
