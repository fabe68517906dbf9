//! The control thread: it sleeps until a peer calls, asks for an arena, or ends.

use std::{
    collections::VecDeque,
    io,
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, Weak, mpsc},
};

use hashbrown::HashMap;
use matchwire_core::{
    Error,
    provider::{Connection, EndpointId, Lines, LinkId, Mapping, Orders},
};
use rustix::{
    buffer::spare_capacity,
    event::{Timespec, epoll},
    io::Errno,
};

use crate::{
    handshake::{self, Call, Established, Port, Unsent},
    home::Home,
    packet::Packet,
    socket::{Name, Received, Socket},
};

pub(crate) enum Command {
    Connect(EndpointId, Name),
    Disconnect(LinkId),
    Fetch(LinkId, u64),
}

pub(crate) enum News {
    Connected(Box<Connection>),
    Unreachable(EndpointId, String),
    Lost(LinkId, &'static str),
    Arena(LinkId, u64, Option<Mapping>),
}

/// The keys in the epoll set. Any other is a line's number, with `PROCESS` for its pidfd.
const COMMANDS: u64 = u64::MAX;
const LISTENER: u64 = u64::MAX - 1;
const PROCESS: u64 = 1 << 32;
/// How long to leave a full listener, or a shortage of descriptors, before trying again.
const RETRY: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };
/// The most packets that one wake-up takes from one socket.
const BATCH: usize = 64;
const GONE: &str = "it has closed its endpoint, or its process has ended";

/// A socket to another endpoint. Its number is that of its link.
struct Line {
    socket: Socket,
    process: Option<OwnedFd>,
    stage: Stage,
}

enum Stage {
    /// Accepted, and awaiting `Hello`.
    Answering,
    Calling(Call),
    /// Open as soon as its `Welcome` has gone out.
    Welcoming(Established),
    /// The peer's call crossed one that wins. It stays unanswered until the peer hangs up, since
    /// hanging up here could reach the peer first and look like a failure.
    Crossed(EndpointId),
    /// The arena at the front has been asked for.
    Open(Arc<Port>, VecDeque<u64>),
    /// Reported as lost. Its number is in use until the core disconnects it.
    Lost,
}

struct Control {
    home: Arc<Home>,
    epoll: OwnedFd,
    listener: Socket,
    /// Closed to make room, so that a caller can be told when descriptors have run out.
    spare: Option<OwnedFd>,
    lines: Lines<Line>,
    /// Calls that found the listener's queue full.
    deferred: Vec<(EndpointId, Name)>,
    /// Greetings that must be tried again, by line.
    unsent: HashMap<LinkId, Unsent>,
    news: mpsc::Sender<News>,
}

/// Starts to listen, and returns the thread's body.
pub(crate) fn prepare(
    home: Arc<Home>,
    name: &Name,
    orders: Orders<Command>,
    news: mpsc::Sender<News>,
) -> io::Result<impl FnOnce() + use<>> {
    let (epoll, listener) = (epoll::create(epoll::CreateFlags::CLOEXEC)?, Socket::listen(name)?);
    let spare = Some(epoll.try_clone()?);
    let (lines, deferred, unsent) = Default::default();
    let control = Control { home, epoll, listener, spare, lines, deferred, unsent, news };
    control.watch(&orders, COMMANDS)?;
    control.watch(&control.listener, LISTENER)?;
    Ok(move || control.run(&orders))
}

impl Control {
    fn watch(&self, file: impl AsFd, key: u64) -> rustix::io::Result<()> {
        epoll::add(&self.epoll, file, epoll::EventData::new_u64(key), epoll::EventFlags::IN)
    }

    /// Closing a descriptor is not enough while a forked child has a copy of it.
    fn unwatch(&self, line: &Line) {
        let _ = epoll::delete(&self.epoll, &line.socket);
        let _ = line.process.as_ref().map(|process| epoll::delete(&self.epoll, process));
    }

    fn tell(&self, news: News) {
        let _ = self.news.send(news);
        self.home.ring();
    }

    fn run(mut self, orders: &Orders<Command>) {
        // One event at a time, so that none can be about a line whose number has been used again.
        let mut events = Vec::with_capacity(1);
        loop {
            let timeout = (!self.deferred.is_empty() || !self.unsent.is_empty()).then_some(&RETRY);
            let _ = epoll::wait(&self.epoll, spare_capacity(&mut events), timeout);
            match events.pop().map(|event| event.data.u64()) {
                Some(COMMANDS) if !orders.take(|command| self.obey(command)) => break,
                Some(COMMANDS) | None => {}
                Some(LISTENER) => self.accept(),
                Some(key) => self.read(LinkId(key as u32), key & PROCESS != 0),
            }
            for (peer, name) in std::mem::take(&mut self.deferred) {
                self.connect(peer, name);
            }
            for (number, greeting) in std::mem::take(&mut self.unsent) {
                self.greet(number, greeting);
            }
        }
        // Callers in the queue would wait for as long as a forked child kept the listener.
        self.listener.shut_down();
        while self.listener.accept().is_ok() {}
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Connect(peer, name) => self.connect(peer, name),
            Command::Disconnect(link) => self.remove(link),
            Command::Fetch(link, key) => {
                if let Some(Line { socket, stage: Stage::Open(_, asked), .. }) =
                    self.lines.get(link)
                {
                    asked.push_back(key);
                    if asked.len() == 1 && socket.send(&Packet::Fetch(key).encode(), &[]).is_err() {
                        self.fetched(link, None);
                    }
                }
            }
        }
    }

    fn add(&mut self, socket: Socket) -> Result<LinkId, String> {
        let (process, key) = (socket.peer_process()?, self.lines.next_id().0.into());
        let watched = self.watch(&socket, key).and_then(|()| {
            process.as_ref().map_or(Ok(()), |process| self.watch(process, PROCESS | key))
        });
        let number = self.lines.add(Line { socket, process, stage: Stage::Answering });
        watched.map(|()| number).map_err(|cause| {
            self.remove(number);
            Error::system("watch a socket", cause).to_string()
        })
    }

    fn remove(&mut self, number: LinkId) {
        self.release(number);
        let Some(line) = self.lines.remove(number) else { return };
        self.unwatch(&line);
        self.home.bury(number);
        self.unsent.remove(&number);
    }

    /// Lets a line's peer call again, and hangs up on the calls that the line kept waiting.
    fn release(&mut self, number: LinkId) {
        let Some(peer) = self.lines.release(number) else { return };
        let is_crossed = |line: &Line| matches!(line.stage, Stage::Crossed(by) if by == peer);
        self.lines.select(is_crossed).into_iter().for_each(|crossed| self.remove(crossed));
    }

    fn connect(&mut self, peer: EndpointId, name: Name) {
        if self.lines.with(peer).is_some() {
            return;
        }
        let socket = match Socket::connect(&name) {
            Err(Errno::AGAIN) => return self.deferred.push((peer, name)),
            Err(Errno::CONNREFUSED) => Err(GONE.to_owned()),
            other => other.map_err(|cause| Error::system("open a socket", cause).to_string()),
        };
        let called = socket.and_then(|socket| self.add(socket)).and_then(|number| {
            let made = handshake::call(&self.home, number, peer);
            let (call, hello) = made.inspect_err(|_| self.remove(number))?;
            self.assign(number, peer, Stage::Calling(call));
            self.greet(number, hello);
            Ok(())
        });
        if let Err(reason) = called {
            self.tell(News::Unreachable(peer, reason));
        }
    }

    fn greet(&mut self, number: LinkId, greeting: Unsent) {
        let Some(line) = self.lines.get(number) else { return };
        match greeting.send(&self.home, &line.socket) {
            Ok(false) => drop(self.unsent.insert(number, greeting)),
            Ok(true) => match std::mem::replace(&mut line.stage, Stage::Answering) {
                Stage::Welcoming(made) => self.open(made),
                calling => line.stage = calling,
            },
            Err(reason) => self.refuse(number, reason),
        }
    }

    /// Makes a line the connection with `peer`.
    fn assign(&mut self, number: LinkId, peer: EndpointId, stage: Stage) {
        self.lines[number].stage = stage;
        self.lines.assign(number, peer).inspect(|&loser| self.remove(loser));
    }

    fn accept(&mut self) {
        match self.listener.accept() {
            Ok(socket) => drop(self.add(socket)),
            Err(Errno::AGAIN | Errno::CONNABORTED) => {}
            Err(cause) => {
                self.spare = None;
                let refusal =
                    Packet::Refusal(Error::system("accept a connection", cause).to_string());
                match self.listener.accept() {
                    Ok(socket) => drop(socket.send(&refusal.encode(), &[])),
                    Err(_) => drop(rustix::thread::nanosleep(&RETRY)),
                }
                self.spare = self.epoll.try_clone().ok();
            }
        }
    }

    /// What a peer sent before it ended still counts, so the socket is read first in any case.
    fn read(&mut self, number: LinkId, has_ended: bool) {
        for _ in 0..BATCH {
            let Some(line) = self.lines.get(number) else { return };
            match line.socket.receive() {
                Ok(Some(received)) => match self.handle(number, received) {
                    Ok(()) => continue,
                    Err(reason) => return self.refuse(number, reason),
                },
                Ok(None) if !has_ended => return,
                Ok(None) | Err(_) => return self.end(number, GONE.to_owned()),
            }
        }
    }

    fn handle(&mut self, number: LinkId, received: Received) -> Result<(), String> {
        let (packet, files) = (Packet::decode(&received.bytes)?, received.files);
        let home = self.home.clone();
        let line = &mut self.lines[number];
        if received.lost_files && !matches!(packet, Packet::Arena(_)) {
            return Err(Error::system("take a peer's descriptors", Errno::MFILE).to_string());
        }
        match (packet, &line.stage) {
            (Packet::Hello(hello), Stage::Answering) => {
                let peer = handshake::verify(&home, &hello)?;
                let is_calling = |rival: &Line| matches!(rival.stage, Stage::Calling(_));
                if self.lines.welcomes(home.admission.id, peer, is_calling) {
                    let (made, welcome) = handshake::answer(&home, number, &hello, files)?;
                    self.assign(number, peer, Stage::Welcoming(made));
                    self.greet(number, welcome);
                } else {
                    self.lines[number].stage = Stage::Crossed(peer);
                }
            }
            (Packet::Welcome(welcome), Stage::Calling(_)) => {
                if let Stage::Calling(call) = std::mem::replace(&mut line.stage, Stage::Answering) {
                    self.open(call.complete(&home, number, &welcome, files)?);
                }
            }
            (Packet::Refusal(reason), Stage::Calling(_)) => {
                self.end(number, format!("it refused: {reason}"))
            }
            (Packet::Fetch(key), Stage::Open(..)) => {
                let arena = home.exposed().get(&key).and_then(Weak::upgrade);
                let (answer, file) =
                    (Packet::Arena(key).encode(), arena.as_ref().map(|arena| arena.file()));
                // The peer does without the arena if its descriptor cannot be passed.
                let sent = line.socket.send(&answer, file.as_slice());
                let _ = sent.or_else(|_| line.socket.send(&answer, &[]));
            }
            (Packet::Arena(key), Stage::Open(_, asked)) if asked.front() == Some(&key) => {
                let mapping = files.first().and_then(|file| Mapping::open(file.as_fd(), 0).ok());
                self.fetched(number, mapping);
            }
            _ => return Err("a packet came out of turn".to_owned()),
        }
        Ok(())
    }

    fn open(&mut self, (connection, port): Established) {
        self.assign(connection.link, connection.peer, Stage::Open(port, VecDeque::new()));
        self.tell(News::Connected(connection));
    }

    /// Reports on the arena that was asked for, and asks for the next.
    fn fetched(&mut self, number: LinkId, mut mapping: Option<Mapping>) {
        while let Line { socket, stage: Stage::Open(_, asked), .. } = &mut self.lines[number]
            && let Some(key) = asked.pop_front()
        {
            let next = asked.front().map(|&key| socket.send(&Packet::Fetch(key).encode(), &[]));
            self.tell(News::Arena(number, key, mapping.take()));
            if next.is_none_or(|sent| sent.is_ok()) {
                break;
            }
        }
    }

    /// An open line ignores a bad packet: to report it lost would promise that its peer has stopped.
    fn refuse(&mut self, number: LinkId, reason: String) {
        let line = &mut self.lines[number];
        if !matches!(line.stage, Stage::Open(..)) {
            let _ = line.socket.send(&Packet::Refusal(reason.clone()).encode(), &[]);
            self.end(number, reason);
        }
    }

    fn end(&mut self, number: LinkId, reason: String) {
        let peer = self.lines.peer(number);
        let Some(line) = self.lines.get(number) else { return };
        if let Stage::Open(port, _) = std::mem::replace(&mut line.stage, Stage::Lost) {
            self.unwatch(&self.lines[number]);
            let reason = port.bury_peer();
            self.home.bury(number);
            self.release(number);
            return self.tell(News::Lost(number, reason));
        }
        self.remove(number);
        if let Some(peer) = peer {
            self.tell(News::Unreachable(peer, reason));
        }
    }
}
