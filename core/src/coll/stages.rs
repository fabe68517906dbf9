//! What a collective does next, each time that its plan has been carried out.
//!
//! Before its own plan it may hold poolings, in which the members pool some words: the survey of the job's
//! nodes and settings, or the choice of an algorithm by tuning. The group's later collectives wait meanwhile.

use std::time::Instant;

use bytemuck::{Pod, Zeroable};

use super::{
    algorithms,
    call::Purpose,
    digest::mix,
    group::{GroupCreation, GroupTable, Made, Next, Pooling, Revocation, Topology},
    plan::PlanBuilder,
    run::CollectiveRun,
    tuning::Verdict,
};
use crate::{
    Error, ErrorKind, Reduce, Result,
    algorithm::{Algorithm, Case, Kind, Preferences},
    buffer::Span,
    context::Context,
    reduce::{Reducer, Update},
};

/// What a run's plan is for.
pub(super) enum Stage {
    /// It has no plan yet.
    Start,
    Survey,
    Tuning(Case),
    Creating(Box<GroupCreation>),
    /// The collective itself.
    Working,
    /// The collective itself, timed as a trial of its algorithm.
    Timing {
        case: Case,
        algorithm: Algorithm,
        start: Instant,
    },
}

pub(super) enum Outcome {
    /// It has a new plan.
    Goes,
    /// The run has a new plan, and has given up its claim to this name for a group, whose messages must be discarded.
    Released(u32),
    /// It waits for an earlier collective's pooling.
    HeldUp,
    /// It has ended with a new group for this rank.
    Made(Made),
    /// It has ended in the same way on every member.
    Ended(Result<()>),
    /// It has failed on this member alone.
    Failed(Error),
}

/// What each rank tells the others in the survey.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SurveyRow {
    node: u64,
    preferences: u64,
    has_shm: u64,
}

/// Moves one run from each stage to the next.
pub(super) struct Stages<'a> {
    pub(super) run: &'a mut CollectiveRun,
    pub(super) groups: &'a mut GroupTable,
    pub(super) cx: &'a mut Context,
}

impl Stages<'_> {
    #[inline]
    pub(super) fn advance(&mut self) -> Outcome {
        if matches!(self.run.stage, Stage::Working) { self.end() } else { self.go_on() }
    }

    #[inline]
    fn end(&mut self) -> Outcome {
        let run = &mut *self.run;
        if let Some(presentation) = &run.presentation {
            let members = self.groups[run.call.group].members();
            let sink = &self.cx.requests[run.request()].span;
            run.call.conclude(
                &mut run.execution.workspace,
                members,
                &run.geometry,
                sink,
                presentation,
            );
        }
        Outcome::Ended(Ok(()))
    }

    fn go_on(&mut self) -> Outcome {
        let group = &mut self.groups[self.run.call.group];
        let workspace = &mut self.run.execution.workspace;
        match std::mem::replace(&mut self.run.stage, Stage::Start) {
            Stage::Start => self.begin(),
            Stage::Survey => {
                let words = workspace.take_words();
                match self.conclude_survey(bytemuck::cast_slice(&words)) {
                    Ok(()) => self.begin(),
                    Err(error) => Outcome::Ended(Err(error)),
                }
            }
            Stage::Tuning(case) => {
                let rank = group.members().rank();
                let keeps_file =
                    group.topology.as_ref().is_some_and(|topology| topology.leads(rank));
                let costs = workspace.take_words();
                group.trials.settle(&case, &costs, keeps_file.then_some(&mut *self.cx.host));
                self.begin()
            }
            Stage::Creating(creation) => self.create(creation),
            Stage::Working => self.end(),
            Stage::Timing { case, algorithm, start } => {
                group.trials.record(&case, algorithm, self.cx.host.now() - start);
                self.end()
            }
        }
    }

    /// Gives the run the plan of a pooling, with this rank's words.
    fn pool(&mut self, pooling: Pooling, words: Vec<u64>) -> Outcome {
        let run = &mut *self.run;
        let plan = &mut run.execution.plan;
        plan.clear();
        let members = self.groups[run.call.group].members();
        algorithms::pool(&mut PlanBuilder::new(plan, members, true), pooling, words.len());
        let reducer = match pooling {
            Pooling::Gather => Reducer::None,
            Pooling::Reduce(reduce) => Reducer::Kernel(Update::new(reduce).kernel()),
        };
        run.algorithm = None;
        run.execution.workspace.bind_words(words);
        run.load(reducer, run.history);
        Outcome::Goes
    }

    /// Enters the stage of a pooling that the group's later collectives depend on.
    fn hold_up_group(&mut self, stage: Stage) {
        self.groups[self.run.call.group].set_held_up(true);
        self.run.holds_up_group = true;
        self.run.stage = stage;
    }

    /// Lets the collectives that the run has held up go on, in their order.
    #[inline]
    pub(super) fn release_group(&mut self) {
        if std::mem::take(&mut self.run.holds_up_group) {
            let group = &mut self.groups[self.run.call.group];
            group.set_held_up(false);
            let later = group.running.runs(self.run.number + 1..u64::MAX);
            self.cx.requests.wakeups.runs.extend(later.map(|run| (run, None)));
        }
    }

    /// Chooses the collective's own plan, unless something must be agreed first.
    fn begin(&mut self) -> Outcome {
        let group = &self.groups[self.run.call.group];
        if let Some(error) = group.error_of(self.run.number) {
            return Outcome::Ended(Err(error));
        }
        if group.is_held_up() && !self.run.holds_up_group {
            return Outcome::HeldUp;
        }
        if group.topology.is_none() {
            return self.survey();
        }
        match self.run.call.purpose {
            Purpose::BuiltIn(kind) => self.begin_built_in(kind),
            Purpose::Schedule => self.begin_schedule(),
            Purpose::NewGroup => {
                self.release_group();
                self.create(GroupCreation::new(self.run.call.group, self.run.number).into())
            }
        }
    }

    #[cold]
    fn survey(&mut self) -> Outcome {
        let members = self.groups[self.run.call.group].members();
        let config = &self.cx.config;
        let mut words = vec![0; members.size() * size_of::<SurveyRow>() / size_of::<u64>()];
        bytemuck::cast_slice_mut(&mut words)[members.rank()] = SurveyRow {
            node: config.node,
            preferences: config.collectives.encode(),
            has_shm: self.cx.conn.has_shm().into(),
        };
        self.hold_up_group(Stage::Survey);
        self.pool(Pooling::Gather, words)
    }

    fn conclude_survey(&mut self, rows: &[SurveyRow]) -> Result<()> {
        let group = &mut self.groups[self.run.call.group];
        let first = rows[0].preferences;
        if let Some(rank) = rows.iter().position(|row| row.preferences != first) {
            let variable = Preferences::variable(first, rows[rank].preferences);
            let text = format_args!(
                "{variable} differs between rank 0 and rank {rank}, and every rank must have the same"
            );
            let error = Error::new(ErrorKind::InvalidSetting, text);
            group.set_revocation(Revocation::known_to_all(error.clone()));
            return Err(error);
        }
        let rank = group.members().rank();
        let has_shm = rows.iter().all(|row| row.has_shm != 0);
        group.topology = Some(Topology::new(rows.iter().map(|row| row.node), rank, has_shm));
        Ok(())
    }

    fn begin_built_in(&mut self, kind: Kind) -> Outcome {
        let CollectiveRun { call, geometry, .. } = &*self.run;
        let group = &mut self.groups[call.group];
        let topology = group.topology.as_ref().expect("the group has been surveyed");
        let preferences = &self.cx.config.collectives;
        let ranks = group.members().size();
        let commutes = call.combiner.commutes();
        let has_counts = call.uneven_starts(kind).is_some();
        // A reproducible reduction must not depend on where the ranks are, or on tuning.
        let is_pinned = preferences.is_reproducible && kind.reduces();
        let case = Case {
            kind,
            bytes: if has_counts && kind == Kind::Alltoall { 0 } else { geometry.total },
            ranks,
            nodes: if is_pinned { ranks } else { topology.leaders().len() },
            commutes,
            has_counts,
            may_group: commutes || topology.is_blocked(),
        };
        let verdict = match preferences.forced(&case) {
            // No other rank could pass a block on.
            _ if call.options().has_root_counts => Verdict::Use(Algorithm::Flat),
            Some(algorithm) => Verdict::Use(algorithm),
            None if preferences.tunes && !is_pinned && ranks > 1 => {
                group.trials.next(&case, &*self.cx.host)
            }
            None => Verdict::Use(case.default_algorithm(topology.has_shm())),
        };
        match verdict {
            Verdict::Use(algorithm) => {
                self.write_plan(kind, algorithm);
                self.run.is_settled = self.run.call.details.is_none();
                self.work(Stage::Working, self.run.history)
            }
            Verdict::Time(algorithm) => {
                self.write_plan(kind, algorithm);
                let start = self.cx.host.now();
                self.work(Stage::Timing { case, algorithm, start }, self.run.history)
            }
            Verdict::Pool(costs) => {
                self.hold_up_group(Stage::Tuning(case));
                self.pool(Pooling::Reduce(Reduce::Sum), costs)
            }
        }
    }

    /// Gives the run the plan of an algorithm, unless it has kept that from a like call.
    fn write_plan(&mut self, kind: Kind, algorithm: Algorithm) {
        let run = &mut *self.run;
        if run.algorithm.replace(algorithm) == Some(algorithm) {
            return;
        }
        let group = &self.groups[run.call.group];
        let topology = group.topology.as_ref().expect("the group has been surveyed");
        let plan = &mut run.execution.plan;
        plan.clear();
        let builder = &mut PlanBuilder::new(plan, group.members(), run.call.combiner.commutes());
        algorithms::write(builder, &run.call, &run.geometry, topology, kind, algorithm);
    }

    fn begin_schedule(&mut self) -> Outcome {
        let run = &mut *self.run;
        let members = self.groups[run.call.group].members();
        let schedule = run.call.schedule();
        let plan = &mut run.execution.plan;
        plan.clear();
        plan.steps.extend(schedule.steps.iter().map(|step| step.among(members)));
        plan.scratch = schedule.scratch;
        run.algorithm = None;
        let signature = mix(run.history, run.call.element_hash().into());
        self.work(Stage::Working, signature)
    }

    /// Starts on the collective's own plan, in the program's buffers.
    fn work(&mut self, stage: Stage, signature: u64) -> Outcome {
        self.release_group();
        let run = &mut *self.run;
        let sink = &self.cx.requests[run.request()].span;
        run.stage = stage;
        let workspace = &mut run.execution.workspace;
        workspace.bind(sink, &run.source.unwrap_or(Span::EMPTY));
        if run.call.details.is_some() {
            let members = self.groups[run.call.group].members();
            match run.call.present(workspace, members, &run.geometry, sink, run.source.as_ref()) {
                Ok(presentation) => run.presentation = Some(presentation),
                Err(error) => return Outcome::Failed(error),
            }
        }
        run.load(run.call.combiner.reducer(), signature);
        Outcome::Goes
    }

    /// Goes on with the making of groups, after each of its poolings.
    #[cold]
    fn create(&mut self, mut creation: Box<GroupCreation>) -> Outcome {
        let words = self.run.execution.workspace.take_words();
        let mut next = creation.advance(self.groups, self.run.call.rule(), &words);
        let mut released = None;
        loop {
            match next {
                Next::Retry => {
                    released = creation.release(self.groups);
                    next = creation.propose(self.groups);
                }
                Next::Pool(pooling, words) => {
                    self.run.stage = Stage::Creating(creation);
                    let outcome = self.pool(pooling, words);
                    return released.map_or(outcome, Outcome::Released);
                }
                Next::Done(Ok(made)) => return made.map_or(Outcome::Ended(Ok(())), Outcome::Made),
                Next::Done(Err(error)) => {
                    // The end of a run that fails in this stage releases its name.
                    self.run.stage = Stage::Creating(creation);
                    return Outcome::Ended(Err(error));
                }
            }
        }
    }
}
