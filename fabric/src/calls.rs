//! A TCP connection beside each link: it admits the peer, and its end tells of the peer's death.

use std::{
    io,
    net::{SocketAddr, TcpListener},
    os::fd::{AsFd, OwnedFd},
    time::{Duration, Instant},
};

use hashbrown::HashSet;
use matchwire_core::{
    Error,
    provider::{
        Admission, Connection, EndpointId, Event, Grant, Limits, Lines, LinkId, MIN_FRAME,
        ParentOnly, random,
    },
};
use rustix::event::{Timespec, epoll};

use crate::{
    link::{MAX_LINKS, TAKES_MARKS},
    packet::{Challenge, End, Greeting, Packet, Socket},
    port::NAME,
    traffic::Traffic,
};

const LISTENER: u64 = u64::MAX;
/// The most callers that have yet to prove the secret. Others wait in the listener's queue.
const STRANGERS: usize = 256;
const GONE: &str = "it has closed its endpoint, or its process has ended";

struct Line {
    /// Absent once it has ended.
    socket: Option<Socket>,
    challenge: Challenge,
    ticket: u64,
    stage: Stage,
}

enum Stage {
    Calling(Grant),
    Answering(Instant),
    /// The peer's call crossed one that wins. It stays unanswered until the peer hangs up, since
    /// hanging up here could reach the peer first and look like a failure.
    Crossed(EndpointId),
    /// With how often the peer has answered a ping while the link was stuck, and whether one is out.
    Open(u64, bool),
    /// The core has finished with it. With whether the peer has been told.
    Closing(bool),
}

pub(crate) struct Calls {
    lines: Lines<Line>,
    closing: Vec<LinkId>,
    /// The peers that may not yet have heard that this endpoint is closing.
    awaited: HashSet<LinkId>,
    /// The numbers of links whose peers never said that their writes had ended.
    haunted: HashSet<LinkId>,
    strangers: usize,
    pub(crate) epoll: OwnedFd,
    _mark: ParentOnly,
    listener: TcpListener,
    is_listening: bool,
    admission: Admission,
    limits: Limits,
    keepalive: Duration,
}

fn failure(action: &str, cause: impl Into<io::Error>) -> String {
    Error::system(action, cause).to_string()
}

impl Calls {
    pub(crate) fn new(
        listener: TcpListener,
        admission: Admission,
        limits: Limits,
        keepalive: Duration,
    ) -> io::Result<Self> {
        let (epoll, _mark) =
            (epoll::create(epoll::CreateFlags::CLOEXEC)?, ParentOnly::new(listener.as_fd()));
        listener.set_nonblocking(true)?;
        rustix::net::listen(&listener, i32::MAX)?;
        let (lines, closing, awaited, haunted, strangers, is_listening) = Default::default();
        let mut calls = Self {
            lines,
            closing,
            awaited,
            haunted,
            strangers,
            epoll,
            _mark,
            listener,
            is_listening,
            admission,
            limits,
            keepalive,
        };
        calls.listen(true);
        Ok(calls)
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.lines.is_empty() && self.is_listening
    }

    fn watch(&self, file: impl AsFd, key: u64) -> rustix::io::Result<()> {
        epoll::add(&self.epoll, file, epoll::EventData::new_u64(key), epoll::EventFlags::IN)
    }

    fn listen(&mut self, on: bool) {
        self.is_listening = match (self.is_listening, on) {
            (false, true) => self.watch(&self.listener, LISTENER).is_ok(),
            (true, false) => epoll::delete(&self.epoll, &self.listener).is_err(),
            _ => on,
        };
    }

    fn add(&mut self, socket: io::Result<Socket>, stage: Stage) -> Result<LinkId, String> {
        let (socket, id) =
            (socket.map_err(|cause| failure("open a socket", cause))?, self.lines.next_id());
        if id.0 as usize >= MAX_LINKS {
            return Err(format!("there are {MAX_LINKS} connections, which is the limit"));
        }
        let [challenge, ticket]: [Challenge; 2] =
            bytemuck::cast(random::<32>().map_err(|error| error.to_string())?);
        self.watch(&socket, id.0.into()).map_err(|cause| failure("watch a socket", cause))?;
        // Its upper half is a seal, which is never zero.
        let marks = if self.haunted.contains(&id) { 0 } else { TAKES_MARKS };
        let ticket = (u128::from_le_bytes(ticket) as u64) << 17 | 1 << 32 | marks | u64::from(id.0);
        self.strangers += usize::from(matches!(stage, Stage::Answering(_)));
        Ok(self.lines.add(Line { socket: Some(socket), challenge, ticket, stage }))
    }

    fn enter(&mut self, id: LinkId, stage: Stage) -> Stage {
        let old = std::mem::replace(&mut self.lines[id].stage, stage);
        self.strangers -= usize::from(matches!(old, Stage::Answering(_)));
        old
    }

    fn send(&self, id: LinkId, packet: &Packet) {
        self.lines[id].socket.iter().for_each(|socket| socket.send(packet));
    }

    fn hang_up(&mut self, id: LinkId) {
        self.awaited.remove(&id);
        self.lines[id].socket.take().map(|socket| epoll::delete(&self.epoll, socket));
    }

    fn remove(&mut self, id: LinkId) {
        self.release(id);
        self.hang_up(id);
        self.enter(id, Stage::Closing(true));
        self.lines.remove(id);
    }

    /// Lets a line's peer call again, and starts afresh on the calls that the line kept waiting.
    fn release(&mut self, id: LinkId) {
        let Some(peer) = self.lines.release(id) else { return };
        for waiting in
            self.lines.select(|line| matches!(line.stage, Stage::Crossed(by) if by == peer))
        {
            (self.lines[waiting].stage, self.strangers) =
                (Stage::Answering(Instant::now()), self.strangers + 1);
            self.send(waiting, &Packet::Challenge(self.lines[waiting].challenge));
        }
    }

    pub(crate) fn connect(&mut self, traffic: &mut Traffic, peer: EndpointId, address: SocketAddr) {
        if self.lines.with(peer).is_none() {
            match self.add(
                Socket::connect(address, self.keepalive),
                Stage::Calling(self.admission.budget.grant()),
            ) {
                Ok(id) => _ = self.lines.assign(id, peer),
                Err(reason) => traffic.report(None, Event::Unreachable(peer, reason)),
            }
        }
    }

    /// Handles one socket that is ready, and returns false if none is.
    pub(crate) fn serve(&mut self, traffic: &mut Traffic) -> bool {
        let mut events = [std::mem::MaybeUninit::uninit()];
        let Ok(([event], _)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))
        else {
            return false;
        };
        match event.data.u64() {
            LISTENER => self.accept(),
            key => {
                let id = LinkId(key as u32);
                let received = self.lines[id].socket.as_mut().map_or(Ok(None), Socket::receive);
                let handled = received.and_then(|packet| {
                    packet.map_or(Ok(()), |packet| self.handle(traffic, id, packet))
                });
                handled.unwrap_or_else(|end| self.end(traffic, id, end));
            }
        }
        true
    }

    fn accept(&mut self) {
        match self.listener.accept() {
            Ok((stream, _)) => {
                if let Ok(id) =
                    self.add(Socket::new(stream, self.keepalive), Stage::Answering(Instant::now()))
                {
                    self.send(id, &Packet::Challenge(self.lines[id].challenge));
                }
                self.listen(self.strangers < STRANGERS);
            }
            Err(cause)
                if matches!(
                    cause.kind(),
                    io::ErrorKind::WouldBlock | io::ErrorKind::ConnectionAborted
                ) => {}
            // Until the next tick, by when there may be a descriptor for it.
            Err(_) => self.listen(false),
        }
    }

    fn greet(
        &self,
        traffic: &Traffic,
        id: LinkId,
        credit: u64,
        to: EndpointId,
        challenge: &Challenge,
    ) {
        let (Admission { id: me, secret, .. }, line, seal) =
            (&self.admission, &self.lines[id], traffic.seals.place(id));
        let greeting = Greeting {
            job: me.job,
            rank: me.rank,
            process: std::process::id(),
            credit,
            ticket: line.ticket,
            seal: [seal.key, seal.at],
            protocol: traffic.port.can.protocol,
            frame: self.limits.frame as u32,
            transfer: self.limits.transfer as u32,
            has_windows: self.limits.has_windows.into(),
            has_atomics: self.limits.has_atomics.into(),
            challenge: line.challenge,
            name: traffic.port.name,
            proof: [0; _],
        };
        self.send(id, &Packet::Greeting(greeting.sign(secret, to, challenge)));
    }

    fn verify(&self, traffic: &Traffic, id: LinkId, theirs: &Greeting) -> Result<(), End> {
        let (Admission { id: me, secret, .. }, called) = (&self.admission, self.lines.peer(id));
        Err(End::Broken(match () {
            _ if !theirs.is_signed(secret, *me, &self.lines[id].challenge)
                || theirs.from() == *me
                || called.is_some_and(|peer| peer != theirs.from()) =>
            {
                "the secrets differ, or another endpoint is at that address".to_owned()
            }
            _ if theirs.protocol != traffic.port.can.protocol => {
                format!(
                    "libfabric has different protocols on the two sides; one is {}",
                    traffic.port.choice.provider
                )
            }
            // Each would use the other's mapping, even after that had been closed.
            _ if traffic.port.choice.provider == "shm" && theirs.process == std::process::id() => {
                "libfabric's shm cannot join two endpoints of one process; use the provider shm"
                    .to_owned()
            }
            _ if (theirs.frame as usize) < MIN_FRAME || theirs.name[NAME - 1] != 0 => {
                "a greeting was malformed".to_owned()
            }
            _ => return Ok(()),
        }))
    }

    fn open(
        &mut self,
        traffic: &mut Traffic,
        id: LinkId,
        theirs: &Greeting,
        granted: Grant,
        has_called: bool,
    ) -> Result<(), End> {
        let transfer = self.limits.transfer.min(theirs.transfer as usize);
        let limits = Limits {
            frame: self.limits.frame.min(theirs.frame as usize),
            transfer,
            has_windows: self.limits.has_windows && theirs.has_windows != 0 && transfer > 0,
            has_atomics: self.limits.has_atomics && theirs.has_atomics != 0,
            ..self.limits
        };
        let connection = Connection {
            peer: theirs.from(),
            link: id,
            limits,
            granted,
            credit: theirs.credit,
            lane: None,
        };
        traffic
            .add(connection, self.lines[id].ticket, theirs, has_called)
            .map_err(|error| End::Broken(error.to_string()))?;
        self.enter(id, Stage::Open(0, false));
        Ok(())
    }

    fn handle(&mut self, traffic: &mut Traffic, id: LinkId, packet: Packet) -> Result<(), End> {
        let peer = self.lines.peer(id);
        match (packet, &mut self.lines[id].stage) {
            (Packet::Challenge(challenge), Stage::Calling(grant)) => {
                let credit = grant.bytes();
                peer.inspect(|&peer| self.greet(traffic, id, credit, peer, &challenge));
            }
            (Packet::Greeting(theirs), Stage::Calling(_)) => {
                self.verify(traffic, id, &theirs)?;
                if let Stage::Calling(grant) = self.enter(id, Stage::Crossed(theirs.from())) {
                    self.open(traffic, id, &theirs, grant, true)?;
                }
            }
            (Packet::Greeting(theirs), Stage::Answering(_)) => {
                self.verify(traffic, id, &theirs)?;
                let (peer, grant) = (theirs.from(), self.admission.budget.grant());
                if !self.lines.welcomes(self.admission.id, peer, |rival| {
                    matches!(rival.stage, Stage::Calling(_))
                }) {
                    self.enter(id, Stage::Crossed(peer));
                    return Ok(());
                }
                let credit = grant.bytes();
                self.lines.assign(id, peer).inspect(|&loser| self.remove(loser));
                self.open(traffic, id, &theirs, grant, false)?;
                self.greet(traffic, id, credit, peer, &theirs.challenge);
                self.listen(true);
            }
            (Packet::Refusal(reason), _) => {
                return Err(End::Broken(format!("it refused: {reason}")));
            }
            (Packet::Ping, Stage::Open(..) | Stage::Closing(_)) => self.send(id, &Packet::Pong),
            (Packet::Pong, Stage::Open(pongs, is_pinging)) => {
                (*pongs, *is_pinging) = (*pongs + 1, false)
            }
            (Packet::Pong, Stage::Closing(_)) => _ = self.awaited.remove(&id),
            (Packet::Farewell(frames), Stage::Open(..) | Stage::Closing(_)) => {
                traffic
                    .link(id)
                    .into_iter()
                    .for_each(|link| (link.last_words, link.has_hung_up) = (Some(frames), true));
                traffic.end(id, "it closed its endpoint, or disconnected this one".to_owned());
                self.release(id);
            }
            _ => return Err(End::Broken("a packet came out of turn".to_owned())),
        }
        Ok(())
    }

    fn end(&mut self, traffic: &mut Traffic, id: LinkId, end: End) {
        let (has_hung_up, is_linked) = (
            matches!(end, End::HungUp),
            matches!(self.lines[id].stage, Stage::Open(..) | Stage::Closing(_)),
        );
        let reason = match end {
            End::HungUp if is_linked => "its process ended without closing its endpoint".to_owned(),
            End::HungUp => GONE.to_owned(),
            End::Broken(reason) => reason,
        };
        if is_linked {
            traffic.link(id).into_iter().for_each(|link| link.has_hung_up |= has_hung_up);
            traffic.end(id, reason);
            self.release(id);
            return self.hang_up(id);
        }
        if !has_hung_up {
            self.send(id, &Packet::Refusal(reason.clone()));
        }
        self.lines.peer(id).inspect(|&peer| traffic.report(None, Event::Unreachable(peer, reason)));
        self.remove(id);
    }

    /// Notes that the core has finished with a link.
    pub(crate) fn close(&mut self, id: LinkId) {
        self.release(id);
        self.enter(id, Stage::Closing(false));
        self.closing.push(id);
    }

    /// Takes leave of each closed link's peer once this side's writes have ended, and forgets the link
    /// once the peer has done the same.
    pub(crate) fn tidy(&mut self, traffic: &mut Traffic) {
        for id in std::mem::take(&mut self.closing) {
            let is_writing = traffic.is_writing(id);
            let Some(link) = traffic.link(id) else { continue };
            if !is_writing && matches!(self.enter(id, Stage::Closing(true)), Stage::Closing(false))
            {
                self.send(id, &Packet::Farewell(link.flow.sent));
            }
            if link.has_hung_up && !is_writing {
                self.hang_up(id);
            }
            if self.lines[id].socket.is_none() && link.last_words.is_none() {
                self.haunted.insert(id);
            }
            match self.lines[id].socket.is_none() && traffic.remove(id) {
                true => self.remove(id),
                false => self.closing.push(id),
            }
        }
    }

    pub(crate) fn has_closing(&self) -> bool {
        !self.closing.is_empty()
    }

    /// Ends every line, and asks each peer to show that it has heard.
    pub(crate) fn take_leave(&mut self, traffic: &mut Traffic) {
        self.listen(false);
        for id in self.lines.select(|line| matches!(line.stage, Stage::Open(..))) {
            traffic.close(id);
            self.close(id);
        }
        for id in self.lines.select(|line| !matches!(line.stage, Stage::Closing(_))) {
            self.lines.get(id).is_some().then(|| self.remove(id));
        }
        self.tidy(traffic);
        self.awaited.extend(self.lines.select(|line| line.socket.is_some()));
        self.awaited.iter().for_each(|&id| self.send(id, &Packet::Ping));
    }

    pub(crate) fn has_left(&self) -> bool {
        self.awaited.is_empty()
    }

    /// What is done once a second. A link is lost if it stays stuck while its peer's process runs.
    pub(crate) fn tick(&mut self, traffic: &mut Traffic) {
        let patience = 3 * self.keepalive;
        // A crowd that says nothing must not keep out a caller that has the secret.
        let stay = if self.strangers < STRANGERS { patience } else { self.keepalive / 4 };
        for id in self
            .lines
            .select(|line| matches!(line.stage, Stage::Answering(since) if since.elapsed() > stay))
        {
            self.remove(id);
        }
        self.listen(self.strangers < STRANGERS);
        for id in self.lines.select(|line| matches!(line.stage, Stage::Open(..))) {
            let Stage::Open(pongs, is_pinging) = &mut self.lines[id].stage else { continue };
            if !traffic.is_stuck(id) {
                *pongs = 0;
            } else if *pongs >= patience.as_secs() {
                let name = &traffic.port.choice.provider;
                traffic.end(
                    id,
                    format!("its process answers, but nothing comes through libfabric's {name}"),
                );
            } else if !std::mem::replace(is_pinging, true) {
                self.send(id, &Packet::Ping);
            }
        }
    }
}
