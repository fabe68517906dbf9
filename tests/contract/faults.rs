//! Forks, bad addresses and failing system calls cost no more than the connection that they touch.

use matchwire::{Endpoint, ErrorKind, Level, Match, Op, Rights, Sharing};
use nix::libc;
use procfs::process::Process;

use crate::harness::{processes::eventually, *};

on_networks! {
    a_forked_child_neither_breaks_its_parent_nor_hides_its_death: Job::of(2).losing(1),
    a_forged_place_costs_only_its_own_connection: with_fabric_keepalive(Job::of(3), "2s"),
    whichever_system_call_fails_both_sides_hear_and_nothing_leaks: with_fabric_keepalive(Job::of(4), "1s").needs(Need::ClosingMidRead),
}

/// Only libfabric needs a short `keepalive` to notice these faults.
fn with_fabric_keepalive(job: Job, keepalive: &'static str) -> Job {
    job.set_on_fabric("keepalive", keepalive).needs(Need::PromptFabric).needs(Need::Device)
}

fn a_forked_child_neither_breaks_its_parent_nor_hides_its_death(mut r: Rank) {
    let mut source = r.ep.alloc(LONG).unwrap();
    if r.rank == 0 {
        (0..2).for_each(|mark| _ = r.expect(r.from(1), LONG, mark));
        r.barrier();
        return assert_eq!(kind_of(r.ep.probe(r.from(2))), ErrorKind::PeerLost);
    }
    for mark in 0..2 {
        source.copy_from_slice(&pattern(LONG, mark));
        r.ep.send(r.other, 1, &source).unwrap();
        // SAFETY: the child only waits, until the launcher ends it.
        unsafe {
            if libc::fork() == 0 {
                libc::sleep(2 * PATIENCE.as_secs() as u32);
                libc::_exit(0);
            }
        }
    }
    r.barrier();
    r.stage.die();
}

fn a_forged_place_costs_only_its_own_connection(mut r: Rank) {
    let segment = r.ep.alloc_segment(8, Sharing::new()).unwrap();
    let key = r.ep.grant(&segment, .., Rights::ALL).unwrap().to_bytes();
    match r.rank {
        0 => {
            r.ep.send(r.other, 1, &key).unwrap();
            assert_eq!(kind_of(r.ep.probe(r.from(2))), ErrorKind::PeerLost);
            r.ep.send(r.world.peer(2), 1, &pattern(LONG, 1)).unwrap();
        }
        1 => {
            let key = r.ep.recv_vec::<u8>(Match::tag(1)).unwrap().0;
            assert_eq!(
                kind_of(r.ep.attach(&forge(&key, 8, |address| address ^ 1 << 40))),
                ErrorKind::PeerLost
            );
        }
        _ => _ = r.expect(r.from(1), LONG, 1),
    }
}

/// A handshake and a rendezvous. Returns whether they both succeeded.
fn shake_and_send([a, b]: &mut [Endpoint; 2]) -> bool {
    let (to_b, to_a) = (a.connect(&b.address()), b.connect(&a.address()));
    let (mut source, sink) = (a.alloc(20_000).unwrap(), b.alloc(20_000).unwrap());
    source.copy_from_slice(&pattern(20_000, 1));
    a.post(Op::send(to_b, 1, source).until(Level::Matched)).unwrap();
    b.post(Op::recv(Match::tag(1).from(to_a), sink)).unwrap();
    let (mut sent, mut received) = (None, None);
    let start = std::time::Instant::now();
    eventually(|| {
        assert!(start.elapsed() < PATIENCE / 2, "{}\n{}", a.stall_report(), b.stall_report());
        (sent, received) = (a.poll().or(sent.take()), b.poll().or(received.take()));
        (sent.is_some() && received.is_some()).then_some(())
    });
    let (sent, mut received) = (sent.unwrap(), received.unwrap());
    assert!(received.result().is_err() || received.take_buf().unwrap()[..] == pattern(20_000, 1));
    assert!(sent.result().is_err() || received.result().is_ok());
    let errors = [sent.result().err(), received.result().err()];
    errors.iter().flatten().for_each(|error| assert_eq!(error.kind(), ErrorKind::PeerLost));
    errors.iter().all(Option::is_none)
}

/// Each rank takes its share of the steps, between two endpoints of its own. The ranks stay unconnected until
/// all are done, since the call that fails may be any thread's, and a heartbeat between them is one.
fn whichever_system_call_fails_both_sides_hear_and_nothing_leaks(mut r: Rank) {
    assert!(shake_and_send(&mut [r.open("s"), r.open("s")]));
    let descriptors = || Process::myself().unwrap().fd_count().unwrap();
    let (before, mut failures) = (descriptors(), 0);
    for step in (1 + r.rank..200).step_by(r.world.size()) {
        let mut pair = [r.open("s"), r.open("s")];
        eprintln!("step {step}");
        faults::fail_at(step);
        failures += usize::from(!shake_and_send(&mut pair));
        let has_failed = faults::fail_at(0);
        pair.into_iter().for_each(|ep| _ = ep.close(std::time::Duration::ZERO));
        let open = || Process::myself().unwrap().fd().unwrap().flatten().map(|file| file.target);
        assert!(
            descriptors() <= before,
            "step {step}: {before} became {:?}",
            Vec::from_iter(open())
        );
        if !has_failed {
            break;
        }
    }
    r.stage.raise(&format!("done-{}", r.rank));
    (0..r.world.size()).for_each(|rank| r.stage.await_flag(&format!("done-{rank}")));
    r.ep.send(r.world.peer(0), 1, &[failures]).unwrap();
    if r.rank == 0 {
        let all = (0..r.world.size()).map(|_| r.ep.recv_vec::<usize>(Match::tag(1)).unwrap().0[0]);
        assert!(all.sum::<usize>() > 0);
    }
    r.barrier();
}
