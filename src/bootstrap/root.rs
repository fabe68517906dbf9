//! The root's part in a meeting: it admits the callers, and starts the job or tells them why not.

use std::{
    collections::{BTreeMap, HashMap},
    os::fd::AsFd,
    time::{Duration, Instant},
};

use matchwire_transport::random;

use super::{
    Links, MOMENT, Meeting, Member, Mesh, Message, Roster, TICK, await_readable, caller, cancelled,
    links::Event, within,
};
use crate::{ErrorKind, Peer, Result, launcher::failure};

/// The most missing members that a message names.
const NAMED: usize = 16;
/// The pause between the root's own calls to its place.
const PROBE_PAUSE: Duration = Duration::from_millis(500);

/// A root that cannot be sure of being at its place dials that, in case a second root is there.
enum Probe {
    Due(Instant),
    Dialling,
    Over,
}

struct Root {
    meeting: Meeting,
    links: Links,
    port: u16,
    members: BTreeMap<u32, Member>,
    ranks: HashMap<Peer, u32>,
    probe: Probe,
    /// Why the last probe failed.
    probe_failure: Option<String>,
}

pub(super) fn gather(meeting: Meeting, is_cancelled: &mut dyn FnMut() -> bool) -> Result<Mesh> {
    let links = match listen(&meeting) {
        Err(error) if error.kind() == ErrorKind::System => {
            caller::check_for_other_root(&meeting)?;
            listen(&meeting).map_err(|error| {
                failure(format_args!(
                    "{error}; choose another port with {}",
                    meeting.party.port_source()
                ))
            })
        }
        outcome => outcome,
    }?;
    let mut root = Root {
        port: links.handle().listening().map_or(0, |address| address.port()),
        members: BTreeMap::from([(0, meeting.introduce(&links))]),
        ranks: HashMap::new(),
        probe: if meeting.place.is_here() { Probe::Over } else { Probe::Due(Instant::now()) },
        probe_failure: None,
        meeting,
        links,
    };
    let mut has_said = false;
    while !root.is_complete() {
        if is_cancelled() {
            return Err(cancelled());
        }
        root.meeting.explain_wait(&mut has_said, || root.missing());
        if let Err(why) = root.step() {
            root.refuse_all(&why);
            return Err(failure(why));
        }
    }
    let members = std::mem::take(&mut root.members).into_values().collect();
    let roster = Roster { nonce: random()?, members };
    root.tell_all(&Message::Start(roster.clone()));
    Ok(Mesh::new(&root.meeting, root.links, roster, root.ranks, Vec::new()))
}

fn listen(meeting: &Meeting) -> Result<Links> {
    let selection = &meeting.values.network.selection;
    let ports = meeting.place.ports().iter();
    meeting.open(ports.flat_map(|&port| meeting.place.listeners(port, selection)).collect())
}

impl Root {
    fn is_complete(&self) -> bool {
        self.members.len() == self.meeting.size as usize
    }

    fn next_event(&mut self) -> Option<Event> {
        if let Some(local) = &self.meeting.local {
            local.serve(self.port);
        }
        let event = self.links.poll();
        if event.is_none() {
            let local = self.meeting.local.as_ref().map(AsFd::as_fd);
            await_readable(
                &Vec::from_iter(local.into_iter().chain([self.links.file()])),
                Some(TICK),
            );
        }
        event
    }

    /// Handles an event, or waits a moment for one. An error is why there will be no job.
    fn step(&mut self) -> Result<(), String> {
        if matches!(self.probe, Probe::Due(time) if time <= Instant::now()) {
            self.probe = Probe::Dialling;
            self.links.dial(self.meeting.place.at(self.port));
        }
        let noun = self.meeting.party.noun();
        match self.next_event() {
            Some(Event::Message(peer, Message::Join { rank, size, member })) => {
                let admitted = self.admit(peer, rank, size, member);
                self.ranks.insert(peer, rank);
                return admitted;
            }
            Some(Event::Message(_, Message::GiveUp(time))) => return Err(self.timeout(time)),
            Some(Event::Lost(peer, _)) => {
                if let Some(&rank) = self.ranks.get(&peer) {
                    let host = &self.members[&rank].host;
                    return Err(format!(
                        "{noun} {rank} on {host} ended before the job had started"
                    ));
                }
            }
            Some(Event::Dialled(Ok(peer))) if peer != self.links.handle().me() => {
                let request = self.meeting.request(&self.links);
                self.links.send(peer, &request);
                return Err(self.meeting.repeated(0));
            }
            Some(Event::Dialled(outcome)) => {
                let again = Probe::Due(Instant::now() + PROBE_PAUSE);
                self.probe = if outcome.is_ok() { Probe::Over } else { again };
                self.probe_failure = outcome.err().map(|error| error.to_string());
            }
            Some(Event::Message(..)) => {}
            None if self.meeting.is_overdue() => {
                return Err(self.timeout(self.meeting.values.join_timeout));
            }
            None => {}
        }
        Ok(())
    }

    fn admit(&mut self, peer: Peer, rank: u32, size: u32, member: Member) -> Result<(), String> {
        let Meeting { party, size: expected, .. } = self.meeting;
        let noun = party.noun();
        if size != expected || rank >= size {
            let source = party.size_source();
            return Err(format!(
                "{source} differs: {noun} {rank} on {} has {size}, and {noun} 0 has {expected}",
                member.host
            ));
        }
        if let Some(first) = self.members.get(&rank) {
            let repeated = self.meeting.repeated(rank);
            return Err(format!("{repeated}, on {} and on {}", first.host, member.host));
        }
        self.members.insert(rank, member);
        self.links.send(peer, &Message::Admitted);
        Ok(())
    }

    fn missing(&self) -> String {
        let count = self.meeting.size as usize - self.members.len();
        let missing = (0..self.meeting.size).filter(|rank| !self.members.contains_key(rank));
        let list = Vec::from_iter(missing.take(NAMED).map(|rank| rank.to_string())).join(", ");
        let noun = self.meeting.party.noun();
        match count {
            1 => format!("{noun} {list}"),
            2..=NAMED => format!("{noun}s {list}"),
            _ => format!("{noun}s {list} and {} more", count.saturating_sub(NAMED)),
        }
    }

    fn timeout(&self, time: Duration) -> String {
        let place = self.meeting.place.at(self.port);
        let noun = self.meeting.party.noun();
        let advice = match &self.probe_failure {
            Some(why) if self.ranks.is_empty() => format!("{noun} 0 itself {why}"),
            _ => "each must be started, reach that port, and have the same MATCHWIRE_SECRET"
                .to_owned(),
        };
        format!("{} did not join at {place} {}; {advice}", self.missing(), within(time))
    }

    fn tell_all(&mut self, message: &Message) {
        for &peer in self.ranks.keys() {
            self.links.send(peer, message);
        }
    }

    /// Members are often started together, so the last ones get a moment in which to be told too.
    fn refuse_all(&mut self, why: &str) {
        let refusal = Message::Failed(why.to_owned());
        self.tell_all(&refusal);
        let deadline = Instant::now() + MOMENT;
        while Instant::now() < deadline && !self.meeting.is_overdue() {
            if let Some(Event::Message(peer, Message::Join { .. })) = self.next_event() {
                self.links.send(peer, &refusal);
            }
        }
    }
}
