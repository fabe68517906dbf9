//! The control thread: it serves the calls, and stands in for an application that is not making progress.
//!
//! Many providers move nothing, not even a peer's read, except inside their calls.

use std::{
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use matchwire_core::provider::{Alarm, EndpointId, LinkId, NAP, Orders};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::{calls::Calls, traffic::Traffic};

const TICK: Duration = Duration::from_secs(1);
/// The thread stands in once the application has not polled for this long.
const ABSENCE: Duration = Duration::from_millis(5);
/// The longest that closing waits for peers' control threads, which a stopped process does not run.
const LEAVING: Duration = Duration::from_millis(250);
/// The most sockets served, and the most reads of the queue, while the lock is held.
const BATCH: usize = 64;

pub(crate) enum Command {
    Connect(EndpointId, SocketAddr),
    Close(LinkId),
}

pub(crate) struct State {
    pub(crate) traffic: Traffic,
    pub(crate) is_standing_in: bool,
}

pub(crate) struct Shared {
    pub(crate) state: Mutex<State>,
    /// Whether there is anything for the application to poll, as there is not before the first call.
    pub(crate) is_used: AtomicBool,
    /// Whether the application has polled since the thread last looked, and left nothing for it to do.
    pub(crate) is_looked_after: AtomicBool,
    /// Wakes the application's thread.
    pub(crate) alarm: Alarm,
}

impl Shared {
    #[inline(always)]
    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) struct Control {
    calls: Calls,
    shared: Arc<Shared>,
    last_tick: Instant,
    last_look: Instant,
}

impl Control {
    pub(crate) fn new(calls: Calls, shared: Arc<Shared>) -> Self {
        Self { calls, shared, last_tick: Instant::now(), last_look: Instant::now() }
    }

    pub(crate) fn run(mut self, orders: &Orders<Command>) {
        let (shared, mut timeout, mut queue) = (self.shared.clone(), None, None);
        loop {
            let files = [orders.as_fd(), self.calls.epoll.as_fd(), queue.unwrap_or(orders.as_fd())];
            let mut files = files.map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN));
            let _ = poll(
                &mut files,
                timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref(),
            );
            let [has_orders, has_calls, _] = files.map(|file| !file.revents().is_empty());
            let has_looked = self.last_look.elapsed() >= ABSENCE;
            if has_looked {
                self.last_look = Instant::now();
            }
            let is_absent = has_looked && !shared.is_looked_after.swap(false, Ordering::Relaxed);
            // Waiting for the lock would disturb an application that is polling.
            if timeout == Some(ABSENCE)
                && !(has_orders || has_calls || is_absent)
                && self.last_tick.elapsed() < TICK
            {
                continue;
            }
            let state = &mut *shared.lock();
            state.is_standing_in |= is_absent;
            let (traffic, calls) = (&mut state.traffic, &mut self.calls);
            let news = traffic.ready.len();
            let goes_on = !has_orders
                || orders.take(|command| match command {
                    Command::Connect(peer, address) => calls.connect(traffic, peer, address),
                    Command::Close(link) => calls.close(link),
                });
            // A peer that is leaving closes its endpoint once it is answered, and `rxm` can crash if a
            // message from it is then unread.
            let reads = (0..BATCH).take_while(|_| has_calls && traffic.progress()).count();
            let _served = has_calls && (0..BATCH).all(|_| calls.serve(traffic));
            let has_moved = self.work(state) || reads > 0;
            if !goes_on {
                return self.leave(&mut state.traffic);
            }
            if !self.calls.is_idle() || state.traffic.ready.len() > news {
                shared.is_used.store(true, Ordering::Release);
            }
            if has_moved || state.traffic.ready.len() > news {
                shared.alarm.raise();
            }
            (timeout, queue) = self.plan(state, has_moved);
        }
    }

    /// Closes the endpoint once its peers have stopped sending, since libfabric's `rxm` can crash over
    /// a message that comes meanwhile. The sockets end after that, as it stands for the end of writes.
    fn leave(mut self, traffic: &mut Traffic) {
        self.calls.take_leave(traffic);
        let start = Instant::now();
        while !self.calls.has_left() && start.elapsed() < LEAVING {
            let mut files = [PollFd::new(&self.calls.epoll, PollFlags::IN)];
            let _ = poll(&mut files, Timespec::try_from(NAP).ok().as_ref());
            let _served = (0..BATCH).all(|_| self.calls.serve(traffic));
            let _read = (0..BATCH).all(|_| traffic.progress());
            self.calls.tidy(traffic);
        }
        let _read = (0..BATCH * BATCH).all(|_| traffic.progress());
        if !traffic.shut() {
            std::mem::forget(self.shared.clone());
        }
    }

    /// Returns whether any operation completed.
    fn work(&mut self, state: &mut State) -> bool {
        let traffic = &mut state.traffic;
        if self.last_tick.elapsed() >= TICK {
            self.last_tick = Instant::now();
            self.calls.tick(traffic);
            traffic.arenas.sweep();
            traffic.port.discard_events();
        }
        let drives = state.is_standing_in || !traffic.ending.is_empty() || self.calls.has_closing();
        let reads = (0..BATCH).take_while(|_| drives && traffic.progress()).count();
        traffic.conclude().into_iter().for_each(|link| self.calls.close(link));
        self.calls.tidy(traffic);
        reads > 0
    }

    /// The longest sleep, and the provider's descriptor if that is to end it.
    fn plan(
        &self,
        state: &State,
        has_moved: bool,
    ) -> (Option<Duration>, Option<BorrowedFd<'static>>) {
        let traffic = &state.traffic;
        let timeout = match () {
            _ if self.calls.is_idle() => return (None, None),
            _ if !state.is_standing_in && !traffic.ending.is_empty() => return (Some(NAP), None),
            _ if !state.is_standing_in => return (Some(ABSENCE), None),
            _ if has_moved => Duration::ZERO,
            _ if traffic.is_stalled()
                || !traffic.ending.is_empty()
                || !traffic.port.may_block() =>
            {
                NAP
            }
            _ => TICK.saturating_sub(self.last_tick.elapsed()).max(2 * ABSENCE),
        };
        // SAFETY: the queue keeps it open, and outlasts this thread.
        let queue = traffic.port.wait_file.map(|file| unsafe { BorrowedFd::borrow_raw(file) });
        (Some(timeout), queue)
    }
}
