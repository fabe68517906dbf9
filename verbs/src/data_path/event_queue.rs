//! The events that wait for the core. Those of a removed link are discarded without a search.

use std::collections::VecDeque;

use matchwire_transport::{Event, LinkId, WrId};

use crate::memory::Buffer;

/// What an event that concerns no link has in place of one.
pub(super) const NO_LINK: LinkId = LinkId(u32::MAX);

/// An event, and the buffer that holds its bytes.
pub(super) struct Ready {
    pub(super) link: LinkId,
    pub(super) buffer: Option<Buffer>,
    pub(super) len: usize,
    pub(super) kind: ReadyKind,
}

pub(super) enum ReadyKind {
    Frame,
    /// One that came on a QP which its link has given up.
    LateFrame,
    Done(WrId),
    Other(Box<Event<'static>>),
}

#[derive(Default)]
pub(super) struct EventQueue {
    entries: VecDeque<Ready>,
    /// How many entries have ever been popped.
    popped: u64,
    /// By link id: how many entries had ever been pushed when a link with that id was last removed.
    removed_at: Vec<u64>,
}

impl EventQueue {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline(always)]
    pub(super) fn push(&mut self, ready: Ready) {
        self.entries.push_back(ready);
    }

    #[inline(always)]
    pub(super) fn pop(&mut self) -> Option<Ready> {
        let ready = self.entries.pop_front()?;
        self.popped += 1;
        Some(ready)
    }

    /// Whether the entry that was just popped, which is for `link`, has been discarded.
    #[inline(always)]
    pub(super) fn was_discarded(&self, link: LinkId) -> bool {
        self.removed_at.get(link.0 as usize).is_some_and(|&count| count >= self.popped)
    }

    /// Makes the frames now queued for `link` late ones.
    pub(super) fn make_late(&mut self, link: LinkId) {
        for ready in &mut self.entries {
            if ready.link == link && matches!(ready.kind, ReadyKind::Frame) {
                ready.kind = ReadyKind::LateFrame;
            }
        }
    }

    /// Discards the entries now queued for `link`, whose id is below `link_count`.
    pub(super) fn discard(&mut self, link: LinkId, link_count: usize) {
        self.removed_at.resize(link_count, 0);
        self.removed_at[link.0 as usize] = self.popped + self.entries.len() as u64;
    }
}
