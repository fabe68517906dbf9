//! What a runtime with requests of its own is given: operations that are done at once, issued, or silent.

use std::time::Duration;

use matchwire::{ErrorKind, Issued, Layout, Op, RawBuf, buffer};

use crate::harness::*;

on_every_provider! {
    a_try_that_fails_has_had_no_effect: Job::of(2),
    silent_operations_end_outside_the_completion_queue: Job::of(2),
    an_announced_operation_can_be_cancelled_or_tell_its_failure: Job::of(2),
    an_issued_receive_ends_a_wait_for_an_event: Job::of(2),
    a_channel_that_has_been_used_is_refused_once_its_group_is_dropped: Job::of(2),
}

const LONG: usize = 300_000;

fn raw(bytes: &mut [u8]) -> RawBuf {
    // SAFETY: each test leaves its bytes alone until their operation has ended.
    unsafe { RawBuf::new(bytes.as_mut_ptr(), bytes.len()) }
}

fn a_try_that_fails_has_had_no_effect(mut r: Rank) {
    let (mut long, mut sink) = (pattern(LONG, 1), vec![0; LONG]);
    assert!(r.ep.try_at_once(Op::send(r.other, 1, raw(&mut long))).is_none());
    assert!(r.ep.try_at_once(Op::recv(r.from(1), raw(&mut sink))).is_none());
    r.ep.barrier(&r.world).unwrap();
    assert!(r.ep.try_at_once(Op::barrier(&r.world)).is_none());

    if r.ep.try_at_once(Op::send(r.other, 1, b"hi")).is_none() {
        r.ep.send(r.other, 1, b"hi").unwrap();
    }
    let mut word = [0u8; 8];
    assert_eq!(r.ep.recv(r.from(1), &mut word).unwrap().len(), 2);
    assert!(r.ep.try_probe(r.from(1)).unwrap().is_none() && sink.iter().all(|&byte| byte == 0));
    r.ep.barrier(&r.world).unwrap();
}

fn silent_operations_end_outside_the_completion_queue(mut r: Rank) {
    for len in [0, 8, LONG] {
        let (mut source, mut sink) = (pattern(len, 3), vec![0; len]);
        let receive = r.ep.post_silently(Op::recv(r.from(1), raw(&mut sink))).unwrap();
        let send = r.ep.post_silently(Op::send(r.other, 1, raw(&mut source))).unwrap();
        for op in [receive, send] {
            assert!(r.ep.wait_for_silent(&op, PATIENCE) && r.ep.next_completion().is_none());
            assert_eq!(r.ep.try_conclude(&op).unwrap().len(), len);
        }
        assert!(sink == source);
    }
}

fn an_announced_operation_can_be_cancelled_or_tell_its_failure(mut r: Rank) {
    let mut sink = [0; 4];
    let receive = r.ep.post_silently(Op::recv(r.from(1), raw(&mut sink))).unwrap();
    assert!(!r.ep.wait_for_silent(&receive, Duration::from_millis(1)));
    assert!(r.ep.try_conclude(&receive).is_none());
    let id = r.ep.announce(receive, 5);
    r.ep.cancel(id);
    let done = r.ep.wait(id).unwrap();
    assert_eq!((done.token(), done.result().unwrap_err().kind()), (5, ErrorKind::Cancelled));

    let receive = r.ep.post_silently(Op::recv(r.from(2), raw(&mut sink))).unwrap();
    r.ep.send(r.other, 2, &[1u8; 8]).unwrap();
    assert!(r.ep.wait_for_silent(&receive, PATIENCE));
    assert!(r.ep.try_conclude(&receive).is_none());
    r.ep.announce(receive, 6);
    let done = r.ep.next_completion().unwrap();
    assert_eq!((done.token(), done.result().unwrap_err().kind()), (6, ErrorKind::Truncated));
}

fn an_issued_receive_ends_a_wait_for_an_event(mut r: Rank) {
    let issued = r.ep.issue(Op::recv(r.from(1), vec![0u8; 2]).token(9)).unwrap();
    assert!(matches!(issued, Issued::Posted(_)));
    r.ep.send(r.other, 1, b"hi").unwrap();
    let mut done = loop {
        assert!(r.ep.wait_for_event(PATIENCE));
        if let Some(done) = r.ep.next_completion() {
            break done;
        }
    };
    assert_eq!((done.token(), done.take_vec::<u8>().unwrap()), (9, b"hi".to_vec()));
    r.ep.waker().wake();
    assert!(r.ep.wait_for_event(PATIENCE));
}

fn a_channel_that_has_been_used_is_refused_once_its_group_is_dropped(mut r: Rank) {
    let group = r.ep.duplicate(&r.world).unwrap();
    let selector = r.from(1).channel(group.channel());
    r.ep.run(Op::send(r.other, 1, b"hi").channel(group.channel())).0.unwrap();
    r.ep.recv(selector, &mut [0u8; 2]).unwrap();
    r.ep.barrier(&r.world).unwrap();
    drop(group);
    let refused = r.ep.post_silently(Op::recv(selector, raw(&mut []))).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::InvalidInput);
    r.ep.barrier(&r.world).unwrap();
}

#[test]
fn a_copy_goes_between_the_blocks_of_layouts() {
    let layout = Layout::pieces::<u8>([4..6, 0..1]).unwrap();
    let mut blocks = Vec::new();
    layout.for_each_block(1..3, |block| blocks.push(block));
    assert_eq!(blocks, [5..6, 0..1]);

    let mut sink = [0u8; 3];
    buffer::copy(layout.over(&[1u8, 2, 3, 4, 5, 6][..]), &mut sink[..]).unwrap();
    assert_eq!(sink, [5, 6, 1]);
    assert_eq!(
        buffer::copy(&[0u8; 4][..], &mut sink[..]).unwrap_err().kind(),
        ErrorKind::Truncated
    );
}
