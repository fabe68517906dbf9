//! The futures that wait to be woken: by the end of a request, by a condition, or by the time.

use std::{any::Any, collections::BTreeSet, task::Waker, time::Instant};

use matchwire_transport::contain;
use slab::Slab;
use smallvec::SmallVec;

use crate::{unwind, worker::Worker};

/// The most conditions that are tested after each piece of work. All are before the driver sleeps.
const CONDITIONS_PER_PASS: usize = 8;

/// What a condition gives.
pub(super) type Found = Box<dyn Any + Send>;
/// Gives a value once something has come true.
pub(super) type Condition = Box<dyn FnMut(&mut Worker) -> Option<Found> + Send>;

/// What is to become of a waker. Either runs the program's code, and so must wait for the lock's release.
enum Wakeup {
    Wake(Waker),
    Discard(Waker),
}

/// Wakers, which are woken or discarded when this is dropped.
#[derive(Default)]
pub(super) struct Wakeups(SmallVec<[Wakeup; 4]>);

impl Wakeups {
    fn wake(&mut self, waker: Option<Waker>) {
        self.0.extend(waker.map(Wakeup::Wake));
    }

    fn discard(&mut self, waker: Option<Waker>) {
        self.0.extend(waker.map(Wakeup::Discard));
    }
}

impl Drop for Wakeups {
    fn drop(&mut self) {
        for wakeup in self.0.drain(..) {
            contain(|| match wakeup {
                Wakeup::Wake(waker) => waker.wake(),
                Wakeup::Discard(waker) => drop(waker),
            });
        }
    }
}

#[derive(Default)]
struct Sleeper {
    waker: Option<Waker>,
    deadline: Option<Instant>,
    found: Option<Found>,
    /// The position of its condition, until that has come true.
    condition: Option<usize>,
    /// Whether no future waits for it, so that it is removed once its condition has come true.
    is_detached: bool,
}

/// A condition, and the sleeper that waits for it.
struct Watched {
    key: usize,
    condition: Condition,
}

/// Each sleeper is known by a key.
#[derive(Default)]
pub(super) struct Sleepers {
    sleepers: Slab<Sleeper>,
    /// They are tested here, since a future that was woken to test one would wake the driver in turn.
    conditions: Vec<Watched>,
    /// The position of the condition that was tested last.
    last_tested: usize,
    /// Set while a waker is cloned, which is the one time that the program's code can panic under the lock.
    is_cloning_waker: bool,
    /// The deadlines, each with its sleeper's key.
    deadlines: BTreeSet<(Instant, usize)>,
    wakeups: Wakeups,
}

impl Sleepers {
    /// Adds a sleeper, and returns its key.
    pub(super) fn add(&mut self) -> usize {
        self.sleepers.insert(Sleeper::default())
    }

    /// Adds a sleeper that is woken once `condition` has come true.
    pub(super) fn add_with_condition(&mut self, condition: Condition) -> usize {
        let key = self.add();
        self.sleepers[key].condition = Some(self.conditions.len());
        self.conditions.push(Watched { key, condition });
        key
    }

    /// Has a condition tested, for its effects, until it has come true.
    pub(super) fn add_detached(&mut self, condition: Condition) {
        let key = self.add_with_condition(condition);
        self.sleepers[key].is_detached = true;
    }

    pub(super) fn remove(&mut self, key: usize) {
        self.drop_condition(key);
        let Sleeper { waker, deadline, .. } = self.sleepers.remove(key);
        self.wakeups.discard(waker);
        if let Some(deadline) = deadline {
            self.deadlines.remove(&(deadline, key));
        }
    }

    /// Sets a sleeper's waker and deadline. Returns whether that has changed the earliest deadline.
    pub(super) fn park(&mut self, key: usize, waker: &Waker, deadline: Option<Instant>) -> bool {
        let earliest = self.next_deadline();
        let sleeper = &mut self.sleepers[key];
        if !sleeper.waker.as_ref().is_some_and(|old| old.will_wake(waker)) {
            self.is_cloning_waker = true;
            let waker = waker.clone();
            self.is_cloning_waker = false;
            self.wakeups.discard(sleeper.waker.replace(waker));
        }
        if sleeper.deadline != deadline {
            if let Some(old) = std::mem::replace(&mut sleeper.deadline, deadline) {
                self.deadlines.remove(&(old, key));
            }
            if let Some(new) = deadline {
                self.deadlines.insert((new, key));
            }
        }
        earliest != self.next_deadline()
    }

    /// Whether the panic that has poisoned the lock was that of a waker's `clone`.
    pub(super) fn take_waker_panic(&mut self) -> bool {
        std::mem::take(&mut self.is_cloning_waker)
    }

    /// Tests a sleeper's condition, and returns whether that has come true, now or before.
    pub(super) fn test(&mut self, key: usize, worker: &mut Worker) -> bool {
        if let Some(position) = self.sleepers[key].condition
            && let Some(found) = unwind::or_abort(|| (self.conditions[position].condition)(worker))
        {
            self.sleepers[key].found = Some(found);
            self.drop_condition(key);
        }
        self.sleepers[key].found.is_some()
    }

    /// Takes what a sleeper's condition has given.
    pub(super) fn take_found(&mut self, key: usize) -> Option<Found> {
        self.sleepers[key].found.take()
    }

    fn drop_condition(&mut self, key: usize) {
        let Some(position) = self.sleepers[key].condition.take() else { return };
        drop(self.conditions.swap_remove(position));
        if let Some(moved) = self.conditions.get(position) {
            self.sleepers[moved.key].condition = Some(position);
        }
    }

    /// Tests up to `count` conditions in turn, and notes whom to wake.
    fn test_some(&mut self, count: usize, worker: &mut Worker) {
        // Backwards, so that a condition which is swapped into the place of a removed one has been tested.
        for _ in 0..count.min(self.conditions.len()) {
            let last = self.conditions.len() - 1;
            self.last_tested = self.last_tested.checked_sub(1).map_or(last, |next| next.min(last));
            let key = self.conditions[self.last_tested].key;
            match (self.test(key, worker), self.sleepers[key].is_detached) {
                (true, true) => self.remove(key),
                (true, false) => self.wake(key),
                (false, _) => {}
            }
        }
    }

    pub(super) fn test_all(&mut self, worker: &mut Worker) {
        // One that has come true may have made an earlier one so.
        let mut before = usize::MAX;
        while self.conditions.len() < std::mem::replace(&mut before, self.conditions.len()) {
            self.last_tested = self.conditions.len();
            self.test_some(usize::MAX, worker);
        }
    }

    fn wake(&mut self, key: usize) {
        self.wakeups.wake(self.sleepers.get_mut(key).and_then(|sleeper| sleeper.waker.take()));
    }

    /// Notes whom to wake for what has happened in the worker, and returns whether there is anybody.
    #[inline]
    pub(super) fn collect_wakeups(&mut self, worker: &mut Worker) -> bool {
        worker.fail_sleeping_wildcards();
        if !self.conditions.is_empty() || worker.has_tasks_to_wake() {
            self.wake_concerned(worker);
        }
        self.has_wakeups()
    }

    #[inline(never)]
    fn wake_concerned(&mut self, worker: &mut Worker) {
        self.test_some(CONDITIONS_PER_PASS, worker);
        for key in worker.take_tasks_to_wake() {
            self.wake(key);
        }
    }

    #[inline]
    pub(super) fn has_wakeups(&self) -> bool {
        !self.wakeups.0.is_empty()
    }

    pub(super) fn take_wakeups(&mut self) -> Wakeups {
        std::mem::take(&mut self.wakeups)
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    /// Wakes the sleepers whose deadlines have passed.
    #[inline]
    pub(super) fn expire(&mut self, now: Instant) {
        while let Some(&(deadline, key)) = self.deadlines.first()
            && deadline <= now
        {
            self.deadlines.pop_first();
            self.sleepers[key].deadline = None;
            self.wake(key);
        }
    }
}
