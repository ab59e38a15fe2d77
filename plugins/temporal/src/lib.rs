//! Run scopetree jobs on other machines through Temporal.
