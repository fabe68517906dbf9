//! Accepts connections, and has each prove the secret. What strangers can cost is bounded.

use std::{
    collections::VecDeque,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::{Duration, Instant},
};

use hashbrown::HashMap;
use rustix::io::{Errno, fcntl_dupfd_cloexec};

use super::{
    ConnId, Route, Stream,
    connections::Role,
    context::Context,
    handshake::{Hello, Introduction, Nonce, Welcome},
    listeners::Listener,
    packet::{Packet, Refusal},
    socket::Socket,
};
use crate::{EndpointId, log, random, with_descriptor};

/// The most strangers at once. One more displaces the oldest.
const MAX_STRANGERS: usize = 128;
/// How long a stranger has to prove the secret.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long a stranger is safe from being displaced, so that many honest ones all get their turn. It is also the
/// pause after a shortage.
const GRACE: Duration = Duration::from_millis(100);
/// The most connections that one wake-up takes from one listener.
const BATCH: usize = 16;

pub(super) struct Accepting {
    listeners: Vec<Listener>,
    route: Route,
    /// The challenge of each connection that has yet to prove the secret.
    challenges: HashMap<ConnId, Nonce>,
    /// Those that the limits apply to, oldest first. This user's own processes are spared them.
    strangers: VecDeque<(Instant, ConnId)>,
    /// Closed to make room, so that a caller can be told when descriptors have run out.
    spare: Option<OwnedFd>,
    /// Until when the listeners are left alone, since not even a refusal could be sent.
    paused_until: Option<Instant>,
}

fn spare_of(listeners: &[Listener]) -> Option<OwnedFd> {
    let first = listeners.iter().find(|listener| !listener.is_service).or(listeners.first())?;
    with_descriptor(|| fcntl_dupfd_cloexec(&first.stream, 0)).ok()
}

fn refuse(mut socket: Socket, refusal: Refusal) {
    socket.queue(&Packet::Refusal(refusal), Vec::new());
    socket.flush();
}

impl Accepting {
    pub(super) fn new(listeners: Vec<Listener>, route: Route) -> Self {
        Self {
            spare: spare_of(&listeners),
            listeners,
            route,
            challenges: HashMap::new(),
            strangers: VecDeque::new(),
            paused_until: None,
        }
    }

    /// Until when no stranger can be taken.
    fn crowded_until(&self) -> Option<Instant> {
        let (oldest, _) =
            self.strangers.front().filter(|_| self.strangers.len() >= MAX_STRANGERS)?;
        Some(*oldest + GRACE)
    }

    /// Names the listeners that are to be watched, and returns when to look again in any case.
    pub(super) fn wait_on<'a>(
        &'a self,
        now: Instant,
        watch: &mut dyn FnMut(BorrowedFd<'a>),
    ) -> Option<Instant> {
        let shut_until = self.crowded_until().max(self.paused_until).filter(|&until| until > now);
        if shut_until.is_none() {
            self.listeners.iter().for_each(|listener| watch(listener.stream.as_fd()));
        }
        shut_until.or(self.strangers.front().map(|(since, _)| *since + PATIENCE))
    }

    pub(super) fn expire(&mut self, cx: &mut Context, now: Instant) {
        while let Some(&(_, oldest)) =
            self.strangers.front().filter(|(since, _)| *since + PATIENCE <= now)
        {
            self.turn_away(cx, oldest, Refusal::Busy);
        }
    }

    pub(super) fn accept(&mut self, cx: &mut Context) {
        for place in 0..self.listeners.len() {
            for _ in 0..BATCH {
                if self.crowded_until().is_some_and(|until| until > Instant::now()) {
                    return;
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
                        self.paused_until = Some(Instant::now() + GRACE);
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
            Err(_) => self.paused_until = Some(Instant::now() + GRACE),
        }
        self.spare = spare_of(&self.listeners);
    }

    fn challenge(&mut self, cx: &mut Context, stream: Stream, is_unix: bool) {
        let socket = if is_unix {
            Ok(Socket::over_unix(stream))
        } else {
            Socket::over_tcp(stream, cx.keepalive)
        };
        let Ok(socket) = socket else { return };
        let is_limited = !socket.is_same_user;
        let nonce = match random() {
            Ok(nonce) => nonce,
            Err(cause) => return refuse(socket, Refusal::Shortage(cause.to_string())),
        };
        let conn = match cx.conns.add(socket, Role::Stranger) {
            Ok(conn) => conn,
            Err((socket, cause)) => {
                return refuse(
                    socket,
                    Refusal::Shortage(cx.note_shortage("watch a socket", cause)),
                );
            }
        };
        self.challenges.insert(conn, nonce);
        cx.conns.send_packet(conn, &Packet::Challenge(nonce), Vec::new());
        if is_limited {
            if let Some(&(_, oldest)) =
                self.strangers.front().filter(|_| self.strangers.len() >= MAX_STRANGERS)
            {
                self.turn_away(cx, oldest, Refusal::Busy);
            }
            self.strangers.push_back((Instant::now(), conn));
        }
    }

    fn turn_away(&mut self, cx: &mut Context, conn: ConnId, refusal: Refusal) {
        cx.conns.send_packet(conn, &Packet::Refusal(refusal), Vec::new());
        self.end(cx, conn);
    }

    fn forget(&mut self, conn: ConnId) -> Option<Nonce> {
        self.strangers.retain(|&(_, other)| other != conn);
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
        let nonces = match hello.verify(&cx.admission, self.forget(conn)?) {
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
            route: hello.to.is_none().then(|| self.route.clone()),
        };
        let welcome = Welcome::new(&cx.admission.secret, nonces, introduction);
        cx.conns.send_packet(conn, &Packet::Welcome(welcome), Vec::new());
        cx.conns.set_role(conn, Role::Caller);
        Some(hello.from)
    }

    /// Frees the port that the program has asked for.
    pub(super) fn close_service(&mut self) {
        self.spare = None;
        self.listeners.retain(|listener| !listener.is_service);
        self.spare = spare_of(&self.listeners);
    }

    pub(super) fn close(&mut self, cx: &mut Context) {
        self.spare = None;
        for Listener { stream, .. } in self.listeners.drain(..) {
            // Callers in the queue would wait for as long as a forked child kept the listener.
            let _ = rustix::net::shutdown(&stream, rustix::net::Shutdown::Both);
            while stream.accept().is_ok() {}
        }
        self.strangers.clear();
        for (conn, _) in self.challenges.drain() {
            cx.conns.hang_up(conn);
        }
    }
}
