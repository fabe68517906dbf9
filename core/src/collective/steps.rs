//! One collective on its way through its plan. Each send and receive that cannot end at once is an
//! operation of its own.

use std::ptr::null_mut;

use super::{
    Combiner, Fusion,
    call::{Call, Geometry, Likeness},
    choice::Algorithm,
    plan::{Area, Plan, Step, Stretch},
    stages::Stage,
};
use crate::{
    Buf, Envelope, Error, ErrorKind, Level, Match, Peer, Result, Tag,
    engine::{Engine, Owner},
    group::poison::{self, Cause},
    memory::{Bytes, Span, copy},
    protocol::{cancel, receive, send, shortcut},
};

pub(super) struct Run {
    pub(super) call: Call,
    pub(super) geometry: Geometry,
    pub(super) likeness: Likeness,
    /// Whether a call that is like this one would get the same plan, with nothing to agree on first.
    pub(super) is_settled: bool,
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
    pub(super) plans: u16,
    next: usize,
    /// Where each `Area` starts.
    bases: [*mut u8; 3],
    pub(super) combiner: Combiner,
    /// The header data of its messages, by which members that were called differently find out.
    signature: u64,
    sends: usize,
    receives: usize,
    scratch: Vec<u128>,
    shared: Buf,
    pub(super) error: Option<Error>,
}

/// An error, and what to tell the other members.
pub(super) type Failure = (Error, Cause);

impl Run {
    #[cold]
    pub(super) fn new(call: &Call, geometry: Geometry) -> Box<Self> {
        Box::new(Self {
            call: call.clone(),
            geometry,
            likeness: Likeness::NONE,
            is_settled: false,
            slot: 0,
            number: 0,
            stage: Stage::Start,
            holds_up_group: false,
            plan: Plan::default(),
            key: None,
            words: Vec::new(),
            plans: 0,
            next: 0,
            bases: [null_mut(); 3],
            combiner: Combiner::None,
            signature: 0,
            sends: 0,
            receives: 0,
            scratch: Vec::new(),
            shared: Buf::default(),
            error: None,
        })
    }

    /// Starts on the same plan again, with other buffers, as the collective with this number.
    #[inline(always)]
    pub(super) fn rewind(&mut self, number: u64, source: *const u8, sink: *mut u8) {
        (self.bases[Area::Source as usize], self.bases[Area::Sink as usize]) =
            (source.cast_mut(), sink);
        (self.number, self.plans, self.next) = (number, 1, 0);
    }

    /// Whether none of its steps is under way.
    #[inline(always)]
    pub(super) fn is_quiet(&self) -> bool {
        self.sends + self.receives == 0
    }

    pub(super) fn scratch_len(&self) -> usize {
        16 * self.scratch.len() + self.shared.bytes().len
    }

    /// Starts on the plan that it has just been given.
    #[inline]
    pub(super) fn load(&mut self, sink: *mut u8, combiner: Combiner, signature: u64) {
        self.bases = [sink, self.geometry.source.cast_mut(), null_mut()];
        (self.combiner, self.signature) = (combiner, signature);
        (self.next, self.plans) = (0, self.plans + 1);
    }

    #[inline]
    fn scratch(&mut self) -> Bytes {
        match self.plan.shares_scratch {
            true => self.shared.bytes(),
            false => Bytes { ptr: self.scratch.as_mut_ptr().cast(), len: 16 * self.scratch.len() },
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
    fn bytes(&self, Stretch { area, start, len }: Stretch) -> Bytes {
        Bytes { ptr: self.bases[area as usize].wrapping_add(start), len }
    }

    #[inline(always)]
    fn span(&self, stretch: Stretch) -> Span {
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
        if self.plan.is_shared(stretch) {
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
        if may_spin && self.receive_directly(e, rank, stretch)? {
            return Ok(());
        }
        let (selector, span) = (self.selector(e, rank), self.span(stretch));
        let source = receive::check(e, &selector).map_err(|error| (error, Cause::Failed))?;
        let index = self.open_step(e, key, span)?;
        e.ops[index].fusion =
            sum.map(|sum| Fusion { into: self.bytes(sum).ptr, combiner: &self.combiner });
        self.receives += 1;
        receive::start(e, index, &selector, source);
        Ok(())
    }

    #[inline(always)]
    fn selector(&self, e: &Engine, rank: u32) -> Match {
        let Envelope { peer, tag, channel, .. } = self.envelope(e, rank, 0);
        Match::tag(tag).from(peer).channel(channel)
    }

    /// Spins for a message, and returns whether it came.
    #[inline(always)]
    fn receive_directly(
        &self,
        e: &mut Engine,
        rank: u32,
        stretch: Stretch,
    ) -> Result<bool, Failure> {
        let selector = self.selector(e, rank);
        let found = shortcut::receive_directly(e, &selector, &self.span(stretch));
        found.map_or(Ok(false), |found| self.compare(e, found, stretch.len).map(|()| true))
    }

    #[inline(always)]
    fn copy(&self, from: Stretch, to: Stretch) {
        // SAFETY: a plan's stretches are within their areas, and it never writes to the source.
        unsafe { copy(self.bytes(from).ptr, self.bytes(to).ptr, from.len) }
    }

    #[inline(always)]
    fn combine(&self, combiner: &Combiner, left: Stretch, right: Stretch) -> Result<(), Failure> {
        // SAFETY: as above, and both are the same whole elements.
        unsafe { combiner.apply(self.bytes(left).ptr, self.bytes(right)) }
            .map_err(|error| (error, Cause::Failed))
    }

    #[inline(always)]
    fn compare(&self, e: &Engine, found: Envelope, len: usize) -> Result<(), Failure> {
        if found.len == len && found.data == self.signature {
            Ok(())
        } else {
            Err(disagreement(e, found.peer))
        }
    }

    /// Takes steps until one would need a slot, and returns whether there is none. The plan must have
    /// been carried out before, so that it has its scratch memory.
    #[inline(always)]
    pub(super) fn step_at_once(
        &mut self,
        e: &mut Engine,
        combiner: &Combiner,
    ) -> Result<bool, Failure> {
        for (at, step) in self.plan.steps.iter().enumerate() {
            let mut is_taken = true;
            match *step {
                Step::Send(rank, stretch) => {
                    let envelope = self.envelope(e, rank, stretch.len);
                    is_taken = send::without_progress(e, &envelope, &self.span(stretch));
                }
                Step::Receive(rank, stretch, true) => {
                    is_taken = self.receive_directly(e, rank, stretch)?
                }
                Step::Receive(..) | Step::Absorb(..) => is_taken = false,
                Step::AwaitReceives | Step::AwaitAll => {}
                Step::Copy(from, to) => self.copy(from, to),
                Step::Combine(left, right) => self.combine(combiner, left, right)?,
            }
            if !is_taken {
                self.next = at;
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Takes the steps that need no more waiting, and returns whether the plan has been carried out.
    #[inline(always)]
    pub(super) fn step_on(
        &mut self,
        e: &mut Engine,
        key: usize,
        may_spin: bool,
    ) -> Result<bool, Failure> {
        if self.scratch().len < self.plan.scratch {
            self.find_scratch(e).map_err(|error| (error, Cause::Failed))?;
        }
        self.bases[Area::Scratch as usize] = self.scratch().ptr;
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
                Step::Copy(from, to) if self.plan.is_shared(to) && !self.plan.is_shared(from) => {
                    // SAFETY: as in `copy`, and the two are in different areas.
                    unsafe { e.net.hub.stores.copy(self.bytes(from).ptr, self.bytes(to)) }
                }
                Step::Copy(from, to) => self.copy(from, to),
                Step::Combine(left, right) => self.combine(&self.combiner, left, right)?,
                Step::AwaitReceives if self.receives == 0 => {}
                Step::AwaitAll if self.is_quiet() => {}
                Step::AwaitReceives | Step::AwaitAll => {
                    self.next -= 1;
                    return Ok(false);
                }
            }
        }
        Ok(self.is_quiet())
    }

    /// Takes the outcome of one of its sends or receives.
    pub(super) fn step_ended(&mut self, e: &mut Engine, index: u32) -> Result<(), Failure> {
        let (step, fusion) =
            (self.plan.steps[e.ops[index].token as u32 as usize], e.ops[index].fusion);
        let found = e.ops.collect(index).0.map_err(|error| match error.kind() {
            ErrorKind::Truncated => disagreement(e, error.peer().unwrap_or(e.peers.me)),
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
    pub(super) fn abort(&mut self, e: &mut Engine, key: usize, error: Error) {
        if self.error.is_none() {
            self.error = Some(error);
            steps_of(e, key).into_iter().for_each(|index| cancel::request(e, index));
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, e: &mut Engine, key: usize, (error, cause): Failure) {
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
    (Error::new(ErrorKind::Mismatch, text).with_peer(peer), Cause::Disagreed)
}

pub(super) fn steps_of(e: &Engine, key: usize) -> Vec<u32> {
    let ids = e.ops.unfinished(|slot| slot.owner == Owner::Step && slot.token >> 32 == key as u64);
    ids.into_iter().map(|id| id.index()).collect()
}
