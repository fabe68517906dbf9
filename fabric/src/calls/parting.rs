//! The orderly end of a link, and of all of them.

use matchwire_core::provider::LinkId;

use super::{Calls, Stage};
use crate::{packet::Packet, traffic::Traffic};

impl Calls {
    /// Notes that the core has finished with a link.
    pub(crate) fn close(&mut self, id: LinkId) {
        self.release(id);
        self.enter(id, Stage::Closing(false));
        self.closing.push(id);
    }

    /// Takes leave of each closed link's peer once this side's writes have ended, and forgets the link
    /// once the peer has done the same.
    pub(crate) fn tidy(&mut self, traffic: &mut Traffic) {
        for id in std::mem::take(&mut self.closing) {
            let is_writing = traffic.is_writing(id);
            let Some(link) = traffic.link(id) else { continue };
            if !is_writing && matches!(self.enter(id, Stage::Closing(true)), Stage::Closing(false))
            {
                self.send(id, &Packet::Farewell(link.flow.sent));
            }
            if link.has_hung_up && !is_writing {
                self.hang_up(id);
            }
            if self.lines[id].socket.is_none() && link.last_words.is_none() {
                self.haunted.insert(id);
            }
            match self.lines[id].socket.is_none() && traffic.remove(id) {
                true => self.remove(id),
                false => self.closing.push(id),
            }
        }
    }

    pub(crate) fn has_closing(&self) -> bool {
        !self.closing.is_empty()
    }

    /// Ends every line, and asks each peer to show that it has heard.
    pub(crate) fn take_leave(&mut self, traffic: &mut Traffic) {
        self.listen(false);
        for id in self.lines.select(|line| matches!(line.stage, Stage::Open(..))) {
            traffic.close(id);
            self.close(id);
        }
        for id in self.lines.select(|line| !matches!(line.stage, Stage::Closing(_))) {
            self.lines.get(id).is_some().then(|| self.remove(id));
        }
        self.tidy(traffic);
        self.awaited.extend(self.lines.select(|line| line.socket.is_some()));
        self.awaited.iter().for_each(|&id| self.send(id, &Packet::Ping));
    }

    pub(crate) fn has_left(&self) -> bool {
        self.awaited.is_empty()
    }
}
