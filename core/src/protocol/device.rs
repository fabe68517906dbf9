//! Has a provider move bytes between a span and a peer's registered memory.

use super::transmit::Blocked;
use crate::{
    engine::{Net, Route},
    memory::{Bytes, Cursor, Span},
    provider::{Local, Region, Token, Work},
};

/// For pieces that are shorter than this on average, a copy costs less than a device's fetching them.
const WORTH_GATHERING: usize = 512;
const MOST_PIECES: usize = 16;

/// Starts to read or write the span's next bytes, up to `most`, and moves the cursor past them.
/// `token` gets the offset at which they start.
///
/// # Safety
///
/// The span must stay as it is until the token has come back, or that of a later read on the link.
pub(crate) unsafe fn start(
    net: &mut Net,
    route: Route,
    (work, remote): (Work, Region),
    (span, cursor): (&Span, &mut Cursor),
    most: usize,
    token: Option<Token>,
) -> Result<(), Blocked> {
    let (provider, offset) = (&mut net.providers[route.provider], cursor.done);
    let (token, most) =
        (token.map(|token| Token { offset, ..token }), most.min(route.limits.transfer));
    let (mut pieces, mut count, mut len) = ([Bytes::of(&[]); MOST_PIECES], 0, 0);
    let arena = span.registered();
    while arena.is_some() && count < route.limits.gather.min(MOST_PIECES) && len < most {
        pieces[count] = span.block_at(offset + len, most - len);
        (len, count) = (len + pieces[count].len, count + 1);
    }
    let arena = arena
        .filter(|arena| len >= WORTH_GATHERING * count.max(1) && provider.expose(arena).is_some());
    // SAFETY: the room is writable.
    let mut fill = |room| unsafe { span.read(cursor, room) };
    let local = match arena {
        Some(arena) => Local::Registered(arena, &pieces[..count]),
        None => {
            len = most.min(route.limits.frame);
            Local::Staged(len, &mut fill)
        }
    };
    // SAFETY: the caller vouches for the span.
    if !unsafe { provider.transfer(route.id, work, remote, local, token) } {
        return Err(Blocked::Room);
    }
    cursor.done = offset + len;
    Ok(())
}
