//! The listener's side of choosing a provider, and the rule for calls that cross.
//!
//! A caller's first offer claims the pair. If the listener's own call has got as far, the call of the lower
//! endpoint wins. An offer that loses, or that finds an older link, is held and not refused: its caller drops it
//! when the winning offer arrives, and otherwise it is answered once the pair is free.

use hashbrown::HashMap;

use super::{
    ConnId, ConnectError, Message,
    context::{Context, Draft, Failures},
    packet::{Packet, printable},
    socket::Attached,
};
use crate::EndpointId;

/// The most failures that a caller may have, which an honest one never reaches.
const MAX_FAILURES: usize = 16;

struct Offer {
    provider: String,
    credit: u64,
    body: Vec<u8>,
    attached: Attached,
}

enum Stage {
    Idle,
    Offered(Offer),
    Answered(Draft),
}

struct Caller {
    peer: EndpointId,
    stage: Stage,
    failures: Failures,
}

/// The accepted connections that have proved the secret, and have no link yet.
#[derive(Default)]
pub(super) struct Callers {
    callers: HashMap<ConnId, Caller>,
    /// The connections whose offers wait for an answer, by peer, oldest first.
    offering: HashMap<EndpointId, Vec<ConnId>>,
}

impl Callers {
    pub(super) fn add(&mut self, conn: ConnId, peer: EndpointId) {
        self.callers.insert(conn, Caller { peer, stage: Stage::Idle, failures: Failures::new() });
    }

    /// Handles a caller's packet, and returns its peer if that has made an offer or opened a link.
    pub(super) fn receive(
        &mut self,
        cx: &mut Context,
        conn: ConnId,
        packet: Packet,
        attached: Attached,
    ) -> Option<EndpointId> {
        let caller = self.callers.get_mut(&conn)?;
        let peer = caller.peer;
        match (packet, std::mem::replace(&mut caller.stage, Stage::Idle)) {
            (Packet::Offer { provider, credit, body }, Stage::Idle)
                if peer != cx.admission.id && caller.failures.len() < MAX_FAILURES =>
            {
                caller.stage = Stage::Offered(Offer { provider, credit, body, attached });
                self.offering.entry(peer).or_default().push(conn);
                return Some(peer);
            }
            (Packet::Decline(why), Stage::Answered(draft)) => {
                caller.note_failure(cx.agents[draft.agent].name(), &why.reason);
                cx.abandon(draft);
            }
            (Packet::Message(body), Stage::Answered(draft)) => {
                let message = Message { body, files: attached.files };
                cx.agents[draft.agent].receive(&mut cx.conns, draft.link, message);
                caller.stage = Stage::Answered(draft);
            }
            (Packet::Confirm, Stage::Answered(draft)) => {
                let failures = self.callers.remove(&conn)?.failures;
                cx.open(conn, peer, draft, failures);
                return Some(peer);
            }
            (_, stage) => {
                caller.stage = stage;
                self.end(cx, conn);
            }
        }
        None
    }

    /// Answers the offer of a peer that has claimed the pair, or else its oldest if the pair is free.
    pub(super) fn answer(&mut self, cx: &mut Context, peer: EndpointId) {
        let claimant = cx.conns.claimant(peer);
        let may_go = |conn: &&ConnId| claimant.is_none_or(|claimant| claimant == **conn);
        let Some(&conn) = self.offering.get(&peer).and_then(|conns| conns.iter().find(may_go))
        else {
            return;
        };
        self.stop_offering(conn, peer);
        let Some(caller) = self.callers.get_mut(&conn) else { return };
        let Stage::Offered(offer) = std::mem::replace(&mut caller.stage, Stage::Idle) else {
            return;
        };
        cx.conns.claim(conn, peer);
        let meeting = cx.conns.meeting(conn, peer);
        let is_unix = cx.conns.socket(conn).is_some_and(|socket| socket.is_unix);
        let agent =
            cx.agent_named(&offer.provider).filter(|&agent| cx.agents[agent].suits(is_unix));
        let answered = agent
            .ok_or_else(|| ConnectError::from("it has no such provider".to_owned()))
            .and_then(|agent| {
                let message = cx.message(offer.body, offer.attached)?;
                cx.answer(agent, &meeting, message, offer.credit)
            });
        match answered {
            Ok(draft) => caller.stage = Stage::Answered(draft),
            Err(why) => {
                caller.note_failure(&offer.provider, &why.reason);
                cx.conns.send_packet(conn, &Packet::Decline(why), Vec::new());
            }
        }
    }

    fn stop_offering(&mut self, conn: ConnId, peer: EndpointId) {
        self.offering.entry(peer).and_replace_entry_with(|_, mut conns| {
            conns.retain(|&other| other != conn);
            (!conns.is_empty()).then_some(conns)
        });
    }

    pub(super) fn end(&mut self, cx: &mut Context, conn: ConnId) {
        if let Some(Caller { peer, stage, .. }) = self.callers.remove(&conn) {
            match stage {
                Stage::Idle => {}
                Stage::Offered(_) => self.stop_offering(conn, peer),
                Stage::Answered(draft) => cx.abandon(draft),
            }
        }
        cx.conns.hang_up(conn);
    }

    pub(super) fn close(&mut self, cx: &mut Context) {
        for conn in Vec::from_iter(self.callers.keys().copied()) {
            self.end(cx, conn);
        }
    }
}

impl Caller {
    fn note_failure(&mut self, provider: &str, why: &str) {
        let provider = printable(provider);
        // A provider that is offered again counts once.
        self.failures.retain(|(other, _)| *other != provider);
        self.failures.push((provider, printable(why)));
    }
}
