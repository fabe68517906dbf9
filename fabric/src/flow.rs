//! The order, the credits and the acknowledgements of one link, over messages that keep no order.
//!
//! Each frame takes the next sequence number and one credit. So does a write with remote CQ data,
//! which the frames behind it then wait for. Every count is a running total, so a late header does
//! no harm.

use std::collections::VecDeque;

use bytemuck::{Pod, Zeroable};

/// The most frames that a peer holds for a link.
const MAX_CREDITS: u16 = 64;

/// What starts every message.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Header {
    /// The receiver's cookie for the link.
    pub(crate) cookie: u64,
    /// The frame's sequence number. In an ACK request, how many frames must arrive before it is
    /// answered.
    pub(crate) sequence: u16,
    arrived: u16,
    consumed: u16,
    pub(crate) kind: u16,
}

impl Header {
    pub(crate) const BYTES: usize = size_of::<Self>();
    pub(crate) const FRAME: u16 = 0;
    /// An ACK: a header with no frame, sent for its counts.
    const ACK: u16 = 1;
    /// An ACK that asks for one in return.
    const ACK_REQUEST: u16 = 2;
}

/// What takes a sequence number.
pub(crate) enum Item {
    Frame(Vec<u8>),
    /// A write with remote CQ data that has landed.
    Write,
}

#[derive(Default)]
pub(crate) struct Flow {
    pub(crate) sent: u16,
    /// How many of those `sent` the peer has received in order.
    pub(crate) acknowledged: u16,
    /// How many the peer has consumed, and so returned the credits for.
    freed: u16,
    /// The `sent` of the last ACK request, until the peer has acknowledged that many.
    asked: Option<u16>,
    /// Whether that request has yet to go out.
    must_ask: bool,
    pub(crate) arrived: u16,
    consumed: u16,
    /// The `consumed` that the peer was last sent.
    told: u16,
    /// How many frames the peer has asked to have acknowledged.
    ack_requested: Option<u16>,
    /// What has come ahead of its turn, from the next number on.
    early: VecDeque<Option<Item>>,
    /// Whether everything waits in `early`, since the link is not yet open.
    is_held: bool,
}

/// Whether `count` is at `target` or past it, allowing for wrapping.
#[inline(always)]
pub(crate) fn has_reached(count: u16, target: u16) -> bool {
    count.wrapping_sub(target) as i16 >= 0
}

impl Flow {
    /// One that passes nothing on, and so acknowledges nothing, until `release`.
    pub(crate) fn held() -> Self {
        // While `early` has a place, `take_in_turn` takes nothing.
        Self { early: [None].into(), is_held: true, ..Self::default() }
    }

    pub(crate) fn release(&mut self) {
        self.is_held = false;
        if self.early.iter().all(Option::is_none) {
            self.early.clear();
        }
    }

    #[inline(always)]
    pub(crate) fn credits(&self) -> u16 {
        MAX_CREDITS - self.sent.wrapping_sub(self.freed)
    }

    /// Whether a write with CQ data would leave plenty of credits for frames.
    pub(crate) fn has_spare_credits(&self) -> bool {
        self.credits() > MAX_CREDITS / 4
    }

    #[inline(always)]
    pub(crate) fn header(&self, cookie: u64, kind: u16) -> Header {
        Header { cookie, sequence: self.sent, arrived: self.arrived, consumed: self.consumed, kind }
    }

    /// The header of the next frame, which must have a credit.
    #[inline(always)]
    pub(crate) fn frame(&mut self, cookie: u64) -> Header {
        let header = self.header(cookie, Header::FRAME);
        self.sent = self.sent.wrapping_add(1);
        self.told = self.consumed;
        header
    }

    /// Whether the peer has the first `count` frames. If not, an ACK request becomes due.
    pub(crate) fn confirm(&mut self, count: u16) -> bool {
        // `count` may be of any age, so both are measured back from `sent`, which neither has passed.
        let has_them = self.sent.wrapping_sub(count) >= self.sent.wrapping_sub(self.acknowledged);
        if !has_them && self.asked.is_none_or(|asked| !has_reached(asked, count)) {
            self.ask();
        }
        has_them
    }

    pub(crate) fn ask(&mut self) {
        self.asked = Some(self.sent);
        self.must_ask = true;
    }

    #[inline(always)]
    fn owes_answer(&self) -> bool {
        self.ack_requested.is_some_and(|count| has_reached(self.arrived, count))
    }

    #[inline(always)]
    pub(crate) fn owes_ack(&self) -> bool {
        self.must_ask
            || self.owes_answer()
            || self.consumed.wrapping_sub(self.told) >= MAX_CREDITS / 2
    }

    pub(crate) fn ack(&self, cookie: u64) -> Header {
        self.header(cookie, if self.must_ask { Header::ACK_REQUEST } else { Header::ACK })
    }

    /// Records that the latest `ack` has gone out.
    pub(crate) fn ack_sent(&mut self) {
        self.must_ask = false;
        self.told = self.consumed;
        if self.owes_answer() {
            self.ack_requested = None;
        }
    }

    /// Takes the peer's counts.
    #[inline(always)]
    pub(crate) fn hear(&mut self, header: &Header) {
        let later = |old: u16, new: u16| {
            if new.wrapping_sub(old) <= self.sent.wrapping_sub(old) { new } else { old }
        };
        self.acknowledged = later(self.acknowledged, header.arrived);
        self.freed = later(self.freed, header.consumed);
        self.asked.take_if(|&mut asked| has_reached(self.acknowledged, asked));
        if header.kind == Header::ACK_REQUEST
            && self.ack_requested.is_none_or(|count| has_reached(header.sequence, count))
        {
            self.ack_requested = Some(header.sequence);
        }
    }

    /// Counts the arrival of `sequence` if it is the next, within its credit, and none is early.
    #[inline(always)]
    pub(crate) fn take_in_turn(&mut self, sequence: u16) -> bool {
        let is_next = sequence == self.arrived
            && self.early.is_empty()
            && sequence.wrapping_sub(self.consumed) < MAX_CREDITS;
        self.arrived = self.arrived.wrapping_add(is_next.into());
        is_next
    }

    /// Keeps an item for `next`, or returns false if the peer could not have sent it.
    pub(crate) fn keep(&mut self, sequence: u16, item: Item) -> bool {
        let place = usize::from(sequence.wrapping_sub(self.arrived));
        if place >= MAX_CREDITS.into() || sequence.wrapping_sub(self.consumed) >= MAX_CREDITS {
            return false;
        }
        self.early.resize_with(self.early.len().max(place + 1), || None);
        self.early[place].replace(item).is_none()
    }

    /// The next frame that was kept, if its turn has come.
    pub(crate) fn next(&mut self) -> Option<Vec<u8>> {
        loop {
            let item = self.early.pop_front_if(|item| item.is_some() && !self.is_held)??;
            self.arrived = self.arrived.wrapping_add(1);
            match item {
                Item::Frame(bytes) => return Some(bytes),
                Item::Write => self.consume(),
            }
        }
    }

    /// Whether a frame has arrived that the core has not finished with.
    pub(crate) fn has_unconsumed(&self) -> bool {
        self.arrived != self.consumed
    }

    #[inline(always)]
    pub(crate) fn consume(&mut self) {
        self.consumed = self.consumed.wrapping_add(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Messages each way are delivered in any order, past several wraps of the counts.
    #[test]
    fn frames_come_in_order_and_every_ack_request_is_answered() {
        let mut sender = Flow::default();
        let mut receiver = Flow::default();
        let mut random = fastrand::Rng::with_seed(1);
        let mut there = vec![];
        let mut back = vec![];
        let mut sent = 0u32;
        let mut received = 0u32;
        for _ in 0..3_000_000 {
            match random.u8(..4) {
                0 if sent < 200_000 && sender.credits() > 0 => {
                    there.push((sender.frame(0), sent));
                    sent += 1;
                }
                1 if !there.is_empty() => {
                    let (header, number): (Header, u32) =
                        there.swap_remove(random.usize(..there.len()));
                    receiver.hear(&header);
                    assert!(
                        header.kind != Header::FRAME
                            || receiver
                                .keep(header.sequence, Item::Frame(number.to_le_bytes().into()))
                    );
                    while let Some(bytes) = receiver.next() {
                        assert_eq!(bytes, received.to_le_bytes());
                        received += 1;
                        receiver.consume();
                    }
                }
                2 if !back.is_empty() => sender.hear(&back.swap_remove(random.usize(..back.len()))),
                3 if sent.is_multiple_of(50) => _ = sender.confirm(sender.sent),
                _ => {}
            }
            if sender.owes_ack() {
                there.push((sender.ack(0), 0));
                sender.ack_sent();
            }
            if receiver.owes_ack() {
                back.push(receiver.ack(0));
                receiver.ack_sent();
            }
        }
        assert!(received == 200_000 && sender.confirm(sender.sent));
    }

    #[test]
    fn frames_that_come_before_the_link_opens_wait_for_that() {
        let mut flow = Flow::held();
        for sequence in [0, 1] {
            assert!(!flow.take_in_turn(sequence));
            assert!(flow.keep(sequence, Item::Frame(vec![sequence as u8])));
            assert_eq!(flow.next(), None);
        }
        flow.release();
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| flow.next())), [[0], [1]]);
        assert!(flow.take_in_turn(2));
    }

    #[test]
    fn a_count_stays_confirmed_however_many_frames_follow() {
        let mut flow = Flow { sent: 40_000, acknowledged: 39_990, ..Flow::default() };
        assert!(flow.confirm(1) && flow.confirm(39_990) && !flow.confirm(39_991));
    }

    #[test]
    fn a_repeated_frame_and_one_without_credit_are_refused() {
        let mut flow = Flow::default();
        assert!(
            flow.keep(1, Item::Write)
                && !flow.keep(1, Item::Write)
                && !flow.keep(MAX_CREDITS, Item::Write)
        );
        let mut flow = Flow::default();
        assert!((0..MAX_CREDITS).all(|sequence| flow.take_in_turn(sequence)));
        assert!(
            !flow.take_in_turn(MAX_CREDITS)
                && !flow.keep(MAX_CREDITS, Item::Write)
                && !flow.keep(0, Item::Write)
        );
    }
}
