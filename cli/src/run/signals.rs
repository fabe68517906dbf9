//! Chooses the processes of a job that get a signal.
//!
//! A rank is often a script around the real program. Ranks stay in the launcher's process group, so
//! that a terminal can stop them and rank 0 can read it. Their processes are found by descent, which
//! also reaches those that a wrapper such as `timeout` or `setsid` has put in another group.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal};

use super::family::Member;

/// Whether the signal asks the job to end, unlike one that a program gives its own meaning.
pub(super) fn is_ending(signal: Signal) -> bool {
    ![Signal::USR1, Signal::USR2].contains(&signal)
}

/// Recognises one request to end that was sent to the launchers of several nodes, as `pdsh` and schedulers do.
/// Each passes it on, and it would otherwise count as a second interrupt.
#[derive(Default)]
pub(super) struct Echoes {
    /// The last signal that was new, and when it came.
    last: Option<(Signal, Instant)>,
    /// The nodes whose launchers have been sent that.
    origins: HashSet<usize>,
}

impl Echoes {
    const WINDOW: Duration = Duration::from_secs(2);

    pub(super) fn is_new(&mut self, signal: Signal, origin: usize) -> bool {
        if !is_ending(signal) {
            return true;
        }
        let is_recent =
            self.last.is_some_and(|(last, time)| last == signal && time.elapsed() < Self::WINDOW);
        if is_recent && self.origins.insert(origin) {
            return false;
        }
        *self = Self { last: Some((signal, Instant::now())), origins: HashSet::from([origin]) };
        true
    }
}

/// `programs` are the processes that are known to have joined the job, which are never passed over.
pub(super) fn recipients<'a>(
    signal: Signal,
    members: &'a [Member],
    programs: &HashSet<Pid>,
) -> Vec<&'a Member> {
    let spared = if is_ending(signal) {
        filters_of_survivors(signal, members)
    } else {
        bystanders(signal, members)
    };
    let is_recipient =
        |member: &&Member| programs.contains(&member.pid) || !spared.contains(&member.pid);
    members.iter().filter(is_recipient).collect()
}

/// The likes of `tee` behind a program that handles the signal. They must carry what that program
/// writes while it cleans up, and they end when it does.
fn filters_of_survivors(signal: Signal, members: &[Member]) -> HashSet<Pid> {
    let (mut writers, others): (Vec<_>, Vec<_>) =
        members.iter().partition(|member| member.handles(signal));
    let mut readers: HashMap<u64, Vec<&Member>> = HashMap::new();
    for member in others {
        if let Some(pipe) = member.pipe(0) {
            readers.entry(pipe).or_default().push(member);
        }
    }
    let mut filters = HashSet::new();
    while let Some(writer) = writers.pop().filter(|_| !readers.is_empty()) {
        for pipe in [1, 2].into_iter().filter_map(|descriptor| writer.pipe(descriptor)) {
            for reader in readers.remove(&pipe).unwrap_or_default() {
                filters.insert(reader.pid);
                writers.push(reader);
            }
        }
    }
    filters
}

/// The wrappers and helpers that a signal for the program would only kill. In each rank it goes to
/// the processes that are likeliest to want it.
fn bystanders(signal: Signal, members: &[Member]) -> HashSet<Pid> {
    let mut likeliest: HashMap<Pid, Interest> = HashMap::new();
    for member in members {
        let best = likeliest.entry(member.root).or_insert(Interest::Wrapper);
        *best = interest(signal, member).max(*best);
    }
    let is_bystander = |member: &&Member| interest(signal, member) < likeliest[&member.root];
    members.iter().filter(is_bystander).map(|member| member.pid).collect()
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Interest {
    Wrapper,
    /// It may be the program, which waits for the signal in a way that does not show.
    Innermost,
    /// It has children and catches every signal, as bash does in order to run a trap on `EXIT`.
    CatchesAll,
    Handles,
}

fn interest(signal: Signal, member: &Member) -> Interest {
    let catches_all = member.handles(Signal::VTALARM) && member.handles(Signal::SYS);
    match (member.handles(signal), member.has_children) {
        (true, true) if catches_all => Interest::CatchesAll,
        (true, _) => Interest::Handles,
        (false, true) => Interest::Wrapper,
        (false, false) => Interest::Innermost,
    }
}
