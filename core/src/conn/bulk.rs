//! Long data on a byte stream, which goes from one program's buffer to the other's with no copy here.

#![forbid(unsafe_code)]

use matchwire_transport::{Bulk, LinkId};

use super::{Blocked, Header, LinkTx, link::Path};
use crate::buffer::{Cursor, Span};

impl LinkTx<'_> {
    #[inline]
    fn bulk(&mut self) -> Option<(&mut dyn Bulk, LinkId)> {
        let Path::Network(path) = &self.link.path else { return None };
        Some((self.providers.network(path.network).bulk()?, path.id))
    }

    /// Sends up to `max_len` more bytes of a span from where they are. Returns nothing if the path is no byte stream,
    /// the span has gaps, or there are no bytes.
    #[inline]
    pub(crate) fn write_bulk(
        &mut self,
        header: Header,
        span: &Span,
        cursor: &mut Cursor,
        max_len: usize,
    ) -> Option<Result<(), Blocked>> {
        let (bulk, link) = self.bulk()?;
        let next =
            span.payload()?.range(cursor.done as u64, max_len).filter(|next| !next.is_empty())?;
        let sent = bulk.send(link, &header.to_words(), next);
        cursor.done += sent;
        Some(if sent == 0 { Err(Blocked) } else { Ok(()) })
    }

    /// Reads up to `max_len` bytes that the provider has offered into a span, unless that has gaps. Returns how many.
    pub(crate) fn read_bulk(&mut self, span: &Span, cursor: &mut Cursor, max_len: usize) -> usize {
        let sink = span.room().and_then(|all| all.range(cursor.done as u64, max_len));
        let landed =
            self.bulk().zip(sink).map_or(0, |((bulk, link), sink)| bulk.receive(link, sink));
        cursor.done += landed;
        landed
    }

    /// Tells a byte stream that the next frame asks the peer for data, which then owes `len` bytes. With `may_wait`, that data is on its way
    /// already, so that frame can go with the next.
    #[inline]
    pub(crate) fn expect_bulk(&mut self, len: usize, may_wait: bool) {
        if let Some((bulk, link)) = self.bulk() {
            bulk.expect(link, len);
            if may_wait {
                bulk.defer_next(link);
            }
        }
    }
}
