//! The launcher's side of PMI-1: a store of keys, and a barrier. It does no I/O.
//!
//! A rank may run several programs, one after another. The first programs of all the ranks share a
//! store and a barrier, and so do the second ones, and so on.
//!
//! It has two commands of its own, for a rank that recognises the store's name. That sends `closed`
//! before its peers can see its last endpoint close, since it does not finalize until it exits. It
//! sends `failing`, which has no answer, when it is about to exit with a failure. Both may have
//! `lost=N`, which names a rank that left before.
//!
//! A barrier fails once a rank that it needs has ended. In a job that keeps going, it does without that rank.
//!
//! On several nodes each launcher has a copy of the store, and follows the others' [`Change`]s. Those
//! of one node come in order, but may overtake another's, so each says which barrier it concerns.

use std::collections::{HashMap, HashSet};

use matchwire::internal::JOB_KEY;
use serde::{Deserialize, Serialize};

use super::nodes::Layout;

const STORE: &str = "matchwire";
const KEY_LIMIT: usize = 64;
const VALUE_LIMIT: usize = 1024;
/// Several times the longest request that the limits allow.
pub(super) const LINE_LIMIT: usize = 8192;

/// What a request means for the job, apart from its answers.
pub(super) enum Effect {
    None,
    /// The rank is starting a program, or opening an endpoint.
    Open,
    /// It has none left, but may open another.
    Close,
    Finalize,
    /// Its program is about to exit with a failure.
    Fail,
    Abort(u8),
}

/// How far a rank has got, or which barrier it is in.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Position {
    /// How many of the rank's programs have ended.
    program: u64,
    /// How many barriers the next of them is past.
    barriers: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Absence {
    rank: usize,
    /// The first barrier that fails for want of it.
    from: Position,
}

/// What a rank has done to the store or its barriers.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Change {
    Put {
        program: u64,
        key: String,
        value: String,
    },
    Barrier(usize, Position),
    /// Its program has ended, and will enter no more barriers.
    Ended(Absence),
    /// The rank has exited, so no later program of it will enter a barrier.
    Departed(Absence),
}

impl Change {
    /// Nothing is known of how far the ranks of a lost node had got.
    pub(super) fn loss_of(rank: usize) -> Self {
        Self::Departed(Absence { rank, from: Position::default() })
    }
}

/// What the programs with the same number share.
#[derive(Default)]
struct Stage {
    store: HashMap<String, String>,
    /// How many barriers all have entered.
    passed: u64,
    /// How many have entered each of the later ones.
    arrivals: HashMap<u64, usize>,
    /// This node's ranks that are in each barrier.
    waiting: HashMap<u64, Vec<usize>>,
    /// How many barriers each rank has entered.
    entered: HashMap<usize, u64>,
    /// The ranks whose programs have ended.
    ended: HashSet<usize>,
    /// The one that ended before the earliest barrier.
    missing: Option<Absence>,
}

#[derive(Clone, Copy, Default)]
struct Program {
    /// Its next barrier.
    position: Position,
    has_started: bool,
}

pub(super) struct Server {
    /// By rank. Only this node's are kept up.
    programs: Vec<Program>,
    stages: HashMap<u64, Stage>,
    /// The rank that exited before the earliest barrier.
    departed: Option<Absence>,
    /// Every rank that has exited, in a job that keeps going.
    exited: Option<HashSet<usize>>,
    mapping: String,
    job_key: Option<[u8; 32]>,
    /// Lines to send, each with its rank.
    pub(super) answers: Vec<(usize, String)>,
    /// What this node's ranks have done, until the others are told.
    pub(super) changes: Vec<Change>,
}

/// The value of one of a request's `key=value` fields, which is empty if there is none.
pub(super) fn field<'a>(line: &'a str, key: &str) -> &'a str {
    let mut fields = line.split_whitespace();
    fields.find_map(|field| field.strip_prefix(key)?.strip_prefix('=')).unwrap_or_default()
}

fn keep_earlier(known: &mut Option<Absence>, new: Absence) {
    if known.is_none_or(|known| new.from < known.from) {
        *known = Some(new);
    }
}

impl Server {
    pub(super) fn new(layout: &Layout, job_key: Option<[u8; 32]>, keeps_going: bool) -> Self {
        Self {
            programs: vec![Program::default(); layout.size()],
            stages: HashMap::new(),
            departed: None,
            exited: keeps_going.then(HashSet::new),
            mapping: layout.mapping(),
            job_key,
            answers: Vec::new(),
            changes: Vec::new(),
        }
    }

    /// The number of the rank's present program, or else of its next.
    pub(super) fn program(&self, rank: usize) -> u64 {
        self.programs[rank].position.program
    }

    pub(super) fn request(&mut self, rank: usize, line: &str) -> Effect {
        let field = |key| field(line, key);
        let command = field("cmd");
        let key = field("key");
        let value = field("value");
        if command == "init" {
            self.end_program(rank);
        }
        self.programs[rank].has_started = true;
        let size = self.programs.len();
        let program = self.program(rank);
        let answer = match command {
            "init" => {
                let rc = if field("pmi_version") == "1" { 0 } else { -1 };
                format!("response_to_init rc={rc} pmi_version=1 pmi_subversion=1")
            }
            "get_maxes" => {
                format!(
                    "maxes rc=0 kvsname_max=256 keylen_max={KEY_LIMIT} vallen_max={VALUE_LIMIT}"
                )
            }
            "get_my_kvsname" => format!("my_kvsname rc=0 kvsname={STORE}"),
            "get_appnum" => "appnum rc=0 appnum=0".to_owned(),
            "get_universe_size" => format!("universe_size rc=0 size={size}"),
            "put" if key.is_empty() || key.len() > KEY_LIMIT || value.len() > VALUE_LIMIT => {
                "put_result rc=1 msg=the_key_is_empty_or_the_key_or_value_is_too_long".to_owned()
            }
            "put" => {
                self.record(Change::Put { program, key: key.to_owned(), value: value.to_owned() });
                "put_result rc=0".to_owned()
            }
            "get" => match self.get(program, key) {
                Some(value) => format!("get_result rc=0 value={value}"),
                None => "get_result rc=1 msg=there_is_no_such_key".to_owned(),
            },
            "barrier_in" => {
                let position = self.programs[rank].position;
                self.programs[rank].position.barriers += 1;
                let stage = self.stages.entry(program).or_default();
                stage.waiting.entry(position.barriers).or_default().push(rank);
                self.record(Change::Barrier(rank, position));
                return Effect::Open;
            }
            "abort" => {
                return Effect::Abort(
                    field("exitcode").parse::<i32>().map_or(1, |code| code as u8),
                );
            }
            "failing" => return Effect::Fail,
            "closed" => "closed_ack rc=0".to_owned(),
            "finalize" => "finalize_ack rc=0".to_owned(),
            _ => "error rc=1 msg=the_command_is_not_supported".to_owned(),
        };
        self.answers.push((rank, format!("cmd={answer}\n")));
        match command {
            "init" => Effect::Open,
            "closed" => Effect::Close,
            "finalize" => {
                self.end_program(rank);
                Effect::Finalize
            }
            _ => Effect::None,
        }
    }

    fn get(&self, program: u64, key: &str) -> Option<String> {
        match key {
            "PMI_process_mapping" => Some(self.mapping.clone()),
            JOB_KEY => self.job_key.map(hex::encode),
            _ => self.stages.get(&program)?.store.get(key).cloned(),
        }
    }

    /// A rank that ends inside a barrier fails that one too.
    fn absence(&self, rank: usize) -> Absence {
        let Position { program, barriers } = self.programs[rank].position;
        let passed = self.stages.get(&program).map_or(0, |stage| stage.passed);
        Absence { rank, from: Position { program, barriers: barriers.min(passed) } }
    }

    /// Fails the barriers of the programs that ran with the rank's present one, if it has one.
    pub(super) fn end_program(&mut self, rank: usize) {
        if self.programs[rank].has_started {
            let absence = self.absence(rank);
            let position = Position { program: absence.from.program + 1, barriers: 0 };
            self.programs[rank] = Program { position, has_started: false };
            self.record(Change::Ended(absence));
        }
    }

    /// Fails the present barriers and all later ones, which could otherwise never end.
    pub(super) fn depart(&mut self, rank: usize) {
        self.record(Change::Departed(self.absence(rank)));
    }

    fn record(&mut self, change: Change) {
        self.changes.push(change.clone());
        self.apply(change);
    }

    pub(super) fn apply(&mut self, change: Change) {
        let size = self.programs.len();
        match change {
            Change::Put { program, key, value } => {
                self.stages.entry(program).or_default().store.insert(key, value);
            }
            Change::Barrier(rank, Position { program, barriers }) => {
                let stage = self.stages.entry(program).or_default();
                *stage.arrivals.entry(barriers).or_default() += 1;
                stage.entered.insert(rank, barriers + 1);
                self.release_barriers(program);
            }
            Change::Ended(absence) => {
                let program = absence.from.program;
                let stage = self.stages.entry(program).or_default();
                stage.ended.insert(absence.rank);
                // A program that ends because a rank has exited is not the one to name.
                let rank = self.departed.map_or(absence.rank, |departed| departed.rank);
                keep_earlier(&mut stage.missing, Absence { rank, ..absence });
                self.release_barriers(program);
                if self.stages[&program].ended.len() == size {
                    self.stages.remove(&program);
                }
            }
            Change::Departed(absence) => {
                keep_earlier(&mut self.departed, absence);
                if let Some(exited) = &mut self.exited {
                    exited.insert(absence.rank);
                }
                for program in Vec::from_iter(self.stages.keys().copied()) {
                    self.release_barriers(program);
                }
            }
        }
    }

    fn release_barriers(&mut self, program: u64) {
        let Some(stage) = self.stages.get_mut(&program) else { return };
        while let Some(&arrivals) = stage.arrivals.get(&stage.passed) {
            let gone = self.exited.iter().flat_map(|exited| exited.union(&stage.ended));
            let excused = gone
                .filter(|rank| stage.entered.get(rank).is_none_or(|&count| count <= stage.passed));
            if arrivals + excused.count() < self.programs.len() {
                break;
            }
            stage.arrivals.remove(&stage.passed);
            stage.passed += 1;
        }
        let absences =
            if self.exited.is_some() { [None; 2] } else { [stage.missing, self.departed] };
        stage.waiting.retain(|&barriers, ranks| {
            let position = Position { program, barriers };
            let answer = match absences.iter().flatten().find(|absence| absence.from <= position) {
                Some(Absence { rank, .. }) => {
                    format!("cmd=barrier_out rc=1 msg=rank_{rank}_has_ended\n")
                }
                None if barriers < stage.passed => "cmd=barrier_out rc=0\n".to_owned(),
                None => return true,
            };
            self.answers.extend(ranks.iter().map(|&rank| (rank, answer.clone())));
            false
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fast_nodes_news_neither_ends_nor_fails_the_barrier_that_it_has_passed() {
        let mut server = Server::new(&Layout::new(0, [1, 1, 1]), None, false);
        let barrier = |barriers| Position { program: 0, barriers };
        server.request(0, "cmd=barrier_in");
        server.apply(Change::Barrier(1, barrier(0)));
        server.apply(Change::Barrier(1, barrier(1)));
        server.apply(Change::Departed(Absence { rank: 1, from: barrier(1) }));
        assert!(server.answers.is_empty());
        server.apply(Change::Barrier(2, barrier(0)));
        server.request(0, "cmd=barrier_in");
        let answers = Vec::from_iter(server.answers.iter().map(|(_, line)| line.trim()));
        assert_eq!(answers, ["cmd=barrier_out rc=0", "cmd=barrier_out rc=1 msg=rank_1_has_ended"]);
    }
}
