//! Futures that go on after the call that started them has returned.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    pin::Pin,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Wake, Waker},
};

use parking_lot::Mutex;
use slab::Slab;

use super::lock::Global;

static PROGRAM: Pool = Pool::new();
/// The tasks that answer other ranks. They call none of the program's functions, so the progress thread may run them.
static SERVICES: Pool = Pool::new();

static IS_POLLING: Global<Cell<bool>> = Global::new(Cell::new(false));

struct Pool {
    /// A task is absent while it is being polled.
    tasks: Global<RefCell<Slab<Option<Task>>>>,
    ready: Mutex<VecDeque<usize>>,
    has_ready: AtomicBool,
}

struct Task {
    future: Pin<Box<dyn Future<Output = ()>>>,
    waker: Waker,
}

struct TaskWaker {
    pool: &'static Pool,
    key: usize,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.pool.schedule(self.key);
    }
}

impl Pool {
    const fn new() -> Self {
        Self {
            tasks: Global::new(RefCell::new(Slab::new())),
            ready: Mutex::new(VecDeque::new()),
            has_ready: AtomicBool::new(false),
        }
    }

    fn schedule(&self, key: usize) {
        self.ready.lock().push_back(key);
        self.has_ready.store(true, Relaxed);
    }

    /// It is polled at once, so that its first operation takes its place in the program's order.
    fn spawn(&'static self, future: Pin<Box<dyn Future<Output = ()>>>) {
        let key = self.tasks.borrow_mut().insert(None);
        self.poll(key, Task { future, waker: Arc::new(TaskWaker { pool: self, key }).into() });
    }

    fn poll(&self, key: usize, mut task: Task) {
        let was_polling = IS_POLLING.replace(true);
        let polled = task.future.as_mut().poll(&mut Context::from_waker(&task.waker));
        IS_POLLING.set(was_polling);
        match polled {
            Poll::Ready(()) => drop(self.tasks.borrow_mut().remove(key)),
            Poll::Pending => self.tasks.borrow_mut()[key] = Some(task),
        }
    }

    #[inline(always)]
    fn run(&self) -> bool {
        self.has_ready.load(Relaxed) && self.run_ready()
    }

    /// A wakeup for a task that another thread is polling is dropped. That thread is in one of the program's functions,
    /// and polls whatever its task waits for afterwards.
    fn run_ready(&self) -> bool {
        let next = || self.ready.lock().pop_front();
        while let Some(key) = next() {
            let task = self.tasks.borrow_mut().get_mut(key).and_then(Option::take);
            if let Some(task) = task {
                self.poll(key, task);
            }
        }
        self.has_ready.store(false, Relaxed);
        true
    }
}

/// The result of a task. Dropping it leaves the task running.
pub struct Joined<T>(Rc<Outcome<T>>);

struct Outcome<T> {
    value: Cell<Option<T>>,
    waker: Cell<Option<Waker>>,
}

impl<T> Joined<T> {
    /// It gives the result once.
    pub fn poll(&self, cx: &Context<'_>) -> Poll<T> {
        self.0.value.take().map(Poll::Ready).unwrap_or_else(|| {
            self.0.waker.set(Some(cx.waker().clone()));
            Poll::Pending
        })
    }
}

fn spawn_in<T: 'static>(
    pool: &'static Pool,
    future: impl Future<Output = T> + 'static,
) -> Joined<T> {
    let outcome = Rc::new(Outcome { value: Cell::new(None), waker: Cell::new(None) });
    let joined = Joined(outcome.clone());
    pool.spawn(Box::pin(async move {
        outcome.value.set(Some(future.await));
        if let Some(waker) = outcome.waker.take() {
            waker.wake();
        }
    }));
    joined
}

pub fn spawn<T: 'static>(future: impl Future<Output = T> + 'static) -> Joined<T> {
    spawn_in(&PROGRAM, future)
}

pub fn spawn_service<T: 'static>(future: impl Future<Output = T> + 'static) -> Joined<T> {
    spawn_in(&SERVICES, future)
}

/// Polls those that have been woken, and returns whether there were any.
#[inline(always)]
pub fn run() -> bool {
    PROGRAM.run() | SERVICES.run()
}

pub fn run_services() -> bool {
    SERVICES.run()
}

#[inline(always)]
pub fn are_ready() -> bool {
    PROGRAM.has_ready.load(Relaxed) | SERVICES.has_ready.load(Relaxed)
}

/// A service exists only beside the progress thread, so those do not count.
#[inline(always)]
pub fn are_none() -> bool {
    PROGRAM.tasks.borrow().is_empty()
}

/// Whether the caller is a task, and not a call that the program waits in.
pub fn is_polling() -> bool {
    IS_POLLING.get()
}

pub fn wake_all() {
    PROGRAM.tasks.borrow().iter().for_each(|(key, _)| PROGRAM.schedule(key));
}

pub fn clear() {
    for pool in [&PROGRAM, &SERVICES] {
        drop(pool.tasks.take());
    }
}

/// Something that one call waits for and another brings about.
#[derive(Default)]
pub struct Latch {
    is_open: Cell<bool>,
    wakers: RefCell<Vec<Waker>>,
}

impl Latch {
    pub fn is_open(&self) -> bool {
        self.is_open.get()
    }

    pub fn open(&self) {
        self.is_open.set(true);
        self.wakers.take().into_iter().for_each(Waker::wake);
    }

    pub fn poll(&self, cx: &Context<'_>) -> Poll<()> {
        if self.is_open() {
            return Poll::Ready(());
        }
        let mut wakers = self.wakers.borrow_mut();
        if !wakers.iter().any(|waker| waker.will_wake(cx.waker())) {
            wakers.push(cx.waker().clone());
        }
        Poll::Pending
    }
}
