//! How a call waits for a future, or polls, and how threads that wait take turns.
//!
//! One thread at a time waits in the endpoint, as the poller. It holds the lock, and gives way to any that wants it.
//! The others are followers: they sleep until their waker is woken, or the poller leaves.

use std::{
    cell::{Cell, RefCell},
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use super::{
    endpoint,
    lock::{self, Global},
    tasks, transfer,
};

/// A wait that goes on looks this often for what no completion tells it, such as that its peer has finalized.
const TICK: Duration = Duration::from_millis(50);
/// Idle polls in a row after which the program is taken to be waiting, so that others get the core.
const PATIENT_POLLS: u32 = 256;
/// From then on, one poll in this many yields.
const POLLS_PER_YIELD: u32 = 16;

struct Waiting {
    ticks: Cell<u32>,
    next_tick: Cell<Option<Instant>>,
    idle_polls: Cell<u32>,
    has_poller: Cell<bool>,
    followers: RefCell<Vec<Arc<Sleeper>>>,
    /// The wakers of waits for something that has no completion.
    watchers: RefCell<Vec<Waker>>,
}

static WAITING: Global<Waiting> = Global::new(Waiting {
    ticks: Cell::new(0),
    next_tick: Cell::new(None),
    idle_polls: Cell::new(0),
    has_poller: Cell::new(false),
    followers: RefCell::new(Vec::new()),
    watchers: RefCell::new(Vec::new()),
});

struct Sleeper {
    thread: Thread,
    is_woken: AtomicBool,
}

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_woken.swap(true, SeqCst) {
            self.thread.unpark();
        }
    }
}

/// Tells a wait when it has gone on for a tick or more, and then again at each tick.
#[derive(Clone, Copy)]
pub struct Stall(u32);

impl Stall {
    #[inline(always)]
    pub fn new() -> Self {
        Self(WAITING.ticks.get())
    }

    #[inline(always)]
    pub fn is_due(&mut self) -> bool {
        let now = WAITING.ticks.get();
        let is_due = now.wrapping_sub(self.0) >= 2;
        if is_due {
            self.0 = now.wrapping_sub(1);
        }
        is_due
    }
}

/// Has a waker woken whenever anything may have happened.
pub fn watch(cx: &Context<'_>) {
    let mut watchers = WAITING.watchers.borrow_mut();
    if lock::is_shared() && !watchers.iter().any(|waker| waker.will_wake(cx.waker())) {
        watchers.push(cx.waker().clone());
    }
}

pub fn idle_context() -> Context<'static> {
    Context::from_waker(Waker::noop())
}

#[inline(always)]
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    wait_for(|cx| future.as_mut().poll(cx))
}

/// Makes progress until `poll` is ready.
#[inline(always)]
pub fn wait_for<T>(mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>) -> T {
    let mut outcome = None;
    wait_until(&mut |cx| {
        if let Poll::Ready(value) = poll(cx) {
            outcome = Some(value);
        }
        outcome.is_some()
    });
    outcome.expect("the wait has ended")
}

fn wait_until(is_over: &mut dyn FnMut(&mut Context<'_>) -> bool) {
    if lock::is_shared() {
        return wait_among_threads(is_over);
    }
    loop {
        transfer::collect();
        tasks::run();
        if is_over(&mut idle_context()) {
            return;
        }
        if !tasks::are_ready() {
            wait_in_endpoint();
        }
    }
}

fn wait_in_endpoint() {
    let next_tick = WAITING.next_tick.get().unwrap_or_else(Instant::now);
    match endpoint().map(|mut endpoint| endpoint.wait_for_event(next_tick)) {
        Ok(true) => {}
        Ok(false) => tick(),
        // With no endpoint, only another thread can end the wait.
        Err(_) => lock::unlocked(|| thread::sleep(Duration::from_millis(1))),
    }
}

#[cold]
fn tick() {
    WAITING.ticks.set(WAITING.ticks.get().wrapping_add(1));
    WAITING.next_tick.set(Some(Instant::now() + TICK));
    tasks::wake_all();
    WAITING.followers.borrow().iter().for_each(Wake::wake_by_ref);
}

fn wait_among_threads(is_over: &mut dyn FnMut(&mut Context<'_>) -> bool) {
    let new_sleeper = || Arc::new(Sleeper { thread: thread::current(), is_woken: false.into() });
    thread_local!(static SLEEPER: Arc<Sleeper> = Arc::new(Sleeper { thread: thread::current(), is_woken: false.into() }));
    // An exit handler that finalizes runs after this thread's variables are gone.
    let sleeper = SLEEPER.try_with(Arc::clone).unwrap_or_else(|_| new_sleeper());
    let waker = Waker::from(sleeper.clone());
    loop {
        transfer::collect();
        tasks::run();
        sleeper.is_woken.store(false, SeqCst);
        if is_over(&mut Context::from_waker(&waker)) {
            break;
        }
        if tasks::are_ready() {
            continue;
        }
        if WAITING.has_poller.replace(true) {
            follow(&sleeper);
            continue;
        }
        if lock::is_contended() {
            lock::give_way();
        } else {
            wait_in_endpoint();
        }
        WAITING.has_poller.set(false);
        WAITING.watchers.borrow_mut().drain(..).for_each(Waker::wake);
    }
    if !WAITING.has_poller.get()
        && let Some(successor) = WAITING.followers.borrow().first()
    {
        successor.wake_by_ref();
    }
}

fn follow(sleeper: &Arc<Sleeper>) {
    WAITING.followers.borrow_mut().push(sleeper.clone());
    lock::unlocked(|| {
        while !sleeper.is_woken.load(SeqCst) {
            thread::park();
        }
    });
    WAITING.followers.borrow_mut().retain(|other| !Arc::ptr_eq(other, sleeper));
}

/// Makes progress once, for a call that does not wait.
pub fn poll() {
    let has_moved = endpoint().is_ok_and(|mut endpoint| endpoint.progress());
    let has_moved = has_moved | transfer::collect() | tasks::run();
    let idle_polls = if has_moved { 0 } else { WAITING.idle_polls.get().wrapping_add(1) };
    WAITING.idle_polls.set(idle_polls);
    if idle_polls >= PATIENT_POLLS && idle_polls.is_multiple_of(POLLS_PER_YIELD)
        || lock::is_shared() && lock::is_contended()
    {
        if WAITING.next_tick.get().is_none_or(|next_tick| Instant::now() >= next_tick) {
            tick();
        }
        lock::give_way();
    }
}

/// Makes progress for a while, in a wait for something that can only be polled.
pub fn rest(time: Duration) {
    let end = Instant::now() + time;
    loop {
        poll();
        if Instant::now() >= end {
            return;
        }
        if time < Duration::from_micros(100) {
            lock::give_way();
        } else {
            lock::unlocked(|| thread::sleep(time / 4));
        }
    }
}
