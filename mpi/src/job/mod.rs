//! This process's part in its job, from when the [`world`] model or a [`session`] opens it until it leaves.

pub mod inquiries;
pub mod session;
pub mod world;

use std::{
    cell::{Cell, RefCell},
    collections::HashSet,
    io::Write,
    pin::pin,
};

use matchwire::{Match, Op, Peer};

use crate::{
    abi::{constants::*, process},
    comm::Comm,
    engine::{
        self,
        lock::{self, Global},
        transfer::{self, Transfer},
        waiting::{self, Stall},
    },
    error::Result,
    file::File,
    handle::Object,
    p2p,
    window::Window,
};

/// The tag by which a rank that waits in `MPI_Finalize` says so.
const FAREWELL: u64 = 0;

struct Job {
    world: matchwire::Group,
    /// The ranks that were alive at the start. It outlasts the communicators, whose end tells other ranks not to wait.
    control: matchwire::Group,
}

static JOB: Global<RefCell<Option<Job>>> = Global::new(RefCell::new(None));
/// Whether the lock is still taken for the reason that it starts with: that any thread may call.
static IS_THREADED: Global<Cell<bool>> = Global::new(Cell::new(true));
static HAS_ASKED_FOR_THREADS: Global<Cell<bool>> = Global::new(Cell::new(false));

fn with_job<T>(look: impl FnOnce(&Job) -> T) -> Result<T> {
    JOB.borrow().as_ref().map(look).ok_or_else(engine::not_initialized)
}

pub fn everyone() -> Result<matchwire::Group> {
    with_job(|job| job.world.clone())
}

pub fn own_process() -> Result<u32> {
    with_job(|job| job.world.rank() as u32)
}

/// Whether several of the program's threads may be in calls at once.
pub fn is_threaded() -> bool {
    IS_THREADED.get()
}

fn set_threaded(is_threaded: bool) {
    match (IS_THREADED.replace(is_threaded), is_threaded) {
        (false, true) => lock::start_sharing(),
        (true, false) => lock::stop_sharing(),
        _ => {}
    }
}

/// Joins the job, unless this process already has.
fn open(wants_threads: bool) -> Result<()> {
    if process::has_open_mpi() {
        fail(
            "this program was built for Open MPI, and matchwire has MPICH's ABI; use a build of it for MPICH",
            ERR_OTHER,
        );
    }
    if JOB.borrow().is_none() {
        let (mut endpoint, world) = matchwire::init()?;
        let control = endpoint.shrink(&world)?;
        engine::open(endpoint);
        JOB.replace(Some(Job { world, control }));
    }
    HAS_ASKED_FOR_THREADS.update(|has_asked| has_asked | wants_threads);
    set_threaded(HAS_ASKED_FOR_THREADS.get());
    Ok(())
}

/// Waits for every rank that lives to come here too, and then closes the endpoint.
fn leave() -> Result<()> {
    Comm::table().clear();
    let Job { control, .. } = JOB.take().ok_or_else(engine::not_initialized)?;
    let mut agreement = pin!(transfer::making(Op::agree(&control, 0))?);
    let mut stall = Stall::new();
    let mut told = HashSet::new();
    // It fails only on a rank that the others have cut off, which has nothing left to wait for.
    let _ = waiting::wait_for(|cx| {
        if stall.is_due() {
            let _ = say_farewell(&control, &mut told);
        }
        agreement.as_mut().poll(cx)
    });
    Window::table().clear();
    File::table().clear();
    engine::close();
    HAS_ASKED_FOR_THREADS.set(false);
    set_threaded(true);
    Ok(())
}

/// A rank that waits for this one has connected to it.
fn say_farewell(control: &matchwire::Group, told: &mut HashSet<Peer>) -> Result<()> {
    for peer in control.peers() {
        if engine::endpoint()?.provider(peer).is_some() && told.insert(peer) {
            drop(Transfer::start(
                Op::send(peer, FAREWELL, &[0u8; 0]).channel(control.channel()),
                false,
            )?);
        }
    }
    Ok(())
}

/// Whether a rank is known to be in `MPI_Finalize`, after all that it has sent. The first call connects to it.
pub fn has_finalized(peer: Peer) -> bool {
    let Ok(channel) = with_job(|job| job.control.channel()) else { return false };
    let selector = Match::tag(FAREWELL).from(peer).channel(channel);
    engine::endpoint().is_ok_and(|mut endpoint| matches!(endpoint.try_probe(selector), Ok(Some(_))))
}

/// Completes the sends that the program no longer waits for.
fn finish_sends() -> Result<()> {
    p2p::unattended::UNATTENDED.wait()
}

/// Ends the job for an error that is fatal.
pub fn fail(text: &str, class: i32) -> ! {
    let rank = own_process().map_or(String::new(), |rank| format!("rank {rank}: "));
    let _ = std::io::stderr().write_all(format!("matchwire: {rank}{text}\n").as_bytes());
    abort(class)
}

/// A status that is not zero stays so.
fn abort(code: i32) -> ! {
    matchwire::abort(if code as u8 == 0 { u8::from(code != 0) } else { code as u8 })
}
