//! Decides which rank a failed job is blamed on.
//!
//! The peers of a rank that fails often fail in turn, and can even exit first. But a rank leaves the
//! job before its peers can notice, so the order of leaving tells the cause from its effects.

use std::{fmt, os::unix::process::ExitStatusExt, process::ExitStatus};

use nix::sys::signal::Signal;

#[derive(Clone, Copy)]
pub(super) enum Cause {
    Exit(ExitStatus),
    Abort(u8),
}

#[derive(Clone, Copy)]
pub(super) struct Failure {
    pub(super) rank: usize,
    pub(super) cause: Cause,
    /// How many ranks had left the job before this one.
    pub(super) order: usize,
}

impl Failure {
    /// The shell's convention: the exit code, or 128 and the signal.
    pub(super) fn status(&self) -> u8 {
        match self.cause {
            Cause::Exit(exit) => exit.code().or(exit.signal().map(|n| 128 + n)).unwrap_or(1) as u8,
            Cause::Abort(code) => code,
        }
    }

    /// Whether the user brought it about, with Ctrl-C or by closing the job's output.
    pub(super) fn was_asked_for(&self) -> bool {
        let Cause::Exit(exit) = self.cause else { return false };
        [Signal::SIGINT, Signal::SIGPIPE].iter().any(|&signal| exit.signal() == Some(signal as i32))
    }

    /// The least is blamed. No rank is killed by another's failure, though one may abort over it.
    pub(super) fn innocence(&self) -> (bool, usize) {
        let signal = if let Cause::Exit(exit) = self.cause { exit.signal() } else { None };
        (signal.is_none_or(|signal| signal == Signal::SIGABRT as i32), self.order)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} ", self.rank)?;
        match self.cause {
            Cause::Abort(code) => write!(f, "aborted the job with status {code}"),
            Cause::Exit(exit) => match exit.signal().map(|n| (n, Signal::try_from(n))) {
                Some((_, Ok(signal))) => write!(f, "was killed by {signal}"),
                Some((number, Err(_))) => write!(f, "was killed by signal {number}"),
                None => write!(f, "exited with status {}", self.status()),
            },
        }
    }
}
