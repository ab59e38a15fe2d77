//! Floor 2: plain data, with no handle, lock or `async`.

mod answer_format;
mod approval;
pub mod brief;
mod budget;
mod event;
mod hold;
mod hooks;
mod image;
mod job_status;
mod message;
mod notice;
mod outcome;
mod plugin;
mod tool;
mod update;
mod usage;
mod wake;

pub use self::answer_format::AnswerFormat;
pub use self::approval::{ApprovalState, ApprovalStatus};
pub use self::budget::Budget;
pub use self::event::Event;
pub(crate) use self::event::weight_of;
pub use self::hold::{Ceiling, HoldInfo, QueryOptions, Task};
pub use self::hooks::{Compaction, Finish, ModelCall, PluginMessage, Prompt};
pub use self::image::Image;
pub use self::job_status::{JobKind, JobState, JobStatus, StopOutcome, StopReport};
pub use self::message::{Message, ToolUse};
pub use self::notice::Notice;
pub use self::outcome::{Outcome, Released, Terminal};
pub use self::plugin::{Offer, PluginInfo, PluginProblem, Rebuild};
pub use self::tool::{Approval, ApprovalRequest, Checked, Decision, ToolResult, ToolSpec};
pub use self::update::{JobUpdate, UpdateReason};
pub use self::usage::Usage;
pub use self::wake::{Wake, WakeSpec};
