//! What each of libfabric's providers must do besides.

use std::time::Duration;

use matchwire::{Atomics, ErrorKind, Match, Op, Rights, Sharing};
use nix::{
    libc,
    sys::signal::{SigHandler, Signal::*, signal},
};
use procfs::process::Process;
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{devices::fabric, processes::eventually, *};

on! { [fabric = devices::fabric()]
    the_programs_signal_handlers_stand: Job::of(2).after(install_handlers),
    a_peer_that_computes_or_is_stopped_is_not_dead: Job::of(3).set("keepalive", "1s").needs(Need::PromptFabric),
    only_the_sink_of_a_read_from_a_cut_off_peer_is_withheld: Job::of(2),
    atomics_are_exact_with_or_without_the_providers_own: Job::of(3),
}

const CAUGHT: [nix::sys::signal::Signal; 6] = [SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGABRT];

extern "C" fn handler(_: libc::c_int) {}

fn install_handlers(_: usize) {
    for caught in CAUGHT {
        // SAFETY: the handler does nothing.
        unsafe { signal(caught, SigHandler::Handler(handler)) }.unwrap();
    }
}

/// Stops the rank that has sent its process's id.
fn stop(r: &mut Rank, rank: usize) -> Pid {
    let pid = r.ep.recv_vec::<i32>(Match::tag(0).from(r.world.peer(rank))).unwrap().0[0];
    r.stage.await_flag("idle");
    kill_process(Pid::from_raw(pid).unwrap(), Signal::STOP).unwrap();
    let is_stopped = |task: procfs::ProcResult<procfs::process::Task>| {
        task.unwrap().stat().unwrap().state == 'T'
    };
    eventually(|| Process::new(pid).unwrap().tasks().unwrap().all(is_stopped).then_some(()));
    Pid::from_raw(pid).unwrap()
}

fn the_programs_signal_handlers_stand(mut r: Rank) {
    r.barrier();
    for caught in CAUGHT {
        // SAFETY: the default action is no handler.
        let found = unsafe { signal(caught, SigHandler::SigDfl) }.unwrap();
        assert_eq!(found, SigHandler::Handler(handler), "{caught}");
    }
}

fn a_peer_that_computes_or_is_stopped_is_not_dead(mut r: Rank) {
    r.barrier();
    if r.rank != 0 {
        if r.rank == 2 {
            r.ep.send(r.other, 0, &[std::process::id()]).unwrap();
            r.stage.raise("idle");
        }
        r.stage.await_flag("waited");
        r.expect(Match::tag(1), LONG, 1);
        return;
    }
    let pid = stop(&mut r, 2);
    (1..3)
        .for_each(|rank| _ = r.ep.post(Op::send(r.world.peer(rank), 1, pattern(LONG, 1))).unwrap());
    // Longer than a link may be stuck, which is three times the keepalive.
    assert_eq!(kind_of(r.ep.wait_next_timeout(Duration::from_secs(6))), ErrorKind::TimedOut);
    kill_process(pid, Signal::CONT).unwrap();
    r.stage.raise("waited");
    (1..3).for_each(|_| _ = r.ep.wait_next().unwrap().result().unwrap());
}

fn only_the_sink_of_a_read_from_a_cut_off_peer_is_withheld(mut r: Rank) {
    let (segment, remote) = r.neighbours(LONG, Sharing::new());
    if r.rank == 1 {
        r.ep.send(r.other, 0, &[std::process::id()]).unwrap();
        r.stage.raise("idle");
        r.stage.await_flag("cut");
        return assert_eq!(kind_of(r.ep.probe(r.from(1))), ErrorKind::PeerLost);
    }
    let (pid, sink) = (stop(&mut r, 1), r.ep.alloc(LONG).unwrap());
    let id = r.ep.post(Op::get(remote.at(0), sink)).unwrap();
    // Some providers read a stopped process's memory all the same.
    let done = r.ep.wait_timeout(id, Duration::from_millis(100));
    r.ep.disconnect(r.other).unwrap();
    let mut done = done.or_else(|_| r.ep.wait(id)).unwrap();
    let is_withheld = done.result().is_err_and(|error| error.to_string().contains("withheld"));
    assert_eq!(
        (done.take_buf().unwrap().is_empty(), done.result().is_err()),
        (is_withheld, is_withheld)
    );
    if devices::needs_peer_to_fence(&r) {
        kill_process(pid, Signal::CONT).unwrap();
    }
    assert_eq!(r.ep.reclaim_timeout(segment, PATIENCE).unwrap().len(), LONG);
    kill_process(pid, Signal::CONT).unwrap();
    r.stage.raise("cut");
}

fn atomics_are_exact_with_or_without_the_providers_own(mut r: Rank) {
    let (segment, remote) =
        r.first_ranks_segment(8, Sharing::new().atomics(Atomics::AddAndCompare));
    // Only libfabric 1.17's `net`, and the `tcp` that it became, have none.
    assert!(
        !remote.needs_progress(Rights::ATOMIC) || ["fabric:net", "fabric:tcp"].contains(&fabric())
    );
    let sum: u64 = (0..200).map(|_| r.ep.fetch_add(remote.at(0), 1u64).unwrap()).sum();
    r.ep.send(r.world.peer(0), 2, &[sum]).unwrap();
    if let Some(segment) = &segment {
        let sum: u64 = (0..3).map(|_| r.ep.recv_vec::<u64>(Match::tag(2)).unwrap().0[0]).sum();
        assert_eq!((sum, segment.load::<u64>(0).unwrap()), ((0..600).sum(), 600));
    }
    r.barrier();
}
