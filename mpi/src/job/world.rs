//! The world model: `MPI_Init` and `MPI_Finalize`.

use std::sync::{
    OnceLock,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use nix::unistd::{Pid, gettid};

use super::session::Session;
use crate::{
    abi::{arguments::Address, constants::*},
    attribute,
    comm::{Comm, creation},
    engine::{self, lock},
    error::{Result, ensure},
    handle::Object,
};

struct Start {
    level: i32,
    main_thread: Pid,
}

static START: OnceLock<Start> = OnceLock::new();
static IS_FINALIZED: AtomicBool = AtomicBool::new(false);

pub fn init(argc: Address, argv: Address) -> Result<()> {
    init_thread(argc, argv, THREAD_SINGLE, Address::NULL)
}

pub fn init_thread(_argc: Address, _argv: Address, required: i32, provided: Address) -> Result<()> {
    ensure!(START.get().is_none(), ERR_OTHER, "MPI can be initialized only once");
    let level = required.clamp(THREAD_SINGLE, THREAD_MULTIPLE);
    super::open(level == THREAD_MULTIPLE)?;
    creation::make_predefined()?;
    START.get_or_init(|| Start { level, main_thread: gettid() });
    if let Some(provided) = provided.place::<i32>() {
        provided.set(level);
    }
    Ok(())
}

/// Ends the job if the main thread may be inside the library without the lock. Nothing else can be done safely.
pub fn check_thread_may_call() {
    if !lock::is_shared()
        && START
            .get()
            .is_some_and(|start| start.level < THREAD_SERIALIZED && start.main_thread != gettid())
    {
        eprintln!(
            "matchwire: MPI_Session_init: MPI was initialized for one thread, and another has called; ask MPI_Init_thread for MPI_THREAD_MULTIPLE"
        );
        super::abort(ERR_OTHER);
    }
}

pub fn is_active() -> bool {
    START.get().is_some() && !IS_FINALIZED.load(SeqCst)
}

pub fn finalize() -> Result<()> {
    if !is_active() {
        return Err(engine::not_initialized());
    }
    for handle in [COMM_SELF, COMM_WORLD] {
        attribute::delete_all(&*Comm::from_handle(handle)?)?;
    }
    super::finish_sends()?;
    if Session::table().objects().is_empty() {
        super::leave()?;
    }
    IS_FINALIZED.store(true, SeqCst);
    Ok(())
}

pub fn initialized() -> Result<bool> {
    Ok(START.get().is_some())
}

pub fn finalized() -> Result<bool> {
    Ok(IS_FINALIZED.load(SeqCst))
}

pub fn query_thread() -> Result<i32> {
    Ok(START.get().map_or(THREAD_MULTIPLE, |start| start.level))
}

pub fn is_thread_main() -> Result<bool> {
    Ok(START.get().ok_or_else(engine::not_initialized)?.main_thread == gettid())
}

pub fn abort(_comm: i32, code: i32) -> Result<()> {
    super::abort(code)
}
