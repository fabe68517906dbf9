//! The real clock and scheduler.

use std::time::{Duration, Instant};

use matchwire_core::{
    provider::{Provider, Sleep},
    setup::Host,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

#[derive(Default)]
pub(crate) struct System {
    /// Always empty between sleeps, and kept for its memory.
    descriptors: Vec<PollFd<'static>>,
}

impl System {
    pub(crate) fn new(_: &crate::settings::Values) -> crate::Result<Self> {
        Ok(Self::default())
    }
}

/// An empty vector in the same allocation.
fn recycle<'b>(mut descriptors: Vec<PollFd<'_>>) -> Vec<PollFd<'b>> {
    descriptors.clear();
    descriptors.into_iter().map(|_| unreachable!()).collect()
}

impl Host for System {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn yield_now(&mut self) {
        std::thread::yield_now();
    }

    fn sleep(&mut self, providers: &[Box<dyn Provider>], timeout: Option<Duration>, nap: Duration) {
        let mut descriptors = recycle(std::mem::take(&mut self.descriptors));
        let mut watch = |file| descriptors.push(PollFd::from_borrowed_fd(file, PollFlags::IN));
        let timeout = match providers.iter().map(|provider| provider.sleep_on(&mut watch)).min() {
            Some(Sleep::No) => Some(Duration::ZERO),
            Some(Sleep::Lightly) => Some(nap.min(timeout.unwrap_or(nap))),
            Some(Sleep::Soundly) | None => timeout,
        };
        // Whatever ends the sleep, the caller looks again.
        let _ = poll(&mut descriptors, timeout.and_then(|t| Timespec::try_from(t).ok()).as_ref());
        self.descriptors = recycle(descriptors);
    }
}
