use std::time::Duration;

/// Declares a builder of settings, whose docs state each default.
macro_rules! settings {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty = $default:expr,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone)]
        #[must_use]
        pub struct $name {
            $(pub(crate) $field: $type,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }

        impl $name {
            /// The defaults.
            pub fn new() -> Self {
                Self::default()
            }

            $(
                $(#[$field_doc])*
                #[doc = concat!("\n\nDefault: `", stringify!($default), "`.")]
                pub fn $field(mut self, value: $type) -> Self {
                    self.$field = value;
                    self
                }
            )*
        }
    };
}

settings! {
    /// How much a host takes on. Past a limit it refuses with
    /// [`LimitReached`](crate::ErrorCode::LimitReached), and drops nothing that it has accepted.
    Limits {
        /// Open locations.
        locations: usize = 10_000,
        /// Open sessions in a location, subagents included.
        sessions: usize = 10_000,
        /// Jobs of a session that run, or have left processes behind.
        running_jobs: usize = 512,
        /// Undelivered notices of a session. Past this limit it starts no job.
        unread_notices: usize = 4096,
        /// How deep subagents nest.
        subagent_depth: usize = 3,
        /// Subagents that run at once under one top-level session, at any depth.
        subagents: usize = 32,
        /// Prompts that wait for a session's next step.
        queued_prompts: usize = 64,
        /// The size of a prompt, and of a tool's result.
        message_bytes: usize = 8 << 20,
        /// Messages in one stored conversation.
        messages: usize = 100_000,
        /// The size of all the images of a session.
        image_bytes: usize = 256 << 20,
        /// Scheduled wakes of a session.
        wakes: usize = 64,
        /// Events that a session keeps for replay. Older ones are reported as a gap.
        replay_events: usize = 1024,
        /// Finished jobs that a session keeps in memory, with how far it has read their output.
        /// Older ones are read back from the store.
        recent_jobs: usize = 64,
    }
}

settings! {
    /// When a plugin that has failed is started again. Each delay is twice the one before, and
    /// after a minute without a failure they start afresh.
    Backoff {
        /// The first delay.
        first: Duration = Duration::from_millis(500),
        /// The longest delay.
        longest: Duration = Duration::from_secs(60),
        /// The restarts in a row after which the plugin stays failed.
        times: u32 = u32::MAX,
    }
}

settings! {
    /// How long a host waits for code that it does not control.
    Deadlines {
        /// For a plugin's `activate`.
        activation: Duration = Duration::from_secs(30),
        /// For a plugin's scope to close.
        teardown: Duration = Duration::from_secs(10),
        /// For the calls in flight of the plugins that a rebuild closes.
        calls: Duration = Duration::from_secs(10),
        /// For one hook. The time that an approver takes does not count.
        hook: Duration = Duration::from_secs(10),
        /// For a job's launch.
        launch: Duration = Duration::from_secs(60),
        /// For a job that the host stops to end by itself, before force is used.
        grace: Duration = Duration::from_secs(3),
        /// For a job or a turn to stop, after the grace.
        stop: Duration = Duration::from_secs(10),
        /// For the store. Then new work is refused and a turn fails, but results are still retried.
        store: Duration = Duration::from_secs(10),
        /// For a session or a location to close, and then again for the host's services. Also for
        /// the cleanup of a tool call or a backend.
        close: Duration = Duration::from_secs(30),
    }
}
