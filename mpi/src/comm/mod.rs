//! Communicators. Each is a group of the endpoint's, whose channel carries its messages. An intercommunicator's has the
//! members of both its sides, one side after the other.

pub mod creation;
pub mod inter;
pub mod recovery;
mod shadow;

use std::{
    cell::{Cell, OnceCell, RefCell},
    collections::HashMap,
    ops::Range,
    rc::{Rc, Weak},
};

use matchwire::{Channel, Peer};

use crate::{
    abi::{
        arguments::{Place, Text},
        constants::*,
    },
    attribute::{self, Attributes, HasAttributes, Predefined},
    engine::{
        self,
        waiting::{self, Stall},
    },
    error::{
        Error, Result, codes, ensure,
        handler::{HandlerSlot, Subject},
    },
    group::{self, Group},
    handle::{Handle, Object, object},
    info::Info,
    job,
    p2p::{self, buffered::SendBuffer},
    topology::Topology,
};

const HINTS: [(&str, &str); 6] = [
    ("mpi_assert_no_any_tag", "false"),
    ("mpi_assert_no_any_source", "false"),
    ("mpi_assert_exact_length", "false"),
    ("mpi_assert_allow_overtaking", "false"),
    ("mpi_assert_strict_persistent_collective_ordering", "false"),
    ("mpi_memory_alloc_kinds", "mpi,system"),
];

/// Which members of a communicator's group are on this process's side, and which its ranks name.
#[derive(Clone, PartialEq)]
pub struct Sides {
    pub local: Range<usize>,
    /// The members that a message's rank names. In an intracommunicator they are the local ones.
    pub remote: Range<usize>,
}

pub struct Comm {
    handle: Handle<Self>,
    /// Absent until a nonblocking call has made it.
    members: OnceCell<Members>,
    pub topology: RefCell<Option<Rc<Topology>>>,
    pub errhandler: HandlerSlot,
    pub send_buffer: Rc<SendBuffer>,
    attributes: Attributes,
    name: RefCell<String>,
    /// Absent while they are the defaults.
    hints: RefCell<Option<Info>>,
    /// The numbers that its predefined attributes point to.
    values: [Cell<i64>; 7],
    /// How many collectives it has started that are made of messages on its channel.
    pub blocking_collectives: Cell<u32>,
    pub nonblocking_collectives: Cell<u32>,
    /// How many partitioned sends or receives it has set up with each rank and tag.
    pub partitioned: RefCell<HashMap<(p2p::Role, i32, i32), u32>>,
    /// The members that are known to have failed, in the order in which that was found.
    failed: RefCell<Vec<usize>>,
    /// How many of those the program has acknowledged.
    acknowledged: Cell<usize>,
    /// Tells when to look for failures again.
    review: Cell<Stall>,
    shadow: shadow::Shadow,
    /// The shadow, and the duplicates that persistent collectives run on. All are revoked with this communicator.
    pub dependants: RefCell<Vec<Weak<Self>>>,
}

pub struct Members {
    pub group: matchwire::Group,
    pub channel: Channel,
    pub sides: Sides,
    /// This process's rank in its local group.
    pub rank: usize,
    local_group: OnceCell<Rc<Group>>,
    remote_group: OnceCell<Rc<Group>>,
}

object!(
    Comm,
    "communicator",
    COMM_NULL,
    ERR_COMM,
    fn predefined(handle: i32) -> Result<Option<Self>> {
        if handle == COMM_WORLD || handle == COMM_SELF {
            Err(engine::not_initialized())
        } else {
            Ok(None)
        }
    }
);

impl HasAttributes for Comm {
    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn predefined_attribute(&self, key: i32) -> Option<Predefined<'_>> {
        let value = match key {
            TAG_UB => p2p::MAX_TAG,
            HOST => PROC_NULL,
            IO => ANY_SOURCE,
            WTIME_IS_GLOBAL | APPNUM => 0,
            UNIVERSE_SIZE => return Some(Predefined::Absent),
            LASTUSEDCODE => codes::last_used(),
            _ => return None,
        };
        let number = &self.values[(key - TAG_UB) as usize / 2];
        number.set(value.into());
        Some(Predefined::Number(number))
    }
}

impl Members {
    #[inline(always)]
    pub fn is_inter(&self) -> bool {
        self.sides.local.start != self.sides.remote.start
    }

    #[inline(always)]
    pub fn size(&self) -> usize {
        self.sides.local.len()
    }

    #[inline(always)]
    pub fn remote_size(&self) -> usize {
        self.sides.remote.end - self.sides.remote.start
    }

    /// The process that a message's rank names.
    #[inline(always)]
    pub fn find_peer(&self, rank: i32) -> Option<Peer> {
        let member = self.sides.remote.start + usize::try_from(rank).ok()?;
        (member < self.sides.remote.end).then(|| self.group.peer(member as u32 as usize))
    }

    #[inline(always)]
    pub fn peer(&self, rank: i32) -> Result<Peer> {
        self.find_peer(rank).ok_or_else(|| {
            let size = self.remote_size();
            Error::new(
                ERR_RANK,
                format_args!("there is no rank {rank} among the communicator's {size}"),
            )
        })
    }

    pub fn rank_of(&self, peer: Peer) -> i32 {
        self.group
            .rank_of(peer)
            .map_or(UNDEFINED, |member| member.wrapping_sub(self.sides.remote.start) as i32)
    }

    fn group_of(&self, members: impl Iterator<Item = usize>) -> Result<Rc<Group>> {
        let everyone = job::everyone()?;
        Group::new(
            members
                .filter_map(|member| everyone.rank_of(self.group.peer(member)))
                .map(|rank| rank as u32),
        )
    }

    fn side(&self, kept: &OnceCell<Rc<Group>>, members: &Range<usize>) -> Result<Rc<Group>> {
        let group =
            kept.get().map_or_else(|| self.group_of(members.clone()), |group| Ok(group.clone()))?;
        Ok(kept.get_or_init(|| group).clone())
    }

    pub fn local_group(&self) -> Result<Rc<Group>> {
        self.side(&self.local_group, &self.sides.local)
    }

    pub fn check_is_intra(&self) -> Result<()> {
        ensure!(!self.is_inter(), ERR_COMM, "this call does not take an intercommunicator");
        Ok(())
    }

    fn check_is_inter(&self) -> Result<()> {
        ensure!(self.is_inter(), ERR_COMM, "this call needs an intercommunicator");
        Ok(())
    }
}

impl Comm {
    /// One that has no members yet.
    fn new(handle: Handle<Self>, errhandler: HandlerSlot) -> Rc<Self> {
        Rc::new(Self {
            handle,
            members: OnceCell::new(),
            topology: RefCell::default(),
            errhandler,
            send_buffer: Rc::default(),
            attributes: Attributes::default(),
            name: RefCell::default(),
            hints: RefCell::default(),
            values: Default::default(),
            blocking_collectives: Cell::new(0),
            nonblocking_collectives: Cell::new(0),
            partitioned: RefCell::default(),
            failed: RefCell::default(),
            acknowledged: Cell::new(0),
            review: Stall::new().into(),
            shadow: Default::default(),
            dependants: RefCell::default(),
        })
    }

    /// A communicator with no members yet, which inherits this one's error handler.
    fn child(&self) -> Rc<Self> {
        Self::new(Handle::new(), self.errhandler.clone())
    }

    /// Without `sides`, it is an intracommunicator.
    fn with_members(self: Rc<Self>, group: matchwire::Group, sides: Option<Sides>) -> Rc<Self> {
        let sides = sides.unwrap_or(Sides { local: 0..group.size(), remote: 0..group.size() });
        self.members.get_or_init(|| Members {
            channel: group.channel(),
            rank: group.rank() - sides.local.start,
            group,
            sides,
            local_group: OnceCell::new(),
            remote_group: OnceCell::new(),
        });
        self
    }

    #[inline(always)]
    pub fn members_if_made(&self) -> Option<&Members> {
        self.members.get()
    }

    #[inline(always)]
    pub fn members(&self) -> Result<&Members> {
        self.members.get().ok_or_else(|| {
            Error::new(ERR_COMM, "the request that makes the communicator has not completed")
        })
    }

    /// Has an error go to its handler, from a call that names only a request.
    #[cold]
    pub fn claim(&self, error: Error) -> Error {
        error.raised_by(self.errhandler.raiser(Subject::Comm, self.handle.get()))
    }

    fn hints(&self) -> Info {
        self.hints.borrow().clone().unwrap_or_else(|| Info::of(&HINTS))
    }

    pub fn take_hints(&self, given: &Info) {
        self.hints.replace(Some(self.hints().updated(given)));
    }
}

pub fn rank(handle: i32) -> Result<i32> {
    Comm::peek(handle, |comm| Ok(comm.members()?.rank as i32))?
}

pub fn size(handle: i32) -> Result<i32> {
    Comm::peek(handle, |comm| Ok(comm.members()?.size() as i32))?
}

pub fn group(comm: Rc<Comm>) -> Result<Rc<Group>> {
    comm.members()?.local_group()
}

pub fn test_inter(comm: Rc<Comm>) -> Result<bool> {
    Ok(comm.members()?.is_inter())
}

pub fn test_threadcomm(_comm: Rc<Comm>) -> Result<bool> {
    Ok(false)
}

pub fn remote_size(comm: Rc<Comm>) -> Result<i32> {
    let members = comm.members()?;
    members.check_is_inter().map(|()| members.remote_size() as i32)
}

pub fn remote_group(comm: Rc<Comm>) -> Result<Rc<Group>> {
    let members = comm.members()?;
    members.check_is_inter()?;
    members.side(&members.remote_group, &members.sides.remote)
}

pub fn compare(first: Rc<Comm>, second: Rc<Comm>) -> Result<i32> {
    if Rc::ptr_eq(&first, &second) {
        return Ok(IDENT);
    }
    let local = group::compare(group(first.clone())?, group(second.clone())?)?;
    // The results are numbered from the most alike.
    let remote = match (first.members()?.is_inter(), second.members()?.is_inter()) {
        (true, true) => group::compare(remote_group(first)?, remote_group(second)?)?,
        (false, false) => IDENT,
        _ => UNEQUAL,
    };
    Ok(local.max(remote).max(CONGRUENT))
}

pub fn set_name(comm: Rc<Comm>, name: String) -> Result<()> {
    comm.name.replace(name);
    Ok(())
}

pub fn get_name(handle: i32, room: Text) -> Result<i32> {
    let name = if handle == COMM_NULL {
        "MPI_COMM_NULL".to_owned()
    } else {
        Comm::from_handle(handle)?.name.borrow().clone()
    };
    room.write(&name, MAX_OBJECT_NAME)
}

pub fn set_info(comm: Rc<Comm>, info: Info) -> Result<()> {
    comm.take_hints(&info);
    Ok(())
}

pub fn get_info(comm: Rc<Comm>) -> Result<Info> {
    Ok(comm.hints())
}

pub fn free(place: Place) -> Result<()> {
    let comm = Comm::to_free(place)?;
    attribute::delete_all(&*comm)?;
    comm.send_buffer.sends.wait()?;
    comm.free(place);
    Ok(())
}

/// Unlike freeing, it waits for the messages of requests that have been freed.
pub fn disconnect(place: Place) -> Result<()> {
    let comm = Comm::to_free(place)?;
    waiting::block_on(p2p::unattended::UNATTENDED.flush_those_on(&comm))?;
    crate::collective::movement::barrier(comm)?.run()?;
    free(place)
}
