//! Entries that pack many messages into one buffer.

use matchwire::{ErrorKind, Fresh, Match, Op};

use crate::harness::*;

on_every_provider! {
    a_full_buffer_takes_no_more: Job::of(1),
    each_packed_message_is_readable_at_once: Job::of(2),
    an_entry_takes_waiting_messages_until_it_is_nearly_full: Job::of(2),
    a_message_beyond_the_room_left_is_truncated: Job::of(2),
    a_buffer_that_cannot_pack_is_refused: Job::of(1),
}

fn each_packed_message_is_readable_at_once(mut r: Rank) {
    let buffer = r.ep.alloc(1 << 20).unwrap();
    let id = r.ep.post(Op::recv_many(r.from(1), buffer, 1).token(5)).unwrap();
    let mut ranges = vec![];
    for (mark, len) in (0..).zip([3, 0, LONG, 5000, 8]) {
        let source = r.registered(&pattern(len, mark));
        r.ep.send(r.other, 1, &source).unwrap();
        let event = r.ep.wait_next().unwrap();
        assert_eq!((event.id(), event.token(), event.is_final()), (id, 5, false));
        assert_eq!(event.result().unwrap().len(), len);
        assert!(r.ep.packed(&event).unwrap() == pattern(len, mark));
        ranges.push(event.packed_range().unwrap());
        r.barrier();
    }
    assert_eq!(ranges[..3], [0..3, 8..8, 8..8 + LONG]);
    r.ep.cancel(id);
    let mut end = r.ep.wait_next().unwrap();
    assert!(end.is_final() && kind_of(end.result()) == ErrorKind::Cancelled);
    let buffer = end.take_buf().unwrap();
    for (mark, range) in (0..).zip(ranges) {
        assert!(buffer[range.clone()] == pattern(range.len(), mark));
    }
    r.barrier();
}

fn an_entry_takes_waiting_messages_until_it_is_nearly_full(mut r: Rank) {
    (0..5).for_each(|mark| r.ep.send(r.other, 1, &pattern(30, mark)).unwrap());
    r.barrier();
    r.ep.post(Op::recv_many(Match::tag(1), vec![0u8; 120], 30)).unwrap();
    for mark in 0..3 {
        let event = r.ep.poll().unwrap();
        assert_eq!(r.ep.packed(&event).unwrap(), pattern(30, mark));
    }
    let end = r.ep.poll().unwrap();
    assert_eq!((end.is_final(), end.result().unwrap().len()), (true, 94));
    (3..5).for_each(|mark| _ = r.expect(r.from(1), 30, mark));
}

fn a_message_beyond_the_room_left_is_truncated(mut r: Rank) {
    r.ep.post(Op::recv_many(r.from(1), vec![0u8; 64], 8)).unwrap();
    [40, LONG].into_iter().for_each(|len| r.ep.send(r.other, 1, &pattern(len, 1)).unwrap());
    let [whole, cut, end] = [(); 3].map(|()| r.ep.wait_next().unwrap());
    assert!(whole.result().is_ok() && end.is_final());
    assert_eq!(cut.result().unwrap_err().lengths(), Some((LONG, 24)));
    assert_eq!(
        kind_of(r.ep.packed(&cut)),
        ErrorKind::InvalidInput,
        "the buffer has been given back"
    );
    assert_eq!(
        { end }.take_vec::<u8>().unwrap()[cut.packed_range().unwrap()],
        pattern(LONG, 1)[..24]
    );
}

fn a_buffer_that_cannot_pack_is_refused(mut r: Rank) {
    assert!(r.ep.post(Op::recv_many(Match::any(), Fresh::<u8>::new(), 8)).is_err());
    assert!(r.ep.post(Op::recv_many(Match::any(), vec![0u8; 7], 8)).is_err());
}

fn a_full_buffer_takes_no_more(mut r: Rank) {
    let id = r.ep.post(Op::recv_many(Match::tag(1), vec![0u64; 2], 0)).unwrap();
    (1..=3u64).for_each(|n| r.ep.send(r.ep.me(), 1, &[n]).unwrap());
    assert_eq!(r.ep.wait(id).unwrap().take_vec::<u64>().unwrap(), [1, 2]);
    assert_eq!(r.ep.recv_vec::<u64>(Match::tag(1)).unwrap().0, [3]);
}
