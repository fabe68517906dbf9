//! A member's endpoint, as one queue of events that never blocks and one descriptor to wait on.

use std::{
    collections::HashSet,
    os::fd::{AsFd, BorrowedFd},
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    time::Duration,
};

use futures_util::{
    FutureExt, StreamExt,
    stream::{self, BoxStream, SelectAll},
};
use matchwire_transport::wireup::EventFd;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{MOMENT, Message};
use crate::{Address, Endpoint, Error, Fresh, Handle, Match, Peer, PeerEvent, Result};

pub(super) enum Event {
    Dialled(Result<Peer>),
    Message(Peer, Message),
    /// It comes after the last of that peer's messages, with the reason.
    Lost(Peer, String),
}

/// What one of the streams has yielded.
enum Item {
    Event(Event),
    Joined(Peer),
    Sent,
}

struct EventFdWaker(EventFd);

impl Wake for EventFdWaker {
    fn wake(self: Arc<Self>) {
        self.0.raise();
    }
}

pub(super) struct Links {
    streams: SelectAll<BoxStream<'static, Item>>,
    handle: Handle,
    /// The peers that have a stream.
    followed: HashSet<Peer>,
    open_sends: usize,
    bell: Arc<EventFdWaker>,
}

/// Waits until one of the files is readable, or for at most `timeout`.
pub(crate) fn await_readable(files: &[BorrowedFd<'_>], timeout: Option<Duration>) {
    let mut polled = Vec::from_iter(files.iter().map(|file| PollFd::new(file, PollFlags::IN)));
    let _ = poll(&mut polled, timeout.and_then(|time| Timespec::try_from(time).ok()).as_ref());
}

/// Why a peer is lost, without its number among this endpoint's peers, which is not that of its node or rank.
fn reason(error: &Error) -> String {
    let text = error.to_string();
    text.split_once(": ").map_or(&*text, |(_, why)| why).to_owned()
}

impl Links {
    pub(super) fn new(endpoint: Endpoint) -> Result<Self> {
        let bell = Arc::new(EventFdWaker(EventFd::new()?));
        let handle = endpoint.into_handle()?;
        let arrivals = handle.peer_events().filter_map(async |event| {
            if let PeerEvent::Joined(peer) = event { Some(Item::Joined(peer)) } else { None }
        });
        let streams = stream::select_all([arrivals.boxed()]);
        Ok(Self { streams, handle, followed: HashSet::new(), open_sends: 0, bell })
    }

    pub(super) fn handle(&self) -> &Handle {
        &self.handle
    }

    pub(super) fn address(&self) -> Address {
        self.handle.address()
    }

    /// Readable when [`Self::poll`] may have an event.
    pub(super) fn file(&self) -> BorrowedFd<'_> {
        self.bell.0.as_fd()
    }

    /// Makes the descriptor readable.
    pub(super) fn ring(&self) {
        self.bell.0.raise();
    }

    fn add(&mut self, stream: BoxStream<'static, Item>) {
        self.streams.push(stream);
        self.ring();
    }

    pub(super) fn dial(&mut self, place: String) {
        let handle = self.handle.clone();
        let dial = async move { Item::Event(Event::Dialled(handle.dial(place).await)) };
        self.add(dial.into_stream().boxed());
    }

    /// A failure to connect comes as the peer's loss.
    pub(super) fn connect(&mut self, address: &Address) -> Peer {
        let peer = self.handle.connect(address);
        self.follow(peer);
        peer
    }

    /// Each peer has a stream of its own, since that ends with its loss, and only after its messages.
    fn follow(&mut self, peer: Peer) {
        if !self.followed.insert(peer) {
            return;
        }
        let messages = self.handle.messages(Match::any().from(peer), Fresh::<u8>::new());
        let events = messages.map(move |received| {
            Item::Event(match received.map(|(bytes, _)| postcard::from_bytes(&bytes)) {
                Ok(Ok(message)) => Event::Message(peer, message),
                Ok(Err(_)) => Event::Lost(peer, "it runs another release of matchwire".to_owned()),
                Err(error) => Event::Lost(peer, reason(&error)),
            })
        });
        self.add(events.boxed());
    }

    /// A failure comes as the peer's loss.
    pub(super) fn send(&mut self, peer: Peer, message: &Message) {
        let bytes = postcard::to_allocvec(message).expect("a message is plain data");
        let handle = self.handle.clone();
        let mut send = async move { drop(handle.send(peer, 0, bytes).await) }.boxed();
        // Starting it here keeps the messages in order.
        if (&mut send).now_or_never().is_none() {
            self.open_sends += 1;
            self.add(send.map(|()| Item::Sent).into_stream().boxed());
        }
    }

    /// Whether every message will arrive even if this process exits now.
    pub(super) fn is_flushed(&self) -> bool {
        self.open_sends == 0
    }

    /// The next event. The descriptor can be relied on only once there is none.
    pub(super) fn poll(&mut self) -> Option<Event> {
        self.bell.0.clear();
        let waker = Waker::from(self.bell.clone());
        while let Poll::Ready(item) = self.streams.poll_next_unpin(&mut Context::from_waker(&waker))
        {
            match item? {
                Item::Event(event) => return Some(event),
                Item::Joined(peer) => self.follow(peer),
                Item::Sent => self.open_sends -= 1,
            }
        }
        None
    }

    /// Gives what has been sent a moment to arrive, and ends every connection.
    pub(super) fn close(&mut self) {
        let waker = Waker::from(self.bell.clone());
        let mut closing = pin!(self.handle.close(MOMENT));
        while closing.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
            await_readable(&[self.file()], Some(MOMENT));
            self.bell.0.clear();
        }
        self.streams.clear();
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        self.close();
    }
}
