//! The streams of messages and of peer events. Each keeps its own state, so a `recv` can be dropped.

use std::{
    collections::VecDeque,
    fmt,
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll},
};

use bytemuck::Pod;
use futures_core::Stream;
use hashbrown::HashMap;

use super::{
    Handle,
    run::{self, Stage},
    waiter::{Step, Waiter},
};
use crate::{
    Deadline, Envelope, Error, Fresh, Match, Op, Peer, PeerEvent, Result,
    engine::{Engine, Events, Owner, State},
    protocol::cancel,
};

/// The most messages that a stream takes while earlier ones are still on their way.
const AHEAD: usize = 4096;

type Outcome<T> = (Result<Envelope>, Vec<T>);

/// The receives of a stream.
#[derive(Default)]
struct Receives {
    /// The latest, until it is known to have matched.
    posted: Option<u32>,
    /// Those that have, in order, by source.
    matched: HashMap<Peer, VecDeque<u32>>,
    count: usize,
    bytes: usize,
    /// The error after which no message can come.
    last: Option<Error>,
    is_over: bool,
}

impl Receives {
    /// The next message that is whole. If there is none, a receive is left posted unless too many are open.
    fn next<T: Pod>(
        &mut self,
        e: &mut Engine,
        selector: Match,
        sink: Fresh<T>,
    ) -> Option<Outcome<T>> {
        loop {
            if let Some(outcome) = self.take_oldest(e) {
                return Some(outcome);
            }
            let outcome =
                match self.posted.take_if(|&mut index| e.ops[index].state != State::Posted) {
                    Some(index) if self.count > 0 || !e.ops.is_finished(index) => {
                        match self.set_aside(e, index) {
                            Some(outcome) => outcome,
                            None => continue,
                        }
                    }
                    Some(index) => run::collect::<Fresh<T>>(e, index),
                    None if self.posted.is_some() || self.is_over || self.is_full(e) => {
                        return self
                            .last
                            .take_if(|_| self.count == 0)
                            .map(|error| (Err(error), Vec::new()));
                    }
                    None => match run::start(e, Op::recv(selector, sink), Deadline::NEVER) {
                        Stage::Running(pending) => {
                            self.posted = Some(pending.index);
                            continue;
                        }
                        Stage::Ended(result, vec) => (result, vec),
                        Stage::Spent => continue,
                    },
                };
            if outcome.0.as_ref().is_err_and(|error| error.envelope().is_none()) {
                (self.last, self.is_over) = (outcome.0.err().filter(|_| !e.closing), true);
            } else {
                return Some(outcome);
            }
        }
    }

    fn is_full(&self, e: &Engine) -> bool {
        self.count == AHEAD || self.bytes > e.config.unexpected_budget
    }

    /// Keeps a receive behind the others from its source, or collects it if it never matched.
    fn set_aside<T: Pod>(&mut self, e: &mut Engine, index: u32) -> Option<Outcome<T>> {
        let slot = &e.ops[index];
        if slot.error.as_ref().is_some_and(|error| error.envelope().is_none()) {
            return Some(run::collect::<Fresh<T>>(e, index));
        }
        (self.count, self.bytes) = (self.count + 1, self.bytes + slot.span.len);
        self.matched.entry(slot.envelope.peer).or_default().push_back(index);
        None
    }

    fn oldest_ended(&self, e: &Engine) -> Option<Peer> {
        self.matched
            .iter()
            .find(|(_, queue)| e.ops.is_finished(queue[0]))
            .map(|(&source, _)| source)
    }

    fn take_oldest<T: Pod>(&mut self, e: &mut Engine) -> Option<Outcome<T>> {
        let source = self.oldest_ended(e)?;
        let queue = self.matched.get_mut(&source)?;
        let index = queue.pop_front()?;
        if queue.is_empty() {
            self.matched.remove(&source);
        }
        (self.count, self.bytes) = (self.count - 1, self.bytes - e.ops[index].span.len);
        Some(run::collect::<Fresh<T>>(e, index))
    }

    fn has_news(&self, e: &Engine) -> bool {
        self.posted.is_some_and(|index| e.ops[index].state != State::Posted)
            || self.oldest_ended(e).is_some()
    }

    /// Those whose end is awaited.
    fn first(&self) -> impl Iterator<Item = u32> {
        self.posted.into_iter().chain(self.matched.values().map(|queue| queue[0]))
    }
}

/// The messages that match a selector, from [`Handle::messages`].
///
/// Those from one source come in order. A source that stalls in a long message holds up only its own,
/// unless the stream has to keep more than 4,096 of them, or more bytes than `unexpected_budget`. An error with an
/// [envelope](crate::Error::envelope) concerns one message. Any other, such as the loss of the source
/// that the selector names, is the last item. It also ends when the endpoint closes.
///
/// Dropping a [`recv`](Self::recv) loses nothing. Dropping the stream discards what it has taken.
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
        poll_fn(|cx| Pin::new(&mut *self).poll_next(cx))
    }
}

impl<T: Pod> Stream for Messages<T> {
    type Item = Result<(Vec<T>, Envelope)>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { handle, selector, sink, receives, waiter } = self.get_mut();
        let mut guard = handle.lock();
        loop {
            let outcome = receives.next(guard.engine(), *selector, *sink);
            if outcome.is_some() || receives.is_over && receives.count == 0 {
                waiter.stop_spinning(&mut guard);
                return Poll::Ready(outcome.map(|(result, vec)| Ok((vec, result?))));
            }
            match waiter.step(&mut guard, cx, None, |state| receives.has_news(state.engine())) {
                Step::Done => {}
                step => {
                    if let Step::Sleep(key) = step {
                        receives.first().for_each(|index| {
                            guard.engine().ops.entrust(index, Owner::Stream, key)
                        });
                    }
                    return step.pend(guard, cx);
                }
            }
        }
    }
}

impl<T> Drop for Messages<T> {
    fn drop(&mut self) {
        let (mut guard, Receives { posted, matched, .. }) = (self.handle.lock(), &self.receives);
        self.waiter.leave(&mut guard);
        posted
            .iter()
            .chain(matched.values().flatten())
            .for_each(|&index| cancel::abandon(guard.engine(), index));
    }
}

/// The changes in who is connected, from [`Handle::peer_events`]. It keeps them until they are read, so
/// dropping a [`recv`](Self::recv) loses nothing. It ends when the endpoint has closed.
pub struct PeerEvents {
    handle: Handle,
    reader: usize,
    key: usize,
}

impl PeerEvents {
    /// The next change.
    pub fn recv(&mut self) -> impl Future<Output = Option<PeerEvent>> + Send {
        poll_fn(|cx| Pin::new(&mut *self).poll_next(cx))
    }
}

impl Stream for PeerEvents {
    type Item = PeerEvent;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<PeerEvent>> {
        let mut guard = self.handle.0.shared.visit();
        let event = guard.engine().events.unread(self.reader).pop_front();
        if event.is_some() || guard.engine().is_closed {
            return Poll::Ready(event);
        }
        guard.sleepers.park(self.key, cx.waker(), None);
        Poll::Pending
    }
}

impl Drop for PeerEvents {
    fn drop(&mut self) {
        let mut guard = self.handle.0.shared.visit();
        guard.engine().events.unsubscribe(self.reader);
        guard.sleepers.remove(self.key, false);
    }
}

impl Handle {
    /// Receives one matching message after another, each into a vector like `sink`.
    pub fn messages<T: Pod>(&self, selector: Match, sink: Fresh<T>) -> Messages<T> {
        let receives =
            Receives { is_over: selector.source == Some(Peer::NULL), ..Receives::default() };
        let waiter = Waiter::default();
        Messages { handle: self.clone(), selector, sink, receives, waiter }
    }

    /// The peers that are connected now, each as [`Joined`](PeerEvent::Joined), and then every change.
    pub fn peer_events(&self) -> PeerEvents {
        let mut guard = self.0.shared.visit();
        let key = guard.sleepers.add();
        PeerEvents {
            handle: self.clone(),
            reader: Events::subscribe(guard.engine(), Some(key)),
            key,
        }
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
