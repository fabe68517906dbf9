//! Lists, collects and ends the descendants of a subreaper.

use std::{collections::HashMap, os::unix::process::ExitStatusExt, process::ExitStatus};

use procfs::process::{Process, Stat};
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, wait};

/// A process of the job, as it was when it was listed.
#[derive(Clone)]
pub(super) struct Member {
    pub(super) pid: Pid,
    /// The child of this process that it descends from, or is.
    pub(super) root: Pid,
    pub(super) has_children: bool,
    pub(super) is_stopped: bool,
    /// Whether it is in this process's group, to which a terminal sends its signals.
    pub(super) is_in_group: bool,
    /// Tells it from a later process with the same id.
    start_time: u64,
    /// A bit for each signal that it catches, or blocks in order to read it.
    handled: u64,
    ignored: u64,
}

impl Member {
    pub(super) fn handles(&self, signal: Signal) -> bool {
        self.handled & bit(signal) != 0
    }

    pub(super) fn ignores(&self, signal: Signal) -> bool {
        self.ignored & bit(signal) != 0
    }

    pub(super) fn is_alive(&self) -> bool {
        let stat = Process::new(self.pid.as_raw_pid()).and_then(|process| process.stat());
        // A process whose main thread alone has ended is shown as a zombie too.
        stat.is_ok_and(|stat| {
            stat.starttime == self.start_time && (stat.state != 'Z' || stat.num_threads > 1)
        })
    }

    pub(super) fn signal(&self, signal: Signal) {
        if self.is_alive() {
            let _ = kill_process(self.pid, signal);
        }
    }

    /// The inode of the pipe that it has as this descriptor, if that is one.
    pub(super) fn pipe(&self, descriptor: i32) -> Option<u64> {
        let file = Process::new(self.pid.as_raw_pid()).ok()?.fd_from_fd(descriptor).ok()?;
        match file.target {
            procfs::process::FDTarget::Pipe(inode) => Some(inode),
            _ => None,
        }
    }
}

fn bit(signal: Signal) -> u64 {
    1 << (signal.as_raw() - 1)
}

/// Every descendant, each after its parent. There are none if `/proc` is missing, or is that of
/// another namespace, whose ids mean other processes.
pub(super) fn descendants() -> Vec<Member> {
    let me = getpid().as_raw_pid();
    if !Process::myself().is_ok_and(|process| process.pid == me) {
        return Vec::new();
    }
    let mut children: HashMap<i32, Vec<Stat>> = HashMap::new();
    let processes = procfs::process::all_processes().into_iter().flatten().flatten();
    for stat in processes.filter_map(|process| process.stat().ok()) {
        children.entry(stat.ppid).or_default().push(stat);
    }
    // It is 0 if the group's leader is outside this namespace, which rustix's `Pid` cannot hold.
    let group = nix::unistd::getpgrp().as_raw();
    let mut members = Vec::new();
    let mut parents = vec![(me, None)];
    while let Some((parent, root)) = parents.pop() {
        for stat in children.remove(&parent).unwrap_or_default() {
            let Some(pid) = Pid::from_raw(stat.pid) else { continue };
            let root = root.unwrap_or(pid);
            parents.push((stat.pid, Some(root)));
            members.push(Member {
                pid,
                root,
                has_children: children.contains_key(&stat.pid),
                is_stopped: stat.state == 'T',
                is_in_group: stat.pgrp == group,
                start_time: stat.starttime,
                handled: stat.sigcatch | stat.blocked,
                ignored: stat.sigignore,
            });
        }
    }
    members
}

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
        let children = descendants().into_iter().filter(|member| member.root == member.pid);
        match children.filter(|child| kill_process(child.pid, Signal::KILL).is_ok()).count() {
            0 => return,
            killed => (0..killed).for_each(|_| _ = reap(WaitOptions::empty())),
        }
    }
}
