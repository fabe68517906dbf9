//! Polling the CQ: CQEs become the core's events, and their buffers are posted again or freed.

use std::time::Instant;

use matchwire_transport::{Bytes, Event, LinkId, Payload, WrId};

use super::{
    DataPath, EventBuffer,
    event_queue::{NO_LINK, Ready, ReadyKind},
};
use crate::{
    batch::WrKind,
    completions::CQE_BATCH,
    link::{Link, Outstanding, SQ_BIT},
    memory::{Buffer, FRAME},
    sys,
};

/// Takes the credits that a frame has brought, and returns its length.
#[inline(always)]
fn note_received(link: &mut Link, wc: &sys::ibv_wc) -> usize {
    if wc.wc_flags & sys::IBV_WC_WITH_IMM != 0 {
        // SAFETY: the flag says that this is the field which is set.
        let credits = u32::from_be(unsafe { wc.__bindgen_anon_1.imm_data });
        link.recv_credits = link.recv_credits.saturating_add(credits as usize);
    }
    link.has_answered = true;
    (wc.byte_len as usize).min(FRAME)
}

impl DataPath {
    /// The next event. `add_new_links` is called before completions are handled, to add new links.
    /// `tidy` is called unless that would delay a lone frame.
    #[inline(always)]
    pub(crate) fn next(
        &mut self,
        mut add_new_links: impl FnMut(&mut Self),
        tidy: impl FnOnce(),
    ) -> Option<Event<'_>> {
        if let Some(lent) = self.lent.take() {
            self.recycle(lent);
        }
        if self.ready.is_empty() && self.has_only_the_cq() {
            let count = self.device.completions.poll(&mut self.completions);
            add_new_links(self);
            if self.ready.is_empty() && self.failed.is_empty() {
                if count == 0 {
                    tidy();
                    return None;
                }
                if count == 1
                    && let Some((link, buffer, len)) = self.take_lone_frame()
                {
                    self.lent = Some(EventBuffer { link, buffer, is_receive: true });
                    // SAFETY: the buffer is not used again before the next call, or the removal of its link.
                    return Some(Event::Frame(link, unsafe {
                        Payload::from_raw(Bytes { ptr: buffer.ptr(), len })
                    }));
                }
                if count == 1
                    && let Some((link, wr_id, buffer, len)) = self.take_lone_fetch()
                {
                    self.lent = Some(EventBuffer { link, buffer, is_receive: false });
                    // SAFETY: as above.
                    let fetched = unsafe { Payload::from_raw(Bytes { ptr: buffer.ptr(), len }) };
                    return Some(Event::Completed(link, wr_id, Some(fetched)));
                }
            }
            self.handle_cqes(count);
        }
        tidy();
        self.next_by_queue(add_new_links)
    }

    /// Whether there is nothing to look after but the CQ.
    #[inline(always)]
    fn has_only_the_cq(&self) -> bool {
        self.lingering.is_empty() && !self.has_active_lanes()
    }

    /// Handles the first CQE if it is a frame for an open link, which then need not pass through the queue.
    #[inline(always)]
    fn take_lone_frame(&mut self) -> Option<(LinkId, Buffer, usize)> {
        let wc = &self.completions[0];
        if wc.status != sys::IBV_WC_SUCCESS || wc.wr_id & SQ_BIT != 0 || wc.byte_len == 0 {
            return None;
        }
        let id = self.qp_index.find(wc.qp_num)?;
        let link =
            self.links.get_mut(id.0 as usize)?.as_mut().filter(|link| link.unopened.is_none())?;
        Some((id, Buffer(wc.wr_id), note_received(link, wc)))
    }

    /// Handles the first CQE if it is of a read or an atomic into a send buffer, and that is the oldest WR that its
    /// link waits for.
    #[inline(always)]
    fn take_lone_fetch(&mut self) -> Option<(LinkId, WrId, Buffer, usize)> {
        let wc = &self.completions[0];
        let id = self.qp_index.find(wc.qp_num).filter(|_| wc.status == sys::IBV_WC_SUCCESS)?;
        let link = self.links.get_mut(id.0 as usize)?.as_mut()?;
        let &Outstanding { number, buffer: Some(buffer), wr_id: Some(wr_id), fetches: len @ 1.. } =
            link.outstanding.front()?
        else {
            return None;
        };
        if wc.wr_id != SQ_BIT | number {
            return None;
        }
        link.outstanding.pop_front();
        link.completed = link.completed.max(number + 1);
        link.has_answered = true;
        self.return_credits(id);
        Some((id, wr_id, buffer, len))
    }

    #[inline(never)]
    fn next_by_queue(&mut self, mut add_new_links: impl FnMut(&mut Self)) -> Option<Event<'_>> {
        if self.ready.is_empty() {
            let now = self.lingering.front().map(|_| Instant::now());
            self.take_completions(&mut add_new_links);
            if self.has_active_lanes() {
                self.poll_lanes();
            }
            if let Some(now) = now.filter(|_| self.ready.is_empty()) {
                while self.lingering.pop_front_if(|former| former.until < now).is_some() {}
            }
            while let Some(id) = self.failed.pop() {
                self.lose(id, &mut add_new_links);
            }
        }
        let Ready { link, buffer, len, kind } = self.take_ready()?;
        // SAFETY: the buffer is not used again before the next call, or the removal of its link.
        let bytes =
            buffer.map(|buffer| unsafe { Payload::from_raw(Bytes { ptr: buffer.ptr(), len }) });
        self.lent = buffer.map(|buffer| EventBuffer {
            link,
            buffer,
            is_receive: matches!(kind, ReadyKind::Frame),
        });
        match kind {
            ReadyKind::Frame => bytes.map(|bytes| Event::Frame(link, bytes)),
            ReadyKind::LateFrame => {
                std::hint::cold_path();
                self.lent =
                    buffer.map(|buffer| EventBuffer { link: NO_LINK, buffer, is_receive: true });
                bytes.map(|bytes| Event::Frame(link, bytes))
            }
            ReadyKind::Done(wr_id) => Some(Event::Completed(link, wr_id, bytes)),
            ReadyKind::Other(event) => Some(*event),
        }
    }

    /// The first entry that is not for a link which has been removed.
    #[inline(always)]
    fn take_ready(&mut self) -> Option<Ready> {
        loop {
            let ready = self.ready.pop()?;
            if !self.ready.was_discarded(ready.link) {
                return Some(ready);
            }
            if let Some(buffer) = ready.buffer {
                let is_receive = matches!(ready.kind, ReadyKind::Frame | ReadyKind::LateFrame);
                self.recycle(EventBuffer { link: NO_LINK, buffer, is_receive });
            }
        }
    }

    #[inline(always)]
    pub(super) fn recycle(&mut self, EventBuffer { link, buffer, is_receive }: EventBuffer) {
        if is_receive { self.repost(Some(link), buffer) } else { self.free.push(buffer) }
    }

    /// Posts a receive buffer again, and owes the link's peer a credit for it.
    #[inline(always)]
    pub(super) fn repost(&mut self, id: Option<LinkId>, buffer: Buffer) {
        if self.device.srq.is_none() {
            self.repost_to_qp(id, buffer);
        } else if self.refill.add(buffer) {
            self.refill_srq();
        }
        let Some(id) = id else { return };
        let Some(link) = self.link(id).filter(|link| !link.is_stopped) else { return };
        link.owed += 1;
        link.frames_received += 1;
        if link.frames_received == 4 * link.resources.rx_depth() {
            std::hint::cold_path();
            link.owed += link.resources.grow_rx_depth();
            link.frames_received = 0;
        }
        if link.must_return_credits() {
            self.submit_empty(id, WrKind::Frame);
        }
    }

    #[inline(never)]
    fn repost_to_qp(&mut self, id: Option<LinkId>, buffer: Buffer) {
        let Some(id) = id else { return };
        let Some(link) = self.link(id).filter(|link| !link.is_stopped) else { return };
        let qp = link.resources.qp.ptr();
        // SAFETY: the buffer came from this QP, which keeps its slab.
        if let Err(cause) = unsafe { self.device.post_receive(qp, buffer) } {
            self.fail(id, cause.to_string());
        }
    }

    #[inline(never)]
    fn refill_srq(&mut self) {
        let Some(srq) = &self.device.srq else { return };
        // SAFETY: the buffers came from this queue, and have been read.
        let status = unsafe { self.refill.post(srq.ptr()) };
        if let Err(cause) = sys::check(status, "post a receive") {
            self.fail_all(&cause.to_string());
        }
    }

    #[cold]
    fn fail_all(&mut self, reason: &str) {
        for id in 0..self.links.len() as u32 {
            self.fail(LinkId(id), reason.to_owned());
        }
    }

    #[inline]
    pub(super) fn return_credits(&mut self, id: LinkId) {
        if self.link(id).is_some_and(|link| link.must_return_credits()) {
            self.submit_empty(id, WrKind::Frame);
        }
    }

    /// Takes completions until one makes an event, or there are none.
    #[inline(always)]
    pub(super) fn take_completions(&mut self, add_new_links: &mut impl FnMut(&mut Self)) {
        let before = self.ready.len();
        loop {
            let count = self.device.completions.poll(&mut self.completions);
            add_new_links(self);
            self.handle_cqes(count);
            if count < CQE_BATCH as i32 || self.ready.len() > before {
                return;
            }
        }
    }

    /// Takes completions until there are none. Credits bound the frames that can come meanwhile.
    #[cold]
    pub(super) fn take_all_completions(&mut self, add_new_links: &mut impl FnMut(&mut Self)) {
        let mut count = None;
        while count.replace(self.ready.len()) != Some(self.ready.len()) {
            self.take_completions(add_new_links);
        }
    }

    /// Handles what `ibv_poll_cq` has returned.
    #[inline(never)]
    fn handle_cqes(&mut self, count: i32) {
        if count < 0 {
            self.fail_all("the completion queue has failed");
        }
        for index in 0..count.max(0) as usize {
            self.handle_cqe(index);
        }
    }

    /// Handles one CQE. If it has an error, only its `wr_id`, `status` and `qp_num` are valid.
    #[inline(always)]
    fn handle_cqe(&mut self, index: usize) {
        let wc = self.completions[index];
        let id = self.qp_index.find(wc.qp_num);
        let succeeded = wc.status == sys::IBV_WC_SUCCESS;
        match id {
            Some(id) if succeeded && wc.wr_id & SQ_BIT == 0 => return self.recv_completed(id, &wc),
            Some(id) if wc.wr_id & SQ_BIT != 0 => {
                self.sq_completed(id, wc.wr_id & !SQ_BIT, succeeded)
            }
            None if succeeded && wc.wr_id & SQ_BIT == 0 => self.late_recv_completed(&wc),
            _ if wc.wr_id & SQ_BIT == 0 => self.repost(None, Buffer(wc.wr_id)),
            _ => {}
        }
        if let Some(id) = id.filter(|_| !succeeded) {
            self.fail_for(id, wc.status);
        }
    }

    #[cold]
    fn fail_for(&mut self, id: LinkId, status: sys::ibv_wc_status) {
        self.fail(id, format!("its connection failed: {}", sys::status_text(status)));
        if status == sys::IBV_WC_RETRY_EXC_ERR {
            self.suspect_neighbours(id);
        }
    }

    #[inline]
    fn recv_completed(&mut self, id: LinkId, wc: &sys::ibv_wc) {
        let buffer = Buffer(wc.wr_id);
        let Some(link) = self.link(id) else { return };
        let len = note_received(link, wc);
        if len == 0 {
            self.repost(Some(id), buffer);
        } else if let Some(unopened) = &mut link.unopened {
            unopened.hold(buffer, len);
        } else {
            self.ready.push(Ready { link: id, buffer: Some(buffer), len, kind: ReadyKind::Frame });
        }
    }

    /// Handles a CQE of the send queue, which also stands for every earlier WR.
    #[inline]
    fn sq_completed(&mut self, id: LinkId, number: u64, succeeded: bool) {
        let Some(Some(link)) = self.links.get_mut(id.0 as usize) else { return };
        link.completed = link.completed.max(number + 1);
        while let Some(Outstanding { buffer, wr_id, fetches, .. }) =
            link.outstanding.pop_front_if(|wr| wr.number <= number)
        {
            let wr_id = wr_id.filter(|_| succeeded);
            let staged = buffer.filter(|_| wr_id.is_some() && fetches > 0);
            if let Some(wr_id) = wr_id {
                self.ready.push(Ready {
                    link: id,
                    buffer: staged,
                    len: fetches,
                    kind: ReadyKind::Done(wr_id),
                });
            }
            if let (Some(buffer), None) = (buffer, staged) {
                self.free.push(buffer);
            }
        }
        link.has_answered = true;
        if succeeded {
            self.return_credits(id);
        }
    }
}
