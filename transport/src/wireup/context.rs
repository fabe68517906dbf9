//! What the calling and the accepting side of the wire-up both work with, and the link that each side drafts.

use std::time::{Duration, Instant};

use hashbrown::HashSet;
use rustix::io::Errno;

use super::{
    Admission, Agent, ConnId, ConnectError, Connections, Meeting, Message, OnOpen, Opening,
    keepalive::Keepalives, packet::Packet, socket::Attached,
};
use crate::{Access, Board, EndpointId, Error, InitialCredit, LinkId};

/// For this long after turning a peer away for a shortage, errors name that as a possible cause.
const AFTERMATH: Duration = Duration::from_secs(10);

pub(super) struct Context {
    pub(super) admission: Admission,
    pub(super) access: Access,
    pub(super) board: Board,
    /// The keys that peers have been asked for, so that nobody can queue answers unasked.
    pub(super) board_reads: HashSet<(EndpointId, u64)>,
    pub(super) conns: Connections,
    /// Best first.
    pub(super) agents: Vec<Box<dyn Agent>>,
    pub(super) keepalive: Duration,
    pub(super) keepalives: Keepalives,
    /// The names of the providers that have opened a link.
    pub(super) proven: HashSet<&'static str>,
    pub(super) on_open: OnOpen,
    /// When a peer was last turned away for a shortage here, and what it was told.
    pub(super) shortage: Option<(Instant, String)>,
}

/// A link that an agent has named, and has neither opened nor abandoned.
pub(super) struct Draft {
    pub(super) agent: usize,
    pub(super) link: LinkId,
    granted: InitialCredit,
    /// What the peer has granted, once it has said.
    pub(super) credit: u64,
}

/// The providers that a pair has tried in vain, each with the reason.
pub(super) type Failures = Vec<(String, String)>;

pub(super) fn describe(failures: &Failures) -> String {
    Vec::from_iter(failures.iter().map(|(provider, why)| format!("{provider}: {why}"))).join("; ")
}

impl Context {
    pub(super) fn agent_named(&self, name: &str) -> Option<usize> {
        self.agents.iter().position(|agent| agent.name() == name)
    }

    /// Has the agent at this place make an offer, and sends it.
    pub(super) fn offer(&mut self, agent: usize, meeting: &Meeting) -> Result<Draft, ConnectError> {
        let (link, Message { body, files }) = self.agents[agent].offer(meeting)?;
        let granted = self.admission.budget.initial_credit();
        let provider = self.agents[agent].name().to_owned();
        self.conns.send_packet(
            meeting.conn,
            &Packet::Offer { provider, credit: granted.bytes(), body },
            files,
        );
        Ok(Draft { agent, link, granted, credit: 0 })
    }

    /// Has the agent at this place answer an offer, and sends that.
    pub(super) fn answer(
        &mut self,
        agent: usize,
        meeting: &Meeting,
        offer: Message,
        credit: u64,
    ) -> Result<Draft, ConnectError> {
        let (link, Message { body, files }) = self.agents[agent].answer(meeting, offer)?;
        let granted = self.admission.budget.initial_credit();
        self.conns.send_packet(
            meeting.conn,
            &Packet::Answer { credit: granted.bytes(), body },
            files,
        );
        Ok(Draft { agent, link, granted, credit })
    }

    pub(super) fn abandon(&mut self, draft: Draft) {
        self.agents[draft.agent].abandon(draft.link);
    }

    pub(super) fn open(
        &mut self,
        conn: ConnId,
        peer: EndpointId,
        draft: Draft,
        mut failures: Failures,
    ) {
        let Draft { agent, link, granted, credit } = draft;
        failures.retain(|(provider, _)| provider != self.agents[agent].name());
        let is_unix = self.conns.socket(conn).is_some_and(|socket| socket.is_unix);
        for better in self.agents[..agent].iter().filter(|better| better.suits(is_unix)) {
            if failures.iter().all(|(provider, _)| provider != better.name()) {
                failures.push((better.name().to_owned(), "the peer does not have it".to_owned()));
            }
        }
        (self.on_open)(self.agents[agent].name(), &describe(&failures));
        self.proven.insert(self.agents[agent].name());
        if let Some((socket, _)) = self.conns.reader(conn) {
            socket.share_keepalive(&self.keepalives);
        }
        let identity = self.conns.socket(conn).map(|socket| socket.identity()).unwrap_or_default();
        let eviction = self.conns.open(conn, peer, agent, link);
        let opening = Opening { link, peer, granted, credit, identity, eviction };
        self.agents[agent].open(&mut self.conns, opening);
    }

    /// An agent's message in a packet, unless its descriptors have been lost.
    pub(super) fn message(&mut self, body: Vec<u8>, attached: Attached) -> Result<Message, String> {
        if attached.lost_files {
            return Err(self.note_shortage("take a peer's descriptors", Errno::MFILE));
        }
        Ok(Message { body, files: attached.files })
    }

    /// Remembers that a peer is being turned away, and returns the reason.
    pub(super) fn note_shortage(&mut self, action: &str, cause: Errno) -> String {
        let reason = Error::system(action, cause).to_string();
        self.shortage = Some((Instant::now(), reason.clone()));
        reason
    }

    /// Adds this side's recent shortage to the reason why a call has failed. A peer that is turned away takes this
    /// endpoint for lost, and may end for that.
    pub(super) fn explain(&self, reason: String) -> String {
        match &self.shortage {
            Some((when, shortage)) if when.elapsed() < AFTERMATH && !reason.contains(shortage) => {
                format!("{reason} (this endpoint had just turned a peer away: {shortage})")
            }
            _ => reason,
        }
    }
}
