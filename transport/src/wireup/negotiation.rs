//! The caller's side of choosing a provider: it offers each that the listener has, until one connects.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{
    ConnId, ConnectError, Meeting, Message, Readiness,
    candidates::Candidate,
    context::{Context, Draft, Failures},
    jitter,
    packet::{Packet, printable},
    socket::Attached,
    tries::Reached,
};

/// The pause before a provider is offered again after an error that may pass. It doubles up to the second.
const RETRY: Duration = Duration::from_millis(10);
const LONGEST_RETRY: Duration = Duration::from_millis(320);
/// For how long that goes on if the provider has never worked, and another is waiting. Otherwise it is `keepalive`.
const SHORT_PATIENCE: Duration = Duration::from_millis(2500);

enum Stage {
    /// The next provider is to be offered.
    Choosing,
    /// It is being opened here.
    Loading,
    /// It is offered again at this time.
    Resting(Instant),
    Offered(Draft),
    Probing(Draft),
    Ready(Draft),
}

/// What a negotiation needs of its call.
pub(super) enum Step {
    Wait,
    /// It must be advanced again at this time.
    Rest(Instant),
    /// This endpoint lacks the provider with this name, and [`loaded`](Negotiation::loaded) must tell what came of
    /// opening it.
    Load(String),
    /// The link is open.
    Opened,
    /// No provider is left.
    Exhausted,
}

pub(super) struct Negotiation {
    pub(super) meeting: Meeting,
    pub(super) candidate: Candidate,
    /// The listener's providers that have not failed. The first is being tried.
    providers: VecDeque<String>,
    stage: Stage,
    /// When the first of them was first offered, and the pause before its next offer.
    since: Instant,
    retry: Duration,
}

impl Negotiation {
    pub(super) fn new(cx: &Context, reached: Reached, failures: &Failures) -> Self {
        let Reached { conn, candidate, introduction } = reached;
        let names = introduction.providers.iter().map(|name| printable(name));
        let providers =
            names.filter(|name| failures.iter().all(|(failed, _)| failed != name)).collect();
        Self {
            meeting: cx.conns.meeting(conn, introduction.id),
            candidate,
            providers,
            stage: Stage::Choosing,
            since: Instant::now(),
            retry: RETRY,
        }
    }

    pub(super) fn conn(&self) -> ConnId {
        self.meeting.conn
    }

    /// Goes as far as it can without the peer.
    pub(super) fn advance(&mut self, cx: &mut Context, failures: &mut Failures) -> Step {
        loop {
            match std::mem::replace(&mut self.stage, Stage::Choosing) {
                Stage::Choosing => {
                    let Some(name) = self.providers.front() else { return Step::Exhausted };
                    let Some(agent) = cx.agent_named(name) else {
                        self.stage = Stage::Loading;
                        return Step::Load(name.clone());
                    };
                    match cx.offer(agent, &self.meeting) {
                        Ok(draft) => self.stage = Stage::Offered(draft),
                        Err(connect_error) => self.set_back(cx, connect_error, failures),
                    }
                }
                Stage::Resting(until) if until <= Instant::now() => {}
                Stage::Resting(until) => {
                    self.stage = Stage::Resting(until);
                    return Step::Rest(until);
                }
                Stage::Ready(draft) => {
                    cx.conns.send_packet(self.conn(), &Packet::Confirm, Vec::new());
                    cx.open(self.conn(), self.meeting.peer, draft, std::mem::take(failures));
                    return Step::Opened;
                }
                waiting @ (Stage::Loading | Stage::Offered(_) | Stage::Probing(_)) => {
                    self.stage = waiting;
                    return Step::Wait;
                }
            }
        }
    }

    fn pass_over(&mut self, why: String, failures: &mut Failures) {
        self.stage = Stage::Choosing;
        self.since = Instant::now();
        self.retry = RETRY;
        failures.extend(self.providers.pop_front().map(|provider| (provider, why)));
    }

    /// Has the provider offered again soon, or else passes it over.
    fn set_back(&mut self, cx: &Context, connect_error: ConnectError, failures: &mut Failures) {
        let is_proven = self.providers.front().is_some_and(|name| cx.proven.contains(&**name));
        // A program that computes is waited for only if there is no other way.
        if connect_error.awaits_room && self.providers.len() == 1 {
            self.since = Instant::now();
        }
        let is_worth_waiting = is_proven || self.providers.len() == 1;
        let patience =
            if is_worth_waiting { cx.keepalive } else { SHORT_PATIENCE.min(cx.keepalive) };
        if connect_error.may_pass && self.since.elapsed() < patience {
            self.stage = Stage::Resting(Instant::now() + jitter(self.retry));
            self.retry = LONGEST_RETRY.min(2 * self.retry);
        } else {
            self.pass_over(connect_error.reason, failures);
        }
    }

    /// Gives up a link that the listener has answered for.
    fn decline(
        &mut self,
        cx: &mut Context,
        draft: Draft,
        why: ConnectError,
        failures: &mut Failures,
    ) {
        cx.abandon(draft);
        cx.conns.send_packet(self.conn(), &Packet::Decline(why.clone()), Vec::new());
        self.set_back(cx, why, failures);
    }

    /// Hears what has come of opening the provider with this name.
    pub(super) fn loaded(
        &mut self,
        name: &str,
        outcome: Result<(), String>,
        failures: &mut Failures,
    ) {
        if matches!(self.stage, Stage::Loading)
            && self.providers.front().is_some_and(|first| first == name)
        {
            self.stage = Stage::Choosing;
            if let Err(why) = outcome {
                self.pass_over(why, failures);
            }
        }
    }

    /// Hears what has come of a probe.
    pub(super) fn settled(
        &mut self,
        cx: &mut Context,
        outcome: Result<(), ConnectError>,
        failures: &mut Failures,
    ) {
        match (std::mem::replace(&mut self.stage, Stage::Choosing), outcome) {
            (Stage::Probing(draft), Ok(())) => self.stage = Stage::Ready(draft),
            (Stage::Probing(draft), Err(why)) => self.decline(cx, draft, why, failures),
            (other, _) => self.stage = other,
        }
    }

    /// Handles the listener's packet, and returns false if it came out of turn.
    pub(super) fn receive(
        &mut self,
        cx: &mut Context,
        packet: Packet,
        attached: Attached,
        failures: &mut Failures,
    ) -> bool {
        match (packet, std::mem::replace(&mut self.stage, Stage::Choosing)) {
            (Packet::Answer { credit, body }, Stage::Offered(mut draft)) => {
                draft.credit = credit;
                let answer = cx.message(body, attached).map_err(ConnectError::from);
                match answer.and_then(|answer| cx.agents[draft.agent].complete(draft.link, answer))
                {
                    Ok(Readiness::Ready) => self.stage = Stage::Ready(draft),
                    Ok(Readiness::Probing) => self.stage = Stage::Probing(draft),
                    Err(why) => self.decline(cx, draft, why, failures),
                }
            }
            (Packet::Decline(why), Stage::Offered(draft)) => {
                cx.abandon(draft);
                let reason = format!("it refused: {}", printable(&why.reason));
                self.set_back(cx, ConnectError { reason, ..why }, failures);
            }
            (Packet::Message(body), stage) => {
                // At any other stage it is about a link that has been declined.
                if let Stage::Probing(draft) = &stage {
                    let message = Message { body, files: attached.files };
                    cx.agents[draft.agent].receive(&mut cx.conns, draft.link, message);
                }
                self.stage = stage;
            }
            (_, stage) => {
                self.stage = stage;
                return false;
            }
        }
        true
    }

    pub(super) fn hang_up(self, cx: &mut Context) {
        cx.conns.hang_up(self.conn());
        match self.stage {
            Stage::Choosing | Stage::Loading | Stage::Resting(_) => {}
            Stage::Offered(draft) | Stage::Probing(draft) | Stage::Ready(draft) => {
                cx.abandon(draft)
            }
        }
    }
}
