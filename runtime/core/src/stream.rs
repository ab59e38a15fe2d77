use std::fmt;
use std::panic::Location;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::stream::{FusedStream, Stream};
use tokio::sync::{Semaphore, mpsc};

use crate::tree::{Wait, flag};
use crate::{Cause, Join, Name, Scope};

impl Scope {
    /// Forks `producer`, and gives a stream of what it emits.
    ///
    /// The producer starts at once and runs whether or not the stream is polled, up to `capacity`
    /// items ahead (at least one).
    ///
    /// ```
    /// use futures::TryStreamExt;
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> anyhow::Result<()> {
    /// let app = scopetree::Scope::root("app");
    /// let pages = app.stream("pages", 2, async |_scope, out| {
    ///     for page in 1..=3 {
    ///         out.emit(page).await?;
    ///     }
    ///     Ok(())
    /// });
    /// assert_eq!(pages.try_collect::<Vec<_>>().await?, [1, 2, 3]);
    /// # Ok(())
    /// # }
    /// ```
    #[track_caller]
    pub fn stream<F, Fut, T>(
        &self,
        name: impl Into<Name>,
        capacity: usize,
        producer: F,
    ) -> ScopedStream<T>
    where
        F: FnOnce(Scope, Emitter<T>) -> Fut + Send + 'static,
        Fut: Future<Output = anyhow::Result<()>> + Send + 'static,
        T: Send + 'static,
    {
        let (sender, items) = mpsc::channel(capacity.clamp(1, Semaphore::MAX_PERMITS));
        let location = Location::caller();
        let fiber = self.fork(name, move |scope: Scope| {
            producer(scope.clone(), Emitter { sender, scope, location })
        });
        let closed = Wait::new(fiber.scope().node.clone(), flag::CLOSED);
        ScopedStream { items, closed, producer: fiber.join(), has_ended: false }
    }
}

/// The producer's end of a [`Scope::stream`].
pub struct Emitter<T> {
    sender: mpsc::Sender<T>,
    scope: Scope,
    location: &'static Location<'static>,
}

impl<T> Emitter<T> {
    /// Queues an item, waiting while the queue is full. It fails as [closed](Cause::is_closed) once
    /// the stream has been dropped or has ended.
    ///
    /// If the future is dropped before it resolves, the item is dropped and not queued.
    pub async fn emit(&self, item: T) -> Result<(), Cause> {
        if self.sender.send(item).await.is_err() {
            return self.scope.refuse(self.location).await;
        }
        Ok(())
    }
}

impl<T> Clone for Emitter<T> {
    fn clone(&self) -> Self {
        Self { sender: self.sender.clone(), scope: self.scope.clone(), location: self.location }
    }
}

impl<T> fmt::Debug for Emitter<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Emitter").field(&self.scope).finish()
    }
}

/// The items of a [`Scope::stream`], each as `Ok`.
///
/// It ends after the producer's cleanup. If the producer failed or was interrupted, the queued items
/// come first and then one `Err`. Waiting for the next item is cancel safe. Dropping the stream
/// interrupts the producer; its scope waits for the cleanup and keeps a failure that was not read.
#[must_use = "dropping the stream stops its producer"]
pub struct ScopedStream<T> {
    items: mpsc::Receiver<T>,
    closed: Wait,
    producer: Join<()>,
    has_ended: bool,
}

impl<T> ScopedStream<T> {
    /// The producer's scope. Closing it stops the producer and waits for its cleanup.
    pub fn scope(&self) -> &Scope {
        self.producer.fiber.scope()
    }
}

impl<T> Stream for ScopedStream<T> {
    type Item = Result<T, Cause>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        if this.has_ended {
            return Poll::Ready(None);
        }
        if let Poll::Ready(Some(item)) = this.items.poll_recv(cx) {
            return Poll::Ready(Some(Ok(item)));
        }
        // The failure is taken only after the last item, so that dropping the stream cannot lose it.
        ready!(Pin::new(&mut this.closed).poll(cx));
        // An emitter may have been cloned out of the producer, and must not keep the stream open.
        this.items.close();
        if let Some(item) = ready!(this.items.poll_recv(cx)) {
            return Poll::Ready(Some(Ok(item)));
        }
        let result = ready!(Pin::new(&mut this.producer).poll(cx));
        this.has_ended = true;
        Poll::Ready(result.err().map(Err))
    }
}

impl<T> FusedStream for ScopedStream<T> {
    fn is_terminated(&self) -> bool {
        self.has_ended
    }
}

impl<T> Drop for ScopedStream<T> {
    fn drop(&mut self) {
        self.scope().request_close();
    }
}

impl<T> fmt::Debug for ScopedStream<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ScopedStream").field(self.scope()).finish()
    }
}
