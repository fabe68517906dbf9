//! Memory that a lost peer could reach comes back, and is not touched afterwards.

use matchwire::{Buf, ErrorKind, Segment, Sharing};
use rustix::process::{Signal, kill_process};

use crate::harness::{pids::*, processes::eventually, *};

on_networks! {
    the_segment_of_an_evicted_peer_that_computes_comes_back: Job::of(2),
}

// These stop or kill the writer in the middle of a call.
on_networks! {
    the_segment_of_a_peer_that_is_stopped_while_it_writes_comes_back: Job::of(2).needs(Need::NoSharedLocks),
    the_segment_of_a_peer_that_is_killed_while_it_writes_comes_back: Job::of(2).needs(Need::NoSharedLocks).losing(1),
}

/// More than a socket holds, so that a write through one is under way for most of the time.
fn length() -> usize {
    if devices::rdma().is_empty() { 16 << 20 } else { 256 << 10 }
}

fn reclaim_and_clear(r: &mut Rank, segment: Segment) -> Buf {
    let mut buf = r.ep.reclaim_timeout(segment, PATIENCE / 2).unwrap();
    buf.fill(0);
    buf
}

fn the_segment_of_an_evicted_peer_that_computes_comes_back(mut r: Rank) {
    let (segment, remote) = r.first_ranks_segment(LONG, Sharing::new());
    let Some(segment) = segment else {
        r.stage.raise("idle");
        r.stage.await_flag("reclaimed");
        return assert_eq!(kind_of(r.ep.put(remote.at(0), &[1u8])), ErrorKind::PeerLost);
    };
    r.stage.await_flag("idle");
    r.ep.disconnect(r.other).unwrap();
    assert_eq!(reclaim_and_clear(&mut r, segment).len(), LONG);
    r.stage.raise("reclaimed");
}

/// Rank 1 writes to a segment of rank 0's until it is cut off. Returns that once it has begun.
fn write_without_end(r: &mut Rank) -> Option<Segment> {
    let (segment, remote) = r.first_ranks_segment(length(), Sharing::new());
    if let Some(segment) = segment {
        eventually(|| (segment.load::<u64>(0).unwrap() != 0).then_some(()));
        return Some(segment);
    }
    let source = r.registered(&vec![1; length()]);
    assert_eq!(eventually(|| r.ep.put(remote.at(0), &source).err()).kind(), ErrorKind::PeerLost);
    None
}

fn the_segment_of_a_peer_that_is_stopped_while_it_writes_comes_back(mut r: Rank) {
    let pids = exchange_pids(&mut r);
    let Some(segment) = write_without_end(&mut r) else { return r.stage.raise("cut off") };
    stop(pids[1]);
    r.ep.disconnect(r.other).unwrap();
    if devices::needs_peer_to_fence(&r) {
        resume(pids[1]);
    }
    let buf = reclaim_and_clear(&mut r, segment);
    resume(pids[1]);
    r.progress_until("cut off");
    assert!(buf[..] == vec![0; length()]);
}

fn the_segment_of_a_peer_that_is_killed_while_it_writes_comes_back(mut r: Rank) {
    let pids = exchange_pids(&mut r);
    let Some(segment) = write_without_end(&mut r) else { unreachable!("it was not killed") };
    kill_process(pids[1], Signal::KILL).unwrap();
    let buf = reclaim_and_clear(&mut r, segment);
    (0..50).for_each(|_| r.nap());
    assert!(buf[..] == vec![0; length()]);
}
