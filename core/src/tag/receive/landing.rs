//! Moves a message into the receive that it has matched, and ends that receive.

use matchwire_transport::Payload;

use super::{
    Receiver,
    unexpected::{Body, Message},
};
use crate::{
    Error, ErrorKind,
    buffer::{Cursor, FreshSink, Span},
    conn::{Header, Kind},
    context::Context,
    request::{Matched, Request, RequestIndex},
};

impl Receiver {
    /// Moves a message into its receive, or starts to.
    #[inline]
    pub(super) fn land(&mut self, cx: &mut Context, matched: Matched, message: Message) {
        let Message { envelope, body, .. } = message;
        match body {
            Body::Eager { bytes, awaits_fin } => {
                self.copy_in(cx, matched, bytes.payload(envelope.len));
                self.recycle(cx, bytes, &envelope);
                if let Some(send) = awaits_fin {
                    cx.conn.send_control(envelope.peer, Header::with_arg(Kind::Fin, send));
                }
            }
            Body::Rendezvous(rts) => {
                self.solicitor.note_change(cx);
                if let Some(error) = cx.conn.peers().lost(envelope.peer) {
                    return self.fail(cx, matched, error);
                }
                let would_truncate = cx.requests[matched.index].span.len() < envelope.len;
                if !(would_truncate && self.fetch_whole(cx, matched, rts)) {
                    self.start_rendezvous(cx, matched, rts);
                }
            }
            Body::Loopback(send) => {
                let source = cx.requests[send].span;
                let kept = copy_from_span(cx, matched.index, &source);
                cx.requests.finish(send);
                self.complete(cx, matched, kept);
            }
            Body::Requeued(earlier) => self.complete_from_requeued(cx, earlier, matched),
            Body::Failed(error) => self.fail(cx, matched, error),
        }
    }

    /// Completes a receive with the whole of its message.
    #[inline]
    pub(super) fn copy_in(&mut self, cx: &mut Context, matched: Matched, message: Payload<'_>) {
        let request = &mut cx.requests[matched.index];
        let kept = prepare_sink(request);
        let start = message.range(0, kept).expect("a receive takes no more than its message");
        request.span.unpack(&mut Cursor::default(), start);
        if kept < message.len() {
            super::requeue::keep_whole(cx, matched.index, kept, |room| room.copy_from(message));
        }
        self.complete(cx, matched, kept);
    }

    /// Ends a receive in which `kept` bytes have landed, which are all that it takes.
    #[inline]
    pub(super) fn complete(&mut self, cx: &mut Context, matched: Matched, kept: usize) {
        let request = &cx.requests[matched.index];
        if request.envelope.len > kept && request.error.is_none() {
            cx.requests[matched.index].error = Some(truncation(cx, matched.index, kept));
        }
        self.end(cx, matched);
    }

    /// Ends a receive whose message cannot be had.
    pub(super) fn fail(&mut self, cx: &mut Context, matched: Matched, error: Error) {
        let request = &mut cx.requests[matched.index];
        request.error = Some(error.with_envelope(request.envelope));
        self.end(cx, matched);
    }

    #[inline]
    fn end(&mut self, cx: &mut Context, Matched { index, parent, .. }: Matched) {
        let peer = cx.requests[index].envelope.peer;
        let is_requeued = cx.requests[index].is_requeued();
        cx.requests.finish(index);
        if let Some(parent) = parent {
            super::multi_recv::message_ended(&mut cx.requests, parent.index());
        }
        if is_requeued {
            self.resume_taker_of(cx, index);
        }
        self.resume_after_tentative(cx, peer);
    }
}

/// Copies as much of `source`, which is a receive's message or the start of it, as the receive takes. Returns
/// how much that is.
pub(super) fn copy_from_span(cx: &mut Context, index: RequestIndex, source: &Span) -> usize {
    let request = &mut cx.requests[index];
    let kept = prepare_sink(request).min(source.len());
    request.span.copy_from(source, kept);
    if kept < request.envelope.len && source.len() >= request.envelope.len {
        super::requeue::keep_whole(cx, index, kept, |room| {
            source.pack(&mut Cursor::default(), room)
        });
    }
    kept
}

/// Gives a matched receive its vector if it is to have a fresh one, and returns how many bytes it takes.
#[inline]
pub(super) fn prepare_sink(request: &mut Request) -> usize {
    if let Some(fresh) = request.span.fresh() {
        allocate(request, fresh);
    }
    request.envelope.len.min(request.span.len())
}

#[inline(never)]
fn allocate(request: &mut Request, fresh: FreshSink) {
    let envelope = request.envelope;
    let size = fresh.element_size();
    let whole_elements = |len: usize| len.checked_div(size).map_or(0, |count| count * size);
    let len =
        if envelope.len <= fresh.limit() { envelope.len } else { whole_elements(fresh.limit()) };
    request.span = Span::EMPTY;
    let Some((span, held)) = fresh.allocate(len) else {
        let action = format_args!("allocate {len} bytes for a message");
        let error = Error::system(action, rustix::io::Errno::NOMEM);
        request.error = Some(error.with_envelope(envelope));
        return;
    };
    if span.len() > len {
        let text = format_args!(
            "the message with tag {} has {len} bytes, which are not whole elements of {}, of {size} bytes each",
            envelope.tag,
            fresh.element_name(),
        );
        request.error = Some(Error::new(ErrorKind::Misaligned, text).with_envelope(envelope));
    }
    request.span = span.truncated(len.min(span.len()));
    request.hold(held);
}

pub(super) fn truncation(cx: &Context, index: RequestIndex, kept: usize) -> Error {
    let envelope = cx.requests[index].envelope;
    Error::truncated(envelope, kept, &cx.conn.name(envelope.peer))
}
