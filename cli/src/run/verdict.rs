//! Decides which rank a failed job is blamed on.
//!
//! The peers of a rank that fails often fail in turn, and can even exit first. But a rank leaves the
//! job before its peers can notice, so the order of leaving tells the cause from its effects. News from
//! another node can be overtaken by its effects, so a rank also says which peer it had lost.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fmt,
    ops::Range,
    os::unix::process::ExitStatusExt,
    process::ExitStatus,
};

use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use super::nodes::Layout;

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Cause {
    /// With the status that `wait` gave.
    Exit(i32),
    Abort(u8),
    /// The launcher of the rank's node cannot go on, which ends the job.
    Launcher {
        status: u8,
        complaint: String,
    },
    /// That launcher has gone, and its ranks with it.
    Lost {
        complaint: String,
    },
}

/// A rank's place in the order of leaving the job, or of closing the last endpoint.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Departure {
    /// False if its program was killed, which peers may notice before the launcher does.
    was_willing: bool,
    /// The latest that it can have been, which is `order` unless its effects were heard of first.
    bound: usize,
    order: usize,
    rank: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Failure {
    cause: Cause,
    departure: Departure,
    /// Another rank, whose program had failed before, though its script has not.
    after: Option<usize>,
    /// The number of the last program that the rank ran.
    program: Option<u64>,
}

#[derive(Clone, Copy, Default)]
struct Rank {
    departure: Option<Departure>,
    program: Option<u64>,
}

pub(super) struct Verdict {
    layout: Layout,
    ranks: Vec<Rank>,
    departures: usize,
    /// The ranks that are known only from a peer to have left, each with the place that is kept for it.
    missed: BTreeMap<usize, usize>,
    /// The ranks that have left, and have not exited.
    lingering: BTreeSet<Departure>,
    /// For each number of a program, the first rank on which it ended without finalizing.
    crashes: HashMap<u64, Departure>,
    blamed: Option<Failure>,
}

impl Verdict {
    pub(super) fn new(layout: Layout) -> Self {
        Self {
            ranks: vec![Rank::default(); layout.size()],
            layout,
            departures: 0,
            missed: BTreeMap::new(),
            lingering: BTreeSet::new(),
            crashes: HashMap::new(),
            blamed: None,
        }
    }

    pub(super) fn entered(&mut self, rank: usize, program: u64) {
        if let Some(departure) = self.ranks[rank].departure {
            self.lingering.remove(&departure);
        }
        self.missed.remove(&rank);
        self.ranks[rank] = Rank { departure: None, program: Some(program) };
    }

    pub(super) fn left(&mut self, rank: usize) {
        self.departure(rank);
    }

    pub(super) fn missed(&mut self, rank: usize) {
        if self.ranks[rank].departure.is_none() {
            self.missed.entry(rank).or_insert(self.departures);
            self.departures += 1;
        }
    }

    pub(super) fn crashed(&mut self, rank: usize, had_attached: bool) {
        let departure = self.depart(rank, !had_attached);
        if let Some(program) = self.ranks[rank].program {
            let first = self.crashes.entry(program).or_insert(departure);
            *first = departure.min(*first);
        }
    }

    pub(super) fn exited(&mut self, rank: usize) {
        let departure = self.departure(rank);
        self.lingering.remove(&departure);
    }

    pub(super) fn failed(&mut self, rank: usize, cause: Cause) -> Failure {
        let departure = self.departure(rank);
        let failure = Failure { cause, departure, after: None, program: self.ranks[rank].program };
        if self.blamed.as_ref().is_none_or(|blamed| failure.innocence() < blamed.innocence()) {
            self.blamed = Some(failure.clone());
        }
        failure
    }

    /// Whether one of these ranks has left the job and not exited, so that others may have failed for want of it.
    pub(super) fn is_any_lingering(&self, ranks: Range<usize>) -> bool {
        self.lingering.iter().any(|departure| ranks.contains(&departure.rank))
            || self.missed.range(ranks).next().is_some()
    }

    /// Whether a rank that left before the one that is blamed may yet turn out to be the cause.
    pub(super) fn has_suspect(&self) -> bool {
        let Some(Failure { departure: blamed, .. }) = &self.blamed else { return false };
        self.lingering.first().is_some_and(|suspect| suspect < blamed)
            || blamed.was_willing && self.missed.values().any(|&place| place < blamed.bound)
    }

    pub(super) fn blamed(&self) -> Option<Failure> {
        let blamed = self.blamed.clone()?;
        let crash = blamed.program.and_then(|program| self.crashes.get(&program));
        let is_cause = |crash: &&Departure| {
            **crash < blamed.departure
                && crash.rank != blamed.departure.rank
                && blamed.may_be_an_effect()
        };
        let after = crash.filter(is_cause).map(|crash| crash.rank);
        Some(Failure { after, ..blamed })
    }

    fn departure(&mut self, rank: usize) -> Departure {
        self.depart(rank, true)
    }

    /// Gives the rank a place, unless it has one.
    fn depart(&mut self, rank: usize, was_willing: bool) -> Departure {
        *self.ranks[rank].departure.get_or_insert_with(|| {
            // A node tells of its ranks in order, so this one left no later than any of them that is missed.
            let neighbours = self.layout.ranks_of(self.layout.node_of(rank));
            let order = self.departures;
            let bound =
                self.missed.range(neighbours).fold(order, |bound, (_, &place)| bound.min(place));
            let departure = Departure { was_willing, bound, order, rank };
            self.missed.remove(&rank);
            self.departures += 1;
            self.lingering.insert(departure);
            departure
        })
    }
}

/// The signal that ended a process, or by the shell's convention the program that it ran.
pub(super) fn fatal_signal(exit: ExitStatus) -> Option<i32> {
    exit.signal().or(exit.code().map(|code| code - 128).filter(|&signal| signal > 0))
}

pub(super) fn name(signal: i32) -> String {
    Signal::try_from(signal).map_or(format!("signal {signal}"), |signal| signal.to_string())
}

impl Cause {
    pub(super) fn exit(status: ExitStatus) -> Self {
        Self::Exit(status.into_raw())
    }

    /// Whether it ends the job even under `--keep-going`, and at once.
    pub(super) fn is_fatal(&self) -> bool {
        match self {
            Self::Abort(_) | Self::Launcher { .. } => true,
            Self::Exit(_) | Self::Lost { .. } => false,
        }
    }
}

impl Failure {
    fn exit(&self) -> Option<ExitStatus> {
        if let Cause::Exit(raw) = self.cause { Some(ExitStatus::from_raw(raw)) } else { None }
    }

    fn signal(&self) -> Option<i32> {
        self.exit()?.signal()
    }

    pub(super) fn rank(&self) -> usize {
        self.departure.rank
    }

    /// Whether it is that of a whole node, and not of one rank.
    pub(super) fn is_of_node(&self) -> bool {
        match self.cause {
            Cause::Launcher { .. } | Cause::Lost { .. } => true,
            Cause::Exit(_) | Cause::Abort(_) => false,
        }
    }

    /// The shell's convention: the exit code, or 128 and the signal.
    pub(super) fn status(&self) -> u8 {
        match self.cause {
            Cause::Exit(raw) => {
                ExitStatus::from_raw(raw).code().or(self.signal().map(|n| 128 + n)).unwrap_or(1)
                    as u8
            }
            Cause::Abort(status) | Cause::Launcher { status, .. } => status,
            Cause::Lost { .. } => 1,
        }
    }

    /// Whether the user brought it about, with Ctrl-C or by closing the job's output.
    pub(super) fn was_asked_for(&self) -> bool {
        [Signal::SIGINT, Signal::SIGPIPE].iter().any(|&signal| self.signal() == Some(signal as i32))
    }

    /// No rank is killed by another's failure, though one may abort over it.
    fn may_be_an_effect(&self) -> bool {
        !self.is_of_node() && self.signal().is_none_or(|signal| signal == Signal::SIGABRT as i32)
    }

    pub(super) fn is_by(&self, signal: rustix::process::Signal) -> bool {
        self.exit().and_then(fatal_signal) == Some(signal.as_raw())
    }

    /// The least is blamed.
    fn innocence(&self) -> (bool, Departure) {
        (self.may_be_an_effect(), self.departure)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(first) = self.after {
            write!(f, "the program of rank {first} failed or was killed, and then ")?;
        }
        let rank = self.rank();
        match &self.cause {
            Cause::Abort(code) => write!(f, "rank {rank} aborted the job with status {code}"),
            Cause::Exit(_) => match self.signal() {
                Some(signal) => write!(f, "rank {rank} was killed by {}", name(signal)),
                None => write!(f, "rank {rank} exited with status {}", self.status()),
            },
            Cause::Launcher { complaint, .. } | Cause::Lost { complaint } => f.write_str(complaint),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_abort_is_blamed_although_its_effect_on_another_node_is_heard_of_first() {
        let mut verdict = Verdict::new(Layout::new(0, [1, 2]));
        verdict.missed(2);
        verdict.failed(0, Cause::Exit(1 << 8));
        assert!(verdict.has_suspect());
        verdict.failed(1, Cause::Abort(7));
        assert_eq!(verdict.blamed().unwrap().status(), 7);
    }
}
