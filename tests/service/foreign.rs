//! The program's own code, where an endpoint runs or drops it: reductions, wakers and subscribers.

use std::{
    panic::resume_unwind,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Wake, Waker},
};

use matchwire::{ErrorKind, Fresh, Match, Op, Peer, Reduction};

use crate::harness::{executor::*, *};

in_processes! {
    a_reduction_that_panics_when_dropped_unwinds_no_call: Job::of(2),
    a_reduction_can_own_its_handle_but_not_use_it: Job::of(2),
    a_waker_that_panics_stops_no_other_task: Job::of(1).set("wait", "sleep"),
    a_subscriber_that_panics_unwinds_no_call: Job::of(2),
    posted_operations_do_not_pass_into_a_handle: Job::of(1),
    lost_clients_leave_a_bounded_number_of_headers: Job::of(1).set("eager_limit", "0"),
}

struct Trap;

impl Drop for Trap {
    fn drop(&mut self) {
        resume_unwind(Box::new(()));
    }
}

fn a_reduction_that_panics_when_dropped_unwinds_no_call(mut r: Rank) {
    let (twin, trap, mut sum) = (r.ep.duplicate(&r.world).unwrap(), Trap, [1u64]);
    let reduction = Reduction::commutative(move |a: u64, b: u64| a + b + size_of_val(&trap) as u64);
    r.ep.allreduce(&twin, &mut sum, reduction).unwrap();
    drop(twin);
    r.barrier();
    assert_eq!(sum, [2]);
}

fn a_reduction_can_own_its_handle_but_not_use_it(r: Rank) {
    let (h, witness) = (r.ep.into_handle().unwrap(), Arc::new(()));
    let owned = (h.peer_events(), witness.clone());
    let reduction =
        Reduction::commutative(move |a: u64, b: u64| a + b * u64::from(size_of_val(&owned) > 0));
    assert_eq!(block_on(h.run(Op::allreduce(&r.world, vec![1u64], reduction))).1, [2]);
    processes::eventually(|| (Arc::strong_count(&witness) == 1).then_some(()));
    let inner = h.clone();
    let reduction =
        Reduction::commutative(move |a: u64, _| a + u64::from(inner.me() == Peer::NULL));
    assert!(block_on(h.run(Op::allreduce(&r.world, vec![1u64], reduction))).0.is_err());
}

fn a_waker_that_panics_stops_no_other_task(r: Rank) {
    struct Panics;
    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            resume_unwind(Box::new(()));
        }
    }
    let (h, mut client) = (r.open("s").into_handle().unwrap(), r.open("s"));
    let (mut doomed, waker) =
        (h.run(Op::recv(Match::tag(1), vec![0u8])), Waker::from(Arc::new(Panics)));
    assert!(std::pin::Pin::new(&mut doomed).poll(&mut Context::from_waker(&waker)).is_pending());
    let peer = client.connect(&h.address());
    client.run(Op::send(peer, 1, &[1u8]).until(matchwire::Level::Matched)).0.unwrap();
    client.send(peer, 2, &[2u8]).unwrap();
    assert_eq!(block_on(h.recv_vec::<u8>(Match::tag(2))).unwrap().0, [2]);
    assert!(
        block_on(h.messages(Match::any().from(Peer::NULL), Fresh::<u8>::new()).recv()).is_none()
    );
}

fn a_subscriber_that_panics_unwinds_no_call(mut r: Rank) {
    static HAS_LOGGED: AtomicBool = AtomicBool::new(false);
    let writer = || -> std::io::Sink {
        HAS_LOGGED.store(true, Ordering::Relaxed);
        resume_unwind(Box::new(()))
    };
    tracing_subscriber::fmt()
        .with_max_level(tracing_subscriber::filter::LevelFilter::DEBUG)
        .with_writer(writer)
        .init();
    r.barrier();
    assert!(HAS_LOGGED.load(Ordering::Relaxed));
}

fn posted_operations_do_not_pass_into_a_handle(mut r: Rank) {
    let id = r.ep.post(Op::recv_many(Match::any(), vec![0u8; 64], 0)).unwrap();
    let (mut ep, error) = r.ep.into_handle().unwrap_err().into_parts();
    assert_eq!(error.kind(), ErrorKind::Busy);
    ep.cancel(id);
    assert_eq!(kind_of(ep.wait(id).unwrap().result()), ErrorKind::Cancelled);
    ep.into_handle().unwrap();
}

fn lost_clients_leave_a_bounded_number_of_headers(r: Rank) {
    let (mut server, each) = (r.open("s"), matchwire_core::setup::HEADER_LIMIT / 4 + 1);
    for _ in 0..3 {
        let mut client = r.open("s");
        let (peer, byte) = (client.connect(&server.address()), client.alloc(1).unwrap().freeze());
        (0..each).for_each(|_| _ = client.post(Op::send(peer, 1, byte.clone())).unwrap());
        client.post(Op::send(peer, 2, NOTHING.to_vec())).unwrap();
        let last = processes::eventually(|| {
            (0..100).for_each(|_| _ = client.progress() | server.progress());
            server.try_claim(Match::tag(2)).unwrap()
        });
        server.disconnect(last.envelope().peer()).unwrap();
    }
    assert_eq!(server.statistics().total().unexpected(), each);
}
