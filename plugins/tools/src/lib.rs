//! Shell, job, subagent, permission, audit and wake plugins for scopetree.
