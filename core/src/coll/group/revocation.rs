//! Spreads the news that a collective has failed, or that the program has revoked its group, so that no member
//! waits for ever.
//!
//! A member that waits for another has a connection with it. So each member that knows tells all those
//! that it is connected with. It also tells the ones at a distance of a power of two, so that the news
//! gets round without waiting for anybody's collectives, and always the next one that is alive. One that has missed
//! it hears when it asks.

use std::{collections::VecDeque, sync::Arc};

use super::{Members, News};
use crate::{Error, ErrorKind, Peer, conn::Connections};

/// How many of the latest revocations a peer is told of, unasked, when it connects.
const RETOLD: usize = 64;

/// What a member did to its group. The numbers go in frames.
#[derive(Clone, Copy, PartialEq, Eq, strum::FromRepr)]
pub(crate) enum Cause {
    Lost = 0,
    GaveUp = 1,
    Disagreed = 2,
    Failed = 3,
    Left = 4,
    /// Its program has revoked the group, and so the channel for the members' own messages too.
    Revoked = 5,
}

impl Cause {
    /// The error of the collectives that `culprit` has failed in this way.
    pub(crate) fn explain(self, conn: &Connections, culprit: Peer) -> Error {
        let (kind, deed) = match self {
            Self::Lost => (ErrorKind::PeerLost, "is lost"),
            Self::GaveUp => {
                (ErrorKind::GroupFailed, "cancelled a collective, or closed during one")
            }
            Self::Disagreed => {
                (ErrorKind::Mismatch, "found that the ranks' arguments to a collective differ")
            }
            Self::Failed => (ErrorKind::GroupFailed, "failed in a collective"),
            Self::Left => (
                ErrorKind::GroupFailed,
                "dropped the group, or closed, without starting a collective",
            ),
            Self::Revoked => {
                let text = format_args!("{} has revoked the group", conn.name(culprit));
                return Error::new(ErrorKind::GroupRevoked, text).with_peer(culprit);
            }
        };
        let name = conn.name(culprit);
        let text = format_args!("{name} {deed}, so the group's collectives cannot go on");
        Error::new(kind, text).with_peer(culprit)
    }
}

/// Says which ranks of a group had not joined a collective.
pub(crate) fn absentees(conn: &Connections, members: &Members, ranks: &[usize]) -> String {
    const NAMED: usize = 16;
    let names = ranks.iter().take(NAMED).map(|&rank| conn.name(members.peer(rank)));
    let mut text = Vec::from_iter(names).join(", ");
    if ranks.len() > NAMED {
        text += &format!(" and {} more", ranks.len() - NAMED);
    }
    text + " had not joined the collective"
}

/// What members tell each other of a failure. It names them by their ranks in the group.
#[derive(Clone)]
pub(crate) struct Report {
    /// The first collective that fails.
    pub(crate) from: u64,
    pub(crate) cause: Cause,
    pub(crate) culprit: usize,
    /// The members that had not joined collective `from`, if the culprit has timed out in it.
    pub(crate) absent: Vec<usize>,
}

impl Report {
    pub(super) fn explain(&self, conn: &Connections, members: &Members) -> Error {
        let culprit = members.peer(self.culprit);
        if self.absent.is_empty() {
            return self.cause.explain(conn, culprit);
        }
        let text = format!(
            "{} timed out, so the group's collectives cannot go on: {}",
            conn.name(culprit),
            absentees(conn, members, &self.absent)
        );
        let others = self.absent.iter().copied().filter(|&rank| rank != members.rank());
        Error::of_absent(ErrorKind::GroupFailed, text, others.collect()).with_peer(culprit)
    }
}

/// Why a group's collectives fail, from one of them on.
pub(crate) struct Revocation {
    /// The first collective that fails.
    pub(super) from: u64,
    pub(super) error: Error,
    /// Absent if every member finds it out by itself.
    pub(super) report: Option<Report>,
}

impl Revocation {
    pub(crate) fn known_to_all(error: Error) -> Self {
        Self { from: 0, error, report: None }
    }
}

/// Tells other members of revocations.
#[derive(Default)]
pub(super) struct Notifier {
    /// The latest revocations of any groups, oldest first.
    latest: VecDeque<(Arc<Members>, Report)>,
}

impl Notifier {
    pub(super) fn spread(
        &mut self,
        conn: &mut Connections,
        members: &Arc<Members>,
        report: Report,
    ) {
        self.latest.pop_back_if(|(last, _)| last.id() == members.id());
        self.latest.push_back((members.clone(), report.clone()));
        if self.latest.len() > RETOLD {
            self.latest.pop_front();
        }
        let size = members.size();
        for distance in (0..).map(|bit| 1 << bit).take_while(|&distance| distance < size) {
            let _lost = conn.watch(members.peer((members.rank() + distance) % size));
        }
        reach_successor(conn, members);
        let news = News::Revoked(report);
        for peer in members.peers() {
            // A connection that has yet to be made is told when it is.
            if conn.is_connected(peer) {
                news.send(conn, peer, members.id().name());
            }
        }
    }

    /// Keeps the news going round each revoked group that a lost peer was to pass it on in.
    pub(super) fn peer_lost(&self, conn: &mut Connections, peer: Peer) {
        for (members, report) in &self.latest {
            if report.cause == Cause::Revoked && members.rank_of(peer).is_some() {
                reach_successor(conn, members);
            }
        }
    }

    pub(super) fn tell_newcomer(&self, conn: &mut Connections, peer: Peer) {
        for (members, report) in &self.latest {
            if members.rank_of(peer).is_some() {
                News::Revoked(report.clone()).send(conn, peer, members.id().name());
            }
        }
    }
}

/// Connects to the first member after this one that is not known to be lost.
fn reach_successor(conn: &mut Connections, members: &Members) {
    let size = members.size();
    let _is_any_left = (1..size)
        .any(|distance| conn.watch(members.peer((members.rank() + distance) % size)).is_ok());
}
