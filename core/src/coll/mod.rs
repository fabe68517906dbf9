//! The collective layer: groups, and the operations of a whole group, which are made of tagged messages.
//!
//! A [`call`] is checked, and an algorithm is chosen for it ([`choice`], [`tuning`]). That writes a [`plan`]
//! ([`algorithms`]), as a user's [`schedule`] does. The [`scheduler`] takes the call's [`run`] through its
//! [`stages`], which are any poolings and then that plan, and [`execution`] takes each plan's steps.
//! Members that disagree find out by the [`digest`] in their messages, or by an [`inquiry`] when none comes. At a
//! deadline a [`roll_call`] finds those that are absent, and after a failure [`recovery`] lets the others go on.

#![forbid(unsafe_code)]

mod algorithms;
mod call;
mod choice;
mod digest;
mod execution;
mod failure;
mod group;
mod inquiry;
mod leftovers;
mod options;
mod plan;
mod recovery;
mod roll_call;
mod run;
mod schedule;
mod scheduler;
mod stages;
mod standing;
mod tuning;

use std::time::Instant;

use call::Geometry;
pub(crate) use call::{Call, Counts};
use execution::Marks;
use failure::Failure;
pub(crate) use group::Rule;
use group::{Cause, GroupTable, GroupUpdate, GroupUpdates, News, Subject, Usage};
pub use group::{Group, MAX_GROUPS, NewAgreement, NewGroup};
use inquiry::Inquiries;
pub(crate) use options::Selection;
pub use recovery::Agreement;
use recovery::Recovery;
pub(crate) use recovery::{Cut, RecoveryCall};
use roll_call::{Attendance, Question, RollCalls};
use run::Runs;
pub use schedule::{Part, Schedule};
use scheduler::Scheduler;
use standing::{CollectiveName, Standings};

pub use crate::reduce::Reduction;
use crate::{
    Channel, Envelope, Error, Peer, Result,
    buffer::Span,
    conn::{Connections, Frame, Violation},
    context::Context,
    reduce::Reducer,
    request::{CollectiveId, RequestIndex, State},
    tag::TagLayer,
};

pub(crate) struct Collectives {
    groups: GroupTable,
    runs: Runs,
    inquiries: Inquiries,
    updates: GroupUpdates,
    recovery: Recovery,
    roll_calls: RollCalls,
}

/// What the check of a call has found out. It is good until the next collective starts.
#[derive(Clone, Copy)]
pub struct Admission {
    geometry: Geometry,
    source: Span,
    has_source: bool,
    /// The call's place among its group's collectives. If the group has counted that one by the time that the
    /// call is started, [`Collectives::repeat`] has begun it.
    number: u64,
}

impl Admission {
    /// Adds the source whose length was checked.
    #[inline(always)]
    pub(crate) fn with_source(self, source: Span) -> Self {
        Self { source, has_source: true, ..self }
    }
}

/// Whether a channel is the one that a group other than the world has for its members' own messages.
#[inline(always)]
pub(crate) fn is_group_message_channel(channel: Channel) -> bool {
    matches!(Usage::of(channel), Some((Usage::Messages, _)))
}

impl Collectives {
    pub(crate) fn new(cx: &Context) -> Self {
        Self {
            groups: GroupTable::new(
                cx.me(),
                cx.conn.peers().ranks(),
                &cx.drops,
                cx.conn.board().clone(),
            ),
            runs: Runs::default(),
            inquiries: Inquiries::default(),
            updates: GroupUpdates::default(),
            recovery: Recovery::default(),
            roll_calls: RollCalls::default(),
        }
    }

    #[inline(always)]
    fn scheduler<'a>(&'a mut self, tag: &'a mut TagLayer, cx: &'a mut Context) -> Scheduler<'a> {
        Scheduler { runs: &mut self.runs, groups: &mut self.groups, tag, cx }
    }

    #[inline(always)]
    fn recovery<'a>(
        &'a mut self,
        tag: &'a mut TagLayer,
        cx: &'a mut Context,
    ) -> (&'a mut Recovery, Scheduler<'a>) {
        (&mut self.recovery, Scheduler { runs: &mut self.runs, groups: &mut self.groups, tag, cx })
    }

    /// The program's handle of the whole job, which must be made only once.
    pub(crate) fn world(&self) -> Group {
        self.groups.world()
    }

    /// Refuses a call that could not start, given the length of its buffer and its source, if it has one.
    #[inline(always)]
    pub(crate) fn check(
        &self,
        call: &Call,
        sink: usize,
        source: Option<usize>,
    ) -> Result<Admission> {
        let group = self.groups.get(call.group)?;
        let geometry = call.check(group.members(), sink, source)?;
        Ok(Admission { geometry, source: Span::EMPTY, has_source: false, number: group.started() })
    }

    /// Notes that a call has been prepared, and so may start at any later time.
    pub(crate) fn note_prepared(&mut self, call: &Call) {
        self.groups[call.group].note_prepared();
    }

    /// Carries out a blocking call that is like a recent one by that one's plan, for as long as no step needs
    /// a request. Returns whether that has ended it. If not, [`start`](Self::start) must come next.
    #[inline(always)]
    pub(crate) fn repeat(
        &mut self,
        tag: &mut TagLayer,
        cx: &mut Context,
        call: &Call,
        admission: &Admission,
        sink: &Span,
    ) -> bool {
        let group = &mut self.groups[call.group];
        if group.is_revoked() || group.is_held_up() {
            return false;
        }
        let Some(key) = call.plan_key(&admission.geometry) else { return false };
        let Some(run) = self.runs.settled(key) else { return false };
        let number = group.enter(run.digest);
        let execution = &mut run.execution;
        execution.rewind(Marks { number, plans: 1, signature: group.history() });
        execution.workspace.bind(sink, &admission.source);
        // The plan keeps its kernel, but never a function of the program's.
        let has_function = call.combiner.is_function();
        if has_function {
            execution.workspace.set_reducer(call.combiner.reducer());
        }
        if let Err(failure) = execution.advance_at_once(tag, cx) {
            self.scheduler(tag, cx).suspend_repeat(failure);
            return false;
        }
        if has_function {
            execution.workspace.set_reducer(Reducer::None);
        }
        true
    }

    /// Starts a call that has passed its check. `may_spin` tells that the caller would wait for it anyway.
    #[inline(never)]
    pub(crate) fn start(
        &mut self,
        tag: &mut TagLayer,
        cx: &mut Context,
        index: RequestIndex,
        call: Call,
        admission: Admission,
        may_spin: bool,
    ) {
        self.scheduler(tag, cx).start(index, call, admission, may_spin);
    }

    /// Goes on with the collectives whose steps have ended, and returns whether there were any.
    #[inline(always)]
    pub(crate) fn resume(&mut self, tag: &mut TagLayer, cx: &mut Context) -> bool {
        let has_wakeups = !cx.requests.wakeups.runs.is_empty();
        if has_wakeups {
            self.scheduler(tag, cx).resume();
        }
        has_wakeups
    }

    /// Asks for a collective to end as cancelled, which fails it on the other members. An agreement goes on.
    pub(crate) fn cancel(&mut self, tag: &mut TagLayer, cx: &mut Context, index: RequestIndex) {
        if let State::Collective(run) = cx.requests[index].state {
            self.scheduler(tag, cx).fail(run, Failure::CANCELLED);
        } else {
            self.stop(tag, cx, index);
        }
    }

    /// Fails a collective, after which its remaining steps touch none of the program's memory. An agreement goes on
    /// without its caller. Returns the error, which names the absent members if there has been a roll call.
    pub(crate) fn stop(
        &mut self,
        tag: &mut TagLayer,
        cx: &mut Context,
        index: RequestIndex,
    ) -> Error {
        let attendance = self.end_roll_call(tag, cx, index);
        let error =
            attendance.map_or(Error::CANCELLED, |attendance| attendance.into_error(&cx.conn));
        if let State::Collective(run) = cx.requests[index].state {
            self.scheduler(tag, cx).stop(run, error.clone());
        } else if let State::Agreeing(key) = cx.requests[index].state {
            let (recovery, mut scheduler) = self.recovery(tag, cx);
            recovery.detach(&mut scheduler, key, index, error.clone());
        }
        error
    }

    /// Handles a `Group` frame.
    pub(crate) fn frame_arrived(
        &mut self,
        tag: &mut TagLayer,
        cx: &mut Context,
        frame: Frame<'_>,
    ) -> Result<(), Violation> {
        let peer = frame.peer;
        let most_words = |key| self.recovery.most_words(&self.groups, key);
        let Some(update) = self.updates.take(frame, most_words)? else { return Ok(()) };
        let Self { groups, runs, inquiries, recovery, .. } = self;
        let scheduler = &mut Scheduler { runs, groups, tag, cx };
        if update.subject as u8 >= Subject::Ask as u8 {
            return recovery.hear(scheduler, peer, &update);
        }
        let (group, news) = News::read(&update).ok_or(GroupUpdate::NONSENSE)?;
        match news {
            News::Revoked(report) => scheduler.hear_report(peer, group, report),
            News::Question { number, history } => {
                inquiry::asked(scheduler, peer, CollectiveName { group, number }, history);
            }
            News::Answer { number, standing } => {
                inquiries.answered(scheduler, peer, CollectiveName { group, number }, standing);
            }
            News::Farewell { finished } => groups.hear_farewell(peer, group, finished),
        }
        Ok(())
    }

    /// Refuses a message that has joined the unexpected queue, if its group can no longer receive it.
    pub(crate) fn review_unexpected(
        &mut self,
        tag: &mut TagLayer,
        cx: &mut Context,
        envelope: Envelope,
    ) {
        leftovers::review(Standings { groups: &self.groups, runs: &self.runs }, tag, cx, &envelope);
    }

    /// Refuses a new receive or probe on the channel of a dropped group, whose messages are being discarded.
    pub(crate) fn check_channel(&self, channel: Channel) -> Result<()> {
        if let Some((Usage::Messages, name)) = Usage::of(channel)
            && self.groups.named(name).is_none_or(|group| group.is_dropped())
        {
            return Err(Error::invalid(
                "the channel's group has been dropped, or belongs to another endpoint; keep the `Group` for as long as its channel is used",
            ));
        }
        Ok(())
    }

    /// Refuses a message on the channel of a group that the program has revoked. The null peer stands for any source.
    #[inline]
    pub(crate) fn check_revoked(&self, channel: Channel, peer: Peer) -> Result<()> {
        self.groups.message_error(channel, peer).map_or(Ok(()), Err)
    }

    /// Cleans up after the groups whose handles have been dropped.
    pub(crate) fn take_dropped(&mut self, tag: &mut TagLayer, cx: &mut Context) {
        for group in self.groups.take_dropped() {
            let (recovery, mut scheduler) = self.recovery(tag, cx);
            scheduler.drop_group(group);
            recovery.group_dropped(&mut scheduler, group);
        }
    }

    /// Notes that a connection has been made.
    pub(crate) fn peer_connected(&mut self, cx: &mut Context, peer: Peer) {
        self.groups.tell_newcomer(&mut cx.conn, peer);
    }

    /// Notes that a peer is lost or has begun to close, and that the receives which name it have been failed.
    pub(crate) fn peer_lost(&mut self, tag: &mut TagLayer, cx: &mut Context, peer: Peer) {
        self.inquiries.forget(peer);
        if cx.conn.link(peer).is_none() {
            self.updates.forget(peer);
            if !tag.receiver.is_closing() {
                self.groups.peer_lost(&mut cx.conn, peer);
            }
        }
        let (recovery, mut scheduler) = self.recovery(tag, cx);
        recovery.peer_gone(&mut scheduler, peer);
    }

    /// Tells the other ranks how many collectives this one has finished. It must come before the shutdown
    /// that fails their receives.
    pub(crate) fn bid_farewell(&mut self, tag: &mut TagLayer, cx: &mut Context) {
        self.groups.bid_farewell(&mut cx.conn);
        let (recovery, mut scheduler) = self.recovery(tag, cx);
        recovery.close(&mut scheduler);
    }

    /// Whether [`tick`](Self::tick) has anything to look after.
    pub(crate) fn wants_ticks(&self) -> bool {
        !self.runs.is_empty() || self.recovery.wants_ticks() || !self.roll_calls.is_empty()
    }

    /// Asks about the collectives that have stalled.
    pub(crate) fn tick(&mut self, tag: &mut TagLayer, cx: &mut Context, now: Instant) {
        self.roll_calls.sweep(&cx.requests);
        let Self { groups, runs, inquiries, recovery, .. } = self;
        let scheduler = &mut Scheduler { runs, groups, tag, cx };
        inquiries.tick(scheduler, now);
        recovery.tick(scheduler, now);
    }

    /// What a stall report calls a run.
    pub(crate) fn describe_run(&self, id: CollectiveId) -> String {
        let Some(run) = self.runs.get(id) else { return "a collective".to_owned() };
        let group = self.groups.describe(run.call.group.name());
        format!("collective {} of {group} ({})", run.number + 1, run.call.name())
    }

    /// What a stall report calls the group that has a channel, and whether that is for its collectives.
    pub(crate) fn describe_channel(&self, channel: Channel) -> Option<(String, bool)> {
        let (usage, name) = Usage::of(channel)?;
        Some((self.groups.describe(name), usage == Usage::Collectives))
    }
}

/// What a program does about failures.
impl Collectives {
    pub(crate) fn check_recovery(
        &self,
        conn: &Connections,
        recovery_call: &RecoveryCall,
    ) -> Result<()> {
        self.recovery.check(&self.groups, conn, recovery_call)
    }

    pub(crate) fn start_recovery(
        &mut self,
        tag: &mut TagLayer,
        cx: &mut Context,
        index: RequestIndex,
        recovery_call: RecoveryCall,
    ) {
        let (recovery, mut scheduler) = self.recovery(tag, cx);
        recovery.start(&mut scheduler, index, recovery_call);
    }

    /// The peers that agreements need cut off, after which [`resume_agreements`](Self::resume_agreements) must come.
    pub(crate) fn take_cuts(&mut self) -> Vec<(Peer, Cut)> {
        self.recovery.take_cuts()
    }

    pub(crate) fn resume_agreements(&mut self, tag: &mut TagLayer, cx: &mut Context) {
        let (recovery, mut scheduler) = self.recovery(tag, cx);
        recovery.resume(&mut scheduler);
    }

    /// The ranks of a group that are known here to have failed, in order.
    pub(crate) fn failed_members(&self, conn: &Connections, group: &Group) -> Result<Vec<usize>> {
        let state = self.groups.get(group.id())?;
        let members = state.members();
        let lost =
            (0..members.size()).filter(|&rank| conn.peers().lost(members.peer(rank)).is_some());
        let reported = state.report().filter(|it| it.cause == Cause::Lost).map(|it| it.culprit);
        let mut ranks =
            Vec::from_iter(lost.chain(reported).chain(self.recovery.suspects(group.id())));
        ranks.retain(|&rank| rank != members.rank());
        ranks.sort_unstable();
        ranks.dedup();
        Ok(ranks)
    }

    /// Starts or goes on with the roll call of a collective or an agreement that has not failed. Returns whether any
    /// member has yet to answer.
    pub(crate) fn call_roll(&mut self, cx: &mut Context, index: RequestIndex) -> bool {
        let question = if let State::Collective(run) = cx.requests[index].state {
            self.runs.get(run).filter(|run| run.error.is_none()).map(|run| Question {
                members: self.groups[run.call.group].members().clone(),
                key: run.call.group.name().into(),
                number: run.number,
            })
        } else {
            self.recovery.question(&cx.requests, index)
        };
        question.is_some_and(|question| {
            self.roll_calls.poll(&mut cx.conn, cx.requests[index].id(), question)
        })
    }

    /// Takes the number that a peer's board has under a key.
    pub(crate) fn board_value_arrived(&mut self, peer: Peer, key: u64, value: u64) {
        self.roll_calls.hear(peer, key, value);
    }

    /// Ends a roll call, and returns the ranks that are absent.
    pub(crate) fn take_absent(
        &mut self,
        tag: &TagLayer,
        cx: &Context,
        index: RequestIndex,
    ) -> Vec<usize> {
        self.end_roll_call(tag, cx, index).map(|attendance| attendance.absent).unwrap_or_default()
    }

    fn end_roll_call(
        &mut self,
        tag: &TagLayer,
        cx: &Context,
        index: RequestIndex,
    ) -> Option<Attendance> {
        let request = &cx.requests[index];
        self.roll_calls.take(request.id(), || {
            let State::Collective(run) = request.state else {
                return self.recovery.excused(&cx.requests, index);
            };
            self.runs.get(run).map(|run| run.present(tag, cx)).unwrap_or_default()
        })
    }

    /// What a stall report says of an agreement.
    pub(crate) fn describe_agreement(&self, cx: &Context, index: RequestIndex) -> String {
        self.recovery.describe(&cx.conn, &cx.requests, index)
    }
}
