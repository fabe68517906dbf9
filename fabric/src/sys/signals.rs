//! Undoes what libfabric, and the libraries that it brings, do to the handlers of signals.

use std::{
    mem::MaybeUninit,
    ptr::{null, null_mut},
    sync::{Mutex, PoisonError},
};

use nix::libc;

fn action_of(signal: i32) -> Option<libc::sigaction> {
    let mut action = MaybeUninit::zeroed();
    // SAFETY: the call only fills in the action, for which zeros are valid too.
    unsafe {
        (libc::sigaction(signal, null(), action.as_mut_ptr()) == 0).then(|| action.assume_init())
    }
}

fn keeping<T>(is_kept: fn(libc::sighandler_t) -> bool, body: impl FnOnce() -> T) -> T {
    // Otherwise one thread could note the handlers that another was about to remove.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    let before: Vec<_> =
        (1..=libc::SIGRTMAX()).filter_map(|signal| Some((signal, action_of(signal)?))).collect();
    let value = body();
    for (signal, old) in before.iter().filter(|(_, old)| is_kept(old.sa_sigaction)) {
        if action_of(*signal).is_some_and(|new| new.sa_sigaction != old.sa_sigaction) {
            // SAFETY: it is the action that the signal had.
            unsafe { libc::sigaction(*signal, old, null_mut()) };
        }
    }
    value
}

/// Runs `body`, and leaves every signal as it was.
pub(crate) fn keeping_all<T>(body: impl FnOnce() -> T) -> T {
    keeping(|_| true, body)
}

/// Runs `body`, and leaves every signal as it was, except those that had their default action. Before such a signal
/// kills the process, libfabric's `shm` removes its file.
pub(crate) fn keeping_chosen<T>(body: impl FnOnce() -> T) -> T {
    keeping(|handler| handler != libc::SIG_DFL, body)
}
