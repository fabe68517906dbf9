//! Starts collectives, goes on with them as their steps end, and ends or fails them.

use super::{
    Admission,
    call::Call,
    execution::WithRequests,
    failure::Failure,
    group::{Cause, Group, GroupId, GroupTable, Made, Report, Usage},
    leftovers,
    run::{CollectiveRun, Runs},
    stages::{Outcome, Stage, Stages},
    standing::Standings,
};
use crate::{
    Envelope, Error, Peer, Result,
    buffer::Span,
    context::{Context, PendingWork},
    request::{CollectiveId, Owner, RequestIndex, State},
    tag::TagLayer,
};

/// What driving a run may change, borrowed for one call into the layer.
pub(super) struct Scheduler<'a> {
    pub(super) runs: &'a mut Runs,
    pub(super) groups: &'a mut GroupTable,
    pub(super) tag: &'a mut TagLayer,
    pub(super) cx: &'a mut Context,
}

impl Scheduler<'_> {
    pub(super) fn standings(&self) -> Standings<'_> {
        Standings { groups: self.groups, runs: self.runs }
    }

    /// Starts a call, or goes on with one that was begun as a repeat. `may_spin` tells that the caller would
    /// wait for it anyway.
    pub(super) fn start(
        &mut self,
        index: RequestIndex,
        call: Call,
        admission: Admission,
        may_spin: bool,
    ) {
        let group = &mut self.groups[call.group];
        let is_begun = group.started() > admission.number;
        let (id, mut run) = if is_begun {
            let id = group.running.find(admission.number).expect("a repeat that stops is listed");
            let mut run = self.runs.check_out(id).expect("nothing has driven it");
            run.call = call;
            (id, run)
        } else {
            let mut run = self.runs.recycle(call, admission.geometry);
            group.enter(run.digest);
            (self.enlist(&mut run), run)
        };
        run.request = Some(index);
        run.source = admission.has_source.then_some(admission.source);
        let request = &mut self.cx.requests[index];
        request.state = State::Collective(id);
        request.envelope = Envelope { len: request.span.len(), ..Envelope::NULL };
        self.drive(id, run, may_spin && !is_begun);
    }

    /// Lists a run as the collective that its group has counted last.
    fn enlist(&mut self, run: &mut CollectiveRun) -> CollectiveId {
        let id = self.runs.reserve();
        let group = &mut self.groups[run.call.group];
        run.number = group.started() - 1;
        run.history = group.history();
        run.request = None;
        run.stall = None;
        group.running.add(run.number, id);
        id
    }

    /// Lists the run of a repeat that has stopped at a step or failed, for [`start`](Self::start) to find.
    #[inline(never)]
    pub(super) fn suspend_repeat(&mut self, failure: Option<Box<Failure>>) {
        let mut run = self.runs.take_latest().expect("a repeat uses the latest run");
        let id = self.enlist(&mut run);
        if let Some(failure) = failure {
            self.fail_run(&mut run, *failure);
        }
        self.runs.check_in(id, run);
    }

    /// Goes on with the runs whose steps have ended.
    #[inline(never)]
    pub(super) fn resume(&mut self) {
        while let Some((id, mut step)) = self.cx.requests.wakeups.runs.pop_front() {
            let Some(mut run) = self.runs.check_out(id) else { continue };
            loop {
                let farewells = &self.groups[run.call.group].farewells;
                let has_failed = run.error.is_some();
                if let Some(step) = step
                    && let Err(failure) =
                        run.execution.step_ended(self.cx, step, farewells, has_failed)
                {
                    self.fail_run(&mut run, failure);
                }
                // Steps that have ended together need the run driven only once.
                let wakeups = &mut self.cx.requests.wakeups.runs;
                let Some((_, next)) = wakeups.pop_front_if(|(other, _)| *other == id) else {
                    break;
                };
                step = next;
            }
            self.drive(id, run, false);
        }
    }

    /// Goes on with a run as far as it can, and ends it or puts it back.
    fn drive(&mut self, id: CollectiveId, mut run: Box<CollectiveRun>, may_spin: bool) {
        let outcome = loop {
            if run.error.is_some() {
                let is_quiet = run.execution.is_quiet();
                break run.error.take_if(|_| is_quiet).map(Err);
            }
            if !matches!(run.stage, Stage::Start) {
                match run.execution.advance(self.tag, self.cx, WithRequests { run: id, may_spin }) {
                    Ok(true) => {}
                    Ok(false) => break None,
                    Err(failure) => {
                        self.fail_run(&mut run, failure);
                        continue;
                    }
                }
            }
            match (Stages { run: &mut run, groups: self.groups, cx: self.cx }).advance() {
                Outcome::Goes => {}
                Outcome::HeldUp => break None,
                Outcome::Released(name) => self.discard_channels(name),
                Outcome::Made(made) => {
                    let group = self.adopt(made);
                    self.cx.requests[run.request()].hold(group.into_made().into());
                    break Some(Ok(()));
                }
                Outcome::Ended(outcome) => break Some(outcome),
                Outcome::Failed(error) => self.fail_run(&mut run, Failure::local(error)),
            }
        };
        match outcome {
            None => self.runs.check_in(id, run),
            Some(outcome) => self.end(id, run, outcome),
        }
    }

    #[inline]
    fn end(&mut self, id: CollectiveId, mut run: Box<CollectiveRun>, outcome: Result<()>) {
        let group = run.call.group;
        Stages { run: &mut run, groups: self.groups, cx: self.cx }.release_group();
        if let Err(error) = outcome {
            if let Stage::Creating(creation) = &mut run.stage
                && let Some(name) = creation.release(self.groups)
            {
                self.discard_channels(name);
            }
            self.cx.requests[run.request()].error = Some(error);
            run.is_settled = false;
        }
        self.groups[group].running.remove(run.number);
        self.cx.requests.finish(run.request());
        self.runs.retire(id, run);
        self.tidy(group);
    }

    /// Changes a run that is not being driven, and has it driven in the next pass.
    fn interrupt(&mut self, id: CollectiveId, act: impl FnOnce(&mut Self, &mut CollectiveRun)) {
        if let Some(mut run) = self.runs.check_out(id) {
            act(self, &mut run);
            self.runs.check_in(id, run);
            self.cx.requests.wakeups.runs.push_back((id, None));
        }
    }

    /// Fails a run, and with it the later ones of its group, on every member.
    pub(super) fn fail(&mut self, id: CollectiveId, failure: Failure) {
        self.interrupt(id, |scheduler, run| scheduler.fail_run(run, failure));
    }

    #[cold]
    fn fail_run(&mut self, run: &mut CollectiveRun, failure: Failure) {
        if run.error.is_none() {
            let members = self.groups[run.call.group].members();
            let culprit = members.rank_of(failure.culprit(self.cx.me())).unwrap_or(members.rank());
            let absent = failure.error.absent().to_vec();
            run.abort(self.tag, self.cx, failure.error);
            let report = Report { from: run.number, cause: failure.cause, culprit, absent };
            self.revoke(run.call.group, report);
        }
    }

    /// Acts on what has been heard of a group while it was being made.
    pub(super) fn adopt(&mut self, made: Made) -> Group {
        if let Some((peer, report)) = made.failure {
            self.hear_report(peer, made.group.id().name(), report);
        }
        made.group
    }

    /// Revokes a group for the program.
    pub(super) fn revoke_explicitly(&mut self, group: GroupId) {
        let culprit = self.groups[group].members().rank();
        self.revoke(group, Report { from: 0, cause: Cause::Revoked, culprit, absent: Vec::new() });
    }

    /// Fails a group's collectives from the one that a report names on, here and on the other members.
    fn revoke(&mut self, group: GroupId, report: Report) {
        self.tag.receiver.set_wanted_channel(None);
        let is_explicit = report.cause == Cause::Revoked;
        let Some(condemned) = self.groups.revoke(&mut self.cx.conn, group, report) else { return };
        if is_explicit {
            self.end_messages(group, &condemned.error);
        }
        let ids: Vec<_> = self.groups[group].running.runs(condemned.numbers).collect();
        for id in ids {
            let error = condemned.error.clone();
            self.interrupt(id, |scheduler, run| run.abort(scheduler.tag, scheduler.cx, error));
        }
    }

    /// Fails the members' own messages on a group's channel, from now on.
    fn end_messages(&mut self, group: GroupId, error: &Error) {
        self.tag.sender.require_slow_checks();
        self.tag.receiver.require_slow_checks();
        self.cx.pending_work.insert(PendingWork::RECOVERY);
        let members = self.groups[group].members();
        let concerns = |peer| peer == Peer::NULL || members.rank_of(peer).is_some();
        self.tag.interrupt_channel(self.cx, group.messages(), concerns, error);
        self.discard_revoked(group);
    }

    /// Frees the messages that have come on the channels of a group, if the program has revoked it.
    pub(super) fn discard_revoked(&mut self, group: GroupId) {
        match self.groups.named(group.name()).and_then(|state| state.message_error()) {
            Some(_) if group.is_world() => leftovers::discard_of_world(self.tag, self.cx),
            Some(_) => self.discard(Usage::Messages, group.name()),
            None => return,
        }
        if self.groups[group].running.is_empty() {
            self.discard(Usage::Collectives, group.name());
        }
    }

    /// Handles a peer's news that the group with this name is revoked.
    pub(super) fn hear_report(&mut self, peer: Peer, name: u32, report: Report) {
        if let Some(group) = self.groups.hear_report(peer, name, &report) {
            self.revoke(group, report);
        }
    }

    /// Fails a run that this rank gives up. Its remaining steps then touch none of the program's memory.
    pub(super) fn stop(&mut self, id: CollectiveId, error: Error) {
        self.fail(id, Failure { error, cause: Cause::GaveUp });
        if let Some(run) = self.runs.get(id) {
            run.execution.end_steps(self.cx, |cx, step| self.tag.stop_step(cx, step));
        }
    }

    /// Gives the program the error of a run whose cancelled steps wait for a member that is busy elsewhere.
    /// The run goes on to its end with a request that nobody collects.
    pub(super) fn report_failure(&mut self, id: CollectiveId) {
        let Some(run) = self.runs.get(id) else { return };
        let index = run.request();
        let Some(error) = run.error.clone() else { return };
        if self.cx.requests[index].is_abandoned() {
            return;
        }
        self.stop(id, Error::CANCELLED);
        let Some(run) = self.runs.get_mut(id) else { return };
        let requests = &mut self.cx.requests;
        let heir = requests.open(Owner::Abandoned, Span::EMPTY, None);
        requests[heir].state = State::Collective(id);
        requests[heir].envelope = Envelope::NULL;
        run.request = Some(heir);
        requests.fail(index, error);
    }

    /// Notes that the program has dropped a group. It is freed once its collectives have ended.
    pub(super) fn drop_group(&mut self, id: GroupId) {
        self.tag.receiver.set_wanted_channel(None);
        self.groups[id].note_handle_dropped();
        if self.groups[id].is_dropped() {
            self.discard(Usage::Messages, id.name());
            self.tidy(id);
        }
    }

    /// Frees what a group that has been dropped or revoked no longer needs.
    #[inline]
    fn tidy(&mut self, id: GroupId) {
        let group = &self.groups[id];
        if !group.running.is_empty() {
            return;
        }
        if group.is_dropped() {
            self.groups.free(id);
            self.runs.forget(id);
        } else if group.started() < group.revoked_from() {
            // The collectives before any failure have yet to take their messages.
            return;
        }
        self.discard(Usage::Collectives, id.name());
    }

    pub(super) fn discard_channels(&mut self, name: u32) {
        self.discard(Usage::Messages, name);
        self.discard(Usage::Collectives, name);
    }

    #[cold]
    fn discard(&mut self, usage: Usage, name: u32) {
        let standings = Standings { groups: self.groups, runs: self.runs };
        leftovers::discard(standings, self.tag, self.cx, usage, name);
    }
}
