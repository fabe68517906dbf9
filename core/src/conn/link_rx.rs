//! The fast way in: offers the frames that a link has to a [`FrameConsumer`], which takes those that it can finish
//! with on the spot. The first that it declines stays where it is, for the worker's general dispatch.

use std::{mem::ManuallyDrop, ops::ControlFlow};

use matchwire_shm::{Burst, RingFrame, ShmChannel};
use matchwire_transport::{Event, Payload};

use super::{
    Connections, Frame, Header, Link, NetworkId, RxCredits, Traffic,
    link::{Path, ShmPath},
    polling::DeferredEvent,
};
use crate::{Peer, setup::AnyProvider};

/// Some frames of one link, in order.
pub(crate) trait Frames {
    /// Whether each payload is of a few bytes at most.
    const ARE_SHORT: bool = false;

    /// Consumes frames for as long as `take` returns true.
    fn take_while(self, take: impl FnMut(Header, Payload<'_>) -> bool);
}

/// The receiving side of one link.
pub(crate) struct LinkRx<'a, F> {
    pub(crate) peer: Peer,
    pub(crate) credits: &'a mut RxCredits,
    pub(crate) traffic: &'a mut Traffic,
    pub(crate) frames: F,
}

/// What lands messages from a [`LinkRx`]. It is a trait, and not a closure, so that it is compiled for each kind
/// of [`Frames`].
pub(crate) trait FrameConsumer {
    /// Returns whether it took any frame.
    fn land<F: Frames>(&mut self, rx: LinkRx<'_, F>) -> bool;
}

/// All that an shm channel holds. With `SHORT`, only as far as each frame fills one slot of the ring.
struct ShmBurst<'a, const SHORT: bool>(Burst<'a>);

impl<const SHORT: bool> Frames for ShmBurst<'_, SHORT> {
    const ARE_SHORT: bool = SHORT;

    #[inline(always)]
    fn take_while(self, mut take: impl FnMut(Header, Payload<'_>) -> bool) {
        let Self(mut burst) = self;
        while let Some(frame) = burst.peek()
            && let Some(payload) =
                if SHORT { burst.short_payload(&frame) } else { burst.payload(&frame) }
            && take(Header::from_words(frame.words), payload)
        {
            burst.pass(&frame);
        }
        burst.end();
    }
}

/// The first frame of an shm channel.
struct First<'a> {
    channel: &'a mut ShmChannel,
    frame: RingFrame,
}

impl Frames for First<'_> {
    #[inline(always)]
    fn take_while(self, mut take: impl FnMut(Header, Payload<'_>) -> bool) {
        if let Some(payload) = self.channel.payload(&self.frame)
            && take(Header::from_words(self.frame.words), payload)
        {
            self.channel.consume(&self.frame);
        }
    }
}

/// A frame that a network has given.
impl Frames for Frame<'_> {
    #[inline(always)]
    fn take_while(self, mut take: impl FnMut(Header, Payload<'_>) -> bool) {
        take(self.header, self.payload);
    }
}

impl Connections {
    /// Offers the frames of a peer's shm channel, or with `SHORT` the leading ones that are short. The
    /// consumer could take as many as `expected`.
    #[inline(always)]
    pub(crate) fn offer_burst<const SHORT: bool>(
        &mut self,
        peer: Peer,
        expected: usize,
        consumer: &mut impl FrameConsumer,
    ) -> bool {
        let Some(Link { path: Path::Shm(path), rx_credits, traffic, .. }) = self.link_mut(peer)
        else {
            return false;
        };
        let burst = path.channel.burst();
        if SHORT {
            burst.prefetch(expected);
        }
        let frames = ShmBurst::<SHORT>(burst);
        consumer.land(LinkRx { peer, credits: rx_credits, traffic, frames })
    }

    /// Offers one frame from a network.
    #[inline(always)]
    pub(crate) fn offer_frame(
        &mut self,
        frame: Frame<'_>,
        consumer: &mut impl FrameConsumer,
    ) -> bool {
        let peer = frame.peer;
        let Some(Link { rx_credits, traffic, .. }) = self.link_mut(peer) else { return false };
        consumer.land(LinkRx { peer, credits: rx_credits, traffic, frames: frame })
    }

    /// Looks once at the channels that are polled, and offers the first frame that it finds. Breaks with
    /// whether that was taken.
    #[inline(always)]
    pub(crate) fn offer_next_on_shm(
        &mut self,
        consumer: &mut impl FrameConsumer,
    ) -> ControlFlow<bool> {
        for &peer in &self.polled {
            let Some(Link {
                path: Path::Shm(ShmPath { channel, .. }), rx_credits, traffic, ..
            }) = self.peers.link_mut(peer)
            else {
                return ControlFlow::Break(false);
            };
            if let Some(frame) = channel.peek() {
                let frames = First { channel, frame };
                let rx = LinkRx { peer, credits: rx_credits, traffic, frames };
                return ControlFlow::Break(consumer.land(rx));
            }
        }
        ControlFlow::Continue(())
    }

    /// Polls the networks until one has an event, and offers that if it is a frame. Breaks with whether it was taken.
    /// An event that is not taken is held for the next pass.
    #[inline(always)]
    pub(crate) fn offer_next_on_networks(
        &mut self,
        consumer: &mut impl FrameConsumer,
    ) -> ControlFlow<bool> {
        if self.providers.deferred.is_some() {
            return ControlFlow::Break(false);
        }
        // A frame owns nothing, and `ManuallyDrop` spares the call that would find that out.
        let mut polled = ManuallyDrop::new(None);
        let has_event = |provider: &mut AnyProvider| {
            if let AnyProvider::Network(network) = provider {
                // SAFETY: the event is finished with here or held, and no network is polled while one is held.
                // The worker takes the held event before it ends a link.
                polled = ManuallyDrop::new(unsafe { super::polling::detach(network.poll()) });
            }
            polled.is_some()
        };
        let Some(position) = self.providers.all.iter_mut().position(has_event) else {
            return ControlFlow::Continue(());
        };
        if let Some(Event::Frame(link, bytes)) = *polled
            && let Some(peer) = self.providers.peer_on(position, link)
            && let Some((words, payload)) = bytes.words()
            && self
                .offer_frame(Frame { peer, header: Header::from_words(words), payload }, consumer)
        {
            return ControlFlow::Break(true);
        }
        let network = NetworkId(position);
        self.providers.deferred = polled.take().map(|event| DeferredEvent { network, event });
        ControlFlow::Break(false)
    }
}
