//! Tries a peer's addresses until one proves to be that peer. The tries overlap, as in RFC 8305.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use rustix::io::Errno;

use super::{
    ConnId, End,
    candidates::Candidate,
    connections::Role,
    context::Context,
    handshake::{Hello, Introduction, Nonces},
    packet::{Packet, Refusal},
    socket::Socket,
};
use crate::{EndpointId, Error, random};

pub(super) const GONE: &str = "it has closed its endpoint, or its process has ended";
/// The longest head start of one try over the next.
const STAGGER: Duration = Duration::from_millis(100);
/// Every try has started within this time, however many there are.
const SPREAD: Duration = Duration::from_millis(800);
/// The pause before a listener that was busy is called again. It doubles up to the second.
const RETRY: Duration = Duration::from_millis(5);
const LONGEST_RETRY: Duration = Duration::from_millis(320);
/// How long the other addresses have to accept, once the likeliest has said that nobody listens there.
const AFTER_REFUSAL: Duration = Duration::from_secs(2);
/// A socket that accepts and says nothing is a peer that is stopped, or a wrong host. Once another address has
/// failed it is given this many times `keepalive`, unless it is known to be the right machine.
const SILENT_KEEPALIVES: u32 = 6;

struct Try {
    conn: ConnId,
    candidate: Candidate,
    since: Instant,
    /// Once the listener has sent its own.
    nonces: Option<Nonces>,
    is_established: bool,
}

/// A connection with the peer, which has proved the secret.
pub(super) struct Reached {
    pub(super) conn: ConnId,
    pub(super) candidate: Candidate,
    pub(super) introduction: Introduction,
}

pub(super) struct Tries {
    /// The number of their call.
    call: u64,
    /// Absent if whoever listens there will do. Then no try outlasts `keepalive`.
    to: Option<EndpointId>,
    started: Instant,
    untried: VecDeque<Candidate>,
    running: Vec<Try>,
    next_start: Instant,
    stagger: Duration,
    retry: Duration,
    has_failed: bool,
    /// Whether the first to fail was refused by its machine.
    was_refused: bool,
    /// Each address that is of no use, with the reason.
    pub(super) failures: Vec<String>,
    /// Why a listener was not the right one, if that is a difference of secrets, versions or protocols.
    pub(super) rejection: Option<String>,
}

impl Tries {
    pub(super) fn new(
        call: u64,
        to: Option<EndpointId>,
        candidates: Vec<Candidate>,
        useless: Vec<String>,
    ) -> Self {
        let now = Instant::now();
        Self {
            call,
            to,
            started: now,
            stagger: STAGGER.min(SPREAD / candidates.len().max(1) as u32),
            untried: candidates.into(),
            running: Vec::new(),
            next_start: now,
            retry: RETRY,
            has_failed: false,
            was_refused: false,
            failures: useless,
            rejection: None,
        }
    }

    pub(super) fn is_exhausted(&self) -> bool {
        self.untried.is_empty() && self.running.is_empty()
    }

    /// A Unix socket is tried alone, since shared memory is worth waiting for.
    fn may_start(&self) -> bool {
        !self.untried.is_empty()
            && !self.running.iter().any(|it| matches!(it.candidate, Candidate::Unix(_)))
    }

    fn deadline(&self, one: &Try, keepalive: Duration) -> Option<Instant> {
        match one.candidate {
            Candidate::Unix(_) => None,
            Candidate::Tcp { .. } if self.to.is_none() => Some(self.started + keepalive),
            Candidate::Tcp { .. } if !one.is_established && self.was_refused => {
                Some(one.since + keepalive.min(AFTER_REFUSAL))
            }
            Candidate::Tcp { .. } if !one.is_established => Some(one.since + keepalive),
            Candidate::Tcp { is_proven, .. } => {
                let is_doubtful = self.has_failed && !is_proven && one.nonces.is_none();
                is_doubtful.then(|| one.since + SILENT_KEEPALIVES * keepalive)
            }
        }
    }

    /// Ends the tries that are late, starts those that are due, and returns when to do so again.
    pub(super) fn advance(&mut self, cx: &mut Context) -> Option<Instant> {
        let now = Instant::now();
        let is_late = |tries: &Self, one: &Try| {
            tries.deadline(one, cx.keepalive).is_some_and(|end| end <= now)
        };
        for place in 0..self.running.len() {
            if is_late(self, &self.running[place]) {
                let one = &mut self.running[place];
                one.is_established = cx.conns.socket(one.conn).is_some_and(Socket::is_established);
            }
        }
        let late = self.running.iter().filter(|one| is_late(self, one));
        for (conn, is_established) in Vec::from_iter(late.map(|one| (one.conn, one.is_established)))
        {
            let why = if is_established {
                "it accepted, and said nothing until that timed out"
            } else {
                "no answer came, and that timed out"
            };
            self.fail(cx, conn, why);
        }
        while self.may_start() && self.next_start <= now {
            self.start_next(cx, now);
        }
        let deadlines = self.running.iter().filter_map(|one| self.deadline(one, cx.keepalive));
        deadlines.chain(self.may_start().then_some(self.next_start)).min()
    }

    fn start_next(&mut self, cx: &mut Context, now: Instant) {
        let Some(candidate) = self.untried.pop_front() else { return };
        let socket = match candidate {
            Candidate::Unix(name) => Socket::connect_unix(&name),
            Candidate::Tcp { from, to, .. } => Socket::connect_tcp(from, to, cx.keepalive),
        };
        let added = socket.and_then(|socket| {
            cx.conns.add(socket, Role::Calling(self.call)).map_err(|(_, cause)| cause)
        });
        match added {
            Ok(conn) => {
                self.running.push(Try {
                    conn,
                    candidate,
                    since: now,
                    nonces: None,
                    is_established: false,
                });
                self.next_start = now + self.stagger;
            }
            Err(Errno::AGAIN) => self.call_again(candidate),
            Err(Errno::CONNREFUSED) => self.note_refusal(candidate),
            Err(cause) => {
                self.note_failure(candidate, &Error::system("connect", cause).to_string())
            }
        }
    }

    fn call_again(&mut self, candidate: Candidate) {
        self.untried.push_front(candidate);
        self.next_start = Instant::now() + self.retry;
        self.retry = LONGEST_RETRY.min(2 * self.retry);
    }

    fn note_refusal(&mut self, candidate: Candidate) {
        self.was_refused |= !self.has_failed;
        let why = if self.to.is_some() {
            GONE
        } else {
            "the connection was refused, so nothing listens there"
        };
        self.note_failure(candidate, why);
    }

    pub(super) fn note_failure(&mut self, candidate: Candidate, why: &str) {
        self.failures.push(format!("at {candidate}, {why}"));
        self.has_failed = true;
        self.next_start = Instant::now();
    }

    fn take(&mut self, cx: &mut Context, conn: ConnId) -> Option<Try> {
        cx.conns.hang_up(conn);
        let place = self.running.iter().position(|one| one.conn == conn)?;
        Some(self.running.remove(place))
    }

    fn fail(&mut self, cx: &mut Context, conn: ConnId, why: &str) {
        if let Some(one) = self.take(cx, conn) {
            self.note_failure(one.candidate, why);
        }
    }

    fn reject(&mut self, cx: &mut Context, conn: ConnId, why: String) {
        self.fail(cx, conn, &why);
        self.rejection = Some(why);
    }

    pub(super) fn ended(&mut self, cx: &mut Context, conn: ConnId, end: End) {
        match end {
            End::Reset => {
                if let Some(one) = self.take(cx, conn) {
                    self.note_refusal(one.candidate);
                }
            }
            End::HungUp => self.fail(cx, conn, if self.to.is_some() { GONE } else { "it hung up" }),
            End::Silent(why) => self.fail(cx, conn, &why),
            End::Broken(why) => self.reject(cx, conn, why),
        }
    }

    /// Handles a listener's packet. Once one has proved to be the peer, the other tries are put back.
    pub(super) fn receive(
        &mut self,
        cx: &mut Context,
        conn: ConnId,
        packet: Packet,
    ) -> Option<Reached> {
        let place = self.running.iter().position(|one| one.conn == conn)?;
        let one = &mut self.running[place];
        one.is_established = true;
        match (packet, one.nonces) {
            (Packet::Challenge(listener), None) => match random() {
                Ok(caller) => {
                    let hello = Hello::new(
                        &cx.admission,
                        *one.nonces.insert(Nonces { listener, caller }),
                        self.to,
                    );
                    cx.conns.send_packet(conn, &Packet::Hello(hello), Vec::new());
                }
                Err(cause) => self.fail(cx, conn, &cause.to_string()),
            },
            (Packet::Welcome(welcome), Some(nonces)) => {
                match welcome.verify(&cx.admission.secret, nonces) {
                    Some(introduction) if self.to.is_none_or(|to| to == introduction.id) => {
                        let candidate = self.running.remove(place).candidate;
                        self.suspend(cx);
                        return Some(Reached { conn, candidate, introduction });
                    }
                    Some(_) => self.fail(cx, conn, &Refusal::WrongEndpoint.to_string()),
                    None => self.reject(cx, conn, Refusal::WrongSecret.to_string()),
                }
            }
            (Packet::Refusal(Refusal::Busy), _) => {
                let candidate = self.take(cx, conn)?.candidate;
                self.call_again(candidate);
            }
            (Packet::Refusal(refusal @ Refusal::WrongSecret), _) => {
                self.reject(cx, conn, refusal.to_string())
            }
            (Packet::Refusal(refusal), _) => self.fail(cx, conn, &refusal.to_string()),
            _ => self.reject(cx, conn, "a packet came out of turn".to_owned()),
        }
        None
    }

    /// Hangs up the tries that are running, which are the first to start again.
    pub(super) fn suspend(&mut self, cx: &mut Context) {
        while let Some(one) = self.running.pop() {
            cx.conns.hang_up(one.conn);
            self.untried.push_front(one.candidate);
        }
        self.next_start = Instant::now();
    }

    /// Has an address that was reached be tried again.
    pub(super) fn put_back(&mut self, candidate: Candidate) {
        self.untried.push_front(candidate);
    }

    /// Forgets the other addresses, which could lead only to the same peer with the same providers.
    pub(super) fn give_up(&mut self) {
        self.untried.clear();
    }
}
