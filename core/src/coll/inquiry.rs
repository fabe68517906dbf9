//! Finds out why a collective has stalled, by asking the members that it waits for.
//!
//! Members that were called differently may wait for messages that nobody will send. The member that is
//! asked compares histories if it is in the same collective. Otherwise it tells whether it has anything more
//! to do in that one. Its answer follows its messages along an ordered link, so a step that is still
//! unmatched when "nothing more" arrives will never match. A slow member only delays its answer.

use std::time::{Duration, Instant};

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::{
    failure::Failure,
    group::{News, Standing},
    scheduler::Scheduler,
    standing::{CollectiveName, Standings},
};
use crate::{
    Peer,
    request::{CollectiveId, SendPhase, State},
};

/// The pause between a run's questions doubles up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// The work of one tick, which keeps a rank with very many stalled collectives nearly idle.
const RUNS_PER_TICK: usize = 2048;
const QUESTIONS_PER_TICK: usize = 512;

/// The timing of the questions about one run.
#[derive(Clone, Copy)]
pub(super) struct Stall {
    since: Instant,
    due: Instant,
}

/// The questions that a peer has been asked in one tick, and has not answered.
struct Unanswered {
    count: usize,
    asked_at: Instant,
}

#[derive(Default)]
pub(super) struct Inquiries {
    /// The runs that have yet to be looked at in this round. The next comes last.
    round: Vec<CollectiveId>,
    unanswered: HashMap<Peer, Unanswered>,
}

impl Inquiries {
    /// Asks about the runs that have lasted since an earlier tick, and reports those that have failed.
    pub(super) fn tick(&mut self, scheduler: &mut Scheduler<'_>, now: Instant) {
        if self.round.is_empty() {
            self.round.extend(scheduler.runs.ids());
            self.round.reverse();
        }
        let mut questions = 0;
        for _ in 0..RUNS_PER_TICK {
            let Some(id) = self.round.pop() else { return };
            let Some(run) = scheduler.runs.get_mut(id) else { continue };
            if run.error.is_some() {
                scheduler.report_failure(id);
                continue;
            }
            let stall = run.stall.get_or_insert(Stall { since: now, due: now });
            if stall.due < now {
                stall.due = now + (now - stall.since).min(LONGEST_PAUSE);
                questions += self.ask_about(scheduler, id, now);
            }
            if questions >= QUESTIONS_PER_TICK {
                return;
            }
        }
    }

    /// Returns how many members the run waits for.
    fn ask_about(
        &mut self,
        scheduler: &mut Scheduler<'_>,
        id: CollectiveId,
        now: Instant,
    ) -> usize {
        let Some(run) = scheduler.runs.get(id) else { return 0 };
        let name = CollectiveName { group: run.call.group.name(), number: run.number };
        let question = News::Question { number: run.number, history: run.history };
        let requests = &scheduler.cx.requests;
        let mut awaited: SmallVec<[Peer; 16]> = (run.execution.open_steps(requests))
            .map(|index| &requests[index])
            .filter(|step| is_unmatched_receive(&step.state) || is_unmatched_send(&step.state))
            .map(|step| step.envelope.peer)
            .collect();
        awaited.sort_unstable();
        awaited.dedup();
        for &peer in &awaited {
            if peer == scheduler.cx.me() {
                let standing =
                    scheduler.standings().towards(scheduler.tag, scheduler.cx, peer, name);
                conclude(scheduler, peer, name, standing);
            } else if scheduler.cx.conn.is_connected(peer) {
                let unanswered =
                    self.unanswered.entry(peer).or_insert(Unanswered { count: 0, asked_at: now });
                // Questions would pile up for a member that is computing.
                if unanswered.asked_at == now {
                    unanswered.count += 1;
                    question.send(&mut scheduler.cx.conn, peer, name.group);
                }
            }
        }
        awaited.len()
    }

    /// Handles an answer, which may also come unasked.
    pub(super) fn answered(
        &mut self,
        scheduler: &mut Scheduler<'_>,
        peer: Peer,
        name: CollectiveName,
        standing: Standing,
    ) {
        if let Some(unanswered) = self.unanswered.get_mut(&peer) {
            unanswered.count -= 1;
            if unanswered.count == 0 {
                self.forget(peer);
            }
        }
        conclude(scheduler, peer, name, standing);
    }

    /// Stops waiting for a peer's answers.
    pub(super) fn forget(&mut self, peer: Peer) {
        self.unanswered.remove(&peer);
    }
}

/// Handles the question of a peer that has this history.
pub(super) fn asked(scheduler: &mut Scheduler<'_>, peer: Peer, name: CollectiveName, history: u64) {
    if let Some((id, run)) = scheduler.standings().run_with(peer, name)
        && run.history != history
    {
        scheduler.fail(id, Failure::disagreement(&scheduler.cx.conn, peer));
    }
    let standings = Standings { groups: scheduler.groups, runs: scheduler.runs };
    standings.answer(scheduler.tag, scheduler.cx, peer, name);
}

/// Fails a run if it waits for something that `peer` will never do.
fn conclude(scheduler: &mut Scheduler<'_>, peer: Peer, name: CollectiveName, standing: Standing) {
    let Some((id, run)) = scheduler.standings().run_with(peer, name) else { return };
    let requests = &scheduler.cx.requests;
    let mut steps = run.execution.open_steps(requests).map(|index| &requests[index]);
    let is_stranded = standing != Standing::Active
        && steps.any(|step| step.envelope.peer == peer && strands(standing, &step.state));
    drop(steps);
    if is_stranded {
        let failure = if standing == Standing::Absent {
            Failure::absence(&scheduler.cx.conn, peer)
        } else {
            Failure::disagreement(&scheduler.cx.conn, peer)
        };
        scheduler.fail(id, failure);
    }
}

/// Whether a step in this state can never match, given the standing of its peer.
fn strands(standing: Standing, step: &State) -> bool {
    match standing {
        Standing::Active => false,
        Standing::SendsNoMore => is_unmatched_receive(step),
        Standing::ReceivesNoMore => is_unmatched_send(step),
        Standing::Finished | Standing::Absent => {
            is_unmatched_receive(step) || is_unmatched_send(step)
        }
    }
}

fn is_unmatched_receive(step: &State) -> bool {
    matches!(step, State::Posted)
}

fn is_unmatched_send(step: &State) -> bool {
    step.send().is_some_and(|send| match send.phase {
        SendPhase::Queued | SendPhase::AwaitingCts { .. } | SendPhase::Loopback => true,
        SendPhase::Eager { .. }
        | SendPhase::Streaming { .. }
        | SendPhase::Writing(_)
        | SendPhase::AwaitingFin => false,
    })
}
