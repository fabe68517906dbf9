//! The frames of the rendezvous protocol that have more than one value.

use matchwire_transport::RemoteAddr;

use crate::{
    Envelope, Level,
    conn::{Blocked, Control, Flags, Frame, Header, Kind, LinkTx, Violation},
};

/// The most `EarlyData` of one message. It is also the most that is sent in vain if the receive is not posted.
pub(super) const EARLY_BYTES: usize = 1 << 20;

/// RTS (ready to send): what a sender tells of a message whose data it keeps.
#[derive(Clone, Copy)]
pub(super) struct Rts {
    /// The sender's request.
    pub(super) send: u64,
    /// Where the data is, if the receiver may map or read it.
    pub(super) source: Option<RemoteAddr>,
    pub(super) level: Level,
    /// Whether the sender may take the message back even once it has matched.
    pub(super) is_withdrawable: bool,
}

impl Rts {
    pub(super) fn write(self, tx: &mut LinkTx<'_>, envelope: &Envelope) -> Result<(), Blocked> {
        let header = Header::of_message(Kind::Rts, envelope)
            .with_level(self.level)
            .with(Flags::RKEY, self.source.is_some())
            .with(Flags::WITHDRAWABLE, self.is_withdrawable);
        let len = envelope.len as u64;
        match self.source {
            Some(RemoteAddr { rkey, addr }) => {
                tx.write_fields(header, &[self.send, len, rkey, addr])
            }
            None => tx.write_fields(header, &[self.send, len]),
        }
    }

    pub(super) fn decode(mut frame: Frame<'_>) -> Result<(Envelope, Self), Violation> {
        let [send, len] = frame.fields()?;
        let is_withdrawable = frame.header.has(Flags::WITHDRAWABLE);
        let mut source = None;
        if frame.header.has(Flags::RKEY) {
            let [rkey, addr] = frame.fields()?;
            // The data of a message that can be withdrawn leaves only in its sender's own frames.
            source = (!is_withdrawable).then_some(RemoteAddr { rkey, addr });
        }
        let rts = Self { send, source, level: frame.header.level(), is_withdrawable };
        Ok((frame.envelope(len)?, rts))
    }
}

/// CTS (clear to send): asks for the first `len` bytes of a message, in `Data` frames.
#[derive(Clone, Copy)]
pub(super) struct Cts {
    pub(super) send: u64,
    pub(super) receive: u64,
    pub(super) len: u64,
    /// Whether the receive was posted before the RTS came.
    pub(super) was_expected: bool,
}

impl Cts {
    pub(super) fn encode(self) -> Control {
        let header = Header::new(Kind::Cts, [self.send, self.receive]);
        Control::new(header.with(Flags::EXPECTED, self.was_expected), [self.len])
    }

    pub(super) fn decode(mut frame: Frame<'_>) -> Result<Self, Violation> {
        let [send, receive] = frame.header.arguments();
        let [len] = frame.fields()?;
        Ok(Self { send, receive, len, was_expected: frame.header.has(Flags::EXPECTED) })
    }
}

/// Offers to let a sender copy the second half of `len` bytes into the receiver's mapped sink.
#[derive(Clone, Copy)]
pub(super) struct CoopCopy {
    pub(super) send: u64,
    pub(super) receive: u64,
    pub(super) sink: RemoteAddr,
    pub(super) len: u64,
}

impl CoopCopy {
    /// Where the second half of `len` bytes starts: at a cache line.
    pub(super) fn middle(len: usize) -> usize {
        (len / 2) & !63
    }

    pub(super) fn encode(self) -> Control {
        let header = Header::new(Kind::CoopCopy, [self.send, self.receive]);
        Control::new(header, [self.sink.rkey, self.sink.addr, self.len])
    }

    pub(super) fn decode(mut frame: Frame<'_>) -> Result<Self, Violation> {
        let [send, receive] = frame.header.arguments();
        let [rkey, addr, len] = frame.fields()?;
        Ok(Self { send, receive, sink: RemoteAddr { rkey, addr }, len })
    }
}
