//! The streams of messages and of peer events.

use std::task::Poll;

use matchwire::{ErrorKind, Fresh, Match, Op, PeerEvent};

use crate::harness::{executor::*, *};

on_real_providers! {
    a_stream_loses_nothing_to_dropped_futures: Job::of(2),
}

in_processes! {
    a_stalled_source_holds_up_only_its_own_messages: Job::of(3),
    a_lost_source_ends_its_stream_after_what_had_arrived: Job::of(2).losing(1),
}

fn a_stream_loses_nothing_to_dropped_futures(mut r: Rank) {
    let sizes = || (0..).zip(SIZES.into_iter().chain(SIZES));
    if r.rank == 1 {
        let posted = sizes()
            .map(|(tag, len)| r.ep.post(Op::send(r.other, tag, pattern(len, tag))).unwrap())
            .count();
        return (0..posted).for_each(|_| _ = r.ep.wait_next().unwrap().result().unwrap());
    }
    let mut messages =
        r.ep.into_handle().unwrap().messages(Match::any(), Fresh::<u8>::up_to_bytes(50_000));
    for (tag, len) in sizes() {
        let found = processes::eventually(|| match poll_once(messages.recv()) {
            Poll::Ready(found) => found,
            Poll::Pending => None,
        });
        match found {
            Ok((bytes, envelope)) => {
                assert!(envelope.tag().bits() == tag && bytes == pattern(len, tag))
            }
            Err(error) => {
                assert_eq!(
                    (error.kind(), error.lengths()),
                    (ErrorKind::Truncated, Some((len, 50_000)))
                )
            }
        }
    }
}

fn a_stalled_source_holds_up_only_its_own_messages(mut r: Rank) {
    r.barrier();
    let first = r.world.peer(0);
    match r.rank {
        1 => {
            r.stage.await_flag("listening");
            let long = r.ep.post(Op::send(first, 1, pattern(LONG, 1))).unwrap();
            r.ep.post(Op::send(first, 2, pattern(SHORT, 2))).unwrap();
            r.stage.raise("stalled");
            r.stage.await_flag("overtaken");
            r.ep.wait(long).unwrap().result().unwrap();
        }
        2 => {
            r.stage.await_flag("held");
            r.ep.send(first, 3, &pattern(LONG, 3)).unwrap();
        }
        _ => {
            let mut messages =
                r.ep.into_handle().unwrap().messages(Match::any(), Fresh::<u8>::new());
            r.stage.raise("listening");
            r.stage.await_flag("stalled");
            assert!(poll_once(messages.recv()).is_pending());
            r.stage.raise("held");
            for (tag, len) in [(3, LONG), (1, LONG), (2, SHORT)] {
                assert!(
                    block_on(messages.recv()).unwrap().unwrap().0 == pattern(len, tag),
                    "{tag}"
                );
                r.stage.raise("overtaken");
            }
        }
    }
}

fn a_lost_source_ends_its_stream_after_what_had_arrived(mut r: Rank) {
    if r.rank == 1 {
        r.ep.send(r.other, 1, "last words").unwrap();
        r.stage.await_flag("joined");
        r.stage.die();
    }
    let h = r.ep.into_handle().unwrap();
    let (mut events, mut messages) =
        (h.peer_events(), h.messages(Match::any().from(r.other), Fresh::<u8>::new()));
    assert!(matches!(block_on(events.recv()), Some(PeerEvent::Joined(peer)) if peer == r.other));
    r.stage.raise("joined");
    let Some(PeerEvent::Left(peer, why)) = block_on(events.recv()) else { panic!() };
    assert!(peer == r.other && why.to_string().contains("its process ended"), "{why}");
    assert_eq!(block_on(messages.recv()).unwrap().unwrap().0, b"last words");
    assert_eq!(block_on(messages.recv()).map(kind_of), Some(ErrorKind::PeerLost));
    assert!(block_on(messages.recv()).is_none() && poll_once(h.peer_events().recv()).is_pending());
}
