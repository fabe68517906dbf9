//! The control thread's loop. It sleeps until a socket, an agent, a timer or another thread wants it.

use std::{
    os::fd::AsFd,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{
    ConnId, Departure, End, EventFd, Message,
    accepting::Accepting,
    callers::Callers,
    calls::Calls,
    connections::{Notice, Role},
    context::Context,
    control::Command,
    packet::Packet,
    socket::Received,
    wire_up::Reporter,
};
use crate::{ConnectorEvent, EndpointId};

/// The most packets that one wake-up takes from one socket, unless the other end's process has ended.
const BATCH: usize = 64;
/// The pause before packets that met a shortage are sent again.
const RETRY: Duration = Duration::from_millis(20);

pub(super) struct ControlThread {
    pub(super) cx: Context,
    pub(super) accepting: Accepting,
    pub(super) callers: Callers,
    pub(super) calls: Calls,
    pub(super) commands: mpsc::Receiver<Command>,
    pub(super) bell: Arc<EventFd>,
    pub(super) reporter: Reporter,
    pub(super) stage: Stage,
}

pub(super) enum Stage {
    Serving,
    /// The endpoint has closed, and waits to be told that it may go on.
    Awaited(mpsc::Sender<bool>),
    Lingering,
}

/// What has ended a sleep. The memory is kept for the next.
#[derive(Default)]
struct Woken {
    has_commands: bool,
    has_packets: bool,
    has_callers: bool,
    /// For each agent, whether one of its descriptors is readable.
    agents: Vec<bool>,
    /// Where each agent's descriptors end among those that were watched.
    ends: Vec<usize>,
    /// Always empty between sleeps.
    files: Vec<PollFd<'static>>,
}

/// An empty vector in the same allocation.
fn recycle<'b>(mut files: Vec<PollFd<'_>>) -> Vec<PollFd<'b>> {
    files.clear();
    files.into_iter().map(|_| unreachable!()).collect()
}

impl ControlThread {
    pub(super) fn run(mut self) {
        // The providers that were opened before the thread started must be known to its first caller.
        let mut woken = Woken { has_commands: true, ..Woken::default() };
        loop {
            self.serve(&woken);
            if self.has_left() {
                return;
            }
            self.sleep(&mut woken);
        }
    }

    fn sleep(&self, woken: &mut Woken) {
        let now = Instant::now();
        let watching = |file| PollFd::from_borrowed_fd(file, PollFlags::IN);
        let mut files = recycle(std::mem::take(&mut woken.files));
        files.extend([self.bell.as_fd(), self.cx.conns.as_fd()].map(watching));
        let due =
            [self.accepting.wait_on(now, &mut |file| files.push(watching(file))), self.calls.due()];
        let mut timeout =
            due.into_iter().flatten().min().map(|due| due.saturating_duration_since(now));
        let mut shorten = |to: Option<Duration>| timeout = timeout.into_iter().chain(to).min();
        shorten(self.cx.conns.has_stalled().then_some(RETRY));
        woken.ends.clear();
        woken.ends.push(files.len());
        for agent in &self.cx.agents {
            shorten(agent.wait_on(&mut |file| files.push(watching(file))));
            woken.ends.push(files.len());
        }
        let _ =
            poll(&mut files, timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref());
        let is_ready = |start, end| {
            files[start..end].iter().any(|file: &PollFd<'_>| !file.revents().is_empty())
        };
        woken.has_commands = is_ready(0, 1);
        woken.has_packets = is_ready(1, 2);
        woken.has_callers = is_ready(2, woken.ends[0]);
        woken.agents.clear();
        woken.agents.extend(woken.ends.array_windows().map(|&[start, end]| is_ready(start, end)));
        woken.files = recycle(files);
    }

    fn serve(&mut self, woken: &Woken) {
        let mut commands = Vec::new();
        if woken.has_commands {
            self.bell.clear();
            commands.extend(self.commands.try_iter());
        }
        if woken.has_packets {
            for (conn, has_ended) in self.cx.conns.ready() {
                self.flush(conn);
                self.read(conn, has_ended);
            }
        }
        for conn in self.cx.conns.stalled() {
            self.flush(conn);
        }
        // An order to end a link must come before the request to connect that followed it.
        self.run_agents(&woken.agents);
        let has_commands = !commands.is_empty();
        commands.into_iter().for_each(|command| self.obey(command));
        if woken.has_callers {
            self.accepting.accept(&mut self.cx);
        }
        let now = Instant::now();
        self.accepting.expire(&mut self.cx, now);
        self.calls.expire(&mut self.cx, now);
        self.cx.keepalives.settle(now);
        let mut has_news = self.pass_notices() || has_commands;
        while has_news {
            // They may have opened links, or been told to leave.
            self.run_agents(&[]);
            has_news = self.pass_notices();
        }
        for (peer, reasons) in self.calls.unreachable.drain(..) {
            self.reporter.report(ConnectorEvent::Unreachable(peer, reasons));
        }
    }

    fn run_agents(&mut self, are_ready: &[bool]) {
        let Context { agents, conns, .. } = &mut self.cx;
        for (place, agent) in agents.iter_mut().enumerate() {
            agent.work(conns, are_ready.get(place) == Some(&true));
        }
    }

    /// Returns whether there were any.
    fn pass_notices(&mut self) -> bool {
        let any = !self.cx.conns.notices.is_empty();
        while let Some(notice) = self.cx.conns.notices.pop_front() {
            match notice {
                Notice::Released(peer) => {
                    self.cx.board_reads.retain(|(other, _)| *other != peer);
                    self.review(peer);
                }
                Notice::Settled(conn, outcome) => self.calls.settled(&mut self.cx, conn, outcome),
            }
        }
        any
    }

    /// Decides between a peer's offers and this endpoint's call to it.
    fn review(&mut self, peer: EndpointId) {
        if !self.calls.prevails(&self.cx, peer) {
            self.callers.answer(&mut self.cx, peer);
        }
        self.calls.review(&mut self.cx, peer);
    }

    fn obey(&mut self, command: Command) {
        let is_serving = matches!(self.stage, Stage::Serving);
        let cx = &mut self.cx;
        match command {
            Command::Attach(agent) if is_serving => cx.agents.push(agent),
            Command::Connect(peer, route) if is_serving => self.calls.connect(cx, peer, route),
            Command::LookUp(addresses, reply) if is_serving => {
                self.calls.look_up(cx, &addresses, reply)
            }
            Command::Attach(_) | Command::Connect(..) | Command::LookUp(..) => {}
            Command::Opened(name, network) => {
                let outcome = network.and_then(|network| {
                    self.reporter.report(ConnectorEvent::Opened(network));
                    cx.agent_named(&name)
                        .map(drop)
                        .ok_or_else(|| "another provider was opened in its place".to_owned())
                });
                self.calls.loaded(cx, &name, &outcome);
            }
            Command::CloseService(_is_free) => self.accepting.close_service(),
            Command::RefuseOutsiders(_is_in_force) => self.accepting.refuse_outsiders(),
            Command::ReadBoard(peer, key) => {
                let is_open = |&conn: &ConnId| cx.conns.peer_of(conn).is_some();
                if let Some(conn) = cx.conns.claimant(peer).filter(is_open) {
                    cx.board_reads.insert((peer, key));
                    cx.conns.send_packet(conn, &Packet::ReadBoard { key }, Vec::new());
                }
            }
            Command::Exit(exit) => cx.agents.iter_mut().for_each(|agent| agent.exit(exit.clone())),
            Command::Leave(reply) => {
                self.stage = Stage::Awaited(reply);
                self.accepting.close(cx);
                self.callers.close(cx);
                self.calls.close(cx);
                cx.agents.iter_mut().for_each(|agent| agent.leave(&mut cx.conns));
            }
        }
    }

    /// Lets the endpoint go on once it need wait no longer, and returns whether the thread can end.
    fn has_left(&mut self) -> bool {
        if matches!(self.stage, Stage::Serving) {
            return false;
        }
        let slowest =
            self.cx.agents.iter().map(|agent| agent.departure()).min().unwrap_or(Departure::Gone);
        if slowest > Departure::Awaited
            && let Stage::Awaited(reply) = std::mem::replace(&mut self.stage, Stage::Lingering)
        {
            let _ = reply.send(slowest == Departure::Gone);
        }
        slowest == Departure::Gone
    }

    fn flush(&mut self, conn: ConnId) {
        if self.cx.conns.flush(conn)
            && let Some((_, Role::Open(agent, link))) = self.cx.conns.reader(conn)
        {
            self.cx.agents[agent].has_room(&mut self.cx.conns, link);
        }
    }

    /// What a peer sent before it ended still counts, so the socket is read first in any case.
    fn read(&mut self, conn: ConnId, has_ended: bool) {
        for _ in 0..BATCH {
            let Some((socket, role)) = self.cx.conns.reader(conn) else { return };
            match socket.receive() {
                Ok(Some(received)) => self.dispatch(conn, role, received),
                Ok(None) if has_ended => return self.end(conn, role, End::HungUp),
                Ok(None) => return,
                Err(end) => return self.end(conn, role, end),
            }
        }
    }

    fn dispatch(&mut self, conn: ConnId, role: Role, Received { packet, attached }: Received) {
        let cx = &mut self.cx;
        match (role, packet) {
            (Role::Open(agent, link), Ok(Packet::Message(body))) => {
                cx.agents[agent].receive(
                    &mut cx.conns,
                    link,
                    Message { body, files: attached.files },
                );
            }
            (Role::Open(..), Ok(Packet::Evicted)) => cx.conns.note_evicted_by_peer(conn),
            (Role::Open(..), Ok(Packet::ReadBoard { key })) if !cx.conns.is_congested(conn) => {
                let value = cx.board.read(key);
                cx.conns.send_packet(conn, &Packet::BoardValue { key, value }, Vec::new());
            }
            (Role::Open(..), Ok(Packet::BoardValue { key, value })) => {
                if let Some(peer) = cx.conns.peer_of(conn)
                    && cx.board_reads.remove(&(peer, key))
                {
                    self.reporter.report(ConnectorEvent::BoardValue { peer, key, value });
                }
            }
            // To end an open link would promise that its peer has stopped using it.
            (Role::Open(..), _) => {}
            (_, Err(why)) => self.end(conn, role, End::Broken(why)),
            (Role::Stranger, Ok(Packet::Hello(hello))) => {
                if let Some(peer) = self.accepting.greet(cx, conn, &hello) {
                    self.callers.add(conn, peer);
                }
            }
            (Role::Stranger, Ok(_)) => self.accepting.end(cx, conn),
            (Role::Caller, Ok(packet)) => {
                if let Some(peer) = self.callers.receive(cx, conn, packet, attached) {
                    self.review(peer);
                }
            }
            (Role::Calling(call), Ok(packet)) => {
                self.calls.receive(cx, call, conn, packet, attached)
            }
        }
    }

    fn end(&mut self, conn: ConnId, role: Role, end: End) {
        let cx = &mut self.cx;
        match role {
            Role::Stranger => self.accepting.end(cx, conn),
            Role::Caller => self.callers.end(cx, conn),
            Role::Calling(call) => self.calls.ended(cx, call, conn, end),
            Role::Open(agent, link) => {
                cx.conns.stop_reading(conn);
                cx.agents[agent].ended(&mut cx.conns, link, end);
            }
        }
    }
}
