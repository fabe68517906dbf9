//! Endpoints that meet by address, and those that must not.

use std::os::unix::fs::FileExt;

use matchwire::{Address, Builder, Endpoint, ErrorKind, Fresh, Match, Op};

use crate::harness::*;

in_processes! {
    a_peer_that_scribbles_on_its_lane_loses_only_that_connection: Job::of(3),
    a_child_does_not_keep_a_dead_ranks_listener_open: Job::of(2).losing(1),
}

fn open(secret: &str) -> Endpoint {
    Builder::new().secret(secret).open().unwrap()
}

#[test]
fn endpoints_in_two_threads_meet_by_an_address_in_text() {
    let (mut server, mut client) = (open("s"), open("s"));
    let peer = client.connect(&server.address().to_string().parse::<Address>().unwrap());
    let echo = std::thread::spawn(move || {
        let (bytes, envelope) = server.recv_vec::<u8>(Match::any()).unwrap();
        server.send(envelope.peer(), 2, &bytes).unwrap();
    });
    client.send(peer, 1, &pattern(LONG, 1)).unwrap();
    assert!(client.recv_vec::<u8>(Match::tag(2).from(peer)).unwrap().0 == pattern(LONG, 1));
    echo.join().unwrap();
}

#[test]
fn a_wrong_secret_is_refused_and_never_shown() {
    let (server, mut client) = (open("right"), open("wrong"));
    let peer = client.connect(&server.address());
    let error = client.send(peer, 1, &NOTHING).unwrap_err();
    assert!(error.to_string().contains("different secrets"), "{error}");
    assert!(!format!("{:?}", Builder::new().secret("right")).contains("right"));
}

/// Each pair's calls cross, and each side sends at once. A second link, or none, would lose a message.
#[test]
fn calls_that_cross_make_one_link() {
    for provider in ["shm", "tcp"] {
        let builder = Builder::new().secret("s").set("provider", provider).set("interface", "lo");
        for _ in 0..50 {
            let endpoints = [(); 2].map(|()| builder.clone().open().unwrap());
            let mut addresses = endpoints.each_ref().map(Endpoint::address);
            addresses.reverse();
            let start = std::sync::Barrier::new(2);
            std::thread::scope(|threads| {
                for (mut endpoint, address) in endpoints.into_iter().zip(&addresses) {
                    let start = &start;
                    threads.spawn(move || {
                        start.wait();
                        let peer = endpoint.connect(address);
                        endpoint.send(peer, 1, &[7u8]).unwrap();
                        let arrived = endpoint.probe_timeout(Match::any(), PATIENCE).unwrap();
                        assert_eq!(arrived.peer(), peer);
                    });
                }
            });
        }
    }
}

fn a_child_does_not_keep_a_dead_ranks_listener_open(mut r: Rank) {
    if r.rank == 1 {
        let parent = rustix::process::getpid();
        // SAFETY: the child only waits, and makes system calls.
        if unsafe { nix::unistd::fork() }.unwrap().is_child() {
            processes::eventually(|| (rustix::process::getppid() != Some(parent)).then_some(()));
            processes::eventually(|| rustix::process::test_kill_process(parent).err());
            r.stage.raise("orphaned");
            r.stage.await_flag("finished");
        }
        r.stage.die();
    }
    r.stage.await_flag("orphaned");
    assert_eq!(kind_of(r.ep.probe_timeout(r.from(1), PATIENCE / 2)), ErrorKind::PeerLost);
    r.stage.raise("finished");
}

#[test]
fn handles_mean_nothing_to_another_endpoint() {
    let (mut a, mut b) = (open("s"), open("s"));
    assert_eq!(kind_of(b.send(a.me(), 1, &NOTHING)), ErrorKind::InvalidInput);
    a.send(a.me(), 1, &NOTHING).unwrap();
    let claim = a.claim(Match::any()).unwrap();
    assert_eq!(
        kind_of(b.run(Op::recv_claimed(claim, Fresh::<u8>::new())).0),
        ErrorKind::InvalidInput
    );
    let [id, _] = [&mut a, &mut b].map(|ep| ep.post(Op::recv(Match::any(), vec![0u8])).unwrap());
    assert_eq!(kind_of(b.try_wait(id)), ErrorKind::InvalidInput);
    let mut prepared = a.prepare(Op::recv(Match::any(), vec![0u8])).unwrap();
    assert_eq!(kind_of(b.start(&mut prepared)), ErrorKind::InvalidInput);
}

/// The sender may be anywhere in its half of the copy when it is cut off.
#[test]
fn a_buffer_that_a_cut_off_peer_may_be_writing_is_withheld() {
    const LEN: usize = 8 << 20;
    for _ in 0..20 {
        let (mut sender, mut receiver) = (open("s"), open("s"));
        let to = sender.connect(&receiver.address());
        let mut source = sender.alloc(LEN).unwrap();
        source.fill(1);
        std::thread::scope(|threads| {
            let sending = threads.spawn(|| (0..10).all(|_| sender.send(to, 1, &source).is_ok()));
            let mut sink = receiver.alloc(LEN).unwrap();
            let from = (0..3)
                .map(|_| receiver.recv(Match::any(), &mut sink).unwrap().peer())
                .last()
                .unwrap();
            receiver.probe(Match::any()).unwrap();
            let id = receiver.post(Op::recv(Match::any(), sink)).unwrap();
            receiver.disconnect(from).unwrap();
            let mut done = receiver.wait(id).unwrap();
            let mut sink = done.take_buf().unwrap();
            assert_eq!(
                sink.is_empty(),
                done.result().is_err_and(|error| error.to_string().contains("withheld"))
            );
            sink.fill(2);
            assert!(!sending.join().unwrap());
            assert!(!sink.contains(&1));
        });
    }
}

fn a_peer_that_scribbles_on_its_lane_loses_only_that_connection(mut r: Rank) {
    let peers = [0, 1, 2].map(|rank| r.world.peer(rank));
    match r.rank {
        0 => {
            r.expect(Match::tag(1).from(peers[2]), 8, 1);
            r.stage.raise("connected");
            r.stage.await_flag("scribbled");
            let error = r.ep.recv(Match::tag(2).from(peers[2]), &mut [0u8; 8]).unwrap_err();
            assert!(error.to_string().starts_with("rank 2 was disconnected: it sent"), "{error}");
            r.expect(Match::tag(1).from(peers[1]), LONG, 1);
            r.stage.raise("finished");
        }
        1 => r.ep.send(peers[0], 1, &pattern(LONG, 1)).unwrap(),
        _ => {
            r.ep.send(peers[0], 1, &pattern(8, 1)).unwrap();
            r.stage.await_flag("connected");
            let maps = procfs::process::Process::myself().unwrap().maps().unwrap();
            let is_pair = |map: &&procfs::process::MemoryMap| {
                format!("{:?}", map.pathname).contains("matchwire-pair")
            };
            let (start, end) = maps.iter().find(is_pair).unwrap().address;
            let memory = std::fs::File::options().write(true).open("/proc/self/mem").unwrap();
            memory.write_all_at(&vec![0x7f; (end - start) as usize], start).unwrap();
            r.stage.raise("scribbled");
            r.stage.await_flag("finished");
        }
    }
}

#[test]
fn a_deadline_that_panics_leaves_no_receive_posted() {
    struct Trap;
    impl From<Trap> for matchwire::Deadline {
        fn from(_: Trap) -> Self {
            std::panic::resume_unwind(Box::new(()))
        }
    }
    let (mut ep, mut sink) = (open("s"), [0u8]);
    let call =
        std::panic::AssertUnwindSafe(|| ep.run_timeout(Op::recv(Match::any(), &mut sink), Trap).0);
    assert!(std::panic::catch_unwind(call).is_err());
    ep.send(ep.me(), 1, &[7u8]).unwrap();
    assert!(sink == [0] && ep.try_probe(Match::any()).unwrap().is_some());
}

#[test]
fn a_claim_dropped_on_another_thread_wakes_its_endpoint() {
    let (mut sender, mut receiver) =
        (open("s"), Builder::new().secret("s").set("wait", "sleep").open().unwrap());
    let to = sender.connect(&receiver.address());
    let sending = std::thread::spawn(move || {
        [LONG, 8].map(|len| sender.send(to, 1, &pattern(len, 1)).unwrap())
    });
    let (claim, thread) = (receiver.claim(Match::any()).unwrap(), rustix::thread::gettid());
    std::thread::spawn(move || {
        let state =
            || procfs::process::Process::new(thread.as_raw_pid()).unwrap().stat().unwrap().state;
        processes::eventually(|| (state() == 'S').then_some(()));
        drop(claim);
    });
    assert_eq!(receiver.probe_timeout(Match::any(), PATIENCE).unwrap().len(), 8);
    sending.join().unwrap();
}

#[test]
fn disconnecting_keeps_what_was_already_in_the_lane() {
    let (mut a, mut b) = (open("s"), open("s"));
    let (to_b, to_a) = (a.connect(&b.address()), b.connect(&a.address()));
    // Until `b` has heard of the connection, it has no lane.
    b.send(to_a, 0, &NOTHING).unwrap();
    (0..400u64).for_each(|n| a.send(to_b, 1, &[n]).unwrap());
    b.disconnect(to_a).unwrap();
    (0..400).for_each(|n| assert_eq!(b.recv_vec::<u64>(Match::any().from(to_a)).unwrap().0, [n]));
}
