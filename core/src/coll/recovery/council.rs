//! The consensus of one set of members, and the calls that take their turns at it.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use hashbrown::HashSet;

use super::{
    Cut,
    consensus::{Consensus, Message, Suspect, Value},
    task::{Goal, Step},
    wire::Links,
};
use crate::{
    Error, ErrorKind, Peer, Result,
    buffer::Owned,
    coll::{group::Members, roll_call::Question, scheduler::Scheduler},
    conn::Connections,
    context::PendingWork,
    request::{RequestIndex, RequestTable},
};

/// The pause between a stalled agreement's questions doubles up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

struct Task {
    goal: Goal,
    /// Its place among the council's calls.
    number: u64,
    /// Absent once its caller has stopped waiting. The other members still need its votes.
    request: Option<RequestIndex>,
}

/// Whether members are to be cut off before the council goes on.
enum Cutting {
    No,
    /// For this decision. The list is absent once the worker has had it.
    Suspects(Value, Option<Vec<u32>>),
    /// This member is excluded, and is to cut off all the others.
    Everyone,
    /// This member has cut off all the others.
    Done,
}

struct Stall {
    instance: u64,
    since: Instant,
    due: Instant,
}

pub(super) struct Council {
    key: u64,
    /// In the order by which the consensus knows them.
    members: Arc<Members>,
    /// In the program's order, which is another only while a group is being formed.
    listed: Arc<Members>,
    consensus: Consensus,
    /// Oldest first. Only that one votes.
    tasks: VecDeque<Task>,
    /// The last task, if it has ended without a caller, with its outcome.
    unclaimed: Option<(Goal, Result<Owned>)>,
    /// How many tasks there have been. It is on the board.
    started: Arc<AtomicU64>,
    cutting: Cutting,
    stall: Option<Stall>,
}

fn excluded() -> Error {
    let text = "the group's other members have taken this one for lost, and have gone on without it; it is cut off from them";
    Error::new(ErrorKind::Excluded, text)
}

fn finish(requests: &mut RequestTable, index: RequestIndex, outcome: Result<Owned>) {
    match outcome {
        Ok(made) => {
            requests[index].hold(made.into());
            requests.finish(index);
        }
        Err(error) => requests.fail(index, error),
    }
}

impl Council {
    pub(super) fn new(
        conn: &mut Connections,
        key: u64,
        members: Arc<Members>,
        listed: Arc<Members>,
    ) -> Self {
        let mut council = Self {
            key,
            consensus: Consensus::new(members.rank() as u32, members.size() as u32),
            tasks: VecDeque::new(),
            unclaimed: None,
            started: conn.board().publish(key),
            cutting: Cutting::No,
            stall: None,
            members,
            listed,
        };
        let is_gone = |&rank: &u32| {
            let peer = council.members.peer(rank as usize);
            conn.peers().lost(peer).is_some()
                || conn.link(peer).is_some_and(|link| link.is_closing())
        };
        let gone = (0..council.members.size() as u32).filter(is_gone).collect();
        council.note_gone(conn, gone);
        council
    }

    pub(super) fn members(&self) -> &Arc<Members> {
        &self.members
    }

    pub(super) fn listed(&self) -> &Members {
        &self.listed
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.tasks.is_empty()
    }

    /// Whether a formation that has lost its caller may yet give a group to the next, or has one for it.
    pub(super) fn may_be_resumed(&self, conn: &Connections) -> bool {
        // Members that have their group have left the council, so being a suspect says nothing of them.
        let is_there = |peer| peer != conn.me() && conn.peers().lost(peer).is_none();
        self.is_busy() && self.suspects().next().is_none()
            || matches!(self.unclaimed, Some((_, Ok(_)))) && self.members.peers().any(is_there)
    }

    /// Whether any caller waits for it.
    pub(super) fn is_awaited(&self) -> bool {
        self.tasks.iter().any(|task| task.request.is_some())
    }

    pub(super) fn is_cutting(&self) -> bool {
        matches!(self.cutting, Cutting::Suspects(..) | Cutting::Everyone)
    }

    /// The ranks that it suspects.
    pub(super) fn suspects(&self) -> impl Iterator<Item = usize> {
        self.consensus.view().iter().map(|suspect| suspect.rank as usize)
    }

    /// Lets the consensus send, and then tells it of the receivers that have gone.
    #[inline]
    fn step(&mut self, conn: &mut Connections, act: impl FnOnce(&mut Consensus, &mut Links<'_>)) {
        let mut links = Links { conn, members: &self.members, key: self.key, gone: Vec::new() };
        act(&mut self.consensus, &mut links);
        let gone = links.gone;
        if !gone.is_empty() {
            self.note_gone(conn, gone);
        }
    }

    /// Notes that some members are lost or closing.
    #[cold]
    pub(super) fn note_gone(&mut self, conn: &mut Connections, mut ranks: Vec<u32>) {
        while !ranks.is_empty() {
            ranks.retain(|&rank| !self.consensus.suspects(rank));
            let mut suspects = Vec::new();
            for rank in ranks {
                let loss = conn.peers().lost(self.members.peer(rank as usize));
                if loss.as_ref().is_some_and(Error::is_eviction) {
                    return self.consensus.exclude();
                }
                suspects.push(Suspect { rank, has_left: loss.is_none() });
            }
            let mut links = Links { conn, members: &self.members, key: self.key, gone: Vec::new() };
            self.consensus.suspect(&suspects, &mut links);
            ranks = links.gone;
        }
    }

    /// Starts a call. It takes the place of the last one, if that was alike and has lost its caller.
    pub(super) fn start(&mut self, scheduler: &mut Scheduler<'_>, index: RequestIndex, goal: Goal) {
        if let Some((last, outcome)) = self.unclaimed.take()
            && last.is_like(&goal)
        {
            return finish(&mut scheduler.cx.requests, index, outcome);
        }
        match self.tasks.back_mut() {
            Some(last) if last.request.is_none() && last.goal.is_like(&goal) => {
                last.request = Some(index)
            }
            Some(_) | None => {
                let number = self.started.load(Ordering::Relaxed);
                self.started.store(number + 1, Ordering::Relaxed);
                self.tasks.push_back(Task { goal, number, request: Some(index) });
            }
        }
        self.drive(scheduler);
    }

    pub(super) fn receive(&mut self, scheduler: &mut Scheduler<'_>, from: usize, message: Message) {
        self.step(&mut scheduler.cx.conn, |consensus, links| {
            consensus.receive(from as u32, message, links)
        });
        if self.consensus.is_excluded() && matches!(self.cutting, Cutting::No) {
            // The sender may be waiting for this member.
            self.cut(scheduler, Cutting::Everyone);
        }
        self.drive(scheduler);
    }

    fn cut(&mut self, scheduler: &mut Scheduler<'_>, cutting: Cutting) {
        self.cutting = cutting;
        scheduler.cx.pending_work.insert(PendingWork::RECOVERY);
    }

    /// Goes on with the tasks as far as it can.
    pub(super) fn drive(&mut self, scheduler: &mut Scheduler<'_>) {
        while let Some(task) = self.tasks.front_mut() {
            match self.cutting {
                Cutting::No => {}
                Cutting::Suspects(..) | Cutting::Everyone => return,
                Cutting::Done => {
                    task.goal.release(scheduler);
                    self.end_oldest(scheduler, Err(excluded()));
                    continue;
                }
            }
            if let Some(mut decision) = self.consensus.take_decision() {
                let peers = scheduler.cx.conn.peers();
                decision
                    .to_cut
                    .retain(|&rank| peers.lost(self.members.peer(rank as usize)).is_none());
                if decision.to_cut.is_empty() {
                    self.conclude(scheduler, decision.value);
                } else {
                    self.cut(scheduler, Cutting::Suspects(decision.value, Some(decision.to_cut)));
                }
            } else if self.consensus.is_excluded() {
                self.cut(scheduler, Cutting::Everyone);
            } else if self.consensus.has_voted() {
                return;
            } else {
                let vote = task.goal.first_vote(scheduler);
                self.step(&mut scheduler.cx.conn, |consensus, links| consensus.vote(vote, links));
            }
        }
    }

    fn conclude(&mut self, scheduler: &mut Scheduler<'_>, mut value: Value) {
        let Some(task) = self.tasks.front_mut() else { return };
        let peers = value.failed.iter().map(|&rank| self.members.peer(rank as usize));
        value.failed = peers.filter_map(|peer| Some(self.listed.rank_of(peer)? as u32)).collect();
        value.failed.sort_unstable();
        match task.goal.advance(scheduler, &self.listed, value) {
            Step::Vote(vote) => {
                self.step(&mut scheduler.cx.conn, |consensus, links| consensus.vote(vote, links))
            }
            Step::Done(outcome) => self.end_oldest(scheduler, outcome),
        }
    }

    fn end_oldest(&mut self, scheduler: &mut Scheduler<'_>, outcome: Result<Owned>) {
        let Some(Task { goal, request, .. }) = self.tasks.pop_front() else { return };
        if let Goal::Shrink(_) = goal {
            // Members may have gone on sending until they heard of a revocation.
            scheduler.discard_revoked(self.members.id());
        }
        match request {
            Some(index) => finish(&mut scheduler.cx.requests, index, outcome),
            None if self.tasks.is_empty() => self.unclaimed = Some((goal, outcome)),
            None => {}
        }
    }

    /// Adds the peers that the worker is to cut off. [`resume`](Self::resume) must follow.
    pub(super) fn list_cuts(&mut self, cuts: &mut Vec<(Peer, Cut)>) {
        match &mut self.cutting {
            Cutting::Suspects(_, ranks) => {
                let peers =
                    ranks.take().into_iter().flatten().map(|rank| self.members.peer(rank as usize));
                cuts.extend(peers.map(|peer| (peer, Cut::Evict)));
            }
            Cutting::Everyone => {
                let me = self.members.peer(self.members.rank());
                cuts.extend(
                    self.members
                        .peers()
                        .filter(|&peer| peer != me)
                        .map(|peer| (peer, Cut::Withdraw)),
                );
                self.cutting = Cutting::Done;
            }
            Cutting::No | Cutting::Done => {}
        }
    }

    /// Goes on, once the worker has cut off the peers that were listed.
    pub(super) fn resume(&mut self, scheduler: &mut Scheduler<'_>) {
        if let Cutting::Suspects(_, None) = self.cutting
            && let Cutting::Suspects(value, _) = std::mem::replace(&mut self.cutting, Cutting::No)
        {
            self.conclude(scheduler, value);
        }
        self.drive(scheduler);
    }

    /// Fails a call whose caller stops waiting. Its task goes on.
    pub(super) fn detach(
        &mut self,
        requests: &mut RequestTable,
        index: RequestIndex,
        error: Error,
    ) {
        if let Some(task) = self.tasks.iter_mut().find(|task| task.request == Some(index)) {
            task.request = None;
            requests.fail(index, error);
        }
    }

    /// Takes no further part, and cancels its calls.
    pub(super) fn dissolve(mut self, scheduler: &mut Scheduler<'_>) {
        let conn = &mut scheduler.cx.conn;
        conn.board().remove(self.key);
        self.consensus.leave(&mut Links {
            conn,
            members: &self.members,
            key: self.key,
            gone: Vec::new(),
        });
        for mut task in self.tasks.drain(..) {
            task.goal.release(scheduler);
            if let Some(index) = task.request {
                scheduler.cx.requests.fail(index, Error::CANCELLED);
            }
        }
    }

    /// Asks the neighbours again, if an instance has lasted since an earlier tick.
    pub(super) fn tick(&mut self, scheduler: &mut Scheduler<'_>, now: Instant) {
        let instance = self.consensus.instance();
        self.stall.take_if(|stall| stall.instance != instance);
        let stall = self.stall.get_or_insert(Stall { instance, since: now, due: now });
        if stall.due >= now || !self.consensus.has_voted() || self.consensus.is_excluded() {
            return;
        }
        stall.due = now + (now - stall.since).min(LONGEST_PAUSE);
        self.step(&mut scheduler.cx.conn, |consensus, links| {
            for rank in consensus.neighbours() {
                let link = links.conn.link(links.members.peer(rank as usize));
                // Questions would pile up for a member that is computing.
                if link.is_none_or(|link| link.queued_control_frames() == 0) {
                    consensus.ask_again(rank, links);
                }
            }
        });
        self.drive(scheduler);
    }

    fn task_of(&self, index: RequestIndex) -> Option<&Task> {
        self.tasks.iter().find(|task| task.request == Some(index))
    }

    /// What a roll call for one of its calls asks.
    pub(super) fn question(&self, index: RequestIndex) -> Option<Question> {
        Some(Question {
            members: self.listed.clone(),
            key: self.key,
            number: self.task_of(index)?.number,
        })
    }

    /// The members that a roll call must not name: those that have voted, and those that are not waited for.
    pub(super) fn excused(&self) -> HashSet<Peer> {
        let voters = self.consensus.contributors().map(|rank| rank as usize);
        voters.chain(self.suspects()).map(|rank| self.members.peer(rank)).collect()
    }

    /// What a stall report says of one of its calls.
    pub(super) fn describe(&self, conn: &Connections, index: RequestIndex) -> String {
        let what = self.task_of(index).map_or("an agreement", |task| task.goal.name());
        let names =
            self.consensus.neighbours().map(|rank| conn.name(self.members.peer(rank as usize)));
        let size = self.members.size();
        format!(
            "{what} among {size} ranks, in which it talks to {}",
            Vec::from_iter(names).join(", ")
        )
    }
}
