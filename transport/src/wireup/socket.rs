//! The socket of a control connection, which carries whole packets and never blocks.

use std::{
    collections::VecDeque,
    io::{IoSlice, IoSliceMut},
    mem::MaybeUninit,
    net::{IpAddr, SocketAddr},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use nix::sys::socket::{
    getsockopt, setsockopt,
    sockopt::{IpBindAddressNoPort, PeerCredentials},
};
use rustix::{
    io::{Errno, Result},
    net::{
        self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
        SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown, SocketFlags, SocketType,
        sockopt,
    },
    process::{self, Pid, PidfdFlags},
};

use super::{
    End,
    keepalive::{self, Keepalives, Membership},
    packet::{self, Packet},
    route::UnixName,
};
use crate::{Identity, ParentOnly, raise_descriptor_limit, with_descriptor};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
pub(super) const NO_ANSWER: &str = "no answer came, and that timed out";
const MAX_FILES: usize = 3;

/// A socket that never blocks, and that no forked child keeps open.
pub struct Stream {
    _parent_only: ParentOnly,
    /// Present once a link has been opened over TCP.
    keepalive: Option<Membership>,
    file: Arc<OwnedFd>,
}

impl Stream {
    fn own(file: OwnedFd) -> Self {
        Self { _parent_only: ParentOnly::new(file.as_fd()), keepalive: None, file: file.into() }
    }

    pub(super) fn unix() -> Result<Self> {
        Self::new(AddressFamily::UNIX, SocketType::SEQPACKET)
    }

    pub(super) fn tcp(like: IpAddr) -> Result<Self> {
        Self::new(
            if like.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 },
            SocketType::STREAM,
        )
    }

    fn new(family: AddressFamily, kind: SocketType) -> Result<Self> {
        with_descriptor(|| net::socket_with(family, kind, FLAGS, None)).map(Self::own)
    }

    /// The two ends of a stream within this process.
    #[cfg(fuzzing)]
    pub fn pair() -> [Self; 2] {
        let ends = net::socketpair(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None).unwrap();
        <[OwnedFd; 2]>::from(ends).map(Self::own)
    }

    pub(super) fn accept(&self) -> Result<Self> {
        with_descriptor(|| net::accept_with(self, FLAGS)).map(Self::own)
    }

    pub(super) fn local_address(&self) -> Option<SocketAddr> {
        net::getsockname(self).ok()?.try_into().ok()
    }

    /// Notes that the other machine has stopped answering, so that the other connections with it are probed now.
    pub fn note_silence(&self) {
        if let Some(membership) = &self.keepalive {
            membership.note_silence();
        }
    }
}

impl AsFd for Stream {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for Stream {
    /// Closing is not enough while a child that is about to run another program has a copy.
    fn drop(&mut self) {
        let _ = net::shutdown(self, Shutdown::Both);
    }
}

/// The descriptors that came with a packet.
#[derive(Default)]
pub(super) struct Attached {
    pub(super) files: Vec<OwnedFd>,
    /// Whether some were dropped, for want of room for them in this process.
    pub(super) lost_files: bool,
}

pub(super) struct Received {
    /// The packet, or the reason why what came is not one.
    pub(super) packet: std::result::Result<Packet, String>,
    pub(super) attached: Attached,
}

/// What keeps packets from leaving.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Congestion {
    /// The socket has no room.
    Full,
    /// The user has too many descriptors in flight, which no event tells the end of.
    Descriptors,
}

pub(super) struct Socket {
    stream: Stream,
    pub(super) is_unix: bool,
    pub(super) is_same_user: bool,
    /// All but its address.
    pub(super) identity: Identity,
    /// Readable once the other end's process has ended. There is none over TCP, if that process is in another
    /// namespace, or if the call is forbidden.
    pub(super) process: Option<OwnedFd>,
    /// The start of the next packet, over TCP.
    incoming: Vec<u8>,
    outgoing: VecDeque<(Vec<u8>, Vec<OwnedFd>)>,
}

fn end_of(cause: Errno) -> End {
    match cause {
        Errno::PIPE => End::HungUp,
        Errno::CONNRESET | Errno::CONNREFUSED => End::Reset,
        Errno::TIMEDOUT => End::Silent(NO_ANSWER.to_owned()),
        _ => End::Silent(std::io::Error::from(cause).to_string()),
    }
}

impl Socket {
    fn new(stream: Stream, is_unix: bool) -> Self {
        Self {
            stream,
            is_unix,
            is_same_user: false,
            identity: Identity::default(),
            process: None,
            incoming: Vec::new(),
            outgoing: VecDeque::new(),
        }
    }

    /// One that is only to be sent a refusal.
    pub(super) fn bare(stream: Stream) -> Self {
        Self::new(stream, false)
    }

    pub(super) fn over_unix(stream: Stream) -> Self {
        let peer = getsockopt(&stream, PeerCredentials).ok();
        let open = |pid| with_descriptor(|| process::pidfd_open(pid, PidfdFlags::empty())).ok();
        let is_same_user = peer.is_some_and(|peer| peer.uid() == process::geteuid().as_raw());
        let process = peer.and_then(|peer| Pid::from_raw(peer.pid())).and_then(open);
        let identity = Identity {
            user: peer.map(|peer| peer.uid()),
            process: peer.map(|peer| peer.pid() as u32).filter(|&pid| pid != 0),
            ..Identity::default()
        };
        Self { is_same_user, identity, process, ..Self::new(stream, true) }
    }

    pub(super) fn over_tcp(stream: Stream, keepalive: Duration) -> Result<Self> {
        sockopt::set_tcp_nodelay(&stream, true)?;
        keepalive::set(stream.as_fd(), keepalive, 1, true)?;
        sockopt::set_socket_keepalive(&stream, true)?;
        Ok(Self::new(stream, false))
    }

    /// Fails with `EAGAIN` while the listener's queue is full.
    pub(super) fn connect_unix(name: &UnixName) -> Result<Self> {
        let stream = Stream::unix()?;
        net::connect(&stream, &name.address()?)?;
        Ok(Self::over_unix(stream))
    }

    /// Starts to connect. A later failure shows when the socket is read.
    pub(super) fn connect_tcp(
        from: Option<IpAddr>,
        to: SocketAddr,
        keepalive: Duration,
    ) -> Result<Self> {
        let socket = Self::over_tcp(Stream::tcp(to.ip())?, keepalive)?;
        if let Some(from) = from {
            // Otherwise each connection would take one of the machine's ports for itself alone.
            let _ = setsockopt(&socket, IpBindAddressNoPort, &true);
            net::bind(&socket, &SocketAddr::new(from, 0))?;
        }
        match net::connect(&socket, &to) {
            // The kernel has chosen the very port that nobody listens at, and connected the socket with itself.
            _ if socket.stream.local_address() == Some(to) => Err(Errno::CONNREFUSED),
            Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
            Err(cause) => Err(cause),
        }
    }

    /// Whether the other machine has accepted the connection.
    pub(super) fn is_established(&self) -> bool {
        net::getpeername(self).is_ok()
    }

    pub(super) fn near(&self) -> Option<IpAddr> {
        self.stream.local_address().map(|address| address.ip().to_canonical())
    }

    /// The other end's address, over TCP.
    pub(super) fn far(&self) -> Option<IpAddr> {
        self.far_end().map(|address| address.ip())
    }

    fn far_end(&self) -> Option<SocketAddr> {
        let address = SocketAddr::try_from(net::getpeername(self).ok()??).ok()?;
        Some(SocketAddr::new(address.ip().to_canonical(), address.port()))
    }

    pub(super) fn identity(&self) -> Identity {
        Identity { address: self.far_end(), ..self.identity.clone() }
    }

    /// Has the probes of a TCP connection shared out with those of the endpoint's other links.
    pub(super) fn share_keepalive(&mut self, all: &Keepalives) {
        if !self.is_unix {
            self.stream.keepalive = Some(all.add(&self.stream.file, (self.near(), self.far())));
        }
    }

    /// The stream, of which nothing has been read beyond the last packet.
    pub(super) fn into_stream(self) -> Stream {
        // Data can close a stopped peer's window, which the limit on unacknowledged bytes would take for silence.
        if let Some(membership) = &self.stream.keepalive {
            membership.lift_data_limit();
        }
        self.stream
    }

    pub(super) fn queue(&mut self, packet: &Packet, files: Vec<OwnedFd>) {
        self.outgoing.push_back((packet.encode(), files));
    }

    pub(super) fn queued(&self) -> usize {
        self.outgoing.len()
    }

    /// Sends the packets that are queued. Those for a peer that has gone are dropped, and reading tells of that.
    pub(super) fn flush(&mut self) -> Option<Congestion> {
        let congestion = self.send_queued();
        // Most connections say nothing more once their link is open.
        if self.outgoing.is_empty() {
            self.outgoing = VecDeque::new();
        }
        congestion
    }

    fn send_queued(&mut self) -> Option<Congestion> {
        while let Some((bytes, files)) = self.outgoing.front_mut() {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            let borrowed = Vec::from_iter(files.iter().map(AsFd::as_fd));
            if !borrowed.is_empty() {
                control.push(SendAncillaryMessage::ScmRights(&borrowed));
            }
            match net::sendmsg(
                &self.stream,
                &[IoSlice::new(bytes)],
                &mut control,
                SendFlags::NOSIGNAL,
            ) {
                Ok(len) if len < bytes.len() => drop(bytes.drain(..len)),
                Ok(_) => drop(self.outgoing.pop_front()),
                Err(Errno::AGAIN) => return Some(Congestion::Full),
                // The sender's limit on descriptors also bounds those that its user has in flight.
                Err(Errno::TOOMANYREFS) if raise_descriptor_limit() => {}
                Err(Errno::TOOMANYREFS | Errno::NOMEM | Errno::NOBUFS) => {
                    return Some(Congestion::Descriptors);
                }
                Err(Errno::PIPE | Errno::CONNRESET) => self.outgoing.clear(),
                // The peer must not wait for a packet that will never come.
                Err(_) => {
                    self.outgoing.clear();
                    self.stop_sending();
                }
            }
        }
        None
    }

    pub(super) fn stop_sending(&self) {
        let _ = net::shutdown(self, Shutdown::Write);
    }

    /// The next packet, if it has come.
    pub(super) fn receive(&mut self) -> std::result::Result<Option<Received>, End> {
        if self.is_unix { self.receive_unix().map_err(|_| End::HungUp) } else { self.receive_tcp() }
    }

    fn receive_tcp(&mut self) -> std::result::Result<Option<Received>, End> {
        loop {
            let filled = self.incoming.len();
            let len = packet::length(&self.incoming).map_err(End::Broken)?;
            if filled == len {
                let packet = Packet::decode(&std::mem::take(&mut self.incoming));
                return Ok(Some(Received { packet, attached: Attached::default() }));
            }
            self.incoming.resize(len, 0);
            let outcome = net::recv(&self.stream, &mut self.incoming[filled..], RecvFlags::empty());
            self.incoming.truncate(filled + outcome.map_or(0, |(read, _)| read));
            match outcome {
                Ok((0, _)) => return Err(End::HungUp),
                Ok(_) => {}
                Err(Errno::AGAIN) => return Ok(None),
                Err(cause) => {
                    let end = end_of(cause);
                    if matches!(end, End::Silent(_)) {
                        self.stream.note_silence();
                    }
                    return Err(end);
                }
            }
        }
    }

    fn receive_unix(&self) -> Result<Option<Received>> {
        // Descriptors that find no room are lost with their packet, unless it was only peeked at.
        loop {
            match self.peek()? {
                Some(Received { attached, .. })
                    if attached.lost_files
                        && attached.files.len() < MAX_FILES
                        && raise_descriptor_limit() => {}
                Some(received) => {
                    past_reset(|| net::recv(self, &mut [0], RecvFlags::empty()))?;
                    return Ok(Some(received));
                }
                None => return Ok(None),
            }
        }
    }

    fn peek(&self) -> Result<Option<Received>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut bytes = [0; packet::HEAD + packet::LONGEST_BODY];
        let attempt = || {
            let into = &mut [IoSliceMut::new(&mut bytes)];
            net::recvmsg(self, into, &mut control, RecvFlags::CMSG_CLOEXEC | RecvFlags::PEEK)
        };
        let message = match past_reset(attempt) {
            Err(Errno::AGAIN) => return Ok(None),
            Ok(message) if message.bytes == 0 => return Err(Errno::PIPE),
            other => other?,
        };
        let files = control.drain().flat_map(|message| match message {
            RecvAncillaryMessage::ScmRights(files) => files.collect(),
            _ => Vec::new(),
        });
        let attached = Attached {
            files: files.collect(),
            lost_files: message.flags.contains(ReturnFlags::CTRUNC),
        };
        Ok(Some(Received { packet: Packet::decode(&bytes[..message.bytes]), attached }))
    }
}

/// A Unix socket reports a reset once, ahead of the packets that came before it.
fn past_reset<T>(mut receive: impl FnMut() -> Result<T>) -> Result<T> {
    match receive() {
        Err(Errno::CONNRESET) => receive(),
        outcome => outcome,
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
