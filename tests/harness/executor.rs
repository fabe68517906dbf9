//! The least that can run a future.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
    thread::Thread,
    time::Instant,
};

use super::PATIENCE;

struct Parked(Thread, AtomicBool);

impl Wake for Parked {
    fn wake(self: Arc<Self>) {
        self.1.store(true, Ordering::SeqCst);
        self.0.unpark();
    }
}

/// It polls only when woken, so a lost wake-up fails the test.
pub fn block_on<F: Future + Send>(future: F) -> F::Output {
    let (parked, end) =
        (Arc::new(Parked(std::thread::current(), true.into())), Instant::now() + PATIENCE / 2);
    let (waker, mut future) = (Waker::from(parked.clone()), std::pin::pin!(future));
    loop {
        let left = end.checked_duration_since(Instant::now()).expect("the future never ended");
        if !parked.1.swap(false, Ordering::SeqCst) {
            std::thread::park_timeout(left);
        } else if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
    }
}

/// Polls a future once, and drops it.
pub fn poll_once<F: Future>(future: F) -> Poll<F::Output> {
    std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop()))
}
