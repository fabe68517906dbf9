//! The general way in: the frames of shm channels and the events of providers, one at a time. And the
//! arming of both for sleep.

use matchwire_shm::{EVENTS_BIT, Poller, RingFrame, ShmChannel, ShmLocal, links_of};
use matchwire_transport::{self as transport, Payload, Sleep};

use super::{Connections, Frame, Header, Link, NewLink, TypedWrId, Violation};
use crate::{Peer, setup::AnyProvider};

/// Polling this many channels is cheaper than arming one.
const ALWAYS_POLLED: usize = 2;

/// Names a network among the providers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct NetworkId(pub(super) usize);

/// What a provider has reported, in terms of peers.
pub(crate) enum Event<'a> {
    Frame(Frame<'a>),
    /// Up to `len` bytes of a frame's payload can be read straight into their sink.
    Bulk {
        peer: Peer,
        header: Header,
        len: usize,
    },
    /// A WR has completed, with the bytes that it fetched if it was staged.
    Completed {
        peer: Peer,
        work: TypedWrId,
        fetched: Option<Payload<'a>>,
    },
    /// A write of a rendezvous has failed, and its link lives on.
    Failed {
        peer: Peer,
        work: TypedWrId,
    },
    /// Memory of the peer's that was asked for has been mapped, or cannot be.
    Mapped(Peer),
    Connected(NewLink),
    /// The link has ended, after all of its frames.
    Lost {
        peer: Peer,
        reason: String,
    },
    Malformed {
        peer: Peer,
        fault: Violation,
    },
    /// It was of a link that has been ended.
    Stale,
}

pub(super) struct DeferredEvent {
    pub(super) network: NetworkId,
    pub(super) event: transport::Event<'static>,
}

/// Parts an event from the borrow of its provider, which must be usable while the event is handled.
///
/// # Safety
///
/// Its payload must not be used once that provider has been polled again, or has disconnected the link.
#[inline(always)]
pub(super) unsafe fn detach<'a>(
    event: Option<transport::Event<'_>>,
) -> Option<transport::Event<'a>> {
    // SAFETY: only the lifetime changes, and the provider leaves the bytes in place for that long.
    unsafe { std::mem::transmute(event) }
}

/// The next frame of an shm channel, which stays there until it is [consumed](Connections::consume).
pub(crate) struct Peeked<'a> {
    position: RingFrame,
    pub(crate) frame: Result<Frame<'a>, Violation>,
}

impl Connections {
    /// The peer of the channel at this place among those that are polled.
    #[inline(always)]
    pub(crate) fn polled_peer(&self, place: usize) -> Option<Peer> {
        self.polled.get(place).copied()
    }

    /// Whether a peer has a frame waiting that no [`Event`] will report.
    #[inline(always)]
    pub(crate) fn has_frame(&self, peer: Peer) -> bool {
        self.link(peer).and_then(Link::channel).is_some_and(|channel| channel.peek().is_some())
    }

    /// That frame.
    ///
    /// # Safety
    ///
    /// Its payload must not be used once it has been consumed, or its link has been ended.
    #[inline(always)]
    pub(crate) unsafe fn peek<'a>(&self, peer: Peer) -> Option<Peeked<'a>> {
        let channel = self.link(peer)?.channel()?;
        let position = channel.peek()?;
        let header = Header::from_words(position.words);
        let frame = match channel.payload(&position) {
            Some(payload) => {
                // SAFETY: the channel keeps the bytes mapped, and the caller vouches for how long.
                Ok(Frame { peer, header, payload: unsafe { Payload::from_raw(payload.bytes()) } })
            }
            None => Err(Violation("it sent a frame that lies outside its memory")),
        };
        Some(Peeked { position, frame })
    }

    /// Gives a frame's room back to its sender.
    #[inline(always)]
    pub(crate) fn consume(&mut self, peer: Peer, peeked: Peeked<'_>) {
        if let Some(path) = self.link_mut(peer).and_then(Link::shm_path) {
            path.channel.consume(&peeked.position);
        }
    }

    /// Whether there is a network, which must be polled on every pass.
    #[inline(always)]
    pub(crate) fn has_networks(&self) -> bool {
        self.providers.has_networks
    }

    /// Comes between two looks at the shm channels that find nothing. Without it the processor runs many looks ahead,
    /// and must undo them all when a frame comes. Polling a network keeps them apart anyway.
    #[inline(always)]
    pub(crate) fn relax(&self) {
        if !self.has_networks() {
            std::hint::spin_loop();
        }
    }

    /// The first network at or after a place among the providers.
    #[inline]
    pub(crate) fn network_from(&self, place: usize) -> Option<(NetworkId, usize)> {
        let is_network = |provider: &AnyProvider| matches!(provider, AnyProvider::Network(_));
        let found = place + self.providers.all.get(place..)?.iter().position(is_network)?;
        Some((NetworkId(found), found + 1))
    }

    /// The event that a blocking receive has taken from a network and left. It comes before any other.
    ///
    /// # Safety
    ///
    /// As for [`poll_network`](Self::poll_network).
    #[inline(always)]
    pub(crate) unsafe fn take_deferred_event<'a>(&mut self) -> Option<Event<'a>> {
        let DeferredEvent { network, event } = self.providers.deferred.take()?;
        Some(self.translate(network.0, event))
    }

    /// The next event of a network.
    ///
    /// # Safety
    ///
    /// No event may be held. The payload must not be used once a network has been polled again, or a link
    /// has been ended.
    #[inline(always)]
    pub(crate) unsafe fn poll_network<'a>(&mut self, network: NetworkId) -> Option<Event<'a>> {
        let Some(event) = self.providers.network(network).poll() else {
            self.providers.cq_empty_count += u64::from(self.providers.with_mrs == Some(network));
            return None;
        };
        // SAFETY: the caller vouches for its use.
        let event = unsafe { detach(Some(event)) }?;
        Some(self.translate(network.0, event))
    }

    #[inline(always)]
    fn translate<'a>(&self, provider: usize, event: transport::Event<'a>) -> Event<'a> {
        let peer_on = |link| self.providers.peer_on(provider, link);
        let event = match event {
            transport::Event::Frame(link, bytes) => peer_on(link).map(|peer| match bytes.words() {
                Some((words, payload)) => {
                    Event::Frame(Frame { peer, header: Header::from_words(words), payload })
                }
                None => Event::Malformed { peer, fault: Violation::WRONG_LENGTH },
            }),
            transport::Event::Bulk(link, words, len) => peer_on(link).map(|peer| Event::Bulk {
                peer,
                header: Header::from_words(words),
                len,
            }),
            transport::Event::Completed(link, wr_id, fetched) => peer_on(link)
                .zip(TypedWrId::decode(wr_id))
                .map(|(peer, work)| Event::Completed { peer, work, fetched }),
            transport::Event::Failed(link, wr_id) => peer_on(link)
                .zip(TypedWrId::decode(wr_id))
                .map(|(peer, work)| Event::Failed { peer, work }),
            transport::Event::Mapped(link) => peer_on(link).map(Event::Mapped),
            transport::Event::Connected(connection) => {
                Some(Event::Connected(NewLink { provider, connection }))
            }
            transport::Event::Lost(link, reason) => {
                peer_on(link).map(|peer| Event::Lost { peer, reason })
            }
        };
        event.unwrap_or(Event::Stale)
    }

    /// Whether a channel that is not polled, or the shm provider, wants attention.
    #[inline(always)]
    pub(crate) fn has_ready_bits(&self) -> bool {
        self.providers.local.ready_set().any()
    }

    /// Starts to poll the channels that want attention, and returns whether the shm provider has events.
    pub(crate) fn take_ready_bits(&mut self) -> bool {
        let Some(provider) = self.providers.shm.filter(|_| self.has_ready_bits()) else {
            // A dropped handle or a dial can signal an endpoint that has no shm.
            self.providers.local.ready_set().drain(|_| {});
            return false;
        };
        let routes = self.providers.routes(provider);
        let mut has_events = false;
        self.providers.local.ready_set().drain(|bit| {
            has_events |= bit == EVENTS_BIT;
            for &peer in links_of(bit).map_while(|link| routes.get(link)) {
                if let Some(path) = self.peers.link_mut(peer).and_then(Link::shm_path)
                    && !std::mem::replace(&mut path.is_polled, true)
                {
                    self.polled.push(peer);
                }
            }
        });
        if has_events {
            // An event may be that a disconnected peer has let go of its staging blocks.
            self.providers.local.pool().sweep();
        }
        has_events
    }

    /// The next event of the shm provider, none of which has a payload.
    pub(crate) fn poll_shm_event(&mut self) -> Option<Event<'static>> {
        let provider = self.providers.shm?;
        let event = match self.providers.shared_memory()?.poll()? {
            transport::Event::Connected(connection) => transport::Event::Connected(connection),
            transport::Event::Mapped(link) => transport::Event::Mapped(link),
            transport::Event::Lost(link, reason) => transport::Event::Lost(link, reason),
            transport::Event::Frame(..)
            | transport::Event::Bulk(..)
            | transport::Event::Failed(..)
            | transport::Event::Completed(..) => {
                return Some(Event::Stale);
            }
        };
        Some(self.translate(provider, event))
    }

    /// Has the next pass poll the shm provider again, whose events have not all been taken.
    pub(crate) fn set_events_bit(&mut self) {
        let _is_asleep = self.providers.local.ready_set().set(EVENTS_BIT);
    }

    /// Stops polling the channels that have been idle since the last call, if many are polled.
    pub(crate) fn arm_idle_channels(&mut self) {
        if self.polled.len() > ALWAYS_POLLED {
            matchwire_shm::arm_idle_channels(&mut Channels(self));
        }
    }

    /// Asks every provider and channel of `owner`'s connections to wake the endpoint. `last_pass` then makes
    /// progress once, and returns whether anything happened. It is a closure so that loom checks this very order
    /// of arming, looking and sleeping. [`wake_up`](Self::wake_up) must follow.
    pub(crate) fn prepare_to_sleep<T: AsRef<Self> + AsMut<Self>>(
        owner: &mut T,
        last_pass: impl FnOnce(&mut T) -> bool,
    ) -> Sleep {
        for provider in &mut owner.as_mut().providers.all {
            provider.as_provider_mut().arm();
        }
        matchwire_shm::prepare_to_sleep(&mut Channels(owner), |channels| last_pass(channels.0))
    }

    /// Says that the endpoint is awake, so that peers need no system call to signal it.
    pub(crate) fn wake_up(&self) {
        self.providers.local.wake_up();
    }
}

impl AsRef<Self> for Connections {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl AsMut<Self> for Connections {
    fn as_mut(&mut self) -> &mut Self {
        self
    }
}

/// The shm channels of whatever has the connections.
struct Channels<'a, T>(&'a mut T);

impl<T: AsRef<Connections> + AsMut<Connections>> Poller for Channels<'_, T> {
    fn local(&self) -> &ShmLocal {
        &AsRef::<Connections>::as_ref(&*self.0).providers.local
    }

    fn retain_polled(&mut self, mut keep: impl FnMut(&mut ShmChannel) -> bool) {
        let Connections { polled, peers, .. } = self.0.as_mut();
        polled.retain(|&peer| {
            let Some(path) = peers.link_mut(peer).and_then(Link::shm_path) else { return false };
            path.is_polled = keep(&mut path.channel);
            path.is_polled
        });
    }

    fn for_each_blocked(&mut self, visit: impl FnMut(&ShmChannel)) {
        let conn = self.0.as_mut();
        conn.backlog.peers().filter_map(|peer| conn.link(peer)?.channel()).for_each(visit);
    }
}
