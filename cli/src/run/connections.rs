//! The sockets over which the ranks' programs speak PMI.
//!
//! Each rank inherits one, which all its programs share. A matchwire program prefers to connect to
//! the launcher's abstract socket and say `cmd=attach rank=N`. That works behind a wrapper that closes
//! descriptors, and the end of that connection tells of the program's end while its script goes on.

use std::{
    collections::{HashMap, HashSet},
    io::{self, Read, Write},
    ops::Range,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
};

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::{
    buffer::spare_capacity,
    event::{
        Timespec,
        epoll::{self, CreateFlags, EventData, EventFlags},
    },
    process::{Pid, geteuid},
};
use serde::{Deserialize, Serialize};

use super::{
    nodes::Layout,
    pmi::{self, Change, Effect},
};

/// The listener's key in the epoll. Those of connections count up from 0.
const LISTENER: u64 = u64::MAX;

/// What a rank has done.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Event {
    /// Its program with this number has started, or is opening an endpoint.
    Entered(u64),
    /// It has no endpoint left, or is about to exit.
    Left,
    /// A rank of another node has noticed its end, of which that node may have yet to tell.
    Missed,
    /// Its program has ended without finalizing. One that had attached says when it leaves or
    /// fails, and so has been killed if it has not.
    Crashed {
        had_attached: bool,
    },
    Aborted(u8),
}

struct Connection {
    socket: UnixStream,
    /// Absent until it has attached.
    rank: Option<usize>,
    /// The process that connected, unless the socket is the inherited one.
    program: Option<Pid>,
    unread: Vec<u8>,
}

pub(super) struct Connections {
    epoll: OwnedFd,
    listener: Option<UnixListener>,
    open: HashMap<u64, Connection>,
    next_key: u64,
    /// For each rank, the connection of its present program.
    current: Vec<Option<u64>>,
    /// The ranks of this node.
    local: Range<usize>,
    server: pmi::Server,
    ready: Vec<epoll::Event>,
    events: Vec<(usize, Event)>,
}

impl Connections {
    /// `job_key` is present on several nodes.
    pub(super) fn new(
        layout: &Layout,
        job_key: Option<[u8; 32]>,
        keeps_going: bool,
    ) -> io::Result<Self> {
        Ok(Self {
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            listener: None,
            open: HashMap::new(),
            next_key: 0,
            current: vec![None; layout.size()],
            local: layout.local_ranks(),
            server: pmi::Server::new(layout, job_key, keeps_going),
            ready: Vec::with_capacity(2 * layout.local_ranks().len() + 1),
            events: Vec::new(),
        })
    }

    /// Returns the abstract name at which programs can connect.
    pub(super) fn listen(&mut self) -> io::Result<String> {
        let name = format!("matchwire-run-{:016x}", getrandom::u64()?);
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        listener.set_nonblocking(true)?;
        epoll::add(&self.epoll, &listener, EventData::new_u64(LISTENER), EventFlags::IN)?;
        self.listener = Some(listener);
        Ok(name)
    }

    pub(super) fn add_inherited(&mut self, rank: usize, socket: UnixStream) -> io::Result<()> {
        self.add(Connection { socket, rank: Some(rank), program: None, unread: Vec::new() })
    }

    /// Readable when there is something to serve.
    pub(super) fn file(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// The processes that are known to be the ranks' programs.
    pub(super) fn programs(&self) -> HashSet<Pid> {
        self.current.iter().flatten().filter_map(|key| self.open.get(key)?.program).collect()
    }

    /// Answers the requests that have come, and returns what each rank has done, in order.
    pub(super) fn serve(&mut self) -> Vec<(usize, Event)> {
        let mut ready = std::mem::take(&mut self.ready);
        let _ = epoll::wait(&self.epoll, spare_capacity(&mut ready), Some(&Timespec::default()));
        // Connections that have hung up go first, since a request may be a reaction to a hang-up.
        ready.sort_by_key(|event| !{ event.flags }.contains(EventFlags::HUP));
        for event in ready.drain(..) {
            match { event.data }.u64() {
                LISTENER => self.accept(),
                key => while self.read(key) && { event.flags }.contains(EventFlags::HUP) {},
            }
        }
        self.ready = ready;
        std::mem::take(&mut self.events)
    }

    /// Fails the barriers that wait for a rank which has exited.
    pub(super) fn depart(&mut self, rank: usize) {
        self.server.depart(rank);
        self.answer();
    }

    /// What the other nodes have yet to be told about the store and its barriers.
    pub(super) fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.server.changes)
    }

    /// Follows what has happened on another node.
    pub(super) fn apply(&mut self, change: Change) {
        self.server.apply(change);
        self.answer();
    }

    fn add(&mut self, connection: Connection) -> io::Result<()> {
        let key = EventData::new_u64(self.next_key);
        connection.socket.set_nonblocking(true)?;
        epoll::add(&self.epoll, &connection.socket, key, EventFlags::IN)?;
        self.open.insert(self.next_key, connection);
        self.next_key += 1;
        Ok(())
    }

    /// A program that is turned away uses the inherited socket.
    fn accept(&mut self) {
        let Some(listener) = &self.listener else { return };
        match listener.accept() {
            Ok((socket, _)) => {
                let peer = getsockopt(&socket, PeerCredentials).ok();
                if let Some(peer) = peer.filter(|peer| peer.uid() == geteuid().as_raw()) {
                    let program = Pid::from_raw(peer.pid());
                    let _ = self.add(Connection { socket, rank: None, program, unread: vec![] });
                }
            }
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
            Err(_) => self.listener = None,
        }
    }

    /// Returns whether there may be more to read.
    fn read(&mut self, key: u64) -> bool {
        let Some(connection) = self.open.get_mut(&key) else { return false };
        let mut bytes = [0; pmi::LINE_LIMIT];
        match connection.socket.read(&mut bytes) {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return false,
            Ok(len @ 1..) if connection.unread.len() < pmi::LINE_LIMIT => {
                connection.unread.extend(&bytes[..len])
            }
            _ => {
                self.hang_up(key);
                return false;
            }
        }
        let whole = connection.unread.iter().rposition(|&byte| byte == b'\n');
        let lines: Vec<_> = connection.unread.drain(..whole.map_or(0, |end| end + 1)).collect();
        for line in String::from_utf8_lossy(&lines).lines() {
            self.request(key, line);
        }
        true
    }

    fn request(&mut self, key: u64, line: &str) {
        let Some(connection) = self.open.get_mut(&key) else { return };
        let Some(rank) = connection.rank else {
            let rank = line.strip_prefix("cmd=attach rank=").and_then(|rank| rank.parse().ok());
            connection.rank = rank.filter(|rank| self.local.contains(rank));
            if connection.rank.is_none() || connection.socket.write_all(b"cmd=attached\n").is_err()
            {
                self.hang_up(key);
            }
            return;
        };
        // The last program's connection can outlive it, in a child that it forked.
        if self.current[rank] != Some(key) {
            self.end_program(rank);
            self.current[rank] = Some(key);
        }
        let effect = self.server.request(rank, line);
        self.answer();
        let lost = pmi::field(line, "lost").parse().ok();
        let lost = lost.filter(|lost| *lost < self.current.len() && !self.local.contains(lost));
        self.events.extend(lost.map(|lost| (lost, Event::Missed)));
        let event = match effect {
            Effect::None => return,
            Effect::Open => Event::Entered(self.server.program(rank)),
            Effect::Close | Effect::Fail => Event::Left,
            Effect::Finalize => {
                self.current[rank] = None;
                Event::Left
            }
            Effect::Abort(code) => Event::Aborted(code),
        };
        self.events.push((rank, event));
    }

    /// PMI has one request outstanding at a time, so a socket that is full is not being read. It is
    /// shut down, which is then noticed like any other end.
    fn answer(&mut self) {
        for (rank, line) in self.server.answers.drain(..) {
            if let Some(connection) = self.current[rank].and_then(|key| self.open.get_mut(&key))
                && connection.socket.write_all(line.as_bytes()).is_err()
            {
                let _ = connection.socket.shutdown(std::net::Shutdown::Both);
            }
        }
    }

    fn hang_up(&mut self, key: u64) {
        if let Some(rank) = self.open.get(&key).and_then(|connection| connection.rank) {
            match self.current[rank] {
                Some(current) if current == key => self.end_program(rank),
                Some(_) => {}
                None => self.events.push((rank, Event::Left)),
            }
        }
        if let Some(connection) = self.open.remove(&key) {
            let _ = epoll::delete(&self.epoll, &connection.socket);
        }
    }

    fn end_program(&mut self, rank: usize) {
        if let Some(key) = self.current[rank].take() {
            let had_attached = self.open.get(&key).is_some_and(|open| open.program.is_some());
            self.events.push((rank, Event::Crashed { had_attached }));
            self.server.end_program(rank);
            self.answer();
        }
    }
}
