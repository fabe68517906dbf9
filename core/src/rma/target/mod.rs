//! The target's side of emulated accesses.
//!
//! A fragment is served only when there is room for its reply, so nothing is held but the fragments themselves,
//! of which an origin may have [`MAX_UNANSWERED`](super::wire::MAX_UNANSWERED). Those that wait when their origin
//! goes are served without a reply, since their operations may have completed there.
//!
//! This part touches no request table and no state of the origin's side. So a provider can have a [`responder`] do
//! the same while the program computes.

mod fragment;
mod queue;
mod responder;

use matchwire_transport::Room;

pub(super) use self::responder::Owner;
use self::{
    fragment::{Delay, ReplyPath, Requester},
    queue::{Queue, Spares},
};
use super::exports::ServedKeys;
use crate::{
    Peer,
    conn::{Blocked, Frame, Header, LinkTx, LockHolderId, PeerMap, Violation},
    context::Context,
};

impl ReplyPath for LinkTx<'_> {
    #[inline]
    fn reply(
        &mut self,
        want: usize,
        fill: impl FnOnce(Room<'_>, LockHolderId<'_>) -> Option<(Header, usize)>,
    ) -> Result<(), Blocked> {
        self.write_as_owner(want, fill)
    }
}

/// The target for the links whose frames come through the worker.
pub(super) struct EmulatedTarget {
    keys: ServedKeys,
    waiting: PeerMap<Queue>,
    /// For each origin that has gone, its fragments that wait for a lock.
    orphaned: Vec<Queue>,
    /// Whether a connected origin's fragment has found a lock busy since the last tick.
    has_met_lock: bool,
    spares: Spares,
}

impl EmulatedTarget {
    pub(super) fn new(keys: ServedKeys) -> Self {
        Self {
            keys,
            waiting: PeerMap::default(),
            orphaned: Vec::new(),
            has_met_lock: false,
            spares: Spares::default(),
        }
    }

    #[inline]
    pub(super) fn has_waiting(&self, origin: Peer) -> bool {
        self.waiting.get(origin).is_some_and(|queue| !queue.is_empty())
    }

    pub(super) fn is_waiting_for_lock(&self) -> bool {
        self.has_met_lock || !self.orphaned.is_empty()
    }

    pub(super) fn tick(&mut self) {
        self.has_met_lock = false;
    }

    /// Serves a fragment from its frame, or leaves it waiting for [`progress_pending`](Self::progress_pending).
    pub(super) fn fragment_arrived(
        &mut self,
        cx: &mut Context,
        frame: Frame<'_>,
    ) -> Result<(), Violation> {
        let id = cx.conn.peers().id_of(frame.peer);
        let mut tx = cx.conn.live_tx(frame.peer);
        let origin = Requester { id, is_on_node: tx.link().can_map() };
        self.waiting.entry(frame.peer).take(&self.keys, &mut tx, &mut self.spares, frame, origin)
    }

    /// Serves the fragments of an origin that have had to wait. `moved` is set if any ends.
    pub(super) fn progress_pending(
        &mut self,
        cx: &mut Context,
        origin: Peer,
        moved: &mut bool,
    ) -> Result<(), Blocked> {
        let Some(queue) = self.waiting.get_mut(origin) else { return Ok(()) };
        let served =
            queue.resume(&self.keys, &mut cx.conn.live_tx(origin), &mut self.spares, moved);
        if let Err(Delay::Lock(retry)) = served {
            self.has_met_lock = true;
            retry.schedule(&mut cx.pending_work);
        }
        served.map_err(|_| Blocked)
    }

    /// Takes over the fragments of an origin that has gone, and serves those that it can now.
    pub(super) fn link_ended(&mut self, cx: &mut Context, origin: Peer) {
        if let Some(queue) = self.waiting.remove(origin).filter(|queue| !queue.is_empty()) {
            self.orphaned.push(queue);
            self.poll(cx);
        }
    }

    /// Goes on with the fragments of origins that have gone, and returns whether any ended.
    pub(super) fn poll(&mut self, cx: &mut Context) -> bool {
        let mut moved = false;
        self.orphaned.retain_mut(|queue| {
            if let Err(retry) =
                queue.resume_unanswered(&self.keys, cx.conn.own_signer(), &mut moved)
            {
                retry.schedule(&mut cx.pending_work);
            }
            !queue.is_empty()
        });
        moved
    }
}
