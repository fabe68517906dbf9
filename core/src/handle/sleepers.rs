//! The futures that wait to be woken: by the end of an operation, by a condition, or by the time.

use std::{any::Any, collections::BTreeSet, task::Waker, time::Instant};

use slab::Slab;
use smallvec::SmallVec;

use super::foreign;
use crate::engine::Engine;

pub(super) type Found = Box<dyn Any + Send>;
/// Gives a value once something has come true.
pub(super) type Condition = Box<dyn FnMut(&mut Engine) -> Option<Found> + Send>;

/// Wakers, each with whether to wake it or only drop it. That is done when this is dropped.
#[derive(Default)]
pub(super) struct Wakeups(SmallVec<[(Waker, bool); 4]>);

impl Wakeups {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Drop for Wakeups {
    fn drop(&mut self) {
        for (waker, wakes) in self.0.drain(..) {
            foreign::contain(|| if wakes { waker.wake() } else { drop(waker) });
        }
    }
}

#[derive(Default)]
struct Sleeper {
    waker: Option<Waker>,
    limit: Option<Instant>,
    found: Option<Found>,
}

#[derive(Default)]
pub(super) struct Sleepers {
    sleepers: Slab<Sleeper>,
    /// They are tested here, since a future that was woken to test one would wake the driver in turn.
    conditions: Vec<(usize, Condition)>,
    limits: BTreeSet<(Instant, usize)>,
    pub(super) wakeups: Wakeups,
}

impl Sleepers {
    pub(super) fn add(&mut self) -> usize {
        self.sleepers.insert(Sleeper::default())
    }

    pub(super) fn watch(&mut self, key: usize, condition: Condition) {
        self.conditions.push((key, condition));
    }

    /// What its condition gave.
    pub(super) fn found(&mut self, key: usize) -> &mut Option<Found> {
        &mut self.sleepers[key].found
    }

    /// Returns whether that has changed the earliest limit.
    pub(super) fn park(&mut self, key: usize, waker: &Waker, limit: Option<Instant>) -> bool {
        let (first, sleeper) = (self.next_limit(), &mut self.sleepers[key]);
        if !sleeper.waker.as_ref().is_some_and(|old| old.will_wake(waker)) {
            self.wakeups.0.extend(sleeper.waker.replace(waker.clone()).map(|old| (old, false)));
        }
        if sleeper.limit != limit {
            std::mem::replace(&mut sleeper.limit, limit).map(|old| self.limits.remove(&(old, key)));
            self.limits.extend(limit.map(|limit| (limit, key)));
        }
        first != self.next_limit()
    }

    pub(super) fn remove(&mut self, key: usize, has_condition: bool) {
        let Sleeper { waker, limit, .. } = self.sleepers.remove(key);
        self.wakeups.0.extend(waker.map(|waker| (waker, false)));
        limit.map(|limit| self.limits.remove(&(limit, key)));
        if has_condition {
            self.conditions.retain(|(other, _)| *other != key);
        }
    }

    pub(super) fn wake(&mut self, key: usize) {
        let waker = self.sleepers.get_mut(key).and_then(|sleeper| sleeper.waker.take());
        self.wakeups.0.extend(waker.map(|waker| (waker, true)));
    }

    #[inline]
    pub(super) fn settle(&mut self, e: &mut Engine) -> bool {
        if !self.conditions.is_empty() || !e.ops.stirred_tasks.is_empty() || e.events.is_stirred() {
            self.wake_stirred(e);
        }
        !self.wakeups.is_empty()
    }

    #[inline(never)]
    fn wake_stirred(&mut self, e: &mut Engine) {
        self.conditions.retain_mut(|(key, condition)| {
            let found = &mut self.sleepers[*key].found;
            *found = condition(e);
            found.as_ref().inspect(|_| e.ops.stirred_tasks.push(*key)).is_none()
        });
        e.ops
            .stirred_tasks
            .drain(..)
            .chain(e.events.stirred.drain(..))
            .for_each(|key| self.wake(key));
    }

    pub(super) fn next_limit(&self) -> Option<Instant> {
        self.limits.first().map(|first| first.0)
    }

    #[inline]
    pub(super) fn expire(&mut self, now: Instant) {
        while let Some(&(_, key)) = self.limits.first().filter(|first| first.0 <= now) {
            self.limits.pop_first();
            self.sleepers[key].limit = None;
            self.wake(key);
        }
    }
}
