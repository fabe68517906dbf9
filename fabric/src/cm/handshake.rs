//! How a link is offered, answered, probed, and then opened or abandoned.

use std::collections::VecDeque;

use matchwire_transport::{
    Capabilities, LinkId, MIN_FRAME, random,
    wireup::{Meeting, Message, Opening},
};

use super::{Channel, CmLink, ConnectionManager, Paths, Pings, Stage};
use crate::{
    data_path::DataPath,
    endpoint::NAME,
    link::{ACCEPTS_CQ_DATA, MAX_LINKS, Phase},
    packet::Greeting,
};

impl ConnectionManager {
    /// Numbers a link, and returns this side's greeting.
    pub(crate) fn offer(
        &mut self,
        data_path: &DataPath,
        meeting: &Meeting,
    ) -> Result<(LinkId, Message), String> {
        if self.links.vacant_key() >= MAX_LINKS {
            return Err(format!("there are {MAX_LINKS} connections, which is the limit"));
        }
        let id = LinkId(self.links.vacant_key() as u32);
        let noise = u64::from_le_bytes(random().map_err(|error| error.to_string())?);
        let cq_data_flag = if self.unquiesced.contains(&id) { 0 } else { ACCEPTS_CQ_DATA };
        // The cookie's upper half is the seal's value, which must not be zero.
        let cookie = noise << 17 | 1 << 32 | cq_data_flag | u64::from(id.0);
        self.links.insert(CmLink {
            conn: meeting.conn,
            channel: Channel::Control,
            outbox: VecDeque::new(),
            cookie,
            is_rank: meeting.peer.job == self.job,
            stage: Stage::Offered,
        });
        let endpoint = &data_path.endpoint;
        let name_len = endpoint.name.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        let seal = data_path.seals.place(id);
        let greeting = Greeting {
            process: std::process::id(),
            network: self.network,
            ip: endpoint.choice.ip,
            name: endpoint.name[..name_len].to_vec(),
            cookie,
            seal_rkey: seal.rkey,
            seal_addr: seal.addr,
            protocol: endpoint.attrs.protocol,
            max_frame: self.limits.max_frame,
            max_transfer: self.limits.max_transfer,
            has_mrs: self.limits.has_mrs,
            has_atomics: self.limits.has_atomics,
        };
        Ok((id, Message::new(&greeting)))
    }

    pub(crate) fn answer(
        &mut self,
        data_path: &mut DataPath,
        meeting: &Meeting,
        offer: &Message,
    ) -> Result<(LinkId, Message), String> {
        let (id, answer) = self.offer(data_path, meeting)?;
        match self.add(data_path, id, offer) {
            Ok(capabilities) => {
                self.links[id.0 as usize].stage = Stage::Agreed(capabilities);
                Ok((id, answer))
            }
            Err(reason) => {
                self.links.remove(id.0 as usize);
                Err(reason)
            }
        }
    }

    /// Asks the peer through libfabric for an ACK, whose arrival proves both directions.
    pub(crate) fn probe(
        &mut self,
        data_path: &mut DataPath,
        id: LinkId,
        answer: &Message,
    ) -> Result<(), String> {
        let capabilities = self.add(data_path, id, answer)?;
        self.links[id.0 as usize].stage = Stage::Probing(capabilities, Pings::default());
        self.start_beating(id);
        data_path.probe(id);
        Ok(())
    }

    /// Tells the wire-up what has come of a probe, if anything has.
    pub(super) fn settle_probe(&mut self, paths: &mut Paths<'_>, id: LinkId) {
        let Some(link) = self.link(id) else { return };
        let Stage::Probing(capabilities, _) = link.stage else { return };
        let outcome = match paths.data_path.link(id).map(|link| &link.phase) {
            Some(Phase::Proven) => Ok(()),
            Some(Phase::Failed(reason)) => Err(reason.to_string().into()),
            Some(
                Phase::Unproven | Phase::Open | Phase::Ending(_) | Phase::Lost | Phase::Closed,
            )
            | None => return,
        };
        link.stage = Stage::Agreed(capabilities);
        paths.conns.settle(link.conn, outcome);
        self.beating.remove(&id);
    }

    pub(crate) fn open(&mut self, data_path: &mut DataPath, opening: Opening) {
        let stage = &mut self.links[opening.link.0 as usize].stage;
        let Stage::Agreed(capabilities) = std::mem::replace(stage, Stage::Open(Pings::default()))
        else {
            unreachable!("only a link that both sides have agreed on is opened")
        };
        data_path.open(opening.connection(capabilities));
    }

    pub(crate) fn abandon(&mut self, data_path: &mut DataPath, id: LinkId) {
        let link = &mut self.links[id.0 as usize];
        if !matches!(link.stage, Stage::Offered) {
            // The peer may have opened its end.
            self.unquiesced.insert(id);
        }
        link.stage = Stage::Abandoned;
        link.channel = Channel::Ended;
        data_path.abandon(id);
        self.beating.remove(&id);
        self.pending_disconnects.insert(id);
    }

    /// Gives the data path a link with the sender of a greeting, and returns what both ends can do.
    fn add(
        &self,
        data_path: &mut DataPath,
        id: LinkId,
        greeting: &Message,
    ) -> Result<Capabilities, String> {
        let theirs: Greeting = greeting.decode()?;
        if let Some(reason) = self.obstacle(data_path, &theirs) {
            return Err(reason);
        }
        let link = &self.links[id.0 as usize];
        data_path.add(id, link.cookie, &theirs, link.is_rank).map_err(|error| error.to_string())?;
        let max_transfer = self.limits.max_transfer.min(theirs.max_transfer);
        Ok(Capabilities {
            max_frame: self.limits.max_frame.min(theirs.max_frame),
            max_transfer,
            has_mrs: self.limits.has_mrs && theirs.has_mrs && max_transfer > 0,
            has_sinks: self.limits.has_sinks && max_transfer > 0,
            has_atomics: self.limits.has_atomics && theirs.has_atomics,
            ..self.limits
        })
    }

    /// Why a link with the sender of a greeting cannot work, if that is known without a probe.
    fn obstacle(&self, data_path: &DataPath, theirs: &Greeting) -> Option<String> {
        let choice = &data_path.endpoint.choice;
        if theirs.max_frame < MIN_FRAME || theirs.name.len() >= NAME {
            return Some("a greeting was malformed".to_owned());
        }
        if theirs.protocol != data_path.endpoint.attrs.protocol {
            let provider = &choice.provider;
            return Some(format!(
                "libfabric has different protocols on the two sides; one is {provider}"
            ));
        }
        if choice.provider == "shm" && theirs.process == std::process::id() {
            // Each would use the other's mapping, even after that had been closed.
            let reason =
                "libfabric's shm cannot join two endpoints of one process; use the provider shm";
            return Some(reason.to_owned());
        }
        let (own, other) = choice.ip.zip(theirs.ip)?;
        let fault = if own.is_ipv4() != other.is_ipv4() {
            "they are of different families"
        } else if (own.is_loopback() || other.is_loopback()) && theirs.network != self.network {
            "loopback does not reach another machine"
        } else {
            return None;
        };
        Some(format!(
            "libfabric is at {own} and {other}, and {fault}; see MATCHWIRE_INTERFACE and MATCHWIRE_ADDRESS"
        ))
    }
}
