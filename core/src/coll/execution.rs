//! The interpreter of a plan. Each send and receive that cannot end at once is a request of its own.

use hashbrown::HashSet;

use super::{
    failure::Failure,
    group::Farewells,
    plan::{PlanStep, StepPlan},
};
use crate::{
    Channel, Envelope, Level, Match, OpId, Peer, Tag,
    buffer::{Extent, Span, Workspace},
    context::Context,
    reduce::Fusion,
    request::{CollectiveId, Owner, RequestIndex, RequestTable, Step, StepId},
    tag::{TagLayer, try_send},
};

/// The bits of a tag below the number of its collective, which count that one's plans.
const PLAN_BITS: u32 = u16::BITS;

/// The number of the collective that a message with this tag belongs to.
pub(super) fn number_in(tag: Tag) -> u64 {
    tag.bits() >> PLAN_BITS
}

/// What marks all the messages of one execution of a plan.
#[derive(Clone, Copy)]
pub(super) struct Marks {
    /// The collective's place among those of its group.
    pub(super) number: u64,
    /// How many plans the collective has had, with this one.
    pub(super) plans: u16,
    /// The header data, by which members that were called differently find out.
    pub(super) signature: u64,
}

/// How a send or a receive that cannot end at once is dealt with. The interpreter is compiled for each way.
pub(super) trait Mode: Copy {
    /// The run that owns the requests, unless none may be opened.
    fn owner(self) -> Option<CollectiveId>;

    /// Whether the caller would wait for a message anyway.
    fn may_spin(self) -> bool;
}

/// A blocking call that has no request of its own stops at such a step. Its plan must have been carried out
/// before, so that it has its scratch memory.
#[derive(Clone, Copy)]
struct AtOnce;

impl Mode for AtOnce {
    #[inline(always)]
    fn owner(self) -> Option<CollectiveId> {
        None
    }

    #[inline(always)]
    fn may_spin(self) -> bool {
        true
    }
}

/// A run that is in the table opens a request for it.
#[derive(Clone, Copy)]
pub(super) struct WithRequests {
    pub(super) run: CollectiveId,
    pub(super) may_spin: bool,
}

impl Mode for WithRequests {
    #[inline(always)]
    fn owner(self) -> Option<CollectiveId> {
        Some(self.run)
    }

    #[inline(always)]
    fn may_spin(self) -> bool {
        self.may_spin
    }
}

/// A plan, its memory, and how far it has been carried out.
#[derive(Default)]
pub(super) struct Execution {
    pub(super) plan: StepPlan,
    pub(super) workspace: Workspace,
    channel: Channel,
    tag: Tag,
    signature: u64,
    /// The position of the first step that has not been taken.
    next: usize,
    /// How many of each are under way.
    sends: usize,
    receives: usize,
    /// The requests of its steps since none was last under way. Some may have ended.
    opened: Vec<OpId>,
}

impl Execution {
    pub(super) fn set_channel(&mut self, channel: Channel) {
        self.channel = channel;
    }

    /// Goes back to the first step. None may be under way.
    #[inline(always)]
    pub(super) fn rewind(&mut self, marks: Marks) {
        self.tag = Tag::new(marks.number << PLAN_BITS | u64::from(marks.plans));
        self.signature = marks.signature;
        self.next = 0;
    }

    /// Whether none of its steps is under way.
    #[inline(always)]
    pub(super) fn is_quiet(&self) -> bool {
        self.sends + self.receives == 0
    }

    /// The requests of its sends and receives that have not ended.
    pub(super) fn open_steps(&self, requests: &RequestTable) -> impl Iterator<Item = RequestIndex> {
        self.opened.iter().filter_map(|&id| requests.find_open(id))
    }

    /// The members whose messages have matched, since the plan was started.
    pub(super) fn heard_from(&self, requests: &RequestTable) -> HashSet<Peer> {
        let unmatched = self.open_steps(requests).map(|index| &requests[index]);
        let unmatched: HashSet<_> = unmatched
            .filter(|request| request.state.is_unmatched())
            .filter_map(|request| Some(request.step()?.id.position as usize))
            .collect();
        let taken = self.plan.steps.iter().take(self.next).enumerate();
        let sources = taken.filter_map(|(position, step)| match *step {
            PlanStep::Receive { from, .. } | PlanStep::Absorb { from, .. } => {
                (!unmatched.contains(&position)).then_some(from)
            }
            _ => None,
        });
        sources.collect()
    }

    /// The steps that are under way or to come.
    pub(super) fn unfinished_steps(
        &self,
        requests: &RequestTable,
    ) -> impl Iterator<Item = PlanStep> {
        let open = self.open_steps(requests).filter_map(|index| requests[index].step());
        let open = open.map(|step| self.plan.steps[step.id.position as usize]);
        open.chain(self.plan.steps[self.next..].iter().copied())
    }

    /// Takes the steps that need no more waiting, and returns whether the plan has been carried out.
    #[inline(always)]
    pub(super) fn advance(
        &mut self,
        tag: &mut TagLayer,
        cx: &mut Context,
        mode: impl Mode,
    ) -> Result<bool, Failure> {
        // This is a constant, and without it nothing can be under way.
        let opens = mode.owner().is_some();
        let mut position = if opens { self.next } else { 0 };
        if opens && position == 0 {
            self.find_scratch(cx).map_err(Failure::local)?;
        }
        while let Some(step) = self.plan.steps.get(position) {
            let id = mode.owner().map(|run| StepId { run, position: position as u32 });
            let is_taken = match *step {
                PlanStep::Send { to, data } => self.send(tag, cx, id, to, data),
                PlanStep::Receive { from, into, is_awaited } => {
                    let spins = is_awaited && mode.may_spin() && !(opens && self.receives > 0);
                    spins && self.try_receive_without_request(tag, cx, from, into)?
                        || self.post_receive(tag, cx, id, from, into, None)?
                }
                PlanStep::Absorb { from, spare, sum } => {
                    self.post_receive(tag, cx, id, from, spare, Some(sum))?
                }
                PlanStep::Copy { from, to } => {
                    let workspace = &mut self.workspace;
                    if opens && workspace.is_shared(to) && !workspace.is_shared(from) {
                        let (payload, room) = workspace.sides(from, to);
                        cx.conn.copy_for_peers(payload, room);
                    } else {
                        workspace.copy(from, to);
                    }
                    true
                }
                PlanStep::Combine { left, right } => {
                    self.workspace.combine(left, right).map_err(Failure::local)?;
                    true
                }
                PlanStep::AwaitReceives => !opens || self.receives == 0,
                PlanStep::AwaitAll => !opens || self.is_quiet(),
            };
            if !is_taken {
                self.next = position;
                return Ok(false);
            }
            position += 1;
            if opens {
                self.next = position;
            }
        }
        Ok(!opens || self.is_quiet())
    }

    /// Carries out the whole plan with no request, or stops at the step that needs one or fails. The result is
    /// small enough for registers.
    #[inline(never)]
    pub(super) fn advance_at_once(
        &mut self,
        tag: &mut TagLayer,
        cx: &mut Context,
    ) -> Result<(), Option<Box<Failure>>> {
        match self.advance(tag, cx, AtOnce) {
            Ok(true) => Ok(()),
            Ok(false) => Err(None),
            Err(failure) => Err(Some(failure.into())),
        }
    }

    fn find_scratch(&mut self, cx: &mut Context) -> crate::Result<()> {
        let len = self.plan.scratch;
        if self.plan.shares_scratch && self.workspace.use_registered_scratch(len, &mut cx.heap) {
            return Ok(());
        }
        // The same steps work from ordinary memory, with one more copy.
        self.plan.shares_scratch = false;
        self.workspace.use_private_scratch(len)
    }

    /// Returns false if the message needs a request, and there is no `id` to open one with.
    #[inline(always)]
    fn send(
        &mut self,
        tag: &mut TagLayer,
        cx: &mut Context,
        id: Option<StepId>,
        peer: Peer,
        data: Extent,
    ) -> bool {
        let envelope = Envelope {
            peer,
            tag: self.tag,
            data: self.signature,
            len: data.len,
            channel: self.channel,
        };
        if try_send(cx, &envelope, &self.workspace.outgoing(data)) {
            return true;
        }
        let Some(id) = id else { return false };
        let index = self.open(&mut cx.requests, id, self.workspace.exposed(data), None);
        self.sends += 1;
        tag.start_send(cx, index, envelope, Level::Reusable);
        true
    }

    #[inline(always)]
    fn selector(&self, peer: Peer) -> Match {
        Match::tag(self.tag).from(peer).channel(self.channel)
    }

    /// Spins for a message, and returns whether it came.
    #[inline(always)]
    fn try_receive_without_request(
        &mut self,
        tag: &mut TagLayer,
        cx: &mut Context,
        peer: Peer,
        into: Extent,
    ) -> Result<bool, Failure> {
        let sink = self.workspace.incoming(into);
        let Some(found) = tag.receiver.try_receive_without_request(cx, &self.selector(peer), &sink)
        else {
            return Ok(false);
        };
        self.compare(cx, found, into.len)?;
        Ok(true)
    }

    /// Returns false if there is no `id` to open a request with.
    #[inline(always)]
    fn post_receive(
        &mut self,
        tag: &mut TagLayer,
        cx: &mut Context,
        id: Option<StepId>,
        peer: Peer,
        into: Extent,
        sum: Option<Extent>,
    ) -> Result<bool, Failure> {
        let Some(id) = id else { return Ok(false) };
        let selector = self.selector(peer);
        let source = tag.receiver.check_source(cx, &selector).map_err(Failure::local)?;
        let sink = self.workspace.incoming(into);
        let fusion = sum.map(|sum| self.workspace.fusion(sum));
        let index = self.open(&mut cx.requests, id, sink, fusion);
        self.receives += 1;
        tag.receiver.start(cx, index, &selector, source);
        Ok(true)
    }

    #[inline(always)]
    fn open(
        &mut self,
        requests: &mut RequestTable,
        id: StepId,
        span: Span,
        fusion: Option<Fusion>,
    ) -> RequestIndex {
        let index = requests.open(Owner::Step(Step { id, fusion }), span, None);
        if self.is_quiet() {
            self.opened.clear();
        }
        self.opened.push(requests[index].id());
        index
    }

    /// Refuses a message from a member that was called differently.
    #[inline(always)]
    fn compare(&self, cx: &Context, found: Envelope, len: usize) -> Result<(), Failure> {
        if found.len == len && found.data == self.signature {
            Ok(())
        } else {
            Err(Failure::disagreement(&cx.conn, found.peer))
        }
    }

    /// Collects one of its sends or receives. The buffers of a run that `has_failed` may have been given
    /// back, so nothing is then combined.
    pub(super) fn step_ended(
        &mut self,
        cx: &mut Context,
        index: RequestIndex,
        farewells: &Farewells,
        has_failed: bool,
    ) -> Result<(), Failure> {
        let Step { id, fusion } = *cx.requests[index].step().expect("the request is a step");
        let (found, _) = cx.requests.collect(index);
        let found = found
            .map_err(|error| Failure::of_step(&cx.conn, error, farewells, number_in(self.tag)));
        match self.plan.steps[id.position as usize] {
            PlanStep::Send { .. } => {
                self.sends -= 1;
                found.map(drop)
            }
            PlanStep::Receive { into, .. } => {
                self.receives -= 1;
                self.compare(cx, found?, into.len)
            }
            PlanStep::Absorb { spare, sum, .. } => {
                self.receives -= 1;
                self.compare(cx, found?, spare.len)?;
                // A fusion that is left was not applied, so the message has landed in the spare memory.
                if fusion.is_some() && !has_failed {
                    self.workspace.combine(sum, spare).map_err(Failure::local)?;
                }
                Ok(())
            }
            PlanStep::Copy { .. }
            | PlanStep::Combine { .. }
            | PlanStep::AwaitReceives
            | PlanStep::AwaitAll => unreachable!("only sends and receives have requests"),
        }
    }

    /// Has `end` hurry each step that is under way to its end. None of them combines anything more.
    #[cold]
    pub(super) fn end_steps(
        &self,
        cx: &mut Context,
        mut end: impl FnMut(&mut Context, RequestIndex),
    ) {
        for &id in &self.opened {
            let Some(index) = cx.requests.find_open(id) else { continue };
            if let Some(step) = cx.requests[index].step_mut() {
                step.fusion = None;
            }
            end(cx, index);
        }
    }
}
