//! The streams of messages and of peer events. Each keeps its own state, so a `recv` can be dropped.

use std::{
    fmt,
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll},
};

use bytemuck::Pod;
use futures_core::Stream;

use super::{
    Handle,
    receives::Receives,
    run,
    shared::State,
    waiter::{Verdict, Waiter},
};
use crate::{Envelope, Fresh, Match, PeerEvent, Result, unwind, worker::ReaderId};

/// The messages that match a selector, from [`Handle::messages`].
///
/// Messages from one source come in order, and the sources take turns. A source that stalls in a long message, or
/// floods, holds up only its own. An error with an [envelope](crate::Error::envelope) concerns one message. Any other,
/// such as the loss of the source that the selector names, is the last item. When the endpoint closes, the stream gives
/// what had arrived and then ends.
///
/// Dropping a [`recv`](Self::recv) loses nothing, and nor does dropping the stream: what it has taken goes
/// to the next receives.
#[must_use = "it receives nothing until it is polled"]
pub struct Messages<T> {
    handle: Handle,
    selector: Match,
    sink: Fresh<T>,
    receives: Receives,
    waiter: Waiter,
}

impl<T: Pod> Messages<T> {
    /// The next message.
    pub fn recv(&mut self) -> impl Future<Output = Option<Result<(Vec<T>, Envelope)>>> + Send {
        poll_fn(|task| Pin::new(&mut *self).poll_next(task))
    }
}

impl<T: Pod> Stream for Messages<T> {
    type Item = Result<(Vec<T>, Envelope)>;

    fn poll_next(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { handle, selector, sink, receives, waiter } = self.get_mut();
        let mut guard = handle.state();
        loop {
            let outcome = unwind::or_abort(|| receives.next(guard.worker(), *selector, *sink));
            if outcome.is_some() || receives.has_ended() {
                waiter.stop_spinning(&mut guard);
                return Poll::Ready(outcome.map(|(result, vec)| Ok((vec, result?))));
            }
            let has_news = |state: &mut State| receives.has_news(state.worker());
            let verdict = waiter.step(&mut guard, task, None, has_news);
            let keeps_waiting = |index| run::keeps_waiting(guard.worker(), index, verdict);
            if verdict != Verdict::Done && receives.posted().is_none_or(keeps_waiting) {
                return verdict.pend(guard, task);
            }
        }
    }
}

impl<T> Drop for Messages<T> {
    fn drop(&mut self) {
        let mut guard = self.handle.state();
        self.waiter.leave(&mut guard);
        self.receives.abandon(guard.worker());
    }
}

/// The changes in who is connected, from [`Handle::peer_events`]. It keeps them until they are read, so
/// dropping a [`recv`](Self::recv) loses nothing. It ends when the endpoint has closed.
pub struct PeerEvents {
    handle: Handle,
    reader: ReaderId,
    /// Its key among the sleepers.
    key: usize,
}

impl PeerEvents {
    /// The next change.
    pub fn recv(&mut self) -> impl Future<Output = Option<PeerEvent>> + Send {
        poll_fn(|task| Pin::new(&mut *self).poll_next(task))
    }
}

impl Stream for PeerEvents {
    type Item = PeerEvent;

    fn poll_next(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Option<PeerEvent>> {
        let mut guard = self.handle.shared().lock_passively();
        let event = guard.worker().next_peer_event(self.reader);
        if event.is_some() || guard.worker().is_closed() {
            return Poll::Ready(event);
        }
        guard.sleepers.park(self.key, task.waker(), None);
        Poll::Pending
    }
}

impl Drop for PeerEvents {
    fn drop(&mut self) {
        let mut guard = self.handle.shared().lock_passively();
        guard.worker().unsubscribe_from_peer_events(self.reader);
        guard.sleepers.remove(self.key);
    }
}

impl Handle {
    /// Receives one matching message after another, each into a vector like `sink`.
    pub fn messages<T: Pod>(&self, selector: Match, sink: Fresh<T>) -> Messages<T> {
        let mut guard = self.shared().lock_passively();
        let key = guard.sleepers.add();
        let receives = Receives::new(guard.worker(), key, &selector);
        let waiter = Waiter::with_key(key);
        Messages { handle: self.clone(), selector, sink, receives, waiter }
    }

    /// The peers that are connected now, each as [`Joined`](PeerEvent::Joined), and then every change.
    pub fn peer_events(&self) -> PeerEvents {
        let mut guard = self.shared().lock_passively();
        let key = guard.sleepers.add();
        let reader = guard.worker().subscribe_to_peer_events(key);
        PeerEvents { handle: self.clone(), reader, key }
    }
}

impl<T> fmt::Debug for Messages<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Messages").field(&self.selector).finish()
    }
}

impl fmt::Debug for PeerEvents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PeerEvents")
    }
}
