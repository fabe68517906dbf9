//! Passes signals on to a job's processes, and decides when they are asked to end, and when killed.

use std::{
    collections::{HashMap, HashSet},
    process::ExitStatus,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};

use super::{
    family::{self, Member},
    signals, verdict,
};
use crate::stdio::Standard;

/// After a failure, the time that its cause has to show itself and its peers have to report it.
const SETTLE: Duration = Duration::from_millis(100);
/// The time between asking processes to end and killing them.
const GRACE: Duration = Duration::from_secs(2);
/// How long a process that has not joined the job may clean up, once a signal has ended a rank.
const CLEANING: Duration = Duration::from_secs(10);
/// How much longer than [`GRACE`] a process has while the job's output waits for its reader.
const SLOW_READER: Duration = Duration::from_secs(30);
/// How often to look at what gives no notice: a grandchild's end, and a reader's progress.
pub(super) const GLANCE: Duration = Duration::from_millis(20);

/// What is known of the job's processes without listing them.
pub(super) struct Known<'a> {
    /// The process that was started for each rank, until it is reaped.
    pub(super) ranks: &'a HashMap<Pid, usize>,
    /// Gives the processes that have joined the job.
    pub(super) programs: &'a dyn Fn() -> HashSet<Pid>,
}

enum Phase {
    Running,
    /// A rank failed at this moment.
    Settling(Instant),
    /// The processes have been asked to end.
    Asked {
        since: Instant,
        deadline: Instant,
        /// The processes that have not been asked yet, since they may be passing on the last output.
        filters: Vec<Member>,
    },
    Over,
}

/// The last signal that asked the job to end.
struct Interruption {
    signal: Signal,
    time: Instant,
    /// The ranks' processes that may be acting on it, and those of them that have joined the job.
    others: Vec<Member>,
    programs: Vec<Member>,
    /// When it last ended a rank. That may have been only a wrapper, around a program that goes on.
    ended_a_rank: Option<Instant>,
}

impl Interruption {
    fn is_cleaning_up(&mut self) -> bool {
        let Some(time) = self.ended_a_rank else { return false };
        any_alive(&mut self.programs) || (time.elapsed() < CLEANING && any_alive(&mut self.others))
    }
}

fn any_alive(members: &mut Vec<Member>) -> bool {
    while members.pop_if(|member| !member.is_alive()).is_some() {}
    !members.is_empty()
}

pub(super) struct Ending {
    phase: Phase,
    interruption: Option<Interruption>,
    /// How often INT or TERM has come.
    interrupts: u32,
    /// When to kill a job that has been interrupted twice.
    kill_time: Option<Instant>,
}

impl Ending {
    pub(super) fn new() -> Self {
        Self { phase: Phase::Running, interruption: None, interrupts: 0, kill_time: None }
    }

    /// Whether the launcher has asked the ranks to end, so that their failures mean nothing.
    pub(super) fn has_asked(&self) -> bool {
        matches!(self.phase, Phase::Asked { .. } | Phase::Over)
    }

    pub(super) fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Over)
    }

    pub(super) fn is_interrupted(&self) -> bool {
        self.interruption.is_some()
    }

    /// Whether INT or TERM has come twice.
    pub(super) fn is_urgent(&self) -> bool {
        self.interrupts > 1
    }

    /// The last signal that asked the job to end.
    pub(super) fn signal(&self) -> Option<Signal> {
        self.interruption.as_ref().map(|interruption| interruption.signal)
    }

    /// Whether [`Self::advance`] has anything to do as time passes.
    pub(super) fn is_timed(&self, known: &Known) -> bool {
        !matches!(self.phase, Phase::Running) || self.kill_time.is_some() || known.ranks.is_empty()
    }

    /// `has_reached_group` says that a terminal has sent it to the launcher's process group.
    pub(super) fn forward(&mut self, signal: Signal, has_reached_group: bool, known: &Known) {
        let members = family::descendants();
        let programs = (known.programs)();
        if members.is_empty() && !has_reached_group {
            signal_ranks(signal, known);
        }
        for member in signals::recipients(signal, &members, &programs) {
            if !(has_reached_group && member.is_in_group) {
                send(member, signal);
            }
        }
        if !signals::is_ending(signal) {
            return;
        }
        // Processes that outlived their wrappers at an earlier signal are still waited for.
        let earlier = self.interruption.take();
        let ended_a_rank = earlier.as_ref().and_then(|earlier| earlier.ended_a_rank);
        let acting = members.into_iter().filter(|member| {
            let is_of_a_rank = known.ranks.contains_key(&member.root) || ended_a_rank.is_some();
            is_of_a_rank && !member.ignores(signal)
        });
        let (programs, others) = acting.partition(|member| programs.contains(&member.pid));
        let time = Instant::now();
        self.interruption = Some(Interruption { signal, time, others, programs, ended_a_rank });
        if [Signal::INT, Signal::TERM].contains(&signal) {
            self.interrupts += 1;
            if self.is_urgent() {
                self.kill_time.get_or_insert(time + GRACE);
            }
        }
    }

    pub(super) fn rank_exited(&mut self, status: ExitStatus) {
        if let Some(interruption) = &mut self.interruption {
            let is_by_signal = verdict::fatal_signal(status) == Some(interruption.signal.as_raw());
            if is_by_signal || interruption.time.elapsed() < CLEANING {
                interruption.ended_a_rank = Some(Instant::now());
            }
        }
    }

    pub(super) fn rank_failed(&mut self) {
        if matches!(self.phase, Phase::Running) {
            self.phase = Phase::Settling(Instant::now());
        }
    }

    /// Asks every process to end, if that has not been done.
    pub(super) fn ask(&mut self, known: &Known) {
        if self.has_asked() {
            return;
        }
        let members = family::descendants();
        let programs = (known.programs)();
        if members.is_empty() {
            signal_ranks(Signal::TERM, known);
        }
        let input = rustix::fs::fstat(rustix::stdio::stdin()).ok().map(|stat| stat.st_ino);
        let mut asked = HashSet::new();
        for member in signals::recipients(Signal::TERM, &members, &programs) {
            // As in `exec > >(tee log)`, a filter outlives its rank until it has passed all on.
            let is_filter = !known.ranks.contains_key(&member.root)
                && !programs.contains(&member.pid)
                && member.pipe(0).is_some_and(|pipe| Some(pipe) != input);
            if !is_filter {
                send(member, Signal::TERM);
                asked.insert(member.pid);
            }
        }
        let filters = members.into_iter().filter(|member| !asked.contains(&member.pid)).collect();
        let since = Instant::now();
        self.phase = Phase::Asked { since, deadline: since + GRACE, filters };
    }

    /// `has_suspect` says that a rank which has yet to exit may be the cause of the failure.
    pub(super) fn advance(&mut self, has_suspect: bool, known: &Known) {
        let now = Instant::now();
        if self.kill_time.take_if(|time| *time <= now).is_some() {
            signal_ranks(Signal::KILL, known);
            for member in family::descendants() {
                member.signal(Signal::KILL);
            }
        }
        let is_interrupted = self.is_interrupted();
        let has_settled = match &mut self.phase {
            Phase::Running => known.ranks.is_empty(),
            Phase::Settling(since) => {
                let time = if has_suspect || is_interrupted { GRACE } else { SETTLE };
                known.ranks.is_empty() || now >= *since + time
            }
            Phase::Asked { since, deadline, filters } => {
                let may_wait =
                    now < *since + SLOW_READER || (!is_interrupted && any_alive(filters));
                if may_wait && (Standard::Output.is_full() || Standard::Error.is_full()) {
                    *deadline = now + GRACE;
                }
                if now >= *deadline && any_alive(filters) {
                    filters.drain(..).for_each(|filter| send(&filter, Signal::TERM));
                    *deadline = now + GRACE;
                } else if now >= *deadline {
                    self.phase = Phase::Over;
                }
                false
            }
            Phase::Over => false,
        };
        if has_settled && !self.interruption.as_mut().is_some_and(Interruption::is_cleaning_up) {
            self.ask(known);
        }
    }
}

/// A process that is stopped can act on an ending signal only once it is continued.
fn send(member: &Member, signal: Signal) {
    member.signal(signal);
    if signals::is_ending(signal) && member.is_stopped {
        member.signal(Signal::CONT);
    }
}

/// Reaches the processes that the launcher started itself, even without `/proc`.
fn signal_ranks(signal: Signal, known: &Known) {
    for &pid in known.ranks.keys() {
        let _ = kill_process(pid, signal);
    }
}
