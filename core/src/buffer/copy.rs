//! A copy from one of the program's buffers to another.

use super::{Sink, Source};
use crate::{Error, ErrorKind, Result};

/// Copies a source into the start of a sink, as a message would, and returns how many bytes that was. With a layout on
/// one side, this packs or unpacks. It is refused if the sink has too little room.
///
/// ```
/// # use matchwire::*;
/// let mut packed = [0u8; 2];
/// buffer::copy(Layout::strided::<u8>(0, 1, &[(2, 3)])?.over(b"a..b"), &mut packed)?;
/// assert_eq!(&packed, b"ab");
/// # Ok::<(), matchwire::Error>(())
/// ```
#[doc(alias = "MPI_Pack", alias = "MPI_Unpack")]
pub fn copy<S: Source, K: Sink>(source: S, sink: K) -> Result<usize> {
    source.check(false)?;
    sink.check(true)?;
    let len = source.byte_len();
    let room = if K::IS_FRESH { 0 } else { sink.byte_len() };
    if len > room {
        let text = format_args!("{len} bytes cannot be copied to a sink of {room}");
        return Err(Error::new(ErrorKind::Truncated, text));
    }
    let source = source.lend();
    let sink = sink.lend();
    if len > 0 {
        sink.span.copy_from(&source.span, len);
    }
    Ok(len)
}
