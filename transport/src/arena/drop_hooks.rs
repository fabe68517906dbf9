//! What providers have asked to be called when some memory is dropped.

use std::sync::{Arc, Mutex, Weak};

use crate::sync::lock;

struct Hook {
    owner: Weak<dyn Send + Sync>,
    call: Box<dyn FnOnce() + Send>,
}

#[derive(Default)]
pub(super) struct DropHooks(Mutex<Vec<Hook>>);

impl DropHooks {
    /// Adds a hook, and forgets those whose owners have gone: memory may outlast many endpoints.
    pub(super) fn add<T: Send + Sync + 'static>(
        &self,
        owner: &Arc<T>,
        hook: impl FnOnce(&T) + Send + 'static,
    ) {
        let owner = Arc::downgrade(owner);
        let mut hooks = lock(&self.0);
        hooks.retain(|hook| hook.owner.strong_count() > 0);
        hooks.push(Hook {
            owner: owner.clone(),
            call: Box::new(move || {
                if let Some(owner) = owner.upgrade() {
                    hook(&owner);
                }
            }),
        });
    }

    pub(super) fn run(&mut self) {
        for hook in lock(&self.0).drain(..) {
            (hook.call)();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    #[test]
    fn only_the_hooks_of_living_owners_are_kept() {
        let mut hooks = DropHooks::default();
        for _ in 0..100 {
            hooks.add(&Arc::new(()), |()| unreachable!("its owner has gone"));
        }
        let calls = Arc::new(AtomicU32::new(0));
        hooks.add(&calls, |calls| calls.store(1, Ordering::Relaxed));
        assert_eq!(lock(&hooks.0).len(), 1);
        hooks.run();
        assert_eq!(calls.load(Ordering::Relaxed), 1);
    }
}
