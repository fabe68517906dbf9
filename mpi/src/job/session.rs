//! Sessions. The first joins the job, which the process then stays in until it exits, since another session may follow.

use std::rc::Rc;

use crate::{
    abi::{
        arguments::{Place, Text},
        constants::*,
        process,
    },
    error::{
        Error, Result,
        handler::{Errhandler, HandlerSlot, Subject},
    },
    group::Group,
    handle::{Handle, Object, object},
    info::Info,
    p2p::buffered::SendBuffer,
};

const LEVELS: [&str; 4] =
    ["MPI_THREAD_SINGLE", "MPI_THREAD_FUNNELED", "MPI_THREAD_SERIALIZED", "MPI_THREAD_MULTIPLE"];
const WORLD: &str = "mpi://WORLD";
const SELF: &str = "mpi://SELF";
const PROCESS_SETS: [&str; 2] = [WORLD, SELF];

pub struct Session {
    handle: Handle<Self>,
    pub errhandler: HandlerSlot,
    pub send_buffer: Rc<SendBuffer>,
    level: &'static str,
}

object!(Session, "session", SESSION_NULL, ERR_SESSION);

pub fn init(info: i32, errhandler: i32) -> Result<Rc<Session>> {
    super::world::check_thread_may_call();
    let (info, errhandler) = (Info::from_handle(info)?, Errhandler::from_handle(errhandler)?);
    let multiple = LEVELS[THREAD_MULTIPLE as usize];
    let asked = info.get("thread_level").unwrap_or(multiple);
    let level = LEVELS.into_iter().find(|level| level.eq_ignore_ascii_case(asked));
    let level = level.ok_or_else(|| {
        Error::new(ERR_ARG, format_args!("thread_level is {asked:?}, and not one of {LEVELS:?}"))
    })?;
    let errhandler = HandlerSlot::with(errhandler, Subject::Session)?;
    // Another thread may start a session of its own at any time.
    super::open(true)?;
    process::at_successful_exit(leave_if_finalized);
    Ok(Rc::new(Session { handle: Handle::new(), errhandler, send_buffer: Rc::default(), level }))
}

/// Without this, the other ranks would take the exit for a failure.
fn leave_if_finalized() {
    if Session::table().objects().is_empty() && !super::world::is_active() {
        let _ = super::leave();
    }
}

pub fn finalize(place: Place) -> Result<()> {
    let session = Session::to_free(place)?;
    super::finish_sends()?;
    session.free(place);
    Ok(())
}

pub fn get_info(session: Rc<Session>) -> Result<Info> {
    Ok(Info::of(&[("thread_level", session.level), ("mpi_memory_alloc_kinds", "mpi,system")]))
}

pub fn get_num_psets(_session: Rc<Session>, _info: Info) -> Result<i32> {
    Ok(PROCESS_SETS.len() as i32)
}

pub fn get_nth_pset(
    _session: Rc<Session>,
    _info: Info,
    number: i32,
    len: Place,
    room: Text,
) -> Result<()> {
    let name = PROCESS_SETS.get(number as usize);
    room.write_measured(
        name.ok_or_else(|| Error::new(ERR_ARG, format_args!("there is no process set {number}")))?,
        len,
    )
}

pub fn get_pset_info(session: Rc<Session>, name: String) -> Result<Info> {
    Ok(Info::of(&[("mpi_size", &group_from_session_pset(session, name)?.size().to_string())]))
}

pub fn group_from_session_pset(_session: Rc<Session>, name: String) -> Result<Rc<Group>> {
    match PROCESS_SETS.into_iter().find(|set| set.eq_ignore_ascii_case(&name)) {
        Some(WORLD) => Group::new(0..super::everyone()?.size() as u32),
        Some(_) => Group::new([super::own_process()?]),
        None => Err(Error::new(
            ERR_ARG,
            format_args!("the process sets are {PROCESS_SETS:?}, and there is no {name:?}"),
        )),
    }
}
