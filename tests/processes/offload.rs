//! What a transfer needs of the two processors: nothing of a stopped receiver, and over RDMA no copy.

use std::io::IoSlice;

use matchwire::{Error, ErrorKind, Level, Match, Op, Reduce, Sharing, Slices};
use rustix::{
    process::{Pid, Resource, Rlimit, Signal, kill_process, setrlimit},
    thread::{CapabilitySet, capabilities, set_capabilities},
};

use crate::harness::{processes::eventually, *};

on! { [shm = "shm"]
    a_stopped_receiver_gets_long_messages_from_any_memory: Job::of(2),
    a_failed_scope_waits_for_a_receive_that_its_sender_has_claimed: Job::of(2),
}

on! { [verbs = "verbs"]
    a_stopped_receiver_holds_up_no_send_over_verbs: Job::of(2),
    ordinary_memory_is_neither_copied_nor_left_registered_over_verbs: Job::of(2).set("register_from", "64k"),
    a_prepared_operation_registers_once_over_verbs: Job::of(2),
    a_transfer_needs_no_locked_memory_over_verbs: Job::of(2).set("register_from", "64k").after(lose_the_right_to_lock),
}

pub const LEN: usize = 1 << 20;

fn a_stopped_receiver_holds_up_no_send_over_verbs(r: Rank) {
    a_stopped_receiver_gets_long_messages_from_any_memory(r);
}

fn a_stopped_receiver_gets_long_messages_from_any_memory(mut r: Rank) {
    r.barrier();
    if r.rank == 1 {
        let selectors = [r.from(1), r.from(1), r.from(2), Match::tag(4).ignore(1).from(r.other)];
        let ids = selectors.map(|selector| {
            let sink = r.ep.alloc(LEN).unwrap();
            r.ep.post(Op::recv(selector, sink)).unwrap()
        });
        r.ep.send(r.other, 9, &[std::process::id()]).unwrap();
        kill_process(rustix::process::getpid(), Signal::STOP).unwrap();
        for (id, mark) in ids.into_iter().zip([0, 2, 1, 3]) {
            assert!(r.ep.wait(id).unwrap().take_buf().unwrap()[..] == pattern(LEN, mark));
        }
        r.expect(r.from(8), 8, 8);
        return;
    }
    let pid = r.ep.recv_vec::<i32>(r.from(9)).unwrap().0[0];
    eventually(|| {
        (procfs::process::Process::new(pid).ok()?.stat().ok()?.state == 'T').then_some(())
    });
    r.ep.send(r.other, 8, &pattern(8, 8)).unwrap();
    let (registered, last) = (r.registered(&pattern(LEN, 0)), pattern(LEN, 3));
    r.ep.send(r.other, 1, &registered).unwrap();
    r.ep.run(Op::send(r.other, 2, pattern(LEN, 1)).until(Level::Matched)).0.unwrap();
    r.ep.send(r.other, 1, &pattern(LEN, 2)[..]).unwrap();
    let (head, tail) = last.split_at(1000);
    r.ep.send(r.other, 5, Slices::new(&[IoSlice::new(head), IoSlice::new(tail)])).unwrap();
    kill_process(Pid::from_raw(pid).unwrap(), Signal::CONT).unwrap();
}

fn a_failed_scope_waits_for_a_receive_that_its_sender_has_claimed(mut r: Rank) {
    r.barrier();
    if r.rank == 0 {
        r.expect(r.from(9), 8, 9);
        r.ep.send(r.other, 1, &pattern(LEN, 1)).unwrap();
        r.stage.raise("written");
        return r.ep.send(r.other, 2, &pattern(8, 2)).unwrap();
    }
    let (selector, mut sink, ready) = (r.from(1), r.ep.alloc(LEN).unwrap(), pattern(8, 9));
    let outcome = r.ep.scope(|scope| {
        scope.post(Op::recv(selector, &mut sink))?;
        scope.post(Op::send(r.other, 9, &ready))?;
        r.stage.await_flag("written");
        Err::<(), _>(Error::new(ErrorKind::System, "on purpose"))
    });
    assert!(outcome.is_err() && sink[..] == pattern(LEN, 1));
    r.expect(r.from(2), 8, 2);
}

pub fn count(r: &mut Rank, name: &str) -> u64 {
    r.ep.statistics().providers().find(|count| count.0 == name).unwrap().1
}

/// The KiB that devices hold of this process's memory.
fn pinned() -> u64 {
    procfs::process::Process::myself().unwrap().status().unwrap().vmpin.unwrap()
}

/// Moves ordinary memory in every way that there is, and checks it.
pub fn move_in_every_way(r: &mut Rank, remote: matchwire::Remote, mark: u64) {
    let (other, selector, source) = (r.other, r.from(1), pattern(LEN, mark));
    let mut sink = vec![0u8; LEN];
    let check = |sink: &mut Vec<u8>| assert!(std::mem::replace(sink, vec![0; LEN]) == source);
    for deadline in [matchwire::Deadline::NEVER, PATIENCE.into()] {
        if r.rank == 0 {
            r.ep.run_timeout(Op::send(other, 1, &source), deadline).0.unwrap();
        } else {
            r.ep.run_timeout(Op::recv(selector, &mut sink), deadline).0.unwrap();
            check(&mut sink);
        }
    }
    r.ep.send_recv(Op::send(other, 1, &source), Op::recv(selector, &mut sink)).unwrap();
    check(&mut sink);
    let id = r.ep.post(Op::send(other, 1, source.clone())).unwrap();
    check(&mut r.ep.recv_vec(selector).unwrap().0);
    r.ep.wait(id).unwrap().result().unwrap();
    // Its last bytes are too few for the device to fetch.
    let odd = r.registered(&source[..LEN - (256 << 10) + 100]);
    r.ep.send_recv(Op::send(other, 1, &odd), Op::recv(selector, &mut sink)).unwrap();
    assert!(sink[..odd.len()] == odd[..]);
    drop(odd);
    r.ep.put(remote.at(0), &source).unwrap();
    r.ep.get(remote.at(0), &mut sink).unwrap();
    check(&mut sink);
    sink.copy_from_slice(&source);
    r.ep.allreduce(&r.world, &mut sink, Reduce::Max).unwrap();
    check(&mut sink);
    r.barrier();
}

fn ordinary_memory_is_neither_copied_nor_left_registered_over_verbs(mut r: Rank) {
    let (_segment, remote) = r.neighbours(LEN, Sharing::new());
    move_in_every_way(&mut r, remote, 0);
    let before = (r.ep.statistics().total().copied(), pinned());
    move_in_every_way(&mut r, remote, 1);
    // Making a key's record known takes a few bytes.
    assert!(r.ep.statistics().total().copied() - before.0 < 1000);
    assert!(pinned() < before.1 + (LEN as u64 >> 11), "{} KiB after {}", pinned(), before.1);
}

fn a_prepared_operation_registers_once_over_verbs(mut r: Rank) {
    r.barrier();
    let before = (count(&mut r, "registrations"), r.ep.statistics().total().copied());
    if r.rank == 0 {
        let mut send = r.ep.prepare(Op::send(r.other, 1, vec![0u8; LEN])).unwrap();
        for mark in 0..4 {
            match mark {
                3 => *send.buffer_mut().unwrap() = pattern(LEN, mark),
                _ => send.contents_mut().unwrap().copy_from_slice(&pattern(LEN, mark)),
            }
            r.ep.start(&mut send).and_then(|()| r.ep.finish(&mut send)).unwrap();
        }
    } else {
        let mut recv = r.ep.prepare(Op::recv(r.from(1), vec![0u8; LEN])).unwrap();
        for mark in 0..4 {
            r.ep.start(&mut recv).and_then(|()| r.ep.finish(&mut recv)).unwrap();
            assert!(*recv.buffer().unwrap() == pattern(LEN, mark));
        }
    }
    let made = count(&mut r, "registrations") - before.0;
    assert_eq!((made, r.ep.statistics().total().copied()), ([2, 1][r.rank], before.1));
}

fn lose_the_right_to_lock(_: usize) {
    let mut sets = capabilities(None).unwrap();
    sets.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, sets).unwrap();
}

fn a_transfer_needs_no_locked_memory_over_verbs(mut r: Rank) {
    let (_segment, remote) = r.neighbours(LEN, Sharing::new());
    // There is room first for no pin and no staging block, and then for one of either.
    for (mark, spare) in [(0, 0), (1, 300 << 10)] {
        let limit = Rlimit {
            current: Some((pinned() << 10) + spare),
            ..rustix::process::getrlimit(Resource::Memlock)
        };
        setrlimit(Resource::Memlock, limit).unwrap();
        move_in_every_way(&mut r, remote, mark);
    }
    assert!(r.ep.statistics().total().copied() > LEN as u64);
}
