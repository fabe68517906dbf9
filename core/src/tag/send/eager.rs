//! The one way in which an eager message starts to leave, whether or not it has a request.

use crate::{
    Envelope, Protocol,
    buffer::Span,
    conn::{Header, Kind, LinkTx},
    context::Context,
};

/// Spends credit on an eager message of `len` bytes, if there is enough and `write` sends its first frame.
#[inline(always)]
pub(super) fn send(
    tx: &mut LinkTx<'_>,
    envelope: &Envelope,
    len: usize,
    write: impl FnOnce(&mut LinkTx<'_>) -> bool,
) -> bool {
    if !tx.link().tx_credits.covers(len) || !write(tx) {
        return false;
    }
    let link = tx.link();
    link.tx_credits.spend(len);
    let sent = link.traffic.outgoing(Protocol::Eager);
    sent.add(1, len);
    link.history.note(envelope, sent.count);
    true
}

/// Sends a whole message now, with no request, if it has credit and room, and would overtake nothing.
#[inline(always)]
pub(crate) fn try_send(cx: &mut Context, envelope: &Envelope, span: &Span) -> bool {
    #[inline(never)]
    fn out_of_line(cx: &mut Context, envelope: Envelope, span: Span) -> bool {
        try_send_whole(cx, &envelope, &span)
    }
    try_send_short(cx, envelope, span) || out_of_line(cx, *envelope, *span)
}

/// Sends a message as [`try_send`] does, but inlined whole, for a caller that has tried [`try_send_short`] already.
#[inline(always)]
pub(crate) fn try_send_whole(cx: &mut Context, envelope: &Envelope, span: &Span) -> bool {
    send_if_unblocked(
        cx,
        envelope,
        span,
        #[inline(always)]
        |tx, header| tx.write_whole(header, span),
    )
}

/// Sends a message as [`try_send`] does, but only a short one that fits in an shm ring. This is inlined whole.
#[inline(always)]
pub(crate) fn try_send_short(cx: &mut Context, envelope: &Envelope, span: &Span) -> bool {
    send_if_unblocked(
        cx,
        envelope,
        span,
        #[inline(always)]
        |tx, header| tx.write_short(header, span),
    )
}

#[inline(always)]
fn send_if_unblocked(
    cx: &mut Context,
    envelope: &Envelope,
    span: &Span,
    write: impl FnOnce(&mut LinkTx<'_>, Header) -> bool,
) -> bool {
    let Some(mut tx) = cx.conn.tx(envelope.peer) else { return false };
    let header = Header::of_message(Kind::Eager, envelope);
    tx.link().can_send_now(span.len())
        && send(
            &mut tx,
            envelope,
            span.len(),
            #[inline(always)]
            |tx| write(tx, header),
        )
}
