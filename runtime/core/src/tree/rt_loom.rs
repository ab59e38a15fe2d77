//! loom's stand-ins for what `rt.rs` provides. A task is a loom thread.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

pub(crate) use loom::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};
pub(crate) use loom::sync::{Mutex, MutexGuard};

pub(crate) struct JoinHandle<T>(Arc<Mutex<(Option<T>, Option<Waker>)>>);

impl<T> Future for JoinHandle<T> {
    type Output = Result<T, Infallible>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let (output, joiner) = &mut *self.0.lock().unwrap();
        *joiner = output.is_none().then(|| cx.waker().clone());
        output.take().map_or(Poll::Pending, |output| Poll::Ready(Ok(output)))
    }
}

#[derive(Clone)]
pub(crate) struct Runtime;

impl Runtime {
    pub(crate) fn current() -> Option<Self> {
        Some(Self)
    }

    pub(crate) fn is_same(&self, _other: &Self) -> bool {
        true
    }

    pub(crate) fn spawn<F>(&self, future: F) -> JoinHandle<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let shared = Arc::new(Mutex::new((None, None::<Waker>)));
        let handle = JoinHandle(shared.clone());
        let run = move || {
            let output = loom::future::block_on(future);
            let (_, joiner) = std::mem::replace(&mut *shared.lock().unwrap(), (Some(output), None));
            joiner.into_iter().for_each(Waker::wake);
        };
        loom::thread::Builder::new().stack_size(1 << 16).spawn(run).unwrap();
        handle
    }

    pub(crate) fn spawn_alone(future: impl Future<Output = ()> + Send + 'static) {
        Self.spawn(future);
    }
}
