//! The process that starts the ranks, answers their PMI requests, and ends the job.

use std::{
    io::{self, PipeReader, Read, Write},
    os::unix::net::UnixStream,
    thread::JoinHandle,
    time::{Duration, Instant},
};

use anyhow::Result;
use nix::sys::{
    prctl,
    signal::{self, SigSet},
    signalfd::{SfdFlags, SignalFd},
};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{Pid, Resource, Rlimit, Signal, WaitOptions, getrlimit, kill_process, setrlimit},
};

use super::{
    DELIVERED, Options, family, label,
    pmi::{self, Effect},
    rank,
    verdict::{Cause, Failure},
};
use crate::complain;

/// After a failure, the time that its cause has to show itself and its peers have to report it.
const SETTLE: Duration = Duration::from_millis(100);
/// The time between asking ranks to end and killing them.
const GRACE: Duration = Duration::from_secs(2);

struct Rank {
    /// Absent once it has been reaped.
    pid: Option<Pid>,
    socket: Option<UnixStream>,
    unread: Vec<u8>,
    /// Its place in the order of leaving the job, or of closing the last endpoint.
    order: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    /// A rank failed at this moment.
    Settling(Instant),
    /// The others have been asked to end, and are killed at this moment.
    Ending(Instant),
    /// The ranks have been interrupted twice, and are killed at this moment.
    Insisting(Instant),
    Over,
}

struct Job {
    ranks: Vec<Rank>,
    server: pmi::Server,
    keep_going: bool,
    departures: usize,
    failures: Vec<Failure>,
    interrupted: bool,
    phase: Phase,
}

/// `orders` brings the signals to forward, and ends if the front process does.
pub(super) fn supervise(options: &Options, orders: PipeReader) -> Result<u8> {
    prctl::set_child_subreaper(true)?;
    // Each rank needs a few descriptors for each of its peers, as this process does for each rank.
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let mut job = Job {
        ranks: Vec::new(),
        server: pmi::Server::new(options.ranks as usize),
        keep_going: options.keep_going,
        departures: 0,
        failures: Vec::new(),
        interrupted: false,
        phase: Phase::Running,
    };
    let mut copiers = Vec::new();
    let outcome = match job.start(options, &mut copiers) {
        Ok(()) => job.serve(orders),
        Err(cause) => {
            complain(format_args!("cannot start {:?}: {cause}", options.command[0]));
            Ok(Some(if cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 }))
        }
    };
    family::end_descendants();
    if let Some(status) = outcome? {
        return Ok(status);
    }
    copiers.into_iter().for_each(|copier| drop(copier.join()));
    let blamed = job.failures.iter().min_by_key(|failure| failure.innocence());
    let is_news = |failure: &&Failure| {
        !failure.was_asked_for() && Some(failure.status()) != options.explained
    };
    blamed.filter(|_| !job.keep_going).filter(is_news).inspect(|failure| complain(failure));
    Ok(blamed.map_or(0, Failure::status))
}

impl Job {
    fn start(
        &mut self,
        options: &Options,
        copiers: &mut Vec<JoinHandle<io::Result<()>>>,
    ) -> io::Result<()> {
        let cores = if options.no_bind { Vec::new() } else { rank::share_cores(options.ranks) };
        for number in 0..options.ranks {
            let (mut child, socket) =
                rank::start(options, number, cores.get(number as usize).copied())?;
            if let Some((output, errors)) = child.stdout.take().zip(child.stderr.take()) {
                copiers.push(label::copy(number, output, io::stdout())?);
                copiers.push(label::copy(number, errors, io::stderr())?);
            }
            let (pid, socket) = (Some(Pid::from_child(&child)), Some(socket));
            self.ranks.push(Rank { pid, socket, unread: Vec::new(), order: None });
        }
        Ok(())
    }

    /// Returns a status only if the job was cut short, and nobody waits for its output.
    fn serve(&mut self, mut orders: PipeReader) -> Result<Option<u8>> {
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        let exits = SignalFd::with_flags(&SigSet::from(signal::Signal::SIGCHLD), flags)?;
        while self.phase != Phase::Over && self.ranks.iter().any(|rank| rank.pid.is_some()) {
            let (has_orders, speakers) = self.wait(&orders, &exits);
            while let Ok(Some(_)) = exits.read_signal() {}
            speakers.into_iter().for_each(|rank| self.listen(rank));
            self.reap();
            self.answer();
            if has_orders {
                let mut order = [0];
                if orders.read_exact(&mut order).is_err() {
                    return Ok(Some(1));
                }
                self.forward(order[0]);
            }
            self.move_on();
        }
        Ok(None)
    }

    /// Returns whether there is an order, and the ranks whose sockets are ready: first those that
    /// have hung up, since a request that came at the same time may be a reaction to that.
    fn wait(&self, orders: &PipeReader, exits: &SignalFd) -> (bool, Vec<usize>) {
        let sockets =
            self.ranks.iter().enumerate().filter_map(|(n, rank)| Some((n, rank.socket.as_ref()?)));
        let mut files = vec![PollFd::new(orders, PollFlags::IN), PollFd::new(exits, PollFlags::IN)];
        files.extend(sockets.clone().map(|(_, socket)| PollFd::new(socket, PollFlags::IN)));
        let left = self.end_of_phase().map(|end| end.saturating_duration_since(Instant::now()));
        let timeout = left.and_then(|left| Timespec::try_from(left).ok());
        let _ = poll(&mut files, timeout.as_ref());
        let mut ready: Vec<_> =
            sockets.zip(&files[2..]).filter(|(_, file)| !file.revents().is_empty()).collect();
        ready.sort_by_key(|(_, file)| !file.revents().contains(PollFlags::HUP));
        (!files[0].revents().is_empty(), ready.into_iter().map(|((rank, _), _)| rank).collect())
    }

    fn listen(&mut self, number: usize) {
        let (rank, mut bytes) = (&mut self.ranks[number], [0; pmi::LINE_LIMIT]);
        match rank.socket.as_mut().map(|socket| socket.read(&mut bytes)) {
            Some(Err(cause)) if cause.kind() == io::ErrorKind::WouldBlock => {}
            Some(Ok(len @ 1..)) if rank.unread.len() < pmi::LINE_LIMIT => {
                rank.unread.extend(&bytes[..len])
            }
            _ => return self.hang_up(number),
        }
        while let Some(end) = self.ranks[number].unread.iter().position(|&byte| byte == b'\n') {
            let line: Vec<_> = self.ranks[number].unread.drain(..=end).collect();
            match self.server.request(number, &String::from_utf8_lossy(&line)) {
                Effect::None => {}
                Effect::Open => self.ranks[number].order = None,
                Effect::Close => drop(self.place(number)),
                Effect::Finalize => drop(self.leave(number)),
                Effect::Abort(code) => {
                    self.fail(number, Cause::Abort(code));
                    self.end_ranks();
                }
            }
        }
    }

    /// PMI has one request outstanding at a time, so a socket that is full is not being read.
    fn answer(&mut self) {
        while let Some((rank, line)) = self.server.answers.pop() {
            let socket = self.ranks[rank].socket.as_mut();
            if socket.is_some_and(|socket| socket.write_all(line.as_bytes()).is_err()) {
                self.hang_up(rank);
            }
        }
    }

    fn hang_up(&mut self, rank: usize) {
        self.ranks[rank].socket = None;
        self.leave(rank);
    }

    /// Returns the rank's place in the order of leaving.
    fn leave(&mut self, rank: usize) -> usize {
        self.server.depart(rank);
        self.place(rank)
    }

    fn place(&mut self, rank: usize) -> usize {
        *self.ranks[rank].order.get_or_insert_with(|| {
            self.departures += 1;
            self.departures - 1
        })
    }

    fn reap(&mut self) {
        while let Ok(Some((pid, status))) = family::reap(WaitOptions::NOHANG) {
            let Some(rank) = self.ranks.iter().position(|rank| rank.pid == Some(pid)) else {
                continue;
            };
            self.ranks[rank].pid = None;
            self.listen(rank);
            self.hang_up(rank);
            if !status.success() {
                self.fail(rank, Cause::Exit(status));
            }
        }
    }

    fn fail(&mut self, rank: usize, cause: Cause) {
        let failure = Failure { rank, cause, order: self.leave(rank) };
        if !matches!(self.phase, Phase::Ending(_) | Phase::Over) {
            self.failures.push(failure);
            if self.keep_going {
                complain(failure);
            } else if self.phase == Phase::Running {
                self.phase = Phase::Settling(Instant::now());
            }
        }
    }

    /// A second interrupt ends a job that has ignored the first.
    fn forward(&mut self, order: u8) {
        let Some(signal) = Signal::from_named_raw((order & !DELIVERED).into()) else { return };
        if order & DELIVERED == 0 {
            self.signal(signal);
        }
        if [Signal::INT, Signal::TERM].contains(&signal)
            && std::mem::replace(&mut self.interrupted, true)
            && self.phase == Phase::Running
        {
            self.phase = Phase::Insisting(Instant::now() + GRACE);
        }
    }

    fn end_of_phase(&self) -> Option<Instant> {
        match self.phase {
            Phase::Settling(start) => {
                // A rank that left before the one that failed may yet turn out to be the cause, and
                // ranks that were interrupted may be tidying up.
                let first = self.failures.iter().map(|failure| failure.order).min();
                let is_suspect =
                    |rank: &Rank| rank.pid.and(rank.order).is_some() && rank.order < first;
                let patient = self.interrupted || self.ranks.iter().any(is_suspect);
                Some(start + if patient { GRACE } else { SETTLE })
            }
            Phase::Ending(end) | Phase::Insisting(end) => Some(end),
            Phase::Running | Phase::Over => None,
        }
    }

    fn move_on(&mut self) {
        match self.phase {
            _ if self.end_of_phase().is_none_or(|end| Instant::now() < end) => {}
            Phase::Settling(_) => self.end_ranks(),
            Phase::Insisting(_) => {
                self.signal(Signal::KILL);
                self.phase = Phase::Running;
            }
            _ => self.phase = Phase::Over,
        }
    }

    fn end_ranks(&mut self) {
        self.signal(Signal::TERM);
        self.phase = Phase::Ending(Instant::now() + GRACE);
    }

    fn signal(&self, signal: Signal) {
        for pid in self.ranks.iter().filter_map(|rank| rank.pid) {
            let _ = kill_process(pid, signal);
        }
    }
}
