//! The calls that make a communicator from another, or from a group.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    rc::Rc,
};

use matchwire::{Op, action::Single, buffer::NewGroup};

use super::{Comm, Sides};
use crate::{
    abi::constants::*,
    attribute,
    collective::internal,
    engine::{self, transfer, waiting::block_on},
    error::{
        Result, ensure,
        handler::{Errhandler, HandlerSlot, Subject},
    },
    group::Group,
    handle::{Handle, Object},
    info::{self, Info},
    job, p2p,
    request::Request,
};

/// Starts an operation of the endpoint's that makes a group, of which this process may be no member.
pub fn make_group<A: Single>(
    op: Op<A, NewGroup>,
) -> Result<impl Future<Output = Result<Option<matchwire::Group>>> + use<A>> {
    // The places of groups that have been freed are taken back first.
    engine::endpoint()?.progress();
    let completion = transfer::making(op)?;
    Ok(async { Ok(completion.await?.take_group()) })
}

/// Starts an operation that makes a group for every caller, and then gives `comm` that group's members.
pub fn populate<A: Single>(
    comm: Rc<Comm>,
    op: Op<A, NewGroup>,
    sides: Option<Sides>,
) -> Result<impl Future<Output = Result<Rc<Comm>>> + use<A>> {
    let group = make_group(op)?;
    Ok(async { Ok(comm.with_members(group.await?.expect("every caller is a member"), sides)) })
}

/// Has some processes make a communicator by themselves. Calls meet only if they have the same `label`.
pub fn form(
    comm: Rc<Comm>,
    processes: &[u32],
    label: impl Hash,
    sides: Option<Sides>,
) -> Result<Rc<Comm>> {
    let everyone = job::everyone()?;
    let peers = Vec::from_iter(processes.iter().map(|&process| everyone.peer(process as usize)));
    block_on(populate(comm, Op::form_labelled_group(&peers, hash(label)), sides)?)
}

/// It is the same in every process.
pub fn hash(label: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(label)
}

pub fn make_predefined() -> Result<()> {
    let named = |handle, name: &str| {
        let comm = Comm::new(Handle::predefined(handle), HandlerSlot::default());
        comm.name.replace(name.to_owned());
        comm
    };
    named(COMM_WORLD, "MPI_COMM_WORLD").with_members(job::everyone()?, None).into_handle();
    form(named(COMM_SELF, "MPI_COMM_SELF"), &[job::own_process()?], COMM_SELF, None)?.into_handle();
    Ok(())
}

impl Comm {
    /// One with the same topology. It has no members yet, no attributes and no hints.
    fn likeness(&self) -> Rc<Self> {
        let new = self.child();
        new.topology.replace(self.topology.borrow().clone());
        new
    }

    /// Starts to give `new` its own members.
    fn copy_members(
        &self,
        new: Rc<Self>,
    ) -> Result<impl Future<Output = Result<Rc<Self>>> + use<>> {
        let members = self.members()?;
        populate(new, Op::duplicate(&members.group), Some(members.sides.clone()))
    }

    pub fn duplicate(&self) -> Result<Rc<Self>> {
        block_on(self.copy_members(self.likeness())?)
    }

    /// Makes an intracommunicator for each colour, of the members of both sides.
    pub fn split(&self, colour: Option<u64>, key: i64) -> Result<Option<Rc<Self>>> {
        let group = block_on(make_group(Op::split(&self.members()?.group, colour, key))?)?;
        Ok(group.map(|group| self.child().with_members(group, None)))
    }

    /// Splits by colour. An intercommunicator gives an intercommunicator for each colour that both its sides have.
    fn split_sides(self: &Rc<Self>, colour: Option<u64>, key: i64) -> Result<Option<Rc<Self>>> {
        let members = self.members()?;
        if !members.is_inter() {
            return self.split(colour, key);
        }
        let colours = internal::allgather(self, colour.unwrap_or(u64::MAX))?;
        let count = |side: &std::ops::Range<usize>| {
            colours[side.clone()].iter().filter(|&&other| Some(other) == colour).count()
        };
        let sides = Sides::of(
            members.sides.is_first(),
            count(&members.sides.local),
            count(&members.sides.remote),
        );
        // The first side's keys are all below the other's.
        let key = key + (i64::from(!members.sides.is_first()) << 33);
        let group = block_on(make_group(Op::split(
            &members.group,
            colour.filter(|_| !sides.remote.is_empty()),
            key,
        ))?)?;
        Ok(group.map(|group| self.child().with_members(group, Some(sides))))
    }
}

pub fn dup(comm: Rc<Comm>) -> Result<Rc<Comm>> {
    dup_with_info(comm, Info::default())
}

pub fn dup_with_info(comm: Rc<Comm>, info: Info) -> Result<Rc<Comm>> {
    let new = comm.duplicate()?;
    new.take_hints(&info);
    attribute::copy_all(&*comm, &new).map(|()| new)
}

pub fn idup(comm: Rc<Comm>) -> Result<(Rc<Comm>, Request)> {
    idup_with_info(comm, Info::default())
}

pub fn idup_with_info(comm: Rc<Comm>, info: Info) -> Result<(Rc<Comm>, Request)> {
    comm.members()?;
    let new = comm.likeness();
    let copy = new.clone();
    let started = comm.clone().on_shadow(|shadow| shadow.copy_members(copy));
    let request = Request::of_task(comm.clone(), async { started.await??.await.map(drop) });
    new.take_hints(&info);
    attribute::copy_all(&*comm, &new).map(|()| (new, request))
}

pub fn split(comm: Rc<Comm>, colour: i32, key: i32) -> Result<Option<Rc<Comm>>> {
    ensure!(colour >= 0 || colour == UNDEFINED, ERR_ARG, "the colour is {colour}");
    comm.split_sides(colour.try_into().ok(), key.into())
}

pub fn split_type(comm: Rc<Comm>, kind: i32, key: i32, given: i32) -> Result<Option<Rc<Comm>>> {
    let info = Info::from_handle(given)?;
    ensure!(kind == UNDEFINED || kind >= COMM_TYPE_SHARED, ERR_ARG, "{kind} is no type of split");
    let members = comm.members()?;
    let node =
        block_on(make_group(Op::node_group(&members.group))?)?.expect("every member is on a node");
    // Where shared memory has been turned off, each process shares with itself alone.
    let has_shm = engine::endpoint()?.providers().iter().any(|provider| provider.name() == "shm");
    let first_on_node = members.group.rank_of(node.peer(if has_shm { 0 } else { node.rank() }));
    let is_guided = matches!(kind, COMM_TYPE_HW_GUIDED | COMM_TYPE_RESOURCE_GUIDED);
    let colour = match info.get("mpi_pset_name") {
        _ if kind == COMM_TYPE_SHARED
            || is_guided && info.get("mpi_hw_resource_type") == Some("mpi_shared_memory") =>
        {
            first_on_node
        }
        Some("mpi://WORLD") if kind == COMM_TYPE_RESOURCE_GUIDED => Some(0),
        Some("mpi://SELF") if kind == COMM_TYPE_RESOURCE_GUIDED => Some(members.group.rank()),
        // The node is the only resource that it knows, and an unguided split must give a smaller group.
        _ => first_on_node
            .filter(|_| kind == COMM_TYPE_HW_UNGUIDED && node.size() < members.group.size()),
    };
    let new = comm.split_sides(colour.map(|colour| colour as u64), key.into())?;
    if kind == COMM_TYPE_HW_UNGUIDED && new.is_some() && given != INFO_NULL {
        info::set(given, "mpi_hw_resource_type".to_owned(), "mpi_shared_memory".to_owned())?;
    }
    if let Some(new) = &new {
        new.take_hints(&info);
    }
    Ok(new)
}

pub fn create(comm: Rc<Comm>, group: Rc<Group>) -> Result<Option<Rc<Comm>>> {
    let members = comm.members()?;
    group.ranks_in(&*members.local_group()?)?;
    let rank = group.rank()?;
    // Ranks may give different groups, which are then disjoint.
    let colour = rank.map(|_| if members.is_inter() { 0 } else { group.processes[0].into() });
    comm.split_sides(colour, rank.unwrap_or(0) as i64)
}

pub fn create_group(comm: Rc<Comm>, group: Rc<Group>, tag: i32) -> Result<Option<Rc<Comm>>> {
    let members = comm.members()?;
    members.check_is_intra()?;
    p2p::check_tag(tag)?;
    group.ranks_in(&*members.local_group()?)?;
    group
        .rank()?
        .map(|_| form(comm.child(), &group.processes, (members.channel, tag), None))
        .transpose()
}

/// One with no parent and no members yet.
pub fn orphan(tag: &str, info: &Info, errhandler: Rc<Errhandler>) -> Result<Rc<Comm>> {
    ensure!(
        tag.len() <= MAX_STRINGTAG_LEN as usize,
        ERR_ARG,
        "the tag has {} bytes, and the limit is {MAX_STRINGTAG_LEN}",
        tag.len()
    );
    let comm = Comm::new(Handle::new(), HandlerSlot::with(errhandler, Subject::Comm)?);
    comm.take_hints(info);
    Ok(comm)
}

pub fn create_from_group(
    group: Rc<Group>,
    tag: String,
    info: Info,
    errhandler: Rc<Errhandler>,
) -> Result<Option<Rc<Comm>>> {
    let comm = orphan(&tag, &info, errhandler)?;
    group.rank()?.map(|_| form(comm, &group.processes, &tag, None)).transpose()
}
