//! What the control thread does for libfabric: it runs the CM, and polls the CQ in place of an
//! application that is not making progress.
//!
//! Many providers move nothing, not even a peer's read, except inside their calls.

use std::{
    os::fd::{BorrowedFd, RawFd},
    sync::{Arc, atomic::Ordering, mpsc},
    time::{Duration, Instant},
};

use matchwire_transport::{
    Fence, LONGEST_NAP, LinkId, NAP, nap_after,
    wireup::{
        Agent, ConnectError, Connections, Departure, End, Exit, Meeting, Message, Opening,
        Readiness,
    },
};

use crate::{
    cm::{ConnectionManager, Paths, TICK},
    data_path::{DataPath, Undelivered},
    shared::{Order, Shared, State},
};

/// The thread stands in once the application has not polled for this long.
const ABSENCE: Duration = Duration::from_millis(5);
/// `ABSENCE` for an application that sleeps lightly, and so polls between its naps.
const NAPPING_ABSENCE: Duration = LONGEST_NAP.saturating_mul(3);
/// How often an endpoint that has been dropped looks for the end of the reads that keep it open.
const LATE_READS: Duration = Duration::from_millis(20);
/// The longest that closing waits for peers' control threads, which a stopped process does not run.
const LEAVING: Duration = Duration::from_millis(250);
/// The most reads of the CQ while the lock is held.
const BATCH: usize = 64;

/// What waits for the next pass, which takes the lock once for all of it.
enum Input {
    Order(Order),
    Message(LinkId, Message),
    Room(LinkId),
    End(LinkId, End),
    Exit(Exit),
}

/// A call of `exit`, and what it waits for.
struct Exiting {
    exit: Exit,
    undelivered: Vec<Undelivered>,
}

/// What the next pass waits for, beside an input.
#[derive(Clone, Copy)]
enum Wait {
    Idle,
    /// The application's absence, or one of the CM's timers.
    Watching,
    /// This time, or the CQ's wait file if it is given.
    Until(Instant, Option<RawFd>),
}

#[derive(Clone, Copy)]
enum Stage {
    Serving,
    /// The endpoint began to close at this time, and waits for its peers to stop sending.
    Leaving(Instant),
    /// Reads keep libfabric's endpoint open. They end when their peer runs again or dies.
    Lingering,
    /// libfabric's endpoint has been closed, and must not be called.
    Gone,
}

pub(crate) struct FabricAgent {
    name: &'static str,
    cm: ConnectionManager,
    shared: Arc<Shared>,
    orders: mpsc::Receiver<Order>,
    inputs: Vec<Input>,
    stage: Stage,
    wait: Wait,
    exiting: Option<Exiting>,
    last_look: Instant,
    /// When an operation last completed here, or the application was last seen to be busy.
    last_moved: Instant,
    /// How long the application may go without polling, before the thread stands in.
    absence: Duration,
}

impl FabricAgent {
    pub(crate) fn new(
        name: &'static str,
        cm: ConnectionManager,
        shared: Arc<Shared>,
        orders: mpsc::Receiver<Order>,
    ) -> Self {
        let now = Instant::now();
        Self {
            name,
            cm,
            shared,
            orders,
            inputs: Vec::new(),
            stage: Stage::Serving,
            wait: Wait::Idle,
            exiting: None,
            last_look: now,
            last_moved: now,
            absence: ABSENCE,
        }
    }

    /// Runs a step of a link's handshake, and has a pass follow. The thread stands in at once, since
    /// a probe should not wait to find out that the application is away.
    fn shake_hands<T>(
        &mut self,
        step: impl FnOnce(&mut ConnectionManager, &mut DataPath) -> T,
    ) -> T {
        let mut state = self.shared.lock();
        state.is_standing_in = true;
        self.shared.is_used.store(true, Ordering::Release);
        self.last_moved = Instant::now();
        self.wait = Wait::Until(self.last_moved, None);
        step(&mut self.cm, &mut state.data_path)
    }

    fn is_application_absent(&mut self, now: Instant) -> bool {
        if now < self.last_look + self.absence {
            return false;
        }
        self.last_look = now;
        let is_napping = self.shared.is_napping.swap(false, Ordering::Relaxed);
        let has_polled = self.shared.is_looked_after.swap(false, Ordering::Relaxed);
        self.absence = if is_napping { NAPPING_ABSENCE } else { ABSENCE };
        if has_polled && !is_napping {
            self.last_moved = now;
        }
        !has_polled
    }

    /// Takes the lock, and does all that is due.
    fn pass(&mut self, conns: &mut Connections, is_absent: bool) {
        let shared = self.shared.clone();
        let mut state = shared.lock();
        state.is_standing_in |= is_absent;
        let stands_in = state.is_standing_in;
        let paths = &mut Paths { conns, data_path: &mut state.data_path };
        let events_before = paths.data_path.ready.len();
        let mut reads = self.take_inputs(paths);
        self.cm.run_timers(paths);
        if stands_in
            || self.exiting.is_some()
            || !matches!(self.stage, Stage::Serving)
            || !paths.data_path.ending.is_empty()
            || self.cm.awaits_completions()
        {
            reads += paths.data_path.progress_up_to(BATCH);
        }
        for link in paths.data_path.conclude() {
            self.cm.start_disconnect(paths, link);
        }
        self.cm.advance_disconnects(paths);
        self.advance_exit(paths.data_path);
        self.advance_departure(paths);
        let has_moved = reads > 0;
        if has_moved {
            self.last_moved = Instant::now();
        }
        let data_path = &mut state.data_path;
        let must_wake_core =
            std::mem::take(&mut data_path.must_wake_core) || data_path.ready.len() > events_before;
        let fences = std::mem::take(&mut data_path.segment_mrs.unfenced_peers.due);
        self.wait = self.plan(&state, has_moved);
        drop(state);
        fences.iter().for_each(Fence::pass);
        if has_moved || must_wake_core || !fences.is_empty() {
            shared.event_fd.raise();
        }
    }

    /// Returns how many reads of the CQ found something.
    fn take_inputs(&mut self, paths: &mut Paths<'_>) -> usize {
        // A peer that is leaving closes its endpoint once it is answered, and `rxm` can crash if a
        // message from it is then unread.
        let is_from_peer = |input: &Input| matches!(input, Input::Message(..) | Input::End(..));
        let has_packets = self.inputs.iter().any(is_from_peer);
        let reads = if has_packets { paths.data_path.progress_up_to(BATCH) } else { 0 };
        for input in self.inputs.drain(..) {
            match input {
                Input::Order(order) => self.cm.obey(paths, order),
                Input::Message(link, message) => self.cm.receive(paths, link, &message),
                Input::Room(link) => self.cm.resume(paths, link),
                Input::End(link, end) => self.cm.ended(paths, link, end),
                Input::Exit(exit) => {
                    let undelivered = paths.data_path.undelivered();
                    self.exiting = Some(Exiting { exit, undelivered });
                    self.last_moved = Instant::now();
                }
            }
        }
        reads
    }

    fn advance_exit(&mut self, data_path: &mut DataPath) {
        if let Some(Exiting { exit, undelivered }) = &mut self.exiting {
            exit.keep_waiting();
            while undelivered.pop_if(|sent| !data_path.delays_exit(sent, exit)).is_some() {}
        }
        self.exiting.take_if(|exiting| exiting.undelivered.is_empty());
    }

    /// Closes the endpoint once its peers have stopped sending, since libfabric's `rxm` can crash
    /// over a message that comes meanwhile. The connections are hung up last, since a peer takes that
    /// to mean that this side's writes have ended.
    fn advance_departure(&mut self, paths: &mut Paths<'_>) {
        match self.stage {
            Stage::Serving | Stage::Gone => return,
            Stage::Leaving(since) if !self.cm.has_left() && since.elapsed() < LEAVING => return,
            Stage::Leaving(_) | Stage::Lingering => {}
        }
        paths.data_path.progress_up_to(BATCH * BATCH);
        if paths.data_path.must_stay_open() {
            self.stage = Stage::Lingering;
            return;
        }
        if !paths.data_path.shut() {
            std::mem::forget(self.shared.clone());
        }
        self.cm.hang_up_all(paths.conns);
        self.exiting = None;
        self.stage = Stage::Gone;
    }

    fn plan(&self, state: &State, has_moved: bool) -> Wait {
        let now = Instant::now();
        let after = |timeout| Wait::Until(now + timeout, None);
        match self.stage {
            Stage::Serving => {}
            Stage::Leaving(_) => return after(NAP),
            Stage::Lingering => return after(LATE_READS),
            Stage::Gone => return Wait::Idle,
        }
        let data_path = &state.data_path;
        let is_ending = !data_path.ending.is_empty();
        if self.cm.is_idle() && !data_path.segment_mrs.unfenced_peers.is_draining() {
            // Ticks drop the MRs of arenas that the application frees meanwhile.
            let has_mrs = data_path.arenas.registered + data_path.sinks.registered > 0;
            return if has_mrs { after(TICK) } else { Wait::Idle };
        }
        if !state.is_standing_in && self.exiting.is_none() {
            return if is_ending {
                after(NAP)
            } else if self.cm.awaits_completions() {
                // The completion that a fence waits for may go to the application.
                after(self.absence)
            } else {
                Wait::Watching
            };
        }
        let until = if has_moved {
            now
        } else if is_ending {
            now + NAP
        } else if !data_path.endpoint.may_block()
            || data_path.is_stalled()
            || self.exiting.is_some()
        {
            now + nap_after(self.last_moved.elapsed()).max(NAP)
        } else {
            self.cm.next_timer().max(now + 2 * ABSENCE)
        };
        Wait::Until(until, data_path.endpoint.wait_file)
    }
}

impl Agent for FabricAgent {
    fn name(&self) -> &'static str {
        self.name
    }

    fn offer(&mut self, meeting: &Meeting) -> Result<(LinkId, Message), ConnectError> {
        Ok(self.shake_hands(|cm, data_path| cm.offer(data_path, meeting))?)
    }

    fn answer(
        &mut self,
        meeting: &Meeting,
        offer: Message,
    ) -> Result<(LinkId, Message), ConnectError> {
        Ok(self.shake_hands(|cm, data_path| cm.answer(data_path, meeting, &offer))?)
    }

    fn complete(&mut self, link: LinkId, answer: Message) -> Result<Readiness, ConnectError> {
        self.shake_hands(|cm, data_path| cm.probe(data_path, link, &answer))?;
        Ok(Readiness::Probing)
    }

    fn open(&mut self, _: &mut Connections, opening: Opening) {
        self.shake_hands(|cm, data_path| cm.open(data_path, opening));
    }

    fn abandon(&mut self, link: LinkId) {
        self.shake_hands(|cm, data_path| cm.abandon(data_path, link));
    }

    fn receive(&mut self, _: &mut Connections, link: LinkId, message: Message) {
        self.inputs.push(Input::Message(link, message));
    }

    fn has_room(&mut self, _: &mut Connections, link: LinkId) {
        self.inputs.push(Input::Room(link));
    }

    fn ended(&mut self, _: &mut Connections, link: LinkId, end: End) {
        self.inputs.push(Input::End(link, end));
    }

    fn wait_on<'a>(&'a self, watch: &mut dyn FnMut(BorrowedFd<'a>)) -> Option<Duration> {
        let until = match self.wait {
            _ if !self.inputs.is_empty() => return Some(Duration::ZERO),
            Wait::Idle => return None,
            Wait::Watching => self.last_look + self.absence,
            Wait::Until(until, wait_file) => {
                if let Some(file) = wait_file {
                    // SAFETY: the CQ keeps it open, and lasts as long as `shared`.
                    watch(unsafe { BorrowedFd::borrow_raw(file) });
                }
                until
            }
        };
        Some(until.saturating_duration_since(Instant::now()))
    }

    fn work(&mut self, conns: &mut Connections, is_ready: bool) {
        self.inputs.extend(self.orders.try_iter().map(Input::Order));
        if matches!(self.stage, Stage::Gone) {
            return self.inputs.clear();
        }
        let now = Instant::now();
        let has_returned = self.shared.has_returned.swap(false, Ordering::Acquire);
        let is_due = is_ready
            || !self.inputs.is_empty()
            || match self.wait {
                Wait::Idle => false,
                Wait::Watching => now >= self.cm.next_timer(),
                Wait::Until(until, _) => has_returned || now >= until,
            };
        // Waiting for the lock would disturb an application that is polling.
        if is_due || matches!(self.wait, Wait::Watching) {
            let is_absent = self.is_application_absent(now);
            if is_due || is_absent {
                self.pass(conns, is_absent);
            }
        }
    }

    fn exit(&mut self, exit: Exit) {
        self.inputs.push(Input::Exit(exit));
    }

    fn leave(&mut self, conns: &mut Connections) {
        self.work(conns, false);
        let data_path = &mut self.shared.lock().data_path;
        self.cm.disconnect_all(&mut Paths { conns, data_path });
        data_path.segment_mrs.close_all();
        let now = Instant::now();
        self.stage = Stage::Leaving(now);
        self.wait = Wait::Until(now, None);
    }

    fn departure(&self) -> Departure {
        match self.stage {
            Stage::Serving | Stage::Leaving(_) => Departure::Awaited,
            Stage::Lingering => Departure::Lingering,
            Stage::Gone => Departure::Gone,
        }
    }
}
