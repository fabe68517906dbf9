//! The messages of a consensus, each sent as a `GroupUpdate`.
//!
//! The words are those of the body, and then one for each suspect. A vote has three, and a value a vote, a count, and
//! that many ranks.

use smallvec::SmallVec;

use super::consensus::{Body, Message, Outbox, Reach, Suspect, Value, Vote};
use crate::{
    Peer,
    coll::group::{GroupUpdate, Members, Subject},
    conn::Connections,
};

fn encode(key: u64, instance: u64, view: &[Suspect], body: &Body) -> GroupUpdate {
    let mut words = SmallVec::new();
    let subject = match body {
        Body::Ask => Subject::Ask,
        Body::Contribute(vote) => {
            words.extend([vote.all, vote.any, vote.highest]);
            Subject::Contribute
        }
        Body::Propose(Value { vote, failed }) => {
            words.extend([vote.all, vote.any, vote.highest, failed.len() as u64]);
            words.extend(failed.iter().copied().map(u64::from));
            Subject::Propose
        }
        Body::Accept => Subject::Accept,
        Body::Left => Subject::Left,
    };
    words.extend(view.iter().map(|it| u64::from(it.rank) << 1 | u64::from(it.has_left)));
    GroupUpdate { subject, key, number: instance, words, is_whole: true }
}

/// Fails unless each list of ranks is in order, and within a group of `size`.
pub(super) fn decode(update: &GroupUpdate, size: usize) -> Option<Message> {
    let is_sound = |words: &[u64], shift: u32| {
        words.is_sorted_by(|a, b| a >> shift < b >> shift)
            && words.last().is_none_or(|last| last >> shift < size as u64)
    };
    let (body, view) = match (update.subject, &update.words[..]) {
        (Subject::Ask, view) => (Body::Ask, view),
        (Subject::Contribute, &[all, any, highest, ref view @ ..]) => {
            (Body::Contribute(Vote { all, any, highest }), view)
        }
        (Subject::Propose, &[all, any, highest, count, ref rest @ ..]) => {
            let (failed, view) = rest.split_at_checked(count.try_into().ok()?)?;
            let failed =
                is_sound(failed, 0).then(|| failed.iter().map(|&rank| rank as u32).collect())?;
            (Body::Propose(Value { vote: Vote { all, any, highest }, failed }), view)
        }
        (Subject::Accept, view) => (Body::Accept, view),
        (Subject::Left, view) => (Body::Left, view),
        _ => return None,
    };
    let suspect = |&word: &u64| Suspect { rank: (word >> 1) as u32, has_left: word & 1 == 1 };
    let view = is_sound(view, 1).then(|| view.iter().map(suspect).collect())?;
    Some(Message { instance: update.number, view, body })
}

/// Answers a peer whose consensus this endpoint has no part in.
pub(super) fn decline(conn: &mut Connections, peer: Peer, update: &GroupUpdate) {
    if update.subject != Subject::Left {
        encode(update.key, 0, &[], &Body::Left).send(conn, peer);
    }
}

/// Sends one consensus's messages over the links.
pub(super) struct Links<'a> {
    pub(super) conn: &'a mut Connections,
    pub(super) members: &'a Members,
    pub(super) key: u64,
    /// The receivers that have turned out to be lost or closing.
    pub(super) gone: Vec<u32>,
}

impl Outbox for Links<'_> {
    fn send(&mut self, to: u32, reach: Reach, instance: u64, view: &[Suspect], body: &Body) {
        let peer = self.members.peer(to as usize);
        if reach == Reach::Connect && self.conn.watch_owner(peer).is_err() {
            self.gone.push(to);
        } else if self.conn.link(peer).is_some() {
            encode(self.key, instance, view, body).send(self.conn, peer);
        }
    }
}
