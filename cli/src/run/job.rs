//! The supervisor's loop, in which it serves this node's ranks and hears of the others' until all have ended.

use std::{
    collections::HashMap,
    io::{self, PipeReader, Read},
    os::fd::{AsFd, BorrowedFd},
    time::{Duration, Instant},
};

use anyhow::Result;
use nix::sys::{
    signal::{self, SigSet},
    signalfd::{SfdFlags, SignalFd},
};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{Pid, Signal, WaitOptions},
};

use super::{
    DELIVERED,
    cluster::{Cluster, News},
    connections::{Connections, Event},
    ending::{Ending, GLANCE, Known},
    family, limits,
    output::Output,
    pmi::Change,
    signals::{self, Echoes},
    verdict::{Cause, Failure, Verdict},
};
use crate::stdio::Standard;

/// How long a launcher that has been told to end waits for a reader that takes nothing.
const STALLED_READER: Duration = Duration::from_secs(5);
/// How long the launcher of a job that has failed waits for the other nodes to end.
const STALLED_NODE: Duration = Duration::from_secs(8);
/// The status of a filter whose reader has gone.
pub(super) const BROKEN_PIPE: u8 = 128 + Signal::PIPE.as_raw() as u8;

/// The process that was started for each rank, until it is reaped.
pub(super) type Ranks = HashMap<Pid, usize>;

pub(super) struct Job {
    ranks: Ranks,
    connections: Connections,
    output: Output,
    cluster: Cluster,
    verdict: Verdict,
    /// Another launcher's last word.
    outcome: Option<Option<Failure>>,
    ending: Ending,
    echoes: Echoes,
    keep_going: bool,
    /// Whether a failure is ending the ranks of every node.
    is_doomed: bool,
    /// Brings the signals to forward. Absent once the front process has ended.
    orders: Option<PipeReader>,
}

/// The status and the words for output that cannot be written.
pub(super) fn write_failure(to: Standard, cause: &io::Error) -> (u8, String) {
    let name = if to == Standard::Output { "output" } else { "error" };
    let status = if cause.kind() == io::ErrorKind::BrokenPipe { BROKEN_PIPE } else { 1 };
    (status, format!("cannot write to standard {name}: {cause}{}", limits::advice(cause)))
}

/// Waits until one of the files is readable, and says which are.
pub(super) fn await_any<const N: usize>(
    files: [Option<BorrowedFd<'_>>; N],
    timeout: Option<Duration>,
) -> [bool; N] {
    let mut polled: Vec<_> =
        files.iter().flatten().map(|file| PollFd::new(file, PollFlags::IN)).collect();
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    let _ = poll(&mut polled, timeout.as_ref());
    let mut ready = polled.iter().map(|file| !file.revents().is_empty());
    files.map(|file| file.is_some() && ready.next() == Some(true))
}

impl Job {
    pub(super) fn new(
        ranks: Ranks,
        connections: Connections,
        output: Output,
        cluster: Cluster,
        keep_going: bool,
        orders: PipeReader,
    ) -> Self {
        Self {
            ranks,
            connections,
            output,
            verdict: Verdict::new(cluster.layout.clone()),
            cluster,
            outcome: None,
            ending: Ending::new(),
            echoes: Echoes::default(),
            keep_going,
            is_doomed: false,
            orders: Some(orders),
        }
    }

    pub(super) fn output(&self) -> &Output {
        &self.output
    }

    /// The last signal that asked the job to end.
    pub(super) fn signal(&self) -> Option<Signal> {
        self.ending.signal()
    }

    /// What to say of a failure, unless it is this launcher's own, which it words itself.
    pub(super) fn describe(&self, failure: &Failure) -> Option<String> {
        let node = self.cluster.layout.node_of(failure.rank());
        if failure.is_of_node() {
            return (node != self.cluster.layout.here).then(|| failure.to_string());
        }
        Some(
            self.cluster
                .name(node)
                .map_or_else(|| failure.to_string(), |name| format!("{failure} on {name}")),
        )
    }

    /// Ends the job on every node, since this launcher cannot do its part. `deed` follows its name.
    pub(super) fn give_up(&mut self, status: u8, deed: &str) {
        if let Some(name) = self.cluster.name(self.cluster.layout.here) {
            let complaint = format!("{name} {deed}");
            self.fail(
                self.cluster.layout.local_ranks().start,
                Cause::Launcher { status, complaint },
            );
        }
        self.with_ending(Ending::ask);
    }

    /// Returns when no process is left, or those that are must be killed.
    pub(super) fn serve(&mut self) -> Result<()> {
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        let exits = SignalFd::with_flags(&SigSet::from(signal::Signal::SIGCHLD), flags)?;
        while self.orders.is_some() && !self.ending.is_over() {
            self.tell_nodes();
            let timeout =
                self.with_ending(|ending, known| ending.is_timed(known)).then_some(GLANCE);
            let files = [exits.as_fd(), self.output.news(), self.connections.file()].map(Some);
            let [has_exits, has_news, _, _, has_order] = await_any(
                [files[0], files[1], files[2], self.cluster.file(), self.orders()],
                timeout,
            );
            if has_order {
                self.obey();
            }
            if has_news && !self.output.take_news() {
                let (status, deed) = self
                    .output
                    .failure()
                    .map_or((1, String::new()), |(to, cause)| write_failure(*to, cause));
                self.give_up(status, &deed);
            }
            self.hear_nodes();
            self.hear_ranks();
            if has_exits || self.ranks.is_empty() {
                while let Ok(Some(_)) = exits.read_signal() {}
                if !self.reap() {
                    break;
                }
            }
            let has_suspect = self.verdict.has_suspect();
            self.with_ending(|ending, known| ending.advance(has_suspect, known));
        }
        Ok(())
    }

    /// Waits until the other nodes' ranks have ended too, and returns the failure that the job is blamed on.
    pub(super) fn conclude(&mut self) -> Option<Failure> {
        // The others take a launcher that has been killed for lost.
        if self.orders.is_some() {
            self.tell_nodes();
            self.cluster.announce_done();
        }
        let mut deadline = None;
        while self.orders.is_some() && self.outcome.is_none() {
            if self.cluster.has_last_word() {
                self.cluster.tell(News::Outcome(self.verdict.blamed()));
                break;
            }
            let is_stopped = self.ending.is_interrupted() && self.verdict.blamed().is_some();
            if self.is_doomed || is_stopped || self.ending.is_urgent() {
                let deadline = *deadline.get_or_insert_with(|| Instant::now() + STALLED_NODE);
                if Instant::now() >= deadline {
                    break;
                }
            }
            self.cluster.flush();
            let [_, has_order] =
                await_any([self.cluster.file(), self.orders()], deadline.map(|_| GLANCE));
            if has_order {
                self.obey();
            }
            self.hear_nodes();
        }
        self.cluster.leave();
        self.outcome.take().unwrap_or_else(|| self.verdict.blamed())
    }

    fn with_ending<T>(&mut self, act: impl FnOnce(&mut Ending, &Known) -> T) -> T {
        let programs = || self.connections.programs();
        act(&mut self.ending, &Known { ranks: &self.ranks, programs: &programs })
    }

    fn orders(&self) -> Option<BorrowedFd<'_>> {
        self.orders.as_ref().map(AsFd::as_fd)
    }

    /// Forwards the next signal, and returns whether it asks the job to end.
    fn obey(&mut self) -> bool {
        let mut order = [0];
        if self.orders.as_mut().is_none_or(|orders| orders.read_exact(&mut order).is_err()) {
            self.orders = None;
            return true;
        }
        let [order] = order;
        let Some(signal) = Signal::from_named_raw((order & !DELIVERED).into()) else {
            return false;
        };
        self.cluster.tell(News::Signal(signal.as_raw()));
        self.cluster.flush();
        self.forward(signal, self.cluster.layout.here, order & DELIVERED != 0);
        signals::is_ending(signal)
    }

    /// `origin` is the node whose launcher was sent the signal.
    fn forward(&mut self, signal: Signal, origin: usize, has_reached_group: bool) {
        if self.echoes.is_new(signal, origin) {
            self.with_ending(|ending, known| ending.forward(signal, has_reached_group, known));
        }
    }

    fn hear_ranks(&mut self) {
        for (rank, event) in self.connections.serve() {
            match event {
                Event::Crashed { .. } if self.ending.has_asked() => {}
                Event::Aborted(code) => {
                    self.fail(rank, Cause::Abort(code));
                    self.with_ending(Ending::ask);
                }
                Event::Entered(_) | Event::Left | Event::Missed | Event::Crashed { .. } => {
                    self.note(rank, event);
                    self.cluster.tell(News::Rank(rank, event));
                }
            }
        }
    }

    fn note(&mut self, rank: usize, event: Event) {
        match event {
            Event::Entered(program) => self.verdict.entered(rank, program),
            Event::Left | Event::Aborted(_) => self.verdict.left(rank),
            Event::Missed => self.verdict.missed(rank),
            Event::Crashed { had_attached } => self.verdict.crashed(rank, had_attached),
        }
    }

    /// A barrier that fails can make other ranks fail, so its cause is told first.
    fn tell_nodes(&mut self) {
        for change in self.connections.take_changes() {
            self.cluster.tell(News::Pmi(change));
        }
        self.cluster.flush();
    }

    fn hear_nodes(&mut self) {
        let size = self.cluster.layout.size();
        for (from, news) in self.cluster.hear() {
            match news {
                News::Rank(rank, _) | News::Exited(rank) | News::Failed(rank, _)
                    if rank >= size => {}
                News::Pmi(change) => self.connections.apply(change),
                News::Rank(rank, event) => self.note(rank, event),
                News::Exited(rank) => self.verdict.exited(rank),
                News::Failed(rank, cause) => self.judge(rank, cause),
                News::Signal(number) => {
                    if let Some(signal) = Signal::from_named_raw(number) {
                        self.forward(signal, from, false);
                    }
                }
                News::Lost { node, why } => self.lose(node, &why),
                News::Done => {}
                News::Outcome(failure) => {
                    self.outcome = Some(failure.filter(|failure| failure.rank() < size))
                }
            }
        }
    }

    fn lose(&mut self, node: usize, why: &str) {
        let ranks = self.cluster.layout.ranks_of(node);
        for rank in ranks.clone() {
            self.connections.apply(Change::loss_of(rank));
        }
        // Once the job has failed, it is the cause only if its ranks were missed before.
        if !self.is_doomed || self.verdict.is_any_lingering(ranks.clone()) {
            let name = self.cluster.name(node).unwrap_or_default();
            let complaint = format!("{name} was lost, with its launcher and its ranks: {why}");
            self.judge(ranks.start, Cause::Lost { complaint });
        }
        for rank in ranks {
            self.verdict.exited(rank);
        }
    }

    /// Returns whether any process is left.
    fn reap(&mut self) -> bool {
        let mut exits = Vec::new();
        let has_children = loop {
            match family::reap(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => exits.extend(self.ranks.remove(&pid).zip(Some(status))),
                outcome => break outcome.is_ok(),
            }
        };
        // Whatever they said before they exited comes first.
        self.hear_ranks();
        for (rank, status) in exits {
            self.verdict.exited(rank);
            self.cluster.tell(News::Exited(rank));
            self.connections.depart(rank);
            self.ending.rank_exited(status);
            if !status.success() {
                self.fail(rank, Cause::exit(status));
            }
        }
        has_children
    }

    /// Takes a failure on this node, unless the launcher has brought it about.
    fn fail(&mut self, rank: usize, cause: Cause) {
        if !self.ending.has_asked() {
            self.cluster.tell(News::Failed(rank, cause.clone()));
            self.cluster.flush();
            self.judge(rank, cause);
        }
    }

    /// Acts on a failure on any node.
    fn judge(&mut self, rank: usize, cause: Cause) {
        let is_fatal = cause.is_fatal();
        let failure = self.verdict.failed(rank, cause);
        if !self.keep_going {
            self.ending.rank_failed();
        } else if let Some(text) = self.describe(&failure) {
            self.output.remark(text);
        }
        self.is_doomed |= is_fatal || !self.keep_going;
        if is_fatal {
            self.with_ending(Ending::ask);
        }
    }

    /// Waits for the readers to take the last output, and returns whether they did. Only a launcher
    /// that has been told to end gives up on them.
    pub(super) fn finish_output(&mut self) -> bool {
        self.output.finish();
        let mut written = self.output.written();
        let mut progress = Instant::now();
        loop {
            let is_impatient = self.ending.is_interrupted() || self.orders.is_none();
            if !is_impatient || written != self.output.written() {
                written = self.output.written();
                progress = Instant::now();
            } else if progress.elapsed() > STALLED_READER {
                return false;
            }
            let files = [Some(self.output.news()), self.orders()];
            let [has_news, has_order] = await_any(files, is_impatient.then_some(GLANCE));
            if has_news && self.output.take_news() {
                return true;
            }
            if has_order && self.obey() && !is_impatient {
                progress = Instant::now();
            }
        }
    }

    /// Returns false if standard error stays full until the launcher is told to end.
    pub(super) fn await_room_to_complain(&mut self, may_wait: bool) -> bool {
        while Standard::Error.is_full() {
            if !may_wait || self.ending.is_interrupted() || self.orders.is_none() {
                return false;
            }
            if await_any([self.orders()], Some(GLANCE)) == [true] {
                self.obey();
            }
        }
        true
    }
}
