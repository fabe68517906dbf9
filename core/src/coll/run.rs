//! The collectives that are under way, and the finished ones whose plans are kept for the next like call.

use hashbrown::HashSet;

use super::{
    call::{Call, Geometry, PlanKey},
    execution::{Execution, Marks, number_in},
    group::GroupId,
    inquiry::Stall,
    stages::Stage,
};
use crate::{
    Error, Peer,
    algorithm::Algorithm,
    buffer::{Presentation, Span},
    context::Context,
    reduce::{Combiner, Reducer},
    request::{CollectiveId, RequestIndex},
    tag::TagLayer,
};

/// How many runs are kept for their plans and their memory, and the most memory that each keeps.
const KEPT: usize = 8;
const KEPT_BYTES: usize = 4 << 20;

/// One collective on this rank. It is boxed, since the requests of its steps point into its workspace.
pub(super) struct CollectiveRun {
    pub(super) call: Call,
    pub(super) geometry: Geometry,
    pub(super) source: Option<Span>,
    /// How its steps see its buffer, while those of a call with details are under way.
    pub(super) presentation: Option<Presentation>,
    pub(super) key: PlanKey,
    /// Whether a call with the same key would get the same plan, with nothing to agree on first.
    pub(super) is_settled: bool,
    /// The algorithm that the plan is of, if it is for a call with this key.
    pub(super) algorithm: Option<Algorithm>,
    /// The request that the program sees. A repeated call gets one only after a step has had to wait.
    pub(super) request: Option<RequestIndex>,
    /// Its place among its group's collectives.
    pub(super) number: u64,
    /// The digest of its call, and its group's history up to and with that.
    pub(super) digest: u64,
    pub(super) history: u64,
    /// How many plans it has had.
    pub(super) plans: u16,
    pub(super) stage: Stage,
    pub(super) holds_up_group: bool,
    /// Absent until a tick finds it under way.
    pub(super) stall: Option<Stall>,
    pub(super) execution: Execution,
    /// What it ends with, once its steps have.
    pub(super) error: Option<Error>,
}

impl CollectiveRun {
    /// The members whose messages show that they have joined this collective.
    pub(super) fn present(&self, tag: &TagLayer, cx: &Context) -> HashSet<Peer> {
        let waiting =
            tag.receiver.unexpected().map(|message| message.envelope).filter(|envelope| {
                envelope.channel == self.call.group.collectives()
                    && number_in(envelope.tag) >= self.number
            });
        let mut present =
            if self.plans > 0 { self.execution.heard_from(&cx.requests) } else { HashSet::new() };
        present.extend(waiting.map(|envelope| envelope.peer));
        present
    }

    #[cold]
    fn new(call: Call, geometry: Geometry) -> Box<Self> {
        Box::new(Self {
            call,
            geometry,
            source: None,
            presentation: None,
            key: PlanKey::NONE,
            is_settled: false,
            algorithm: None,
            request: None,
            number: 0,
            digest: 0,
            history: 0,
            plans: 0,
            stage: Stage::Start,
            holds_up_group: false,
            stall: None,
            execution: Execution::default(),
            error: None,
        })
    }

    pub(super) fn request(&self) -> RequestIndex {
        self.request.expect("a run has its request before it is driven")
    }

    /// Starts on the plan that it has just been given.
    pub(super) fn load(&mut self, reducer: Reducer, signature: u64) {
        self.plans = self.plans.wrapping_add(1);
        self.execution.workspace.set_reducer(reducer);
        self.execution.rewind(Marks { number: self.number, plans: self.plans, signature });
    }

    /// Cancels its steps. It ends with `error` once they have, and starts or combines nothing more.
    #[cold]
    pub(super) fn abort(&mut self, tag: &mut TagLayer, cx: &mut Context, error: Error) {
        if self.error.is_none() {
            self.error = Some(error);
            self.execution.end_steps(cx, |cx, step| tag.cancel(cx, step));
        }
    }
}

#[derive(Default)]
#[allow(clippy::vec_box)]
pub(super) struct Runs {
    /// One is absent while it is being driven.
    active: slab::Slab<Option<Box<CollectiveRun>>>,
    /// The one that was used last comes last.
    idle: Vec<Box<CollectiveRun>>,
}

impl Runs {
    /// Whether none is under way.
    pub(super) fn is_empty(&self) -> bool {
        self.active.is_empty()
    }

    /// The ids of the runs that are under way.
    pub(super) fn ids(&self) -> impl Iterator<Item = CollectiveId> {
        self.active.iter().take(self.active.len()).map(|(key, _)| CollectiveId(key))
    }

    pub(super) fn get(&self, CollectiveId(key): CollectiveId) -> Option<&CollectiveRun> {
        self.active.get(key)?.as_deref()
    }

    pub(super) fn get_mut(
        &mut self,
        CollectiveId(key): CollectiveId,
    ) -> Option<&mut CollectiveRun> {
        self.active.get_mut(key)?.as_deref_mut()
    }

    /// An id for a run that counts as checked out.
    pub(super) fn reserve(&mut self) -> CollectiveId {
        CollectiveId(self.active.insert(None))
    }

    /// Takes a run to drive, unless it has ended or is being driven.
    pub(super) fn check_out(
        &mut self,
        CollectiveId(key): CollectiveId,
    ) -> Option<Box<CollectiveRun>> {
        self.active.get_mut(key)?.take()
    }

    pub(super) fn check_in(&mut self, CollectiveId(key): CollectiveId, run: Box<CollectiveRun>) {
        self.active[key] = Some(run);
    }

    /// Frees the id of a run that has ended, and keeps the run if there is room.
    pub(super) fn retire(&mut self, CollectiveId(key): CollectiveId, mut run: Box<CollectiveRun>) {
        self.active.remove(key);
        run.call.details = None;
        run.presentation = None;
        // A function may own anything, such as a handle of this endpoint.
        if run.call.combiner.is_function() {
            run.call.combiner = Combiner::None;
            run.execution.workspace.set_reducer(Reducer::None);
        }
        if run.execution.workspace.scratch_len() <= KEPT_BYTES && self.idle.len() < KEPT {
            self.idle.push(run);
        }
    }

    /// The idle run whose plan is settled for calls with this key. It becomes the latest.
    #[inline(always)]
    pub(super) fn settled(&mut self, key: PlanKey) -> Option<&mut CollectiveRun> {
        let is_wanted = |run: &CollectiveRun| run.key == key && run.is_settled;
        if !is_wanted(self.idle.last()?) {
            std::hint::cold_path();
            let position = self.idle.iter().rposition(|run| is_wanted(run))?;
            let last = self.idle.len() - 1;
            for position in position..last {
                self.idle.swap(position, position + 1);
            }
        }
        self.idle.last_mut().map(|run| &mut **run)
    }

    /// Takes the idle run that was used last.
    pub(super) fn take_latest(&mut self) -> Option<Box<CollectiveRun>> {
        self.idle.pop()
    }

    /// A run for a call, with the plan of the last like call if that has been kept.
    pub(super) fn recycle(&mut self, call: Call, geometry: Geometry) -> Box<CollectiveRun> {
        let key = call.plan_key(&geometry).unwrap_or(PlanKey::NONE);
        let alike = self.idle.iter().rposition(|run| run.key == key);
        let oldest = (self.idle.len() >= KEPT).then_some(0);
        let mut run = match alike.or(oldest) {
            Some(position) => {
                let mut run = self.idle.remove(position);
                run.call = call;
                run.geometry = geometry;
                run
            }
            None => CollectiveRun::new(call, geometry),
        };
        if alike.is_none() || key == PlanKey::NONE {
            run.algorithm = None;
        }
        run.key = key;
        run.is_settled = false;
        run.digest = run.call.digest(&geometry);
        run.plans = 0;
        run.stage = Stage::Start;
        run.execution.set_channel(run.call.group.collectives());
        run
    }

    /// Drops the plans of a group that has been freed.
    pub(super) fn forget(&mut self, group: GroupId) {
        self.idle.retain(|run| run.call.group != group);
    }
}
