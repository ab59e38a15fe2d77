//! What a plugin runs for each session: its `on_session` and `on_event` hooks.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use futures::future::join_all;
use parking_lot::Mutex;
use scopetree::{CancellationToken, Scope, ScopeOptions};

use super::registry::Hook;
use super::{Activation, Gate, Lease, Owner};
use crate::data::Event;
use crate::location::Location;
use crate::session::Session;
use crate::state::Cursor;

type SessionHook = Hook<(Session, Scope), ()>;
type EventHook = Hook<(Session, Event), ()>;

#[derive(Clone, Default)]
pub(super) struct SessionHooks {
    pub(super) on_session: Vec<SessionHook>,
    pub(super) on_event: Vec<EventHook>,
    /// Holds what runs for each session. It is opened after `activate`, and so closes before the
    /// resources that were acquired there.
    scope: Option<Scope>,
}

/// What the plugins have to do with one session, kept as its extension.
#[derive(Default)]
struct Attachments(Mutex<Attached>);

#[derive(Default)]
struct Attached {
    /// It has loaded, and is not only being inspected.
    is_open: bool,
    plugins: Vec<Weak<Owner>>,
    /// How far the n-th `on_event` hook of each plugin has read. It outlasts the activation.
    cursors: HashMap<(Arc<str>, usize), Cursor>,
}

impl Gate {
    /// A plugin that is starting meanwhile finds the session by itself.
    pub(crate) async fn session_opened(&self, session: &Session) {
        session.extension::<Attachments>().0.lock().is_open = true;
        session.follow_hooks();
        attach(&self.active(), session).await;
    }
}

/// Runs the hooks of `plugins` for the open sessions that they have not met yet.
pub(super) async fn attach_to_all(plugins: &[Activation], location: &Location) {
    if plugins.iter().any(|plugin| plugin.with_draft(|draft| !draft.sessions.is_empty())) {
        join_all(location.sessions().iter().map(|session| attach(plugins, session))).await;
    }
}

async fn attach(plugins: &[Activation], session: &Session) {
    for plugin in plugins {
        let Some((hooks, scope)) = plugin.hooks_for(session) else { continue };
        if session.parent().is_none() {
            for (number, hook) in hooks.on_event.into_iter().enumerate() {
                Follower::start(hook, number, session, &scope);
            }
        }
        for hook in &hooks.on_session {
            set_up(hook, session, &scope).await;
        }
    }
}

impl SessionHooks {
    fn is_empty(&self) -> bool {
        self.on_session.is_empty() && self.on_event.is_empty()
    }
}

impl Activation {
    /// Gives its hooks and their scope once per session.
    fn hooks_for(&self, session: &Session) -> Option<(SessionHooks, Scope)> {
        let found = self.with_draft(|draft| {
            let hooks = Some(&mut draft.sessions).filter(|hooks| !hooks.is_empty())?;
            let open = || {
                self.scope()
                    .child_with("per session", ScopeOptions::new().parallel().log_failures())
            };
            let scope = hooks.scope.get_or_insert_with(open).clone();
            Some((hooks.clone(), scope))
        })?;
        let (attachments, this) =
            (session.extension::<Attachments>(), Arc::downgrade(self.owner()));
        let mut attached = attachments.0.lock();
        if !attached.is_open || attached.plugins.iter().any(|plugin| plugin.ptr_eq(&this)) {
            return None;
        }
        attached.plugins.retain(|plugin| plugin.strong_count() > 0);
        attached.plugins.push(this);
        Some(found)
    }
}

async fn set_up(hook: &SessionHook, session: &Session, parent: &Scope) {
    let Some(scope) = scope_of_both(&hook.owner, session, parent) else { return };
    let lease = Lease::of_nobody(session.location().gate().registry());
    if let Err(failure) = lease.run_hook(&scope, hook, (session.clone(), scope.clone())).await {
        if !scope.is_closing() && !failure.was_cut_off() {
            tracing::warn!(session = %session.id(), "{failure}");
            session.state().update(|state| state.warn(failure.to_string()));
        }
        scope.request_close();
    }
}

/// A child of the plugin's `parent` whose close the session's close also starts, and waits for.
fn scope_of_both(owner: &Owner, session: &Session, parent: &Scope) -> Option<Scope> {
    let name = format!("for {}", session.id());
    let scope = parent.child_with(name, ScopeOptions::new().log_failures()).close_on_drop();
    let link = session.core().work_scope.child(format!("plugin {}", owner.id)).close_on_drop();
    let (closed, limit) = (scope.clone(), session.env().deadlines.teardown);
    let work_scope = session.core().work_scope.clone();
    let close = async move |_| {
        // Otherwise the plugin is closing it, and answers for its failures.
        if work_scope.is_closing() {
            closed.close_within(limit).await?;
        }
        Ok(())
    };
    link.defer(close).ok()?;
    let unlink = async move |_| {
        drop(link);
        Ok(())
    };
    scope.defer(unlink).ok()?;
    Some(scope.disarm())
}

/// Shows one hook the events of one session.
struct Follower {
    hook: EventHook,
    session: Session,
    attachments: Arc<Attachments>,
    key: (Arc<str>, usize),
}

impl Follower {
    fn start(hook: EventHook, number: usize, session: &Session, parent: &Scope) {
        let (attachments, now) = (session.extension::<Attachments>(), session.cursor());
        let key = (hook.owner.id.clone(), number);
        let from = *attachments.0.lock().cursors.entry(key.clone()).or_insert(now);
        let follower = Self { hook, session: session.clone(), attachments, key };
        let grace = session.env().deadlines.teardown / 2;
        let name = format!("events of {}", session.id());
        if !parent.is_closing() {
            parent.fork_graceful(name, grace, async move |scope, stop| {
                follower.follow(from, &scope, &stop).await;
                Ok(())
            });
        }
    }

    /// When told to stop, it first catches up, so that a close loses no session's last events.
    async fn follow(&self, mut cursor: Cursor, scope: &Scope, stop: &CancellationToken) {
        let (mut events, mut end) = (self.session.events(cursor), None);
        while end.is_none_or(|end| cursor < end) {
            tokio::select! {
                biased;
                () = stop.cancelled(), if end.is_none() => end = Some(self.session.cursor()),
                next = events.next() => {
                    let Some((next, event)) = next else { return };
                    cursor = next;
                    self.attachments.0.lock().cursors.insert(self.key.clone(), cursor);
                    self.show(scope, event).await;
                }
            }
        }
    }

    async fn show(&self, scope: &Scope, event: Event) {
        let Some(hook) = self.hook.get() else { return };
        let deadline = *self.hook.owner.hook_deadline.lock();
        if let Err(cause) = scope.timeout(deadline, |_| hook((self.session.clone(), event))).await {
            tracing::warn!(plugin = &*self.key.0, "a hook failed: {}", cause.summary());
        }
    }
}
