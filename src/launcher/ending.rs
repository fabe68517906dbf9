//! What the launcher is told when a rank exits, panics or aborts.

#![allow(unsafe_code)]

use std::{
    io::{self, stderr, stdout},
    os::fd::{AsFd, BorrowedFd},
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use matchwire_transport::wireup::spawn;
use nix::libc;
use rustix::{
    fs::{FileType, fstat},
    io::ioctl_fionread,
};

use super::{Session, say};
use crate::{Builder, settings::Values};

/// The status of a Rust program whose main thread has panicked.
const PANICKED: u8 = 101;
/// How long a rank's last output has to be written, and then to be read by the launcher.
const DRAINING: Duration = Duration::from_secs(2);
/// How long a failing rank that has lost a peer gives that peer to show itself as the cause.
const DEFERENCE: Duration = Duration::from_secs(2);
/// How long the exit handlers of a failing rank may run. One may be waiting for the other ranks.
const CLEANING_UP: Duration = Duration::from_secs(60);
/// How long a rank that ends the job waits for ranks that have yet to join it.
const LAST_JOIN: Duration = Duration::from_secs(5);
/// How much longer that rank's own join may last, since not all of its waits heed the timeout.
const JOIN_OVERRUN: Duration = Duration::from_secs(2);

/// Ends every rank of the job, with `code` as the launcher's exit status where the launcher allows.
/// Without a launcher it ends this process.
///
/// No destructor or exit handler runs, and messages that are on their way may be lost. If some ranks
/// have yet to start, it first waits about 5 s at most for them, or the launcher could miss one.
///
/// ```no_run
/// let Ok(mesh) = std::fs::read("mesh.bin") else { matchwire::abort(2) };
/// ```
pub fn abort(code: u8) -> ! {
    flush_c_streams();
    // The other ranks may be waiting for one that has not yet joined.
    if Session::current().is_none() {
        let hurry =
            |values: Values| Values { join_timeout: values.join_timeout.min(LAST_JOIN), ..values };
        let join = move || drop(Session::join(&Builder::new().values().map(hurry)));
        run_for_at_most(LAST_JOIN + JOIN_OVERRUN, "join", join).unwrap_or_else(|_| join());
    }
    if let Some(session) = Session::current() {
        if !session.launcher.is_built_in() {
            say(format_args!("rank {} aborted the job with status {code}", session.rank));
        }
        end_job(session, code);
    }
    exit_at_once(code)
}

/// Ends a rank whose endpoint is being dropped by a panic. Its peers have noticed nothing yet, so
/// the launcher learns of the cause before any of its effects.
pub(super) fn panicked(session: &'static Session) -> ! {
    fail(session, PANICKED, session.rounds.first_lost(), format_args!("panicked"));
    exit_at_once(PANICKED)
}

/// Left to itself, `srun` would have the other ranks go on, and wait for this one for ever.
fn fail(
    session: &'static Session,
    code: u8,
    first_lost: Option<u32>,
    deed: std::fmt::Arguments<'_>,
) {
    session.launcher.note_failing(first_lost);
    if session.launcher.is_built_in() {
        return;
    }
    flush_c_streams();
    let mut context = String::new();
    if let Some(lost) = first_lost {
        // The launcher blames the first rank that it hears of, and ends this one if that is another.
        std::thread::sleep(DEFERENCE);
        context = format!("; rank {lost} had left it before");
    }
    say(format_args!("rank {} {deed}, which ends the job{context}", session.rank));
    end_job(session, code);
}

/// Writes out what C's stdio has buffered, since the rank ends before `exit` would.
fn flush_c_streams() {
    #[cfg(target_env = "gnu")]
    let flush = || {
        unsafe extern "C" {
            fn fcloseall() -> std::ffi::c_int;
        }
        // `fflush` would stop at the first stream that another thread is reading.
        // SAFETY: it is the flush that `exit` makes, and leaves the streams open. The process is ending.
        unsafe { fcloseall() };
    };
    #[cfg(not(target_env = "gnu"))]
    // SAFETY: a null pointer means every stream.
    let flush = || _ = unsafe { libc::fflush(std::ptr::null_mut()) };
    run_for_at_most(DRAINING, "flush", flush).unwrap_or_else(|_| flush());
}

/// Does work that may never end, and waits for it only so long. It fails if no thread can be started.
fn run_for_at_most(
    limit: Duration,
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<()> {
    let worker = spawn(name, work)?;
    wait_while(limit, || !worker.is_finished());
    Ok(())
}

fn wait_while(limit: Duration, is_pending: impl Fn() -> bool) {
    let start = Instant::now();
    while is_pending() && start.elapsed() < limit {
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn end_job(session: &'static Session, code: u8) {
    // Without a thread this wait would have no bound, so it is left out.
    _ = run_for_at_most(LAST_JOIN, "start", || _ = session.launcher.await_start());
    // `mpiexec` drops whatever it has yet to read from a rank, which is likely to say what went wrong.
    let is_unread = |file: BorrowedFd<'_>| {
        fstat(file).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::Fifo)
            && ioctl_fionread(file).is_ok_and(|bytes| bytes > 0)
    };
    let output = stdout();
    let errors = stderr();
    wait_while(DRAINING, || is_unread(output.as_fd()) || is_unread(errors.as_fd()));
    session.launcher.abort(code);
}

/// Exit handlers would take libraries apart under the threads that are still using them.
pub(super) fn exit_at_once(code: u8) -> ! {
    // SAFETY: it has no preconditions.
    unsafe { libc::_exit(code.into()) }
}

fn at_exit(status: u8) {
    let Some(session) = Session::current() else { return };
    if status == 0 {
        if session.rounds.stop() {
            session.launcher.finalize();
        }
    } else if session.launcher.is_built_in() {
        session.launcher.note_failing(session.rounds.first_lost());
    } else {
        // The report gets the rank killed, so it waits for the handlers that may have files to write.
        *failed_exit() = Some(FailedExit { status, first_lost: session.rounds.first_lost() });
        let impatient = || {
            std::thread::sleep(CLEANING_UP);
            report_failed_exit();
        };
        if spawn("exit", impatient).is_err() {
            report_failed_exit();
        }
    }
}

/// An exit that the launcher has yet to hear of.
struct FailedExit {
    status: u8,
    /// As it was when the exit began. A peer that leaves later is an effect, and not the cause.
    first_lost: Option<u32>,
}

fn failed_exit() -> MutexGuard<'static, Option<FailedExit>> {
    static EXIT: Mutex<Option<FailedExit>> = Mutex::new(None);
    EXIT.lock().unwrap_or_else(PoisonError::into_inner)
}

fn report_failed_exit() {
    // The lock keeps the exiting thread from ending the process during another's report.
    let mut failed = failed_exit();
    if let Some((FailedExit { status, first_lost }, session)) =
        failed.take().zip(Session::current())
    {
        fail(session, status, first_lost, format_args!("exited with status {status}"));
        // Not every launcher kills the rank, and a handler or a flush may be stuck.
        exit_at_once(status);
    }
}

/// Has the end of this process noticed. A failure is reported after every other handler, which works
/// because libpmix has none.
pub(super) fn watch_exit() {
    register_exit_handler();
    // Such a panic drops no endpoint, and runs no exit handler.
    if cfg!(panic = "abort") && !std::thread::panicking() {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            report(panic);
            if let Some(session) = Session::current() {
                fail(session, PANICKED, session.rounds.first_lost(), format_args!("panicked"));
            }
        }));
    }
}

#[cfg(target_env = "gnu")]
fn register_exit_handler() {
    use std::ffi::{c_int, c_void};
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn handler(status: c_int, _: *mut c_void) {
        at_exit(status as u8);
    }
    /// A handler that a destructor registers runs after all destructors, such as the one in which
    /// Fortran closes its files.
    extern "C" fn destructor() {
        extern "C" fn last(_: c_int, _: *mut c_void) {
            report_failed_exit();
        }
        // A forked child has no session, and may have inherited the lock while it was held.
        if Session::current().is_some() && failed_exit().is_some() {
            // SAFETY: as below.
            unsafe { on_exit(last, std::ptr::null_mut()) };
        }
    }
    #[used]
    #[unsafe(link_section = ".fini_array")]
    static DESTRUCTOR: extern "C" fn() = destructor;
    // SAFETY: the declaration is that of on_exit(3), and the handler ignores its argument.
    unsafe { on_exit(handler, std::ptr::null_mut()) };
}

/// Other C libraries do not tell a handler the status.
#[cfg(not(target_env = "gnu"))]
fn register_exit_handler() {
    extern "C" fn handler() {
        at_exit(0);
    }
    // SAFETY: the handler is an ordinary function.
    unsafe { libc::atexit(handler) };
}
