use std::cell::Cell;
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::unix_ms;

/// A new id: 30 bits of time, and then 40 bits that never repeat in this process. Those start at
/// random, so that hosts do not collide. Their step is large enough that a mistyped id names
/// nothing, and small enough that ids ascend for a while, and so share the pages of a store's index.
pub(crate) fn random_id(prefix: &str) -> String {
    const ALPHABET: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";
    const ODD_STEP: u64 = 0x9e_3779;
    static NEXT: LazyLock<AtomicU64> = LazyLock::new(|| RandomState::new().hash_one(()).into());

    let digits = |bits: u64, count: u32| {
        (0..count).rev().map(move |place| char::from(ALPHABET[(bits >> (5 * place)) as usize % 32]))
    };
    let fresh = || (unix_ms(SystemTime::now()) / 4000, NEXT.fetch_add(ODD_STEP, Ordering::Relaxed));
    let seeded = SEEDED.get().inspect(|last| SEEDED.set(Some(last.wrapping_add(ODD_STEP))));
    let (time, unique) = seeded.map_or_else(fresh, |unique| (0, unique));
    let mut id = String::with_capacity(prefix.len() + 15);
    id.push_str(prefix);
    id.extend(['_'].into_iter().chain(digits(time, 6)).chain(digits(unique, 8)));
    id
}

thread_local! {
    /// The next id's unique bits, while a simulation runs on this thread.
    static SEEDED: Cell<Option<u64>> = const { Cell::new(None) };
}

/// Makes this thread's ids depend on a seed alone, until it is dropped.
#[cfg(feature = "testing")]
pub(crate) struct SeededIds(());

#[cfg(feature = "testing")]
impl SeededIds {
    pub(crate) fn start(seed: u64) -> Self {
        SEEDED.set(Some(seed));
        Self(())
    }
}

#[cfg(feature = "testing")]
impl Drop for SeededIds {
    fn drop(&mut self) {
        SEEDED.set(None);
    }
}

macro_rules! id {
    ($(#[$doc:meta])* $name:ident, $prefix:literal) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(Arc<str>);

        impl $name {
            pub(crate) fn random() -> Self {
                random_id($prefix).into()
            }

            /// The id as text.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl std::ops::Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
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
id!(
    /// Names a request for approval, also across restarts.
    ApprovalId, "approval"
);

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::{SeededIds, random_id};

    #[test]
    fn ids_mostly_ascend_and_one_wrong_character_names_no_other() {
        for seed in 0..4 {
            let _seeded = SeededIds::start(fastrand::Rng::with_seed(seed).u64(..));
            let ids: Vec<_> = (0..5000).map(|_| random_id("job")).collect();
            assert!(ids.windows(2).filter(|pair| pair[0] >= pair[1]).count() <= 1);
            for place in 0..ids[0].len() {
                let rests: HashSet<_> =
                    ids.iter().map(|id| (&id[..place], &id[place + 1..])).collect();
                assert_eq!(rests.len(), ids.len(), "seed {seed}");
            }
        }
    }
}
