//! The link that was last used is the likeliest to be used next, so it is read without asking the epoll set.
//!
//! That saves a system call for each message. One that stays the favourite also leaves the set, which the kernel
//! would otherwise tell of each packet.

use matchwire_transport::LinkId;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Links;

/// The reads in a row after which it is worth two system calls to leave the set and come back.
const SETTLED: u32 = 64;

#[derive(Clone, Copy)]
pub(super) struct Favourite {
    id: LinkId,
    reads: u32,
}

impl Links {
    /// Notes that a link has been read from, or with no `reads` written to.
    #[inline]
    pub(super) fn favour(&mut self, id: LinkId, reads: u32) {
        match &mut self.favourite {
            Some(favourite) if favourite.id == id => {
                favourite.reads = favourite.reads.saturating_add(reads);
                if favourite.reads == SETTLED {
                    self.set_unwatched(id, true);
                }
            }
            Some(_) | None => {
                self.watch_all();
                self.favourite = Some(Favourite { id, reads });
            }
        }
    }

    /// Puts the favourite back in the set, as must be done before anyone sleeps on that.
    pub(super) fn watch_all(&mut self) {
        if let Some(Favourite { id, reads }) = &mut self.favourite
            && std::mem::take(reads) >= SETTLED
        {
            let id = *id;
            self.set_unwatched(id, false);
        }
    }

    fn set_unwatched(&mut self, id: LinkId, is_unwatched: bool) {
        if let Some(link) = self.link(id) {
            link.is_unwatched = is_unwatched;
            self.settle(id);
        }
    }

    /// Has the favourite be read next, and returns whether it is the only link.
    #[inline]
    pub(super) fn look_at_favourite(&mut self) -> bool {
        let Some(id) = self.favourite.map(|favourite| favourite.id) else { return false };
        let Some(link) = self.link(id).filter(|link| link.end.is_none()) else { return false };
        // A read that finds nothing takes the socket's lock, which would hold up a long transfer.
        let mut found = PollFlags::IN;
        if link.is_blocked || link.inbox.bulk().is_some() {
            let room = if link.is_blocked { PollFlags::OUT } else { PollFlags::empty() };
            let mut file = [PollFd::new(&link.stream, PollFlags::IN | room)];
            let _ = poll(&mut file, Some(&Timespec::default()));
            found = file[0].revents();
        }
        if !(found - PollFlags::IN).is_empty() {
            self.flush(id);
        }
        if !(found - PollFlags::OUT).is_empty() {
            self.note_readable(id);
        }
        self.links.len() == 1
    }
}
