//! The target of a link whose provider serves it without the worker, from whichever thread reads the link.

use std::sync::{
    Arc,
    atomic::{Ordering, fence},
};

use matchwire_transport::{Board, EndpointId, Payload, Replies, Responder, Responders, Room};

use super::{
    fragment::{ReplyPath, Requester},
    queue::{Queue, Spares},
};
use crate::{
    Peer,
    conn::{Blocked, Errand, Frame, Header, Kind, LockHolderId, OwnerId, Violation},
    rma::exports::ServedKeys,
};

/// What all of an endpoint's responders share.
#[derive(Clone)]
pub(in crate::rma) struct Owner {
    keys: ServedKeys,
    id: Arc<OwnerId>,
    board: Board,
}

impl Owner {
    pub(in crate::rma) fn new(keys: ServedKeys, id: OwnerId, board: Board) -> Self {
        Self { keys, id: id.into(), board }
    }
}

impl Responders for Owner {
    fn for_link(&self, peer: EndpointId) -> Box<dyn Responder> {
        Box::new(LinkResponder {
            owner: self.clone(),
            origin: Requester { id: Some(peer), is_on_node: false },
            queue: Queue::default(),
            spares: Spares::default(),
        })
    }
}

struct LinkResponder {
    owner: Owner,
    origin: Requester,
    queue: Queue,
    spares: Spares,
}

struct ToOrigin<'a> {
    replies: &'a mut dyn Replies,
    signer: LockHolderId<'a>,
}

impl ReplyPath for ToOrigin<'_> {
    fn reply(
        &mut self,
        want: usize,
        fill: impl FnOnce(Room<'_>, LockHolderId<'_>) -> Option<(Header, usize)>,
    ) -> Result<(), Blocked> {
        let mut fill = Some(fill);
        self.replies.reply(Header::BYTES + want, &mut |mut frame| {
            let (header, len) = fill.take()?(frame.reborrow().put_words(&[0; 3]), self.signer)?;
            frame.put_words(&header.to_words());
            Some(Header::BYTES + len)
        });
        Ok(())
    }
}

impl Responder for LinkResponder {
    fn take(
        &mut self,
        frame: Payload<'_>,
        replies: &mut dyn Replies,
    ) -> Result<bool, &'static str> {
        let Some((words, payload)) = frame.words() else { return Ok(false) };
        let header = Header::from_words(words);
        let mut path = ToOrigin { replies, signer: self.owner.id.signer() };
        if header.is(Kind::RmaFragment) {
            // A put may be the signal that the earlier ones are done.
            fence(Ordering::Release);
            let frame = Frame { peer: Peer::NULL, header, payload };
            let taken =
                self.queue.take(&self.owner.keys, &mut path, &mut self.spares, frame, self.origin);
            return taken.map(|()| true).map_err(|Violation(fault)| fault);
        }
        if header.is(Kind::ReadBoard) {
            let value =
                Header::new(Kind::BoardValue, [header.arg(), self.owner.board.read(header.arg())]);
            let _always_room = path.reply(0, |_, _| Some((value, 0)));
            return Ok(true);
        }
        let is_for_access = header.is(Kind::Ping) && matches!(Errand::of(header), Errand::Access);
        if is_for_access {
            let _always_room =
                path.reply(0, |_, _| Some((Header::with_arg(Kind::Pong, header.arg()), 0)));
        }
        Ok(is_for_access)
    }

    fn is_waiting(&self) -> bool {
        !self.queue.is_empty()
    }

    fn resume(&mut self, replies: &mut dyn Replies) {
        let mut path = ToOrigin { replies, signer: self.owner.id.signer() };
        let _still_busy =
            self.queue.resume(&self.owner.keys, &mut path, &mut self.spares, &mut false);
    }

    fn is_in_use(&self) -> bool {
        !self.owner.keys.lock().is_empty()
    }
}
