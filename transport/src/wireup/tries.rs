//! Tries a peer's addresses until one proves to be that peer. The tries overlap, as in RFC 8305.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use rustix::io::Errno;

use super::{
    ConnId, End,
    candidates::{Candidate, Path, Standing},
    connections::Role,
    context::Context,
    failed_tries::FailedTries,
    handshake::{Hello, Introduction, Nonces},
    jitter,
    packet::{Packet, Refusal},
    socket::{NO_ANSWER, Socket},
};
use crate::{EndpointId, Error, random};

pub(super) const GONE: &str =
    "it has closed its endpoint or stopped listening, or its process has ended";
/// The head start of the first try over the second. Each further one has half as much as the last.
const STAGGER: Duration = Duration::from_millis(100);
/// It shrinks no further than to a try's share of this time, so all have started within a second.
const SPREAD: Duration = Duration::from_millis(600);
/// The pause before a listener that was busy is called again. It doubles up to the second.
const RETRY: Duration = Duration::from_millis(5);
const LONGEST_RETRY: Duration = Duration::from_millis(320);
/// How long the other addresses have to accept, once the likeliest has said that nobody listens there.
const AFTER_REFUSAL: Duration = Duration::from_secs(2);
/// A new IPv6 address cannot be called from until it has been checked for duplicates, which takes up to two seconds.
/// So a try that finds no source address is repeated for this long.
const SETTLING: Duration = Duration::from_secs(3);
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
    /// The candidates that have found no source address, and are tried again after the others.
    deferred: Vec<Candidate>,
    running: Vec<Try>,
    next_start: Instant,
    stagger: Duration,
    least_stagger: Duration,
    retry: Duration,
    /// When a listener first said that it was busy.
    busy_since: Option<Instant>,
    /// Whether an address has failed that was expected to work.
    has_failed: bool,
    /// Whether the first of those was refused by its machine.
    was_refused: bool,
    /// Whether the network has kept a try from arriving, and whether one has arrived somewhere in vain.
    was_blocked: bool,
    was_answered: bool,
    pub(super) failed: FailedTries,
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
            stagger: STAGGER,
            least_stagger: STAGGER.min(SPREAD / candidates.len().max(1) as u32),
            untried: candidates.into(),
            deferred: Vec::new(),
            running: Vec::new(),
            next_start: now,
            retry: RETRY,
            busy_since: None,
            has_failed: false,
            was_refused: false,
            was_blocked: false,
            was_answered: false,
            failed: FailedTries::new(useless),
            rejection: None,
        }
    }

    pub(super) fn is_exhausted(&self) -> bool {
        self.untried.is_empty() && self.running.is_empty()
    }

    /// A firewall or a gateway may let calls through in only one direction. So a rank that the network keeps this
    /// one from calling has `keepalive` to call in its turn, whether the tries were dropped or rejected.
    fn awaits_peer_until(&self, cx: &Context) -> Option<Instant> {
        let is_rank = self.to.is_some_and(|to| to.job == cx.admission.id.job);
        (is_rank && self.was_blocked && !self.was_answered).then(|| self.started + cx.keepalive)
    }

    /// A Unix socket is tried alone, since shared memory is worth waiting for.
    fn may_start(&self) -> bool {
        !self.untried.is_empty()
            && !self.running.iter().any(|it| matches!(it.candidate, Candidate::Unix(_)))
    }

    fn deadline(&self, one: &Try, keepalive: Duration) -> Option<Instant> {
        match one.candidate {
            Candidate::Unix(_) => None,
            Candidate::Tcp(_) if self.to.is_none() => Some(self.started + keepalive),
            Candidate::Tcp(_) if !one.is_established && self.was_refused => {
                Some(one.since + keepalive.min(AFTER_REFUSAL))
            }
            Candidate::Tcp(_) if !one.is_established => Some(one.since + keepalive),
            Candidate::Tcp(Path { standing, .. }) => {
                let is_doubtful = match standing {
                    Standing::Proven => false,
                    Standing::Plausible | Standing::Alternative => self.has_failed,
                    Standing::Own => true,
                };
                let is_doubtful = is_doubtful && one.nonces.is_none();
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
                NO_ANSWER
            };
            self.fail(cx, conn, why);
        }
        while self.may_start() && self.next_start <= now {
            self.start_next(cx, now);
        }
        if self.untried.is_empty() && !self.deferred.is_empty() {
            self.untried.extend(self.deferred.drain(..));
            self.next_start = now + STAGGER;
        }
        if self.is_exhausted() {
            return self.awaits_peer_until(cx).filter(|&until| until > now);
        }
        let deadlines = self.running.iter().filter_map(|one| self.deadline(one, cx.keepalive));
        deadlines.chain(self.may_start().then_some(self.next_start)).min()
    }

    fn start_next(&mut self, cx: &mut Context, now: Instant) {
        let Some(candidate) = self.untried.pop_front() else { return };
        // Another source address is of no use if the first has got through.
        let has_arrived = |one: &Try| {
            one.candidate.has_address_of(candidate)
                && cx.conns.socket(one.conn).is_some_and(Socket::is_established)
        };
        if candidate.standing() == Standing::Alternative && self.running.iter().any(has_arrived) {
            return;
        }
        let socket = match candidate {
            Candidate::Unix(name) => Socket::connect_unix(&name),
            Candidate::Tcp(Path { from, to, .. }) => Socket::connect_tcp(from, to, cx.keepalive),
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
                self.stagger = self.least_stagger.max(self.stagger / 2);
            }
            Err(Errno::AGAIN) if candidate.path().is_none() => self.call_again(candidate),
            Err(Errno::ADDRNOTAVAIL)
                if !self.was_answered && now < self.started + SETTLING.min(cx.keepalive) =>
            {
                self.deferred.push(candidate);
            }
            Err(Errno::CONNREFUSED) => self.note_refusal(candidate),
            // Routes and rules that are `unreachable`, `prohibit` or `blackhole`, and netfilter.
            Err(
                cause @ (Errno::NETUNREACH
                | Errno::HOSTUNREACH
                | Errno::ACCESS
                | Errno::INVAL
                | Errno::PERM),
            ) if candidate.path().is_some() => {
                self.was_blocked = true;
                self.note_failure(candidate, &std::io::Error::from(cause).to_string());
            }
            Err(cause) => {
                self.note_failure(candidate, &Error::system("connect", cause).to_string())
            }
        }
    }

    /// A busy listener at a TCP address may be a wrong host, and must not keep the other addresses waiting.
    fn call_again(&mut self, candidate: Candidate) {
        match candidate {
            Candidate::Unix(_) => self.untried.push_front(candidate),
            Candidate::Tcp(_) => {
                // It has been reached, so another source address is of no use.
                self.untried.retain(|&other| !other.has_address_of(candidate));
                self.untried.push_back(candidate);
            }
        }
        self.next_start = Instant::now() + jitter(self.retry);
        self.retry = LONGEST_RETRY.min(2 * self.retry);
    }

    /// Notes that something at an address has answered, and is not the peer or has no use for the call.
    fn note_answer(&mut self, candidate: Candidate) {
        self.was_answered |= candidate.standing() != Standing::Own;
        self.untried.retain(|&other| !other.has_address_of(candidate));
    }

    fn note_refusal(&mut self, candidate: Candidate) {
        self.was_refused |= !self.has_failed && candidate.standing() != Standing::Own;
        self.note_answer(candidate);
        let why = match candidate.standing() {
            _ if self.to.is_none() => "the connection was refused, so nothing listens there".into(),
            Standing::Proven => GONE.to_owned(),
            Standing::Plausible | Standing::Alternative => {
                format!(
                    "the connection was refused: {GONE}, unless a firewall or another machine answers there"
                )
            }
            Standing::Own => "this machine has the same address, and the peer is not here".into(),
        };
        self.note_failure(candidate, &why);
    }

    pub(super) fn note_failure(&mut self, candidate: Candidate, why: &str) {
        self.failed.add(candidate, why);
        self.has_failed |= matches!(candidate.standing(), Standing::Proven | Standing::Plausible);
        self.next_start = Instant::now();
    }

    fn take(&mut self, cx: &mut Context, conn: ConnId) -> Option<Try> {
        cx.conns.hang_up(conn);
        let place = self.running.iter().position(|one| one.conn == conn)?;
        Some(self.running.remove(place))
    }

    fn fail(&mut self, cx: &mut Context, conn: ConnId, why: &str) {
        if let Some(one) = self.take(cx, conn) {
            if one.is_established {
                self.note_answer(one.candidate);
            } else {
                self.was_blocked = true;
            }
            self.note_failure(one.candidate, why);
        }
    }

    fn reject(&mut self, cx: &mut Context, conn: ConnId, why: String) {
        self.fail(cx, conn, &why);
        self.rejection = Some(why);
    }

    pub(super) fn ended(&mut self, cx: &mut Context, conn: ConnId, end: End) {
        let Some(one) = self.running.iter_mut().find(|one| one.conn == conn) else { return };
        let candidate = one.candidate;
        let is_peer = self.to.is_some() && candidate.standing() == Standing::Proven;
        let was_established = one.is_established;
        one.is_established |= !matches!(end, End::Silent(_));
        match end {
            End::Reset if !was_established => {
                self.take(cx, conn);
                self.note_refusal(candidate);
            }
            End::HungUp | End::Reset if is_peer => self.fail(cx, conn, GONE),
            End::HungUp | End::Reset if self.to.is_some() => self.fail(
                cx,
                conn,
                &format!("it hung up: {GONE}, unless another program answers there"),
            ),
            End::HungUp | End::Reset => self.fail(cx, conn, "it hung up"),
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
                        &cx.access.credential,
                    );
                    cx.conns.send_packet(conn, &Packet::Hello(hello), Vec::new());
                }
                Err(cause) => self.fail(cx, conn, &cause.to_string()),
            },
            (Packet::Welcome(welcome), Some(nonces)) => {
                match welcome.verify(&cx.admission.secret, nonces) {
                    Some(introduction) if self.to.is_none_or(|to| to == introduction.id) => {
                        let candidate = self.running.remove(place).candidate;
                        self.was_answered = true;
                        self.suspend(cx);
                        return Some(Reached { conn, candidate, introduction });
                    }
                    Some(_) => self.fail(cx, conn, &Refusal::WrongEndpoint.to_string()),
                    None => self.reject(cx, conn, Refusal::WrongSecret.to_string()),
                }
            }
            (Packet::Refusal(Refusal::Busy), _) => {
                let candidate = self.take(cx, conn)?.candidate;
                // The time runs from the first refusal, which may be due to a spell in which this process was stopped.
                let since = *self.busy_since.get_or_insert_with(Instant::now);
                let limit = if self.to.is_some() { SILENT_KEEPALIVES } else { 1 } * cx.keepalive;
                if candidate.standing() == Standing::Proven || since.elapsed() < limit {
                    self.call_again(candidate);
                } else {
                    self.note_answer(candidate);
                    self.note_failure(candidate, &Refusal::Busy.to_string());
                }
            }
            (Packet::Refusal(refusal @ (Refusal::WrongSecret | Refusal::NotAdmitted(_))), _) => {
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
        self.deferred.clear();
    }
}
