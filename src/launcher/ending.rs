//! What the launcher is told when a rank exits, panics or aborts.

#![allow(unsafe_code)]

use std::{
    io::{stderr, stdout},
    os::fd::{AsFd, BorrowedFd},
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
/// How long a rank that aborts before it has joined waits for ranks that have no PMI.
const LAST_JOIN: Duration = Duration::from_secs(5);

/// Ends every rank of the job at once, with `code` as the launcher's exit status where the launcher
/// allows. Without a launcher it ends this process.
///
/// No destructor or exit handler runs, and messages that are on their way may be lost.
///
/// ```no_run
/// let Ok(mesh) = std::fs::read("mesh.bin") else { matchwire::abort(2) };
/// ```
pub fn abort(code: u8) -> ! {
    // The other ranks may be waiting for one that has not yet joined.
    let join = || {
        let hurry =
            |values: Values| Values { join_timeout: values.join_timeout.min(LAST_JOIN), ..values };
        Session::join(&Builder::new().values().map(hurry)).ok().flatten()
    };
    if let Some(session) = Session::current().or_else(join) {
        if !session.launcher.is_built_in() {
            say(format_args!("rank {} aborted the job with status {code}", session.rank));
        }
        end_job(session, code);
    }
    exit_at_once(code)
}

/// Ends a rank whose endpoint is being dropped by a panic. Its peers have noticed nothing yet, so
/// the launcher learns of the cause before any of its effects.
pub(super) fn panicked(session: &Session) -> ! {
    fail(session, PANICKED, format_args!("panicked"));
    exit_at_once(PANICKED)
}

/// Left to itself, `srun` would have the other ranks go on, and wait for this one for ever.
fn fail(session: &Session, code: u8, deed: std::fmt::Arguments<'_>) {
    session.launcher.note_failing(session.rounds.first_lost());
    if session.launcher.is_built_in() {
        return;
    }
    flush_c_streams();
    let mut context = String::new();
    if let Some(lost) = session.rounds.first_lost() {
        // The launcher blames the first rank that it hears of, and ends this one if that is another.
        std::thread::sleep(DEFERENCE);
        context = format!("; rank {lost} had left it before");
    }
    say(format_args!("rank {} {deed}, which ends the job{context}", session.rank));
    end_job(session, code);
}

/// The launcher kills the rank before `exit` has got to them.
fn flush_c_streams() {
    // SAFETY: a null pointer means every stream.
    let flush = || _ = unsafe { libc::fflush(std::ptr::null_mut()) };
    // It would wait for ever for the lock of a stream that another thread is reading.
    if let Ok(flusher) = spawn("flush", flush) {
        drain_while(|| !flusher.is_finished());
    }
}

fn drain_while(is_pending: impl Fn() -> bool) {
    let start = Instant::now();
    while is_pending() && start.elapsed() < DRAINING {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// `mpiexec` drops whatever it has yet to read from a rank, which is likely to say what went wrong.
fn end_job(session: &Session, code: u8) {
    let is_unread = |file: BorrowedFd<'_>| {
        fstat(file).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::Fifo)
            && ioctl_fionread(file).is_ok_and(|bytes| bytes > 0)
    };
    let output = stdout();
    let errors = stderr();
    drain_while(|| is_unread(output.as_fd()) || is_unread(errors.as_fd()));
    session.launcher.abort(code);
}

/// Exit handlers would take libraries apart under the threads that are still using them.
pub(super) fn exit_at_once(code: u8) -> ! {
    // SAFETY: it has no preconditions.
    unsafe { libc::_exit(code.into()) }
}

fn at_exit(status: u8) {
    let Some(session) = Session::current() else { return };
    if status != 0 {
        fail(session, status, format_args!("exited with status {status}"));
    } else if session.rounds.stop() {
        session.launcher.finalize();
    }
}

/// Has the end of this process reported. Handlers run in reverse order, so this one runs before
/// those of the launcher's library, which is loaded by now.
pub(super) fn watch_exit() {
    register_exit_handler();
    // Such a panic drops no endpoint, and runs no exit handler.
    if cfg!(panic = "abort") && !std::thread::panicking() {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            report(panic);
            if let Some(session) = Session::current() {
                fail(session, PANICKED, format_args!("panicked"));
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
