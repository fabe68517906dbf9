//! The orderly end of a link, and of all of them.
//!
//! Each side sends `Disconnect` once its writes have ended, and `Quiesced` once its reads have too. The
//! control thread does both, so a peer that computes answers as promptly as any.

use matchwire_transport::{LinkId, wireup::Connections};

use super::{Channel, ConnectionManager, Paths, Stage};
use crate::packet::Packet;

/// The last packet of the disconnect that this side has sent.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Sent {
    #[default]
    Nothing,
    Disconnect,
    Quiesced,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Disconnecting {
    sent: Sent,
    /// Whether the core has finished with the link, so that its number may be used again.
    is_closed: bool,
}

impl Disconnecting {
    /// Forgets the packets that went over a control connection which has been lost.
    pub(super) fn send_again(&mut self) {
        self.sent = Sent::Nothing;
    }
}

impl ConnectionManager {
    /// Starts the disconnect of a link that has ended.
    pub(crate) fn start_disconnect(&mut self, paths: &mut Paths<'_>, id: LinkId) {
        if let Some(link) = self.link(id).filter(|link| matches!(link.stage, Stage::Open(_))) {
            paths.conns.release(link.conn);
            link.stage = Stage::Disconnecting(Disconnecting::default());
        }
        self.pending_disconnects.insert(id);
    }

    /// Notes that the core has finished with a link.
    pub(super) fn close(&mut self, paths: &mut Paths<'_>, id: LinkId) {
        self.start_disconnect(paths, id);
        if let Some(link) = self.link(id)
            && let Stage::Disconnecting(progress) = &mut link.stage
        {
            progress.is_closed = true;
            paths.conns.disown(link.conn);
        }
    }

    /// Takes each disconnect as far as it can go now, and forgets the links that have been abandoned.
    pub(crate) fn advance_disconnects(&mut self, paths: &mut Paths<'_>) {
        for id in std::mem::take(&mut self.pending_disconnects) {
            let Some(link) = self.link(id) else { continue };
            let is_over = match link.stage {
                Stage::Disconnecting(progress) => self.advance_disconnect(paths, id, progress),
                Stage::Abandoned => true,
                Stage::Offered | Stage::Probing(..) | Stage::Agreed(_) | Stage::Open(_) => continue,
            };
            if paths.data_path.link(id).is_some_and(|link| link.posted > 0) {
                self.pending_disconnects.insert(id);
            } else if is_over {
                paths.data_path.remove(id);
                self.links.remove(id.0 as usize);
            }
        }
    }

    /// Returns whether both the peer and the core have finished with the link.
    fn advance_disconnect(
        &mut self,
        paths: &mut Paths<'_>,
        id: LinkId,
        mut progress: Disconnecting,
    ) -> bool {
        paths.data_path.settle(id);
        let is_writing = paths.data_path.is_writing(id);
        let Some(link) = paths.data_path.link(id) else { return false };
        let frames = link.flow.sent;
        let is_peer_quiesced = link.is_quiesced;
        let has_peer_disconnected = link.final_frames.is_some();
        if progress.sent != Sent::Quiesced && link.transfers.is_empty() {
            self.send(paths, id, Packet::Quiesced(frames));
            progress.sent = Sent::Quiesced;
        } else if progress.sent == Sent::Nothing && !is_writing {
            self.send(paths, id, Packet::Disconnect(frames));
            progress.sent = Sent::Disconnect;
        }
        let link = &mut self.links[id.0 as usize];
        link.stage = Stage::Disconnecting(progress);
        if is_peer_quiesced && progress.sent == Sent::Quiesced && link.outbox.is_empty() {
            self.hang_up(paths.conns, id);
        }
        let has_ended = matches!(self.links[id.0 as usize].channel, Channel::Ended);
        if has_ended && !has_peer_disconnected {
            self.unquiesced.insert(id);
        }
        has_ended && progress.is_closed
    }

    /// Whether some disconnect waits for operations to complete.
    pub(crate) fn awaits_completions(&self) -> bool {
        !self.pending_disconnects.is_empty()
    }

    /// Starts to disconnect every peer.
    pub(crate) fn disconnect_all(&mut self, paths: &mut Paths<'_>) {
        for id in self.select(|link| link.stage.has_opened()) {
            paths.data_path.close(id);
            self.close(paths, id);
        }
        self.awaited.extend(self.select(|link| !matches!(link.channel, Channel::Ended)));
    }

    /// Whether every peer has finished its disconnect.
    pub(crate) fn has_left(&self) -> bool {
        self.awaited.is_empty()
    }

    /// Hangs up on the peers that have not, once libfabric's endpoint has been closed.
    pub(crate) fn hang_up_all(&mut self, conns: &mut Connections) {
        for id in self.select(|link| link.stage.has_opened()) {
            self.hang_up(conns, id);
        }
    }
}
