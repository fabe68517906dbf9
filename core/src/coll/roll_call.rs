//! Finds out which members have not joined a collective.
//!
//! Each member keeps the number of collectives that it has started on its board, which its control thread reads out
//! while its program computes. So only a process that is stopped, or cannot be reached, stays silent. Such a member
//! counts as absent unless a message of its own shows that it has joined.

use std::sync::Arc;

use hashbrown::HashSet;

use super::group::{Members, absentees};
use crate::{Error, ErrorKind, OpId, Peer, conn::Connections, request::RequestTable};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Answer {
    Unasked,
    Silent,
    Absent,
    /// It has joined, or is lost.
    Excused,
}

/// What the members are asked.
pub(super) struct Question {
    pub(super) members: Arc<Members>,
    /// Where their boards have the count.
    pub(super) key: u64,
    /// The collective's number, which the count of a member that has joined is above.
    pub(super) number: u64,
}

struct RollCall {
    request: OpId,
    question: Question,
    /// By rank.
    answers: Vec<Answer>,
}

#[derive(Default)]
pub(super) struct RollCalls(Vec<RollCall>);

/// The outcome of a roll call.
pub(super) struct Attendance {
    members: Arc<Members>,
    pub(super) absent: Vec<usize>,
}

impl RollCalls {
    /// Starts or goes on with the roll call for a request. Returns whether any member has yet to answer.
    pub(super) fn poll(
        &mut self,
        conn: &mut Connections,
        request: OpId,
        question: Question,
    ) -> bool {
        let place = self.0.iter().position(|call| call.request == request).unwrap_or_else(|| {
            let mut answers = vec![Answer::Unasked; question.members.size()];
            answers[question.members.rank()] = Answer::Excused;
            self.0.push(RollCall { request, question, answers });
            self.0.len() - 1
        });
        let RollCall { question, answers, .. } = &mut self.0[place];
        let mut is_waiting = false;
        for (peer, answer) in question.members.peers().zip(answers) {
            if matches!(answer, Answer::Absent | Answer::Excused) {
                continue;
            }
            if conn.watch(peer).is_err() {
                *answer = Answer::Excused;
                continue;
            }
            if *answer == Answer::Unasked && conn.is_connected(peer) {
                conn.read_board(peer, question.key);
                *answer = Answer::Silent;
            }
            is_waiting = true;
        }
        is_waiting
    }

    /// Takes the number that a peer's board has under a key.
    pub(super) fn hear(&mut self, peer: Peer, key: u64, count: u64) {
        for RollCall { question, answers, .. } in &mut self.0 {
            if let Some(rank) = question.members.rank_of(peer).filter(|_| question.key == key) {
                if count > question.number {
                    answers[rank] = Answer::Excused;
                } else if answers[rank] == Answer::Silent {
                    answers[rank] = Answer::Absent;
                }
            }
        }
    }

    /// Ends the roll call for a request, if there is one. `present` gives the members that are known to have joined.
    pub(super) fn take(
        &mut self,
        request: OpId,
        present: impl FnOnce() -> HashSet<Peer>,
    ) -> Option<Attendance> {
        let place = self.0.iter().position(|call| call.request == request)?;
        let RollCall { question: Question { members, .. }, answers, .. } =
            self.0.swap_remove(place);
        let present = present();
        let is_absent = |&rank: &usize| {
            answers[rank] != Answer::Excused && !present.contains(&members.peer(rank))
        };
        let absent = (0..members.size()).filter(is_absent).collect();
        Some(Attendance { members, absent })
    }

    /// Forgets the roll calls of the requests that have ended meanwhile.
    pub(super) fn sweep(&mut self, requests: &RequestTable) {
        self.0.retain(|call| requests.find_open(call.request).is_some());
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Attendance {
    /// The error of the collective, at its deadline.
    pub(super) fn into_error(self, conn: &Connections) -> Error {
        let Some(&first) = self.absent.first() else { return Error::TIMED_OUT };
        let text =
            format!("the deadline passed, and {}", absentees(conn, &self.members, &self.absent));
        Error::of_absent(ErrorKind::TimedOut, text, self.absent).with_peer(self.members.peer(first))
    }
}
