//! Carries out plans. Each send and receive that cannot end at once is an operation of its own, whose
//! end has the progress engine go on with the plan.

use std::ptr::null_mut;

use super::{
    Combiner, Fusion,
    call::{Call, Geometry},
    choice::Algorithm,
    plan::{Area, Plan, Step, Stretch},
    stages::{self, Outcome, Stage},
};
use crate::{
    Buf, Envelope, Error, ErrorKind, Level, Match, Peer, Result, Tag,
    engine::{Engine, Owner, State},
    group::{
        GroupId, Groups,
        poison::{self, Cause},
    },
    memory::{Bytes, Span, copy},
    protocol::{cancel, receive, send, shortcut},
};

/// How many runs are kept for their plans and their memory, and the most memory that each keeps.
const KEPT: usize = 8;
const KEPT_BYTES: usize = 4 << 20;

pub(super) struct Run {
    pub(super) call: Call,
    pub(super) geometry: Geometry,
    /// The operation that the program sees.
    pub(super) slot: u32,
    /// Its place among its group's collectives.
    pub(super) number: u64,
    pub(super) stage: Stage,
    pub(super) holds_up_group: bool,
    pub(super) plan: Plan,
    /// The algorithm that the plan is of, for this call and geometry.
    pub(super) key: Option<Algorithm>,
    /// What a parley pools.
    pub(super) words: Vec<u64>,
    /// How many plans it has had, which with `number` makes the tag of their messages.
    plans: u16,
    next: usize,
    sink: *mut u8,
    combiner: Combiner,
    /// The header data of its messages, by which members that were called differently find out.
    signature: u64,
    sends: usize,
    receives: usize,
    scratch: Vec<u128>,
    shared: Buf,
    error: Option<Error>,
}

#[derive(Default)]
#[allow(clippy::vec_box)]
pub(crate) struct Runs {
    /// One is absent while it is being driven. Steps under way point into its box.
    active: slab::Slab<Option<Box<Run>>>,
    idle: Vec<Box<Run>>,
}

/// An error, and what to tell the other members.
type Failure = (Error, Cause);

impl Run {
    /// Starts on the plan that it has just been given.
    #[inline]
    pub(super) fn load(&mut self, sink: *mut u8, combiner: Combiner, signature: u64) {
        (self.sink, self.combiner, self.signature) = (sink, combiner, signature);
        (self.next, self.plans) = (0, self.plans + 1);
    }

    #[inline]
    fn has_scratch(&self) -> bool {
        self.plan.scratch
            <= if self.plan.shares_scratch {
                self.shared.bytes().len
            } else {
                16 * self.scratch.len()
            }
    }

    #[cold]
    fn find_scratch(&mut self, e: &mut Engine) -> Result<()> {
        let len = self.plan.scratch;
        if self.plan.shares_scratch {
            self.shared = Buf::default();
            self.shared = Buf::new(e.heap.allocate(len)?, len);
            return Ok(());
        }
        let short = |()| {
            Error::system(
                format_args!("allocate {len} bytes for a collective"),
                rustix::io::Errno::NOMEM,
            )
        };
        self.scratch = bytemuck::allocation::try_zeroed_vec(len.div_ceil(16)).map_err(short)?;
        Ok(())
    }

    #[inline(always)]
    fn bytes(&mut self, Stretch { area, start, len }: Stretch) -> Bytes {
        let base = match area {
            Area::Sink => self.sink,
            Area::Source => self.geometry.source.cast_mut(),
            Area::Scratch if self.plan.shares_scratch => self.shared.bytes().ptr,
            Area::Scratch => self.scratch.as_mut_ptr().cast(),
        };
        Bytes { ptr: base.wrapping_add(start), len }
    }

    #[inline(always)]
    fn span(&mut self, stretch: Stretch) -> Span {
        Span { ptr: self.bytes(stretch).ptr, len: stretch.len, ..Span::EMPTY }
    }

    #[inline(always)]
    fn envelope(&self, e: &Engine, rank: u32, len: usize) -> Envelope {
        let (peer, tag) = (
            e.groups[self.call.group].members.peer(rank as usize),
            Tag::new(self.number << 16 | u64::from(self.plans)),
        );
        Envelope { peer, tag, data: self.signature, len, channel: self.call.group.collectives() }
    }

    /// Takes a slot for the step that has just been passed.
    fn open_step(&self, e: &mut Engine, key: usize, span: Span) -> Result<u32, Failure> {
        e.ops.check_room().map_err(|error| (error, Cause::Failed))?;
        let index = e.ops.open(Owner::Step, span, None);
        (e.ops[index].token, e.ops[index].fusion) =
            ((key as u64) << 32 | (self.next - 1) as u64, None);
        Ok(index)
    }

    #[inline(always)]
    fn send(
        &mut self,
        e: &mut Engine,
        key: usize,
        rank: u32,
        stretch: Stretch,
    ) -> Result<(), Failure> {
        let (envelope, mut span) = (self.envelope(e, rank, stretch.len), self.span(stretch));
        if send::without_progress(e, &envelope, &span) {
            return Ok(());
        }
        if stretch.area == Area::Scratch && self.plan.shares_scratch {
            span.shape = self.shared.shape();
        }
        let index = self.open_step(e, key, span)?;
        self.sends += 1;
        send::start_unchecked(e, index, envelope, Level::Reusable);
        Ok(())
    }

    #[inline(always)]
    fn receive(
        &mut self,
        e: &mut Engine,
        key: usize,
        (rank, stretch): (u32, Stretch),
        may_spin: bool,
        sum: Option<Stretch>,
    ) -> Result<(), Failure> {
        let (expected, span) = (self.envelope(e, rank, stretch.len), self.span(stretch));
        let selector = Match::tag(expected.tag).from(expected.peer).channel(expected.channel);
        if may_spin && let Some(found) = shortcut::receive_directly(e, &selector, &span) {
            return self.compare(e, found, stretch.len);
        }
        let source = receive::check(e, &selector).map_err(|error| (error, Cause::Failed))?;
        let index = self.open_step(e, key, span)?;
        e.ops[index].fusion =
            sum.map(|sum| Fusion { into: self.bytes(sum).ptr, combiner: &self.combiner });
        self.receives += 1;
        receive::start(e, index, &selector, source);
        Ok(())
    }

    #[inline(always)]
    fn compare(&self, e: &Engine, found: Envelope, len: usize) -> Result<(), Failure> {
        if found.len == len && found.data == self.signature {
            Ok(())
        } else {
            Err(disagreement(e, found.peer))
        }
    }

    /// Takes the steps that need no more waiting, and returns whether the plan has been carried out.
    #[inline(always)]
    fn step_on(&mut self, e: &mut Engine, key: usize, may_spin: bool) -> Result<bool, Failure> {
        let failed = |error| (error, Cause::Failed);
        if !self.has_scratch() {
            self.find_scratch(e).map_err(failed)?;
        }
        while let Some(&step) = self.plan.steps.get(self.next) {
            self.next += 1;
            match step {
                Step::Send(rank, stretch) => self.send(e, key, rank, stretch)?,
                Step::Receive(rank, stretch, is_last) => self.receive(
                    e,
                    key,
                    (rank, stretch),
                    may_spin && is_last && self.receives == 0,
                    None,
                )?,
                Step::Absorb(rank, stretch, sum) => {
                    self.receive(e, key, (rank, stretch), false, Some(sum))?
                }
                // SAFETY: a plan's stretches are within their areas, and it never writes to the source.
                Step::Copy(from, to) => unsafe {
                    copy(self.bytes(from).ptr, self.bytes(to).ptr, from.len)
                },
                Step::Combine(left, right) => {
                    let (left, right) = (self.bytes(left), self.bytes(right));
                    // SAFETY: as above, and both are the same whole elements.
                    unsafe { self.combiner.apply(left.ptr, right) }.map_err(failed)?
                }
                Step::AwaitReceives if self.receives == 0 => {}
                Step::AwaitAll if self.receives + self.sends == 0 => {}
                Step::AwaitReceives | Step::AwaitAll => {
                    self.next -= 1;
                    return Ok(false);
                }
            }
        }
        Ok(self.receives + self.sends == 0)
    }

    /// Takes the outcome of one of its sends or receives.
    fn step_ended(&mut self, e: &mut Engine, index: u32) -> Result<(), Failure> {
        let (step, fusion) =
            (self.plan.steps[e.ops[index].token as u32 as usize], e.ops[index].fusion);
        let found = e.ops.collect(index).0.map_err(|error| match error.kind() {
            ErrorKind::Truncated { .. } => disagreement(e, error.peer().unwrap_or(e.peers.me)),
            ErrorKind::PeerLost => (error, Cause::Lost),
            ErrorKind::Cancelled => (error, Cause::GaveUp),
            _ => (error, Cause::Failed),
        });
        let (Step::Receive(_, stretch, _) | Step::Absorb(_, stretch, _)) = step else {
            self.sends -= 1;
            return found.map(drop);
        };
        self.receives -= 1;
        self.compare(e, found?, stretch.len)?;
        let landed = self.bytes(stretch);
        // SAFETY: the sum is as long as the message, which has had to land first.
        fusion
            .map_or(Ok(()), |fusion| unsafe { self.combiner.apply(fusion.into, landed) })
            .map_err(|error| (error, Cause::Failed))
    }

    /// Cancels its steps. It ends with `error` once they have.
    #[cold]
    fn abort(&mut self, e: &mut Engine, key: usize, error: Error) {
        if self.error.is_none() {
            self.error = Some(error);
            steps_of(e, key).into_iter().for_each(|index| cancel::request(e, index));
        }
    }

    #[cold]
    fn fail(&mut self, e: &mut Engine, key: usize, (error, cause): Failure) {
        if self.error.is_none() {
            let culprit = error.peer().filter(|_| cause == Cause::Lost).unwrap_or(e.peers.me);
            self.abort(e, key, error);
            poison::spread(e, self.call.group, self.number, culprit, cause);
        }
    }
}

#[cold]
fn disagreement(e: &Engine, peer: Peer) -> Failure {
    let text = format_args!(
        "{} called this collective with another length, root or reduction, or called another one",
        e.peers.name(peer)
    );
    (Error::invalid(text).with_peer(peer), Cause::Disagreed)
}

fn steps_of(e: &Engine, key: usize) -> Vec<u32> {
    let ids = e.ops.unfinished(|slot| slot.owner == Owner::Step && slot.token >> 32 == key as u64);
    ids.into_iter().map(|id| id.index()).collect()
}

/// Starts a call that has passed its check. `may_spin` tells that the caller would wait for it anyway.
#[inline]
pub(crate) fn start(e: &mut Engine, slot: u32, call: Call, geometry: Geometry, may_spin: bool) {
    let state = &mut e.groups[call.group];
    let number = state.next;
    (state.next, state.running) = (number + 1, state.running + 1);
    let is_alike = |run: &Run| {
        let (old, stretches) =
            (&run.call, |geometry: &Geometry| (geometry.total, geometry.input, geometry.output));
        (old.purpose, old.group, old.root, old.unit, old.combiner.commutes())
            == (call.purpose, call.group, call.root, call.unit, call.combiner.commutes())
            && stretches(&run.geometry) == stretches(&geometry)
    };
    let alike = e.runs.idle.iter().rposition(|run| is_alike(run));
    let mut run = match alike.or((e.runs.idle.len() >= KEPT).then_some(0)) {
        Some(at) if at + 1 == e.runs.idle.len() => e.runs.idle.pop(),
        at => at.map(|at| e.runs.idle.remove(at)),
    }
    .unwrap_or_else(|| new_run(&call, geometry));
    run.key = run.key.filter(|_| alike.is_some() && call.details.is_none());
    (run.call, run.geometry, run.slot, run.number, run.stage, run.plans) =
        (call, geometry, slot, number, Stage::Start, 0);
    let key = e.runs.active.insert(None);
    let operation = &mut e.ops[slot];
    (operation.state, operation.transfer.other) = (State::Collective, key as u64);
    operation.envelope = Envelope { len: operation.span.len, ..Envelope::NULL };
    drive(e, key, run, may_spin);
}

#[cold]
fn new_run(call: &Call, geometry: Geometry) -> Box<Run> {
    let (slot, number, stage, holds_up_group, plan, key, words) = Default::default();
    let (plans, next, combiner, signature, sends, receives, scratch, shared, error) =
        Default::default();
    let (call, sink) = (call.clone(), null_mut());
    Box::new(Run {
        call,
        geometry,
        slot,
        number,
        stage,
        holds_up_group,
        plan,
        key,
        words,
        plans,
        next,
        sink,
        combiner,
        signature,
        sends,
        receives,
        scratch,
        shared,
        error,
    })
}

/// Goes on with a run as far as it can, and ends it or puts it back.
fn drive(e: &mut Engine, key: usize, mut run: Box<Run>, may_spin: bool) {
    let outcome = loop {
        if run.error.is_some() {
            break run.error.take_if(|_| run.sends + run.receives == 0).map(Err);
        }
        match if matches!(run.stage, Stage::Start) {
            Ok(true)
        } else {
            run.step_on(e, key, may_spin)
        } {
            Ok(false) => break None,
            Err(failure) => run.fail(e, key, failure),
            Ok(true) => match stages::advance(e, &mut run) {
                Outcome::Goes => {}
                Outcome::Ended(outcome) => break Some(outcome),
                Outcome::Queued => {
                    e.groups[run.call.group].queue.get_or_insert_default().push_back(key);
                    break None;
                }
            },
        }
    };
    match outcome {
        None => e.runs.active[key] = Some(run),
        Some(outcome) => end(e, key, run, outcome),
    }
}

#[inline]
fn end(e: &mut Engine, key: usize, mut run: Box<Run>, outcome: Result<()>) {
    let group = run.call.group;
    release_group(e, &mut run);
    if let Err(error) = outcome {
        e.groups[group].queue.iter_mut().for_each(|queue| queue.retain(|&other| other != key));
        if let Stage::Dividing(division) = &mut run.stage {
            division.release(e);
        }
        e.ops[run.slot].error = Some(error);
    }
    e.runs.active.remove(key);
    e.ops.finish(run.slot);
    e.groups[group].running -= 1;
    Groups::tidy(e, group);
    if run.call.details.take().is_some() {
        run.key = None;
    }
    if 16 * run.scratch.len() + run.shared.bytes().len <= KEPT_BYTES && e.runs.idle.len() < KEPT {
        e.runs.idle.push(run);
    }
}

/// Lets the collectives that a run has held up go on, in their order.
#[inline]
pub(super) fn release_group(e: &mut Engine, run: &mut Run) {
    if std::mem::take(&mut run.holds_up_group) {
        let queued = e.groups[run.call.group].queue.take().unwrap_or_default();
        e.ops.stirred_runs.extend(queued.into_iter().map(|key| (key, None)));
    }
}

/// Goes on with the runs whose steps have ended, and returns whether there were any.
#[inline(always)]
pub(crate) fn resume(e: &mut Engine) -> bool {
    !e.ops.stirred_runs.is_empty() && resume_stirred(e)
}

#[inline(never)]
fn resume_stirred(e: &mut Engine) -> bool {
    while let Some((key, step)) = e.ops.stirred_runs.pop_front() {
        let Some(mut run) = e.runs.active.get_mut(key).and_then(Option::take) else { continue };
        if let Some(Err(failure)) = step.map(|index| run.step_ended(e, index)) {
            run.fail(e, key, failure);
        }
        drive(e, key, run, false);
    }
    true
}

fn with_run(e: &mut Engine, key: usize, act: impl FnOnce(&mut Run, &mut Engine)) {
    if let Some(mut run) = e.runs.active[key].take() {
        act(&mut run, e);
        e.runs.active[key] = Some(run);
        e.ops.stirred_runs.push_back((key, None));
    }
}

/// Fails a group's collectives from the one numbered `from` on.
pub(crate) fn abort_from(e: &mut Engine, group: GroupId, from: u64, error: &Error) {
    let is_doomed = |run: &Option<Box<Run>>| {
        run.as_ref().is_some_and(|run| run.call.group == group && run.number >= from)
    };
    let keys: Vec<_> =
        e.runs.active.iter().filter(|(_, run)| is_doomed(run)).map(|(key, _)| key).collect();
    keys.into_iter().for_each(|key| with_run(e, key, |run, e| run.abort(e, key, error.clone())));
}

/// Asks for a collective to end as cancelled, which fails it on the other members.
pub(crate) fn cancel(e: &mut Engine, slot: u32) {
    let key = e.ops[slot].transfer.other as usize;
    with_run(e, key, |run, e| run.fail(e, key, (Error::CANCELLED, Cause::GaveUp)));
}

/// Ends a collective that has been cancelled now, at the cost of its connections if need be.
pub(crate) fn sever(e: &mut Engine, slot: u32) {
    steps_of(e, e.ops[slot].transfer.other as usize)
        .into_iter()
        .for_each(|index| cancel::sever(e, index));
    resume(e);
}
