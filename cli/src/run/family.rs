//! Collects and ends the descendants of a subreaper.

use std::{os::unix::process::ExitStatusExt, process::ExitStatus};

use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, wait};

/// A child that has ended, `Ok(None)` if none has, or an error if there are no children.
pub(super) fn reap(options: WaitOptions) -> rustix::io::Result<Option<(Pid, ExitStatus)>> {
    Ok(wait(options)?.map(|(pid, status)| (pid, ExitStatus::from_raw(status.as_raw()))))
}

/// Kills one generation after another: each becomes this process's children when its parents end.
/// The id of a child cannot be used again until it is reaped, so no stranger is ever signalled.
pub(super) fn end_descendants() {
    while let Ok(reaped) = reap(WaitOptions::NOHANG) {
        if reaped.is_some() {
            continue;
        }
        let me = getpid().as_raw_nonzero().get();
        let processes = procfs::process::all_processes().into_iter().flatten().flatten();
        let children =
            processes.filter_map(|process| process.stat().ok()).filter(|stat| stat.ppid == me);
        let killed =
            children.filter_map(|child| kill_process(Pid::from_raw(child.pid)?, Signal::KILL).ok());
        match killed.count() {
            0 => return,
            killed => (0..killed).for_each(|_| _ = reap(WaitOptions::empty())),
        }
    }
}
