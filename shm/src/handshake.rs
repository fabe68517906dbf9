//! How two endpoints come to share a channel. The caller makes its memory, and each side passes its descriptors.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
};

use matchwire_transport::{
    Error, ErrorKind, LinkId, Mapping, Result, SharedFile,
    wireup::{EventFd, Meeting, Message},
    with_descriptor,
};

use crate::{
    channel::{ChannelMemory, ControlSegment, PeerMappings, ShmChannel, Side, Wiring, ready_bit},
    packet::Terms,
    shared::Shared,
};

/// What comes of a handshake.
pub(crate) struct Established {
    pub(crate) channel: Box<ShmChannel>,
    pub(crate) mappings: Arc<PeerMappings>,
}

fn refusal(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unavailable, why)
}

pub(crate) fn copy_of(file: BorrowedFd<'_>) -> Result<OwnedFd> {
    with_descriptor(|| rustix::io::fcntl_dupfd_cloexec(file, 0))
        .map_err(|cause| Error::system("pass a descriptor", cause))
}

fn terms(shared: &Shared, meeting: &Meeting, link: LinkId) -> Result<Message> {
    if !meeting.is_same_user {
        return Err(refusal("the two processes belong to different users"));
    }
    let mut message =
        Message::new(&Terms { ready_bit: ready_bit(link), has_barrier: shared.has_barrier });
    message.files = vec![copy_of(shared.home.file.as_fd())?, copy_of(shared.event_fd.as_fd())?];
    Ok(message)
}

/// Maps the peer's control segment, and keeps its eventfd to wake it.
fn establish(shared: &Shared, side: Side, memory: Mapping, theirs: Message) -> Result<Established> {
    let Terms { ready_bit, has_barrier } = theirs.decode().map_err(refusal)?;
    let [segment, event_fd] =
        theirs.files.try_into().map_err(|_| refusal("a greeting came without its descriptors"))?;
    let segment = ControlSegment::mapped(Mapping::open(segment.as_fd(), ControlSegment::BYTES)?);
    let event_fd = EventFd(event_fd);
    let mappings =
        PeerMappings::new(side, ChannelMemory::mapped(memory), segment, move || event_fd.raise());
    let wiring =
        Wiring { peer_ready_bit: ready_bit, is_fenced: !(shared.has_barrier && has_barrier) };
    Ok(Established { channel: Box::new(ShmChannel::new(mappings.clone(), wiring)), mappings })
}

/// Returns the channel's memory, for [`complete`], and the offer.
pub(crate) fn offer(
    shared: &Shared,
    meeting: &Meeting,
    link: LinkId,
) -> Result<(Mapping, Message)> {
    let mut offer = terms(shared, meeting, link)?;
    let SharedFile { file, mapping } = SharedFile::create("matchwire-pair", ChannelMemory::BYTES)?;
    offer.files.push(file);
    Ok((mapping, offer))
}

pub(crate) fn answer(
    shared: &Shared,
    meeting: &Meeting,
    link: LinkId,
    mut offer: Message,
) -> Result<(Established, Message)> {
    let memory =
        offer.files.pop().ok_or_else(|| refusal("a greeting came without its descriptors"))?;
    let memory = Mapping::open(memory.as_fd(), ChannelMemory::BYTES)?;
    Ok((establish(shared, Side::Acceptor, memory, offer)?, terms(shared, meeting, link)?))
}

pub(crate) fn complete(shared: &Shared, memory: Mapping, answer: Message) -> Result<Established> {
    establish(shared, Side::Connector, memory, answer)
}
