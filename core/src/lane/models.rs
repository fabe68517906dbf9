//! The ring and the sleep protocol under every interleaving that loom can find.

use std::cell::Cell;

use loom::{cell::UnsafeCell, sync::Arc, thread};

use super::{
    Doorbell,
    bell::Request,
    ring::{self, Consumer, Producer},
    sync::{AtomicU64, Ordering, fence},
};

thread_local! {
    /// Whether the side that sleeps has a heavy barrier. All of loom's threads share one real one.
    pub(super) static HEAVY_BARRIER: Cell<bool> = const { Cell::new(true) };
}

struct Shared {
    ring: Vec<AtomicU64>,
    request: Request,
    doorbell: Doorbell,
    /// Stands for the eventfd.
    woken: AtomicU64,
}

impl Shared {
    fn new(heavy_barrier: bool) -> Arc<Self> {
        HEAVY_BARRIER.set(heavy_barrier);
        let request = Request(AtomicU64::new(0));
        if !heavy_barrier {
            request.demand_fences();
        }
        let ring = (0..ring::WORDS).map(|_| AtomicU64::new(0)).collect();
        Arc::new(Self { ring, request, doorbell: Doorbell::default(), woken: AtomicU64::new(0) })
    }

    fn producer(&self) -> Producer {
        // SAFETY: each model keeps the ring for as long as it uses an end.
        unsafe { Producer::new(self.ring.as_ptr()) }
    }

    fn consumer(&self) -> Consumer {
        // SAFETY: as above.
        unsafe { Consumer::new(self.ring.as_ptr()) }
    }

    /// What the busy side does after each change.
    fn call(&self) {
        if self.request.may_be_raised() && self.request.answer() && self.doorbell.ring(5) {
            self.woken.store(1, Ordering::Relaxed);
        }
    }

    /// Whether the waiting side would go to sleep, in the order of `engine::wait`.
    fn would_sleep(&self, has_changed: impl FnOnce() -> bool) -> bool {
        self.request.raise();
        fence(Ordering::SeqCst);
        let changed = has_changed();
        self.doorbell.set_asleep(true);
        !changed && !self.doorbell.is_rung()
    }
}

/// Loom cannot see plain writes to the ring, so a cell for each slot stands for its payload.
#[test]
fn frames_arrive_in_order_and_no_slot_is_reused_early() {
    const LENGTHS: [usize; 5] = [8, 40, 40, 0, 8];
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let shared = Shared::new(true);
        let payloads = Arc::new([(); 4].map(|()| UnsafeCell::new(0)));
        let slot = |position: u64| position as usize / 32 % 4;
        let (theirs, their_payloads) = (shared.clone(), payloads.clone());
        let sender = thread::spawn(move || {
            let mut producer = theirs.producer();
            for (n, len) in (1..).zip(LENGTHS) {
                while producer.reserve(len).is_none() {
                    thread::yield_now();
                }
                let start = producer.position();
                // SAFETY: loom checks the access.
                their_payloads[slot(start)].with_mut(|payload| unsafe { *payload = n });
                if len > 8 && slot(start) < 3 {
                    // A payload that looks like a valid first word in the next lap.
                    theirs.ring[1 + 4 * (slot(start) + 1)].store(start & 128, Ordering::Relaxed);
                }
                producer.publish([0, n, !n], len);
            }
        });
        let mut consumer = shared.consumer();
        for (n, len) in (1..).zip(LENGTHS) {
            let frame = loop {
                match consumer.peek() {
                    Some(frame) => break frame,
                    None => thread::yield_now(),
                }
            };
            assert_eq!((frame.len, frame.words[1], frame.words[2]), (len, n, !n));
            // SAFETY: loom checks the access.
            assert_eq!(payloads[slot(consumer.position())].with(|payload| unsafe { *payload }), n);
            consumer.consume(len);
        }
        sender.join().unwrap();
        assert!(consumer.peek().is_none());
    });
}

#[test]
fn a_receiver_that_sleeps_is_woken_by_a_frame() {
    for heavy_barrier in [true, false] {
        loom::model(move || {
            let shared = Shared::new(heavy_barrier);
            let theirs = shared.clone();
            let sender = thread::spawn(move || {
                theirs.producer().publish([0; 3], 0);
                theirs.call();
            });
            let sleeps = shared.would_sleep(|| shared.consumer().peek().is_some());
            sender.join().unwrap();
            assert!(!sleeps || shared.woken.load(Ordering::Relaxed) == 1);
        });
    }
}

#[test]
fn a_sender_that_sleeps_is_woken_by_room() {
    for heavy_barrier in [true, false] {
        loom::model(move || {
            let shared = Shared::new(heavy_barrier);
            let mut producer = shared.producer();
            while producer.reserve(0).is_some() {
                producer.publish([0; 3], 0);
            }
            let theirs = shared.clone();
            let receiver = thread::spawn(move || {
                theirs.consumer().consume(0);
                theirs.call();
            });
            let sleeps = shared.would_sleep(|| producer.reserve(0).is_some());
            receiver.join().unwrap();
            assert!(!sleeps || shared.woken.load(Ordering::Relaxed) == 1);
        });
    }
}

#[test]
fn no_bell_is_lost_while_others_are_answered() {
    loom::model(|| {
        let doorbell = Arc::new(Doorbell::default());
        let ringers = [1, 2].map(|bell| {
            let doorbell = doorbell.clone();
            thread::spawn(move || doorbell.ring(bell))
        });
        let mut heard = Vec::new();
        doorbell.answer(|bell| heard.push(bell));
        ringers.into_iter().for_each(|ringer| _ = ringer.join().unwrap());
        if doorbell.is_rung() {
            doorbell.answer(|bell| heard.push(bell));
        }
        heard.sort_unstable();
        assert_eq!(heard, [1, 2]);
    });
}
