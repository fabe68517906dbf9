//! Frames on their way out, the ACKs that `flow` owes a peer, and the CM's packets on a detour.

use matchwire_transport::LinkId;

use super::DataPath;
use crate::{
    endpoint::PostError,
    flow::Header,
    link::Phase,
    packet::Packet,
    pool::{RequestId, Role},
};

impl DataPath {
    /// Where to put a frame of `len` bytes for `commit`, if the link can take one.
    #[inline(always)]
    pub(crate) fn reserve(&mut self, id: LinkId, len: usize) -> Option<*mut u8> {
        let link = self.links.get(id.0 as usize)?.as_ref().filter(|link| link.takes_frames())?;
        // `commit` will want another buffer if this one stays with the provider.
        if Header::BYTES + len > self.endpoint.attrs.inject {
            let next = self.pool.take(&self.endpoint, link.posted);
            self.is_congested |= next.is_none();
            self.pool.give_back(next?);
        }
        Some(self.pool[self.draft].buffer.ptr.wrapping_add(Header::BYTES))
    }

    #[inline(always)]
    pub(crate) fn commit(&mut self, id: LinkId, len: usize) {
        let Some(Some(link)) = self.links.get_mut(id.0 as usize) else { return };
        if !link.is_open() {
            return;
        }
        let message = self.pool[self.draft].first(Header::BYTES + len);
        // SAFETY: a buffer is aligned, and has room for the header before the frame.
        unsafe {
            message.ptr.cast::<Header>().write(link.flow.frame(link.their_cookie));
            if message.len <= self.endpoint.attrs.inject
                && self.endpoint.inject(link.address, message).is_ok()
            {
                return;
            }
        }
        self.send_draft(id, message.len);
    }

    #[inline(never)]
    fn send_draft(&mut self, id: LinkId, len: usize) {
        match self.pool.demand(&self.endpoint) {
            Ok(next) => {
                let unsent = Some((std::mem::replace(&mut self.draft, next), len));
                if let Some(link) = self.link(id) {
                    link.unsent = unsent;
                }
                self.push(id);
            }
            Err(cause) => self.end(id, cause.to_string()),
        }
    }

    /// Offers the provider what a link has waiting: a frame, an ACK, and confirmations.
    #[inline(never)]
    pub(crate) fn push(&mut self, id: LinkId) {
        let pushed = self
            .push_unsent(id)
            .and_then(|()| self.push_ack(id))
            .and_then(|()| self.post_confirmation(id));
        match pushed {
            Ok(()) => {}
            Err(PostError::Again) => self.stall(id),
            Err(PostError::Failed(number)) => self.fail(id, number),
        }
    }

    fn push_unsent(&mut self, id: LinkId) -> Result<(), PostError> {
        let Some(Some(link)) = self.links.get_mut(id.0 as usize) else { return Ok(()) };
        let is_wanted = link.is_live() || link.was_cut && !link.has_peer_left();
        let Some((request, len)) = link.unsent.filter(|_| is_wanted) else { return Ok(()) };
        self.post_message(id, request, len)?;
        if let Some(link) = self.link(id) {
            link.unsent = None;
        }
        Ok(())
    }

    /// Sends the first `len` bytes of a request's buffer. Unless it fails, that takes the request.
    #[inline(always)]
    fn post_message(
        &mut self,
        id: LinkId,
        request: RequestId,
        len: usize,
    ) -> Result<(), PostError> {
        let link = self.links[id.0 as usize].as_mut().expect("the link is there");
        let message = self.pool[request].first(len);
        // A probe needs a completion, which alone can tell of its failure.
        let is_probe = matches!(link.phase, Phase::Unproven);
        // SAFETY: the request keeps its buffer and its context until its completion.
        unsafe {
            if len <= self.endpoint.attrs.inject && !is_probe {
                self.endpoint.inject(link.address, message)?;
                self.pool.give_back(request);
            } else {
                self.endpoint.send(link.address, message, self.pool[request].context())?;
                self.pool[request].role = Role::Send(id);
                link.posted += 1;
            }
        }
        Ok(())
    }

    /// Sends one of the CM's packets, or returns false if it must be offered again later.
    pub(crate) fn send_packet(&mut self, id: LinkId, packet: Packet) -> bool {
        let Some(link) = self.link(id) else { return true };
        let header = link.flow.header(link.their_cookie, packet.kind());
        let Ok(request) = self.pool.demand(&self.endpoint) else { return false };
        // SAFETY: a buffer is aligned, and is longer than a header.
        unsafe { self.pool[request].buffer.ptr.cast::<Header>().write(header) };
        let Err(error) = self.post_message(id, request, Header::BYTES) else { return true };
        self.pool.give_back(request);
        if let PostError::Failed(number) = error {
            self.fail(id, number);
        }
        error != PostError::Again
    }

    fn push_ack(&mut self, id: LinkId) -> Result<(), PostError> {
        let Some(Some(link)) = self.links.get_mut(id.0 as usize) else { return Ok(()) };
        if !link.is_live() || !link.flow.owes_ack() {
            return Ok(());
        }
        let request = self.pool.demand(&self.endpoint).map_err(|_| PostError::Again)?;
        // SAFETY: a buffer is aligned, and is longer than a header.
        unsafe {
            self.pool[request].buffer.ptr.cast::<Header>().write(link.flow.ack(link.their_cookie))
        };
        link.unsent = Some((request, Header::BYTES));
        let pushed = self.push_unsent(id);
        // An ACK that was refused is made afresh later, since a frame may need `unsent` meanwhile.
        if let Some(Some(link)) = self.links.get_mut(id.0 as usize) {
            match link.unsent.take() {
                Some((request, _)) => self.pool.give_back(request),
                None => link.flow.ack_sent(),
            }
        }
        pushed
    }
}
