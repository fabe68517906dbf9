//! The caller's side of choosing a provider: it offers each that the listener has, until one connects.

use std::collections::VecDeque;

use super::{
    ConnId, Meeting, Message, Readiness,
    candidates::Candidate,
    context::{Context, Draft, Failures},
    packet::{Packet, printable},
    socket::Attached,
    tries::Reached,
};

enum Stage {
    /// The next provider is to be offered.
    Choosing,
    /// It is being opened here.
    Loading,
    Offered(Draft),
    Probing(Draft),
    Ready(Draft),
}

/// What a negotiation needs of its call.
pub(super) enum Step {
    Wait,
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
                        Err(why) => self.pass_over(why, failures),
                    }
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
        failures.extend(self.providers.pop_front().map(|provider| (provider, why)));
    }

    /// Gives up a link that the listener has answered for.
    fn decline(&mut self, cx: &mut Context, draft: Draft, why: String, failures: &mut Failures) {
        cx.abandon(draft);
        cx.conns.send_packet(self.conn(), &Packet::Decline(why.clone()), Vec::new());
        self.pass_over(why, failures);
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
        outcome: Result<(), String>,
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
                let answer = cx.message(body, attached);
                match answer.and_then(|answer| cx.agents[draft.agent].complete(draft.link, answer))
                {
                    Ok(Readiness::Ready) => self.stage = Stage::Ready(draft),
                    Ok(Readiness::Probing) => self.stage = Stage::Probing(draft),
                    Err(why) => self.decline(cx, draft, why, failures),
                }
            }
            (Packet::Decline(why), Stage::Offered(draft)) => {
                cx.abandon(draft);
                self.pass_over(format!("it refused: {}", printable(&why)), failures);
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
            Stage::Choosing | Stage::Loading => {}
            Stage::Offered(draft) | Stage::Probing(draft) | Stage::Ready(draft) => {
                cx.abandon(draft)
            }
        }
    }
}
