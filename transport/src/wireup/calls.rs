//! This endpoint's calls: each finds its peer, and then agrees on a provider with it.

use std::{
    collections::{BTreeSet, VecDeque},
    net::{IpAddr, SocketAddr},
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use hashbrown::HashMap;

use super::{
    ConnId, ConnectError, Control, End, LookUpError, Opener, Route,
    candidates::{Candidate, Path, Planner, Standing},
    connections::{Notice, Role},
    context::{Context, Failures, describe},
    control::{Command, Found},
    negotiation::{Negotiation, Step},
    pacing::Window,
    packet::Packet,
    socket::Attached,
    spawn,
    tries::{GONE, Reached, Tries},
};
use crate::{EndpointId, Error};

/// For this long after a provider has failed to open, further calls do not try it again. A try can take a second.
const RELOAD: Duration = Duration::from_secs(10);

enum Goal {
    /// A link with the peer, whose machine has this `network_id`.
    Link(EndpointId, u64),
    /// To learn who listens.
    LookUp(mpsc::Sender<Found>),
}

struct Call {
    goal: Goal,
    tries: Tries,
    negotiation: Option<Negotiation>,
    failures: Failures,
    /// Its entry among the timers.
    due: Option<Instant>,
}

/// A provider that is being opened.
struct Loading {
    near: Option<IpAddr>,
    /// The calls that wait for it.
    calls: Vec<u64>,
}

pub(super) struct Calls {
    calls: HashMap<u64, Call>,
    next: u64,
    by_peer: HashMap<EndpointId, u64>,
    timers: BTreeSet<(Instant, u64)>,
    window: Window,
    /// The peers whose calls wait for room in the window, oldest first.
    waiting: VecDeque<(EndpointId, Route)>,
    planner: Planner,
    /// By the provider's name.
    loading: HashMap<String, Loading>,
    /// When a provider last failed to open at an address, and why.
    failed_loads: HashMap<(String, Option<IpAddr>), (Instant, String)>,
    opener: Arc<dyn Opener>,
    control: Control,
    /// The peers whose calls have failed, each with the reasons, until the thread reports them.
    pub(super) unreachable: Vec<(EndpointId, String)>,
}

impl Calls {
    pub(super) fn new(planner: Planner, opener: Arc<dyn Opener>, control: Control) -> Self {
        Self {
            calls: HashMap::new(),
            next: 0,
            by_peer: HashMap::new(),
            timers: BTreeSet::new(),
            window: Window::default(),
            waiting: VecDeque::new(),
            planner,
            loading: HashMap::new(),
            failed_loads: HashMap::new(),
            opener,
            control,
            unreachable: Vec::new(),
        }
    }

    pub(super) fn connect(&mut self, cx: &mut Context, peer: EndpointId, route: Route) {
        if cx.conns.is_served(peer) {
            return;
        }
        if route.network == self.planner.network() {
            return self.call(cx, peer, &route);
        }
        self.waiting.push_back((peer, route));
        self.start_waiting(cx, Instant::now());
    }

    fn start_waiting(&mut self, cx: &mut Context, now: Instant) {
        while self.window.shut_until(now).is_none()
            && let Some((peer, route)) = self.waiting.pop_front()
        {
            let number = self.next;
            self.call(cx, peer, &route);
            if self.calls.contains_key(&number) {
                self.window.enter(number, now);
            }
        }
    }

    fn call(&mut self, cx: &mut Context, peer: EndpointId, route: &Route) {
        if !self.by_peer.contains_key(&peer) && !cx.conns.is_served(peer) {
            let (candidates, useless) = self.planner.plan(route);
            self.by_peer.insert(peer, self.next);
            self.start(
                cx,
                Goal::Link(peer, route.network),
                Tries::new(self.next, Some(peer), candidates, useless),
            );
        }
    }

    pub(super) fn look_up(
        &mut self,
        cx: &mut Context,
        addresses: &[SocketAddr],
        reply: mpsc::Sender<Found>,
    ) {
        let candidates = addresses
            .iter()
            .map(|&to| Candidate::Tcp(Path { from: None, to, standing: Standing::Plausible }))
            .collect();
        self.start(cx, Goal::LookUp(reply), Tries::new(self.next, None, candidates, Vec::new()));
    }

    fn start(&mut self, cx: &mut Context, goal: Goal, tries: Tries) {
        let number = self.next;
        self.next += 1;
        self.calls.insert(
            number,
            Call { goal, tries, negotiation: None, failures: Failures::new(), due: None },
        );
        self.advance(cx, number);
    }

    /// Whether the call to a peer has got so far that it wins over one of the peer's.
    pub(super) fn prevails(&self, cx: &Context, peer: EndpointId) -> bool {
        let call = self.by_peer.get(&peer).map(|number| &self.calls[number]);
        cx.admission.id < peer && call.is_some_and(|call| call.negotiation.is_some())
    }

    /// Lets the call to a peer go on, wait or end, as the peer's own call has fared.
    pub(super) fn review(&mut self, cx: &mut Context, peer: EndpointId) {
        if cx.conns.is_served(peer) {
            self.waiting.retain(|(other, _)| *other != peer);
        }
        if let Some(&number) = self.by_peer.get(&peer) {
            self.advance(cx, number);
        }
    }

    pub(super) fn due(&self) -> Option<Instant> {
        let now = Instant::now();
        let start = self.waiting.front().map(|_| self.window.shut_until(now).unwrap_or(now));
        self.timers.first().map(|&(due, _)| due).into_iter().chain(start).min()
    }

    pub(super) fn expire(&mut self, cx: &mut Context, now: Instant) {
        let due = self.timers.iter().take_while(|&&(due, _)| due <= now);
        for number in Vec::from_iter(due.map(|&(_, number)| number)) {
            self.advance(cx, number);
        }
        self.start_waiting(cx, now);
    }

    /// Takes a call as far as it can go now.
    fn advance(&mut self, cx: &mut Context, number: u64) {
        let Some(call) = self.calls.get_mut(&number) else { return };
        if let Some(due) = call.due.take() {
            self.timers.remove(&(due, number));
        }
        if let Goal::Link(peer, _) = call.goal {
            if cx.conns.is_served(peer) {
                return drop(self.remove(cx, number));
            }
            if cx.conns.claimant(peer).is_some() {
                return call.suspend(cx);
            }
        }
        while let Some(negotiation) = &mut call.negotiation {
            match negotiation.advance(cx, &mut call.failures) {
                Step::Wait => return,
                Step::Rest(until) => {
                    call.due = Some(until);
                    self.timers.insert((until, number));
                    return;
                }
                Step::Load(name) => {
                    let near = negotiation.meeting.near;
                    let failed = self
                        .failed_loads
                        .get(&(name.clone(), near))
                        .filter(|(when, _)| when.elapsed() < RELOAD);
                    let obstacle = failed.map(|(_, why)| why.clone());
                    let started = match obstacle.or_else(|| self.opener.obstacle(&name)) {
                        None if self.loading.contains_key(&name) => Ok(()),
                        None => load(&self.opener, &self.control, name.clone(), near),
                        Some(why) => Err(why),
                    };
                    match started {
                        Ok(()) => {
                            let new = Loading { near, calls: Vec::new() };
                            self.loading.entry(name).or_insert(new).calls.push(number);
                        }
                        Err(why) => negotiation.loaded(&name, Err(why), &mut call.failures),
                    }
                }
                Step::Opened => {
                    call.negotiation = None;
                    return drop(self.remove(cx, number));
                }
                Step::Exhausted => call.end_negotiation(cx, None),
            }
        }
        call.due = call.tries.advance(cx);
        self.timers.extend(call.due.map(|due| (due, number)));
        if call.due.is_none() && call.tries.is_exhausted() {
            self.fail(cx, number);
        }
    }

    fn remove(&mut self, cx: &mut Context, number: u64) -> Option<Call> {
        let mut call = self.calls.remove(&number)?;
        call.suspend(cx);
        self.window.leave(number);
        if let Some(due) = call.due {
            self.timers.remove(&(due, number));
        }
        if let Goal::Link(peer, _) = call.goal {
            self.by_peer.remove(&peer);
        }
        Some(call)
    }

    fn fail(&mut self, cx: &mut Context, number: u64) {
        let Some(Call { goal, tries, .. }) = self.remove(cx, number) else { return };
        self.planner.note_failure();
        let reasons = cx.explain(tries.failed.describe());
        match goal {
            Goal::Link(peer, _) => self.unreachable.push((peer, reasons)),
            Goal::LookUp(reply) => {
                let _ = reply.send(Err(tries
                    .rejection
                    .map_or(LookUpError::Unreachable(reasons), LookUpError::Rejected)));
            }
        }
    }

    pub(super) fn receive(
        &mut self,
        cx: &mut Context,
        number: u64,
        conn: ConnId,
        packet: Packet,
        attached: Attached,
    ) {
        let Some(call) = self.calls.get_mut(&number) else { return cx.conns.hang_up(conn) };
        if let Some(negotiation) = &mut call.negotiation {
            if !negotiation.receive(cx, packet, attached, &mut call.failures) {
                call.end_negotiation(cx, Some("a packet came out of turn"));
            }
        } else if let Some(reached) = call.tries.receive(cx, conn, packet) {
            self.reached(cx, number, reached);
        }
        self.advance(cx, number);
    }

    fn reached(&mut self, cx: &mut Context, number: u64, reached: Reached) {
        let Some(call) = self.calls.get_mut(&number) else { return };
        let path = reached.candidate.path();
        match &call.goal {
            Goal::Link(_, network) => {
                if let Some(path) = path {
                    self.planner.note_success(*network, path);
                }
                call.negotiation = Some(Negotiation::new(cx, reached, &call.failures));
            }
            Goal::LookUp(reply) => {
                let route =
                    self.planner.through(reached.introduction.unix, path.map(|path| path.to));
                let _ = reply.send(Ok((reached.introduction.id, route)));
                cx.conns.hang_up(reached.conn);
                self.remove(cx, number);
            }
        }
    }

    pub(super) fn ended(&mut self, cx: &mut Context, number: u64, conn: ConnId, end: End) {
        let Some(call) = self.calls.get_mut(&number) else { return cx.conns.hang_up(conn) };
        match end {
            _ if call.negotiation.is_none() => call.tries.ended(cx, conn, end),
            End::HungUp | End::Reset => call.end_negotiation(cx, Some(GONE)),
            End::Silent(why) | End::Broken(why) => call.end_negotiation(cx, Some(&why)),
        }
        self.advance(cx, number);
    }

    pub(super) fn settled(
        &mut self,
        cx: &mut Context,
        conn: ConnId,
        outcome: Result<(), ConnectError>,
    ) {
        if let Some((_, Role::Calling(number))) = cx.conns.reader(conn)
            && let Some(Call { negotiation: Some(negotiation), failures, .. }) =
                self.calls.get_mut(&number)
        {
            negotiation.settled(cx, outcome, failures);
            self.advance(cx, number);
        }
    }

    /// Hears what has come of opening the provider with this name.
    pub(super) fn loaded(&mut self, cx: &mut Context, name: &str, outcome: &Result<(), String>) {
        let Some(Loading { near, calls }) = self.loading.remove(name) else { return };
        if let Err(why) = outcome {
            self.failed_loads.retain(|_, (when, _)| when.elapsed() < RELOAD);
            self.failed_loads.insert((name.to_owned(), near), (Instant::now(), why.clone()));
        }
        for number in calls {
            if let Some(Call { negotiation: Some(negotiation), failures, .. }) =
                self.calls.get_mut(&number)
            {
                negotiation.loaded(name, outcome.clone(), failures);
                self.advance(cx, number);
            }
        }
    }

    pub(super) fn close(&mut self, cx: &mut Context) {
        self.waiting.clear();
        for number in Vec::from_iter(self.calls.keys().copied()) {
            self.remove(cx, number);
        }
    }
}

/// Opens a provider in a thread of its own, since loading a library and opening a device can take long.
fn load(
    opener: &Arc<dyn Opener>,
    control: &Control,
    name: String,
    near: Option<IpAddr>,
) -> Result<(), String> {
    let opener = opener.clone();
    let control = control.clone();
    let body = move || {
        let opened = opener.open(&control, &name, near).map_err(|error| error.to_string());
        control.order(Command::Opened(name, opened));
    };
    spawn("opening", body)
        .map(drop)
        .map_err(|cause| Error::system("start a thread", cause).to_string())
}

impl Call {
    /// Hangs up, and keeps what has yet to be tried.
    fn suspend(&mut self, cx: &mut Context) {
        self.tries.suspend(cx);
        if let Some(negotiation) = self.negotiation.take() {
            self.tries.put_back(negotiation.candidate);
            negotiation.hang_up(cx);
        }
    }

    /// Ends a negotiation that has been cut short for a reason, or else has no provider left.
    fn end_negotiation(&mut self, cx: &mut Context, reason: Option<&str>) {
        let Some(negotiation) = self.negotiation.take() else { return };
        let candidate = negotiation.candidate;
        // An offer of the peer's may have been held for this one.
        cx.conns.notices.push_back(Notice::Released(negotiation.meeting.peer));
        negotiation.hang_up(cx);
        let why = match reason {
            Some(reason) if self.failures.is_empty() => reason.to_owned(),
            Some(reason) => format!("{reason} (after {})", describe(&self.failures)),
            None if self.failures.is_empty() => {
                "it has no provider for such a connection".to_owned()
            }
            None => format!("no provider connects ({})", describe(&self.failures)),
        };
        self.tries.note_failure(candidate, &why);
        if reason.is_none() && candidate.path().is_some() {
            self.tries.give_up();
        }
    }
}
