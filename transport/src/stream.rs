//! The optional parts of a network that is a byte stream, and so has no RDMA: long data without a copy, and answers
//! to one-sided requests from whichever thread reads them.

use crate::{LinkId, Payload, Room};

/// Frames of any length, which go from one program's buffer to the other's. Each may arrive as several frames, with
/// the same header and the payload's pieces in order.
pub trait Bulk {
    /// Sends the start of a payload that is not empty. Returns how many bytes that is, or 0 if it cannot now.
    fn send(&mut self, link: LinkId, header: &[u64; 3], payload: Payload<'_>) -> usize;

    /// Takes bytes that [`Event::Bulk`](crate::Event::Bulk) has just offered, and returns how many, which may be 0.
    fn receive(&mut self, link: LinkId, sink: Room<'_>) -> usize;

    /// Says that the peer owes `len` bytes in all, which may have to be kept until the core reads them.
    fn expect(&mut self, link: LinkId, len: usize);

    /// Lets the link's next frame wait for another, for as long as the endpoint has other work.
    fn defer_next(&mut self, link: LinkId);
}

/// Where a responder's frames go. There is always room.
pub trait Replies {
    /// Gives `fill` room for a frame of `len` bytes, or for the longest. It returns how many it has used, or nothing
    /// to send no frame.
    fn reply(&mut self, len: usize, fill: &mut dyn FnMut(Room<'_>) -> Option<usize>);
}

/// The target's side of one link's emulated one-sided operations. No call waits for the program's thread.
pub trait Responder: Send {
    /// Serves a frame, or keeps it to be served in its turn. Returns false if it is not a request, and an error if it
    /// must cost the peer its link.
    fn take(&mut self, frame: Payload<'_>, replies: &mut dyn Replies)
    -> Result<bool, &'static str>;

    /// Whether it keeps requests, for which [`resume`](Self::resume) must be polled, even once the link has ended.
    fn is_waiting(&self) -> bool;

    /// Serves those that it can now.
    fn resume(&mut self, replies: &mut dyn Replies);

    /// Whether the endpoint has any key that a request could name.
    fn is_in_use(&self) -> bool;
}

/// Makes an endpoint's responders.
pub trait Responders: Send + Sync {
    /// One for a new link with `peer`.
    fn for_link(&self, peer: crate::EndpointId) -> Box<dyn Responder>;
}
