//! The control connections, and which of them each peer's link has or is about to have.

use std::{
    collections::VecDeque,
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::atomic::Ordering,
};

use hashbrown::{HashMap, HashSet};
use rustix::event::{
    Timespec,
    epoll::{self, EventData, EventFlags},
};

use super::{
    ConnectError, Meeting, Message, Stream,
    packet::Packet,
    socket::{Congestion, Socket},
};
use crate::{EndpointId, Eviction, LinkId, with_descriptor};

/// Set in the epoll key of a connection's pidfd.
const PROCESS: u64 = 1 << 63;
/// The most events that one wake-up takes.
const EVENTS: usize = 64;

/// Names a control connection. No later one has the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConnId(u64);

/// Who deals with a connection's packets.
#[derive(Clone, Copy)]
pub(super) enum Role {
    /// The other end has yet to prove the secret.
    Stranger,
    /// It has, and may offer a link.
    Caller,
    /// It belongs to the call with this number.
    Calling(u64),
    /// The agent at this place has opened this link over it.
    Open(usize, LinkId),
}

struct Conn {
    /// Absent once it has been hung up, or taken by its agent.
    socket: Option<Socket>,
    /// A Unix socket whose end has been read. It stays open until the core has ended the link, since the peer
    /// takes its closing as the sign that this side touches no more of its memory.
    half_closed: Option<Box<Socket>>,
    role: Role,
    congestion: Option<Congestion>,
    /// The peer that can make no other link while this is set.
    claims: Option<EndpointId>,
    /// The peer whose link this is, from its opening until the core has ended it.
    serves: Option<EndpointId>,
    /// The eviction flags of its link, until the peer has been told that it is evicted.
    eviction: Option<Eviction>,
}

/// What has happened to the connections, for the parts of the wire-up that wait for it.
pub(super) enum Notice {
    Released(EndpointId),
    Settled(ConnId, Result<(), ConnectError>),
}

/// An endpoint's control connections. A call that names one which has gone does nothing.
pub struct Connections {
    epoll: OwnedFd,
    conns: HashMap<ConnId, Conn>,
    next: u64,
    claimed: HashMap<EndpointId, ConnId>,
    /// How many links the core has been told of, and has not ended, for each peer that has any.
    served: HashMap<EndpointId, usize>,
    /// The connections with `Congestion::Descriptors`.
    stalled: HashSet<ConnId>,
    pub(super) notices: VecDeque<Notice>,
}

impl Connections {
    /// Sends a message to the peer's agent, now or when there is room.
    pub fn send(&mut self, id: ConnId, Message { body, files }: Message) {
        self.send_packet(id, &Packet::Message(body), files);
    }

    /// Whether messages wait for room. An agent that could be made to send any number holds them back then.
    pub fn is_congested(&self, id: ConnId) -> bool {
        self.socket(id).is_some_and(|socket| socket.queued() > 0)
    }

    /// Tells what has come of the probe of a link that was [`Probing`](super::Readiness::Probing).
    pub fn settle(&mut self, id: ConnId, outcome: Result<(), ConnectError>) {
        self.notices.push_back(Notice::Settled(id, outcome));
    }

    /// Has the peer read the end of the connection, which stays open for reading.
    pub fn stop_sending(&mut self, id: ConnId) {
        self.tell_of_eviction(id);
        if let Some(socket) = self.socket(id) {
            socket.stop_sending();
        }
    }

    /// Takes the stream of a TCP connection, on which the wire-up then reads and writes nothing more.
    pub fn take_stream(&mut self, id: ConnId) -> Option<Stream> {
        self.take_socket(id).map(Socket::into_stream)
    }

    /// Lets the peer make another link, since this one has ended.
    pub fn release(&mut self, id: ConnId) {
        if let Some(peer) = self.conns.get_mut(&id).and_then(|conn| conn.claims.take()) {
            self.claimed.remove(&peer);
            self.notices.push_back(Notice::Released(peer));
        }
    }

    /// Releases a connection and closes it.
    pub fn hang_up(&mut self, id: ConnId) {
        self.tell_of_eviction(id);
        self.take_socket(id);
        self.release(id);
        self.forget_if_over(id);
    }

    /// Hangs up an open link's connection that has ended, but leaves a Unix socket for `disown` to close.
    pub(super) fn stop_reading(&mut self, id: ConnId) {
        let socket = self.take_socket(id);
        if let Some(conn) = self.conns.get_mut(&id) {
            conn.half_closed = socket.filter(|socket| socket.is_unix).map(Box::new);
        }
        self.hang_up(id);
    }

    /// Releases a connection, and notes that the core has ended its link, or will never hear of it. Until then,
    /// the core's request to connect to that peer is taken to have crossed the news of this link.
    pub fn disown(&mut self, id: ConnId) {
        self.tell_of_eviction(id);
        self.release(id);
        if let Some(peer) = self.conns.get_mut(&id).and_then(|conn| conn.serves.take()) {
            self.served
                .entry(peer)
                .and_replace_entry_with(|_, count| (count > 1).then(|| count - 1));
        }
        self.forget_if_over(id);
    }

    /// Tells the peer, once, if the core has evicted it.
    fn tell_of_eviction(&mut self, id: ConnId) {
        let is_evicted = |eviction: &mut Eviction| eviction.of_peer.load(Ordering::Acquire);
        if self.conns.get_mut(&id).and_then(|conn| conn.eviction.take_if(is_evicted)).is_some() {
            self.send_packet(id, &Packet::Evicted, Vec::new());
        }
    }

    pub(super) fn note_evicted_by_peer(&self, id: ConnId) {
        if let Some(eviction) = self.conns.get(&id).and_then(|conn| conn.eviction.as_ref()) {
            eviction.by_peer.store(true, Ordering::Release);
        }
    }

    /// The peer whose link a connection has.
    pub(super) fn peer_of(&self, id: ConnId) -> Option<EndpointId> {
        self.conns.get(&id)?.serves
    }

    pub(super) fn new() -> rustix::io::Result<Self> {
        Ok(Self {
            epoll: with_descriptor(|| epoll::create(epoll::CreateFlags::CLOEXEC))?,
            conns: HashMap::new(),
            next: 0,
            claimed: HashMap::new(),
            served: HashMap::new(),
            stalled: HashSet::new(),
            notices: VecDeque::new(),
        })
    }

    /// Adds a connection, or gives its socket back.
    pub(super) fn add(
        &mut self,
        socket: Socket,
        role: Role,
    ) -> Result<ConnId, (Box<Socket>, rustix::io::Errno)> {
        self.next += 1;
        let id = ConnId(self.next);
        let watch = |file: BorrowedFd<'_>, key| {
            epoll::add(&self.epoll, file, EventData::new_u64(key), EventFlags::IN)
        };
        let watched = watch(socket.as_fd(), id.0).and_then(|()| {
            socket.process.as_ref().map_or(Ok(()), |process| watch(process.as_fd(), PROCESS | id.0))
        });
        if let Err(cause) = watched {
            self.unwatch(&socket);
            return Err((socket.into(), cause));
        }
        self.conns.insert(
            id,
            Conn {
                socket: Some(socket),
                half_closed: None,
                role,
                congestion: None,
                claims: None,
                serves: None,
                eviction: None,
            },
        );
        Ok(id)
    }

    /// Closing a descriptor is not enough while a forked child has a copy of it.
    fn unwatch(&self, socket: &Socket) {
        let _ = epoll::delete(&self.epoll, socket);
        if let Some(process) = &socket.process {
            let _ = epoll::delete(&self.epoll, process);
        }
    }

    fn take_socket(&mut self, id: ConnId) -> Option<Socket> {
        let socket = self.conns.get_mut(&id)?.socket.take()?;
        self.unwatch(&socket);
        self.stalled.remove(&id);
        Some(socket)
    }

    fn forget_if_over(&mut self, id: ConnId) {
        if self.conns.get(&id).is_some_and(|conn| conn.socket.is_none() && conn.serves.is_none()) {
            self.conns.remove(&id);
        }
    }

    pub(super) fn socket(&self, id: ConnId) -> Option<&Socket> {
        self.conns.get(&id)?.socket.as_ref()
    }

    /// A connection that can still be read.
    pub(super) fn reader(&mut self, id: ConnId) -> Option<(&mut Socket, Role)> {
        let conn = self.conns.get_mut(&id)?;
        Some((conn.socket.as_mut()?, conn.role))
    }

    pub(super) fn set_role(&mut self, id: ConnId, role: Role) {
        if let Some(conn) = self.conns.get_mut(&id) {
            conn.role = role;
        }
    }

    pub(super) fn meeting(&self, conn: ConnId, peer: EndpointId) -> Meeting {
        let socket = self.socket(conn);
        let is_same_user = socket.is_some_and(|socket| socket.is_same_user);
        Meeting {
            conn,
            peer,
            near: socket.filter(|socket| !socket.is_unix).and_then(Socket::near),
            is_same_user,
        }
    }

    pub(super) fn send_packet(&mut self, id: ConnId, packet: &Packet, files: Vec<OwnedFd>) {
        if let Some((socket, _)) = self.reader(id) {
            socket.queue(packet, files);
            self.flush(id);
        }
    }

    /// Sends what is queued, and returns whether that has ended a congestion.
    pub(super) fn flush(&mut self, id: ConnId) -> bool {
        let Some(Conn { socket: Some(socket), congestion, .. }) = self.conns.get_mut(&id) else {
            return false;
        };
        let before = std::mem::replace(congestion, socket.flush());
        if before != *congestion {
            let room = if *congestion == Some(Congestion::Full) {
                EventFlags::OUT
            } else {
                EventFlags::empty()
            };
            let _ = epoll::modify(
                &self.epoll,
                &*socket,
                EventData::new_u64(id.0),
                EventFlags::IN | room,
            );
            if *congestion == Some(Congestion::Descriptors) {
                self.stalled.insert(id);
            } else {
                self.stalled.remove(&id);
            }
        }
        before.is_some() && congestion.is_none()
    }

    pub(super) fn has_stalled(&self) -> bool {
        !self.stalled.is_empty()
    }

    pub(super) fn stalled(&self) -> Vec<ConnId> {
        self.stalled.iter().copied().collect()
    }

    /// The connections that may be read or written, each with whether the other end's process has ended.
    pub(super) fn ready(&self) -> Vec<(ConnId, bool)> {
        let mut events = [MaybeUninit::uninit(); EVENTS];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))
        else {
            return Vec::new();
        };
        let keys = events.iter().map(|event| event.data.u64());
        keys.map(|key| (ConnId(key & !PROCESS), key & PROCESS != 0)).collect()
    }

    /// The connection that a peer's link has, or is being made over at the peer's call.
    pub(super) fn claimant(&self, peer: EndpointId) -> Option<ConnId> {
        self.claimed.get(&peer).copied()
    }

    pub(super) fn claim(&mut self, id: ConnId, peer: EndpointId) {
        if let Some(conn) = self.conns.get_mut(&id) {
            conn.claims = Some(peer);
            self.claimed.insert(peer, id);
        }
    }

    /// Whether the core has, or is about to hear of, a link with a peer.
    pub(super) fn is_served(&self, peer: EndpointId) -> bool {
        self.served.contains_key(&peer)
    }

    pub(super) fn open(
        &mut self,
        id: ConnId,
        peer: EndpointId,
        agent: usize,
        link: LinkId,
    ) -> Eviction {
        self.claim(id, peer);
        let eviction = Eviction::default();
        if let Some(conn) = self.conns.get_mut(&id) {
            conn.role = Role::Open(agent, link);
            conn.serves = Some(peer);
            conn.eviction = Some(eviction.clone());
            *self.served.entry(peer).or_default() += 1;
        }
        eviction
    }
}

impl AsFd for Connections {
    /// It is readable while any connection is ready.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
