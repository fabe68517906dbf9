//! Accepts connections, and has each prove the secret. What strangers can cost is bounded.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::{Duration, Instant},
};

use hashbrown::HashMap;
use rustix::{
    event::{EventfdFlags, eventfd},
    io::Errno,
};

use super::{
    ConnId, Stream,
    connections::Role,
    context::Context,
    handshake::{Hello, Introduction, Nonce, Welcome},
    listeners::Listener,
    packet::{Packet, Refusal},
    route::UnixName,
    socket::Socket,
    strangers::Strangers,
};
use crate::{EndpointId, contain, log, random, with_descriptor};

/// How long the listeners are left alone after a shortage.
const PAUSE: Duration = Duration::from_millis(100);
/// The most connections that one wake-up takes from one listener.
const BATCH: usize = 16;

pub(super) struct Accepting {
    listeners: Vec<Listener>,
    unix: Option<UnixName>,
    /// The challenge of each connection that has yet to prove the secret.
    challenges: HashMap<ConnId, Nonce>,
    /// The unproven connections that the limits apply to. This user's own processes are spared the limits.
    strangers: Strangers,
    /// Closed to make room, so that a caller can be told when descriptors have run out.
    spare: Option<OwnedFd>,
    /// Until when the listeners are left alone, since not even a refusal could be sent.
    paused_until: Option<Instant>,
    refuses_outsiders: bool,
}

/// A copy of a listener would not do: a forked child would keep that open after this process had died.
fn spare() -> Option<OwnedFd> {
    with_descriptor(|| eventfd(0, EventfdFlags::CLOEXEC)).ok()
}

fn refuse(mut socket: Socket, refusal: Refusal) {
    socket.queue(&Packet::Refusal(refusal), Vec::new());
    socket.flush();
}

impl Accepting {
    pub(super) fn new(listeners: Vec<Listener>, unix: Option<UnixName>) -> Self {
        Self {
            spare: spare(),
            listeners,
            unix,
            challenges: HashMap::new(),
            strangers: Strangers::default(),
            paused_until: None,
            refuses_outsiders: false,
        }
    }

    /// Until when a listener is left alone, if it is now. A crowd at a TCP port never holds up the node's own ranks.
    fn shut_until(&self, listener: &Listener, now: Instant) -> Option<Instant> {
        let crowded_until = if listener.is_unix { None } else { self.strangers.crowded_until() };
        crowded_until.max(self.paused_until).filter(|&until| until > now)
    }

    /// Names the listeners that are to be watched, and returns when to look again in any case.
    pub(super) fn wait_on<'a>(
        &'a self,
        now: Instant,
        watch: &mut dyn FnMut(BorrowedFd<'a>),
    ) -> Option<Instant> {
        let mut due = self.strangers.first_due().map(|(_, due)| due);
        for listener in &self.listeners {
            match self.shut_until(listener, now) {
                Some(until) => due = Some(due.map_or(until, |due| due.min(until))),
                None => watch(listener.stream.as_fd()),
            }
        }
        due
    }

    pub(super) fn expire(&mut self, cx: &mut Context, now: Instant) {
        while let Some((oldest, _)) = self.strangers.first_due().filter(|&(_, due)| due <= now) {
            self.turn_away(cx, oldest, Refusal::Busy);
        }
    }

    pub(super) fn accept(&mut self, cx: &mut Context) {
        for place in 0..self.listeners.len() {
            for _ in 0..BATCH {
                if self.shut_until(&self.listeners[place], Instant::now()).is_some() {
                    break;
                }
                match self.listeners[place].stream.accept() {
                    Ok(stream) => self.challenge(cx, stream, self.listeners[place].is_unix),
                    Err(Errno::AGAIN) => break,
                    Err(cause @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS)) => {
                        self.explain_shortage(cx, place, cause);
                        break;
                    }
                    Err(Errno::CONNABORTED) => {}
                    Err(_) => {
                        self.paused_until = Some(Instant::now() + PAUSE);
                        break;
                    }
                }
            }
        }
    }

    /// Tells the next caller why it cannot be accepted.
    fn explain_shortage(&mut self, cx: &mut Context, place: usize, cause: Errno) {
        self.spare = None;
        match self.listeners[place].stream.accept() {
            Ok(stream) => {
                let reason = cx.note_shortage("accept a connection", cause);
                refuse(Socket::bare(stream), Refusal::Shortage(reason));
            }
            Err(Errno::AGAIN | Errno::CONNABORTED) => {}
            Err(_) => self.paused_until = Some(Instant::now() + PAUSE),
        }
        self.spare = spare();
    }

    fn challenge(&mut self, cx: &mut Context, stream: Stream, is_unix: bool) {
        let socket = if is_unix {
            Ok(Socket::over_unix(stream))
        } else {
            Socket::over_tcp(stream, cx.keepalive)
        };
        let Ok(socket) = socket else { return };
        let is_limited = !socket.is_same_user;
        let source = socket.far();
        let nonce = match random() {
            Ok(nonce) => nonce,
            Err(cause) => return refuse(socket, Refusal::Shortage(cause.to_string())),
        };
        let conn = match cx.conns.add(socket, Role::Stranger) {
            Ok(conn) => conn,
            Err((socket, cause)) => {
                return refuse(
                    *socket,
                    Refusal::Shortage(cx.note_shortage("watch a socket", cause)),
                );
            }
        };
        self.challenges.insert(conn, nonce);
        cx.conns.send_packet(conn, &Packet::Challenge(nonce), Vec::new());
        if is_limited && let Some(displaced) = self.strangers.add(conn, source) {
            self.turn_away(cx, displaced, Refusal::Busy);
        }
    }

    fn turn_away(&mut self, cx: &mut Context, conn: ConnId, refusal: Refusal) {
        cx.conns.send_packet(conn, &Packet::Refusal(refusal), Vec::new());
        self.end(cx, conn);
    }

    fn forget(&mut self, conn: ConnId) -> Option<Nonce> {
        self.strangers.remove(conn);
        self.challenges.remove(&conn)
    }

    pub(super) fn end(&mut self, cx: &mut Context, conn: ConnId) {
        self.forget(conn);
        cx.conns.hang_up(conn);
    }

    /// Answers a stranger's hello, and returns who it is if it has proved the secret.
    pub(super) fn greet(
        &mut self,
        cx: &mut Context,
        conn: ConnId,
        hello: &Hello,
    ) -> Option<EndpointId> {
        let proved = hello.verify(&cx.admission, self.forget(conn)?);
        let nonces = match proved.and_then(|nonces| self.judge(cx, conn, hello).map(|()| nonces)) {
            Ok(nonces) => nonces,
            Err(refusal) => {
                log!(info, "a caller was refused: {refusal}");
                self.turn_away(cx, conn, refusal);
                return None;
            }
        };
        let is_unix = cx.conns.socket(conn)?.is_unix;
        let suitable = cx.agents.iter().filter(|agent| agent.suits(is_unix));
        let introduction = Introduction {
            id: cx.admission.id,
            providers: suitable.map(|agent| agent.name().to_owned()).collect(),
            unix: self.unix,
        };
        let welcome = Welcome::new(&cx.admission.secret, nonces, introduction);
        cx.conns.send_packet(conn, &Packet::Welcome(welcome), Vec::new());
        cx.conns.set_role(conn, Role::Caller);
        Some(hello.from)
    }

    /// Decides on a caller that has proved the secret, and keeps its credential.
    fn judge(&self, cx: &mut Context, conn: ConnId, hello: &Hello) -> Result<(), Refusal> {
        /// The most characters of a policy's reason that its caller is told.
        const LONGEST_REASON: usize = 1000;
        let is_outsider = hello.from.job != cx.admission.id.job;
        if self.refuses_outsiders && is_outsider {
            return Err(Refusal::Draining);
        }
        let Some((socket, _)) = cx.conns.reader(conn) else { return Ok(()) };
        socket.identity.credential.clone_from(&hello.credential);
        let Some(policy) = cx.access.policy.as_ref().filter(|_| is_outsider) else { return Ok(()) };
        let mut verdict = Err("its policy panicked".to_owned());
        contain(|| verdict = policy(&socket.identity()));
        verdict.map_err(|why| Refusal::NotAdmitted(why.chars().take(LONGEST_REASON).collect()))
    }

    pub(super) fn refuse_outsiders(&mut self) {
        self.refuses_outsiders = true;
    }

    /// Frees the port that the program has asked for.
    pub(super) fn close_service(&mut self) {
        self.listeners.retain(|listener| !listener.is_service);
    }

    pub(super) fn close(&mut self, cx: &mut Context) {
        self.spare = None;
        for Listener { stream, .. } in self.listeners.drain(..) {
            // Callers in the queue would wait for as long as a forked child kept the listener.
            let _ = rustix::net::shutdown(&stream, rustix::net::Shutdown::Both);
            while stream.accept().is_ok() {}
        }
        self.strangers = Strangers::default();
        for (conn, _) in self.challenges.drain() {
            cx.conns.hang_up(conn);
        }
    }
}
