//! Groups of processes, each of which is named by its rank in the job.

use std::{cell::OnceCell, collections::HashMap, rc::Rc};

use crate::{
    abi::{
        arguments::{Numbers, Place},
        constants::*,
    },
    error::{Error, Result, ensure},
    handle::{Handle, Object, object},
    job,
};

pub struct Group {
    handle: Handle<Self>,
    pub processes: Vec<u32>,
    ranks: OnceCell<HashMap<u32, usize>>,
}

object!(
    Group,
    "group",
    GROUP_NULL,
    ERR_GROUP,
    fn predefined(handle: i32) -> Result<Option<Self>> {
        let make = || Self {
            handle: Handle::predefined(handle),
            processes: Vec::new(),
            ranks: OnceCell::new(),
        };
        Ok((handle == GROUP_EMPTY).then(make))
    }
);

impl Group {
    pub fn new(processes: impl IntoIterator<Item = u32>) -> Result<Rc<Self>> {
        let processes = Vec::from_iter(processes);
        if processes.is_empty() {
            return Self::from_handle(GROUP_EMPTY);
        }
        Ok(Rc::new(Self { handle: Handle::new(), processes, ranks: OnceCell::new() }))
    }

    pub fn size(&self) -> usize {
        self.processes.len()
    }

    pub fn rank_of(&self, process: u32) -> Option<usize> {
        self.ranks
            .get_or_init(|| self.processes.iter().copied().zip(0..).collect())
            .get(&process)
            .copied()
    }

    /// This process's.
    pub fn rank(&self) -> Result<Option<usize>> {
        let own = job::own_process()?;
        Ok(self.processes.iter().position(|&process| process == own))
    }

    pub fn check_rank(&self, rank: i32) -> Result<usize> {
        ensure!(
            (rank as usize) < self.size(),
            ERR_RANK,
            "there is no rank {rank} in a group of {}",
            self.size()
        );
        Ok(rank as usize)
    }

    /// The ranks that its processes have in `whole`, which must have them all.
    pub fn ranks_in(&self, whole: &Self) -> Result<Vec<usize>> {
        let ranks =
            self.processes.iter().map(|&process| whole.rank_of(process)).collect::<Option<_>>();
        ranks.ok_or_else(|| {
            Error::new(
                ERR_GROUP,
                "the group has a process that the communicator or window does not",
            )
        })
    }

    fn those_in(&self, other: &Self, are_in: bool) -> impl Iterator<Item = u32> {
        self.processes
            .iter()
            .copied()
            .filter(move |&process| other.rank_of(process).is_some() == are_in)
    }
}

pub fn size(group: Rc<Group>) -> Result<i32> {
    Ok(group.size() as i32)
}

pub fn rank(group: Rc<Group>) -> Result<i32> {
    Ok(group.rank()?.map_or(UNDEFINED, |rank| rank as i32))
}

pub fn translate_ranks(
    from: Rc<Group>,
    count: i32,
    ranks: Numbers,
    to: Rc<Group>,
    translated: Numbers,
) -> Result<()> {
    ensure!(count >= 0, ERR_ARG, "there cannot be {count} ranks");
    let translate = |rank| match rank {
        PROC_NULL => Ok(PROC_NULL),
        _ => Ok(to
            .rank_of(from.processes[from.check_rank(rank)?])
            .map_or(UNDEFINED, |rank| rank as i32)),
    };
    translated
        .write(&ranks.read_ints(count)?.into_iter().map(translate).collect::<Result<Vec<_>>>()?)
}

pub fn compare(first: Rc<Group>, second: Rc<Group>) -> Result<i32> {
    let has_same_members =
        || first.size() == second.size() && first.those_in(&second, false).next().is_none();
    Ok(if first.processes == second.processes {
        IDENT
    } else if has_same_members() {
        SIMILAR
    } else {
        UNEQUAL
    })
}

pub fn union(first: Rc<Group>, second: Rc<Group>) -> Result<Rc<Group>> {
    Group::new(first.processes.iter().copied().chain(second.those_in(&first, false)))
}

pub fn intersection(first: Rc<Group>, second: Rc<Group>) -> Result<Rc<Group>> {
    Group::new(first.those_in(&second, true))
}

pub fn difference(first: Rc<Group>, second: Rc<Group>) -> Result<Rc<Group>> {
    Group::new(first.those_in(&second, false))
}

/// The group of some ranks in their order, or of all the others.
fn subgroup(
    includes: bool,
    group: &Group,
    ranks: impl IntoIterator<Item = i32>,
) -> Result<Rc<Group>> {
    let mut is_listed = vec![false; group.size()];
    let mut listed = Vec::new();
    for rank in ranks {
        let index = group.check_rank(rank)?;
        ensure!(
            !std::mem::replace(&mut is_listed[index], true),
            ERR_RANK,
            "rank {rank} is listed twice"
        );
        listed.push(group.processes[index]);
    }
    if includes {
        return Group::new(listed);
    }
    Group::new(
        group
            .processes
            .iter()
            .zip(is_listed)
            .filter(|(_, is_listed)| !is_listed)
            .map(|(&process, _)| process),
    )
}

pub fn select(includes: bool, group: Rc<Group>, count: i32, ranks: Numbers) -> Result<Rc<Group>> {
    ensure!(count >= 0, ERR_ARG, "there cannot be {count} ranks");
    subgroup(includes, &group, ranks.read_ints(count)?)
}

pub fn select_ranges(
    includes: bool,
    group: Rc<Group>,
    count: i32,
    ranges: Numbers,
) -> Result<Rc<Group>> {
    ensure!(count >= 0, ERR_ARG, "there cannot be {count} ranges");
    let ranges = ranges.read(3 * i64::from(count))?;
    let (ranges, _) = ranges.as_chunks();
    for &[first, last, stride] in ranges {
        ensure!(
            stride != 0 && (last - first) * stride >= 0,
            ERR_ARG,
            "steps of {stride} do not lead from {first} to {last}"
        );
    }
    let expand = |&[first, last, stride]: &[i64; 3]| {
        (0..=(last - first) / stride).map(move |step| (first + step * stride) as i32)
    };
    subgroup(includes, &group, ranges.iter().flat_map(expand))
}

pub fn free(place: Place) -> Result<()> {
    Group::from_handle(place.handle()).map(|group| group.free(place))
}
